//! The path from the node where a packet enters to a node with endpoints, and why it is not a better one.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use moorlb_net::health::Verdict;
use moorlb_net::rules::{Path, Spread};
use moorlb_net::{Family, Protocol};

use crate::model::{Assignment, Forwarding, Service};
use crate::topology::{Host, Steering, Topology, Uplink};
use crate::view::View;

/// Why one node does not hand a Service's packets to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle<'a> {
    Sctp,
    OutsideCluster,
    NoAgent(&'a str),
    Problem(&'a str, &'a str),
    NoUplink(&'a str),
    MissingFamily(&'a str, Family),
    Unsteered(&'a str, &'a str),
    NoEgressHook(&'a str),
    TooManyNodes,
    OtherSubnet,
    Filtered,
    Unanswered,
    Probing,
}

/// Which paths a Service may take.
#[derive(Clone, Copy)]
pub(crate) struct Policy<'a> {
    service: &'a Service,
    /// Flows are handed to other nodes where that works.
    pub(crate) wants_direct: bool,
    /// Outside traffic never gets SNAT on its way to another node.
    pub(crate) forbids_nat: bool,
    has_too_many_nodes: bool,
}

/// One Service's packets of one protocol, as they arrive at one node for one address.
pub(crate) struct Arrival<'a> {
    topology: &'a Topology,
    host: &'a Host,
    policy: Policy<'a>,
    family: Family,
    /// The link that they arrive by, if eBPF sees them there.
    uplink: Result<(&'a Steering, &'a Uplink), Obstacle<'a>>,
    /// What rules out the direct path to every node.
    limit: Option<Obstacle<'a>>,
}

/// The way to one node's endpoints.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Choice<'a> {
    /// `None` if they get no outside traffic from this entry node.
    pub(crate) path: Option<Path>,
    /// Why the path is not direct, if the Service wants it to be.
    pub(crate) obstacle: Option<Obstacle<'a>>,
}

impl<'a> Policy<'a> {
    pub(crate) fn of(view: &View<'_>, service: &'a Service, assignment: &Assignment) -> Self {
        let forwarding = service.request.forwarding;
        let is_nat = forwarding == Forwarding::Nat || assignment.masqueraded;
        // Under policy Local a node's address stands for that node's pods, as outside health checks expect.
        let stays_on_node = service.local_policy && assignment.is_on_nodes();
        let serving = view.endpoints.all(service).filter(|endpoint| endpoint.ready || endpoint.draining);
        let nodes: BTreeSet<_> = serving.filter_map(|endpoint| endpoint.node.as_deref()).collect();
        Self {
            service,
            wants_direct: !(is_nat || stays_on_node || assignment.delegated),
            forbids_nat: service.local_policy || forwarding == Forwarding::Direct,
            has_too_many_nodes: nodes.len() > Spread::MAX_NODES,
        }
    }
}

impl<'a> Arrival<'a> {
    pub(crate) fn new(
        topology: &'a Topology,
        policy: Policy<'a>,
        host: &'a Host,
        address: IpAddr,
        protocol: Protocol,
    ) -> Self {
        let limit = limit(policy, host, address, protocol);
        Self { topology, host, policy, family: Family::of(address), uplink: uplink_for(host, address), limit }
    }

    /// Arrivals of one Service and family at one node have the same paths if they have the same kind.
    pub(crate) fn kind(&self) -> (Option<u8>, Option<Obstacle<'a>>) {
        (self.uplink.ok().map(|(_, uplink)| uplink.position), self.limit)
    }

    /// Whether eBPF can keep these packets for a pod on this node.
    pub(crate) fn is_steered(&self) -> bool {
        self.uplink.is_ok() && self.limit != Some(Obstacle::Sctp)
    }

    /// `target` is `None` for endpoints that name no node.
    pub(crate) fn choose(&self, target: Option<&'a str>) -> Choice<'a> {
        if target == Some(self.host.name()) {
            return Choice { path: Some(Path::Local), obstacle: None };
        }
        let fallback = (!self.policy.forbids_nat).then_some(Path::Nat);
        if !self.policy.wants_direct {
            return Choice { path: fallback, obstacle: None };
        }
        match self.reaches(target) {
            Ok(()) => Choice { path: Some(Path::Direct), obstacle: None },
            Err(obstacle) => Choice { path: fallback, obstacle: Some(obstacle) },
        }
    }

    /// Whether a packet can be handed to `target`, whatever the Service wants.
    pub(crate) fn reaches(&self, target: Option<&'a str>) -> Result<(), Obstacle<'a>> {
        let target = target.ok_or(Obstacle::OutsideCluster)?;
        let (steering, uplink) = self.uplink?;
        let other = self.topology.host(target).ok_or(Obstacle::NoAgent(target))?;
        if steering_of(other)?.uplinks.is_empty() {
            return Err(Obstacle::NoUplink(target));
        }
        if other.missing_family(self.family).is_some() {
            return Err(Obstacle::MissingFamily(target, self.family));
        }
        let neighbor = uplink.neighbor_among(other.uplinks()).ok_or(Obstacle::OtherSubnet)?;
        uplink.addresses_with(neighbor, self.family).ok_or(Obstacle::OtherSubnet)?;
        working(other, neighbor)?;
        match (steering.verdict(uplink, self.family, other.id), self.limit) {
            (Some(Verdict::Filtered), _) => Err(Obstacle::Filtered),
            (Some(Verdict::Unanswered), _) => Err(Obstacle::Unanswered),
            (_, Some(limit)) => Err(limit),
            (None, None) => Err(Obstacle::Probing),
            (Some(Verdict::Direct), None) => Ok(()),
        }
    }
}

fn steering_of(host: &Host) -> Result<&Steering, Obstacle<'_>> {
    let steering = host.steering.as_ref().ok_or(Obstacle::NoAgent(host.name()))?;
    steering.problem.as_deref().map_or(Ok(steering), |problem| Err(Obstacle::Problem(host.name(), problem)))
}

fn working<'a>(host: &'a Host, uplink: &'a Uplink) -> Result<&'a Uplink, Obstacle<'a>> {
    uplink.problem.as_deref().map_or(Ok(uplink), |problem| Err(Obstacle::Problem(host.name(), problem)))
}

fn uplink_for(host: &Host, address: IpAddr) -> Result<(&Steering, &Uplink), Obstacle<'_>> {
    let steering = steering_of(host)?;
    let facing = steering.uplinks.iter().find(|uplink| uplink.faces(address));
    // An address from elsewhere is routed or translated to the node's own.
    let routed = steering.uplinks.first().filter(|_| !host.node.internal.contains(&address));
    let uplink = facing.or(routed).ok_or(Obstacle::NoUplink(host.name()))?;
    Ok((steering, working(host, uplink)?))
}

fn limit<'a>(policy: Policy<'_>, host: &'a Host, address: IpAddr, protocol: Protocol) -> Option<Obstacle<'a>> {
    let mut groups = host.steering.iter().flat_map(|steering| &steering.unsteered);
    let unsteered = groups.find(|group| group.services.contains(policy.service.key.as_str()));
    // Only the egress hook can tell the answers to the node's own datagrams from new clients.
    let needs_egress_hook = protocol == Protocol::Udp && host.node.addresses().any(|own| own == address);
    if protocol == Protocol::Sctp {
        Some(Obstacle::Sctp)
    } else if let Some(group) = unsteered {
        Some(Obstacle::Unsteered(host.name(), &group.cause))
    } else if needs_egress_hook && host.uplinks().iter().any(|uplink| !uplink.has_egress_hook) {
        Some(Obstacle::NoEgressHook(host.name()))
    } else {
        policy.has_too_many_nodes.then_some(Obstacle::TooManyNodes)
    }
}

impl fmt::Display for Obstacle<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sctp => f.write_str("SCTP is not steered"),
            Self::OutsideCluster => f.write_str("the endpoints name no node"),
            Self::NoAgent(node) => write!(f, "no agent on {node} has reported"),
            Self::Problem(node, problem) => write!(f, "{node} has no eBPF steering ({problem})"),
            Self::NoUplink(node) => write!(f, "the address of {node} is on a bridge or tunnel, not an Ethernet link"),
            Self::MissingFamily(node, family) => write!(f, "{node} has no {family} rules; moorlb doctor says why"),
            Self::Unsteered(node, cause) => write!(f, "on {node} {cause}"),
            Self::NoEgressHook(node) => {
                write!(f, "on {node} the link has an ingress qdisc, and UDP on the node's address needs clsact instead")
            }
            Self::TooManyNodes => write!(f, "its pods are on more than {} nodes", Spread::MAX_NODES),
            Self::OtherSubnet => f.write_str("the nodes are on different subnets"),
            Self::Filtered => f.write_str(
                "the network drops packets with a foreign source address; turn off source checks on the nodes' ports",
            ),
            Self::Unanswered => f.write_str(
                "probes go unanswered; check that both agents run and that the nodes share an Ethernet segment",
            ),
            Self::Probing => f.write_str("the path is still being probed"),
        }
    }
}
