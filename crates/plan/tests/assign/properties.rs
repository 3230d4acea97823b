//! Random histories, in which the controller writes only part of each plan before the next change arrives.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use moorlb_api::l2::LeaseReport;
use moorlb_net::{Mac, Port, PortRange, mix};
use moorlb_plan::assign::{Decision, Plan};
use moorlb_plan::model::{Assignment, Service};
use moorlb_plan::pools::{Catalog, Pools};
use moorlb_plan::{Key, Snapshot};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;
use serde_json::json;

use crate::world::World;

const SERVICES: &[&str] = &["a", "b", "c", "d", "other/e"];
const PORTS: &[&str] = &["TCP/80", "UDP/80", "TCP/443"];
const RANGES: &[&str] = &["", "", "", "UDP/78-82", "UDP/82-85,TCP/440-444"];
/// As an entry, it makes a DHCP pool.
const DHCP: &str = "dhcp";
const POOLS: &[&str] = &["p", "q", "r"];
const ENTRIES: &[&str] =
    &["10.0.0.1-10.0.0.2", "10.0.0.2/31", "10.0.0.9", "192.0.2.1-192.0.2.5", "fd00::/126", "junk", DHCP];

#[derive(Clone, Debug)]
enum Step {
    Apply {
        name: &'static str,
        ports: Vec<&'static str>,
        asks: Vec<(&'static str, &'static str)>,
        ranges: &'static str,
        dual: bool,
    },
    Delete(&'static str),
    Pool {
        name: &'static str,
        entries: Vec<&'static str>,
        priority: i32,
        restricted: bool,
    },
    DeletePool(&'static str),
    Node(u8),
    AgentStops(u8),
    Listen(u8),
    /// Another controller empties every Service's `status.loadBalancer`.
    StatusCleared,
    /// The DHCP server grants each lease one of four addresses or none, whoever else has it.
    Grant(u64),
    Announce,
    Wait,
}

fn step(with_pools: bool) -> impl Strategy<Value = Step> {
    let asks = [
        ("moorlb.io/pool", "nodes"),
        ("moorlb.io/forwarding", "junk"),
        ("moorlb.io/pool", "p"),
        ("moorlb.io/addresses", "10.0.0.2"),
        ("moorlb.io/sharing-key", "k"),
    ];
    let asks = subsequence(asks[..if with_pools { 5 } else { 2 }].to_vec(), 0..=1 + usize::from(with_pools));
    let apply = (select(SERVICES), subsequence(PORTS, 1..=2), asks, select(RANGES), any::<bool>());
    let pool = (select(POOLS), subsequence(ENTRIES, 1..=2), 0..2, prop::bool::weighted(0.2));
    let pool_weight = u32::from(with_pools);
    prop_oneof![
        8 => apply.prop_map(|(name, ports, asks, ranges, dual)| Step::Apply { name, ports, asks, ranges, dual }),
        2 => select(SERVICES).prop_map(Step::Delete),
        4 * pool_weight => pool.prop_map(|(name, entries, priority, restricted)| Step::Pool { name, entries, priority, restricted }),
        pool_weight => select(POOLS).prop_map(Step::DeletePool),
        2 => (1..=3_u8).prop_map(Step::Node),
        1 => (1..=3_u8).prop_map(Step::AgentStops),
        1 => (1..=3_u8).prop_map(Step::Listen),
        3 * pool_weight => any::<u64>().prop_map(Step::Grant),
        4 => select(vec![Step::StatusCleared, Step::Announce, Step::Announce, Step::Wait]),
    ]
}

fn take(world: &mut World, step: &Step) {
    match step.clone() {
        Step::Apply { name, ports, mut asks, ranges, dual } => {
            asks.push(("moorlb.io/port-ranges", ranges));
            let families = if dual { json!(["IPv4", "IPv6"]) } else { json!(["IPv4"]) };
            world.apply(name, &ports, json!({"annotations": BTreeMap::from_iter(asks), "ipFamilies": families}));
        }
        Step::Delete(name) => world.delete(name),
        Step::Pool { name, entries, priority, restricted } => {
            let namespaces = if restricted { vec!["other"] } else { vec![] };
            let mut spec = json!({"addresses": entries});
            if entries.contains(&DHCP) {
                spec = json!({"dhcp": {}, "announce": [{"l2": {}}]});
            }
            (spec["priority"], spec["namespaces"]) = (json!(priority), json!(namespaces));
            world.pool(name, spec);
        }
        Step::DeletePool(name) => drop(world.snapshot.pools.remove(name)),
        Step::Node(number) => world.add_node(number),
        Step::AgentStops(number) => drop(world.snapshot.agents.remove(&format!("n{number}"))),
        Step::Listen(number) => world.listen(&format!("n{number}"), "0.0.0.0", 443),
        Step::StatusCleared => world.snapshot.services.values_mut().for_each(|s| s.status.ingress = Default::default()),
        Step::Grant(luck) => {
            let macs: BTreeSet<_> =
                records(&world.snapshot).filter_map(|(_, one)| Some(one.lease.as_ref()?.mac)).collect();
            let report = |(index, mac): (u64, &Mac)| {
                let addresses = ["10.0.0.2", "10.0.0.20", "10.0.0.21", "192.0.2.1", ""];
                let address = addresses[mix(luck ^ index) as usize % addresses.len()].parse().ok();
                let (server, via) = (Some([10, 0, 0, 254].into()), Some(mac.to_string()));
                LeaseReport { mac: mac.to_string(), address, expires: Some(0), server, via, ..LeaseReport::default() }
            };
            world.links(&["10.0.0.0/24"]);
            ["n1", "n2", "n3"]
                .into_iter()
                .for_each(|node| world.l2(node).leases = (0..).zip(&macs).map(report).collect());
        }
        Step::Announce => world.hold_all(),
        Step::Wait => world.now += 100,
    }
}

/// Each node name or address that a record holds, with each port on it.
fn holdings(assignment: &Assignment) -> BTreeSet<(String, Port)> {
    let floating = assignment.addresses.iter().map(|address| (address.to_string(), &assignment.ports));
    let places = assignment.nodes().map(|(node, ports)| (node.to_owned(), ports)).chain(floating);
    places
        .flat_map(|(place, ports)| ports.iter().flat_map(PortRange::each).map(move |port| (place.clone(), port)))
        .collect()
}

fn records(snapshot: &Snapshot) -> impl Iterator<Item = (&Key, &Assignment)> {
    snapshot.services.values().filter_map(|service| Some((&service.key, service.assignment()?)))
}

fn assert_nothing_is_held_twice(world: &World) {
    let mut holders = BTreeMap::new();
    for (key, assignment) in records(&world.snapshot) {
        for holding in assignment.parts().flat_map(holdings).collect::<BTreeSet<_>>() {
            assert_eq!(holders.insert(holding.clone(), key), None, "{key} also holds {holding:?}");
        }
    }
}

/// What the Service still wants and holds, it keeps. Only a host listener, its own request or the DHCP server can take
/// it away, or its first minute or its past can give it something better.
fn assert_no_incumbent_is_evicted(world: &World, plan: &Plan, edited: &BTreeSet<Key>) {
    for (key, before) in records(&world.snapshot) {
        let (service, after) = (&world.snapshot.services[key], &plan.services[key].assignment);
        let provisional =
            before.provisional_until.is_some_and(|until| world.now < until) && !world.snapshot.pools.is_empty();
        let asks = service.request.pool.is_some() || !service.request.addresses.is_empty();
        let is_named =
            |address: &IpAddr| world.snapshot.services.values().any(|one| one.request.addresses.contains(address));
        let yields =
            before.yields_until.is_some_and(|until| world.now < until) && before.addresses.iter().any(is_named);
        let is_leased = before.lease.is_some() && before.lease != after.lease;
        let returns = before.is_on_nodes() && world.memory.values().any(|entry| entry.services.contains(key));
        if provisional || yields || is_leased || returns || (asks && edited.contains(key)) {
            continue;
        }
        for (place, port) in holdings(before).difference(&holdings(after)) {
            let listened =
                port.number == 443 && world.snapshot.reports.get(place).is_some_and(|r| !r.listeners.is_empty());
            let dropped_family = place.contains(':') && service.families.len() == 1;
            assert!(
                listened || dropped_family || !service.wanted_ports().overlaps(*port),
                "{key} loses {port} on {place}"
            );
        }
    }
}

/// A newly given address lies in its pool, is no node's, and joins only Services with the same key.
fn assert_new_addresses_are_rightful(world: &World, plan: &Plan) {
    let catalog = Catalog::of(&world.snapshot);
    let pools = Pools::of(&world.snapshot, &catalog);
    let had = |key: &Key, address: &IpAddr| {
        world.snapshot.services[key].assignment().is_some_and(|a| a.addresses.contains(address))
    };
    for (key, decision) in &plan.services {
        for address in decision.assignment.addresses.iter().filter(|address| !had(key, address)) {
            let (service, pool) = (&world.snapshot.services[key], pools.get(&decision.assignment.pool));
            let lease =
                |record: &Assignment| record.lease.as_ref().filter(|_| address.is_ipv4()).map(|lease| lease.mac);
            let is_admitted =
                pool.is_some_and(|pool| pool.contains(*address) && pool.refusal(service, &world.snapshot).is_none());
            assert!(is_admitted || lease(&decision.assignment).is_some(), "{key} got {address}");
            assert!(world.snapshot.nodes.values().all(|node| !node.internal.contains(address)));
            let others =
                plan.services.iter().filter(|(other, d)| *other != key && d.assignment.addresses.contains(address));
            let others = others
                .filter(|(_, d)| lease(&d.assignment).is_none() || lease(&d.assignment) != lease(&decision.assignment));
            for other in others.map(|(other, _)| &world.snapshot.services[other]) {
                assert!(
                    service.request.sharing_key.is_some() && service.request.sharing_key == other.request.sharing_key
                );
                assert_eq!(key.namespace(), other.key.namespace());
            }
        }
    }
}

/// The snapshot's tables are sorted, so order can only enter through the lists inside objects.
fn assert_order_does_not_matter(world: &World, plan: &Plan) {
    let mut mirrored = world.clone();
    mirrored.snapshot.services = world.snapshot.services.clone().into_iter().rev().collect();
    for service in mirrored.snapshot.services.values_mut() {
        service.ports.reverse();
        let shares = service.status.assignment.iter_mut().flat_map(|assignment| {
            assignment.shares.reverse();
            &mut assignment.shares
        });
        shares.for_each(|share| share.nodes.reverse());
    }
    mirrored.snapshot.reports.values_mut().for_each(|report| report.listeners.reverse());
    for (key, mut decision) in mirrored.plan().services {
        // What it is leaving is copied as it stands.
        let mirrored_part = decision.assignment.leaving.last_mut().filter(|part| {
            let earlier = world.snapshot.services[&key].assignment();
            earlier.is_some_and(|earlier| earlier.is_on_nodes() && part.held.is_on_nodes())
        });
        if let Some(part) = mirrored_part {
            part.held.shares.reverse();
            part.held.shares.iter_mut().for_each(|share| share.nodes.reverse());
        }
        let expected = &plan.services[&key];
        assert_eq!((&decision.assignment, decision.reason), (&expected.assignment, expected.reason));
        assert_eq!(decision.ingress.addresses, expected.ingress.addresses);
    }
}

fn live(history: &[(Step, u64)]) {
    let mut world = World::with_nodes(3);
    // Services whose latest request has not been met yet.
    let mut edited = BTreeSet::new();
    for (step, luck) in history {
        take(&mut world, step);
        if let Step::Apply { name, .. } = step {
            edited.insert(crate::world::key(name));
        }
        let plan = world.plan();
        assert_no_incumbent_is_evicted(&world, &plan, &edited);
        assert_new_addresses_are_rightful(&world, &plan);
        assert_order_does_not_matter(&world, &plan);
        world.memory = plan.memory.clone();
        for (index, (key, decision)) in (0..).zip(&plan.services) {
            if !mix(luck ^ index).is_multiple_of(3) {
                world.write(key, decision);
                if decision.reason.is_ready() {
                    edited.remove(key);
                }
                assert_nothing_is_held_twice(&world);
            }
        }
    }
    world.settle();
    assert_nothing_is_held_twice(&world);
    assert_services_return_to_their_addresses(world);
}

/// Deletes every Service, and creates them again the other way round.
fn assert_services_return_to_their_addresses(mut world: World) {
    world.now += 100;
    let before = world.settle().services;
    let services = std::mem::take(&mut world.snapshot.services);
    world.settle();
    let catalog = Catalog::of(&world.snapshot);
    let snapshot = world.snapshot.clone();
    let pools = Pools::of(&snapshot, &catalog);
    // One that is no longer entitled to its address, or that only waits, may take another's.
    let is_entitled = |service: &Service| {
        let Decision { assignment, reason, message, .. } = &before[&service.key];
        let is_alone = |address| before.values().filter(|one| one.assignment.addresses.contains(address)).count() == 1;
        let is_open = pools.usable().any(|pool| {
            pool.name == assignment.pool && !pool.is_dynamic() && service.families.len() == assignment.addresses.len()
        });
        reason.is_ready() && is_open && !message.contains("Warning") && assignment.addresses.iter().all(is_alone)
    };
    for service in services.into_values().rev().filter(is_entitled) {
        let key = service.key.clone();
        world.snapshot.services.insert(key.clone(), Service { status: Default::default(), ..service });
        assert_eq!(world.settle().services[&key].assignment.addresses, before[&key].assignment.addresses, "{key}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 200, ..Default::default() })]

    #[test]
    fn node_ports_have_one_holder_who_keeps_them(history in prop::collection::vec((step(false), any::<u64>()), 1..30)) {
        live(&history);
    }

    #[test]
    fn addresses_are_never_duplicated_or_renumbered(history in prop::collection::vec((step(true), any::<u64>()), 1..40)) {
        live(&history);
    }

    /// Services created in the same second, as one `kubectl apply` does, reach the controller in any order.
    #[test]
    fn the_order_of_arrival_does_not_matter(steps in prop::collection::vec(step(true), 1..12), seed: u64) {
        let mut by_name = BTreeMap::new();
        for step in steps {
            if let Step::Apply { name, .. } | Step::Pool { name, .. } = step {
                by_name.insert(name, step);
            }
        }
        let plan_of = |steps: Vec<&Step>| {
            let mut world = World::with_nodes(3);
            for step in steps {
                world.now = 0;
                take(&mut world, step);
            }
            world.settle()
        };
        let mut shuffled: Vec<_> = (0..).zip(by_name.values()).collect();
        shuffled.sort_by_key(|(index, _)| mix(seed ^ index));
        prop_assert_eq!(plan_of(by_name.values().collect()), plan_of(shuffled.into_iter().map(|(_, step)| step).collect()));
    }
}
