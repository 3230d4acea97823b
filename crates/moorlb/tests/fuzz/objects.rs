//! Kubernetes objects with damaged fields, through every plan that reads them.

use k8s_openapi::api::core::v1 as core;
use moorlb_api::{AddressPool, BgpPeer};
use moorlb_compat::metallb::{self, Kind, Object};
use moorlb_plan::assign::{self, Inputs};
use moorlb_plan::metallb::Translated;
use moorlb_plan::model::{Node, Service, Slice};
use moorlb_plan::node::{NodePlan, Observations};
use moorlb_plan::pools::{Catalog, Pools};
use moorlb_plan::{Key, Settings, Snapshot, edge};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::mutate;

const METALLB: &str = include_str!("../operate/files/metallb.yaml");

fn service(name: &str, annotations: Value) -> Value {
    json!({
        "metadata": {"namespace": "default", "name": name, "annotations": annotations},
        "spec": {"type": "LoadBalancer", "ipFamilies": ["IPv4", "IPv6"], "ports": [{"name": "web", "port": 80}]},
    })
}

fn objects() -> Value {
    let annotations = json!({
        "moorlb.io/pool": "own", "moorlb.io/addresses": "192.0.2.241, 2001:db8::5", "moorlb.io/sharing-key": "a",
        "moorlb.io/release": "192.0.2.240", "moorlb.io/forwarding": "direct", "moorlb.io/edge-balance": "round-robin",
        "moorlb.io/node-selector": "zone in (a,b), !gone, tier != c", "service.cilium.io/src-ranges-policy": "deny",
        "service.beta.kubernetes.io/load-balancer-source-ranges": "10.0.0.0/8,\n2001:db8::/32",
    });
    let mut recorded = service("recorded", json!({}));
    recorded["status"] = json!({"conditions": [{
        "type": "moorlb.io/Assigned", "status": "True", "reason": "Recorded", "lastTransitionTime": "2030-01-01T00:00:00Z",
        "message": r#"{"pool":"own","addresses":["192.0.2.245"],"ports":["TCP/80"],"l2":true,"bgp":true}"#,
    }]});
    let link = json!({"name": "eth0", "mac": "02:00:00:00:00:01", "up": true, "primary": true,
        "subnets": ["192.0.2.0/24"], "addresses": ["192.0.2.11/24"]});
    let metallb: Vec<Value> = serde_saphyr::from_multiple(METALLB).unwrap();
    json!({
        "services": [service("asking", annotations), service("plain", json!({})), recorded],
        "slices": [{
            "metadata": {"namespace": "default", "name": "s", "labels": {"kubernetes.io/service-name": "recorded"}},
            "addressType": "IPv4", "ports": [{"name": "web", "port": 8080}],
            "endpoints": [{"addresses": ["10.42.1.2"], "nodeName": "n1"}],
        }],
        "pools": [{"metadata": {"name": "own"}, "spec": {
            "addresses": ["192.0.2.240-192.0.2.250", "2001:db8::/120"], "skipEndAddresses": true, "priority": 1,
            "announce": [{"l2": {"interfaces": ["eth0"]}}, {"bgp": {
                "communities": ["64500:1", "no-export"], "aggregationLength": 32, "aggregationLengthV6": 120,
                "localPreference": 100, "med": 5, "asPathPrepend": 2,
            }}],
        }}],
        "peers": [{"metadata": {"name": "own"}, "spec": {
            "myASN": 64500, "peerASN": 64501, "peerAddress": "192.0.2.2", "sourceAddress": "192.0.2.11", "peerPort": 179,
            "routerID": "192.0.2.11", "holdSeconds": 9, "keepaliveSeconds": 3, "bfd": {"detectMultiplier": 3},
        }}],
        "reports": [{
            "listeners": [{"protocol": "TCP", "port": 22, "address": "0.0.0.0"}], "steer": {"links": [link]},
            "l2": {"links": [link], "holdings": [{"address": "192.0.2.245", "term": 1}]},
        }],
        "metallb": metallb,
    })
}

/// Those that the API server's schemas would let through.
fn readable<'a, T: DeserializeOwned>(objects: &'a Value, kind: &str) -> impl Iterator<Item = T> + use<'a, T> {
    objects[kind].as_array().into_iter().flatten().filter_map(|object| T::deserialize(object).ok())
}

fn snapshot(objects: &Value) -> Snapshot {
    let mut snapshot = Snapshot::default();
    let labels = [("zone".to_owned(), "a".to_owned())].into();
    let node = Node { name: "n1".into(), labels, internal: vec![[192, 0, 2, 11].into()], ..Node::default() };
    snapshot.nodes.insert("n1".into(), node);
    snapshot.agents.insert("n1".into(), String::new());
    snapshot.reports.extend(readable(objects, "reports").map(|report| ("n1".to_owned(), report)));
    let services = readable::<core::Service>(objects, "services").map(Service::from);
    snapshot.services.extend(services.map(|service| (service.key.clone(), service)));
    let slices = readable(objects, "slices").filter_map(Slice::of);
    snapshot.slices.extend(slices.map(|slice| (slice.service.clone(), slice)));
    snapshot.pools.extend(readable::<AddressPool>(objects, "pools").map(|pool| ("own".to_owned(), pool.into())));
    snapshot.peers.extend(readable::<BgpPeer>(objects, "peers").map(|peer| ("own".to_owned(), peer.into())));
    let theirs = readable::<Value>(objects, "metallb").filter_map(|mut object| {
        let kind = Kind::named(object["kind"].as_str()?)?;
        Some(Object {
            kind,
            metadata: serde_json::from_value(object["metadata"].take()).ok()?,
            spec: object["spec"].take(),
        })
    });
    Translated::new(metallb::translate(&theirs.collect::<Vec<_>>()), "metallb").merge_into(&mut snapshot);
    snapshot
}

#[test]
fn a_damaged_object_gets_a_reason_and_disturbs_no_other_service() {
    plan_damaged(objects(), 3000);
}

#[test]
fn a_damaged_pool_named_nodes_admits_only_the_nodes_that_it_covers() {
    for range in ["192.0.2.240-192.0.2.250", "192.0.2.0/28", "no range"] {
        let mut objects = objects();
        objects["pools"] = json!([{"metadata": {"name": "nodes"}, "spec": {"addresses": [range]}}]);
        plan_damaged(objects, 100);
    }
}

/// A pool named `nodes` governs the bystander: if it is invalid or leaves out the node, the bystander gets nothing.
fn admits_the_node(snapshot: &Snapshot) -> bool {
    let address = snapshot.nodes["n1"].internal[0];
    let catalog = Catalog::of(snapshot);
    let pools = Pools::of(snapshot, &catalog);
    pools.get("nodes").is_none_or(|pool| pool.fault.is_none() && (pool.ranges.is_empty() || pool.contains(address)))
}

fn plan_damaged(objects: Value, count: usize) {
    let (settings, bystander) = (Settings::default(), Key::new("other", "bystander"));
    let mut untouched = service("bystander", json!({"moorlb.io/pool": "nodes"}));
    (untouched["metadata"]["namespace"], untouched["spec"]["ports"][0]["port"]) = (json!("other"), json!(4433));
    let untouched = Service::from(serde_json::from_value::<core::Service>(untouched).unwrap());
    mutate::json(objects, count, |objects| {
        let mut snapshot = snapshot(objects);
        snapshot.reports.entry("n1".into()).or_default();
        snapshot.services.insert(bystander.clone(), untouched.clone());
        let plan = assign::plan(Inputs::new(&snapshot, &settings, 0));
        let is_admitted = admits_the_node(&snapshot);
        let expected = if is_admitted { snapshot.nodes["n1"].internal.clone() } else { Vec::new() };
        assert_eq!(plan.services[&bystander].ingress.addresses, expected);
        assert!(is_admitted || !plan.services[&bystander].reason.is_ready());
        for (key, decision) in plan.services {
            assert!(!decision.message.is_empty(), "{key} has {:?} and no message", decision.reason);
            snapshot.services.get_mut(&key).unwrap().status.assignment = Some(decision.assignment);
        }

        let node = NodePlan::new("n1", &[], &snapshot, &Observations::default());
        let mut routes = node.rules().values().flat_map(|rules| &rules.routes);
        assert_eq!(routes.any(|route| route.frontend.port.number == 4433), is_admitted);
        edge::plan(&snapshot, &edge::Settings { listen: vec![[127, 0, 0, 1].into()], ..Default::default() });
    });
}
