//! Allocation from pools.

use moorlb_plan::assign::PROVISIONAL_SECONDS;
use serde_json::{Value, json};

use crate::world::World;

fn with_pool(addresses: &[&str]) -> World {
    let mut world = World::with_nodes(1);
    world.pool("lan", json!({"addresses": addresses}));
    world
}

fn asking(annotations: &[(&str, &str)]) -> Value {
    let annotations = annotations.iter().map(|(name, value)| (format!("moorlb.io/{name}"), json!(value)));
    json!({"annotations": Value::Object(annotations.collect())})
}

fn dual(policy: &str) -> Value {
    json!({"ipFamilies": ["IPv6", "IPv4"], "ipFamilyPolicy": policy})
}

#[test]
fn entries_are_used_in_order_and_a_full_pool_leaves_the_service_waiting() {
    let mut world = with_pool(&["192.0.2.99", "192.0.2.1", "192.0.2.50"]);
    ["a", "b", "on-the-node", "c"].iter().for_each(|name| world.apply(name, &["TCP/80"], json!({})));
    world.expect("a", "192.0.2.99", "Serving", "");
    world.expect("b", "192.0.2.50", "Serving", "");
    world.expect("on-the-node", "192.0.2.1", "Serving", "");
    world.expect("c", "", "PoolExhausted", "AddressPool lan");
    world.delete("a");
    world.expect("c", "192.0.2.99", "Serving", "");
}

#[test]
fn node_addresses_yield_to_a_pool_only_in_their_first_minute() {
    let mut world = World::with_nodes(1);
    world.apply("old", &["TCP/80"], json!({}));
    world.settle();
    world.now += PROVISIONAL_SECONDS;
    world.apply("new", &["TCP/81"], json!({}));
    world.apply("chosen", &["TCP/82"], asking(&[("pool", "nodes")]));
    world.expect("new", "192.0.2.1", "Serving", "");
    world.pool("lan", json!({"addresses": ["192.0.2.240/29"]}));
    world.expect("new", "192.0.2.240", "Serving", "");
    world.expect("old", "192.0.2.1", "Serving", "");
    world.expect("chosen", "192.0.2.1", "Serving", "");
}

#[test]
fn priority_then_selectivity_order_the_pools() {
    let mut world = with_pool(&["10.0.0.0/24"]);
    world.pool("manual", json!({"addresses": ["10.1.0.1"], "autoAssign": false, "priority": 9}));
    world.pool("shop", json!({"addresses": ["10.2.0.1"], "namespaces": ["shop"]}));
    world.pool(
        "top",
        json!({"addresses": ["10.3.0.1"], "priority": 1, "serviceSelectors": [{"matchLabels": {"tier": "top"}}]}),
    );
    world.pool(
        "unmatched",
        json!({"addresses": ["10.4.0.1"], "priority": 9, "namespaceSelectors": [{"matchLabels": {"a": "b"}}]}),
    );
    world.apply("shop/top", &["TCP/80"], json!({"labels": {"tier": "top"}}));
    world.apply("shop/web", &["TCP/80"], json!({}));
    world.apply("plain", &["TCP/80"], json!({}));
    world.apply("asks", &["TCP/80"], asking(&[("pool", "manual")]));
    world.apply("barred", &["TCP/80"], asking(&[("addresses", "10.4.0.1")]));
    world.expect("shop/top", "10.3.0.1", "Serving", "");
    world.expect("shop/web", "10.2.0.1", "Serving", "");
    world.expect("plain", "10.0.0.0", "Serving", "");
    world.expect("asks", "10.1.0.1", "Serving", "");
    world.expect("barred", "", "PoolUnavailable", "does not admit namespace default");
}

#[test]
fn a_named_address_is_not_given_to_an_older_service_that_takes_any() {
    let mut world = with_pool(&["10.0.0.1-10.0.0.2"]);
    world.apply("any", &["TCP/80"], json!({}));
    world.apply("pinned", &["TCP/80"], json!({"loadBalancerIP": "10.0.0.1"}));
    world.expect("pinned", "10.0.0.1", "Serving", "");
    world.expect("any", "10.0.0.2", "Serving", "");
}

#[test]
fn a_request_that_cannot_be_met_says_why_and_costs_nothing() {
    let mut world = with_pool(&["192.0.2.100", "192.0.2.1", "2001:db8::5"]);
    world.apply("web", &["TCP/80"], json!({}));
    world.settle();
    for (address, why) in [
        ("10.9.9.9", "in no valid AddressPool"),
        ("192.0.2.1,192.0.2.100", "a node's own"),
        ("2001:db8::5", "ipFamilies"),
    ] {
        world.apply("web", &["TCP/80"], asking(&[("addresses", address)]));
        world.expect("web", "192.0.2.100", "AddressUnavailable", why);
    }
}

#[test]
fn sharing_needs_one_key_distinct_ports_and_consent_across_namespaces() {
    let mut world = with_pool(&["10.0.0.1-10.0.0.9"]);
    world.apply("tcp", &["TCP/53"], asking(&[("sharing-key", "dns")]));
    world.apply("udp", &["UDP/53"], asking(&[("sharing-key", "dns")]));
    world.expect("udp", "10.0.0.1", "Serving", "");
    world.now += 60;
    let pinned = |key| asking(&[("addresses", "10.0.0.1"), ("sharing-key", key)]);
    let refusals = [("a", "TCP/80", "", "same moorlb.io/sharing-key"), ("b", "TCP/53", "dns", "Both want port TCP/53")];
    for (name, port, key, why) in refusals.into_iter().chain([("other/c", "TCP/80", "dns", "shareAcrossNamespaces")]) {
        world.apply(name, &[port], pinned(key));
        world.expect(name, "", "AddressUnavailable", why);
    }
    world.pool("lan", json!({"addresses": ["10.0.0.1-10.0.0.9"], "shareAcrossNamespaces": true}));
    world.expect("other/c", "10.0.0.1", "Serving", "");
    world.apply("tcp", &["TCP/53", "UDP/53"], asking(&[("sharing-key", "dns")]));
    world.expect("tcp", "10.0.0.1", "PortConflict", "held by Service default/udp");
}

#[test]
fn both_families_come_from_one_pool() {
    let mut world = with_pool(&["10.0.0.1-10.0.0.9"]);
    world.apply("prefers", &["TCP/80"], dual("PreferDualStack"));
    world.expect("prefers", "10.0.0.1", "Serving", "");
    world.pool("z-dual", json!({"addresses": ["10.1.0.1", "2001:db8:1::/64"]}));
    world.apply("requires", &["TCP/80"], dual("RequireDualStack"));
    world.apply("too-late", &["TCP/80"], dual("RequireDualStack"));
    world.apply("primary", &["TCP/80"], dual("PreferDualStack"));
    world.expect("requires", "2001:db8:1::1, 10.1.0.1", "Serving", "");
    world.expect("too-late", "", "PoolExhausted", "z-dual");
    world.expect("primary", "2001:db8:1::2", "Serving", "");
    world.expect("prefers", "10.0.0.1", "Serving", "");
    world.pool("lan", json!({"addresses": ["10.0.0.1-10.0.0.9", "2001:db8:2::7"]}));
    world.expect("prefers", "2001:db8:2::7, 10.0.0.1", "Serving", "");
}

#[test]
fn no_change_to_pools_renumbers_until_the_owner_asks() {
    let mut world = with_pool(&["10.0.0.1"]);
    world.apply("web", &["TCP/80"], asking(&[("pool", "lan")]));
    world.settle();
    world.snapshot.pools.clear();
    world.expect("web", "10.0.0.1", "Serving", "no longer in AddressPool lan");
    world.pool("renamed", json!({"addresses": ["10.0.0.1"]}));
    world.expect("web", "10.0.0.1", "Serving", "from AddressPool renamed");
    world.pool("lan", json!({"addresses": ["10.0.0.2"]}));
    world.expect("web", "10.0.0.1", "Serving", "moorlb.io/release: 10.0.0.1");
    world.apply("web", &["TCP/80"], asking(&[("pool", "lan"), ("release", "10.0.0.1")]));
    world.expect("web", "10.0.0.2", "Serving", "");
    world.apply("web", &["TCP/80"], asking(&[("pool", "renamed")]));
    world.expect("web", "10.0.0.1", "Serving", "");
}

#[test]
fn another_load_balancers_address_is_kept_even_if_its_pool_comes_late() {
    let mut world = World::with_nodes(1);
    world.apply("new", &["TCP/80"], json!({}));
    world.apply("web", &["TCP/81"], json!({}));
    world.service("web").status.ingress.addresses = vec![[10, 0, 0, 1].into()];
    world.expect("web", "192.0.2.1", "Serving", "");
    world.pool("lan", json!({"addresses": ["10.0.0.1-10.0.0.9"]}));
    world.expect("web", "10.0.0.1", "Serving", "");
    world.expect("new", "10.0.0.2", "Serving", "");
}

#[test]
fn a_bad_pool_is_reported_on_itself() {
    let mut world = with_pool(&["10.0.0.0/24"]);
    world.pool("a-overlap", json!({"addresses": ["10.9.0.0/24", "10.0.0.128/25"]}));
    world.pool("a-typo", json!({"addresses": ["10.8.0.0/24", "10.7.0.300"]}));
    world.pool("a-world", json!({"addresses": ["127.0.0.0/24"]}));
    world.apply("web", &["TCP/80"], json!({}));
    world.expect("web", "10.0.0.0", "Serving", "");
    let pools = world.plan().pools;
    assert!(pools["lan"].ready);
    let faults =
        [("a-overlap", "[1]: 10.0.0.128/25 overlaps 10.0.0.0/24 of pool lan"), ("a-typo", "[1]: \"10.7.0.300\"")];
    for (name, words) in faults.into_iter().chain([("a-world", "loopback")]) {
        assert!(!pools[name].ready && pools[name].message.contains(words), "{:?}", pools[name]);
    }
}

#[test]
fn usage_leaves_out_what_cannot_be_handed_out() {
    let mut world = World::with_nodes(2);
    let addresses = ["192.0.2.0/23", "192.0.2.5", "2001:db8::/120"];
    world.pool("lan", json!({"addresses": addresses, "skipEndAddresses": true}));
    world.pool("vast", json!({"addresses": ["2001:db8:f::/48"], "autoAssign": false}));
    world.apply("web", &["TCP/80"], json!({}));
    world.expect("web", "192.0.2.3", "Serving", "");
    let pools = world.plan().pools;
    assert_eq!((pools["lan"].ipv4.used, pools["lan"].ipv4.free, pools["lan"].ipv6.free), (1, 512 - 4 - 2 - 1, 255));
    assert_eq!(pools["vast"].ipv6.free, (1 << 53) - 1);
}
