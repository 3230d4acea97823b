//! The agent's figures.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;
use std::time::Duration;

use moorlb_agent::{Counters, Dropped, PathCounters};
use moorlb_api::bgp::PeeringReport;
use moorlb_api::firewall::FirewallReport;
use moorlb_api::l2::{Holding, L2Report, MoveReason};
use moorlb_api::report::NodeReportStatus;
use moorlb_api::steer::ServiceTraffic;
use moorlb_cluster as cluster;
use moorlb_plan::topology::failures_in;

use crate::metrics::{Access, Metrics, Part, Samples, catalog};

pub(super) struct Figures {
    pub(super) part: Part,
    pub(super) access: Access,
    node: String,
    takeovers: Takeovers,
}

struct Takeovers {
    /// Unix seconds. What came before is an earlier agent's to count.
    started: i64,
    held: HashSet<IpAddr>,
    by_reason: BTreeMap<String, u64>,
}

impl Figures {
    pub(super) fn new(metrics: &Metrics, node: &str) -> Self {
        Self {
            part: metrics.part(&catalog::AGENT_SYNC),
            access: metrics.access.clone(),
            node: node.to_owned(),
            takeovers: Takeovers::new(cluster::now()),
        }
    }

    pub(super) fn in_sync(&self, took: Duration) {
        self.part.ready();
        self.part.synced_in(took);
    }

    pub(super) fn publish(
        &mut self,
        report: &NodeReportStatus,
        frontends: usize,
        counters: &Counters,
        dropped: &Dropped,
    ) {
        let node = self.node.as_str();
        self.part.publish(|samples| {
            samples.set(&catalog::FRONTENDS, &[node], frontends);
            self.takeovers.observe(report.l2.as_ref().map_or(&[], |l2| &l2.holdings[..]));
            for (reason, count) in &self.takeovers.by_reason {
                samples.set(&catalog::TAKEOVERS, &[node, reason], *count);
            }
            report.firewall.iter().for_each(|report| firewall(samples, node, report));
            report.l2.iter().for_each(|l2| addresses(samples, node, l2));
            report.bgp.iter().flat_map(|bgp| &bgp.peerings).for_each(|one| peering(samples, node, one));
            for (endpoint, failure) in report.endpoints.iter().flat_map(failures_in) {
                samples.set(&catalog::ENDPOINT_FAILING, &[node, &endpoint.to_string(), failure.as_str()], 1);
            }
            report.vpn_links.iter().for_each(|link| samples.set(&catalog::VPN_LINK, &[node, link], 1));
            if let Some(fill) = counters.flow_table_fill {
                samples.set_ratio(&catalog::FLOW_TABLE_FILL, &[node], fill);
                paths(samples, node, &counters.paths);
            }
            for (reason, packets) in dropped.iter().chain(&counters.dropped) {
                samples.set(&catalog::DROPPED, &[node, reason], *packets);
            }
            counters.traffic.iter().for_each(|service| traffic(samples, node, service));
        });
    }
}

impl Takeovers {
    fn new(started: i64) -> Self {
        // Prometheus sees no increase in a series that appears with the value 1.
        let failovers = [MoveReason::HolderLost, MoveReason::HolderStalled];
        Self { started, held: HashSet::new(), by_reason: failovers.map(|reason| (reason.to_string(), 0)).into() }
    }

    fn observe(&mut self, holdings: &[Holding]) {
        let before = std::mem::replace(&mut self.held, holdings.iter().map(|holding| holding.address).collect());
        for holding in holdings.iter().filter(|holding| !before.contains(&holding.address)) {
            let is_recent = holding.since.as_ref().is_some_and(|since| since.0.as_second() >= self.started);
            if is_recent && holding.previous.is_some() {
                *self.by_reason.entry(holding.reason.clone()).or_default() += 1;
            }
        }
    }
}

fn paths(samples: &mut Samples, node: &str, paths: &PathCounters) {
    for (kind @ (is_tunnel, verdict), count) in &paths.verdicts {
        let name = format!("{verdict:?}");
        samples.set(if *is_tunnel { &catalog::TUNNELS } else { &catalog::PATHS }, &[node, &name], *count);
        if !verdict.is_flawless() {
            let family = if *is_tunnel { &catalog::TUNNEL_FAILURES } else { &catalog::PATH_FAILURES };
            samples.set(family, &[node, &name], paths.probing.failures.get(kind).copied().unwrap_or_default());
        }
    }
    samples.set(&catalog::PATH_PROBES, &[node], paths.probing.probes);
    samples.set(&catalog::PATH_TRIGGERS, &[node], paths.probing.triggered);
    samples.set(&catalog::PATH_OPENED, &[node], paths.opened);
    samples.set(&catalog::PATH_COMPLETED, &[node], paths.completed);
    samples.set(&catalog::PATH_STRAYED, &[node], paths.strayed);
}

/// Several chains can say the same.
fn firewall(samples: &mut Samples, node: &str, report: &FirewallReport) {
    for (family, state) in report.rules.iter().map(|rule| (&rule.family, &rule.state)).collect::<BTreeSet<_>>() {
        samples.set(&catalog::FIREWALL_RULE, &[node, family, state], 1);
    }
    for (family, traffic) in report.closed.iter().map(|one| (&one.family, &one.traffic)).collect::<BTreeSet<_>>() {
        samples.set(&catalog::FIREWALL_CLOSED, &[node, family, traffic], 1);
    }
}

fn addresses(samples: &mut Samples, node: &str, report: &L2Report) {
    for holding in report.holdings.iter() {
        samples.set(&catalog::HOLDER, &[node, &holding.address.to_string()], 1);
        if holding.unanswered_by.is_some() {
            samples.set(&catalog::FILTERED, &[node, &holding.address.to_string()], 1);
        }
    }
    for conflict in &report.conflicts {
        samples.set(&catalog::CONFLICT, &[node, &conflict.address.to_string()], 1);
    }
}

fn peering(samples: &mut Samples, node: &str, peering: &PeeringReport) {
    let labels = [node, &peering.peer];
    samples.set(&catalog::PEERING_UP, &labels, peering.is_established());
    samples.set(&catalog::PREFIXES, &labels, peering.prefixes);
    if let Some(state) = &peering.bfd {
        samples.set(&catalog::BFD_UP, &labels, state == "Up");
        samples.set(&catalog::BFD_FAILURES, &labels, peering.bfd_failures);
    }
    if let Some(error) = peering.last_error.as_ref().filter(|_| !peering.is_established()) {
        samples.set(&catalog::PEERING_ERROR, &[node, &peering.peer, &error.reason], 1);
    }
    let (delivered, refused, unanswered) = (peering.route_checks.as_ref())
        .map_or((0, 0, 0), |checks| (checks.delivered, checks.refused.count, checks.unanswered.count));
    for (result, count) in [("delivered", delivered), ("refused", refused), ("unanswered", unanswered)] {
        samples.set(&catalog::CHECKED_PREFIXES, &[node, &peering.peer, result], count);
    }
}

fn traffic(samples: &mut Samples, node: &str, traffic: &ServiceTraffic) {
    let (namespace, name) = traffic.service.split_once('/').unwrap_or_default();
    let labels = [node, namespace, name];
    samples.set(&catalog::CONNECTIONS, &labels, traffic.connections);
    samples.set(&catalog::PACKETS, &labels, traffic.packets);
    samples.set(&catalog::BYTES, &labels, traffic.bytes);
}
