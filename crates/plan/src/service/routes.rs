//! The frontends of one Service on one node, and the group of backends that each leads to.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use moorlb_net::rules::Route;
use moorlb_net::{Entrance, Family, Frontend, Port, PortRange};

use super::group::Grouping;
use crate::endpoints::{HostBackends, PortGroup};
use crate::health::{self, PortHealth};
use crate::model::{Assignment, Service};
use crate::path::{Arrival, Policy};
use crate::topology::{Host, Topology};
use crate::view::View;

pub(super) struct Router<'a, 'b> {
    pub(super) view: &'a View<'a>,
    pub(super) host: &'a Host,
    pub(super) service: &'a Service,
    pub(super) port_groups: &'b [PortGroup<'a>],
    pub(super) grouping: &'b mut Grouping<'a>,
}

impl Router<'_, '_> {
    pub(super) fn routes(&mut self, part: &Assignment) -> Vec<Route> {
        let (topology, service) = (self.view.topology, self.service);
        let policy = Policy::of(self.view, service, part);
        let host_backends = HostBackends::of(self.port_groups, |address| topology.owner(address).is_some());
        let mut routes = Vec::new();
        for port_group in self.port_groups {
            let taken_out = taken_out(&health::of_group(topology, service, port_group));
            // Most frontends are alike, and share a group of backends.
            let mut known = BTreeMap::new();
            let declared = port_group.ports.iter().map(|&(port, target)| (PortRange::from(port), Some(target)));
            // The service proxy knows nothing of ranges.
            let ranges = port_group.ranges.iter().filter(|_| !part.delegated).map(|range| (*range, None));
            for (wanted, target_port) in declared.chain(ranges) {
                for (address, entrance, ports) in self.frontends(part, wanted, &host_backends) {
                    let (family, port) = (Family::of(address), ports.start());
                    let arrival = Arrival::new(topology, policy, self.host, address, port.protocol);
                    let out = taken_out.get(&(port, family)).map_or(&[][..], Vec::as_slice);
                    let add = || self.grouping.add(&port_group.targets(family), out, &arrival, port.protocol);
                    routes.push(Route {
                        frontend: Frontend { address, port },
                        further_ports: ports.last - ports.first,
                        entrance,
                        group: *known.entry((family, port.protocol, arrival.kind(), out)).or_insert_with(add),
                        target_port: target_port.unwrap_or(port.number),
                    });
                }
            }
        }
        routes
    }

    /// Where these ports are forwarded. That includes other nodes' addresses, for this node's own pods and processes.
    fn frontends(
        &self,
        part: &Assignment,
        wanted: PortRange,
        host_backends: &HostBackends<'_>,
    ) -> Vec<(IpAddr, Entrance, PortRange)> {
        let (topology, service, own) = (self.view.topology, self.service, self.host);
        let mut frontends = Vec::new();
        for address in vips(topology, part).filter(|address| service.families.contains(&Family::of(*address))) {
            frontends.extend(part.ports.within(wanted).map(|ports| (address, Entrance::Floating, ports)));
        }
        let held = part.nodes().flat_map(|(name, ports)| ports.within(wanted).map(move |ports| (name, ports)));
        let hosts = held.filter_map(|(name, ports)| Some((topology.host(name)?, ports)));
        for (host, ports) in hosts.filter(|(host, ports)| host_backends.on(&host.node, *ports).is_none()) {
            for address in host.addresses_for(service, &part.only) {
                if host.name() == own.name() {
                    let listeners = own.listeners_in(ports).filter(|listener| listener.covers(address));
                    let free = ports.without(listeners.map(|listener| listener.port.into()));
                    frontends.extend(free.into_iter().map(|ports| (address, Entrance::ThisNode, ports)));
                } else if !address.is_loopback() && !own.further_addresses().any(|further| further == address) {
                    frontends.push((address, Entrance::OtherNode, ports));
                }
            }
        }
        frontends
    }
}

/// The pool addresses to forward. A node's own address is never one.
pub(super) fn vips(topology: &Topology, part: &Assignment) -> impl Iterator<Item = IpAddr> {
    part.confirmed().filter(|address| topology.owner(*address).is_none())
}

/// Sorts the routes, and leaves one where several overlap. Nodes behind one NAT share an ExternalIP, which here means
/// this node.
pub(super) fn settle(routes: &mut Vec<Route>) {
    routes.sort_by_key(|route| (route.frontend, route.entrance != Entrance::ThisNode));
    routes.dedup_by(|next, kept| kept.covers(&next.frontend));
    routes.shrink_to_fit();
}

/// The addresses of the endpoints that the health check has taken out, sorted.
fn taken_out(ports: &[PortHealth<'_>]) -> BTreeMap<(Port, Family), Vec<IpAddr>> {
    let addresses = |health: &PortHealth<'_>| health.out().map(|failing| failing.address.ip()).collect::<BTreeSet<_>>();
    ports.iter().map(|health| ((health.port, health.family), Vec::from_iter(addresses(health)))).collect()
}
