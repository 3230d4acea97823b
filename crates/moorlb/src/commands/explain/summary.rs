//! A Service's state, and the answers about it that are a sentence or two.

use moorlb_api::Reason;
use moorlb_api::names::annotation;
use moorlb_plan::model::Service;
use moorlb_plan::text;

use super::facts::Facts;
use crate::commands::status::unserved;

/// Whether it is ready, the reason and the message.
pub(super) fn state(facts: &Facts) -> (bool, String, String) {
    let service = &facts.service;
    if !service.wants_load_balancer {
        let message =
            "It is being deleted, or its type is not LoadBalancer. Set spec.type: LoadBalancer for an address.";
        return (false, "NotALoadBalancer".to_owned(), message.to_owned());
    }
    match (&facts.decision, &service.status.ready) {
        // Only the controller sees a rival at work.
        (Some(decision), Some(stored)) if stored.reason != Reason::RivalController.to_string() => {
            (decision.reason.is_ready() && stored.status, decision.reason.to_string(), decision.message.clone())
        }
        (_, Some(stored)) => (stored.status, stored.reason.clone(), stored.message.clone()),
        (_, None) => {
            let (reason, message) = unserved(service);
            (false, reason, message)
        }
    }
}

pub(super) fn why_these_addresses(facts: &Facts) -> Option<String> {
    let assignment = facts.service.assignment()?;
    let request = &facts.service.request;
    let asked = request.names_a_pool_or_address();
    if !assignment.is_on_nodes() {
        let why = match asked {
            true => "The Service asks for it",
            false => "The Service had had them before, or it was the first pool with room that admits the Service",
        };
        return Some(format!("They come from AddressPool {} and belong to no node. {why}.", assignment.pool));
    }
    let why = if let Some(pool) = &assignment.asked {
        format!("AddressPool {pool} has them")
    } else if asked {
        "the Service asks for them".to_owned()
    } else if facts.snapshot.pools.keys().all(|pool| *pool == assignment.pool) {
        "the cluster has no AddressPool".to_owned()
    } else {
        "no AddressPool offered it an address when it was created".to_owned()
    };
    Some(format!(
        "The external IPs are the nodes' own addresses, because {why}. Only the Service's ports are taken from each \
         node. For one address that moves when a node fails, name an AddressPool in the annotation {}.",
        annotation::POOL
    ))
}

pub(super) fn node_ports(service: &Service) -> Option<String> {
    if !service.wants_load_balancer {
        return None;
    }
    let pairs = service.ports.iter().filter_map(|port| Some(format!("{} (for {})", port.node_port?, port.port)));
    let pairs = text::some(pairs);
    if pairs.is_empty() {
        return Some("It has no NodePort, and MoorLB needs none.".to_owned());
    }
    let source = match service.local_policy {
        true => "only nodes with a pod answer",
        false => "every node answers, the pod sees a node's address",
    };
    Some(format!(
        "NodePort {pairs} is a separate door, kept by kube-proxy: {source}, and source ranges do not apply. MoorLB \
         does not use it; spec.allocateLoadBalancerNodePorts: false leaves it out."
    ))
}
