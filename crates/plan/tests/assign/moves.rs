//! Changes of address: made before the old one is broken.

use serde_json::{Value, json};

use crate::world::World;

fn on_a_lan() -> World {
    let mut world = World::with_nodes(2);
    world.links(&["192.0.2.0/24", "2001:db8::/64"]);
    world.pool("lan", json!({"addresses": ["192.0.2.100-192.0.2.109"], "announce": [{"l2": {}}]}));
    world.ask("web", &[]);
    world.announce();
    world.expect("web", "192.0.2.100", "Serving", "");
    world
}

#[test]
fn the_old_address_serves_until_the_new_one_does_and_then_while_it_has_connections() {
    let mut world = on_a_lan();
    world.conflict("192.0.2.105");
    world.ask("web", &[("addresses", "192.0.2.105")]);
    world.announce();
    world.now += 10_000;
    world.expect("web", "192.0.2.100", "AddressConflict", "goes on serving on 192.0.2.100");

    world.l2("n1").conflicts.clear();
    world.expect("web", "192.0.2.100", "Probing", "");
    world.snapshot.reports.get_mut("n2").unwrap().draining = vec!["default/web".into()];
    world.announce();
    world.ask("next", &[("addresses", "192.0.2.100")]);
    world.now += 290;
    world.expect("web", "192.0.2.105", "Serving", "still answers on 192.0.2.100");
    world.expect("next", "", "AddressUnavailable", "held by Service default/web");

    let mut idle = world.clone();
    idle.snapshot.reports.get_mut("n2").unwrap().draining.clear();
    world.now += 10;
    for mut world in [idle, world] {
        assert_eq!(world.record("web").leaving, []);
        world.expect("next", "192.0.2.100", "Serving", "");
    }
}

#[test]
fn a_service_that_takes_its_wish_back_has_never_lost_its_address() {
    for annotations in [&[("addresses", "192.0.2.100")][..], &[]] {
        let mut world = on_a_lan();
        world.conflict("192.0.2.105");
        world.ask("web", &[("addresses", "192.0.2.105")]);
        world.announce();
        world.ask("web", annotations);
        let record = world.plan().services.into_values().next().unwrap().assignment;
        assert_eq!((Vec::from_iter(record.confirmed()), record.leaving), (vec![[192, 0, 2, 100].into()], vec![]));
    }
}

#[test]
fn between_nodes_and_pools_too_and_node_addresses_are_never_delegated_on_the_way() {
    let mut world = on_a_lan();
    world.ask("web", &[("pool", "nodes")]);
    world.expect("web", "192.0.2.1, 192.0.2.2", "Serving", "still answers on 192.0.2.100");
    world.now += 5;
    world.announce();
    world.ask("web", &[("pool", "lan"), ("forwarding", "delegate")]);
    world.expect("web", "192.0.2.1, 192.0.2.2", "Probing", "goes on serving");
    assert!(!world.record("web").delegated);
    world.announce();
    assert!(world.record("web").delegated);
}

#[test]
fn a_service_has_several_addresses_of_a_family_and_drains_one_that_it_drops() {
    let mut world = on_a_lan();
    world.ask("web", &[("addresses", "192.0.2.100, 192.0.2.102,192.0.2.101, 192.0.2.100")]);
    world.expect("web", "192.0.2.100", "Probing", "");
    world.announce();
    world.expect("web", "192.0.2.100, 192.0.2.102, 192.0.2.101", "Serving", "");
    world.ask("web", &[("addresses", "192.0.2.102")]);
    world.expect("web", "192.0.2.102", "Serving", "still answers on 192.0.2.100, 192.0.2.101");
}

#[test]
fn services_with_one_key_are_told_when_they_split() {
    let mut world = on_a_lan();
    let keyed = |address: Value| json!({"annotations": {"moorlb.io/sharing-key": "k", "moorlb.io/addresses": address}});
    world.apply("tcp", &["TCP/53"], keyed(json!("")));
    world.apply("udp", &["UDP/53"], keyed(json!("")));
    world.announce();
    assert!(world.settle().services.values().all(|decision| !decision.message.contains("Warning")));
    world.apply("udp", &["UDP/53"], keyed(json!("192.0.2.105")));
    world.announce();
    world.expect("tcp", "192.0.2.101", "Serving", "shares no address with Service default/udp");
    world.expect("udp", "192.0.2.105", "Serving", "has the same sharing key and is on 192.0.2.101");
}

#[test]
fn a_layer_2_pool_skips_the_links_network_and_broadcast_addresses_and_a_routed_one_does_not() {
    for (announce, expected, free) in [("l2", "192.0.2.254", 0), ("none", "192.0.2.0", 2)] {
        let mut world = World::with_nodes(1);
        world
            .pool("p", json!({"addresses": ["192.0.2.0", "192.0.2.255", "192.0.2.254"], "announce": [{announce: {}}]}));
        world.ask("web", &[]);
        // Before any agent has described its link.
        world.settle();
        world.links(&["192.0.2.0/24"]);
        world.announce();
        world.expect("web", expected, "Serving", "");
        assert_eq!(world.settle().pools["p"].ipv4.free, free);
    }
}

#[test]
fn services_follow_the_links_prefix_and_keep_their_suffix() {
    let mut world = World::with_nodes(2);
    world.links(&["192.0.2.0/24"]);
    world.pool("lan", json!({"linkPrefix": {"suffixes": ["::100-::1ff"]}, "announce": [{"l2": {}}]}));
    let create = |world: &mut World, name, address: &str| {
        world.apply(
            name,
            &["TCP/80"],
            json!({"ipFamilies": ["IPv6"], "annotations": {"moorlb.io/addresses": address}}),
        );
        world.announce();
    };
    create(&mut world, "gone", "");
    world.expect("gone", "", "PoolExhausted", "accept_ra=2");
    world.links(&["2001:db8:a::/64"]);
    world.announce();
    create(&mut world, "any", "");
    create(&mut world, "named", "::153");
    world.delete("gone");
    world.expect("any", "2001:db8:a::101", "Serving", "");

    world.links(&["2001:db8:b::/64", "2001:db8:a::/64"]);
    world.expect("any", "2001:db8:a::101", "Probing", "2001:db8:b::101");
    create(&mut world, "new", "");
    create(&mut world, "gone", "");
    for (name, suffix) in [("gone", "100"), ("any", "101"), ("new", "102"), ("named", "153")] {
        world.expect(name, &format!("2001:db8:b::{suffix}"), "Serving", "");
    }

    world.now += 5;
    world.links(&["fd00::/64"]);
    world.expect("any", "2001:db8:b::101", "AddressUnavailable", "lost the prefix");
    assert_eq!(world.settle().pools["lan"].reason, "NoPrefix");
    world.pool(
        "lan",
        json!({"linkPrefix": {"suffixes": ["::100-::1ff"], "within": "fc00::/7"}, "announce": [{"l2": {}}]}),
    );
    world.announce();
    world.expect("any", "fd00::101", "Serving", "");
}
