//! When the node's plan is brought up to date.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ipnet::IpNet;
use moorlb_announce::Time;
use moorlb_net::Throttle;
use moorlb_net::rules::ServiceId;
use moorlb_plan::Snapshot;
use moorlb_plan::model::Changes;
use moorlb_plan::node::{NodePlan, Observations};

use crate::timer::Timer;

/// Under constant churn in the API, planning gets a fifth of the time.
const THROTTLE: Throttle = Throttle { factor: 4, longest: Duration::from_millis(800) };
const COST_OF_A_SERVICE: Duration = Duration::from_micros(10);
/// How long a deleted Node still counts after its last endpoint has gone.
const DELETED_NODE_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Planning {
    pub(crate) plan: NodePlan,
    /// What the plan rests on.
    observed: Observations,
    changes: Changes,
    throttle: Timer,
    /// When each deleted Node is forgotten.
    deleted_nodes: BTreeMap<String, Time>,
    /// Since when the kernel may have been behind the plan.
    pub(crate) planned_at: Option<Time>,
}

impl Planning {
    pub(crate) fn start(name: &str, pods: &[IpNet], snapshot: &Snapshot, observed: &Observations, now: Time) -> Self {
        Self {
            plan: NodePlan::new(name, pods, snapshot, observed),
            observed: observed.clone(),
            changes: Changes::default(),
            throttle: Timer::default(),
            deleted_nodes: BTreeMap::new(),
            planned_at: Some(now),
        }
    }

    pub(crate) fn note(&mut self, changes: Changes) {
        self.changes.extend(changes);
    }

    pub(crate) fn end_throttle(&mut self) {
        self.throttle = Timer::default();
    }

    /// Returns the Services whose rules have changed, if it has planned. What the node observes is never throttled.
    pub(crate) fn advance(
        &mut self,
        snapshot: &Snapshot,
        observations: &Observations,
        now: Time,
    ) -> Option<BTreeSet<ServiceId>> {
        self.expire_deleted_nodes(now);
        let has_news = *observations != self.observed;
        if !has_news && (self.changes.is_empty() || !self.throttle.is_due(now)) {
            return None;
        }
        if has_news {
            self.observed = observations.clone();
        }
        let replanned = self.plan.update(snapshot, &std::mem::take(&mut self.changes), observations);
        self.throttle = Timer::at(now + THROTTLE.after_items(replanned.count, COST_OF_A_SERVICE));
        if replanned.count > 0 {
            self.planned_at.get_or_insert(now);
        }
        Some(replanned.changed)
    }

    pub(crate) fn deadline(&self, now: Time) -> Option<Time> {
        self.throttle.upcoming(now).filter(|_| !self.changes.is_empty())
    }

    fn expire_deleted_nodes(&mut self, now: Time) {
        let known = std::mem::take(&mut self.deleted_nodes);
        for (name, has_endpoints) in self.plan.deleted_nodes() {
            let expiry = known.get(name).copied().filter(|_| !has_endpoints);
            self.deleted_nodes.insert(name.to_owned(), expiry.unwrap_or(now + DELETED_NODE_TIMEOUT));
        }
        for (name, _) in self.deleted_nodes.iter().filter(|(_, expiry)| **expiry <= now) {
            self.plan.forget(name);
            self.changes.nodes.insert(name.clone());
        }
    }
}
