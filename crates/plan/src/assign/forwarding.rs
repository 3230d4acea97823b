//! Says which mode a Service is forwarded in.

use std::collections::BTreeSet;

use moorlb_api::Reason;
use moorlb_api::firewall::Closed;
use moorlb_net::rules::Path;
use moorlb_net::{Port, PortRange, Protocol};

use super::{Context, Decision, firewalls};
use crate::firewall::Traffic;
use crate::mode::Summary;
use crate::model::Service;
use crate::text;

pub(super) fn review<'a>(context: &Context<'a>, service: &'a Service, decision: &mut Decision) {
    let Some(summary) = Summary::of(&context.entries, service, &decision.assignment) else { return };
    let mut message = summary.message();
    let closed: BTreeSet<_> = summary.blocked_tunnels().into_iter().flat_map(|end| closed_port(context, end)).collect();
    if !closed.is_empty() {
        message = format!("{message} {}", text::by_cause(closed));
    }
    if let Some(path) = summary.falls_short().filter(|_| decision.reason.is_ready()) {
        decision.reason = match path {
            _ if summary.is_probing() => Reason::Probing,
            Path::Tunnel => Reason::TunnelUnavailable,
            _ => Reason::DirectUnavailable,
        };
        decision.message = format!("{message} {}", decision.message);
    } else if decision.reason != Reason::NoEligibleNodes {
        decision.note(&message);
    }
    if summary.meets_source_checks() && !decision.assignment.addresses.is_empty() && decision.reason.is_ready() {
        decision.note("No client gets an answer unless those checks admit the Service's own addresses.");
    }
}

/// The command that opens the tunnel's port, if it is the node's own firewall that closes it.
fn closed_port<'a>(context: &Context<'a>, (node, number): (&'a str, u16)) -> Vec<(&'a str, String)> {
    let port = Port { protocol: Protocol::Udp, number };
    let is_shut = |closed: &&Closed| {
        let mut open = closed.except.iter().filter_map(|range| range.parse::<PortRange>().ok());
        closed.traffic == Traffic::ToHost.name() && !open.any(|range| range.contains(port))
    };
    let report = context.inputs.snapshot.reports.get(node).and_then(|report| report.firewall.as_ref());
    // The first is IPv4's, which the tunnel prefers.
    let closed = report.into_iter().flat_map(|report| &report.closed).find(is_shut);
    Vec::from_iter(
        closed.map(|closed| (node, firewalls::with_remedy(&format!("{port} is closed"), closed, port.into()))),
    )
}
