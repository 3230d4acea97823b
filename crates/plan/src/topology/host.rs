//! One node, with what its agent reports.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use moorlb_api::endpoint::EndpointReport;
use moorlb_api::report::{Finding, HostListener, NodeReportStatus};
use moorlb_net::endpoint::{Failure, Failures};
use moorlb_net::{Family, Listener, NodeId, Port};

use super::checks::failures_in;
use super::lan::LanLink;
use super::uplink::{Steering, Uplink};
use crate::model::{Node, Service};

#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    pub node: Node,
    pub id: NodeId,
    /// The links that it can announce on, or why it cannot.
    pub(crate) lan: Result<Vec<LanLink>, String>,
    /// `None` until its agent has reported.
    pub(crate) steering: Option<Steering>,
    /// Clients may arrive by a link from which it can only route them on.
    pub(crate) has_vpn: bool,
    /// Those of its findings that say that it forwards nothing of a family.
    missing_families: Vec<Finding>,
    /// Sorted. Host processes keep their ports, also before the controller has heard of them.
    pub(crate) listeners: Vec<Listener>,
    /// Nodes that fail its health check, although the API may still list their pods as ready.
    pub(crate) unreachable: BTreeSet<NodeId>,
    /// Its own endpoints that fail the health check. `None` if no agent checks them.
    pub(crate) failures: Option<Failures>,
}

/// A node's finding that it forwards nothing of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MissingFamily<'a>(&'a Finding);

impl Host {
    pub(crate) fn new(node: &Node, report: Option<&NodeReportStatus>) -> Self {
        let none = NodeReportStatus::default();
        let report = report.unwrap_or(&none);
        let is_about_a_family =
            |finding: &&Finding| Family::BOTH.map(MissingFamily::reason).contains(&&*finding.reason);
        let mut listeners: Vec<_> = report.listeners.iter().filter_map(listener).collect();
        listeners.sort();
        Self {
            node: node.clone(),
            id: NodeId::of(&node.name),
            lan: LanLink::all_of(report),
            steering: report.steer.as_ref().map(Steering::parse),
            has_vpn: !report.vpn_links.is_empty(),
            missing_families: report.findings.iter().filter(is_about_a_family).cloned().collect(),
            listeners,
            unreachable: report.unreachable.iter().map(|name| NodeId::of(name)).collect(),
            failures: report.endpoints.as_ref().map(own_failures),
        }
    }

    /// With what the agent last reported, except for verdicts on endpoints, which nobody could take back.
    pub(crate) fn with_node(&self, node: Node) -> Self {
        Self { node, failures: None, ..self.clone() }
    }

    pub fn name(&self) -> &str {
        &self.node.name
    }

    pub(crate) fn lan_links(&self) -> &[LanLink] {
        self.lan.as_deref().unwrap_or_default()
    }

    /// Those with Ethernet come first, and of them the one with the node's address.
    pub(crate) fn uplinks(&self) -> &[Uplink] {
        self.steering.as_ref().map_or(&[], |steering| &steering.uplinks)
    }

    pub(crate) fn forbids_probes(&self) -> bool {
        self.steering.as_ref().is_some_and(|steering| steering.probes_off)
    }

    pub(crate) fn missing_family(&self, family: Family) -> Option<MissingFamily<'_>> {
        let mut findings = self.missing_families.iter();
        findings.find(|finding| finding.reason == MissingFamily::reason(family)).map(MissingFamily)
    }

    /// The node's addresses for a Service's status: one of each of its families that the node can forward.
    pub(crate) fn published(&self, service: &Service) -> impl Iterator<Item = IpAddr> {
        let forwarded = service.families.iter().filter(|family| self.missing_family(**family).is_none());
        forwarded.filter_map(|family| self.node.published(*family))
    }

    /// The node's addresses on which a Service would take its ports.
    pub(crate) fn addresses_for(&self, service: &Service) -> impl Iterator<Item = IpAddr> {
        self.node.addresses().filter(|address| service.families.contains(&Family::of(*address)))
    }

    pub(crate) fn listens(&self, address: IpAddr, port: Port) -> bool {
        let first = self.listeners.partition_point(|listener| listener.port < port);
        let mut on_port = self.listeners[first..].iter().take_while(|listener| listener.port == port);
        on_port.any(|listener| listener.covers(address))
    }

    /// Whether the two are alike in all that decides who may announce an address.
    pub(crate) fn announces_like(&self, other: &Self) -> bool {
        self.node == other.node
            && self.lan == other.lan
            && self.has_vpn == other.has_vpn
            && self.missing_families == other.missing_families
    }
}

fn own_failures(report: &EndpointReport) -> Failures {
    failures_in(report).into_iter().filter(|(_, failure)| *failure != Failure::Unreached).collect()
}

fn listener(reported: &HostListener) -> Option<Listener> {
    let port = Port { protocol: reported.protocol.parse().ok()?, number: reported.port };
    Some(Listener { port, address: reported.address })
}

impl MissingFamily<'_> {
    pub fn reason(family: Family) -> &'static str {
        if family == Family::V4 { Finding::NO_IPV4 } else { Finding::NO_IPV6 }
    }
}

impl fmt::Display for MissingFamily<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.0.message, self.0.remedy.trim_end_matches('.'))
    }
}
