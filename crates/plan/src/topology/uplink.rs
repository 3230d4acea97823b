//! The links on which a node steers with eBPF, and who shares them.

use std::net::IpAddr;

use ipnet::IpNet;
use moorlb_api::steer::{self as api, SteerReport, Unsteered};
use moorlb_net::health::Verdict;
use moorlb_net::{Family, Mac, NodeId};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Steering {
    pub(crate) problem: Option<String>,
    pub(crate) uplinks: Vec<Uplink>,
    pub(crate) unsteered: Vec<Unsteered>,
    /// Sorted by position in `uplinks`, family and node.
    verdicts: Vec<((u8, Family, NodeId), Verdict)>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Uplink {
    pub(crate) position: u8,
    pub(crate) name: String,
    pub(crate) mac: Mac,
    pub(crate) port_macs: Vec<Mac>,
    addresses: Vec<IpNet>,
    pub(crate) problem: Option<String>,
    pub(crate) has_egress_hook: bool,
}

impl Steering {
    pub(super) fn parse(report: &SteerReport) -> Self {
        let mut uplinks = Vec::new();
        let mut verdicts = Vec::new();
        for (position, link) in (0..=u8::MAX).zip(&report.links) {
            uplinks.extend(Uplink::parse(position, link));
            let verdict = |(family, node, verdict)| ((position, family, NodeId::of(node)), verdict);
            verdicts.extend(link_verdicts(link).map(verdict));
        }
        verdicts.sort_by_key(|(path, _)| *path);
        Self { problem: report.problem.clone(), uplinks, unsteered: report.unsteered.clone(), verdicts }
    }

    pub(crate) fn verdict(&self, uplink: &Uplink, family: Family, node: NodeId) -> Option<Verdict> {
        self.verdict_on((uplink.position, family, node))
    }

    fn verdict_on(&self, path: (u8, Family, NodeId)) -> Option<Verdict> {
        let position = self.verdicts.binary_search_by_key(&path, |(path, _)| *path).ok()?;
        Some(self.verdicts[position].1)
    }

    /// Whether the two differ in their verdicts at most.
    pub(crate) fn has_links_like(&self, other: &Self) -> bool {
        self.problem == other.problem && self.uplinks == other.uplinks && self.unsteered == other.unsteered
    }

    /// The nodes on which this has a verdict that `other` does not share.
    pub(crate) fn verdicts_unlike(&self, other: &Self) -> impl Iterator<Item = NodeId> {
        let differing = self.verdicts.iter().filter(|(path, verdict)| other.verdict_on(*path) != Some(*verdict));
        differing.map(|((_, _, node), _)| *node)
    }
}

/// What a reported link says of each other node.
pub(crate) fn link_verdicts(link: &api::Uplink) -> impl Iterator<Item = (Family, &str, Verdict)> {
    [(Family::V4, &link.ipv4), (Family::V6, &link.ipv6)].into_iter().flat_map(|(family, reach)| {
        let lists = [
            (&reach.direct, Verdict::Direct),
            (&reach.filtered, Verdict::Filtered),
            (&reach.unanswered, Verdict::Unanswered),
        ];
        lists.into_iter().flat_map(move |(nodes, verdict)| nodes.iter().map(move |node| (family, &**node, verdict)))
    })
}

impl Uplink {
    fn parse(position: u8, link: &api::Uplink) -> Option<Self> {
        Some(Self {
            position,
            name: link.name.clone(),
            mac: link.mac.parse().ok().filter(|mac: &Mac| mac.is_unicast())?,
            port_macs: link.port_macs.iter().filter_map(|text| text.parse().ok()).collect(),
            addresses: link.addresses.iter().filter_map(|text| text.parse().ok()).collect(),
            problem: link.problem.clone(),
            has_egress_hook: !link.no_egress_hook,
        })
    }

    pub(crate) fn faces(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|own| own.contains(&address))
    }

    /// Another node's link in the same subnet as this one. Private networks that merely look alike have equal
    /// addresses or fail the probe.
    pub(crate) fn neighbor_among<'u>(&self, others: &'u [Self]) -> Option<&'u Self> {
        let is_in_subnet = |other: &Self| other.addresses.iter().any(|address| self.faces(address.addr()));
        others.iter().find(|other| other.mac != self.mac && is_in_subnet(other))
    }

    /// This link's address and the neighbour's, if both have one of the family.
    pub(crate) fn addresses_with(&self, neighbor: &Self, family: Family) -> Option<(IpAddr, IpAddr)> {
        let address = |link: &Self| link.addresses.iter().map(IpNet::addr).find(|own| Family::of(*own) == family);
        address(self).zip(address(neighbor))
    }
}
