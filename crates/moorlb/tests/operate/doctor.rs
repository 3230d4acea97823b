//! `moorlb doctor`.

use moorlb_lab::{Lab, Value, equal, eventually, json};

use crate::support::{diagnosis, finding, items, succeeded};

/// Waits until these are all the findings, and returns the diagnosis.
#[track_caller]
fn wait_for(lab: &Lab, expected: &[&str]) -> Value {
    eventually(&format!("doctor finds {expected:?}"), || {
        let diagnosis = diagnosis(lab);
        let findings = items(&diagnosis["findings"]);
        assert!(findings.iter().all(|finding| finding["remedy"].as_str().is_some_and(|remedy| !remedy.is_empty())));
        let mut reasons: Vec<_> = findings.iter().map(|finding| finding["reason"].as_str().unwrap()).collect();
        reasons.sort_unstable();
        equal(reasons, expected).map(|()| diagnosis.clone()).map_err(|_| diagnosis.to_string())
    })
}

pub(crate) fn a_sound_cluster_has_no_findings(lab: &Lab) {
    wait_for(lab, &[]);
    assert_eq!(
        succeeded(lab.moorlb(&["doctor"])).stdout,
        "Checked the cluster and 2 of 2 nodes: 0 errors, 0 warnings.\n"
    );
    let host = &lab.api().get("NodeReport", "node1")["status"]["host"];
    assert_eq!(host["kernel"], lab.node(0).sh("uname -r").trim());
    assert!(lab.node(0).sh("nft --version").contains(&format!("v{} ", host["nft"].as_str().unwrap())));
}

pub(crate) fn faults_of_a_host_are_found_through_its_agent(lab: &Lab) {
    let node = lab.node(1);
    node.ip("link add kube-ipvs0 type bridge");
    let cilium = node.imitate_cilium();
    node.nft("table inet firewall { chain forward { type filter hook forward priority 0; policy drop; }; }");
    node.sysctl("bridge/bridge-nf-call-iptables", "0");
    let reasons = ["BridgeNetfilterOff", "BypassingCNI", "ForwardPolicyDrop", "IPVSWithoutStrictARP"];
    let diagnosis = wait_for(lab, &reasons);
    reasons.iter().for_each(|reason| assert_eq!(finding(&diagnosis, reason)["nodes"], json!(["node2"])));
    let shown = lab.moorlb(&["doctor"]);
    eprintln!("{}", shown.stdout);
    assert!(shown.code == Some(1) && shown.stdout.starts_with("error: BridgeNetfilterOff on node2\n"), "{shown:?}");

    node.ip("link del kube-ipvs0");
    drop(cilium);
    node.nft("delete table inet firewall");
    node.sysctl("bridge/bridge-nf-call-iptables", "1");
    wait_for(lab, &[]);
}

pub(crate) fn rivals_and_a_pool_on_no_link_are_found(lab: &Lab) {
    lab.api().apply(
        "{apiVersion: moorlb.io/v1beta1, kind: AddressPool, metadata: {name: far},
          spec: {addresses: [192.0.2.64/28, 203.0.113.0/28]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: speaker-x7k2p},
 spec: {containers: [{name: speaker, image: 'quay.io/metallb/speaker:v0.15.2'}]}}",
    );
    let diagnosis = wait_for(lab, &["PoolOffLink", "RivalLoadBalancer"]);
    assert!(finding(&diagnosis, "PoolOffLink")["message"].to_string().contains("but 203.0.113.0/28 is not within"));
    assert!(finding(&diagnosis, "RivalLoadBalancer")["message"].to_string().contains("default/speaker-x7k2p"));
    assert_eq!(diagnosis["healthy"], false);
}
