//! First packets that meet the replacement of the tables. They are datagrams, since TCP would hide a loss.

use std::net::{IpAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};

use moorlb_kernel::nft;
use moorlb_net::rules::{BackendGroup, ServiceRules};
use moorlb_net::{Family, LOCAL_PRIORITY, Protocol};

use crate::network::{Network, node_address};
use crate::support::{backends, client, eventually, load, local, pod, route, service, sh, vip};

const REPLACEMENTS: u64 = 30;

/// One test, since a flood meets a transaction only if each has a processor.
#[test]
fn each_first_packet_leaves_as_it_would_have() {
    let (network, mut stage) = Network::start();
    let (v4, v6) = (Family::V4, Family::V6);
    let (remote, own) = (|family| backends(family, [1]), |family| local(&backends(family, [2])));
    let steered = (v6, LOCAL_PRIORITY, remote(v6), client(v6, 1), pod(v6, 2));
    let kept_here = (v4, 0, own(v4), client(v4, 1), pod(v4, 2));
    let masqueraded = (v4, 0, remote(v4), node_address(v4, 2), pod(v4, 1));
    for (family, priority, outside, source, backend) in [steered, kept_here, masqueraded] {
        let lists = BackendGroup { inside: remote(family), outside, local: own(family), ..BackendGroup::default() };
        let rules = ServiceRules { routes: vec![route(vip(family), Protocol::Udp, 53)], ..service(family, [], lists) };
        load(&mut stage, [rules.clone()]);
        network.stamp(priority, 0);
        start_tally(source, backend);

        let socket = network.clients.run(|| UdpSocket::bind((client(family, 1), 0)).unwrap());
        let is_done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let flood = (0..50_000_000).take_while(|_| !is_done.load(Ordering::Relaxed));
            scope.spawn(|| flood.for_each(|_| drop(socket.send_to(b"?", (vip(family), 53)))));
            (0..REPLACEMENTS).for_each(|_| load(&mut stage, [rules.clone()]));
            is_done.store(true, Ordering::Relaxed);
        });
        assert!(tally("arrived") > REPLACEMENTS);
        eventually("all have left with the right addresses", || tally("left") == tally("arrived"));
    }
}

/// It drops what it has counted, so conntrack keeps nothing and every datagram is a first one.
fn start_tally(source: IpAddr, backend: IpAddr) {
    let ip = if source.is_ipv4() { "ip" } else { "ip6" };
    let script = format!(
        "table inet tally
        delete table inet tally
        table inet tally {{
            counter arrived {{ }}
            counter left {{ }}
            chain arriving {{
                type filter hook prerouting priority raw
                meta l4proto udp counter name arrived
            }}
            chain leaving {{
                type filter hook postrouting priority 200
                meta l4proto udp {ip} saddr {source} {ip} daddr {backend} counter name left
                meta l4proto udp drop
            }}
        }}"
    );
    nft::commit(&script).unwrap();
}

fn tally(name: &str) -> u64 {
    let listing: serde_json::Value =
        serde_json::from_str(&sh(&format!("nft -j list counter inet tally {name}"))).unwrap();
    listing["nftables"][1]["counter"]["packets"].as_u64().unwrap()
}
