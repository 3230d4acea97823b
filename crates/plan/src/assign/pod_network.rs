//! Whether the nat path reaches a Service's pods from the nodes that its traffic enters by.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use moorlb_api::Reason;
use moorlb_net::rules::Path;
use moorlb_net::{Family, Port, Protocol};

use super::{Context, Decision, firewalls};
use crate::endpoints::Target;
use crate::model::{Assignment, Key, Service};
use crate::path::{Arrival, Policy};
use crate::{health, text};

/// By endpoint address: each node that does not reach it, with the port that it has tried.
type Unreached<'a> = BTreeMap<IpAddr, Vec<(&'a str, u16)>>;

pub(super) fn review(context: &Context<'_>, decisions: &mut BTreeMap<Key, Decision>) {
    let snapshot = context.inputs.snapshot;
    let mut unreached = Unreached::new();
    for (node, report) in &snapshot.reports {
        for port in report.endpoints.iter().flat_map(|endpoints| &endpoints.unreached) {
            unreached.entry(port.ip()).or_default().push((node, port.port()));
        }
    }
    for (key, decision) in decisions.iter_mut().filter(|(_, one)| !unreached.is_empty() && one.reason.is_ready()) {
        let Some(service) = snapshot.services.get(key).filter(|service| !service.request.unchecked) else { continue };
        let gaps = gaps(context, service, &decision.assignment, &unreached);
        let ends = gaps.iter().flat_map(|(entry, target)| [Some(*entry), target.endpoint.node.as_deref()]).flatten();
        firewalls::blame(ends.flat_map(|node| closed_tunnels(context, node)).collect(), decision);
        if decision.reason.is_ready() && !gaps.is_empty() {
            let describe = |target: &Target<'_>| {
                let (pod, node) = (target.endpoint.identity(), target.endpoint.node.as_deref().unwrap_or_default());
                format!("{pod} on {node} does not answer over the pod network")
            };
            let causes: BTreeSet<_> = gaps.iter().map(|(entry, target)| (*entry, describe(target))).collect();
            decision.reason = Reason::PodsUnreachable;
            decision.message = format!(
                "Connections that enter at some nodes are lost. {} See that the pod's node is up, and that every \
                 firewall between the nodes lets the pod network pass: flannel uses UDP/8472, and Calico UDP/4789 or \
                 IP protocol 4. Under nat, a NetworkPolicy must admit the nodes' addresses. {}",
                text::by_cause(causes),
                decision.message
            );
        }
    }
}

/// Each entry node that sends to an endpoint by nat and does not reach it, though the endpoint's own node does.
fn gaps<'a>(
    context: &Context<'a>,
    service: &'a Service,
    assignment: &Assignment,
    unreached: &Unreached<'a>,
) -> Vec<(&'a str, Target<'a>)> {
    let mut gaps = Vec::new();
    for group in context.endpoints.groups(service).iter().filter(|_| !assignment.delegated) {
        let targets = Family::BOTH.into_iter().flat_map(|family| group.targets(family));
        for target in targets.filter(|target| target.endpoint.serves()) {
            for &(node, tried) in unreached.get(&target.address.ip()).into_iter().flatten() {
                let mut ports = health::tcp_ports(group).map(|(_, number)| target.at(number));
                let port = ports.find(|port| port.address.port() == tried);
                gaps.extend(port.filter(|port| health::passes(context.topology, port)).map(|port| (node, port)));
            }
        }
    }
    if gaps.is_empty() {
        return gaps;
    }
    let entries = context.entries.of(service, assignment);
    let policy = Policy::of(context.entries.view, service, assignment);
    let protocols = service.wanted_ports().protocols();
    gaps.retain(|(node, target)| {
        let mut here = entries.iter().filter(|(host, at)| host.name() == *node && Family::of(*at) == target.family());
        here.any(|&(host, address)| {
            let mut arrivals = protocols.iter().map(|one| Arrival::new(context.topology, policy, host, address, *one));
            arrivals.any(|arrival| arrival.choose(target.endpoint.node.as_deref()).path == Some(Path::Nat))
        })
    });
    gaps
}

/// A closed port proves nothing by itself, since a pod network may use its tunnel for other subnets only.
fn closed_tunnels<'a>(context: &Context<'a>, node: &'a str) -> impl Iterator<Item = (&'a str, String)> + use<'a> {
    let report = context.inputs.snapshot.reports.get(node).and_then(|report| report.firewall.as_ref());
    report.into_iter().flat_map(|report| &report.closed).flat_map(move |closed| {
        closed.tunnel_ports.iter().map(move |&number| {
            let port = Port { protocol: Protocol::Udp, number };
            (node, firewalls::with_remedy(&format!("the pod network's port {port} is closed"), closed, port.into()))
        })
    })
}
