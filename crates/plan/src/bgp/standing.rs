//! What the agents' reports say of the plan: which peerings are up, and whether an address is announced.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use moorlb_api::bgp::{NodePeering, PeeringReport};
use moorlb_net::Family;

use super::{Peer, Routing, api_family};
use crate::eligibility::{Ineligible, not_serving};
use crate::model::{Assignment, Node, Service};
use crate::text;

const MOST_LISTED: usize = 32;

/// A BGPPeer's status.
#[derive(Clone, Debug, PartialEq)]
pub struct PeerVerdict {
    pub ready: bool,
    pub reason: String,
    pub message: String,
    pub nodes: usize,
    pub established: usize,
    pub peerings: Vec<NodePeering>,
}

/// What one node does for one address.
#[derive(Debug)]
pub struct Standing<'a> {
    /// The BGPPeers that have a route to it through the node, each with the prefix.
    pub routes: Vec<(&'a str, IpNet)>,
    /// Why there is none, or why some peers lack one.
    pub silence: Option<Silence>,
}

/// Why a node does not announce an address.
#[derive(Clone, Debug, PartialEq)]
pub enum Silence {
    Ineligible(Ineligible),
    NetworkUnavailable,
    ServiceNotSelected,
    NodeNotSelected,
    NoEndpoints(Family),
    NoLocalEndpoint,
    NoPeer,
    PeerNotSelected,
    NotServing(String),
    /// Each BGPPeer's name and cause.
    Down(Vec<(String, String)>),
}

impl<'a> Routing<'a> {
    pub fn standing(&self, service: &Service, assignment: &Assignment, address: IpAddr, node: &Node) -> Standing<'a> {
        let silent = |silence| Standing { routes: Vec::new(), silence: Some(silence) };
        self.standing_by_peer(service, assignment, address, node).unwrap_or_else(silent)
    }

    fn standing_by_peer(
        &self,
        service: &Service,
        assignment: &Assignment,
        address: IpAddr,
        node: &Node,
    ) -> Result<Standing<'a>, Silence> {
        let entries = self.entries(service, assignment, address, node)?;
        let mut peers = self.peers_of(node);
        if peers.is_empty() {
            return Err(Silence::NoPeer);
        }
        peers.retain(|(peer, _)| entries.iter().any(|entry| entry.reaches(peer)));
        if peers.is_empty() {
            return Err(Silence::PeerNotSelected);
        } else if let Some(cause) = not_serving(node, self.snapshot) {
            return Err(Silence::NotServing(cause.to_string()));
        }
        let family = Family::of(address);
        let (mut routes, mut causes) = (Vec::new(), Vec::new());
        for (peer, config) in peers {
            match self.report(node, peer).filter(|report| report.is_established()) {
                Some(report) if report.families.contains(&api_family(family)) => {
                    let prefixes =
                        entries.iter().filter(|entry| entry.reaches(peer)).map(|entry| entry.prefix(address));
                    routes.extend(prefixes.map(|prefix| (peer.name.as_str(), prefix)));
                }
                Some(_) => causes.push((peer.name.clone(), format!("the peering does not carry {family}"))),
                None => {
                    causes.push((peer.name.clone(), self.peering(node, peer, config.err()).message.unwrap_or_default()))
                }
            }
        }
        routes.sort();
        routes.dedup();
        Ok(Standing { routes, silence: (!causes.is_empty()).then_some(Silence::Down(causes)) })
    }

    /// Sentences about the first of a Service's addresses that has endpoints but that no node announces.
    pub fn unannounced(&self, service: &Service, assignment: &Assignment) -> Option<String> {
        let mut addresses = assignment.confirmed().filter(|address| self.hosts(service, *address).next().is_some());
        addresses.find_map(|address| {
            let causes = self.snapshot.nodes.values().map(|node| {
                let Standing { routes, silence } = self.standing(service, assignment, address, node);
                Some((node.name.as_str(), silence.filter(|_| routes.is_empty())?))
            });
            let mut causes = causes.collect::<Option<Vec<_>>>()?;
            // The nodes that came closest say most about the remedy.
            causes.sort_by_key(|(_, cause)| !matches!(cause, Silence::Down(_)));
            let why = match self.peers.is_empty() {
                true => "There is no BGPPeer. Create one for the router.".to_owned(),
                false => text::by_cause(causes),
            };
            Some(format!("No node announces {address} by BGP. {why}"))
        })
    }

    /// Each BGPPeer's name and status.
    pub fn verdicts(&self) -> Vec<(&'a str, PeerVerdict)> {
        let nodes: Vec<_> = self.snapshot.nodes.values().map(|node| (node, self.peers_of(node))).collect();
        let verdict = |peer: &Peer, fault: Option<&String>| {
            let peerings = nodes.iter().filter_map(|(node, peers)| {
                let (_, config) = peers.iter().find(|(chosen, _)| chosen.name == peer.name)?;
                Some(self.peering(node, peer, config.clone().err()))
            });
            PeerVerdict::of(peerings.collect(), fault)
        };
        self.peers.iter().map(|(peer, config)| (peer.name.as_str(), verdict(peer, config.as_ref().err()))).collect()
    }

    fn report(&self, node: &Node, peer: &Peer) -> Option<&'a PeeringReport> {
        let report = self.snapshot.reports.get(&node.name)?.bgp.as_ref()?;
        report.peerings.iter().find(|peering| peering.peer == peer.name)
    }

    fn peering(&self, node: &Node, peer: &Peer, fault: Option<String>) -> NodePeering {
        let absence = not_serving(node, self.snapshot).map(|cause| ("NoAgent".to_owned(), cause.to_string()));
        let report = self.report(node, peer).filter(|_| absence.is_none());
        let state = match report {
            Some(report) => &report.state,
            None if absence.is_some() || fault.is_some() => PeeringReport::DOWN,
            None => PeeringReport::CONNECTING,
        };
        let trouble = fault.map(|fault| ("Invalid".to_owned(), fault)).or(absence).or_else(|| match report {
            Some(report) if report.is_established() => {
                (!report.warnings.is_empty()).then(|| ("Degraded".to_owned(), report.warnings.join("; ")))
            }
            Some(PeeringReport { last_error: Some(error), .. }) => Some((error.reason.clone(), error.message.clone())),
            _ => Some((PeeringReport::CONNECTING.to_owned(), "connecting".to_owned())),
        });
        let (reason, message) = trouble.unzip();
        NodePeering { node: node.name.clone(), state: state.to_owned(), reason, message }
    }
}

impl PeerVerdict {
    fn of(mut peerings: Vec<NodePeering>, fault: Option<&String>) -> Self {
        let is_up = |peering: &NodePeering| peering.state == PeeringReport::ESTABLISHED;
        let (nodes, established) = (peerings.len(), peerings.iter().filter(|peering| is_up(peering)).count());
        peerings.sort_by_key(|peering| {
            (is_up(peering), peering.state == PeeringReport::CONNECTING, peering.reason.is_none())
        });
        let troubles = peerings.iter().filter_map(|peering| Some((peering.node.as_str(), peering.message.as_ref()?)));
        let summary =
            format!("Established on {established} of {}. {}", text::count(nodes, "node"), text::by_cause(troubles));
        let (ready, reason, message) = match (fault, peerings.first()) {
            (Some(fault), _) if established > 0 => {
                (false, "Invalid", format!("{fault}. Peerings that were up carry on with their earlier settings."))
            }
            (Some(fault), _) => (false, "Invalid", format!("{fault}.")),
            (None, None) => (false, "NoNodes", "No node matches spec.nodeSelectors.".to_owned()),
            (None, Some(worst)) => {
                let reason = worst.reason.as_deref().unwrap_or(PeeringReport::ESTABLISHED);
                (established == nodes && reason != "Invalid", reason, summary.trim_end().to_owned())
            }
        };
        let reason = reason.to_owned();
        peerings.truncate(MOST_LISTED);
        Self { ready, reason, message, nodes, established, peerings }
    }
}

impl fmt::Display for Silence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ineligible(cause) => cause.fmt(f),
            Self::NetworkUnavailable => f.write_str("the node has the condition NetworkUnavailable"),
            Self::ServiceNotSelected => {
                f.write_str("the Service matches the serviceSelectors of no bgp entry of its pool")
            }
            Self::NodeNotSelected => f.write_str("does not match the nodeSelectors of the pool's bgp entry"),
            Self::NoEndpoints(family) => write!(f, "the Service has no {family} endpoint"),
            Self::NoLocalEndpoint => f.write_str("has no endpoint, which externalTrafficPolicy Local needs"),
            Self::NoPeer => f.write_str("no BGPPeer selects the node"),
            Self::PeerNotSelected => {
                f.write_str("the peers and peerSelectors of the pool's bgp entry name none of its BGPPeers")
            }
            Self::NotServing(cause) => f.write_str(cause),
            Self::Down(causes) => {
                f.write_str(&text::some(causes.iter().map(|(peer, cause)| format!("BGPPeer {peer}: {cause}"))))
            }
        }
    }
}
