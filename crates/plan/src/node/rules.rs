//! The Services' rules taken together: within the node's budget, and with one Service for each frontend.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use moorlb_net::rules::{Route, ServiceId, ServiceRules, Services};
use moorlb_net::{Entrance, Frontend, Port};

use crate::budget;
use crate::model::{Key, Snapshot};
use crate::service::ServicePlan;

/// A frontend, whether it is another node's, and the Service. Two claim one while a watch lags, or on a shared
/// ExternalIP. The lesser of the last two then wins.
type Claim = (Frontend, bool, Key);

#[derive(Default)]
pub(super) struct RuleTable {
    pub(super) rules: Services,
    claims: BTreeSet<Claim>,
    /// Those of them that are ranges of ports, each with its last.
    ranges: BTreeMap<Claim, Port>,
    charged: usize,
    over_budget: BTreeSet<Key>,
    /// What [`Self::settle`] must look at.
    unsettled: BTreeSet<Key>,
    removed: BTreeSet<ServiceId>,
}

impl RuleTable {
    pub(super) fn replace(&mut self, key: &Key, old: Option<&ServicePlan>, new: Option<&ServicePlan>) {
        let charge = |plan: Option<&ServicePlan>| plan.map_or(0, |plan| plan.cost.charge());
        self.charged = self.charged + charge(new) - charge(old);
        self.unsettled.insert(key.clone());
        let old_id = old.map(|plan| plan.id);
        self.removed.extend(old_id.filter(|id| new.is_none_or(|plan| plan.id != *id)));

        let [old, new] = [old, new].map(|plan| -> BTreeSet<_> {
            let routes = plan.iter().flat_map(|plan| &plan.rules.routes);
            routes.map(|route| (claim(route, key), route.ports().end())).collect()
        });
        for (claim, _) in old.difference(&new) {
            self.claims.remove(claim);
            self.ranges.remove(claim);
        }
        for (claim, last) in new.difference(&old) {
            self.claims.insert(claim.clone());
            self.ranges.extend((claim.0.port < *last).then(|| (claim.clone(), *last)));
        }
        for (claim, last) in old.symmetric_difference(&new) {
            let affected: Vec<_> = self.overlapping(claim.0, *last).map(|(.., key)| key.clone()).collect();
            self.unsettled.extend(affected);
        }
    }

    /// The claims on any port from `first` to `last`.
    fn overlapping(&self, first: Frontend, last: Port) -> impl Iterator<Item = &Claim> {
        let from = |frontend| (frontend, false, Key::default());
        let lowest = Frontend { port: Port { number: 0, ..first.port }, ..first };
        let earlier = self.ranges.range(from(lowest)..from(first)).filter(move |(_, end)| **end >= first.port);
        let later =
            self.claims.range(from(first)..).take_while(move |claim| claim.0 <= Frontend { port: last, ..first });
        earlier.map(|(claim, _)| claim).chain(later)
    }

    /// Returns the Services whose rules have changed.
    pub(super) fn settle(&mut self, plans: &BTreeMap<Key, ServicePlan>, snapshot: &Snapshot) -> BTreeSet<ServiceId> {
        if !self.unsettled.is_empty() {
            self.apply_budget(plans, snapshot);
        }
        let mut changed = std::mem::take(&mut self.removed);
        for id in &changed {
            self.rules.remove(id);
        }
        for key in std::mem::take(&mut self.unsettled) {
            let Some(plan) = plans.get(&key) else { continue };
            let rules = self.granted(&key, &plan.rules);
            if self.rules.insert(plan.id, Arc::clone(&rules)) != Some(rules) {
                changed.insert(plan.id);
            }
        }
        changed
    }

    pub(super) fn frontend_count(&self) -> usize {
        self.claims.len()
    }

    fn apply_budget(&mut self, plans: &BTreeMap<Key, ServicePlan>, snapshot: &Snapshot) {
        let mut refused = BTreeSet::new();
        if self.charged > budget::FOR_A_NODE {
            let costs = plans.iter().filter_map(|(key, plan)| Some((snapshot.services.get(key)?, plan.cost)));
            refused = budget::over_node_budget(costs);
        }
        self.unsettled.extend(self.over_budget.symmetric_difference(&refused).cloned());
        self.over_budget = refused;
    }

    fn granted(&self, key: &Key, wanted: &Arc<ServiceRules>) -> Arc<ServiceRules> {
        if self.over_budget.contains(key) {
            return Arc::new(ServiceRules { vips: wanted.vips.clone(), ..ServiceRules::default() });
        }
        let wins = |route: &Route| {
            let best =
                self.overlapping(route.frontend, route.ports().end()).map(|(_, is_anothers, key)| (is_anothers, key));
            best.filter(|(_, other)| *other != key).min().is_none_or(|rival| (&claim(route, key).1, key) < rival)
        };
        if wanted.routes.iter().all(wins) {
            return Arc::clone(wanted);
        }
        let routes = wanted.routes.iter().copied().filter(wins).collect();
        Arc::new(ServiceRules { routes, ..ServiceRules::clone(wanted) })
    }
}

fn claim(route: &Route, key: &Key) -> Claim {
    (route.frontend, route.entrance != Entrance::ThisNode, key.clone())
}
