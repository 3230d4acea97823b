//! Node addresses.

use moorlb_api::names::EXCLUDE_LABEL;
use moorlb_net::Listener;
use moorlb_plan::model::HostPortPod;
use serde_json::json;

use crate::world::{World, key};

const BOTH: &str = "192.0.2.1, 192.0.2.2";
const ENABLE: &str = "svccontroller.k3s.cattle.io/enablelb";
const LB_POOL: &str = "svccontroller.k3s.cattle.io/lbpool";

fn serving_web() -> World {
    let mut world = World::with_nodes(2);
    world.apply("web", &["TCP/80"], json!({}));
    world.expect("web", BOTH, "Serving", "2 nodes");
    world
}

#[test]
fn the_second_service_on_a_port_waits_for_the_first() {
    let mut world = serving_web();
    world.apply("also", &["TCP/80"], json!({}));
    world.apply("dns", &["UDP/80"], json!({}));
    world.expect("also", "", "PortConflict", "n1, n2: port TCP/80 is held by Service default/web");
    world.expect("dns", BOTH, "Serving", "");
    world.delete("web");
    world.expect("also", BOTH, "Serving", "");
}

#[test]
fn an_older_service_that_adds_a_taken_port_keeps_its_own_and_evicts_nobody() {
    let mut world = serving_web();
    world.apply("tls", &["TCP/443"], json!({}));
    world.settle();
    world.apply("web", &["TCP/80", "TCP/443"], json!({}));
    world.expect("web", BOTH, "PortConflict", "held by Service default/tls");
    let works: Vec<_> = world.service("web").status.ingress.ports.iter().map(|(_, works)| *works).collect();
    assert_eq!(works, [true, false]);
    world.expect("tls", BOTH, "Serving", "");
}

#[test]
fn a_host_listener_wins_even_later_but_only_on_the_addresses_that_it_has() {
    let mut world = serving_web();
    world.listen("n1", "172.17.0.1", 80);
    world.listen("n1", "::", 80);
    world.expect("web", BOTH, "Serving", "");
    world.listen("n1", "0.0.0.0", 80);
    world.expect("web", "192.0.2.2", "Serving", "n1: port TCP/80 is held by a process");
}

#[test]
fn a_services_own_host_network_pod_is_no_conflict_unless_clients_must_be_barred() {
    let mut world = World::with_nodes(1);
    world.listen("n1", "0.0.0.0", 80);
    for (extra, addresses, reason) in
        [(json!({}), "192.0.2.1", "Serving"), (json!({"loadBalancerSourceRanges": ["10.0.0.0/8"]}), "", "PortConflict")]
    {
        world.apply("ingress", &["TCP/80"], extra);
        world.endpoints("ingress", &[("192.0.2.1", "n1", "ready")]);
        world.expect("ingress", addresses, reason, "");
    }
}

#[test]
fn reserved_ports_are_never_given() {
    let mut world = World::with_nodes(1);
    for port in ["TCP/22", "TCP/6443", "TCP/10250", "TCP/2379", "TCP/9345"] {
        world.apply("greedy", &[port], json!({}));
        world.expect("greedy", "", "PortConflict", &format!("port {port} is reserved"));
    }
    world.apply("greedy", &["UDP/8472", "UDP/51820", "TCP/32400"], json!({}));
    world.expect("greedy", "192.0.2.1", "Serving", "");
}

#[test]
fn a_host_port_pod_holds_its_port_against_newcomers_only() {
    let mut world = serving_web();
    let ports = ["TCP/80", "TCP/81"].map(|port| Listener { port: port.parse().unwrap(), address: [0; 4].into() });
    world.snapshot.host_port_pods.insert(key("proxy"), HostPortPod { node: "n2".into(), ports: ports.into() });
    world.apply("new", &["TCP/81"], json!({}));
    world.expect("new", "192.0.2.1", "Serving", "hostPort of pod default/proxy");
    world.expect("web", BOTH, "Serving", "default/proxy");
}

#[test]
fn a_node_without_its_agent_is_unlisted_but_stays_held() {
    let mut world = serving_web();
    world.snapshot.agents.remove("n1");
    world.apply("also", &["TCP/80"], json!({}));
    world.service("also").created = 0;
    world.expect("web", "192.0.2.2", "Serving", "");
    world.add_node(1);
    world.expect("web", BOTH, "Serving", "");
}

#[test]
fn servicelbs_labels_choose_nodes() {
    let mut world = World::with_nodes(3);
    world.apply("web", &["TCP/80"], json!({"labels": {LB_POOL: "a"}}));
    world.expect("web", "192.0.2.1, 192.0.2.2, 192.0.2.3", "Serving", "");
    world.node("n1").labels.insert(ENABLE.into(), "false".into());
    world.expect("web", "", "NoEligibleNodes", "enablelb=true");
    world.node("n2").labels.extend([(ENABLE.into(), "true".into()), (LB_POOL.into(), "a".into())]);
    world.node("n3").labels.insert(ENABLE.into(), "true".into());
    world.expect("web", "192.0.2.2", "Serving", "");
}

#[test]
fn the_exclude_label_is_a_boolean_and_has_an_override() {
    let mut world = serving_web();
    world.node("n1").labels.insert(EXCLUDE_LABEL.into(), String::new());
    world.node("n2").labels.insert(EXCLUDE_LABEL.into(), "false".into());
    world.expect("web", "192.0.2.2", "Serving", "");
    world.node("n2").labels.insert(EXCLUDE_LABEL.into(), "true".into());
    world.expect("web", "", "NoEligibleNodes", "ignoreExcludeLabel");
    world.pool("nodes", json!({"ignoreExcludeLabel": true}));
    world.expect("web", BOTH, "Serving", "");
}

#[test]
fn each_node_and_family_prefers_its_external_address() {
    let mut world = World::with_nodes(2);
    world.node("n2").external.push([203, 0, 113, 2].into());
    world.apply("web", &["TCP/80"], json!({"ipFamilies": ["IPv6", "IPv4"]}));
    world.expect("web", "2001:db8::1:1, 2001:db8::1:2, 192.0.2.1, 203.0.113.2", "Serving", "no IPv6 endpoints");
}

#[test]
fn policy_local_lists_the_nodes_with_pods_and_all_while_there_is_none() {
    let mut world = World::with_nodes(2);
    world.apply(
        "web",
        &["TCP/80"],
        json!({"externalTrafficPolicy": "Local", "annotations": {"moorlb.io/forwarding": "nat"}}),
    );
    world.endpoints("web", &[]);
    world.expect("web", BOTH, "NoEndpoints", "spec.selector");
    world.endpoints("web", &[("10.0.1.1", "n1", "draining"), ("10.0.2.1", "n2", "ready")]);
    world.expect("web", "192.0.2.2", "Serving", "");
    world.endpoints("web", &[("10.0.1.1", "n1", "draining"), ("10.0.2.1", "n2", "unready")]);
    world.expect("web", "192.0.2.1", "Serving", "");
}

#[test]
fn a_large_cluster_lists_a_stable_32() {
    let mut world = World::with_nodes(60);
    world.apply("web", &["TCP/80"], json!({}));
    world.settle();
    let listed = world.service("web").status.ingress.addresses.clone();
    assert_eq!(listed.len(), 32);
    (61..=120).for_each(|number| world.add_node(number));
    world.settle();
    assert_eq!(world.service("web").status.ingress.addresses, listed);
}

#[test]
fn a_malformed_annotation_loses_nothing_and_gains_nothing() {
    let mut world = World::with_nodes(2);
    world.node("n1").labels.insert("edge".into(), "yes".into());
    let selecting = |selector| json!({"annotations": {"moorlb.io/node-selector": selector}});
    world.apply("git", &["TCP/2222"], selecting("edge=yes"));
    world.expect("git", "192.0.2.1", "Serving", "");
    world.apply("git", &["TCP/2222"], selecting("edge: yes"));
    world.apply("new", &["TCP/80"], selecting("edge: yes"));
    world.expect("git", "192.0.2.1", "InvalidRequest", "moorlb.io/node-selector");
    world.expect("new", "", "InvalidRequest", "moorlb.io/node-selector");
}

#[test]
fn naming_a_nodes_address_gives_that_node() {
    let mut world = World::with_nodes(2);
    world.apply("web", &["TCP/80"], json!({"loadBalancerIP": "192.0.2.2"}));
    world.expect("web", "192.0.2.2", "Serving", "");
}

#[test]
fn what_servicelb_published_counts_as_held() {
    let mut world = World::with_nodes(2);
    world.apply("older", &["TCP/80"], json!({}));
    world.apply("traefik", &["TCP/80"], json!({}));
    world.service("traefik").status.ingress.addresses = vec![[192, 0, 2, 1].into(), [192, 0, 2, 2].into()];
    world.expect("older", "", "PortConflict", "default/traefik");
    world.pool("lan", json!({"addresses": ["192.0.2.240/30"]}));
    world.expect("traefik", BOTH, "Serving", "");
}

#[test]
fn other_classes_are_not_planned() {
    let mut world = World::with_nodes(1);
    world.settings.default_class = false;
    world.apply("plain", &["TCP/80"], json!({}));
    world.apply("other", &["TCP/81"], json!({"loadBalancerClass": "example.com/lb"}));
    world.apply("ours", &["TCP/82"], json!({"loadBalancerClass": "moorlb.io/lb"}));
    assert_eq!(Vec::from_iter(world.settle().services.into_keys()), [key("ours")]);
}

#[test]
fn another_load_balancers_addresses_stay_listed_for_a_minute_while_agents_start() {
    let mut world = World::with_nodes(2);
    world.snapshot.agents.remove("n2");
    world.apply("web", &["TCP/80"], json!({}));
    let since = world.now;
    let status = &mut world.service("web").status;
    status.ingress.addresses = vec![[192, 0, 2, 1].into(), [192, 0, 2, 2].into()];
    status.other_writer = Some("k3s".into());
    status.ready = Some(moorlb_plan::model::Condition { since, ..Default::default() });
    world.expect("web", "192.0.2.1, 192.0.2.2", "Serving", "while the agents start");
    assert!(world.plan().is_temporary);
    world.now += 60;
    world.expect("web", "192.0.2.1", "Serving", "1 node");
    assert!(!world.plan().is_temporary);
}
