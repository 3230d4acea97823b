//! Return paths against the real kernel, with real packets, in a network namespace of the test's own.

#![cfg(test)]

use std::process::Command;
use std::time::{Duration, Instant};

use etherparse::PacketBuilder;
use moorlb_kernel::packet::PacketSocket;
use moorlb_kernel::{links, return_path};
use moorlb_net::ReturnPath;

const VIP: [u8; 4] = [203, 0, 113, 100];
const CLIENT: [u8; 4] = [198, 51, 100, 7];
const LONG: Duration = Duration::from_secs(900);
const SHORT: Duration = Duration::from_secs(1);

/// A node whose default route leaves by `main`, with the VIP on `second`. The test plays both routers.
const TOPOLOGY: &str = "\
link add main type veth peer name main-gw address 02:00:00:00:01:01
link add second address 02:00:00:00:02:02 type veth peer name second-gw address 02:00:00:00:02:01
link set lo up
link set main up
link set main-gw up
link set second up
link set second-gw up
address add 192.0.2.2/24 dev main
address add 203.0.113.2/24 dev second
address add 203.0.113.100/32 dev lo
neighbour add 192.0.2.1 lladdr 02:00:00:00:01:01 dev main
neighbour add 203.0.113.1 lladdr 02:00:00:00:02:01 dev second
route add default via 192.0.2.1";

struct Routers {
    main: PacketSocket,
    second: PacketSocket,
    pings: u16,
}

fn isolate() {
    #[allow(unsafe_code)]
    // SAFETY: only the network namespace is unshared, and only for this test's thread.
    let unshared = unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) };
    unshared.expect("this test makes a network namespace, so it needs root: run make test");
    for line in TOPOLOGY.lines() {
        assert!(Command::new("ip").args(line.split(' ')).status().unwrap().success(), "ip {line}");
    }
    // A new namespace inherits the machine's filter, which would drop the requests once nothing marks them.
    for link in ["all", "second"] {
        std::fs::write(format!("/proc/sys/net/ipv4/conf/{link}/rp_filter"), "0").unwrap();
    }
}

impl Routers {
    /// Pings the VIP through the second link, and returns the link that the reply leaves by.
    async fn reply_link(&mut self) -> &'static str {
        self.pings += 1;
        let token = format!("ping {}", self.pings).into_bytes();
        let headers = PacketBuilder::ethernet2([2, 0, 0, 0, 2, 1], [2, 0, 0, 0, 2, 2]).ipv4(CLIENT, VIP, 64);
        let mut request = Vec::new();
        headers.icmpv4_echo_request(self.pings, 1).write(&mut request, &token).unwrap();
        let mut buffer = [0; 1514];
        for _ in 0..1000 {
            self.second.send(&request).unwrap();
            tokio::time::sleep(Duration::from_millis(20)).await;
            for (name, socket) in [("main", &self.main), ("second", &self.second)] {
                while let Some(length) = socket.receive(&mut buffer) {
                    if buffer[..length].ends_with(&token) && buffer[26..30] == VIP {
                        return name;
                    }
                }
            }
        }
        panic!("the VIP does not answer");
    }
}

#[tokio::test]
async fn replies_keep_to_their_link_until_the_path_expires_and_each_call_renews_it() {
    isolate();
    let links = links::read().await.unwrap();
    let open = |name| PacketSocket::open(links.named(name).unwrap().index, 0x0800).unwrap();
    let mut routers = Routers { main: open("main-gw"), second: open("second-gw"), pings: 0 };
    let link = links.named("second").unwrap().clone();
    let paths = [ReturnPath { link, gateway: [203, 0, 113, 1].into(), addresses: [VIP.into()].into() }];
    assert_eq!(routers.reply_link().await, "main");

    return_path::apply(&paths, SHORT).await.unwrap();
    return_path::apply(&paths, LONG).await.unwrap();
    tokio::time::sleep(2 * SHORT).await;
    assert_eq!(routers.reply_link().await, "second");

    return_path::apply(&paths, SHORT).await.unwrap();
    let started = Instant::now();
    while routers.reply_link().await != "main" {
        assert!(started.elapsed() < Duration::from_secs(30), "the path never expires");
    }

    return_path::apply(&paths, LONG).await.unwrap();
    assert_eq!(routers.reply_link().await, "second");
}
