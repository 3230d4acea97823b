//! Whether a node may attract a Service's traffic at all, by any means of announcing.

use std::fmt;

use moorlb_api::names::{EXCLUDE_LABEL, annotation};
use moorlb_api::pool::AddressPoolSpec;
use moorlb_api::selector::any_matches;

use crate::model::{Node, Service, Snapshot};

#[derive(Clone, Debug, PartialEq)]
pub enum Ineligible {
    Leaving,
    Excluded,
    NotInPool,
    NotSelected,
}

/// What rules a node out for good. `pool` is the spec that governs the Service's addresses.
pub fn ineligible(node: &Node, service: &Service, pool: &AddressPoolSpec) -> Option<Ineligible> {
    if node.leaving {
        Some(Ineligible::Leaving)
    } else if node.is_excluded() && !pool.ignore_exclude_label {
        Some(Ineligible::Excluded)
    } else if !any_matches(&pool.node_selectors, &node.labels) {
        Some(Ineligible::NotInPool)
    } else if service.request.node_selector.as_ref().is_some_and(|selector| !selector.matches(&node.labels)) {
        Some(Ineligible::NotSelected)
    } else {
        None
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum NotServing<'a> {
    NoAgent,
    Problem(&'a str),
}

/// What keeps a node from serving for now. Only the controller's snapshot knows which agents are alive.
pub fn not_serving<'a>(node: &Node, snapshot: &'a Snapshot) -> Option<NotServing<'a>> {
    match snapshot.reports.get(&node.name).filter(|_| snapshot.agents.contains_key(&node.name)) {
        Some(report) => report.problem.as_deref().map(NotServing::Problem),
        None => Some(NotServing::NoAgent),
    }
}

impl fmt::Display for Ineligible {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Leaving => f.write_str("the node is being deleted"),
            Self::Excluded => write!(
                f,
                "has the label {EXCLUDE_LABEL}; remove it, or set ignoreExcludeLabel: true on the AddressPool \
                 (for node addresses, on one named nodes)"
            ),
            Self::NotInPool => f.write_str("does not match the AddressPool's spec.nodeSelectors"),
            Self::NotSelected => write!(f, "does not match the Service's {} annotation", annotation::NODE_SELECTOR),
        }
    }
}

impl fmt::Display for NotServing<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoAgent => f.write_str("no MoorLB agent is running; start it, or read its log"),
            Self::Problem(problem) => write!(f, "the agent cannot forward: {problem}"),
        }
    }
}
