//! Which endpoints get a Service's connections.

use std::io::ErrorKind;
use std::net::SocketAddr;

use moorlb_lab::{Failure, Host, Lab, Pod, ServiceBuilder, equal, eventually, json};

use crate::support::*;

/// Upstream 1 and 2.
pub(super) fn no_endpoint_means_rejection(lab: &Lab) {
    let (service, pod) = serving(lab, "empty", 8101);
    let caller = lab.pod("empty-caller", "caller", lab.node(1)).start();
    pod.delete();
    assert!(!service.wait_for_reason("NoEndpoints").ready);
    assert_eq!(service.addresses(), addresses_of(lab.nodes()));
    for address in lab.node(0).addresses().both() {
        for client in [lab.client(), lab.node(1) as &Host, &caller] {
            fails(client, (address, 8101), Failure::Refused);
        }
        for client in [lab.client(), &caller] {
            let what = format!("UDP from {client:?} to {address} is rejected");
            eventually(&what, || equal(briefly(client, (address, 8101)).fetch_udp(), Err(Failure::Refused)));
        }
        // The kernel tells a process on the node itself at once, as with kube-proxy.
        let sent = briefly(lab.node(1), (address, 8101)).udp().unwrap().socket.send(b"x");
        assert_eq!(sent.map_err(|error| error.kind()), Err(ErrorKind::PermissionDenied));
    }

    backend(lab, "empty-2", 1);
    answers_everywhere(lab, 8101, "empty-2");
    service.wait_until_ready();
}

pub(super) fn only_ready_pods_get_connections(lab: &Lab) {
    let (service, first) = serving(lab, "ready", 8102);
    let second = lab.pod("ready-2", "ready", lab.node(1)).port(TARGET).unready().start();
    backend(lab, "ready-3", 2);
    let targets = everywhere(lab, 8102);
    spreads_over(lab, &targets, &["ready-1", "ready-3"]);
    assert_eq!(second.server().connections(), 0);

    second.set_ready(true);
    first.set_ready(false);
    spreads_over(lab, &targets, &["ready-2", "ready-3"]);

    service.patch(json!({"spec": {"publishNotReadyAddresses": true}}));
    spreads_over(lab, &targets, &["ready-1", "ready-2", "ready-3"]);
}

pub(super) fn terminating_pods_are_the_last_resort(lab: &Lab) {
    let (_, old) = serving(lab, "drain", 8103);
    let targets = everywhere(lab, 8103);
    let open: Vec<_> = targets.iter().map(|&target| lab.client().dial(target).tcp().unwrap()).collect();
    let spare = backend(lab, "drain-2", 1);
    old.terminate();
    spreads_over(lab, &targets, &["drain-2"]);
    for connection in &open {
        assert_eq!(connection.echo(100), Ok(()), "a draining pod keeps its connections");
    }

    spare.set_ready(false);
    spreads_over(lab, &targets, &["drain-1"]);
    old.set_ready(false);
    refused_everywhere(lab, 8103);
}

/// Upstream 12.
pub(super) fn a_rollout_loses_no_request_under_policy_cluster(lab: &Lab) {
    roll_out(lab, "roll", nat_service(lab, "roll", 8104), 8104);
}

/// Upstream 13.
pub(super) fn a_rollout_loses_no_request_under_policy_local(lab: &Lab) {
    roll_out(lab, "roll-local", nat_service(lab, "roll-local", 8105).local(), 8105);
}

/// Replaces each node's pod in turn, as a DaemonSet with `maxSurge: 1` and a preStop hook does.
fn roll_out(lab: &Lab, app: &str, service: ServiceBuilder, port: u16) {
    let pod = |round: usize, node: usize| backend(lab, &format!("{app}-{round}n{node}"), node);
    let mut pods: Vec<Pod> = (0..lab.nodes().len()).map(|node| pod(0, node)).collect();
    wait_for_nodes(&service.apply(), lab.nodes());
    let targets = everywhere(lab, port);
    for &target in &targets {
        eventually("it answers", || briefly(lab.client(), target).fetch_tcp());
    }

    loses_no_request(lab, &targets, || {
        for (round, node) in [(1, 0), (1, 1), (1, 2), (2, 0), (2, 1)] {
            let old = std::mem::replace(&mut pods[node], pod(round, node));
            old.terminate();
            for &target in &targets {
                eventually("the old pod is drained", || !servers(lab.client(), target).unwrap().contains(old.name()));
            }
            old.delete();
        }
    });
}

pub(super) fn a_named_target_port_can_differ_by_pod(lab: &Lab) {
    lab.pod("named-1", "named", lab.node(0)).named_port("web", 7001).start();
    lab.pod("named-2", "named", lab.node(1)).named_port("web", 7002).named_port("admin", 7003).start();
    lab.service("named").tcp(8106, "web").tcp(8107, "admin").apply();
    spreads_over(lab, &everywhere(lab, 8106), &["named-1", "named-2"]);
    spreads_over(lab, &everywhere(lab, 8107), &["named-2"]);
}

pub(super) fn a_service_without_a_selector_reaches_a_machine_outside_the_cluster(lab: &Lab) {
    let _server = lab.add_host(lab.lan(), "database", 5).serve("database", 5432);
    lab.service("legacy").tcp(8108, 5432).spec(json!({"selector": null})).apply();
    for (family, address) in ["IPv4", "IPv6"].into_iter().zip(lab.lan().addresses(5).both()) {
        lab.api().apply_value(&json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "name": format!("legacy-{}", family.to_lowercase()),
                "labels": {"kubernetes.io/service-name": "legacy"},
            },
            "addressType": family,
            "ports": [{"name": "tcp-8108", "port": 5432}],
            // No conditions, which means ready.
            "endpoints": [{"addresses": [address]}],
        }));
    }
    let caller = lab.pod("legacy-caller", "caller", lab.node(1)).start();
    for target in everywhere(lab, 8108) {
        for client in [lab.client(), lab.outside(), lab.node(0) as &Host, &caller] {
            answers(client, target, "database");
        }
    }
}

pub(super) fn host_network_pods_are_reached(lab: &Lab) {
    lab.pod("hosted-1", "hosted", lab.node(0)).host_network().port(7109).start();
    lab.service("hosted").tcp(8109, 7109).udp(8109, 7109).apply();
    let callers = [0, 1].map(|node| lab.pod(&format!("hosted-caller-{node}"), "caller", lab.node(node)).start());
    for target in everywhere(lab, 8109) {
        for client in [lab.outside(), lab.node(0) as &Host, lab.node(1), &callers[0], &callers[1]] {
            answers(client, target, "hosted-1");
            answers_udp(client, target, "hosted-1");
        }
    }
    for client in lab.outside_addresses().both() {
        assert_eq!(answers(lab.outside(), (lab.node(0).addresses().like(client), 8109), "hosted-1").client, client);
    }
}

/// As an ingress controller on the host's network does. Its own listener is no conflict, and nothing loops.
pub(super) fn a_host_network_pod_may_listen_on_the_services_own_port(lab: &Lab) {
    for node in [0, 1] {
        lab.pod(&format!("ingress-{node}"), "ingress", lab.node(node)).host_network().port(8110).start();
    }
    let service = lab.service("ingress").tcp(8110, 8110).apply();
    service.wait_until_ready();
    wait_for_nodes(&service, lab.nodes());
    for target in everywhere(lab, 8110) {
        eventually(&format!("{target} answers every time"), || servers(lab.outside(), target));
    }
    spreads_over(lab, &[(lab.node(2).addresses().v4, 8110).into()], &["ingress-0", "ingress-1"]);
}

/// Upstream 4 to 7.
pub(super) fn affinity_switches_on_and_off(lab: &Lab) {
    let names = ["sticky-1", "sticky-2", "sticky-3"];
    for (name, node) in names.into_iter().zip([0, 0, 1]) {
        backend(lab, name, node);
    }
    let sticky = json!({"sessionAffinity": "ClientIP"});
    let cluster = service(lab, "sticky", 8111).spec(sticky.clone()).apply();
    let local = nat_service(lab, "sticky-local", 8112).app("sticky").local().spec(sticky.clone()).apply();

    for (service, port, pods) in [(cluster, 8111, &names[..]), (local, 8112, &names[..2])] {
        let targets = lab.node(0).addresses().both().map(|address| SocketAddr::from((address, port)));
        let sticks = || {
            for target in targets {
                for client in [lab.client(), lab.outside()] {
                    eventually("one pod answers a client", || equal(servers(client, target).map(|s| s.len()), Ok(1)));
                }
            }
        };
        sticks();
        service.patch(json!({"spec": {"sessionAffinity": "None", "sessionAffinityConfig": null}}));
        spreads_over(lab, &targets, pods);
        service.patch(json!({"spec": sticky}));
        sticks();
    }
}

pub(super) fn the_rule_count_does_not_grow_with_services(lab: &Lab) {
    let count = || {
        let listing = lab.node(1).sh("nft --json list ruleset");
        ["rule", "chain", "set", "map"].map(|kind| listing.matches(&format!("{{\"{kind}\": {{\"family\"")).count())
    };
    serving(lab, "many", 8200);
    let with_one = count();
    assert!(with_one[0] > 0);

    let more = (8201..8230).map(|port| service(lab, &format!("many-{port}"), port).app("many"));
    more.for_each(|service| drop(service.apply()));
    for port in 8201..8230 {
        answers(lab.client(), (lab.node(1).addresses().v6, port), "many-1");
    }
    assert_eq!(count(), with_one, "rules, chains, sets and maps");
}
