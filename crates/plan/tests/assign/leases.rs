//! DHCP pools, with the agents' reports made up.

use moorlb_net::Mac;
use serde_json::{Value, json};

use crate::world::World;

fn with_dhcp() -> World {
    let mut world = World::with_nodes(2);
    world.links(&["192.0.2.0/24"]);
    world.pool("lan", json!({"dhcp": {}, "announce": [{"l2": {}}]}));
    world.ask("web", &[]);
    world
}

fn mac(world: &mut World, name: &str) -> Mac {
    world.record(name).lease.unwrap().mac
}

/// Every node says this of the Service's lease.
fn report(world: &mut World, name: &str, mut report: Value) {
    let mac = mac(world, name).to_string();
    (report["mac"], report["expires"]) = (json!(mac), json!(1_800_000_000));
    (report["server"], report["via"]) = (json!("192.0.2.254"), json!("02:00:00:00:00:fe"));
    for node in ["n1", "n2"] {
        world.l2(node).leases.retain(|lease| lease.mac != mac);
        world.l2(node).leases.push(serde_json::from_value(report.clone()).unwrap());
    }
    world.announce();
}

#[test]
fn each_turn_of_a_lease_shows_in_the_condition() {
    let mut world = with_dhcp();
    world.expect("web", "", "AwaitingLease", "asks for one for the MAC 02:");
    report(&mut world, "web", json!({"trouble": "Unanswered"}));
    world.expect("web", "", "AwaitingLease", "No DHCP server offers");
    report(&mut world, "web", json!({"address": "192.0.2.50"}));
    world.expect("web", "192.0.2.50", "Serving", "leased by DHCP");
    report(&mut world, "web", json!({"address": "192.0.2.50", "trouble": "Unanswered"}));
    world.expect("web", "192.0.2.50", "Serving", "the lease ends at 2027-01-15T08:00:00Z");

    report(&mut world, "web", json!({"address": "192.0.2.50", "trouble": "Refused", "message": "no\u{1b}"}));
    world.expect("web", "192.0.2.50", "Serving", r#"refuses 192.0.2.50 ("no\u{1b}")"#);
    world.snapshot.reports.get_mut("n2").unwrap().draining = vec!["default/web".into()];
    report(&mut world, "web", json!({"address": "192.0.2.51"}));
    world.expect("web", "192.0.2.51", "Serving", "changed its address from 192.0.2.50");
    assert_eq!(world.record("web").leaving.len(), 1);
    world.now += 30;
    assert_eq!(world.record("web").leaving, []);

    report(&mut world, "web", json!({"trouble": "Expired"}));
    world.expect("web", "", "LeaseExpired", "lease on 192.0.2.51 has run out");
    assert_eq!(world.record("web").leaving, []);
    report(&mut world, "web", json!({"trouble": "Refused"}));
    world.expect("web", "", "LeaseRefused", "refuses 192.0.2.51");
}

#[test]
fn an_address_that_something_else_has_is_declined() {
    let mut world = with_dhcp();
    world.pool("fixed", json!({"addresses": ["192.0.2.60"], "autoAssign": false}));
    world.ask("other", &[("pool", "fixed")]);
    for address in ["192.0.2.60", "192.0.2.2"] {
        report(&mut world, "web", json!({"address": address}));
        world.expect("web", "", "LeaseRefused", "is taken");
        assert_eq!(world.record("web").lease.unwrap().taken, address.parse().ok());
    }
    world.conflict("192.0.2.61");
    report(&mut world, "web", json!({"address": "192.0.2.61"}));
    world.expect("web", "", "AddressConflict", "02:00:00:00:00:99");
    assert_eq!(world.record("web").lease.unwrap().taken, Some([192, 0, 2, 61].into()));
}

#[test]
fn a_lease_keeps_its_mac_through_a_rebuild_and_sharers_have_one() {
    let mut world = with_dhcp();
    report(&mut world, "web", json!({"address": "192.0.2.50"}));
    let mut rebuilt = with_dhcp();
    rebuilt.settings.cluster_id = "another".into();
    assert_ne!(mac(&mut rebuilt.clone(), "web"), mac(&mut world, "web"));
    rebuilt.memory = world.memory.clone();
    assert_eq!(mac(&mut rebuilt, "web"), mac(&mut world, "web"));
    assert_eq!(rebuilt.record("web").lease.unwrap().before, Some([192, 0, 2, 50].into()));

    let keyed = json!({"annotations": {"moorlb.io/sharing-key": "dns"}});
    world.apply("tcp", &["TCP/53"], keyed.clone());
    report(&mut world, "tcp", json!({"address": "192.0.2.53"}));
    world.apply("udp", &["UDP/53"], keyed.clone());
    world.apply("elsewhere/udp", &["UDP/54"], keyed);
    world.expect("udp", "192.0.2.53", "Serving", "");
    world.expect("elsewhere/udp", "", "AwaitingLease", "");
}

#[test]
fn another_node_asks_when_the_first_has_gone_and_a_deleted_pool_ends_no_lease() {
    let mut world = with_dhcp();
    let first = world.record("web").lease.unwrap().node;
    let agent = world.snapshot.agents.remove_entry(&first);
    assert_ne!(world.record("web").lease.unwrap().node, first);
    world.snapshot.agents.extend(agent);
    report(&mut world, "web", json!({"address": "192.0.2.50"}));
    world.snapshot.pools.clear();
    world.expect("web", "192.0.2.50", "Serving", "leased by DHCP");
}
