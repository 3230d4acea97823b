//! Ports that kube-proxy forwards for a Service without any load balancer: on its `externalIPs`, and its NodePorts.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::net::IpAddr;

use moorlb_net::{Family, Port, PortRange};

use super::{Context, Decision};
use crate::model::{Key, Service, Snapshot};
use crate::text;
use crate::topology::Host;

#[derive(Default)]
pub(super) struct Claims<'a> {
    /// Each with its address, or with none for a NodePort.
    by_port: BTreeMap<Port, Vec<(&'a Service, Option<IpAddr>)>>,
    external_ips: HashSet<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Claim<'a> {
    ExternalIp(&'a Key),
    NodePort(&'a Key),
}

impl<'a> Claims<'a> {
    pub(super) fn of(snapshot: &'a Snapshot) -> Self {
        let mut claims = Self::default();
        for service in snapshot.services.values() {
            claims.external_ips.extend(&service.external_ips);
            for port in &service.ports {
                for address in &service.external_ips {
                    claims.by_port.entry(port.port).or_default().push((service, Some(*address)));
                }
                if let Some(number) = port.node_port {
                    claims.by_port.entry(Port { number, ..port.port }).or_default().push((service, None));
                }
            }
        }
        claims
    }

    pub(super) fn is_external_ip(&self, address: IpAddr) -> bool {
        self.external_ips.contains(&address)
    }

    /// What keeps `service` from some of these ports of a pool address.
    pub(super) fn on_address(
        &self,
        service: &Service,
        address: IpAddr,
        ports: PortRange,
    ) -> impl Iterator<Item = (PortRange, Claim<'a>)> {
        let here = self.of_others(service, ports).filter(move |(.., claimed)| *claimed == Some(address));
        here.map(|(port, other, _)| (port, Claim::ExternalIp(&other.key)))
    }

    /// The same for a node's own addresses.
    pub(super) fn on_node(
        &self,
        service: &Service,
        (host, only): (&Host, &[IpAddr]),
        ports: PortRange,
    ) -> impl Iterator<Item = (PortRange, Claim<'a>)> {
        self.of_others(service, ports).filter_map(move |(port, other, claimed)| {
            let mut wanted = host.addresses_for(service, only);
            let claim = match claimed {
                Some(claimed) => wanted.any(|address| address == claimed).then_some(Claim::ExternalIp(&other.key)),
                None => {
                    wanted.any(|own| other.families.contains(&Family::of(own))).then_some(Claim::NodePort(&other.key))
                }
            };
            Some((port, claim?))
        })
    }

    fn of_others(
        &self,
        service: &Service,
        ports: PortRange,
    ) -> impl Iterator<Item = (PortRange, &'a Service, Option<IpAddr>)> {
        let claimed = self.by_port.range(ports.start()..=ports.end());
        let all = claimed.flat_map(|(port, claims)| claims.iter().map(|&(other, at)| ((*port).into(), other, at)));
        all.filter(|(_, other, _)| other.key != service.key)
    }
}

/// A claim that came later gets no traffic, and nothing else would tell its owner.
pub(super) fn review(context: &Context<'_>, service: &Service, decision: &mut Decision) {
    let (claims, assignment) = (&context.claims, &decision.assignment);
    let mut shadowed = BTreeSet::new();
    for share in &assignment.shares {
        for ports in share.ports.iter().filter(|ports| claims.of_others(service, *ports).next().is_some()) {
            for host in share.nodes.iter().filter_map(|name| context.topology.host(name)) {
                shadowed.extend(claims.on_node(service, (host, &assignment.only), ports).map(|(_, claim)| claim));
            }
        }
    }
    for (address, ports) in assignment.addresses.iter().flat_map(|one| assignment.ports.iter().map(move |p| (*one, p)))
    {
        shadowed.extend(claims.on_address(service, address, ports).map(|(_, claim)| claim));
    }
    if !shadowed.is_empty() {
        decision.note(&format!("Warning: it holds ports that are also wanted by {}.", text::some(shadowed)));
    }
}

impl fmt::Display for Claim<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ExternalIp(service) => write!(f, "Service {service} (in spec.externalIPs)"),
            Self::NodePort(service) => write!(f, "Service {service} (as a NodePort)"),
        }
    }
}
