//! Which endpoints a Service's ports lead to.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use moorlb_net::{Family, Port, PortRange, Ports, Protocol};

use crate::model::{Endpoint, Key, Node, Service, ServicePort, Slice, Snapshot};

/// The keys of each Service's slices, sorted.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct SliceIndex(HashMap<Key, Vec<Key>>);

/// A snapshot's endpoints, by Service.
pub struct Endpoints<'a> {
    snapshot: &'a Snapshot,
    index: Cow<'a, SliceIndex>,
}

/// Ports of one Service that lead to the same endpoints.
pub(crate) struct PortGroup<'a> {
    /// Each with its target port.
    pub(crate) ports: Vec<(Port, u16)>,
    pub(crate) ranges: BTreeSet<PortRange>,
    /// Each with the port of its endpoints, or with 0 if all slices agree on the target port.
    slices: Vec<(&'a Slice, u16)>,
}

/// An endpoint, with the port that it has for one Service port.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    pub address: SocketAddr,
    pub endpoint: &'a Endpoint,
}

impl SliceIndex {
    pub(crate) fn of(snapshot: &Snapshot) -> Self {
        let mut index = Self::default();
        for (key, slice) in &snapshot.slices {
            index.0.entry(slice.service.clone()).or_default().push(key.clone());
        }
        index
    }

    /// Looks again whether `slice` belongs to `service`.
    pub(crate) fn update(&mut self, snapshot: &Snapshot, service: &Key, slice: &Key) {
        let belongs = snapshot.slices.get(slice).is_some_and(|slice| slice.service == *service);
        let slices = self.0.entry(service.clone()).or_default();
        match (slices.binary_search(slice), belongs) {
            (Err(position), true) => slices.insert(position, slice.clone()),
            (Ok(position), false) => drop(slices.remove(position)),
            _ => {}
        }
        if slices.is_empty() {
            self.0.remove(service);
        }
    }
}

impl<'a> Endpoints<'a> {
    pub fn of(snapshot: &'a Snapshot) -> Self {
        Self { snapshot, index: Cow::Owned(SliceIndex::of(snapshot)) }
    }

    pub(crate) fn indexed(snapshot: &'a Snapshot, index: &'a SliceIndex) -> Self {
        Self { snapshot, index: Cow::Borrowed(index) }
    }

    fn slices(&self, service: &Service) -> impl Iterator<Item = &'a Slice> {
        let keys = self.index.0.get(&service.key).into_iter().flatten();
        keys.filter_map(|key| self.snapshot.slices.get(key))
    }

    /// Every endpoint of the Service, whatever its state and ports.
    pub fn all(&self, service: &Service) -> impl Iterator<Item = &'a Endpoint> {
        self.slices(service).flat_map(|slice| &slice.endpoints)
    }

    /// The endpoints that have this port, of both families and in any state, sorted by address.
    pub fn targets(&self, service: &Service, port: &ServicePort) -> Vec<Target<'a>> {
        let with_number = |slice: &'a Slice| {
            let (_, number) = named_ports(slice).find(|(name, _)| *name == port_name(port))?;
            Some((slice, number))
        };
        targets_in(self.slices(service).filter_map(with_number))
    }

    /// All its endpoints in the same order, each with the port 0.
    pub(crate) fn without_ports(&self, service: &Service) -> Vec<Target<'a>> {
        targets_in(self.slices(service).map(|slice| (slice, 0)))
    }

    /// The Service's ports, grouped without visiting any endpoint.
    pub(crate) fn groups(&self, service: &Service) -> Vec<PortGroup<'a>> {
        let slices: Vec<_> = self.slices(service).collect();
        let mut numbers_by_name: HashMap<_, Vec<(usize, u16)>> = HashMap::new();
        for (position, slice) in slices.iter().enumerate() {
            for (name, number) in named_ports(slice) {
                numbers_by_name.entry(name).or_default().push((position, number));
            }
        }
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for port in &service.ports {
            let mut numbers = numbers_by_name.get(&port_name(port)).cloned().unwrap_or_default();
            let target_port = numbers.first().map_or(port.port.number, |(_, number)| *number);
            if numbers.iter().all(|(_, number)| *number == target_port) {
                numbers.iter_mut().for_each(|(_, number)| *number = 0);
            }
            groups.entry(numbers).or_default().push((port.port, target_port));
        }
        // No slice lists the ranges, which lead to every endpoint.
        let mut ranges = if service.has_port_ranges() { service.wanted_ports().ranges } else { BTreeSet::new() };
        let every_slice = (!ranges.is_empty()).then(|| Vec::from_iter((0..slices.len()).map(|position| (position, 0))));
        if let Some(numbers) = &every_slice {
            groups.entry(numbers.clone()).or_default();
        }
        let group = |(numbers, ports): (Vec<(usize, u16)>, _)| {
            let has_ranges = every_slice.as_ref() == Some(&numbers);
            let ranges = if has_ranges { std::mem::take(&mut ranges) } else { BTreeSet::new() };
            let slices = numbers.into_iter().map(|(position, number)| (slices[position], number)).collect();
            PortGroup { ports, ranges, slices }
        };
        groups.into_iter().map(group).collect()
    }

    /// The endpoints of one family, or of both, that get new connections on some port.
    pub(crate) fn usable(&self, service: &Service, family: Option<Family>) -> Vec<&'a Endpoint> {
        self.usable_among(service, family, |_| true)
    }

    /// The same, as if it had only these.
    pub(crate) fn usable_among(
        &self,
        service: &Service,
        family: Option<Family>,
        is_kept: impl Fn(&Endpoint) -> bool,
    ) -> Vec<&'a Endpoint> {
        let targets = self.without_ports(service);
        let of_family = targets.iter().filter(|target| family.is_none_or(|family| target.family() == family));
        let endpoints: Vec<_> = of_family.map(|target| target.endpoint).filter(|one| is_kept(one)).collect();
        usable(&endpoints, |endpoint| endpoint)
    }
}

/// What joins a Service's port to a slice's.
fn port_name(port: &ServicePort) -> (&str, Protocol) {
    (&port.name, port.port.protocol)
}

fn named_ports(slice: &Slice) -> impl Iterator<Item = ((&str, Protocol), u16)> {
    slice.ports.iter().map(|(name, port)| ((name.as_str(), port.protocol), port.number))
}

fn targets_of((slice, number): (&Slice, u16)) -> impl Iterator<Item = Target<'_>> {
    slice.endpoints.iter().map(move |endpoint| Target { address: (endpoint.address, number).into(), endpoint })
}

fn targets_in<'a>(slices: impl Iterator<Item = (&'a Slice, u16)>) -> Vec<Target<'a>> {
    let mut targets: Vec<_> = slices.flat_map(targets_of).collect();
    // An endpoint that moves between slices is in both for a moment.
    targets.sort_by_key(|target| (target.address, !target.endpoint.ready, !target.endpoint.draining));
    targets.dedup_by_key(|target| target.address);
    targets
}

impl<'a> PortGroup<'a> {
    /// Sorted by address. A port of 0 stands for the target port of whichever Service port is meant.
    pub(crate) fn targets(&self, family: Family) -> Vec<Target<'a>> {
        let mut targets = targets_in(self.slices.iter().copied());
        targets.retain(|target| target.family() == family);
        targets
    }

    /// Of both families, and in any state.
    pub(crate) fn targets_on(&self, node: &str) -> impl Iterator<Item = Target<'a>> {
        self.slices.iter().copied().flat_map(targets_of).filter(move |target| target.is_on(node))
    }

    /// In any state, and of both families.
    pub(crate) fn endpoints(&self) -> impl Iterator<Item = &'a Endpoint> {
        self.slices.iter().flat_map(|(slice, _)| &slice.endpoints)
    }

    /// At least as many as [`Self::targets`] has, counted by slice. A slice has one family.
    pub(crate) fn size(&self, family: Family) -> usize {
        let is_of_family = |slice: &Slice| slice.endpoints.first().is_some_and(|one| Family::of(one.address) == family);
        self.slices.iter().filter(|(slice, _)| is_of_family(slice)).map(|(slice, _)| slice.endpoints.len()).sum()
    }
}

/// A Service's hostNetwork pods that listen on the Service's port itself. On a node's address they need no
/// forwarding, and forwarding between them would loop.
#[derive(Default)]
pub(crate) struct HostBackends<'a> {
    /// By the node's address that the pod has.
    pods: BTreeMap<IpAddr, Vec<(&'a Endpoint, Ports)>>,
}

impl<'a> HostBackends<'a> {
    pub(crate) fn of(groups: &[PortGroup<'a>], is_node_address: impl Fn(IpAddr) -> bool) -> Self {
        let mut backends = Self::default();
        for group in groups {
            for (slice, own_number) in &group.slices {
                let number = |target_port: u16| if *own_number == 0 { target_port } else { *own_number };
                for endpoint in slice.endpoints.iter().filter(|endpoint| is_node_address(endpoint.address)) {
                    let same = group.ports.iter().filter(|(port, target_port)| port.number == number(*target_port));
                    let ports = Ports { declared: same.map(|(port, _)| *port).collect(), ranges: group.ranges.clone() };
                    backends.pods.entry(endpoint.address).or_default().push((endpoint, ports));
                }
            }
        }
        backends
    }

    /// The pod that answers on this port of the node.
    pub(crate) fn on(&self, node: &Node, port: PortRange) -> Option<&'a Endpoint> {
        let mut pods = node.addresses().filter_map(|address| self.pods.get(&address)).flatten();
        pods.find(|(_, ports)| ports.overlaps(port)).map(|(endpoint, _)| *endpoint)
    }
}

impl Target<'_> {
    pub fn family(&self) -> Family {
        Family::of(self.address.ip())
    }

    /// With this target port, unless it has a port of its own.
    pub(crate) fn at(self, target_port: u16) -> Self {
        let port = if self.address.port() == 0 { target_port } else { self.address.port() };
        Self { address: SocketAddr::new(self.address.ip(), port), ..self }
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
