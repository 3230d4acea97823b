//! The deliver stage against the real `nft` and kernel, each test in an empty network namespace of its own.

#![cfg(test)]

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use moorlb_kernel::deliver::{self, Applied, Deliver};
use moorlb_kernel::nft;
use moorlb_net::{Backend, Delivery, Frontend, Port, Protocol, Route, mix};

fn isolated() -> Deliver {
    #[allow(unsafe_code)]
    // SAFETY: only the network namespace is unshared, and only for this test's thread.
    let unshared = unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) };
    unshared.expect("this test makes a network namespace, so it needs root: run make test");
    Deliver::open(Duration::from_secs(900)).unwrap()
}

/// The ruleset's lines, with each element on its own and in no particular order.
fn listing() -> BTreeSet<(String, String)> {
    let output = Command::new("nft").args(["--json", "list", "ruleset"]).output().unwrap();
    let ruleset: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let objects = ruleset["nftables"].as_array().unwrap().iter().flat_map(|object| object.as_object().unwrap());
    let mut lines = BTreeSet::new();
    for (index, (kind, object)) in objects.filter(|(_, object)| object["name"] != "alive").enumerate() {
        let place = format!("{kind} {} {} {}", object["family"], object["name"], object["chain"]);
        lines.extend(
            object["elem"].as_array().into_iter().flatten().map(|element| (place.clone(), element.to_string())),
        );
        lines.insert((place, format!("{index} {}", object["expr"])));
    }
    lines.retain(|(place, _)| !place.starts_with("metainfo"));
    lines
}

/// A seeded mixture of everything that a route can be.
fn delivery(seed: u64) -> Arc<Delivery> {
    let mut state = seed;
    let mut below = move |limit: u64| {
        state = mix(state.wrapping_add(0x9e37_79b9));
        state % limit
    };
    let mut delivery = Delivery::default();
    for _ in 0..12 {
        let v6 = below(2) == 1;
        let address = |net: u64, host: u64| match v6 {
            true => format!("fd00:{net}::{host}"),
            false => format!("10.{net}.0.{host}"),
        };
        let backend = |host| Backend {
            address: std::net::SocketAddr::new(address(2, host).parse().unwrap(), 80),
            local: host < 3,
        };
        let inside: Arc<[_]> = (below(3)..below(7)).map(backend).collect();
        let range = |net| format!("{}/{}", address(net, 0), if v6 { 32 } else { 16 }).parse().unwrap();
        let route = Route {
            outside: inside.iter().copied().filter(|backend| backend.local || seed.is_multiple_of(2)).collect(),
            inside,
            affinity: below(6) == 0,
            allowed: (below(3) == 0).then(|| (below(2)..below(4)).map(range).collect()),
            delegated: below(8) == 0,
            ..Route::default()
        };
        let port = Port { protocol: Protocol::ALL[below(3) as usize], number: 80 };
        let frontend = Frontend { address: address(1, below(2)).parse().unwrap(), port };
        delivery.routes.insert(frontend, route.into());
        delivery.floating.insert(address(1, below(9)).parse().unwrap());
        delivery.pod_networks.push(range(below(12)));
        delivery.node_addresses = vec![address(3, below(2)).parse().unwrap()];
    }
    Arc::new(delivery)
}

#[test]
fn differences_end_where_a_fresh_load_would() {
    let mut stage = isolated();
    assert_eq!(stage.apply(&delivery(0)).unwrap(), Applied::Whole);
    for seed in 1..=24 {
        assert_eq!(stage.apply(&delivery(seed)).unwrap(), Applied::Difference, "seed {seed}");
        if seed.is_multiple_of(6) {
            let stepwise = listing();
            stage = Deliver::open(Duration::from_secs(900)).unwrap();
            assert_eq!(stage.apply(&delivery(seed)).unwrap(), Applied::Whole);
            assert_eq!(stepwise, listing(), "seed {seed}");
        }
    }
}

#[test]
fn damage_is_repaired_and_other_tables_are_no_damage() {
    let (mut stage, delivery) = (isolated(), delivery(1));
    stage.apply(&delivery).unwrap();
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
        assert_eq!(stage.apply(&delivery).unwrap(), Applied::Repair, "{damage}");
        assert_eq!(listing(), intact, "{damage}");
    }
    nft::commit("add table ip neighbour").unwrap();
    assert_eq!(stage.apply(&delivery).unwrap(), Applied::Nothing);
}

#[test]
fn a_cached_plan_replaces_only_tables_that_are_gone() {
    isolated().apply(&delivery(1)).unwrap();
    let newer = listing();
    let resume = || {
        let mut stage = Deliver::open(Duration::from_secs(900)).unwrap();
        stage.adopt(delivery(2));
        stage.apply(&delivery(2)).unwrap()
    };
    assert_eq!(resume(), Applied::Nothing);
    assert_eq!(listing(), newer);
    deliver::remove().unwrap();
    assert_eq!(listing(), BTreeSet::new());
    assert_eq!(resume(), Applied::Whole);
}

#[test]
fn a_saved_ruleset_loads_again() {
    isolated().apply(&delivery(3)).unwrap();
    let saved = Command::new("nft").args(["list", "ruleset"]).output().unwrap().stdout;
    nft::commit(&format!("flush ruleset\n{}", String::from_utf8(saved).unwrap())).unwrap();
}
