//! Addresses through deletion, restores and rebuilt clusters.

use moorlb_plan::model::{Remembered, read_memory};
use serde_json::json;

use crate::world::{World, key};

fn with_pool(addresses: &str) -> World {
    let mut world = World::with_nodes(1);
    world.pool("lan", json!({"addresses": [addresses]}));
    world
}

fn create(world: &mut World, name: &str) -> String {
    world.ask(name, &[]);
    moorlb_plan::text::join(world.record(name).addresses)
}

fn delete(world: &mut World, name: &str) {
    world.delete(name);
    world.now += 100;
    world.settle();
}

#[test]
fn services_that_return_in_reverse_order_keep_their_addresses() {
    let mut world = with_pool("10.0.0.1-10.0.0.26");
    let names: Vec<_> = ('a'..='z').map(|letter| format!("shop/{letter}")).collect();
    let before: Vec<_> = names.iter().map(|name| create(&mut world, name)).collect();
    names.iter().for_each(|name| delete(&mut world, name));
    for (name, address) in names.iter().zip(before).rev() {
        assert_eq!(create(&mut world, name), address);
    }
}

#[test]
fn a_stranger_gets_what_was_never_used_then_the_longest_unused_and_the_pool_fills() {
    let mut world = with_pool("10.0.0.1-10.0.0.4");
    assert_eq!(["a", "b", "c"].map(|name| create(&mut world, name)), ["10.0.0.1", "10.0.0.2", "10.0.0.3"]);
    ["c", "a", "b"].into_iter().for_each(|name| delete(&mut world, name));
    assert_eq!(["w", "x", "y"].map(|name| create(&mut world, name)), ["10.0.0.4", "10.0.0.3", "10.0.0.1"]);
    // The address is now x's, also while x is away.
    delete(&mut world, "x");
    assert_eq!(["c", "x"].map(|name| create(&mut world, name)), ["10.0.0.2", "10.0.0.3"]);
    world.ask("b", &[]);
    world.expect("b", "", "PoolExhausted", "No address is free");
}

#[test]
fn an_address_that_a_service_has_moved_from_counts_as_used() {
    let mut world = with_pool("10.0.0.1-10.0.0.3");
    create(&mut world, "a");
    world.ask("a", &[("addresses", "10.0.0.3")]);
    world.settle();
    world.now += 100;
    world.settle();
    assert_eq!(["b", "c"].map(|name| create(&mut world, name)), ["10.0.0.2", "10.0.0.1"]);
}

#[test]
fn sharers_return_together_and_a_pool_that_had_to_be_named_must_be_named_again() {
    let mut world = with_pool("10.0.0.1-10.0.0.9");
    world.pool("public", json!({"addresses": ["203.0.113.1"], "autoAssign": false}));
    create(&mut world, "first");
    let share = |world: &mut World, name, port| {
        world.apply(name, &[port], json!({"annotations": {"moorlb.io/sharing-key": "dns"}}));
        world.expect(name, "10.0.0.2", "Serving", "");
    };
    share(&mut world, "tcp", "TCP/53");
    share(&mut world, "udp", "UDP/53");
    world.ask("web", &[("pool", "public")]);
    world.expect("web", "203.0.113.1", "Serving", "");
    ["first", "udp", "tcp", "web"].into_iter().for_each(|name| delete(&mut world, name));
    share(&mut world, "udp", "UDP/53");
    share(&mut world, "tcp", "TCP/53");
    assert_eq!(create(&mut world, "web"), "10.0.0.3");
}

#[test]
fn in_a_rebuilt_cluster_even_a_service_that_came_before_its_pool_returns() {
    let mut old = with_pool("10.0.0.1-10.0.0.9");
    assert_eq!(["a", "b"].map(|name| create(&mut old, name))[1], "10.0.0.2");
    let data = old.memory.iter().map(|(address, entry)| (Remembered::key(*address), entry.encode()));
    let data = data.chain([("junk".to_owned(), "{}".to_owned()), ("10.0.0.9".to_owned(), "junk".to_owned())]).collect();

    let mut new = World::with_nodes(1);
    new.ask("b", &[]);
    new.expect("b", "192.0.2.1", "Serving", "");
    new.now += 1000;
    let (memory, unreadable) = read_memory(&data);
    assert_eq!(unreadable, ["10.0.0.9", "junk"]);
    new.memory = memory;
    new.pool("lan", json!({"addresses": ["10.0.0.1-10.0.0.9"]}));
    new.expect("b", "10.0.0.2", "Serving", "");
}

#[test]
fn the_memory_fits_a_config_map_and_forgets_the_longest_unused() {
    let mut world = with_pool("2001:db8::/64");
    let address = |number: u128| std::net::Ipv6Addr::from_bits((0x2001_0db8 << 96) + number).into();
    let entry = |number| Remembered {
        services: vec![key(&format!("s{number}"))],
        freed: Some(number as i64),
        ..<_>::default()
    };
    world.memory = (1..=30_000).map(|number| (address(number), entry(number))).collect();
    let memory = world.settle().memory;
    let size: usize = memory.iter().map(|(address, one)| Remembered::key(*address).len() + one.encode().len()).sum();
    assert!(size < 1 << 20 && memory.len() > 10_000, "{} entries in {size} bytes", memory.len());
    assert_eq!(memory.keys().next(), Some(&address(30_001 - memory.len() as u128)));
}

#[test]
fn of_two_records_that_name_one_address_the_one_that_serves_keeps_it() {
    for port in ["TCP/80", "TCP/443"] {
        let mut world = with_pool("10.0.0.1-10.0.0.9");
        world.apply("older", &[port], json!({}));
        world.settle();
        assert_eq!(create(&mut world, "serving"), "10.0.0.2");
        world.service("older").status.assignment.as_mut().unwrap().addresses = vec![[10, 0, 0, 2].into()];
        let (reason, message) = world.plan().services[&key("older")].warning.clone().unwrap();
        assert!(
            reason == "DuplicateAddress" && message.contains("10.0.0.2, which Service default/serving"),
            "{message}"
        );
        world.expect("older", "10.0.0.1", "Serving", "");
        assert_eq!(world.record("older").leaving, []);
        world.expect("serving", "10.0.0.2", "Serving", "");
    }
}

#[test]
fn one_apply_gives_an_address_to_the_service_that_names_it_further_down() {
    let mut world = with_pool("10.0.0.1-10.0.0.3");
    assert_eq!(create(&mut world, "any"), "10.0.0.1");
    world.ask("named", &[("addresses", "10.0.0.1")]);
    world.expect("any", "10.0.0.2", "Serving", "still answers on 10.0.0.1");
    world.now += 5;
    world.expect("named", "10.0.0.1", "Serving", "");

    world.now += 60;
    world.ask("late", &[("addresses", "10.0.0.2")]);
    world.expect("late", "", "AddressUnavailable", "held by Service default/any");
}
