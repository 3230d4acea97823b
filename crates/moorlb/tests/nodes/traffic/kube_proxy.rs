//! What kube-proxy forwards, and what MoorLB keeps from it.

use std::net::IpAddr;
use std::time::Duration;

use moorlb_lab::{Failure, Lab, Service, consistently, equal, eventually, json};

use crate::support::*;

fn delegated(lab: &Lab, name: &str, port: u16) -> moorlb_lab::ServiceBuilder {
    service(lab, name, port).annotate("moorlb.io/forwarding", "delegate")
}

#[track_caller]
fn publishes(service: &Service, mode: &str) {
    eventually(&format!("it publishes {mode}"), || {
        let ingress = service.ingress();
        if !ingress.is_empty() && ingress.iter().all(|entry| entry["ipMode"] == mode) { Ok(()) } else { Err(ingress) }
    });
}

pub(super) fn with_permission_delegate_leaves_forwarding_to_it(lab: &Lab) {
    lab.api().apply(
        "apiVersion: moorlb.io/v1beta1\nkind: AddressPool\nmetadata: {name: nodes}\nspec: {allowDelegation: true}",
    );
    let pod = backend(lab, "delegated-1", 0);
    let service = delegated(lab, "delegated", 8011).apply();
    wait_for_nodes(&service, lab.nodes());
    publishes(&service, "VIP");
    answers_everywhere(lab, 8011, "delegated-1");
    // kube-proxy masquerades even for a pod on the same node.
    let (local, client) = ((lab.node(0).addresses().v4, 8011), lab.client_addresses().v4);
    assert_ne!(answers(lab.client(), local, "delegated-1").client, client);
    let pod_address = format!("{} ", pod.addresses().v4);
    eventually("MoorLB has no rule for the pod", || !ruleset(lab.node(0)).contains(&pod_address));

    service.patch(json!({"metadata": {"annotations": {"moorlb.io/forwarding": null}}}));
    eventually("MoorLB forwards", || equal(briefly(lab.client(), local).fetch_tcp().map(|a| a.client), Ok(client)));
    publishes(&service, "Proxy");

    let spec = service.get()["spec"].clone();
    let cluster_ip: IpAddr = spec["clusterIP"].as_str().unwrap().parse().unwrap();
    let node_port = spec["ports"][0]["nodePort"].as_u64().unwrap() as u16;
    answers(lab.node(1), (cluster_ip, 8011), "delegated-1");
    answers_everywhere(lab, node_port, "delegated-1");
    fails(lab.client(), (lab.node(0).addresses().v4, 8012), Failure::Refused);
}

pub(super) fn a_service_that_asks_for_it_cannot_take_the_hosts_port(lab: &Lab) {
    let _sshd = lab.node(0).serve("sshd", 22);
    backend(lab, "tenant-1", 0);
    let service = delegated(lab, "tenant", 8013).apply();
    wait_for_nodes(&service, lab.nodes());
    answers_everywhere(lab, 8013, "tenant-1");

    // With the controller away, nothing can react to the edit.
    let controller = lab.controller();
    controller.pause();
    let edited = delegated(lab, "tenant", 8013).tcp(22, TARGET).apply().get();
    let cluster_ip: IpAddr = edited["spec"]["clusterIP"].as_str().unwrap().parse().unwrap();
    answers(lab.node(0), (cluster_ip, 22), "tenant-1");
    let seen = lab.node(0).addresses().both().map(|ip| lab.client().fetch_tcp((ip, 22)).map(|answer| answer.server));
    controller.resume();
    assert_eq!(seen, ["sshd"; 2].map(|name| Ok(name.to_owned())));

    assert_mentions(&service.wait_for_reason("PortConflict").message, &["not delegated", "allowDelegation"]);
    publishes(&service, "Proxy");
    loses_no_request(lab, &everywhere(lab, 8013), || {
        let agent = lab.agent(lab.node(0));
        let starts = || agent.log().matches("following the cluster").count();
        let before = starts();
        agent.restart();
        eventually("the agent is back", || starts() > before);
    });
}

pub(super) fn external_ips_keep_their_port(lab: &Lab) {
    let (node, taken) = (lab.node(0), lab.node(0).addresses().v4);
    backend(lab, "external-1", 1);
    service(lab, "external", 8014).spec(json!({"type": "ClusterIP", "externalIPs": [taken]})).apply();
    answers(lab.client(), (taken, 8014), "external-1");

    backend(lab, "newcomer-1", 1);
    let newcomer = service(lab, "newcomer", 8014).apply();
    wait_for_nodes(&newcomer, &lab.nodes()[1..]);
    assert_mentions(&newcomer.wait_until_ready().message, &[node.name(), "default/external", "externalIPs"]);
    answers(node, (lab.node(2).addresses().v4, 8014), "newcomer-1");
    consistently(Duration::from_millis(500), "the incumbent answers", || {
        from("external-1", lab.client().fetch_tcp((taken, 8014)))
    });
}

/// Cilium's eBPF sends a pod's packet through the host's netfilter only if it is addressed to the host.
pub(super) fn beside_a_cni_that_bypasses_netfilter_every_reply_is_addressed_to_the_host(lab: &Lab) {
    let node = lab.node(0);
    let cilium = node.imitate_cilium();
    backend(lab, "bypassed-1", 0);
    let caller = lab.pod("bypassed-caller", "caller", node).start();
    let service = service(lab, "bypassed", 8015).apply();
    service.wait_for_condition("names Cilium", |ready| ready.message.contains("Cilium can bypass netfilter"));
    publishes(&service, "Proxy");
    for address in node.addresses().both() {
        for client in [lab.outside(), &caller] {
            eventually("the pod sees its own node", || {
                equal(answers(client, (address, 8015), "bypassed-1").client, node.pod_addresses(1).like(address))
            });
        }
    }
    answers_everywhere(lab, 8015, "bypassed-1");
    drop(cilium);
    service.wait_for_condition("no longer names Cilium", |ready| !ready.message.contains("Cilium"));
}
