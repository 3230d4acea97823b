//! What a node forwards once the controller has decided.

use std::sync::Arc;

use moorlb_net::Listener;
use moorlb_net::rules::{Backend, BackendGroup, ServiceRules};
use moorlb_plan::node::{NodePlan, Observations};
use moorlb_plan::text;
use serde_json::json;

use crate::world::World;

fn on_n1(world: &mut World, listeners: &[Listener], unreachable: &[&str]) -> Arc<ServiceRules> {
    world.settle();
    let unreachable = unreachable.iter().map(ToString::to_string).collect();
    let observations = Observations { listeners: listeners.to_vec(), unreachable, ..Observations::default() };
    NodePlan::new("n1", &[], &world.snapshot, &observations).rules().values().next().unwrap().clone()
}

fn frontends(rules: &ServiceRules) -> String {
    text::join(rules.routes.iter().map(|route| route.frontend))
}

fn route(world: &mut World, unreachable: &[&str]) -> BackendGroup {
    let rules = on_n1(world, &[], unreachable);
    rules.groups[rules.routes[0].group].clone()
}

fn hosts(backends: &[Backend]) -> String {
    text::join(backends.iter().map(|backend| backend.address))
}

#[test]
fn every_address_of_every_held_node_is_forwarded_except_the_hosts_own_port() {
    let mut world = World::with_nodes(2);
    world.node("n2").external.push([203, 0, 113, 2].into());
    world.apply("web", &["TCP/80"], json!({}));
    let all = "192.0.2.1:80/TCP, 192.0.2.2:80/TCP, 203.0.113.2:80/TCP";
    assert_eq!(frontends(&on_n1(&mut world, &[], &[])), all);
    let listener = Listener { port: "TCP/80".parse().unwrap(), address: [0; 4].into() };
    assert_eq!(frontends(&on_n1(&mut world, &[listener], &[])), "192.0.2.2:80/TCP, 203.0.113.2:80/TCP");
}

#[test]
fn terminating_endpoints_serve_only_where_none_is_ready() {
    let mut world = World::with_nodes(2);
    world.apply("web", &["TCP/80"], json!({"externalTrafficPolicy": "Local"}));
    world.endpoints(
        "web",
        &[("10.0.1.1", "n1", "draining"), ("10.0.1.2", "n1", "unready"), ("10.0.2.1", "n2", "ready")],
    );
    let route = route(&mut world, &[]);
    assert_eq!((hosts(&route.inside), hosts(&route.outside)), ("10.0.2.1".into(), "10.0.1.1".into()));
}

#[test]
fn unreachable_nodes_are_left_out_unless_all_are() {
    let mut world = World::with_nodes(3);
    world.apply("web", &["TCP/80"], json!({}));
    world.endpoints("web", &[("10.0.2.1", "n2", "ready"), ("10.0.3.1", "n3", "ready")]);
    assert_eq!(hosts(&route(&mut world, &["n2"]).outside), "10.0.3.1");
    assert_eq!(hosts(&route(&mut world, &["n2", "n3"]).outside), "10.0.2.1, 10.0.3.1");
}

#[test]
fn a_family_without_a_source_range_is_closed() {
    let mut world = World::with_nodes(1);
    world.apply("web", &["TCP/80"], json!({"ipFamilies": ["IPv6"], "loadBalancerSourceRanges": ["0.0.0.0/0"]}));
    assert_eq!(on_n1(&mut world, &[], &[]).allowed.as_deref(), Some(&["0.0.0.0/0".parse().unwrap()][..]));
    assert!(!on_n1(&mut world, &[], &[]).admits("2001:db8::1".parse().unwrap()));
}

#[test]
fn beyond_the_limit_a_node_keeps_its_own_pods() {
    let mut world = World::with_nodes(2);
    world.apply("web", &["TCP/80"], json!({}));
    let addresses: Vec<_> = (0..3000).map(|pod| format!("10.0.{}.{}", pod / 256, pod % 256)).collect();
    let node = |index| if index < 5 { "n1" } else { "n2" };
    world.endpoints(
        "web",
        &Vec::from_iter(addresses.iter().enumerate().map(|(i, address)| (&**address, node(i), "ready"))),
    );
    let route = route(&mut world, &[]);
    assert_eq!(
        (route.inside.len(), route.inside.iter().filter(|backend| backend.local).count()),
        (BackendGroup::MAX_BACKENDS, 5)
    );
}
