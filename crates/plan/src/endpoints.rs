//! Which endpoints a Service's ports lead to.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;

use moorlb_net::{Family, Port};

use crate::model::{Endpoint, Key, Node, Service, ServicePort, Slice, Snapshot};

/// A snapshot's slices, by Service.
pub struct Endpoints<'a>(HashMap<&'a Key, Vec<&'a Slice>>);

/// An endpoint, with the port that it has for one Service port.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    pub address: SocketAddr,
    pub endpoint: &'a Endpoint,
}

impl<'a> Endpoints<'a> {
    pub fn of(snapshot: &'a Snapshot) -> Self {
        Self::of_some(snapshot, snapshot.services.values())
    }

    pub(crate) fn of_some(snapshot: &'a Snapshot, services: impl Iterator<Item = &'a Service>) -> Self {
        let mut slices: HashMap<_, _> = services.map(|service| (&service.key, Vec::new())).collect();
        for slice in snapshot.slices.values() {
            slices.get_mut(&slice.service).into_iter().for_each(|known| known.push(slice));
        }
        Self(slices)
    }

    fn slices(&self, service: &Service) -> impl Iterator<Item = &'a Slice> {
        self.0.get(&service.key).into_iter().flatten().copied()
    }

    /// Every endpoint of the Service, whatever its state and ports.
    pub fn all(&self, service: &Service) -> impl Iterator<Item = &'a Endpoint> {
        self.slices(service).flat_map(|slice| &slice.endpoints)
    }

    /// The endpoints that have this port, of both families and in any state, sorted by address.
    pub fn targets(&self, service: &Service, port: &ServicePort) -> Vec<Target<'a>> {
        let mut targets = Vec::new();
        for slice in self.slices(service) {
            let mut ports = slice.ports.iter();
            let Some((_, target)) = ports.find(|(name, p)| *name == port.name && p.protocol == port.port.protocol)
            else {
                continue;
            };
            let target =
                |endpoint: &'a Endpoint| Target { address: (endpoint.address, target.number).into(), endpoint };
            targets.extend(slice.endpoints.iter().map(target));
        }
        // An endpoint that moves between slices is in both for a moment.
        targets.sort_by_key(|target| (target.address, !target.endpoint.ready, !target.endpoint.draining));
        targets.dedup_by_key(|target| target.address);
        targets
    }

    /// The nodes that should attract the Service's traffic under policy Local.
    pub fn nodes(&self, service: &Service) -> BTreeSet<&'a str> {
        let endpoints: Vec<_> = self.all(service).collect();
        usable(&endpoints, |endpoint| endpoint).into_iter().filter_map(|endpoint| endpoint.node.as_deref()).collect()
    }

    /// Where the Service's own hostNetwork pods listen on the Service's port itself.
    pub fn on_hosts(&self, service: &Service) -> HostBackends {
        let same_port = service.ports.iter().flat_map(|port| {
            let targets = self.targets(service, port).into_iter();
            targets.filter(|target| target.address.port() == port.port.number).map(|t| (t.address.ip(), port.port))
        });
        HostBackends(same_port.collect())
    }
}

/// Endpoints that already answer on the Service's port. On a node's address they need no forwarding, and
/// forwarding between them would loop.
pub struct HostBackends(BTreeSet<(std::net::IpAddr, Port)>);

impl HostBackends {
    pub fn answer(&self, node: &Node, port: Port) -> bool {
        node.addresses().any(|address| self.0.contains(&(address, port)))
    }
}

impl Target<'_> {
    pub fn family(&self) -> Family {
        Family::of(self.address.ip())
    }

    pub fn is_on(&self, node: &str) -> bool {
        self.endpoint.node.as_deref() == Some(node)
    }
}

/// Those that get new connections: the ready ones or, if there is none, those that are terminating but still serve.
pub fn usable<T: Copy>(candidates: &[T], endpoint: impl Fn(&T) -> &Endpoint) -> Vec<T> {
    let any_ready = candidates.iter().any(|candidate| endpoint(candidate).ready);
    let wanted = |endpoint: &Endpoint| if any_ready { endpoint.ready } else { endpoint.draining };
    candidates.iter().copied().filter(|candidate| wanted(endpoint(candidate))).collect()
}
