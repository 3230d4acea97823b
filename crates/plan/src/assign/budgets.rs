//! Tells a Service that the agents refuse it for its size.

use std::collections::BTreeMap;

use moorlb_api::Reason;

use super::{Context, Decision};
use crate::budget::{self, Cost, FOR_A_NODE, FOR_A_SERVICE};
use crate::model::{Ingress, Key};

pub(super) fn review(context: &Context<'_>, decisions: &mut BTreeMap<Key, Decision>) {
    let mut costs = Vec::new();
    for (key, decision) in decisions.iter().filter(|(_, decision)| !decision.assignment.is_empty()) {
        let Some(service) = context.inputs.snapshot.services.get(key) else { continue };
        let groups = context.endpoints.groups(service);
        costs.push((service, Cost::of(context.topology, service, &decision.assignment, &groups)));
    }
    let without_room = budget::over_node_budget(costs.iter().copied());
    for (service, cost) in costs {
        let message = if !cost.is_within_budget() {
            format!(
                "It needs {cost}, and a Service may have {FOR_A_SERVICE}, so nothing is forwarded. Use fewer \
                 ports or ranges, give every pod the same ports, or split the Service."
            )
        } else if without_room.contains(&service.key) {
            format!(
                "It needs {cost}, and older Services leave too few of the {FOR_A_NODE} that a node has, so nothing is \
                 forwarded. Delete Services or port ranges, move some to an AddressPool, or lower the controller's --max-nodes."
            )
        } else {
            continue;
        };
        let Some(decision) = decisions.get_mut(&service.key) else { continue };
        decision.reason = Reason::LimitExceeded;
        decision.message = message;
        // The service proxy would go on forwarding, without MoorLB's check of the source ranges.
        if decision.assignment.delegated {
            decision.ingress = Ingress::default();
        }
    }
}
