//! What must hold once the faults have ended.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Scene;
use crate::api::{items, text};
use crate::{Lab, Service, equal, within};

/// TCP backs off for long during an outage, and so the agents' watches can.
pub(super) const DEADLINE: Duration = Duration::from_secs(120);

pub(super) fn check(scene: &Scene, churned: &[(Service, u16)]) {
    let lab = &scene.lab;
    let services = || scene.open.iter().chain(&scene.guarded).chain(churned);
    within(DEADLINE, "every Service answers on every address, or waits for a port", || {
        services().try_for_each(|(service, port)| answers(lab, service, *port))
    });
    within(DEADLINE, "every pool address has one holder, and no other address has one", || {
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
