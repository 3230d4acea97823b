//! Whether two nodes can have a tunnel between them, and what probes have shown of it.

use std::net::IpAddr;

use moorlb_net::health::Verdict;
use moorlb_net::{Family, Protocol, tunnel};

use super::steering_of;
use crate::obstacle::Obstacle;
use crate::topology::{Host, TunnelEnd};

/// The tunnel from one node to another.
pub(crate) struct Pair<'a> {
    near: (&'a Host, &'a TunnelEnd),
    far: (&'a Host, &'a TunnelEnd),
    /// The far node's.
    pub(crate) address: IpAddr,
}

impl<'a> Pair<'a> {
    pub(crate) fn between(near: &'a Host, far: &'a Host) -> Result<Self, Obstacle<'a>> {
        let (own, theirs) = (end_of(near)?, end_of(far)?);
        if own.port != theirs.port {
            return Err(Obstacle::TunnelPorts(own.port, theirs.port));
        }
        // IPv4 takes less room, and its routers fragment.
        let address = Family::BOTH.into_iter().find_map(|family| address_of(near, family).and(address_of(far, family)));
        Ok(Self { near: (near, own), far: (far, theirs), address: address.ok_or(Obstacle::NoCommonFamily)? })
    }

    pub(crate) fn key_id(&self) -> &'a str {
        &self.far.1.key_id
    }

    pub(crate) fn room(&self) -> u32 {
        tunnel::room(self.near.1.mtu.min(self.far.1.mtu), Family::of(self.address))
    }

    pub(crate) fn verdict(&self) -> Option<Verdict> {
        self.near.0.steering.as_ref()?.tunnel_verdict(self.far.0.name())
    }

    /// What probes cannot see: whether such packets get from the tunnel to the pods, and their replies to the client.
    pub(super) fn carries(&self, family: Family, host_network: bool) -> Result<(), Obstacle<'a>> {
        let (host, end) = self.far;
        if host.missing_family(family).is_some() {
            return Err(Obstacle::MissingFamily(host.name(), family));
        }
        let unrouted = self.near.1.unrouted(family).map(|cause| Obstacle::TunnelGap(self.near.0.name(), cause));
        let gap = end.gap(family, host_network).map(|cause| Obstacle::TunnelGap(host.name(), cause));
        gap.or(unrouted).map_or(Ok(()), Err)
    }

    pub(super) fn is_proven(&self, protocol: Protocol) -> Result<(), Obstacle<'a>> {
        match self.verdict() {
            None => Err(Obstacle::Probing),
            Some(Verdict::Tunnel) => Ok(()),
            // Its segments are kept small enough.
            Some(Verdict::NoFragments) if protocol == Protocol::Tcp => Ok(()),
            Some(Verdict::NoFragments) => Err(Obstacle::NoFragments),
            Some(Verdict::Narrow) => Err(Obstacle::Narrow(self.near.1.mtu.min(self.far.1.mtu))),
            Some(_) if self.near.1.key_id != self.far.1.key_id => Err(Obstacle::TunnelKeys),
            Some(_) => Err(Obstacle::TunnelBlocked(self.far.1.port)),
        }
    }
}

pub(crate) fn end_of(host: &Host) -> Result<&TunnelEnd, Obstacle<'_>> {
    let end = steering_of(host)?.tunnel.as_ref().ok_or(Obstacle::OldAgent(host.name()))?;
    end.problem.as_deref().map_or(Ok(end), |problem| Err(Obstacle::NoTunnel(host.name(), problem)))
}

/// Where a node's peers send to, in this family.
pub(crate) fn address_of(host: &Host, family: Family) -> Option<IpAddr> {
    host.node.internal.iter().copied().find(|own| Family::of(*own) == family)
}
