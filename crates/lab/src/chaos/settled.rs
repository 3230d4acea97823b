//! What must hold before the faults begin, and once they have ended.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Scene;
use super::budget::Entry;
use crate::api::{items, text};
use crate::{Service, equal, within};

/// TCP backs off for long during an outage, and so the agents' watches can.
pub(super) const DEADLINE: Duration = Duration::from_secs(120);

pub(super) fn check(scene: &Scene, churned: &[(Service, u16)]) {
    let lab = &scene.lab;
    let services = || scene.open.iter().chain(&scene.guarded).chain(churned);
    within(DEADLINE, "every Service answers on every address, or waits for a port", || {
        services().try_for_each(|(service, port)| answers(scene, service, *port))
    });
    within(DEADLINE, "every layer-2 address has one holder, and no other address has one", || {
        let floating = services().flat_map(|(service, _)| service.addresses());
        let floating = floating.filter(|ip| scene.entry(*ip) == Entry::Holder);
        let mut holders = BTreeMap::new();
        for report in lab.api().list("NodeReport") {
            for holding in items(&report["status"]["l2"]["holdings"]) {
                *holders.entry(text(&holding["address"]).to_owned()).or_insert(0) += 1;
            }
        }
        equal(holders, floating.map(|ip| (ip.to_string(), 1)).collect::<BTreeMap<_, _>>())
    });
}

fn answers(scene: &Scene, service: &Service, port: u16) -> Result<(), String> {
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
        let dial = scene.client(scene.entry(*ip)).dial((*ip, port));
        dial.fetch_tcp().and(dial.fetch_udp()).map(drop).map_err(|failure| format!("{ip} port {port}: {failure:?}"))
    })
}
