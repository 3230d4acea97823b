//! What the Services take of the maps, and that they give it back.

use super::*;
use crate::isolation::in_namespace;
use crate::steer::layout::{FrontendKey, FrontendValue, MEMBERS, NAT};

fn open() -> Steer {
    Steer::open(EXPIRY).unwrap()
}

fn service(port: u16, weights: &[u32]) -> ServiceRules {
    let share = |(node, weight): (usize, &u32)| Share { node: id(node), weight: *weight, path: Path::Direct };
    let spread = Spread { shares: weights.iter().enumerate().map(share).collect(), relays: true, ..Spread::default() };
    rules(SocketAddr::from(([192, 0, 2, 1], port)), Entrance::Floating, spread)
}

fn with_affinity(mut rules: ServiceRules, pods: u32) -> ServiceRules {
    let pod =
        |number| Pod { address: pod(number as usize % 2, number), node: id(number as usize % 2), path: Path::Direct };
    rules.affinity = Some(EXPIRY);
    rules.groups[0].spread.as_mut().unwrap().pods = (0..pods).map(pod).collect();
    rules
}

fn with_ranges(rules: ServiceRules, count: u8) -> ServiceRules {
    let range = |number| format!("10.{number}.0.0/16").parse().unwrap();
    ServiceRules { allowed: Some((0..count).map(range).collect()), ..rules }
}

/// Returns the Services that found no room.
fn update(steer: &mut Steer, changes: impl IntoIterator<Item = (u64, Option<ServiceRules>)>) -> Vec<u64> {
    let changes = changes.into_iter().map(|(id, rules)| (ServiceId(id), rules.map(Arc::new))).collect();
    steer.update(&Neighbors::default(), &changes).unwrap().full.into_iter().map(|id| id.0).collect()
}

fn frontend(steer: &Steer, port: u16) -> FrontendValue {
    steer.services.frontends.known[&FrontendKey::from(&service(port, &[]).routes[0].frontend)]
}

fn has_table(steer: &Steer, key: u64) -> bool {
    steer.services.tables.map.get(&key, 0).is_ok()
}

/// How many frontends, tables, ranges, sets of pods, pods and counters there are.
fn sizes(steer: &Steer) -> [usize; 6] {
    let maps = &steer.services;
    [
        maps.frontends.known.len(),
        maps.tables.map.keys().count(),
        maps.ranges.map.keys().count(),
        maps.pod_sets.map.keys().count(),
        maps.pods.map.keys().count(),
        maps.counts().count(),
    ]
}

#[test]
fn services_with_proportional_weights_share_one_table() {
    let mut steer = open();
    let services = (1..=5000).map(|port: u16| (port.into(), Some(service(port, &[port.into(), 2 * u32::from(port)]))));
    update(&mut steer, services);
    assert_eq!(sizes(&steer)[..2], [10_000, 1]);
}

#[test]
fn when_tables_are_short_history_goes_first_and_then_newcomers() {
    let mut steer = open();
    steer.services.tables.capacity = 2;
    update(&mut steer, [(9, Some(service(9, &[1, 1])))]);
    update(&mut steer, [(9, Some(service(9, &[1, 2])))]);
    let earlier = frontend(&steer, 9).choices[1];
    assert!(has_table(&steer, earlier));

    let crowd =
        [(1, [1, 3]), (2, [1, 4]), (9, [1, 2])].map(|(port, weights)| (port.into(), Some(service(port, &weights))));
    assert_eq!(update(&mut steer, crowd), [2]);
    assert_eq!((sizes(&steer)[1], has_table(&steer, earlier)), (2, false));
    assert_eq!(frontend(&steer, 2).choices[0], u64::from(NAT));

    // A Service can still change its table, in the place of its last one.
    assert!(update(&mut steer, [(9, Some(service(9, &[1, 5])))]).is_empty());
    assert!([1, 9].iter().all(|port| has_table(&steer, frontend(&steer, *port).choices[0])));
}

#[test]
fn each_bound_is_reported() {
    let mut steer = open();
    let fits = |steer: &mut Steer, rules| {
        let full = update(steer, [(1, Some(rules))]);
        update(steer, [(1, None)]);
        assert_eq!(sizes(steer), [0; 6]);
        full.is_empty()
    };
    assert!(fits(&mut steer, service(1, &[1; MEMBERS])));
    assert!(!fits(&mut steer, service(1, &[1; MEMBERS + 1])));
    steer.services.ranges.capacity = 2;
    assert_eq!([2, 3].map(|count| fits(&mut steer, with_ranges(service(1, &[1]), count))), [true, false]);
    steer.services.pods.capacity = 2;
    assert_eq!([2, 3].map(|count| fits(&mut steer, with_affinity(service(1, &[1, 1]), count))), [true, false]);
    steer.services.frontends.capacity = 0;
    assert!(!fits(&mut steer, service(1, &[1])));
}

#[test]
fn a_frontend_that_moves_between_services_keeps_its_history() {
    let mut steer = open();
    for (from, to) in [(1, 2), (2, 1)] {
        update(&mut steer, [(from, Some(service(80, &[1, 1])))]);
        let before = frontend(&steer, 80);
        update(&mut steer, [(from, None), (to, Some(service(80, &[1, 2])))]);
        let after = frontend(&steer, 80);
        assert_eq!((after.service, after.choices[1]), (to, before.choices[0]));
        assert_eq!(sizes(&steer), [2, 2, 0, 0, 0, 1]);
    }
}

#[test]
fn affinity_costs_pods_plus_frontends() {
    let mut steer = open();
    let mut rules = with_affinity(service(1, &[1, 1]), 200);
    rules.routes = (1..=100).flat_map(|port| service(port, &[]).routes).collect();
    update(&mut steer, [(1, Some(rules))]);
    assert_eq!(sizes(&steer), [200, 2, 0, 1, 200, 1]);
}

#[test]
fn any_updates_leave_what_a_load_would() {
    in_namespace(|| {
        let mut steer = open();
        let mut services = Services::new();
        for step in 0..300 {
            let random = |salt: u64, limit: u64| moorlb_net::mix(step * 8 + salt) % limit;
            let id = random(0, 6);
            let mut rules = service(id as u16, &[1, random(1, 12) as u32]);
            if random(2, 2) == 0 {
                rules = with_ranges(rules, random(3, 4) as u8);
            }
            if random(4, 2) == 0 {
                rules = with_affinity(rules, random(5, 6) as u32);
            }
            let rules = Some(rules).filter(|_| random(6, 8) > 0);
            match &rules {
                Some(rules) => services.insert(ServiceId(id), Arc::new(rules.clone())),
                None => services.remove(&ServiceId(id)),
            };
            update(&mut steer, [(id, rules)]);
            if step % 20 == 19 {
                let before = (sizes(&steer), steer.services.frontends.known.clone());
                steer.load(&Neighbors::default(), &services).unwrap();
                assert_eq!((sizes(&steer), steer.services.frontends.known.clone()), before, "step {step}");
                let tables = before.1.values().flat_map(|value| value.choices).filter(|key| layout::is_table(*key));
                assert_eq!(BTreeSet::from_iter(tables), steer.services.tables.map.keys().flatten().collect());
            }
        }
        steer.load(&Neighbors::default(), &Services::new()).unwrap();
        assert_eq!(sizes(&steer), [0; 6]);
    });
}
