//! The Services' rules taken together: within the node's budget, and with one Service for each frontend.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use moorlb_net::rules::{Route, ServiceId, ServiceRules, Services};
use moorlb_net::{Entrance, Frontend};

use crate::budget;
use crate::model::{Key, Snapshot};
use crate::service::ServicePlan;

/// Sorts the Service that gets a frontend first. Two claim one while a watch lags, or on a shared ExternalIP.
type Claim = (Frontend, bool, Key);

#[derive(Default)]
pub(super) struct RuleTable {
    pub(super) rules: Services,
    claims: BTreeSet<Claim>,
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

        let claims = |plan: Option<&ServicePlan>| -> BTreeSet<_> {
            plan.iter().flat_map(|plan| &plan.rules.routes).map(|route| claim(route, key)).collect()
        };
        for claim in claims(old).symmetric_difference(&claims(new)) {
            if !self.claims.remove(claim) {
                self.claims.insert(claim.clone());
            }
            self.unsettled.extend(claimants(&self.claims, claim.0).cloned());
        }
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
        let wins = |route: &Route| claimants(&self.claims, route.frontend).next() == Some(key);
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

fn claimants(claims: &BTreeSet<Claim>, frontend: Frontend) -> impl Iterator<Item = &Key> {
    let from_frontend = claims.range((frontend, false, Key::default())..);
    from_frontend.take_while(move |(claimed, ..)| *claimed == frontend).map(|(.., key)| key)
}
