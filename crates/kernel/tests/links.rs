//! The link watcher and packet sockets against the real kernel, in a network namespace of the test's own.

use std::process::Command;
use std::time::Duration;

use moorlb_kernel::links;
use moorlb_kernel::packet::PacketSocket;
use moorlb_net::{Family, Links};
use tokio::sync::watch::Receiver;

/// Moves this thread, and the processes that it starts, into an empty network namespace with one cable.
#[expect(unsafe_code, reason = "std has no unshare")]
fn isolate() {
    // SAFETY: a new network namespace changes nothing that Rust relies on.
    let result = unsafe { libc::unshare(libc::CLONE_NEWNET) };
    assert_eq!(result, 0, "this test needs root: {}", std::io::Error::last_os_error());
    ip("link add near address 02:00:00:00:00:01 type veth peer name far");
    ip("link set near up");
    ip("link set far up");
}

fn ip(arguments: &str) {
    let status = Command::new("ip").args(arguments.split(' ')).status().expect("iproute2 is installed");
    assert!(status.success(), "ip {arguments}");
}

async fn until(links: &mut Receiver<Links>, condition: impl FnMut(&Links) -> bool) {
    let seen = tokio::time::timeout(Duration::from_secs(20), links.wait_for(condition)).await.is_ok_and(|r| r.is_ok());
    assert!(seen, "{:#?}", *links.borrow());
}

#[tokio::test]
async fn addresses_gateways_and_carrier_are_followed() {
    isolate();
    let mut links = links::watch().await.unwrap();
    assert_eq!(links.borrow().named("near").unwrap().mac, "02:00:00:00:00:01".parse().ok());
    assert_eq!(links.borrow().named("lo").unwrap().mac, None);

    ip("address add 192.0.2.2/24 dev near");
    ip("address add 198.51.100.2/24 dev far");
    ip("route add default via 192.0.2.1");
    ip("route add default via 198.51.100.1 metric 50");
    ip("-6 route add default via fe80::1 dev near");
    until(&mut links, |links| links.named("near").unwrap().default_for == Family::BOTH).await;
    let far = links.borrow().facing("198.51.100.9".parse().unwrap()).unwrap().clone();
    assert_eq!((far.name.as_str(), far.gateways, far.default_for), ("far", vec![[198, 51, 100, 1].into()], vec![]));

    ip("link set far down");
    until(&mut links, |links| !links.named("near").unwrap().up).await;
    ip("link del far");
    until(&mut links, |links| links.named("near").is_none()).await;
}

#[tokio::test]
async fn of_ipv6_only_neighbour_discovery_for_this_host_is_received() {
    isolate();
    let links = links::read().await.unwrap();
    let open = |name| PacketSocket::open(links.named(name).unwrap().index, 0x86dd).unwrap();
    let (near, far) = (open("near"), open("far"));
    let frame = |host, next_header, icmp_type| {
        let mut frame = [0; 77];
        frame[..14].copy_from_slice(&[2, 0, 0, 0, 0, host, 2, 0, 0, 0, 0, 9, 0x86, 0xdd]);
        (frame[20], frame[54]) = (next_header, icmp_type);
        frame
    };
    let mut received = Vec::new();
    let mut buffer = [0; 1500];
    let exchange = async {
        while !received.ends_with(&[frame(1, 58, 135), frame(1, 58, 136)]) {
            for frame in [frame(1, 6, 135), frame(1, 58, 128), frame(7, 58, 135), frame(1, 58, 135), frame(1, 58, 136)]
            {
                far.send(&frame).unwrap();
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
            while let Some(length) = near.receive(&mut buffer) {
                received.extend(<[u8; 77]>::try_from(&buffer[..length]));
            }
        }
    };
    tokio::time::timeout(Duration::from_secs(20), exchange).await.unwrap();
    assert!(received.iter().all(|got| [frame(1, 58, 135), frame(1, 58, 136)].contains(got)), "{received:?}");
}
