//! How much of a node's kernel one Service, and all of them together, may take.
//!
//! Every node forwards every address, so the cost is the same on all, and the controller can say what agents refuse.

use std::collections::BTreeSet;
use std::fmt;

use moorlb_net::Ports;
use moorlb_net::affinity::BUCKETS;
use moorlb_net::rules::BackendGroup;

use crate::endpoints::PortGroup;
use crate::model::{Assignment, Key, Service};
use crate::topology::Topology;

/// In nftables elements, which are dearer than eBPF's entries. One transaction of this size takes under a second.
pub const FOR_A_SERVICE: usize = 21_504;
pub const FOR_A_NODE: usize = 1 << 20;
/// How many frontends the controller lets a Service's nodes add up to. 1,024 endpoints and source ranges still fit.
pub(crate) const MOST_FRONTENDS: usize = 4096;

const PER_FRONTEND: usize = 3;
/// A range is one interval, which the kernel takes as long to add as this many frontends.
const FRONTENDS_PER_RANGE: usize = 16;
/// Each interval also slows the adding of every other, so a node has room for 2,048.
const OF_A_NODE_PER_RANGE: usize = FOR_A_NODE / 2048;
const PER_GROUP: usize = 7;
const PER_BACKEND: usize = 4;
/// Under affinity each of a group's three lists has buckets.
const PER_STICKY_GROUP: usize = PER_GROUP + 3 * BUCKETS as usize;
const PER_STICKY_BACKEND: usize = 7;

/// The elements that a Service needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// For each port on each address.
    pub frontends: usize,
    /// For each endpoint, once for all ports that lead to the same ones.
    pub backends: usize,
    pub source_ranges: usize,
    /// How many of the frontends are ranges of ports.
    pub intervals: usize,
}

impl Cost {
    pub(crate) fn of(
        topology: &Topology,
        service: &Service,
        assignment: &Assignment,
        groups: &[PortGroup<'_>],
    ) -> Self {
        let on_nodes = assignment.nodes().map(|(name, ports)| {
            (topology.host(name).map_or(0, |host| host.addresses_for(service, &assignment.only).count()), ports)
        });
        let (mut frontends, mut intervals) = (0, 0);
        for (addresses, ports) in on_nodes.chain([(assignment.addresses.len(), &assignment.ports)]) {
            frontends += addresses * weight(ports);
            intervals += addresses * ports.ranges.len();
        }
        let mut backends = 0;
        for group in groups.iter().filter(|_| !assignment.delegated) {
            for family in &service.families {
                backends += match group.size(*family).min(BackendGroup::MAX_BACKENDS) {
                    size @ 2.. if service.affinity => PER_STICKY_GROUP + size * PER_STICKY_BACKEND,
                    size => PER_GROUP + size * PER_BACKEND,
                };
            }
        }
        Self { frontends: frontends * PER_FRONTEND, backends, source_ranges: service.request.listed_cidrs, intervals }
    }

    /// Whether the Service's budget also has room for the frontends of `other`.
    pub(crate) fn has_room_beside(self, other: impl Iterator<Item = Self>) -> bool {
        self.total() + other.map(|cost| cost.frontends).sum::<usize>() <= FOR_A_SERVICE
    }

    fn total(self) -> usize {
        self.frontends + self.backends + self.source_ranges
    }

    pub fn is_within_budget(self) -> bool {
        self.total() <= FOR_A_SERVICE
    }

    /// What it takes of the node's budget. A Service that is over its own takes nothing.
    pub(crate) fn charge(self) -> usize {
        if self.is_within_budget() { self.total() + self.intervals * OF_A_NODE_PER_RANGE } else { 0 }
    }
}

/// How many frontends these ports count as, on one address.
pub(crate) fn weight(ports: &Ports) -> usize {
    ports.declared.len() + ports.ranges.len() * FRONTENDS_PER_RANGE
}

/// The Services that a node has no room for. The oldest are served first.
pub(crate) fn over_node_budget<'a>(costs: impl Iterator<Item = (&'a Service, Cost)>) -> BTreeSet<Key> {
    let mut costs: Vec<_> = costs.collect();
    costs.sort_by_key(|(service, _)| service.seniority());
    let mut room = FOR_A_NODE;
    let mut refused = BTreeSet::new();
    for (service, cost) in costs {
        match room.checked_sub(cost.charge()) {
            Some(left) => room = left,
            None => drop(refused.insert(service.key.clone())),
        }
    }
    refused
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { frontends, backends, source_ranges, .. } = self;
        write!(
            f,
            "{} nftables elements ({frontends} for ports on addresses, {backends} for endpoints, {source_ranges} for \
             source ranges)",
            self.total()
        )
    }
}
