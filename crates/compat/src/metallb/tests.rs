use serde_json::json;

use super::*;

fn object(kind: Kind, name: &str, spec: Value) -> Object {
    Object { kind, metadata: ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() }, spec }
}

fn pool(name: &str) -> Object {
    object(Kind::Pool, name, json!({"addresses": ["192.0.2.64/28"]}))
}

fn peer(more: Value) -> Object {
    let mut spec = json!({"myASN": 64500, "peerASN": 64501, "peerAddress": "192.0.2.1"});
    more.as_object().unwrap().iter().for_each(|(field, value)| spec[field] = value.clone());
    object(Kind::Peer, "router", spec)
}

fn announced(translation: &Translation) -> Value {
    translation.pools.iter().map(|p| (p.pool.metadata.name.clone().unwrap(), json!(p.pool.spec.announce))).collect()
}

fn texts(notes: &[Note]) -> Vec<String> {
    notes.iter().map(Note::to_string).collect()
}

#[test]
fn a_pool_keeps_its_addresses_and_whom_it_admits() {
    let selectors = json!([{"matchLabels": {"team": "a"}}]);
    let spec = json!({
        "addresses": ["192.0.2.64 - 192.0.2.70"], "autoAssign": false, "avoidBuggyIPs": true,
        "serviceAllocation": {"namespaces": ["shop"], "namespaceSelectors": selectors, "serviceSelectors": selectors},
    });
    let translation = translate(&[object(Kind::Pool, "a", spec), object(Kind::L2Advertisement, "all", Value::Null)]);
    let expected = json!({
        "addresses": ["192.0.2.64 - 192.0.2.70"], "autoAssign": false, "skipEndAddresses": true, "priority": 10,
        "namespaces": ["shop"], "namespaceSelectors": selectors, "serviceSelectors": selectors,
        "shareAcrossNamespaces": true, "announce": [{"l2": {}}],
    });
    assert_eq!(json!(translation.pools[0].pool.spec), expected);
    assert_eq!(translation.notes, []);
}

#[test]
fn pools_are_tried_in_metallbs_order() {
    let ranked = |name, priority: i64| {
        object(Kind::Pool, name, json!({"addresses": ["192.0.2.64/28"], "serviceAllocation": {"priority": priority}}))
    };
    let mut pools = translate(&[pool("a"), ranked("b", 0), ranked("c", 5_000_000_000), ranked("d", 1)]).pools;
    pools.sort_by_key(|pool| -pool.pool.spec.priority);
    let order: Vec<_> = pools.iter().map(|pool| pool.pool.metadata.name.as_deref().unwrap()).collect();
    assert_eq!(order, ["d", "c", "b", "a"]);
}

#[test]
fn advertisements_select_pools_by_name_or_label_and_add_up() {
    let mut labelled = pool("labelled");
    labelled.metadata.labels = Some([("zone".into(), "dmz".into())].into());
    let bgp = json!({
        "ipAddressPools": ["named", "missing"], "ipAddressPoolSelectors": [{"matchLabels": {"zone": "dmz"}}],
        "aggregationLength": 32, "aggregationLengthV6": 124, "localPref": 0, "peers": ["router"],
        "communities": ["vpn", "large:1:2:3", "64500:1"],
    });
    let translation = translate(&[
        pool("named"),
        labelled,
        pool("silent"),
        object(Kind::L2Advertisement, "lan", json!({"ipAddressPools": ["named"], "interfaces": ["eth1"]})),
        object(Kind::BgpAdvertisement, "wan", bgp),
        object(Kind::Community, "names", json!({"communities": [{"name": "vpn", "value": "1234:1"}]})),
    ]);
    let bgp = json!({"bgp": {"aggregationLengthV6": 124, "peers": ["router"], "communities": ["1234:1", "1:2:3", "64500:1"]}});
    let expected =
        json!({"named": [{"l2": {"interfaces": ["eth1"]}}, bgp], "labelled": [bgp], "silent": [{"none": {}}]});
    assert_eq!(announced(&translation), expected);
    let note = "IPAddressPool silent: No advertisement selects it, so its addresses are not announced.";
    assert_eq!(texts(&translation.notes), [note]);
}

#[test]
fn a_pool_called_nodes_does_not_become_the_built_in_one() {
    let advertisement = object(Kind::L2Advertisement, "lan", json!({"ipAddressPools": ["nodes"]}));
    assert_eq!(announced(&translate(&[pool("nodes"), advertisement])), json!({"metallb-nodes": [{"l2": {}}]}));
}

#[test]
fn a_peer_as_the_api_server_stores_it_gets_metallbs_defaults() {
    let stored = peer(json!({
        "peerPort": 179, "holdTime": "0s", "keepaliveTime": "0s", "passwordSecret": {}, "disableMP": false,
        "nodeSelectors": null,
    }));
    let translation = translate(&[stored]);
    let expected =
        json!({"myASN": 64500, "peerASN": 64501, "peerAddress": "192.0.2.1", "families": ["IPv4"], "holdSeconds": 90});
    assert_eq!(json!(translation.peers[0].peer.spec), expected);
    assert_eq!((&translation.peers[0].password, translation.notes.len()), (&None, 0));
}

#[test]
fn every_field_of_a_peer_and_its_profile_carries_over() {
    let router = peer(json!({
        "peerASN": null, "dynamicASN": "external", "localASN": 65000, "sourceAddress": "192.0.2.11", "peerPort": 1179,
        "holdTime": "1m30s", "keepaliveTime": "1500ms", "connectTime": "5s", "routerID": "10.0.0.1",
        "password": "open sesame", "bfdProfile": "fast", "enableGracefulRestart": true, "ebgpMultiHop": true,
        "dualStackAddressFamily": true, "nodeSelectors": [{"matchLabels": {"rack": "1"}}],
    }));
    let profile = json!({"receiveInterval": 50, "detectMultiplier": 5, "passiveMode": true, "minimumTtl": 250});
    let translation = translate(&[router, object(Kind::BfdProfile, "fast", profile)]);
    let expected = json!({
        "myASN": 65000, "dynamicASN": "External", "peerAddress": "192.0.2.1", "sourceAddress": "192.0.2.11",
        "peerPort": 1179, "holdSeconds": 90, "keepaliveSeconds": 2, "connectRetrySeconds": 5, "routerID": "10.0.0.1",
        "passwordSecret": {"name": "bgp-router"}, "gracefulRestart": {}, "multihop": true,
        "nodeSelectors": [{"matchLabels": {"rack": "1"}}],
        "bfd": {
            "receiveMilliseconds": 50, "transmitMilliseconds": 300, "detectMultiplier": 5, "passive": true,
            "minimumTTL": 250,
        },
    });
    assert_eq!(json!(translation.peers[0].peer.spec), expected);
    assert_eq!(translation.peers[0].password, Some(Password::Inline("open sesame".into())));
}

#[test]
fn what_does_not_carry_over_is_named_on_the_pools_that_it_bears_on() {
    let translation = translate(&[
        pool("lan"),
        pool("wan"),
        object(Kind::L2Advertisement, "lan", json!({"ipAddressPools": ["lan"], "novel": 1})),
        object(Kind::BgpAdvertisement, "wan", json!({"ipAddressPools": ["wan"]})),
        object(Kind::BfdProfile, "echo", json!({"echoMode": true, "echoInterval": 50})),
        peer(json!({"vrf": "red"})),
    ]);
    let objects =
        |index: usize| -> Vec<_> { translation.pools[index].notes.iter().map(|n| n.object.as_str()).collect() };
    assert_eq!((objects(0), objects(1)), (vec!["L2Advertisement lan"], vec!["BFDProfile echo", "BGPPeer router"]));
    assert!(translation.peers.is_empty() && translation.pools[0].notes[0].message.starts_with("spec.novel "));
}

#[test]
fn an_unreadable_object_is_named_with_its_field_and_costs_no_other() {
    let misspelt = json!({"addresses": ["192.0.2.96/28"], "serviceAllocation": {"namespace": ["shop"]}});
    let translation = translate(&[
        pool("good"),
        object(Kind::Pool, "scalar", json!({"addresses": "192.0.2.80/28"})),
        object(Kind::Pool, "typo", misspelt),
        object(Kind::L2Advertisement, "all", json!({})),
        peer(json!({"password": 123456})),
    ]);
    assert_eq!(announced(&translation), json!({"good": [{"l2": {}}]}));
    let notes = texts(&translation.notes);
    assert_eq!(notes[0], "BGPPeer router: spec.password is not a string, so the object is left out. Correct it.");
    assert!(notes[1].starts_with("IPAddressPool scalar: spec.addresses cannot be read"), "{notes:?}");
    assert!(notes[2].starts_with("IPAddressPool typo: spec.serviceAllocation cannot be read"), "{notes:?}");
}
