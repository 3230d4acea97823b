//! Puts the node's report together. Figures that change all the time are held back, since every agent reads it.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use moorlb_announce::Time;
use moorlb_api::bgp::{BgpReport, PeeringReport};
use moorlb_api::l2::{L2Report, LeaseReport};
use moorlb_api::report::{Finding, NodeReportStatus};
use moorlb_api::steer::{ServiceTraffic, SteerReport, Uplink};
use moorlb_net::{Listener, Protocol};
use moorlb_plan::Snapshot;
use moorlb_plan::node::{NodePlan, describe_listener};

use crate::link_findings;
use crate::message::{Counters, HostFacts, L2Facts};
use crate::timer::Timer;

/// Keeps the report small on a host with thousands of sockets. Ports that Services want are always reported.
const MOST_IDLE_LISTENERS: usize = 256;
/// A lookup's socket is gone by then. A range would otherwise lose a port, and its node, to each one.
const SETTLED_SOCKET: Duration = Duration::from_secs(3);
/// How many Services the report has counters for.
const MOST_COUNTED_SERVICES: usize = 256;
/// With more than ten nodes, each reports its counters less often: the cluster makes two such writes a second at most.
const TRAFFIC_PAUSE_PER_NODE: Duration = Duration::from_millis(500);
/// The least time between reports that differ only in their prefix counts and route checks.
const PREFIX_COUNT_PAUSE: Duration = Duration::from_secs(10);

/// The latest word of the agent's threads.
#[derive(Default)]
pub(crate) struct Status {
    pub(crate) host: Option<HostFacts>,
    /// Since when each UDP socket on an ephemeral port has been seen.
    fleeting: BTreeMap<Listener, Time>,
    pub(crate) l2: Option<L2Facts>,
    pub(crate) leases: Vec<LeaseReport>,
    pub(crate) return_path_error: Option<String>,
    /// Why the kernel has not made the tunnel.
    pub(crate) tunnel_fault: Option<String>,
    pub(crate) bgp: BgpReport,
    reported_bgp: BgpReport,
    bgp_pause: Timer,
    reported_traffic: Vec<ServiceTraffic>,
    traffic_pause: Timer,
}

impl Status {
    pub(crate) fn follow_host(&mut self, host: HostFacts, now: Time) {
        let is_fleeting = |Listener { port, .. }: &&Listener| {
            port.protocol == Protocol::Udp && host.ephemeral_ports.contains(&port.number)
        };
        let since = |listener: &Listener| (*listener, self.fleeting.get(listener).copied().unwrap_or(now));
        self.fleeting = host.listeners.iter().filter(is_fleeting).map(since).collect();
        self.host = Some(host);
    }

    /// Without the version, and without what is wrong with nftables.
    pub(crate) fn assemble(
        &mut self,
        snapshot: &Snapshot,
        plan: &NodePlan,
        counters: &Counters,
        now: Time,
    ) -> Option<NodeReportStatus> {
        self.follow_bgp(now);
        self.follow_traffic(counters, snapshot.nodes.len(), now);
        let (host, l2) = (self.host.as_ref()?, self.l2.as_ref()?);
        let mut steer = plan.steering().clone();
        if steer.problem.is_none() {
            steer.traffic.clone_from(&self.reported_traffic);
        }
        let mut status = host.set_up.clone();
        status.findings.extend(self.findings(&steer));
        status.findings.extend(link_findings::findings(plan.l2(), l2));
        Some(NodeReportStatus {
            listeners: self.worth_reporting(host, snapshot, now).into_iter().map(describe_listener).collect(),
            addresses: plan.addresses().clone(),
            unreachable: l2.unreachable.clone(),
            vpn_links: plan.vpn_links().to_vec(),
            l2: Some(L2Report {
                links: plan.l2().links.clone(),
                holdings: l2.holdings.clone(),
                conflicts: l2.conflicts.clone(),
                leases: self.leases.clone(),
                problem: l2.problem.clone(),
            }),
            bgp: Some(self.reported_bgp.clone()).filter(|report| !report.peerings.is_empty()),
            steer: Some(steer),
            ..status
        })
    }

    fn findings(&self, steer: &SteerReport) -> impl Iterator<Item = Finding> {
        let no_return_path = self.return_path_error.as_ref().map(|error| Finding {
            reason: "NoReturnPath".to_owned(),
            message: format!("Replies for a pool on a further link leave by the default route: {error}."),
            remedy: "Use a kernel with policy routing and nftables' inet family, and enough --link-mark-bits."
                .to_owned(),
        });
        let no_steering = |Uplink { name, problem, .. }: &Uplink| {
            Some(Finding {
                reason: "NoSteeringOnLink".to_owned(),
                message: format!("There is no direct return {}.", problem.as_ref()?),
                remedy: format!("See what else is on the link with: tc qdisc show dev {name}"),
            })
        };
        let no_tunnel = self.tunnel_fault.iter().map(|cause| Finding {
            reason: "NoTunnel".to_owned(),
            message: format!("Services that would take the tunnel get nat: {cause}."),
            remedy: "See that the kernel has VXLAN and policy routing, and that --tunnel-port is free on every node."
                .to_owned(),
        });
        no_return_path.into_iter().chain(no_tunnel).chain(steer.links.iter().filter_map(no_steering))
    }

    fn follow_bgp(&mut self, now: Time) {
        let uncounted = |report: &BgpReport| -> Vec<_> {
            let essentials = |peering: &PeeringReport| {
                let is_refused = peering.route_checks.as_ref().is_some_and(|checks| checks.refused.count > 0);
                (is_refused, PeeringReport { prefixes: 0, route_checks: None, ..peering.clone() })
            };
            report.peerings.iter().map(essentials).collect()
        };
        if self.bgp != self.reported_bgp
            && (self.bgp_pause.is_due(now) || uncounted(&self.bgp) != uncounted(&self.reported_bgp))
        {
            self.reported_bgp = self.bgp.clone();
            self.bgp_pause = Timer::at(now + PREFIX_COUNT_PAUSE);
        }
    }

    fn follow_traffic(&mut self, counters: &Counters, nodes: usize, now: Time) {
        let has_counted = counters.flow_table_fill.is_some();
        if has_counted && self.traffic_pause.fires(now, TRAFFIC_PAUSE_PER_NODE * nodes.max(10) as u32) {
            self.reported_traffic.clone_from(&counters.traffic);
            self.reported_traffic.sort_by_key(|traffic| std::cmp::Reverse(traffic.packets));
            self.reported_traffic.truncate(MOST_COUNTED_SERVICES);
        }
    }

    /// A process on loopback keeps its port there, which costs no Service a node.
    fn worth_reporting<'h>(&self, host: &'h HostFacts, snapshot: &Snapshot, now: Time) -> Vec<&'h Listener> {
        let reachable = host.listeners.iter().filter(|listener| !listener.address.is_loopback());
        // Every DNS lookup opens a fleeting one, and must not cost an API write.
        let (mut others, mut reported): (Vec<&Listener>, Vec<_>) =
            reachable.partition(|listener| self.fleeting.contains_key(listener));
        others.extend(reported.drain(reported.len().min(MOST_IDLE_LISTENERS)..));
        if !others.is_empty() {
            let services = || snapshot.services.values();
            let ports: HashSet<_> = services().flat_map(|service| &service.ports).map(|port| port.port).collect();
            let ranges: Vec<_> = services().flat_map(|service| &service.request.port_ranges).collect();
            let is_settled =
                |listener: &Listener| self.fleeting.get(listener).is_none_or(|since| *since + SETTLED_SOCKET <= now);
            let (wanted, others): (Vec<&Listener>, Vec<_>) =
                others.into_iter().partition(|one| ports.contains(&one.port));
            let in_ranges =
                others.into_iter().filter(|one| is_settled(one) && ranges.iter().any(|r| r.contains(one.port)));
            reported.extend(wanted.into_iter().chain(in_ranges.take(MOST_IDLE_LISTENERS)));
            reported.sort();
        }
        reported
    }
}
