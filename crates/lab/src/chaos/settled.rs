//! What must hold once the faults have ended.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Scene;
use crate::api::{items, text};
use crate::{Lab, Node, Service, equal, within};

/// TCP backs off for long during an outage, and so the agents' watches can.
const PATIENCE: Duration = Duration::from_secs(120);

pub(super) fn check(scene: &Scene, churned: &[(Service, u16)]) {
    let lab = &scene.lab;
    let services = || scene.open.iter().chain(&scene.guarded).chain(churned);
    within(PATIENCE, "every Service answers on every address, or waits for a port", || {
        services().try_for_each(|(service, port)| answers(lab, service, *port))
    });
    within(PATIENCE, "every pool address has one holder, and no other address has one", || {
        let is_node = |ip: &_| lab.nodes().iter().any(|node| node.addresses().both().contains(ip));
        let floating = services().flat_map(|(service, _)| service.addresses()).filter(|ip| !is_node(ip));
        let mut holders = BTreeMap::new();
        for report in lab.api().list("NodeReport") {
            for holding in items(&report["status"]["l2"]["holdings"]) {
                *holders.entry(text(&holding["address"]).to_owned()).or_insert(0) += 1;
            }
        }
        equal(holders, floating.map(|ip| (ip.to_string(), 1)).collect::<BTreeMap<_, _>>())
    });
}

fn answers(lab: &Lab, service: &Service, port: u16) -> Result<(), String> {
    let condition = service.condition();
    if condition.reason == "PortConflict" && condition.message.contains("held by Service") {
        return Ok(());
    }
    let addresses = service.addresses();
    if !condition.ready || addresses.is_empty() {
        return Err(format!("{}: {condition:?}", service.get()["metadata"]["name"]));
    }
    // Several times, since each try reaches only one pod.
    addresses.iter().cycle().take(addresses.len() * 4).try_for_each(|ip| {
        let dial = lab.client().dial((*ip, port));
        dial.fetch_tcp().and(dial.fetch_udp()).map(drop).map_err(|failure| format!("{ip} port {port}: {failure:?}"))
    })
}

/// Cleans each node in turn, and expects a new agent to arrive at the rules that the old one had.
pub(super) fn compare_with_a_fresh_start(lab: &Lab) {
    for node in lab.nodes() {
        let (survived, agent) = (rules(node), lab.agent(node));
        agent.stop();
        let cleanup = lab.moorlb_on(node, &["cleanup", "--state-dir", &node.state_dir().to_string_lossy()]);
        assert!(cleanup.success() && rules(node).is_empty(), "cleanup failed on {}: {cleanup:?}", node.name());
        agent.start();
        within(PATIENCE, &format!("{} has the rules of a fresh start", node.name()), || {
            let fresh = rules(node);
            equal(Vec::from_iter(survived.symmetric_difference(&fresh).take(20).cloned()), [""; 0])
        });
    }
}

/// MoorLB's rules and set elements, without handles, timers or order.
fn rules(node: &Node) -> BTreeSet<String> {
    let ruleset = node.try_sh("nft --json list ruleset").json();
    let objects = items(&ruleset["nftables"]).iter().flat_map(|object| object.as_object().into_iter().flatten());
    let ours = objects.filter(|(_, object)| object["table"] == "moorlb" && object["name"] != "alive");
    let lines = ours.flat_map(|(kind, object)| {
        let place = format!("{kind} {} {} {}", object["family"], object["name"], object["chain"]);
        items(&object["elem"]).iter().chain([&object["expr"]]).map(move |part| format!("{place} {part}"))
    });
    lines.collect()
}
