//! Which nodes and addresses a Service gets.

use std::net::IpAddr;
use std::time::Duration;

use moorlb_lab::{Failure, Lab, cases, consistently, equal, eventually, json};

use crate::support::*;

const EXCLUDE: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const ENABLE_LB: &str = "svccontroller.k3s.cattle.io/enablelb";
const LB_POOL: &str = "svccontroller.k3s.cattle.io/lbpool";

#[test]
fn choice_of_nodes() {
    start(builder()).run_cases(cases![
        only_the_services_families_are_listed_and_each_answers,
        the_exclude_label_is_read_as_a_boolean,
        servicelbs_labels_choose_nodes,
        a_pool_named_nodes_restricts_them,
        an_external_address_is_published_and_both_answer,
        no_node_acquires_or_hands_out_anothers_address,
        a_new_node_serves_once_it_has_probed_the_others,
        max_nodes_makes_a_stable_choice,
    ]);
}

fn only_the_services_families_are_listed_and_each_answers(lab: &Lab) {
    backend(lab, "family-1", 0);
    let (v4, v6): (Vec<IpAddr>, Vec<IpAddr>) = addresses_of(lab.nodes()).into_iter().partition(IpAddr::is_ipv4);
    for (family, port, own, other) in [("IPv4", 8701, &v4, &v6), ("IPv6", 8702, &v6, &v4)] {
        let service = service(lab, &family.to_lowercase(), port).app("family").family(family).apply();
        assert_eq!(&service.wait_for_addresses(3), own);
        for (&listed, &unlisted) in own.iter().zip(other) {
            answers(lab.client(), (listed, port), "family-1");
            fails(lab.client(), (unlisted, port), Failure::Refused);
        }

        service.patch(json!({"spec": {"ipFamilyPolicy": "RequireDualStack"}}));
        wait_for_nodes(&service, lab.nodes());
        answers_everywhere(lab, port, "family-1");
        let first: IpAddr = service.ingress()[0]["ip"].as_str().unwrap().parse().unwrap();
        assert!(own.contains(&first), "the primary family comes first");
    }
}

fn the_exclude_label_is_read_as_a_boolean(lab: &Lab) {
    let (service, _) = serving(lab, "excluded", 8703);
    let label = Labelled::new(lab, lab.node(0), EXCLUDE, "");
    wait_for_nodes(&service, &lab.nodes()[1..]);
    fails(lab.client(), (lab.node(0).addresses().v4, 8703), Failure::Refused);
    // Its pods still serve.
    answers(lab.client(), (lab.node(1).addresses().v4, 8703), "excluded-1");
    label.set("false".into());
    wait_for_nodes(&service, lab.nodes());

    let _all: Vec<_> = lab.nodes().iter().map(|node| Labelled::new(lab, node, EXCLUDE, "true")).collect();
    assert_mentions(&service.wait_for_reason("NoEligibleNodes").message, &["node1", "node3", EXCLUDE]);
    assert!(service.addresses().is_empty());
}

fn servicelbs_labels_choose_nodes(lab: &Lab) {
    let (anywhere, _) = serving(lab, "enabled", 8704);
    let _enabled = [0, 1].map(|node| Labelled::new(lab, lab.node(node), ENABLE_LB, "true"));
    wait_for_nodes(&anywhere, &lab.nodes()[..2]);
    fails(lab.client(), (lab.node(2).addresses().v4, 8704), Failure::Refused);

    let _pool = Labelled::new(lab, lab.node(1), LB_POOL, "dmz");
    let pooled = service(lab, "pooled", 8705).app("enabled").label(LB_POOL, "dmz").apply();
    wait_for_nodes(&pooled, [lab.node(1)]);
    answers(lab.client(), (lab.node(1).addresses().v6, 8705), "enabled-1");
    fails(lab.client(), (lab.node(0).addresses().v6, 8705), Failure::Refused);
    assert_eq!(anywhere.addresses(), addresses_of(&lab.nodes()[..2]));
}

fn a_pool_named_nodes_restricts_them(lab: &Lab) {
    let (service, _) = serving(lab, "restricted", 8706);
    lab.api().apply(
        "
apiVersion: moorlb.io/v1beta1
kind: AddressPool
metadata: {name: nodes}
spec:
  nodeSelectors: [{matchLabels: {kubernetes.io/hostname: node3}}]
",
    );
    wait_for_nodes(&service, [lab.node(2)]);
    fails(lab.client(), (lab.node(0).addresses().v4, 8706), Failure::Refused);
    lab.api().delete("AddressPool", "nodes");
    wait_for_nodes(&service, lab.nodes());
}

/// The router translates one to one, as a cloud does for a public address.
fn an_external_address_is_published_and_both_answer(lab: &Lab) {
    let (node, public) = (lab.node(1), IpAddr::from([203, 0, 113, 12]));
    let private = node.addresses().v4;
    lab.router().nft(&format!(
        "table ip public {{ chain in {{ type nat hook prerouting priority -100; ip daddr {public} dnat to {private}; }}; }}"
    ));
    let original = lab.api().get("Node", node.name())["status"]["addresses"].clone();
    let mut addresses = original.as_array().unwrap().clone();
    addresses.push(json!({"type": "ExternalIP", "address": public}));
    let (service, pod) = serving(lab, "public", 8707);

    lab.api().patch_status("Node", node.name(), json!({"addresses": addresses}));
    eventually("the external address replaces the internal one", || {
        let listed = service.addresses();
        equal((listed.len(), listed.contains(&public), listed.contains(&private)), (6, true, false))
    });
    answers(lab.outside(), (public, 8707), "public-1");
    answers(lab.client(), (private, 8707), "public-1");
    // From inside, it works even where the router does not loop traffic back.
    lab.router().nft("delete table ip public");
    for client in [node as &moorlb_lab::Host, lab.node(2), &pod] {
        answers(client, (public, 8707), "public-1");
    }

    lab.api().patch_status("Node", node.name(), json!({"addresses": original}));
    wait_for_nodes(&service, lab.nodes());
}

/// kube-proxy in IPVS mode binds every `VIP` address on every node, and leaves `Proxy` ones alone.
fn no_node_acquires_or_hands_out_anothers_address(lab: &Lab) {
    let (service, _) = serving(lab, "ipvs", 8708);
    assert!(service.ingress().iter().all(|entry| entry["ipMode"] == "Proxy"), "{:?}", service.ingress());
    for node in lab.nodes() {
        let assigned = node.ip("address show");
        let held = addresses_of(lab.nodes()).into_iter().filter(|ip| assigned.contains(&format!(" {ip}/")));
        assert_eq!(held.collect::<Vec<_>>(), node.addresses().both());
    }

    lab.api().apply(
        "
apiVersion: moorlb.io/v1beta1
kind: AddressPool
metadata: {name: overlapping}
spec: {addresses: [192.0.2.11-192.0.2.14], autoAssign: false, announce: [{none: {}}]}
",
    );
    let from_pool = |name| lab.service(name).tcp(8709, TARGET).family("IPv4").annotate("moorlb.io/pool", "overlapping");
    assert_eq!(from_pool("lucky").apply().wait_for_addresses(1), [IpAddr::from([192, 0, 2, 14])]);
    // The rest of the pool is the nodes' own, and each keeps its own.
    let on_nodes = from_pool("on-nodes").apply();
    assert_eq!(on_nodes.wait_for_addresses(3), [11, 12, 13].map(|host| IpAddr::from([192, 0, 2, host])));
    assert!(on_nodes.ingress().iter().all(|entry| entry["ipMode"] == "Proxy"), "{:?}", on_nodes.ingress());
    let unlucky = from_pool("unlucky").apply();
    unlucky.wait_for_reason("PoolExhausted");
    assert!(unlucky.addresses().is_empty());
}

/// Until then every Service's condition would say that its paths are being probed.
fn a_new_node_serves_once_it_has_probed_the_others(lab: &Lab) {
    let (slow, newcomer) = (lab.agent(lab.node(0)), lab.node(1));
    (0..3).for_each(|node| drop(lab.pod(&format!("spread-{node}"), "spread", lab.node(node)).port(TARGET).start()));
    let spread = lab.service("spread").tcp(8712, TARGET).apply();
    spread.wait_for_addresses(6);
    spread.wait_for_condition("is direct", |condition| condition.message.contains("Forwarding is direct:"));
    let link = lab.api().get("NodeReport", newcomer.name())["status"]["steer"]["links"][0].clone();
    lab.agent(newcomer).stop();
    assert!(lab.cleanup(newcomer).success());
    lab.api().delete("Lease", "moorlb-system/moorlb-agent-node2");
    lab.api().delete("NodeReport", newcomer.name());
    eventually("the first node forgets it", || {
        equal(
            &lab.api().get("NodeReport", "node1")["status"]["steer"]["links"][0]["ipv4"],
            &json!({"direct": ["node3"], "repliesHere": true}),
        )
    });
    // It does not learn of the newcomer, whose probes therefore take a second to fail.
    slow.pause();
    lab.agent(newcomer).start();
    eventually("it serves", || lab.has_lease(newcomer));
    let has_probed = [0, 2].into_iter().all(|other| lab.has_probed(newcomer, lab.node(other)));
    slow.resume();
    assert!(has_probed);
    eventually("all is as before", || {
        equal(&lab.api().get("NodeReport", newcomer.name())["status"]["steer"]["links"][0], &link)
    });
}

fn max_nodes_makes_a_stable_choice(lab: &Lab) {
    let unlimited = lab.controller();
    unlimited.stop();
    let limited = lab.start_controller(&["--max-nodes", "2"]);
    backend(lab, "few-1", 0);
    let service = service(lab, "few", 8710).apply();
    let chosen = service.wait_for_addresses(4);
    for target in everywhere(lab, 8710) {
        match chosen.contains(&target.ip()) {
            true => drop(answers(lab.client(), target, "few-1")),
            false => fails(lab.client(), target, Failure::Refused),
        }
    }

    limited.restart();
    lab.service("few-marker").tcp(8711, TARGET).apply().wait_for_addresses(4);
    consistently(Duration::from_millis(300), "the same nodes stay", || equal(&service.addresses(), &chosen));
    limited.stop();
    unlimited.start();
}
