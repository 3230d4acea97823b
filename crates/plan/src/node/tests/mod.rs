mod bgp;
mod budgets;
mod forwarding;
mod health;
mod l2;
mod properties;
mod scene;
mod story;
mod tunnel;

use super::{NodePlan, Observations};
use crate::model::Snapshot;

/// The plan of `node`'s agent, which has only its projection of the snapshot.
fn planned(snapshot: &Snapshot, node: &str, observations: &Observations) -> NodePlan {
    let whole = NodePlan::new(node, &[], snapshot, observations);
    let kept = NodePlan::new(node, &[], &crate::projection::kept_by(node, snapshot), observations);
    assert_alike(&kept, &whole, "an agent leaves out too much");
    kept
}

fn assert_alike(one: &NodePlan, other: &NodePlan, context: &str) {
    assert_eq!(one.services, other.services, "{context}");
    assert_eq!(one.rules(), other.rules(), "{context}");
    assert_eq!(one.frontend_count(), other.frontend_count(), "{context}");
    assert_eq!(one.node_rules(), other.node_rules(), "{context}");
    assert_eq!(one.neighbors(), other.neighbors(), "{context}");
    assert_eq!(one.probes(), other.probes(), "{context}");
    assert_eq!(one.checks(), other.checks(), "{context}");
    assert_eq!(one.l2(), other.l2(), "{context}");
    assert_eq!(one.speaker(), other.speaker(), "{context}");
    assert_eq!(one.steering(), other.steering(), "{context}");
}
