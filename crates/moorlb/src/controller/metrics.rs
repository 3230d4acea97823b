//! The controller's figures.

use std::time::Duration;

use moorlb_api::names::NODES_POOL;
use moorlb_net::Family;
use moorlb_plan::Snapshot;
use moorlb_plan::assign::Plan;
use moorlb_plan::eligibility::not_serving;

use crate::metrics::{Part, Samples, catalog};

/// A leader's figures. They go with it, so that two replicas never describe the same Service.
pub(super) struct Term<'a>(pub(super) &'a Part);

pub(super) fn stand_by(part: &Part) {
    part.publish(|samples| samples.set(&catalog::LEADER, &[], false));
}

impl Term<'_> {
    pub(super) fn planned(&self, snapshot: &Snapshot, plan: &Plan, elapsed: Duration) {
        self.0.synced_in(elapsed);
        self.0.publish(|samples| {
            samples.set(&catalog::LEADER, &[], true);
            services(samples, snapshot, plan);
            pools(samples, plan);
            nodes(samples, snapshot);
        });
    }
}

impl Drop for Term<'_> {
    fn drop(&mut self) {
        stand_by(self.0);
    }
}

/// From status and not from the plan, which knows nothing of rivals.
fn services(samples: &mut Samples, snapshot: &Snapshot, plan: &Plan) {
    for (key, decision) in &plan.services {
        if decision.taken_out > 0 {
            samples.set(&catalog::TAKEN_OUT, &[key.namespace(), key.name()], decision.taken_out);
        }
        if let Some(ready) = snapshot.services.get(key).and_then(|service| service.status.ready.as_ref()) {
            samples.set(&catalog::SERVICE_READY, &[key.namespace(), key.name(), &ready.reason], ready.status);
        }
    }
}

fn pools(samples: &mut Samples, plan: &Plan) {
    for (name, verdict) in &plan.pools {
        samples.set(&catalog::POOL_VALID, &[name], verdict.ready);
        for (family, usage) in [(Family::V4, verdict.ipv4), (Family::V6, verdict.ipv6)] {
            // A family that the pool lacks is not a full one.
            if name != NODES_POOL && verdict.ready && (usage.used > 0 || usage.free > 0) {
                samples.set(&catalog::POOL_USED, &[name, &family.to_string()], usage.used);
                if !(verdict.is_leased && family == Family::V4) {
                    samples.set(&catalog::POOL_FREE, &[name, &family.to_string()], usage.free);
                }
            }
        }
    }
}

fn nodes(samples: &mut Samples, snapshot: &Snapshot) {
    // A node that never had an agent is not meant to serve.
    for (node, report) in snapshot.nodes.values().filter_map(|node| Some((node, snapshot.reports.get(&node.name)?))) {
        samples.set(&catalog::NODE_SERVING, &[&node.name], not_serving(node, snapshot).is_none());
        for finding in &report.findings {
            samples.set(&catalog::NODE_FINDING, &[&node.name, &finding.reason], 1);
        }
    }
}
