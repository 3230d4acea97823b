use std::collections::{BTreeMap, BTreeSet};

use moorlb_api::report::NodeReportStatus;
use moorlb_plan::Key;
use moorlb_plan::model::{Pool, Slice};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;

fn entry<K, V>(key: K, value: Option<V>) -> Entry<K, V> {
    Entry { key, value, is_readable: true }
}

fn key(name: impl ToString) -> Key {
    Key::new("shop", &name.to_string())
}

fn slice(service: impl ToString) -> Slice {
    Slice { service: key(service), ports: Vec::new(), endpoints: Vec::new() }
}

fn after(tracked: &mut Tracked, edit: impl FnOnce(&mut Tracked)) -> Changes {
    tracked.changes = Changes::default();
    edit(tracked);
    tracked.changes.clone()
}

#[test]
fn every_slice_is_listed_and_only_those_of_known_services_affect_any() {
    let mut tracked = Tracked::default();
    tracked.snapshot.services.entry(key("web")).or_default();
    let unknown = after(&mut tracked, |all| all.apply::<EndpointSlice>(entry(key("s"), Some(slice("db")))));
    assert_eq!(unknown.slices, [(key("db"), key("s"))].into());
    assert!(!affects_services(&unknown, &tracked.snapshot));
    let moved = after(&mut tracked, |all| all.apply::<EndpointSlice>(entry(key("s"), Some(slice("web")))));
    assert_eq!(moved.slices, [(key("db"), key("s")), (key("web"), key("s"))].into());
    assert!(affects_services(&moved, &tracked.snapshot));
}

#[test]
fn renewals_and_traffic_counters_are_stored_and_change_nothing() {
    let mut tracked = Tracked::default();
    let lease = |version: &str| entry("a".to_owned(), Some(version.to_owned()));
    assert!(after(&mut tracked, |all| all.apply::<Lease>(lease("1"))).other);
    assert!(after(&mut tracked, |all| all.apply::<Lease>(lease("2"))).is_empty());
    assert!(after(&mut tracked, |all| all.relist::<Lease>(vec![lease("3")])).is_empty());
    assert_eq!(tracked.snapshot.agents["a"], "3");

    let report = |traffic| {
        let status: NodeReportStatus = serde_json::from_value(json!({"steer": {"traffic": traffic}})).unwrap();
        entry("a".to_owned(), Some(status))
    };
    assert_eq!(after(&mut tracked, |all| all.apply::<NodeReport>(report(json!([])))).nodes.len(), 1);
    assert!(after(&mut tracked, |all| all.apply::<NodeReport>(report(json!([{"packets": 7}])))).is_empty());
    assert!(!tracked.snapshot.reports["a"].steer.as_ref().unwrap().traffic.is_empty());
}

#[test]
fn metallbs_pool_shows_only_while_no_own_pool_has_its_name() {
    let own = Pool { name: "lan".into(), ..Pool::default() };
    let theirs = |created| Translated {
        pools: [("lan".to_owned(), Pool { created, metallb: Some(Vec::new()), ..own.clone() })].into(),
        ..Translated::default()
    };
    let mut tracked = Tracked::default();
    assert!(after(&mut tracked, |all| all.set_metallb(theirs(1))).pools);
    assert!(after(&mut tracked, |all| all.relist::<AddressPool>(Vec::new())).is_empty());
    assert!(after(&mut tracked, |all| all.apply::<AddressPool>(entry("lan".into(), Some(own.clone())))).pools);
    assert!(after(&mut tracked, |all| all.set_metallb(theirs(2))).is_empty());
    assert!(after(&mut tracked, |all| all.apply::<AddressPool>(entry("lan".into(), None))).pools);
    assert_eq!(tracked.snapshot.pools, theirs(2).pools);
    assert!(after(&mut tracked, |all| all.set_metallb(Translated::default())).pools);
    assert!(tracked.snapshot.pools.is_empty());
}

#[test]
fn an_object_that_has_become_unreadable_keeps_its_value() {
    let mut tracked = Tracked::default();
    tracked.apply::<EndpointSlice>(entry(key("s"), Some(slice("web"))));
    let unreadable = || Entry { key: key("s"), value: None, is_readable: false };
    assert!(after(&mut tracked, |all| all.apply::<EndpointSlice>(unreadable())).is_empty());
    assert!(after(&mut tracked, |all| all.relist::<EndpointSlice>(vec![unreadable()])).is_empty());
    assert_eq!(tracked.snapshot.slices.len(), 1);
}

/// Each slice's Service.
fn owners() -> impl Strategy<Value = BTreeMap<u8, u8>> {
    prop::collection::btree_map(0..8_u8, 0..3_u8, 0..8)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn edits_a_relist_and_a_first_sync_all_name_what_differs(old in owners(), new in owners()) {
        let pairs = |owners: &BTreeMap<u8, u8>| -> BTreeSet<_> {
            owners.iter().map(|(name, service)| (key(service), key(name))).collect()
        };
        let expected = Changes { slices: &pairs(&old) ^ &pairs(&new), ..Changes::default() };
        let list = |owners: &BTreeMap<u8, u8>| -> Vec<_> {
            (0..8).map(|name| entry(key(name), owners.get(&name).map(slice))).collect()
        };
        let holding = |owners| {
            let mut tracked = Tracked::default();
            tracked.relist::<EndpointSlice>(list(owners));
            tracked
        };

        let mut edited = holding(&old);
        let edit = |all: &mut Tracked| list(&new).into_iter().for_each(|one| all.apply::<EndpointSlice>(one));
        prop_assert_eq!(&after(&mut edited, edit), &expected);
        let mut relisted = holding(&old);
        prop_assert_eq!(&after(&mut relisted, |all| all.relist::<EndpointSlice>(list(&new))), &expected);
        prop_assert_eq!(&edited.snapshot, &relisted.snapshot);
        let mut synced = holding(&new);
        synced.count_from(holding(&old).snapshot);
        prop_assert_eq!(&synced.changes, &expected);
    }
}
