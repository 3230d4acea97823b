//! Who holds each node port and each pool address.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::net::IpAddr;

use moorlb_api::names::NODES_POOL;
use moorlb_net::{Family, Mac, Port, PortRange, Ports};

use super::Context;
use crate::model::{Assignment, MAX_ADDRESSES, NodeShare, Service};

#[derive(Default)]
pub(super) struct Ledger<'a> {
    node_ports: HashMap<&'a str, Holders<'a>>,
    address_ports: HashMap<IpAddr, Holders<'a>>,
    tenants: HashMap<IpAddr, Vec<&'a Service>>,
    leases: HashMap<IpAddr, Mac>,
    by_sharing_key: HashMap<&'a str, BTreeSet<IpAddr>>,
    pub(super) cursors: HashMap<(&'a str, Family), Cursor>,
}

/// How far one plan has got in a pool and family. It visits each address once, so a pool's size costs nothing.
#[derive(Default)]
pub(super) struct Cursor {
    /// The entry and the address before which none is free that was never used.
    pub(super) position: (usize, u128),
    pub(super) used_before: Option<VecDeque<IpAddr>>,
}

/// The ports of one node or address that are held, by the first of each range. None overlap.
#[derive(Default)]
struct Holders<'a>(BTreeMap<Port, (PortRange, &'a Service)>);

impl<'a> Holders<'a> {
    /// The last is first.
    fn within(&self, ports: PortRange) -> impl Iterator<Item = (PortRange, &'a Service)> {
        self.0.range(..=ports.end()).rev().map_while(move |(_, (held, holder))| Some((held.overlap(ports)?, *holder)))
    }

    fn enter(&mut self, service: &'a Service, ports: &Ports) {
        for range in ports.iter() {
            let free = range.without(self.within(range).map(|(held, _)| held));
            self.0.extend(free.into_iter().map(|range| (range.start(), (range, service))));
        }
    }
}

impl<'a> Ledger<'a> {
    /// Enters what is held today. The first entry for a port stands, so our records outrank addresses that another
    /// load balancer gave out, and `services` come oldest first.
    pub(super) fn open(context: &Context<'a>, services: &[&'a Service]) -> Self {
        let mut ledger = Self::default();
        for service in services {
            let unconfirmed = context.inputs.unconfirmed.get(&service.key);
            for assignment in service.assignment().into_iter().chain(unconfirmed) {
                ledger.enter(context, service, assignment);
            }
        }
        for service in services.iter().filter(|service| service.status.assignment.is_none()) {
            ledger.enter(context, service, &inherited(context, service));
        }
        ledger
    }

    pub(super) fn enter(&mut self, context: &Context<'a>, service: &'a Service, assignment: &Assignment) {
        assignment.parts().for_each(|part| self.enter_part(context, service, part));
    }

    fn enter_part(&mut self, context: &Context<'a>, service: &'a Service, assignment: &Assignment) {
        for (node, ports) in assignment.nodes() {
            let Some(node) = context.inputs.snapshot.nodes.get(node) else { continue };
            self.node_ports.entry(&node.name).or_default().enter(service, ports);
        }
        for address in assignment.addresses.iter().filter(|own| !context.duplicates.must_give_up(&service.key, **own)) {
            let tenants = self.tenants.entry(*address).or_default();
            if !tenants.iter().any(|tenant| tenant.key == service.key) {
                tenants.push(service);
            }
            self.address_ports.entry(*address).or_default().enter(service, &assignment.ports);
            if let Some(lease) = assignment.lease.as_ref().filter(|_| address.is_ipv4()) {
                self.leases.entry(*address).or_insert(lease.mac);
            }
            if let Some(key) = &service.request.sharing_key {
                self.by_sharing_key.entry(key).or_default().insert(*address);
            }
        }
    }

    /// The parts of these ports that are held on a node, each with its holder.
    pub(super) fn node_ports(&self, node: &str, ports: PortRange) -> impl Iterator<Item = (PortRange, &'a Service)> {
        self.node_ports.get(node).into_iter().flat_map(move |holders| holders.within(ports))
    }

    pub(super) fn address_ports(
        &self,
        address: IpAddr,
        ports: PortRange,
    ) -> impl Iterator<Item = (PortRange, &'a Service)> {
        self.address_ports.get(&address).into_iter().flat_map(move |holders| holders.within(ports))
    }

    /// The parts of these ports that `service` cannot have on this address, each with who keeps it from them.
    pub(super) fn obstacles(
        &self,
        context: &Context<'_>,
        service: &Service,
        address: IpAddr,
        ports: PortRange,
    ) -> Vec<(PortRange, String)> {
        let rivals = self.address_ports(address, ports).filter(|(_, holder)| holder.key != service.key);
        let claims = context.claims.on_address(service, address, ports);
        let unheld = claims.filter(|(port, _)| self.address_ports(address, *port).next().is_none());
        let rivals = rivals.map(|(held, holder)| (held, format!("Service {}", holder.key)));
        rivals.chain(unheld.map(|(port, claim)| (port, claim.to_string()))).collect()
    }

    /// The MAC of the lease that the address is held by.
    pub(super) fn leased_by(&self, address: IpAddr) -> Option<Mac> {
        self.leases.get(&address).copied()
    }

    pub(super) fn tenants(&self, address: IpAddr) -> &[&'a Service] {
        self.tenants.get(&address).map_or(&[], Vec::as_slice)
    }

    /// The addresses of Services with this sharing key.
    pub(super) fn shared(&self, key: &str) -> impl Iterator<Item = IpAddr> {
        self.by_sharing_key.get(key).into_iter().flatten().copied()
    }
}

/// What the Service holds and could go on serving.
pub(super) fn holdings(context: &Context<'_>, service: &Service) -> Assignment {
    let mut held = service.status.assignment.clone().unwrap_or_else(|| inherited(context, service));
    let sift = |part: &mut Assignment| {
        let is_duplicate = |address: IpAddr| context.duplicates.must_give_up(&service.key, address);
        part.addresses.retain(|address| {
            service.families.contains(&Family::of(*address))
                && !is_duplicate(*address)
                && context.topology.owner(*address).is_none()
        });
        part.probing.retain(|address| part.addresses.contains(address));
        let has_ipv4 = service.families.contains(&Family::V4);
        part.lease.take_if(|lease| !has_ipv4 || lease.address().is_some_and(|address| is_duplicate(address.into())));
    };
    sift(&mut held);
    held.leaving.iter_mut().for_each(|leaving| sift(&mut leaving.held));
    held
}

/// What another load balancer's status gives a Service that has no record yet.
fn inherited(context: &Context<'_>, service: &Service) -> Assignment {
    let published = &service.status.ingress.addresses;
    let nodes: BTreeSet<_> = published.iter().filter_map(|address| context.topology.owner(*address)).collect();
    if !nodes.is_empty() {
        let nodes = nodes.into_iter().map(str::to_owned).collect();
        let shares = vec![NodeShare { nodes, ports: service.wanted_ports() }];
        return Assignment { pool: NODES_POOL.to_owned(), shares, ..Assignment::default() };
    }
    let all_of = |&family: &Family| published.iter().copied().filter(move |address| Family::of(*address) == family);
    let addresses: Vec<_> = service.families.iter().flat_map(all_of).take(MAX_ADDRESSES).collect();
    // A pool with a fault counts too: a typing mistake in it must not cost an address.
    let mut floating = context.pools.usable().chain(context.pools.all()).filter(|pool| pool.name != NODES_POOL);
    match floating.find(|pool| addresses.iter().any(|address| pool.contains(*address))) {
        Some(pool) => Assignment {
            pool: pool.name.to_owned(),
            asked: service.request.pool.clone(),
            addresses,
            ports: service.wanted_ports(),
            ..Assignment::default()
        },
        None => Assignment { former: addresses, ..Assignment::default() },
    }
}
