//! Who holds each node port and each pool address.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use moorlb_api::names::NODES_POOL;
use moorlb_net::{Family, Port};

use super::Context;
use crate::model::{Assignment, NodeShare, Service};

#[derive(Default)]
pub(super) struct Ledger<'a> {
    node_ports: HashMap<(&'a str, Port), &'a Service>,
    address_ports: HashMap<(IpAddr, Port), &'a Service>,
    tenants: HashMap<IpAddr, Vec<&'a Service>>,
    by_sharing_key: HashMap<&'a str, BTreeSet<IpAddr>>,
    /// For each pool and family: the entry and the address before which nothing is free.
    pub(super) cursors: HashMap<(&'a str, Family), (usize, u128)>,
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
        for (node, ports) in assignment.nodes() {
            let Some(node) = context.inputs.snapshot.nodes.get(node) else { continue };
            for port in ports {
                self.node_ports.entry((&node.name, *port)).or_insert(service);
            }
        }
        for address in &assignment.addresses {
            let tenants = self.tenants.entry(*address).or_default();
            if !tenants.iter().any(|tenant| tenant.key == service.key) {
                tenants.push(service);
            }
            for port in &assignment.ports {
                self.address_ports.entry((*address, *port)).or_insert(service);
            }
            if let Some(key) = &service.request.sharing_key {
                self.by_sharing_key.entry(key).or_default().insert(*address);
            }
        }
    }

    /// What the Service holds and may keep.
    pub(super) fn holdings(&self, context: &Context<'a>, service: &Service) -> Assignment {
        let mut held = service.status.assignment.clone().unwrap_or_else(|| inherited(context, service));
        held.addresses.retain(|address| {
            service.families.contains(&Family::of(*address))
                && !service.request.release.contains(address)
                && context.topology.owner(*address).is_none()
        });
        held.probing.retain(|address| held.addresses.contains(address));
        held
    }

    pub(super) fn node_port(&self, node: &'a str, port: Port) -> Option<&'a Service> {
        self.node_ports.get(&(node, port)).copied()
    }

    /// The Service other than `service` that holds this port on this address.
    pub(super) fn rival(&self, service: &Service, address: IpAddr, port: Port) -> Option<&'a Service> {
        self.address_ports.get(&(address, port)).copied().filter(|holder| holder.key != service.key)
    }

    /// Who keeps `service` from this port on this address, in words.
    pub(super) fn obstacle(
        &self,
        context: &Context<'_>,
        service: &Service,
        address: IpAddr,
        port: Port,
    ) -> Option<String> {
        match self.address_ports.get(&(address, port)) {
            Some(holder) => (holder.key != service.key).then(|| format!("Service {}", holder.key)),
            None => context.claims.on_address(service, address, port).map(|claim| claim.to_string()),
        }
    }

    pub(super) fn tenants(&self, address: IpAddr) -> &[&'a Service] {
        self.tenants.get(&address).map_or(&[], Vec::as_slice)
    }

    /// The addresses of Services with this sharing key.
    pub(super) fn shared(&self, key: &str) -> impl Iterator<Item = IpAddr> {
        self.by_sharing_key.get(key).into_iter().flatten().copied()
    }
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
    let first_of = |family: &Family| published.iter().copied().find(|address| Family::of(*address) == *family);
    let addresses: Vec<_> = service.families.iter().filter_map(first_of).collect();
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
