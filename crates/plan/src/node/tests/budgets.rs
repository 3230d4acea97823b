//! What a large Service costs, and what is refused.

use std::collections::BTreeMap;

use moorlb_api::Reason;
use moorlb_api::report::NodeReportStatus;
use moorlb_net::{Family, Port, Protocol};

use super::planned;
use crate::budget::{Cost, FOR_A_NODE, MOST_FRONTENDS};
use crate::model::{Assignment, Changes, Endpoint, Key, Node, Service, ServicePort, Slice, Snapshot};
use crate::node::{NodePlan, Observations};
use crate::service::id_of;
use crate::{Settings, assign};

fn cluster(nodes: u8) -> Snapshot {
    let mut snapshot = Snapshot::default();
    for number in 1..=nodes {
        let name = format!("n{number}");
        let node = Node { name: name.clone(), internal: vec![[192, 0, 2, number].into()], ..Node::default() };
        snapshot.reports.insert(name.clone(), NodeReportStatus::default());
        snapshot.agents.insert(name.clone(), String::new());
        snapshot.nodes.insert(name, node);
    }
    snapshot
}

fn tcp(number: u16) -> Port {
    Port { protocol: Protocol::Tcp, number }
}

/// A Service with ports from `first` on, and two slices of `pods` each. `second_port` gives the second's numbers.
fn add(snapshot: &mut Snapshot, first: u16, ports: u16, pods: u16, second_port: fn(u16) -> u16) -> Key {
    let key = Key::new("default", &format!("from{first}"));
    let numbers = first..first + ports;
    let port = |number: u16| ServicePort {
        name: number.to_string(),
        port: tcp(number),
        target: String::new(),
        node_port: None,
    };
    let service = Service {
        key: key.clone(),
        created: first.into(),
        wants_load_balancer: true,
        families: vec![Family::V4],
        ports: numbers.clone().map(port).collect(),
        affinity: true,
        ..Service::default()
    };
    for (half, target) in [(0, (|number| number) as fn(u16) -> u16), (1, second_port)] {
        let endpoint = |pod: u16| Endpoint {
            address: [10, half, (pod >> 8) as u8, pod as u8].into(),
            node: Some("n1".into()),
            pod: None,
            ready: true,
            draining: false,
        };
        let ports = numbers.clone().map(|number| (number.to_string(), tcp(target(number)))).collect();
        let slice = Slice { service: key.clone(), ports, endpoints: (0..pods).map(endpoint).collect() };
        snapshot.slices.insert(Key::new("default", &format!("from{first}-{half}")), slice);
    }
    snapshot.services.insert(key.clone(), service);
    key
}

/// Writes the controller's decisions, and returns each Service's reason and message.
fn decide(snapshot: &mut Snapshot) -> BTreeMap<Key, (Reason, String)> {
    let settings = &Settings::default();
    let plan = assign::plan(assign::Inputs::new(snapshot, settings, 0));
    let mut conditions = BTreeMap::new();
    for (key, decision) in plan.services {
        let status = &mut snapshot.services.get_mut(&key).unwrap().status;
        status.assignment = Some(decision.assignment);
        status.ingress = decision.ingress;
        conditions.insert(key, (decision.reason, decision.message));
    }
    conditions
}

fn routes(plan: &NodePlan, snapshot: &Snapshot, key: &Key) -> usize {
    plan.rules()[&id_of(&snapshot.services[key])].routes.len()
}

#[test]
fn ports_and_endpoints_add_up() {
    let mut snapshot = cluster(3);
    let key = add(&mut snapshot, 1000, 1024, 512, |number| number);
    assert_eq!(decide(&mut snapshot)[&key].0, Reason::Serving);
    let plan = planned(&snapshot, "n1", &Observations::default());
    let service = plan.service(&key).unwrap();
    assert_eq!(
        service.cost,
        Cost { frontends: 3 * 3 * 1024, backends: 775 + 7 * 1024, source_ranges: 0, intervals: 0 }
    );
    assert_eq!((service.rules.routes.len(), service.rules.groups.len()), (3 * 1024, 1));
}

#[test]
fn a_service_gets_only_as_many_nodes_as_its_budget_allows() {
    let mut snapshot = cluster(20);
    let key = add(&mut snapshot, 1000, 1024, 1, |number| number);
    let (reason, message) = &decide(&mut snapshot)[&key];
    assert!(*reason == Reason::Serving && message.contains("at most 4096 ports"), "{message}");
    assert_eq!(snapshot.services[&key].status.ingress.addresses.len(), MOST_FRONTENDS / 1024);
}

#[test]
fn a_service_over_its_budget_is_refused_alone() {
    let mut snapshot = cluster(1);
    let unlike = add(&mut snapshot, 1000, 100, 100, |number| number + 5000);
    let bystander = add(&mut snapshot, 80, 2, 100, |number| number + 5000);
    let conditions = decide(&mut snapshot);
    let (reason, message) = &conditions[&unlike];
    assert!(*reason == Reason::LimitExceeded && message.contains("217500 for endpoints"), "{message}");
    assert_eq!(conditions[&bystander].0, Reason::Serving);
    let plan = planned(&snapshot, "n1", &Observations::default());
    assert_eq!([&unlike, &bystander].map(|key| routes(&plan, &snapshot, key)), [0, 2]);
}

#[test]
fn a_full_node_refuses_the_youngest_until_there_is_room() {
    let mut snapshot = cluster(1);
    let fitting = FOR_A_NODE / (2 * (3 + 775 + 7 * 1024));
    let keys: Vec<_> =
        (0..=fitting as u16).map(|n| add(&mut snapshot, 1000 + 20 * n, 2, 512, |port| port + 5000)).collect();
    let conditions = decide(&mut snapshot);
    let refused: Vec<_> = keys.iter().filter(|key| conditions[key].0 == Reason::LimitExceeded).collect();
    assert_eq!(refused, [&keys[fitting]]);
    let mut plan = NodePlan::new("n1", &[], &snapshot, &Observations::default());
    assert_eq!([0, fitting - 1, fitting].map(|n| routes(&plan, &snapshot, &keys[n])), [2, 2, 0]);

    snapshot.services.remove(&keys[0]);
    let changes = Changes { services: [keys[0].clone()].into(), ..Changes::default() };
    assert_eq!(plan.update(&snapshot, &changes, &Observations::default()).changed.len(), 2);
    assert_eq!(routes(&plan, &snapshot, &keys[fitting]), 2);
}

#[test]
fn the_status_of_a_service_with_too_many_ports_lists_only_those_that_it_has() {
    let mut snapshot = cluster(1);
    let key = add(&mut snapshot, 1000, 2000, 1, |number| number);
    let service = snapshot.services.get_mut(&key).unwrap();
    service.request.problem = Some((Reason::LimitExceeded, String::new()));
    let shares = vec![crate::model::NodeShare { nodes: vec!["n1".into()], ports: [tcp(1000)].into_iter().collect() }];
    service.status.assignment = Some(Assignment { pool: "nodes".into(), shares, ..Assignment::default() });
    assert_eq!(decide(&mut snapshot)[&key].0, Reason::LimitExceeded);
    assert_eq!(snapshot.services[&key].status.ingress.ports, [(tcp(1000), true)]);
}
