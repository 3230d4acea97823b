//! Whether a Service that has addresses has anywhere to send their traffic.

use std::collections::HashMap;

use moorlb_api::Reason;
use moorlb_net::Family;

use super::{Context, Decision};
use crate::model::{Service, ServicePort};
use crate::text;

pub(super) fn review(context: &Context<'_>, service: &Service, decision: &mut Decision) {
    if !decision.reason.is_ready() {
        return;
    }
    let mut families = Vec::new();
    // By port, how many endpoints it has, if none of them serves.
    let mut unserved = HashMap::new();
    for group in context.endpoints.groups(service) {
        let serving = || group.endpoints().filter(|endpoint| endpoint.ready || endpoint.draining);
        if serving().next().is_none() {
            let known = group.endpoints().count();
            unserved.extend(group.ports.iter().map(|(port, _)| (*port, known)));
        }
        let lacks = |family: &Family| !serving().any(|endpoint| Family::of(endpoint.address) == *family);
        families.extend(Family::BOTH.into_iter().filter(lacks));
    }
    if let Some((port, known)) = service.ports.iter().find_map(|port| Some((port, *unserved.get(&port.port)?))) {
        decision.reason = Reason::NoEndpoints;
        decision.message = format!("{} {}", cause(context, service, port, known), decision.message);
        return;
    }
    let mut published = decision.ingress.addresses.iter().map(|address| Family::of(*address));
    if let Some(family) = published.find(|family| families.contains(family)) {
        decision.note(&format!("It has no {family} endpoints, so {family} connections are refused."));
    }
}

fn cause(context: &Context<'_>, service: &Service, port: &ServicePort, known: usize) -> String {
    let refused = format!("Connections to {} are refused", port.port);
    if known > 0 {
        format!("{refused}: none of its endpoints is ready. Check the pods' readiness.")
    } else if context.endpoints.all(service).next().is_some() {
        let (target, name) = (text::quote(&port.target), text::quote(&port.name));
        format!(
            "{refused}: no endpoint has that port. Name a container port {target}, or an EndpointSlice port {name}."
        )
    } else {
        format!("{refused}: it has no endpoints. Check that spec.selector matches running pods.")
    }
}
