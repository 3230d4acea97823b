//! Keeps another load balancer's node addresses in status while the agents are starting.

use std::collections::BTreeMap;

use super::{Context, Decision};
use crate::model::{Key, Service};

/// Long enough to start a DaemonSet whose image is there.
const TIMEOUT_SECONDS: i64 = 60;

/// An address that left and came back would disturb whatever follows status, such as DNS. Returns whether any
/// Service is waiting.
pub(super) fn review(context: &Context<'_>, decisions: &mut BTreeMap<Key, Decision>) -> bool {
    let mut any = false;
    for (key, decision) in decisions {
        let service = context.inputs.snapshot.services.get(key);
        if let Some(service) = service.filter(|service| awaits_an_agent(context, service, decision)) {
            decision.ingress = service.status.ingress.clone();
            decision.note("Its earlier addresses stay listed for up to a minute, while the agents start.");
            any = true;
        }
    }
    any
}

fn awaits_an_agent(context: &Context<'_>, service: &Service, decision: &Decision) -> bool {
    let (status, inputs) = (&service.status, context.inputs);
    let mut listed = status.ingress.addresses.iter().filter_map(|address| context.topology.owner(*address));
    let is_held = |node| decision.assignment.nodes().any(|(held, _)| held == node);
    status.other_writer.is_some()
        // kube-proxy would forward the contested port too.
        && decision.assignment.nodes().all(|(_, ports)| *ports == service.wanted_ports())
        && status.ready.as_ref().is_none_or(|ready| inputs.now < ready.since + TIMEOUT_SECONDS)
        && listed.any(|node| is_held(node) && !inputs.snapshot.agents.contains_key(node))
}
