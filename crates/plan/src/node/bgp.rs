//! The Services' BGP routes taken together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ipnet::IpNet;
use moorlb_net::bgp::Attributes;

use crate::bgp::{Advertisement, CheckedPeer, Peering, Speaker, merge};
use crate::model::{Key, Node};
use crate::service::ServicePlan;

#[derive(Default)]
pub(super) struct RouteTable {
    pub(super) speaker: Arc<Speaker>,
    pub(super) aggregates: Vec<IpNet>,
    /// Each prefix with each Service that it is announced for.
    reasons: BTreeSet<(IpNet, Key)>,
    /// What [`Self::settle`] must look at.
    unsettled: BTreeSet<IpNet>,
}

impl RouteTable {
    pub(super) fn replace(&mut self, key: &Key, old: Option<&ServicePlan>, new: Option<&ServicePlan>) {
        let [old, new] = [old, new].map(|plan| plan.map_or(&[][..], |plan| &plan.advertisements));
        if old == new {
            return;
        }
        for route in old {
            self.reasons.remove(&(route.prefix, key.clone()));
        }
        self.reasons.extend(new.iter().map(|route| (route.prefix, key.clone())));
        self.unsettled.extend(old.iter().chain(new).map(|route| route.prefix));
    }

    pub(super) fn settle(&mut self, plans: &BTreeMap<Key, ServicePlan>, peers: &[CheckedPeer<'_>], node: &Node) {
        let mut speaker = Speaker { peerings: BTreeMap::new(), departing: node.cordoned || node.leaving };
        for (peer, config) in peers {
            let known = self.speaker.peerings.get(&peer.name);
            let mut routes = known.map(|peering| Arc::clone(&peering.routes)).unwrap_or_default();
            for &prefix in &self.unsettled {
                match self.attributes(plans, &peer.name, prefix) {
                    wanted if wanted.as_ref() == routes.get(&prefix) => {}
                    Some(attributes) => drop(Arc::make_mut(&mut routes).insert(prefix, attributes)),
                    None => drop(Arc::make_mut(&mut routes).remove(&prefix)),
                }
            }
            speaker.peerings.insert(peer.name.clone(), Peering { config: config.clone().ok(), routes });
        }
        self.unsettled.clear();
        if *self.speaker != speaker {
            self.aggregates = speaker.aggregates();
            self.speaker = Arc::new(speaker);
        }
    }

    fn attributes(&self, plans: &BTreeMap<Key, ServicePlan>, peer: &str, prefix: IpNet) -> Option<Arc<Attributes>> {
        let reasons = self.reasons.range((prefix, Key::default())..).take_while(|(other, _)| *other == prefix);
        let routes = reasons.filter_map(|(_, key)| plans.get(key)).flat_map(|plan| &plan.advertisements);
        let matches = |route: &&Advertisement| route.peer == peer && route.prefix == prefix;
        routes.filter(matches).map(|route| Arc::clone(&route.attributes)).reduce(merge)
    }
}
