//! Nodes `a` and `b` on one LAN with a router, and Services with pool addresses.

use moorlb_api::report::NodeReportStatus;
use moorlb_net::{Family, Link, Links, Mac, Port, Protocol};
use moorlb_plan::model::{Assignment, Changes, Endpoint, Node, Peer, Pool, Service, ServicePort, Slice};
use moorlb_plan::{Key, Snapshot};
use serde_json::{from_value, json};

pub(crate) fn links() -> Links {
    let addresses = vec!["192.0.2.1/24".parse().unwrap()];
    let mac = Some(Mac([2, 0, 0, 0, 0, 1]));
    Links(vec![Link { index: 2, name: "eth0".into(), mac, up: true, addresses, ..Link::default() }])
}

pub(crate) fn snapshot() -> Snapshot {
    let mut snapshot = Snapshot::default();
    for (name, number) in [("a", 1), ("b", 2)] {
        let node = Node { name: name.into(), internal: vec![[192, 0, 2, number].into()], ..Node::default() };
        snapshot.nodes.insert(name.into(), node);
    }
    let mac = "02:00:00:00:00:02";
    let report: NodeReportStatus = from_value(json!({
        "l2": {"links": [{"name": "eth0", "mac": mac, "up": true, "primary": true, "subnets": ["192.0.2.0/24"]}]},
        "steer": {"links": [{"name": "eth0", "mac": mac, "addresses": ["192.0.2.2/24"]}]},
    }))
    .unwrap();
    snapshot.reports.insert("b".into(), report);
    let spec = from_value(json!({"addresses": ["10.200.0.0/16"], "announce": [{"l2": {}}, {"bgp": {}}]})).unwrap();
    snapshot.pools.insert("pool".into(), Pool { name: "pool".into(), spec, ..Pool::default() });
    let spec = from_value(json!({"peerAddress": "192.0.2.254", "peerASN": 64501, "myASN": 64500})).unwrap();
    snapshot.peers.insert("router".into(), Peer { name: "router".into(), spec, ..Peer::default() });
    set_service(&mut snapshot, 1, 1, |_| {});
    set_pods(&mut snapshot, 1, "ab");
    snapshot
}

pub(crate) fn key(number: u16) -> Key {
    Key::new("default", &format!("service{number}"))
}

fn port(index: u16) -> Port {
    Port { protocol: Protocol::Tcp, number: 80 + index }
}

pub(crate) fn set_service(
    snapshot: &mut Snapshot,
    number: u16,
    ports: u16,
    adjust: impl FnOnce(&mut Service),
) -> Changes {
    let named = |index| ServicePort { name: String::new(), port: port(index), target: String::new(), node_port: None };
    let mut service = Service {
        key: key(number),
        wants_load_balancer: true,
        families: vec![Family::V4],
        ports: (0..ports).map(named).collect(),
        ..Service::default()
    };
    service.status.assignment = Some(Assignment {
        pool: "pool".into(),
        addresses: vec![[10, 200, (number >> 8) as u8, number as u8].into()],
        ports: service.wanted_ports(),
        l2: true,
        bgp: true,
        ..Assignment::default()
    });
    adjust(&mut service);
    snapshot.services.insert(key(number), service);
    Changes { services: [key(number)].into(), ..Changes::default() }
}

/// One letter for each pod, naming its node. A dash is a pod that is not ready.
pub(crate) fn set_pods(snapshot: &mut Snapshot, number: u16, pods: &str) -> Changes {
    let endpoint = |(index, node): (u8, char)| Endpoint {
        address: [10, 42, node as u8, index].into(),
        node: Some(node.to_string().into()).filter(|_| node != '-'),
        pod: None,
        ready: node != '-',
        draining: false,
    };
    let endpoints = (0..).zip(pods.chars()).map(endpoint).collect();
    let slice = Slice { service: key(number), ports: vec![(String::new(), port(0))], endpoints };
    snapshot.slices.insert(key(number), slice);
    Changes { slices: [(key(number), key(number))].into(), ..Changes::default() }
}
