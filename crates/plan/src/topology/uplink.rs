//! The links on which a node steers with eBPF, and who shares them.

use std::net::IpAddr;

use ipnet::IpNet;
use moorlb_api::node_set::NodeSet;
use moorlb_api::steer::{self as api, SteerReport, Unsteered};
use moorlb_net::health::Verdict;
use moorlb_net::{Family, Mac, NodeId, tunnel};

use super::tunnel::{TunnelEnd, tunnel_verdicts};

/// Stands for the tunnel where a path is named by its uplink's position.
pub(crate) const TUNNEL_POSITION: u8 = u8::MAX;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Steering {
    pub(crate) problem: Option<String>,
    pub(crate) probes_off: bool,
    pub(crate) uplinks: Vec<Uplink>,
    /// `None` from an agent that knows of no tunnel.
    pub(crate) tunnel: Option<TunnelEnd>,
    pub(crate) unsteered: Vec<Unsteered>,
    /// By position in `uplinks` and family. No set is empty.
    verdicts: Vec<((u8, Family), NodeSet, Verdict)>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Uplink {
    pub(crate) position: u8,
    pub(crate) name: String,
    /// `None` without Ethernet.
    pub(crate) mac: Option<Mac>,
    pub(crate) port_macs: Vec<Mac>,
    addresses: Vec<IpNet>,
    pub(crate) problem: Option<String>,
    pub(crate) has_egress_hook: bool,
    pub(crate) preceded_by: Option<String>,
    routes: [Routes; 2],
}

/// How a node routes its replies, in one family.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Routes {
    /// No other link has the default route.
    pub(crate) replies_here: bool,
    /// Replies from pool addresses leave by the link in any case.
    pub(crate) return_path: bool,
    /// A client that came in by the link, and to which the node has no route by it.
    pub(crate) routed_elsewhere: Option<IpAddr>,
}

impl Steering {
    pub(super) fn parse(report: &SteerReport) -> Self {
        let mut uplinks = Vec::new();
        let mut verdicts = Vec::new();
        for (position, link) in (0..TUNNEL_POSITION).zip(&report.links) {
            uplinks.extend(Uplink::parse(position, link));
            verdicts.extend(link_verdicts(link).map(|(family, nodes, verdict)| ((position, family), nodes, verdict)));
        }
        let by_tunnel = |(nodes, verdict)| ((TUNNEL_POSITION, tunnel::FAMILY), nodes, verdict);
        verdicts.extend(report.tunnel.iter().flat_map(tunnel_verdicts).map(by_tunnel));
        verdicts.retain(|(_, nodes, _)| !nodes.is_empty());
        Self {
            problem: report.problem.clone(),
            probes_off: report.probes_off,
            uplinks,
            tunnel: report.tunnel.as_ref().map(TunnelEnd::parse),
            unsteered: report.unsteered.clone(),
            verdicts: verdicts.iter().map(|&(way, nodes, verdict)| (way, nodes.clone(), verdict)).collect(),
        }
    }

    pub(crate) fn verdict(&self, uplink: &Uplink, family: Family, node: &str) -> Option<Verdict> {
        self.verdict_on((uplink.position, family), node)
    }

    pub(crate) fn tunnel_verdict(&self, node: &str) -> Option<Verdict> {
        self.verdict_on((TUNNEL_POSITION, tunnel::FAMILY), node)
    }

    fn verdict_on(&self, way: (u8, Family), node: &str) -> Option<Verdict> {
        self.verdicts.iter().find(|(own, nodes, _)| *own == way && nodes.contains(node)).map(|(.., verdict)| *verdict)
    }

    /// Whether the two differ in their verdicts at most.
    pub(crate) fn has_links_like(&self, other: &Self) -> bool {
        (&self.problem, self.probes_off) == (&other.problem, other.probes_off)
            && self.uplinks == other.uplinks
            && self.tunnel == other.tunnel
            && self.unsteered == other.unsteered
    }

    /// The nodes on which this has a verdict that `other` does not share.
    pub(crate) fn verdicts_unlike(&self, other: &Self) -> impl Iterator<Item = NodeId> {
        self.verdicts.iter().flat_map(move |(way, nodes, verdict)| {
            nodes.iter().filter(move |node| other.verdict_on(*way, node) != Some(*verdict)).map(NodeId::of)
        })
    }
}

/// The nodes that a reported link lists under each verdict.
pub(crate) fn link_verdicts(link: &api::Uplink) -> impl Iterator<Item = (Family, &NodeSet, Verdict)> {
    [(Family::V4, &link.ipv4), (Family::V6, &link.ipv6)].into_iter().flat_map(|(family, reach)| {
        let lists = [&reach.direct, &reach.tracked, &reach.stateful, &reach.filtered, &reach.unanswered];
        lists.into_iter().zip(Verdict::OF_DIRECT).map(move |(nodes, verdict)| (family, nodes, verdict))
    })
}

impl Uplink {
    fn parse(position: u8, link: &api::Uplink) -> Option<Self> {
        let mac = link.mac.parse().ok().filter(|mac: &Mac| mac.is_unicast());
        (mac.is_some() || link.mac.is_empty()).then(|| Self {
            position,
            name: link.name.clone(),
            mac,
            port_macs: link.port_macs.iter().filter_map(|text| text.parse().ok()).collect(),
            addresses: link.addresses.iter().filter_map(|text| text.parse().ok()).collect(),
            problem: link.problem.clone(),
            has_egress_hook: !link.no_egress_hook,
            preceded_by: link.preceded_by.clone(),
            routes: [&link.ipv4, &link.ipv6].map(
                |&api::Reach { replies_here, return_path, routed_elsewhere, .. }| Routes {
                    replies_here,
                    return_path,
                    routed_elsewhere,
                },
            ),
        })
    }

    pub(crate) fn faces(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|own| own.contains(&address))
    }

    /// Another node's link in the same subnet as this one. Private networks that merely look alike have equal
    /// addresses or fail the probe.
    pub(crate) fn neighbor_among<'u>(&self, others: &'u [Self]) -> Option<&'u Self> {
        self.sharing_a_subnet(others).find(|other| other.mac != self.mac)
    }

    pub(crate) fn sharing_a_subnet<'u>(&self, others: &'u [Self]) -> impl Iterator<Item = &'u Self> {
        others.iter().filter(|other| self.shares_a_subnet_with(other))
    }

    /// Only on Ethernet is that of any use.
    fn shares_a_subnet_with(&self, other: &Self) -> bool {
        self.mac.and(other.mac).is_some() && other.addresses.iter().any(|address| self.faces(address.addr()))
    }

    /// Whether a later link of the same node is in this one's subnet. Linux answers ARP for both addresses on both.
    pub(crate) fn is_joined_by(&self, other: &Self) -> bool {
        self.position < other.position && self.shares_a_subnet_with(other)
    }

    pub(crate) fn routes(&self, family: Family) -> Routes {
        self.routes[usize::from(family == Family::V6)]
    }

    /// This link's address and the neighbour's, if both have one of the family.
    pub(crate) fn addresses_with(&self, neighbor: &Self, family: Family) -> Option<(IpAddr, IpAddr)> {
        let address = |link: &Self| link.addresses.iter().map(IpNet::addr).find(|own| Family::of(*own) == family);
        address(self).zip(address(neighbor))
    }
}
