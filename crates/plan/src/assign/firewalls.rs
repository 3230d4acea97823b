//! Whether a node's own firewall stops a Service's traffic on the paths that it takes.

use std::collections::{BTreeMap, BTreeSet};

use moorlb_api::Reason;
use moorlb_api::firewall::Closed;
use moorlb_net::rules::Path;
use moorlb_net::{Family, Port, PortRange};

use super::{Context, Decision};
use crate::endpoints::usable;
use crate::firewall::Traffic;
use crate::model::{Assignment, Key, Service};
use crate::path::{Arrival, Policy};
use crate::text;

const MOST_NAMED_PORTS: usize = 3;

/// Where pods are: their family, their node, and whether they are on the host's network.
type End<'a> = (Family, Option<&'a str>, bool);

pub(super) fn review(context: &Context<'_>, decisions: &mut BTreeMap<Key, Decision>) {
    let snapshot = context.inputs.snapshot;
    // Under such a CNI the packets may never meet the chains.
    let reports = snapshot.reports.iter().filter(|(_, report)| report.bypassing_cni.is_none());
    let closed: BTreeMap<_, _> = reports
        .filter_map(|(node, report)| Some((node.as_str(), &report.firewall.as_ref()?.closed[..])))
        .filter(|(_, closed)| !closed.is_empty())
        .collect();
    for (key, decision) in decisions.iter_mut().filter(|(_, one)| !closed.is_empty() && one.reason.is_ready()) {
        let Some(service) = snapshot.services.get(key) else { continue };
        blame(causes(context, service, &decision.assignment, &closed), decision);
    }
}

/// Makes the Service unready, if there is any cause. Each comes with its node.
pub(super) fn blame(causes: BTreeSet<(&str, String)>, decision: &mut Decision) {
    if !causes.is_empty() {
        decision.reason = Reason::FirewallBlocked;
        decision.message = format!(
            "A node's own firewall stops its traffic. {} Keep what you add with the firewall's saved rules. {}",
            text::by_cause(causes),
            decision.message
        );
    }
}

fn causes<'a>(
    context: &Context<'a>,
    service: &'a Service,
    assignment: &Assignment,
    closed: &BTreeMap<&str, &[Closed]>,
) -> BTreeSet<(&'a str, String)> {
    let mut ends = ends(context, service);
    // Most firewalls close only the host's own ports.
    let to_host = Traffic::ToHost.name();
    if closed.values().copied().flatten().all(|one| one.traffic == to_host) {
        ends.retain(|(_, _, is_host), _| *is_host);
    }
    let entries = if ends.is_empty() { Vec::new() } else { context.entries.of(service, assignment) };
    let policy = Policy::of(context.entries.view, service, assignment);
    let mut causes = BTreeSet::new();
    for (end @ (family, ..), ports) in ends {
        for protocol in ports.iter().map(|port| port.protocol).collect::<BTreeSet<_>>() {
            let of_family = entries.iter().filter(|(_, address)| Family::of(*address) == family);
            let crossings = of_family.flat_map(|&(entry, address)| {
                let path = Arrival::new(context.topology, policy, entry, address, protocol).choose(end.1).path;
                path.into_iter().flat_map(move |path| crossings(entry.name(), path, end))
            });
            for (node, traffic) in crossings.collect::<BTreeSet<_>>() {
                let applies = |one: &&Closed| {
                    (&one.traffic, &one.family) == (&traffic.name(), &family.to_string())
                        && !(assignment.delegated && one.admits_node_ports)
                };
                for one in closed.get(node).copied().unwrap_or_default().iter().filter(applies) {
                    let open: Vec<PortRange> = one.except.iter().filter_map(|range| range.parse().ok()).collect();
                    let wanted = ports.iter().filter(|ports| ports.protocol == protocol);
                    let shut = wanted.flat_map(|ports| ports.without(open.iter().copied())).take(MOST_NAMED_PORTS);
                    causes.extend(shut.map(|ports| (node, describe(one, traffic, ports))));
                }
            }
        }
    }
    causes
}

/// The firewalls that a connection meets, and as what.
fn crossings<'a>(entry: &'a str, path: Path, (_, node, is_host): End<'a>) -> impl Iterator<Item = (&'a str, Traffic)> {
    let is_relayed = path == Path::Nat;
    let last = match (is_host, is_relayed) {
        (true, _) => Traffic::ToHost,
        (false, true) => Traffic::FromOtherNodes,
        (false, false) => Traffic::ToOwnPods,
    };
    is_relayed.then_some((entry, Traffic::ToOtherNodes)).into_iter().chain(node.map(|node| (node, last)))
}

/// The target ports in use at each.
fn ends<'a>(context: &Context<'a>, service: &Service) -> BTreeMap<End<'a>, BTreeSet<PortRange>> {
    let mut ends: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for group in context.endpoints.groups(service) {
        let mut numbers = BTreeSet::new();
        for family in Family::BOTH {
            for target in usable(&group.targets(family), |target| target.endpoint) {
                let is_host = context.topology.owner(target.address.ip()).is_some();
                numbers.insert(((family, target.endpoint.node.as_deref(), is_host), target.address.port()));
            }
        }
        for (end, own) in numbers {
            let port = |&(port, common): &(Port, u16)| Port { number: if own == 0 { common } else { own }, ..port };
            ends.entry(end)
                .or_default()
                .extend(group.ports.iter().map(port).map(PortRange::from).chain(group.ranges.clone()));
        }
    }
    ends
}

fn describe(closed: &Closed, traffic: Traffic, port: PortRange) -> String {
    let what = match traffic {
        Traffic::ToHost => format!("{port} of a hostNetwork pod is closed"),
        Traffic::FromOtherNodes => "other nodes cannot reach its pods".to_owned(),
        Traffic::ToOwnPods | Traffic::ToOtherNodes => "its packets are not forwarded".to_owned(),
    };
    with_remedy(&what, closed, port)
}

pub(super) fn with_remedy(what: &str, closed: &Closed, port: PortRange) -> String {
    let protocol = port.protocol.as_str().to_lowercase();
    // iptables and ufw write a range with a colon.
    let between = if ["ip", "ufw"].iter().any(|program| closed.command.starts_with(program)) { ':' } else { '-' };
    let numbers =
        if port.first == port.last { port.first.to_string() } else { format!("{}{between}{}", port.first, port.last) };
    let command = closed.command.replace("{protocol}", &protocol).replace("{port}", &numbers);
    format!("{what}, because {}; run `{command}` there", closed.cause)
}
