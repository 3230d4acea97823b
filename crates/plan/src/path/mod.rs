//! The path from the node where a packet enters to a node with endpoints, and why it is not a better one.

pub(crate) mod tunnel;

use std::collections::BTreeSet;
use std::net::IpAddr;

use moorlb_net::health::Verdict;
use moorlb_net::rules::{Path, Spread};
use moorlb_net::{Family, NodeId, Protocol};

use self::tunnel::Pair;
use crate::model::{Assignment, Forwarding, Service};
use crate::obstacle::Obstacle;
use crate::topology::{Host, Steering, TUNNEL_POSITION, Topology, Uplink};
use crate::view::View;

/// The paths to another node, the best first. A Service takes the first that it allows and that is shown to work.
const LADDER: [Path; 3] = [Path::Direct, Path::Tunnel, Path::Nat];

/// A path that must be probed: from the uplink at this position, or by the tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Need {
    pub(crate) uplink: u8,
    pub(crate) family: Family,
    pub(crate) node: NodeId,
}

/// Which paths a Service may take.
#[derive(Clone, Copy)]
pub(crate) struct Policy<'a> {
    service: &'a Service,
    /// Flows are handed to other nodes where that works.
    pub(crate) hands_over: bool,
    /// Outside traffic never gets SNAT on its way to another node.
    pub(crate) forbids_nat: bool,
    has_too_many_nodes: bool,
    has_host_pods: bool,
}

/// One Service's packets of one protocol, as they arrive at one node for one address.
pub(crate) struct Arrival<'a> {
    topology: &'a Topology,
    host: &'a Host,
    pub(crate) policy: Policy<'a>,
    family: Family,
    protocol: Protocol,
    is_floating: bool,
    /// The link that they arrive by, if eBPF sees them there.
    uplink: Result<(&'a Steering, &'a Uplink), Obstacle<'a>>,
    /// What rules out handing them to any node.
    limit: Option<Obstacle<'a>>,
}

/// The way to one node's endpoints.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Choice<'a> {
    /// `None` if they get no outside traffic from this entry node.
    pub(crate) path: Option<Path>,
    /// Why the path is not the best that the Service allows.
    pub(crate) obstacle: Option<Obstacle<'a>>,
    /// Why it is not the second best either.
    pub(crate) next_obstacle: Option<Obstacle<'a>>,
}

impl Need {
    pub(crate) fn by_tunnel(node: NodeId) -> Self {
        Self { uplink: TUNNEL_POSITION, family: moorlb_net::tunnel::FAMILY, node }
    }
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
            hands_over: !(is_nat || stays_on_node || assignment.delegated),
            forbids_nat: service.local_policy || matches!(forwarding, Forwarding::Direct | Forwarding::Tunnel),
            has_too_many_nodes: nodes.len() > Spread::MAX_NODES,
            has_host_pods: view.endpoints.all(service).any(|one| view.topology.owner(one.address).is_some()),
        }
    }

    pub(crate) fn allows(&self, path: Path) -> bool {
        match path {
            Path::Local => true,
            Path::Direct => self.hands_over && self.service.request.forwarding != Forwarding::Tunnel,
            Path::Tunnel => self.hands_over && self.service.request.forwarding != Forwarding::Direct,
            Path::Nat => !self.forbids_nat,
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
        let is_floating = !topology.is_on_a_node(address);
        Self {
            topology,
            host,
            policy,
            protocol,
            is_floating,
            family: Family::of(address),
            uplink: uplink_for(host, address),
            limit,
        }
    }

    /// Arrivals of one Service and family at one node have the same paths if they have the same kind.
    pub(crate) fn kind(&self) -> (Option<u8>, Option<Obstacle<'a>>) {
        (self.uplink.ok().map(|(_, uplink)| uplink.position), self.limit)
    }

    /// Whether eBPF can keep these packets for a pod on this node.
    pub(crate) fn is_steered(&self) -> bool {
        self.uplink.is_ok()
    }

    /// `target` is `None` for endpoints that name no node.
    pub(crate) fn choose(&self, target: Option<&'a str>) -> Choice<'a> {
        if target == Some(self.host.name()) {
            return Choice { path: Some(Path::Local), obstacle: None, next_obstacle: None };
        }
        let mut choice = Choice { path: None, obstacle: None, next_obstacle: None };
        for path in LADDER.into_iter().filter(|path| self.policy.allows(*path)) {
            match self.reaches(path, target) {
                Ok(()) => return Choice { path: Some(path), ..choice },
                Err(cause) if choice.obstacle.is_none() => choice.obstacle = Some(cause),
                Err(cause) => choice.next_obstacle = Some(cause),
            }
        }
        choice
    }

    /// Whether a packet can get to `target` by this path, whatever the Service wants.
    pub(crate) fn reaches(&self, path: Path, target: Option<&'a str>) -> Result<(), Obstacle<'a>> {
        match path {
            Path::Direct => self.reaches_directly(target),
            Path::Tunnel => self.tunnel_to(target)?.is_proven(self.protocol),
            Path::Local | Path::Nat => Ok(()),
        }
    }

    fn tunnel_to(&self, target: Option<&'a str>) -> Result<Pair<'a>, Obstacle<'a>> {
        let target = target.ok_or(Obstacle::OutsideCluster)?;
        self.uplink?;
        let pair = Pair::between(self.host, self.steering_host(target)?)?;
        pair.carries(self.family, self.policy.has_host_pods)?;
        self.limit.map_or(Ok(pair), Err)
    }

    fn reaches_directly(&self, target: Option<&'a str>) -> Result<(), Obstacle<'a>> {
        if self.protocol == Protocol::Sctp {
            return Err(Obstacle::Sctp);
        }
        let target = target.ok_or(Obstacle::OutsideCluster)?;
        let (steering, uplink) = self.uplink?;
        let (other, neighbor) = self.neighbor(uplink, target)?;
        if let Some(host) = [self.host, other].into_iter().find(|host| host.forbids_probes()) {
            return Err(Obstacle::ProbesOff(host.name()));
        }
        let preceded =
            |(host, link): (&'a Host, &'a Uplink)| Some(Obstacle::Preceded(host.name(), link.preceded_by.as_ref()?));
        let silence = [(self.host, uplink), (other, neighbor)].into_iter().find_map(preceded);
        // Who asks for `direct` by name may know that the tracker translates none of the clients.
        let bears_trackers = self.policy.service.request.forwarding == Forwarding::Direct;
        match (steering.verdict(uplink, self.family, other.name()), self.limit) {
            (Some(Verdict::Tracked), _) if !bears_trackers => Err(Obstacle::Tracked),
            (Some(Verdict::Stateful), _) => Err(Obstacle::Stateful),
            (Some(Verdict::Filtered), _) => Err(Obstacle::Filtered),
            (Some(Verdict::Unanswered), _) => Err(silence.unwrap_or(Obstacle::Unanswered)),
            (_, Some(limit)) => Err(limit),
            (None, None) => Err(Obstacle::Probing),
            (Some(_), None) => Ok(()),
        }
    }

    /// The way of the clients that cannot take the direct path to a node that it leads to, if there are any.
    pub(crate) fn choose_for_exception(&self, target: Option<&'a str>) -> Option<Choice<'a>> {
        let obstacle = self.exception(target)?;
        // Without nat to fall back on, the pod's node does not give a flow back.
        let is_kept = self.policy.forbids_nat && matches!(obstacle, Obstacle::RoutedElsewhere { .. });
        let tunnel = (self.policy.allows(Path::Tunnel) && !is_kept).then(|| self.reaches(Path::Tunnel, target));
        let path =
            if tunnel == Some(Ok(())) { Some(Path::Tunnel) } else { (!self.policy.forbids_nat).then_some(Path::Nat) };
        Some(Choice { path, obstacle: Some(obstacle), next_obstacle: tunnel.and_then(Result::err) })
    }

    fn exception(&self, target: Option<&'a str>) -> Option<Obstacle<'a>> {
        let (steering, uplink) = self.uplink.ok()?;
        let (other, neighbor) = self.neighbor(uplink, target?).ok()?;
        let fails = |link: &&Uplink| {
            let verdict = steering.verdict(link, self.family, other.name());
            link.problem.is_some() || verdict.is_some_and(|verdict| verdict != Verdict::Direct)
        };
        let routes = neighbor.routes(self.family);
        let is_checked = uplink.routes(self.family).replies_here && !(self.is_floating && routes.return_path);
        if let Some(client) = routes.routed_elsewhere.filter(|_| is_checked) {
            Some(Obstacle::RoutedElsewhere { node: other.name(), link: &neighbor.name, client })
        } else if fails(&uplink) {
            Some(Obstacle::Tracked)
        } else {
            let second = steering.uplinks.iter().filter(|link| uplink.is_joined_by(link)).find(fails)?;
            Some(Obstacle::SecondLink { node: self.host.name(), link: &second.name })
        }
    }

    /// The positions of the uplinks from which the Service would use the direct path, if probes allowed.
    pub(crate) fn uplinks_to_probe(&self) -> impl Iterator<Item = u8> + use<'a> {
        let may_be_direct = self.policy.allows(Path::Direct) && self.limit.is_none() && self.protocol != Protocol::Sctp;
        let usable = self.uplink.ok().filter(|_| may_be_direct);
        usable.into_iter().flat_map(|(steering, uplink)| {
            let second = steering.uplinks.iter().filter(|link| uplink.is_joined_by(link));
            second.chain([uplink]).map(|link| link.position)
        })
    }

    /// Whether the Service would use the tunnel to `target`, if probes allowed.
    /// Clients on a VPN link have no other way.
    pub(crate) fn needs_tunnel(&self, target: &'a str) -> bool {
        let target = Some(target);
        // A probe has the other node add routing rules, so none is sent while direct return may yet do.
        let is_all_direct = || {
            let is_direct = matches!(self.reaches_directly(target), Ok(()) | Err(Obstacle::Probing));
            is_direct && self.policy.allows(Path::Direct) && self.exception(target).is_none() && !self.host.has_vpn
        };
        self.policy.allows(Path::Tunnel) && !is_all_direct() && self.tunnel_to(target).is_ok()
    }

    fn steering_host(&self, name: &'a str) -> Result<&'a Host, Obstacle<'a>> {
        let host = self.topology.host(name).ok_or(Obstacle::NoAgent(name))?;
        if steering_of(host)?.uplinks.is_empty() { Err(Obstacle::NoUplink(name)) } else { Ok(host) }
    }

    /// The target, and its end of the link.
    fn neighbor(&self, uplink: &Uplink, target: &'a str) -> Result<(&'a Host, &'a Uplink), Obstacle<'a>> {
        let other = self.steering_host(target)?;
        if uplink.mac.is_none() {
            return Err(Obstacle::NoEthernet(self.host.name()));
        }
        if other.uplinks().iter().all(|link| link.mac.is_none()) {
            return Err(Obstacle::NoEthernet(target));
        }
        if other.missing_family(self.family).is_some() {
            return Err(Obstacle::MissingFamily(target, self.family));
        }
        let shares_the_mac = uplink.sharing_a_subnet(other.uplinks()).next().is_some();
        let absent = if shares_the_mac { Obstacle::SameMac } else { Obstacle::OtherSubnet };
        let neighbor = uplink.neighbor_among(other.uplinks()).ok_or(absent)?;
        uplink.addresses_with(neighbor, self.family).ok_or(Obstacle::OtherSubnet)?;
        Ok((other, working(other, neighbor)?))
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
    // A VPN's range may overlap a pool's, whose addresses never come in by it.
    let is_own = host.has(address);
    let facing = steering.uplinks.iter().find(|uplink| uplink.faces(address) && (is_own || uplink.mac.is_some()));
    // An address from elsewhere is routed or translated to the node's own.
    let routed = steering.uplinks.first().filter(|_| !host.node.internal.contains(&address));
    let uplink = facing.or(routed).ok_or(Obstacle::NoUplink(host.name()))?;
    Ok((steering, working(host, uplink)?))
}

fn limit<'a>(policy: Policy<'_>, host: &'a Host, address: IpAddr, protocol: Protocol) -> Option<Obstacle<'a>> {
    let mut groups = host.steering.iter().flat_map(|steering| &steering.unsteered);
    let unsteered = groups.find(|group| group.services.contains(policy.service.key.as_str()));
    // Only the egress hook can tell the answers to the node's own datagrams from new clients.
    let needs_egress_hook = protocol != Protocol::Tcp && host.has(address);
    if let Some(group) = unsteered {
        Some(Obstacle::Unsteered(host.name(), &group.cause))
    } else if needs_egress_hook && host.uplinks().iter().any(|uplink| !uplink.has_egress_hook) {
        Some(Obstacle::NoEgressHook(host.name()))
    } else {
        policy.has_too_many_nodes.then_some(Obstacle::TooManyNodes)
    }
}
