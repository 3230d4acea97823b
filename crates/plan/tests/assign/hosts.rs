//! The nodes' further addresses, and pools that hold a node's own.

use serde_json::{Value, json};

use crate::world::World;

fn report(world: &mut World, node: &str, addresses: Value) {
    world.snapshot.reports.get_mut(node).unwrap().addresses = serde_json::from_value(addresses).unwrap();
}

#[test]
fn a_pool_with_only_a_nodes_own_address_serves_it_and_leaves_the_hosts_ports_alone() {
    let mut world = World::with_nodes(2);
    world.pool("vps", json!({"addresses": ["192.0.2.2/32"]}));
    world.listen("n2", "0.0.0.0", 8080);
    for (name, port) in [("web", "TCP/80"), ("media", "TCP/32400"), ("vpn", "UDP/51820")] {
        world.apply(name, &[port], json!({}));
        world.expect(name, "192.0.2.2", "Serving", "");
    }
    for (port, holder) in [("TCP/22", "reserved"), ("TCP/8080", "a process"), ("TCP/80", "Service default/web")] {
        world.apply("other", &[port], json!({"annotations": {"moorlb.io/pool": "vps"}}));
        world.expect("other", "", "PortConflict", holder);
    }
    assert!(!world.record("web").delegated);
    world.snapshot.pools.clear();
    world.now += 100;
    world.expect("web", "192.0.2.2", "Serving", "");
}

#[test]
fn floating_addresses_go_first_and_an_address_that_no_node_names_is_the_hosts_too() {
    let mut world = World::with_nodes(2);
    report(&mut world, "n1", json!({"pooled": ["203.0.113.1"]}));
    world.pool("public", json!({"addresses": ["203.0.113.1-203.0.113.2"]}));
    ["a", "b", "c"].into_iter().for_each(|name| world.ask(name, &[]));
    world.expect("a", "203.0.113.2", "Serving", "");
    world.expect("b", "203.0.113.1", "Serving", "1 node");
    world.expect("c", "", "PoolExhausted", "");
}

#[test]
fn further_addresses_are_published_only_when_they_are_named_or_are_all_that_serves() {
    let mut world = World::with_nodes(2);
    report(&mut world, "n1", json!({"selected": ["127.0.0.1", "100.64.0.1"]}));
    world.ask("web", &[]);
    world.expect("web", "192.0.2.1, 192.0.2.2", "Serving", "");
    world.listen("n1", "100.64.0.1", 80);
    world.expect("web", "192.0.2.2", "Serving", "n1: port TCP/80 is held by a process");

    world.listen("n1", "192.0.2.1", 443);
    world.apply("private", &["TCP/443"], json!({"annotations": {"moorlb.io/addresses": "100.64.0.1"}}));
    world.expect("private", "100.64.0.1", "Serving", "");

    report(&mut world, "n1", json!({"selected": ["100.64.0.1"], "onlySelected": true}));
    report(&mut world, "n2", json!({"onlySelected": true}));
    world.apply("web", &["TCP/81"], json!({}));
    world.expect("web", "100.64.0.1", "Serving", "");
    assert_eq!(world.record("web").shares[0].nodes, ["n1"]);
}

#[test]
fn the_pool_names_the_host_addresses_that_no_node_has() {
    let mut world = World::with_nodes(2);
    world.pool("nodes", json!({"hostAddresses": ["127.0.0.1", "100.64.0.1"]}));
    report(&mut world, "n1", json!({"selected": ["127.0.0.1"]}));
    let verdict = &world.settle().pools["nodes"];
    assert!(verdict.ready && verdict.message.ends_with("no node has 100.64.0.1."), "{verdict:?}");
    report(&mut world, "n2", json!({"selected": ["100.64.0.1"]}));
    assert_eq!(world.settle().pools["nodes"].message, "Governs the use of the nodes' own addresses.");
}
