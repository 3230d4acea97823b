//! Where a packet from outside goes, read from the plan of each node that it can enter at.

use std::net::{IpAddr, SocketAddr};

use moorlb_net::rules::Path;
use moorlb_net::{Family, Frontend};

use super::{Destination, Planner, ServicePlan};
use crate::budget::{Cost, over_node_budget};
use crate::endpoints::{HostBackends, Target, usable};
use crate::entry::Entries;
use crate::model::{Assignment, Endpoint, Service};
use crate::topology::Host;
use crate::view::View;

/// What one node does with new connections to one frontend.
#[derive(Debug)]
pub struct EntryPaths<'a> {
    pub entry: &'a str,
    pub frontend: Frontend,
    /// Empty if they are refused.
    pub reaches: Vec<Reach<'a>>,
}

#[derive(Debug)]
pub struct Reach<'a> {
    pub address: SocketAddr,
    pub endpoint: &'a Endpoint,
    pub path: Path,
    /// The pod sees the client's address, and not the entry node's.
    pub keeps_client: bool,
}

/// By port, then family, then entry node. With `only`, as if the pool addresses had come to that node.
pub fn paths<'a>(entries: &Entries<'a>, service: &'a Service, only: Option<&str>) -> Vec<EntryPaths<'a>> {
    let view = entries.view;
    let Some(assignment) = service.assignment().filter(|_| has_room(view, service)) else { return Vec::new() };
    let plan_at = |(host, address)| Some((host, address, Planner::new(view, entries.routing, host).plan(service)?));
    let plans: Vec<_> = entry_nodes(entries, service, assignment, only).into_iter().filter_map(plan_at).collect();
    let host_backends =
        HostBackends::of(&view.endpoints.groups(service), |address| view.topology.owner(address).is_some());
    let mut paths = Vec::new();
    for port in &service.ports {
        let targets = view.endpoints.targets(service, port);
        for (host, address, plan) in &plans {
            let frontend = Frontend { address: *address, port: port.port };
            let host_backend = host_backends.on(&host.node, port.port.into()).filter(|_| assignment.is_on_nodes());
            let reaches = match (plan.rules.route(&frontend), host_backend) {
                (Some(_), _) if assignment.delegated => by_service_proxy(service, host, frontend, &targets),
                (Some(route), _) => as_planned(plan, route.group, route.target_port, &targets),
                (None, Some(endpoint)) => {
                    let address = SocketAddr::new(endpoint.address, port.port.number);
                    vec![Reach { address, endpoint, path: Path::Local, keeps_client: true }]
                }
                (None, None) => continue,
            };
            paths.push(EntryPaths { entry: host.name(), frontend, reaches });
        }
    }
    paths
}

fn has_room(view: &View<'_>, service: &Service) -> bool {
    let with_cost = |other| {
        Some((other, Cost::of(view.topology, other, Service::assignment(other)?, &view.endpoints.groups(other))))
    };
    !over_node_budget(view.snapshot.services.values().filter_map(with_cost)).contains(&service.key)
}

fn entry_nodes<'a>(
    entries: &Entries<'a>,
    service: &'a Service,
    assignment: &Assignment,
    only: Option<&str>,
) -> Vec<(&'a Host, IpAddr)> {
    let topology = entries.view.topology;
    let mut nodes = entries.of(service, assignment);
    // Where MoorLB announces nothing, something else may bring the packets to any node.
    if only.is_some() || !(assignment.l2 || assignment.bgp) {
        nodes.retain(|(_, address)| !assignment.addresses.contains(address));
        nodes.extend(assignment.confirmed().flat_map(|address| topology.hosts().map(move |host| (host, address))));
    }
    nodes.retain(|(host, address)| {
        only.is_none_or(|name| name == host.name()) && host.missing_family(Family::of(*address)).is_none()
    });
    let rank = |address: &IpAddr| service.families.iter().position(|family| *family == Family::of(*address));
    nodes.sort_by_key(|(host, address)| (rank(address), host.name()));
    nodes
}

fn as_planned<'a>(plan: &ServicePlan, group: usize, target_port: u16, targets: &[Target<'a>]) -> Vec<Reach<'a>> {
    let reach = |&Destination { address, port, path, .. }| {
        let address = SocketAddr::new(address, port.unwrap_or(target_port));
        let position = targets.binary_search_by_key(&address, |target| target.address).ok()?;
        let keeps_client = path != Path::Nat && !plan.rules.masqueraded;
        Some(Reach { address, endpoint: targets[position].endpoint, path, keeps_client })
    };
    plan.destinations.get(group).into_iter().flatten().filter_map(reach).collect()
}

/// kube-proxy masquerades all outside traffic, except under policy Local.
fn by_service_proxy<'a>(service: &Service, host: &Host, frontend: Frontend, targets: &[Target<'a>]) -> Vec<Reach<'a>> {
    let mut targets = targets.to_vec();
    targets.retain(|target| target.family() == Family::of(frontend.address));
    targets.retain(|target| !service.local_policy || target.is_on(host.name()));
    let reach = |target: Target<'a>| Reach {
        address: target.address,
        endpoint: target.endpoint,
        path: if target.is_on(host.name()) { Path::Local } else { Path::Nat },
        keeps_client: service.local_policy,
    };
    usable(&targets, |target| target.endpoint).into_iter().map(reach).collect()
}
