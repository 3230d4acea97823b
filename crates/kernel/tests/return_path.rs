//! Return paths against the real kernel, with real packets, in a network namespace of the test's own.

#![cfg(test)]

use std::net::{Ipv4Addr, UdpSocket};
use std::process::Command;
use std::time::{Duration, Instant};

use etherparse::PacketBuilder;
use moorlb_kernel::packet::PacketSocket;
use moorlb_kernel::{links, nft, return_path};
use moorlb_net::ReturnPath;
use moorlb_net::mark::Marks;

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
        self.link_of(&token, || self.second.send(&request).unwrap()).await
    }

    /// The link on which the VIP sends `token`, once `cause` has worked.
    async fn link_of(&self, token: &[u8], cause: impl Fn()) -> &'static str {
        let mut buffer = [0; 1514];
        for _ in 0..1000 {
            cause();
            tokio::time::sleep(Duration::from_millis(20)).await;
            for (name, socket) in [("main", &self.main), ("second", &self.second)] {
                while let Some(length) = socket.receive(&mut buffer) {
                    if buffer[..length].ends_with(token) && buffer[26..30] == VIP {
                        return name;
                    }
                }
            }
        }
        panic!("the VIP does not answer");
    }
}

async fn start() -> (Routers, [ReturnPath; 1]) {
    isolate();
    let links = links::read().await.unwrap();
    let open = |name| PacketSocket::open(links.named(name).unwrap().index, 0x0800).unwrap();
    let link = links.named("second").unwrap().clone();
    let paths = [ReturnPath { link, gateway: [203, 0, 113, 1].into(), addresses: [VIP.into()].into() }];
    (Routers { main: open("main-gw"), second: open("second-gw"), pings: 0 }, paths)
}

fn ip(arguments: &str) -> String {
    String::from_utf8(Command::new("ip").args(arguments.split(' ')).output().unwrap().stdout).unwrap()
}

#[tokio::test]
async fn a_flow_from_before_an_upgrade_keeps_its_link_though_the_server_speaks_first() {
    let (routers, paths) = start().await;
    let released = "ct mark set ct mark | 0x40";
    nft::commit(&format!(
        "table inet moorlb {{\nchain c {{\ntype filter hook prerouting priority 0\n{released}\n}}\n}}"
    ))
    .unwrap();
    ip("rule add priority 1091 fwmark 1/0x3f table 1090001 protocol 109");
    let server = UdpSocket::bind((Ipv4Addr::from(VIP), 53)).unwrap();
    server.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    let mut request = Vec::new();
    let headers = PacketBuilder::ethernet2([2, 0, 0, 0, 2, 1], [2, 0, 0, 0, 2, 2]).ipv4(CLIENT, VIP, 64);
    headers.udp(4000, 53).write(&mut request, b"hello").unwrap();
    routers.second.send(&request).unwrap();
    let (_, client) = server.recv_from(&mut [0; 16]).unwrap();

    // Another table keeps conntrack on while MoorLB's is replaced, as kube-proxy's does.
    nft::commit("table inet other {\nchain c {\ntype filter hook input priority 0\nct state new\n}\n}").unwrap();
    return_path::apply(&paths, LONG, Marks::default()).await.unwrap();
    assert_eq!(routers.link_of(b"news", || assert!(server.send_to(b"news", client).is_ok())).await, "second");
    assert!(!ip("rule").contains("0x3f"));
}

#[tokio::test]
async fn only_the_marks_that_are_set_are_used_and_none_leaves_the_node() {
    let (mut routers, [path]) = start().await;
    let main = links::read().await.unwrap().named("main").unwrap().clone();
    let first = ReturnPath { link: main, gateway: [192, 0, 2, 1].into(), addresses: [[192, 0, 2, 100].into()].into() };
    let paths = [first, path];
    let leaving = "type filter hook postrouting priority 0\nmeta mark != 0 drop";
    nft::commit(&format!("table inet other {{\nchain c {{\n{leaving}\n}}\n}}")).unwrap();
    let link_for = |mark: u32| ip(&format!("route get 198.51.100.7 mark {mark}")).contains("dev second");

    return_path::apply(&paths, LONG, Marks::default()).await.unwrap();
    assert_eq!(routers.reply_link().await, "second");
    assert!(link_for(0x4000_1000));
    assert!(![2, 0x0400_1000, 0x8000_0f02, 0x8000_1e00, 0xca6c, 0xffff_0000].into_iter().any(link_for));

    let own = Marks { own: "0x10".parse().unwrap(), link_bits: 0x3 };
    return_path::apply(&paths, LONG, own).await.unwrap();
    assert_eq!(routers.reply_link().await, "second");
    assert!(link_for(0x13) && !link_for(0x4000_1000));
    let error = return_path::apply(&paths, LONG, Marks { link_bits: 1, ..own }).await.unwrap_err();
    assert!(error.to_string().contains("only 1 of 2"), "{error}");
}

#[tokio::test]
async fn replies_keep_to_their_link_until_the_path_expires_and_each_call_renews_it() {
    let (mut routers, paths) = start().await;
    assert_eq!(routers.reply_link().await, "main");

    return_path::apply(&paths, SHORT, Marks::default()).await.unwrap();
    return_path::apply(&paths, LONG, Marks::default()).await.unwrap();
    tokio::time::sleep(2 * SHORT).await;
    assert_eq!(routers.reply_link().await, "second");

    return_path::apply(&paths, SHORT, Marks::default()).await.unwrap();
    let started = Instant::now();
    while routers.reply_link().await != "main" {
        assert!(started.elapsed() < Duration::from_secs(30), "the path never expires");
    }

    return_path::apply(&paths, LONG, Marks::default()).await.unwrap();
    assert_eq!(routers.reply_link().await, "second");
}
