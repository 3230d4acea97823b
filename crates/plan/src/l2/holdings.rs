//! What the agents have reported about layer-2 addresses.

use std::collections::HashMap;
use std::net::IpAddr;

use moorlb_api::l2::{Holding, LeaseReport};
use moorlb_net::Mac;

use crate::model::Snapshot;

#[derive(Default)]
pub struct Lan<'a> {
    holdings: HashMap<IpAddr, (&'a str, &'a Holding)>,
    conflicts: HashMap<IpAddr, &'a str>,
    /// By the lease's MAC: each node that reports on it.
    leases: HashMap<Mac, Vec<(&'a str, &'a LeaseReport)>>,
}

impl<'a> Lan<'a> {
    pub fn of(snapshot: &'a Snapshot) -> Self {
        let mut lan = Self::default();
        for (node, report) in snapshot.reports.iter().filter(|(node, _)| snapshot.agents.contains_key(*node)) {
            let Some(report) = &report.l2 else { continue };
            for holding in report.holdings.iter() {
                // A holder that dies leaves its report behind.
                let known = lan.holdings.entry(holding.address).or_insert((node, holding));
                if (holding.term, &holding.since) > (known.1.term, &known.1.since) {
                    *known = (node, holding);
                }
            }
            lan.conflicts.extend(report.conflicts.iter().map(|conflict| (conflict.address, conflict.mac.as_str())));
            for (mac, lease) in report.leases.iter().filter_map(|lease| Some((lease.mac.parse().ok()?, lease))) {
                lan.leases.entry(mac).or_default().push((node, lease));
            }
        }
        lan
    }

    pub fn holder(&self, address: IpAddr) -> Option<&'a str> {
        Some(self.holding(address)?.0)
    }

    /// The holder's name, and what it reports.
    pub fn holding(&self, address: IpAddr) -> Option<(&'a str, &'a Holding)> {
        self.holdings.get(&address).copied()
    }

    pub(crate) fn lease_reports(&self, mac: Mac) -> &[(&'a str, &'a LeaseReport)] {
        self.leases.get(&mac).map_or(&[], Vec::as_slice)
    }

    /// The MAC of another host that answers for the address.
    pub fn conflict(&self, address: IpAddr) -> Option<&'a str> {
        self.conflicts.get(&address).copied()
    }
}
