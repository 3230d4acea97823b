//! Layer 2: which nodes may hold an address, and which do.

use std::collections::HashMap;
use std::net::IpAddr;

use moorlb_api::pool::AddressPoolSpec;

use crate::eligibility::{ineligible, not_serving};
use crate::model::{Service, Snapshot};
use crate::text;

/// What the agents have reported about layer-2 addresses.
pub struct Lan<'a> {
    snapshot: &'a Snapshot,
    holders: HashMap<IpAddr, &'a str>,
    conflicts: HashMap<IpAddr, &'a str>,
}

impl<'a> Lan<'a> {
    pub fn of(snapshot: &'a Snapshot) -> Self {
        let mut lan = Self { snapshot, holders: HashMap::new(), conflicts: HashMap::new() };
        for (node, report) in snapshot.reports.iter().filter(|(node, _)| snapshot.agents.contains_key(*node)) {
            let Some(report) = &report.l2 else { continue };
            lan.holders.extend(report.holdings.iter().map(|holding| (holding.address, node.as_str())));
            lan.conflicts.extend(report.conflicts.iter().map(|conflict| (conflict.address, conflict.mac.as_str())));
        }
        lan
    }

    pub fn holder(&self, address: IpAddr) -> Option<&'a str> {
        self.holders.get(&address).copied()
    }

    /// The MAC of another host that answers for the address.
    pub fn conflict(&self, address: IpAddr) -> Option<&'a str> {
        self.conflicts.get(&address).copied()
    }

    /// Each node's cause, if no node can hold the address.
    pub fn no_candidate(&self, service: &Service, pool: &AddressPoolSpec, _address: IpAddr) -> Option<String> {
        let causes = self.snapshot.nodes.values().map(|node| {
            let cause = ineligible(node, service, pool).map(|cause| cause.to_string());
            Some((node.name.as_str(), cause.or_else(|| Some(not_serving(node, self.snapshot)?.to_string()))?))
        });
        Some(text::by_cause(causes.collect::<Option<Vec<_>>>()?))
    }
}
