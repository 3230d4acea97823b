//! Ranges of ports.

use moorlb_plan::text;
use serde_json::json;

use crate::world::World;

fn ranged(world: &mut World, name: &str, port: &str, ranges: &str) {
    let annotations = json!({"moorlb.io/port-ranges": ranges, "moorlb.io/sharing-key": "k"});
    world.apply(name, &[port], json!({"annotations": annotations}));
}

fn held(world: &mut World, name: &str) -> String {
    let record = world.record(name);
    text::join(record.shares.iter().map(|share| &share.ports).chain([&record.ports]).flat_map(|ports| ports.iter()))
}

#[test]
fn ranges_conflict_as_single_ports_do_and_an_incumbent_keeps_the_rest() {
    let mut world = World::with_nodes(1);
    ranged(&mut world, "sip", "UDP/10000", " udp/15000-20000,\nUDP / 10000 – 15500, TCP/5060-5061,");
    assert_eq!(held(&mut world, "sip"), "UDP/10000, TCP/5060-5061, UDP/10001-20000");
    world.apply("single", &["UDP/20000"], json!({}));
    world.expect("single", "", "PortConflict", "port UDP/20000 is held by Service default/sip");
    ranged(&mut world, "other", "TCP/80", "UDP/19000-21000");
    world.expect("other", "", "PortConflict", "port UDP/19000-20000 is held by Service default/sip");
    ranged(&mut world, "other", "TCP/80", "TCP/1-1000");
    world.expect("other", "", "PortConflict", "port TCP/22 is reserved");

    world.listen("n1", "0.0.0.0", 6500);
    ranged(&mut world, "sip", "UDP/10000", "UDP/10000-20000,TCP/6450-7000");
    world.expect("sip", "192.0.2.1", "PortConflict", "port TCP/6500 is held by a process");
    assert_eq!(held(&mut world, "sip"), "UDP/10000, TCP/6450-6499, TCP/6501-7000, UDP/10001-20000");
}

#[test]
fn a_shared_address_has_each_port_once_and_moorlb_forwards_the_ranges() {
    let mut world = World::with_nodes(1);
    world.pool("p", json!({"addresses": ["10.0.0.1-10.0.0.2"]}));
    ranged(&mut world, "a", "TCP/80", "UDP/100-199");
    ranged(&mut world, "b", "TCP/81", "UDP/200-299");
    ranged(&mut world, "c", "TCP/82", "UDP/299-399");
    world.expect("b", "10.0.0.1", "Serving", "");
    world.expect("c", "10.0.0.2", "Serving", "");
    assert!(!world.record("b").delegated);
    ranged(&mut world, "b", "TCP/81", "UDP/150-299");
    world.expect("b", "10.0.0.1", "PortConflict", "Port UDP/150-199 on 10.0.0.1 is held by Service default/a");
    assert_eq!(held(&mut world, "b"), "TCP/81, UDP/200-299");

    world.delete("c");
    world.ask("c", &[("port-ranges", "UDP/1-2"), ("forwarding", "delegate")]);
    world.expect("c", "10.0.0.2", "InvalidRequest", "forwards no ranges");
}

#[test]
fn a_mistake_in_the_annotation_is_named_and_costs_no_port() {
    let mut world = World::with_nodes(1);
    ranged(&mut world, "sip", "UDP/5060", "UDP/10000-20000");
    world.settle();
    let many = text::join((1..=33).map(|number| format!("UDP/{}", number * 2)));
    for (mistake, words) in [
        ("10000-20000", "\"10000-20000\""),
        ("UDP/9-1", "UDP/9-1"),
        ("UDP/0-9", "UDP/0-9"),
        ("UDP/1-65536", "65536"),
        (&many, "limit is 32"),
    ] {
        ranged(&mut world, "sip", "UDP/5060", mistake);
        world.expect("sip", "192.0.2.1", "InvalidRequest", words);
        assert_eq!(held(&mut world, "sip"), "UDP/5060, UDP/10000-20000");
    }
}

#[test]
fn the_nodes_have_room_for_2048_ranges_at_most() {
    let mut world = World::with_nodes(1);
    world.pool("p", json!({"addresses": ["10.0.0.0/24"]}));
    let ranges = text::join((1..=32).map(|number| format!("UDP/{number}00-{number}50")));
    (0..70).for_each(|number| world.ask(&format!("s{number}"), &[("port-ranges", &ranges)]));
    let served = world.settle().services.values().filter(|decision| decision.reason.is_ready()).count();
    assert!((1800..=2048).contains(&(served * 32)), "{served}");
    world.expect("s69", "10.0.0.69", "LimitExceeded", "port ranges");
}
