//! What only a node's own agent knows, and how its NodeReport says it.
//!
//! The agent plans from that description, as `explain` later does from the stored report.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use moorlb_api::l2::{L2Link, L2Report};
use moorlb_api::report::{HostListener, NodeReportStatus};
use moorlb_api::steer::{Reach, SteerReport, Unsteered, Uplink};
use moorlb_net::endpoint::Failures;
use moorlb_net::health::{PathId, Verdict, Verdicts};
use moorlb_net::mark::Mark;
use moorlb_net::{Family, Link, Links, Listener, Mac, ReturnPath};

use super::tunnel::TunnelFacts;
use crate::index::Index;
use crate::model::{Key, Node, Snapshot};
use crate::topology::{describe_failures, link_verdicts, tunnel_verdicts};

/// Enough for any real link; it bounds the report of one that has a whole range assigned.
const MAX_ADDRESSES: usize = 16;
/// Loopback, and Calico's tunnels, whose addresses can be outside the Node's pod networks.
const NOT_VPNS: [&str; 4] = ["lo", "tunl0", "wireguard.cali", "wg-v6.cali"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observations {
    pub links: Links,
    pub listeners: Vec<Listener>,
    /// The nodes that fail the health check.
    pub unreachable: BTreeSet<String>,
    /// The endpoints that fail this node's health check.
    pub endpoints: Failures,
    /// The MAC from which each bonded neighbour last answered ARP or NDP.
    pub answering: BTreeMap<String, Mac>,
    pub verdicts: Verdicts,
    pub probes_off: bool,
    /// By link index: a client that was handed over there, and to which the node has no route by that link.
    pub routed_elsewhere: BTreeMap<(u32, Family), IpAddr>,
    /// By link index: the tcx program that runs before MoorLB's.
    pub preceding_programs: BTreeMap<u32, String>,
    /// Why there is no eBPF on any link.
    pub steering_problem: Option<String>,
    /// By index: the links that lack the eBPF program, each with the cause.
    pub failed_links: BTreeMap<u32, String>,
    pub without_egress_hook: BTreeSet<u32>,
    /// The Services for which the eBPF maps have no room.
    pub unsteered: BTreeSet<Key>,
    /// MoorLB's packet mark, if the host's firewall asks for it.
    pub mark: Option<Mark>,
    /// The leased addresses that a DHCP server has refused. It offers none again that answers its ping.
    pub refused: BTreeSet<IpAddr>,
    pub tunnel: TunnelFacts,
}

pub fn verdicts_in(report: &NodeReportStatus) -> Verdicts {
    let mut verdicts = Verdicts::new();
    for link in report.steer.iter().flat_map(|steer| &steer.links) {
        for (family, nodes, verdict) in link_verdicts(link) {
            let path = |node: &str| PathId { link: link.name.clone(), family, node: node.to_owned() };
            verdicts.extend(nodes.iter().map(|node| (path(node), verdict)));
        }
    }
    let tunnels = report.steer.iter().flat_map(|steer| &steer.tunnel).flat_map(tunnel_verdicts);
    for (nodes, verdict) in tunnels {
        verdicts.extend(nodes.iter().map(|node| (PathId::by_tunnel(node), verdict)));
    }
    verdicts
}

pub fn describe_listener(Listener { port, address }: &Listener) -> HostListener {
    HostListener { protocol: port.protocol.to_string(), port: port.number, address: *address }
}

/// They follow from the plan, and only other nodes' paths depend on them.
pub(super) fn note_return_paths(report: &mut SteerReport, paths: &[ReturnPath]) {
    for ReturnPath { link, gateway, .. } in paths {
        for uplink in report.links.iter_mut().filter(|uplink| uplink.name == link.name) {
            if gateway.is_ipv4() { &mut uplink.ipv4 } else { &mut uplink.ipv6 }.return_path = true;
        }
    }
}

fn is_routable(own: &IpNet) -> bool {
    !matches!(own.addr(), IpAddr::V6(address) if address.is_unicast_link_local())
}

/// Linux lists the newest address first. Beside prefixes from a router, those that were set by hand do not count.
fn prefixes(link: &Link, is_lan: impl Fn(&&IpNet) -> bool) -> Vec<String> {
    let all = || link.addresses.iter().filter(|own| own.addr().is_ipv6() && own.prefix_len() == 64).filter(&is_lan);
    let is_learned = |own: &IpNet| link.learned.contains(&own.addr());
    let has_learned = all().any(is_learned);
    let preferred = all().filter(|own| is_learned(own) == has_learned && !link.unstable.contains(&own.addr()));
    let mut prefixes: Vec<_> = preferred.map(|own| own.trunc().to_string()).take(MAX_ADDRESSES).collect();
    prefixes.dedup();
    prefixes
}

impl Observations {
    /// The parts of the node's report that plans depend on.
    pub(super) fn report(&self, snapshot: &Snapshot, index: &Index, node: &Node) -> NodeReportStatus {
        // The other nodes take a candidate's troubles from its stored report, and all must rank it alike.
        let stored = snapshot.reports.get(&node.name);
        NodeReportStatus {
            problem: stored.and_then(|report| report.problem.clone()),
            findings: stored.map(|report| report.findings.clone()).unwrap_or_default(),
            listeners: self.listeners.iter().map(describe_listener).collect(),
            unreachable: self.unreachable.clone(),
            endpoints: Some(describe_failures(&self.endpoints)),
            vpn_links: self.vpn_links(node).map(|link| link.name.clone()).collect(),
            l2: Some(L2Report { links: self.lan_links(snapshot, node), ..L2Report::default() }),
            steer: Some(self.steering(index, node)),
            ..NodeReportStatus::default()
        }
    }

    /// Pods' links are left out, so nothing changes as pods come and go.
    fn lan_links(&self, snapshot: &Snapshot, node: &Node) -> Vec<L2Link> {
        let announcements = snapshot.pools.values().flat_map(|pool| &pool.spec.announce).flat_map(|entry| &entry.l2);
        let named: BTreeSet<_> = announcements.flat_map(|entry| &entry.interfaces).collect();
        let follows_prefixes = snapshot.pools.values().any(|pool| pool.spec.link_prefix.is_some());
        let primary = self.main_links(node).find(|link| link.mac.is_some()).map(|link| link.index);
        let is_lan = |own: &&IpNet| {
            let is_for_pods = node.pod_networks.iter().any(|pods| pods.contains(&own.addr()));
            own.prefix_len() < own.max_prefix_len() && is_routable(own) && !is_for_pods
        };
        let describe = |link: &Link| {
            let subnets: BTreeSet<_> = link.addresses.iter().filter(is_lan).map(IpNet::trunc).collect();
            let primary = primary == Some(link.index);
            let mac = link.mac.filter(|_| primary || !subnets.is_empty() || named.contains(&link.name))?;
            let subnets = subnets.iter().map(IpNet::to_string).collect();
            let prefixes = if follows_prefixes { prefixes(link, is_lan) } else { Vec::new() };
            Some(L2Link { name: link.name.clone(), mac: mac.to_string(), up: link.up, primary, subnets, prefixes })
        };
        self.links.iter().filter_map(describe).collect()
    }

    fn vpn_links(&self, node: &Node) -> impl Iterator<Item = &Link> {
        let is_for_clients =
            |own: &IpNet| is_routable(own) && !node.pod_networks.iter().any(|pods| pods.contains(&own.addr()));
        let tunnels = self.links.iter().filter(|link| link.up && link.mac.is_none());
        let vpns =
            tunnels.filter(move |link| !NOT_VPNS.contains(&&*link.name) && link.addresses.iter().any(is_for_clients));
        vpns.take(MAX_ADDRESSES)
    }

    /// Those with the node's addresses, then those with a default route: the address can be on a tunnel.
    fn main_links(&self, node: &Node) -> impl Iterator<Item = &Link> {
        let by_address = node.internal.iter().chain(&node.external).filter_map(|address| self.links.owning(*address));
        by_address.chain(self.links.iter().filter(|link| !link.default_for.is_empty()))
    }

    fn steering(&self, index: &Index, node: &Node) -> SteerReport {
        if self.steering_problem.is_some() {
            return SteerReport { problem: self.steering_problem.clone(), ..SteerReport::default() };
        }
        let services: BTreeSet<_> = self.unsteered.iter().map(Key::to_string).collect();
        let unsteered = Unsteered { cause: "the steering tables are full".to_owned(), services };
        let mut uplinks = self.uplinks(index, node);
        let mtu = uplinks.iter().map(|link| link.mtu).min().unwrap_or_default();
        for vpn in self.vpn_links(node).filter(|link| link.is_raw) {
            uplinks.extend((!uplinks.contains(&vpn)).then_some(vpn));
        }
        SteerReport {
            probes_off: self.probes_off,
            links: uplinks.into_iter().map(|link| self.describe_uplink(link)).collect(),
            tunnel: Some(self.tunnel.describe(mtu, &self.verdicts)),
            unsteered: Vec::from_iter((!unsteered.services.is_empty()).then_some(unsteered)),
            ..SteerReport::default()
        }
    }

    /// The links that the Services' traffic mostly comes in by.
    /// Ethernet is first, and there the one with the node's address.
    fn uplinks(&self, index: &Index, node: &Node) -> Vec<&Link> {
        let faces_a_vip = |link: &&Link| {
            let mut vips = link.addresses.iter().flat_map(|subnet| index.vips_in(*subnet));
            vips.any(|vip| self.links.facing(vip).is_some_and(|facing| facing.index == link.index))
        };
        let mut uplinks: Vec<&Link> = Vec::new();
        let main = self.main_links(node).filter(|link| link.mac.is_some() || link.is_raw);
        for link in main.chain(self.links.iter().filter(faces_a_vip)) {
            if !uplinks.iter().any(|known| known.index == link.index) {
                uplinks.push(link);
            }
        }
        // Linux answers ARP on every link in the subnet, so clients may come in by any of them.
        let is_second = |link: &&Link| {
            let is_joined = |first: &&Link| {
                first.mac.is_some()
                    && link.addresses.iter().any(|own| is_routable(own) && first.subnet_of(own.addr()).is_some())
            };
            link.up && uplinks.iter().all(|known| known.index != link.index) && uplinks.iter().any(is_joined)
        };
        let second: Vec<_> = self.links.iter().filter(|link| link.mac.is_some()).filter(is_second).collect();
        uplinks.extend(second);
        uplinks.sort_by_key(|link| link.mac.is_none());
        uplinks
    }

    fn describe_uplink(&self, link: &Link) -> Uplink {
        let routable = link.addresses.iter().filter(|own| is_routable(own));
        Uplink {
            name: link.name.clone(),
            mac: link.mac.map(|mac| mac.to_string()).unwrap_or_default(),
            port_macs: link.port_macs.iter().map(Mac::to_string).collect(),
            addresses: routable.take(MAX_ADDRESSES).map(IpNet::to_string).collect(),
            problem: self.failed_links.get(&link.index).map(|cause| format!("on {}: {cause}", link.name)),
            no_egress_hook: self.without_egress_hook.contains(&link.index),
            preceded_by: self.preceding_programs.get(&link.index).cloned(),
            ipv4: self.describe_routes(link, Family::V4),
            ipv6: self.describe_routes(link, Family::V6),
        }
    }

    fn describe_routes(&self, link: &Link, family: Family) -> Reach {
        let mut defaults = self.links.iter().filter(|other| other.default_for.contains(&family));
        let with = |wanted| {
            let paths = self.verdicts.iter().filter(|(path, _)| path.link == link.name && path.family == family);
            paths.filter(|(_, verdict)| **verdict == wanted).map(|(path, _)| path.node.clone()).collect()
        };
        let [direct, tracked, stateful, filtered, unanswered] = Verdict::OF_DIRECT.map(with);
        Reach {
            direct,
            tracked,
            stateful,
            filtered,
            unanswered,
            replies_here: defaults.all(|other| other.index == link.index),
            routed_elsewhere: self.routed_elsewhere.get(&(link.index, family)).copied(),
            ..Reach::default()
        }
    }
}
