//! Loading, changing and watching the tables.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use moorlb_kernel::{deliver, nft};
use moorlb_net::rules::{Backend, BackendGroup, NodeRules, Route, RuleChanges, ServiceId, ServiceRules, Services};
use moorlb_net::{Family, Protocol, mix};

use crate::support::{address, backends, group, isolated, listing, load, open, pod, route, service, sh, update};

/// A seeded mixture of everything that rules can be. Frontends pass between Services from one seed to the next.
fn mixture(seed: u64) -> (NodeRules, Services) {
    let mut state = seed;
    let mut below = move |limit: u16| {
        state = mix(state.wrapping_add(0x9e37_79b9));
        (state % u64::from(limit)) as u16
    };
    let mut node = NodeRules::default();
    let mut services = Services::new();
    let mut taken = BTreeSet::new();
    for _ in 0..8 {
        let mut rules = ServiceRules {
            affinity: (below(3) == 0).then(|| Duration::from_secs(10 + u64::from(below(3)))),
            delegated: below(8) == 0,
            masqueraded: below(4) == 0,
            ..ServiceRules::default()
        };
        let mut allowed = Vec::new();
        for index in 0..=usize::from(below(2)) {
            let family = Family::BOTH[usize::from(below(2))];
            let range = |net| IpNet::new(address(family, net as u8, 0), if family == Family::V4 { 16 } else { 32 });
            let port = (below(4) == 0).then_some(90);
            let backend = |host| Backend { address: pod(family, host), port, local: host < 3 };
            let inside: Arc<[_]> = (below(3)..below(7)).map(backend).collect();
            let local: Arc<[_]> = inside.iter().copied().filter(|backend| backend.local).collect();
            let outside = Arc::clone(if below(2) == 0 { &inside } else { &local });
            rules.groups.push(BackendGroup { inside, outside, local, ..BackendGroup::default() });
            let route = route(address(family, 1, below(2)), Protocol::ALL[usize::from(below(3))], 80);
            if taken.insert(route.frontend) {
                rules.routes.push(Route { group: index, target_port: 80 + below(2), ..route });
            }
            rules.vips.push(address(family, 1, below(9)));
            allowed.extend((below(2)..below(4)).flat_map(|net| range(net * 2)));
            node.pod_networks.extend(range(below(12)));
            node.aggregates = Vec::from_iter(range(below(2)));
            node.node_addresses = vec![address(family, 3, below(2))];
        }
        rules.routes.sort_by_key(|route| route.frontend);
        rules.allowed = (below(3) == 0).then(|| IpNet::aggregate(&allowed).into());
        services.insert(ServiceId(below(10).into()), rules.into());
    }
    (node, services)
}

fn loaded(seed: u64) -> deliver::Deliver {
    let (node, services) = mixture(seed);
    let mut stage = open();
    stage.load(&node, &services).unwrap();
    stage
}

#[test]
fn differences_end_where_a_fresh_load_would() {
    isolated();
    let mut stage = loaded(0);
    for seed in 1..=24 {
        let (node, services) = mixture(seed);
        let changes: RuleChanges = (0..10).map(ServiceId).map(|id| (id, services.get(&id).cloned())).collect();
        stage.update(&node, &changes).unwrap();
        assert!(!stage.is_damaged(), "seed {seed}");
        if seed.is_multiple_of(6) {
            let stepwise = listing();
            stage = loaded(seed);
            assert_eq!(stepwise, listing(), "seed {seed}");
        }
    }
}

#[test]
fn damage_is_repaired_and_other_tables_are_no_damage() {
    isolated();
    let mut stage = loaded(1);
    let (node, services) = mixture(1);
    let intact = listing();
    let damages = [
        "flush ruleset",
        "flush chain ip6 moorlb prerouting",
        "flush map ip moorlb backends",
        "insert rule ip moorlb prerouting drop",
        "add table ip moorlb { flags dormant; }",
        "add chain ip moorlb output { policy drop; }",
    ];
    for damage in damages {
        nft::commit(damage).unwrap();
        stage.renew().ok();
        assert!(stage.is_damaged() && stage.is_damaged(), "{damage}");
        stage.load(&node, &services).unwrap();
        assert!(!stage.is_damaged(), "{damage}");
        assert_eq!(listing(), intact, "{damage}");
    }
    nft::commit("add table ip neighbour").unwrap();
    stage.renew().unwrap();
    assert!(!stage.is_damaged());
}

#[test]
fn an_earlier_agents_tables_are_renewed_unless_they_are_gone() {
    isolated();
    loaded(1);
    let earlier = listing();
    let mut stage = deliver::Deliver::open(Duration::from_secs(7200), Default::default()).unwrap();
    stage.renew().unwrap();
    assert!(sh("nft list set ip6 moorlb alive").contains("timeout 2h"));
    assert!(!stage.is_damaged());
    assert!(stage.update(&NodeRules::default(), &RuleChanges::new()).is_err());
    assert_eq!(listing(), earlier);
    deliver::remove().unwrap();
    assert_eq!(listing(), BTreeSet::new());
    assert!(stage.renew().is_err());
}

#[test]
fn nothing_to_do_is_no_transaction() {
    let mut stage = isolated();
    let rules = service(Family::V4, [80], group(backends(Family::V4, 1..=3)));
    load(&mut stage, [rules.clone()]);
    let generation = nft::generation().unwrap();
    update(&mut stage, 0, rules);
    update(&mut stage, 1, None);
    assert!(!stage.resurvey().unwrap());
    assert_eq!(nft::generation().unwrap(), generation);
}

#[test]
fn a_saved_ruleset_loads_again() {
    isolated();
    for seed in 3..6 {
        loaded(seed);
        let before = listing();
        nft::commit(&format!("flush ruleset\n{}", sh("nft list ruleset"))).unwrap();
        assert_eq!(listing(), before, "seed {seed}");
    }
}
