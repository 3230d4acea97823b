//! Make before break: an old address serves until the new one does, and then until its connections have ended.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;

use moorlb_api::Reason;
use moorlb_net::Family;

use super::{Context, Decision};
use crate::eligibility::not_serving;
use crate::model::{Assignment, Ingress, Key, Leaving, Service};
use crate::text;

/// Long enough for every agent to have said whether it has connections.
const SHORTEST_DRAIN_SECONDS: i64 = 5;
/// The DHCP server may soon give the address to another host.
const AFTER_A_REFUSAL_SECONDS: i64 = 30;
const MOST_PARTS: usize = 2;

/// Adds to the new record whatever of `had` it lacks.
pub(super) fn begin(context: &Context<'_>, service: &Service, mut had: Assignment, new: &mut Assignment) {
    new.leaving.clear();
    // What another load balancer gave it has never been checked.
    if new.is_empty() || service.status.assignment.is_none() {
        return;
    }
    let mut parts = std::mem::take(&mut had.leaving);
    (had.former, had.provisional_until, had.yields_until) = (Vec::new(), None, None);
    parts.push(Leaving { held: had, ..Leaving::default() });
    for Leaving { held, deadline, .. } in &mut parts {
        let is_replaced = |old: IpAddr| {
            new.is_on_nodes()
                || new.lease.is_some()
                || new.addresses.iter().any(|one| Family::of(*one) == Family::of(old))
        };
        let probing = std::mem::take(&mut held.probing);
        held.addresses.retain(|old| {
            !probing.contains(old)
                && !new.addresses.contains(old)
                && (is_replaced(*old) || !service.request.release.contains(old))
        });
        if new.is_on_nodes() {
            held.shares.clear();
        }
        let continued = held.lease.take_if(|old| new.lease.as_ref().is_some_and(|new| new.mac == old.mac));
        if let Some(old) = continued.and_then(|lease| lease.address()).map(IpAddr::from) {
            held.addresses.retain(|address| *address != old || new.addresses.iter().any(IpAddr::is_ipv4));
            *deadline = held.addresses.contains(&old).then_some(context.inputs.now + AFTER_A_REFUSAL_SECONDS);
        }
    }
    parts.retain(|part| part.held.has_addresses());
    new.leaving = parts.split_off(parts.len().saturating_sub(MOST_PARTS));
}

/// Lists the old addresses while the new ones do not serve, and ends each drain. Returns whether any waits for a time.
pub(super) fn review(context: &Context<'_>, decisions: &mut BTreeMap<Key, Decision>) -> bool {
    let (snapshot, now) = (context.inputs.snapshot, context.inputs.now);
    let reports = snapshot.reports.iter().filter(|(node, _)| snapshot.agents.contains_key(*node));
    let busy: HashSet<_> = reports.flat_map(|(_, report)| &report.draining).map(String::as_str).collect();
    let timeout = i64::from(context.inputs.settings.drain_timeout);
    let mut is_timed = false;
    for (key, decision) in decisions.iter_mut().filter(|(_, one)| !one.assignment.leaving.is_empty()) {
        let Some(service) = snapshot.services.get(key) else { continue };
        let serves = new_addresses_serve(decision);
        let drain = if busy.contains(key.as_str()) { timeout } else { timeout.min(SHORTEST_DRAIN_SECONDS) };
        decision.assignment.leaving.retain_mut(|part| {
            part.since = serves.then(|| part.since.unwrap_or(now));
            part.deadline.is_none_or(|end| now < end) && part.since.is_none_or(|since| now < since + drain)
        });
        let Some(latest) = decision.assignment.leaving.last().cloned() else { continue };
        is_timed |= serves || decision.assignment.leaving.iter().any(|part| part.deadline.is_some());
        if serves {
            let old = decision.assignment.leaving.iter().flat_map(|part| listed(context, service, &part.held));
            let old = text::some(old);
            decision.note(&format!("It still answers on {old} until its connections end, for {timeout} s at most."));
        } else {
            list_instead(context, service, &latest.held, decision);
        }
    }
    is_timed
}

fn new_addresses_serve(Decision { assignment, ingress, reason, .. }: &Decision) -> bool {
    use Reason::{AddressConflict, AddressFiltered, NoEligibleNodes, NotAnnounced};
    !ingress.addresses.is_empty()
        && assignment.probing.is_empty()
        && assignment.lease.as_ref().is_none_or(|lease| lease.address().is_some())
        && !matches!(reason, AddressConflict | AddressFiltered | NoEligibleNodes | NotAnnounced)
}

/// Whoever forwarded for the old addresses goes on doing so.
fn list_instead(context: &Context<'_>, service: &Service, old: &Assignment, decision: &mut Decision) {
    let record = &mut decision.assignment;
    (record.delegated, record.masqueraded) = (old.delegated, old.masqueraded);
    let mut addresses = listed(context, service, old);
    let kept = text::some(&addresses);
    let is_old_family = |address: &IpAddr| old.addresses.iter().any(|one| Family::of(*one) == Family::of(*address));
    let unchanged = record.confirmed().filter(|address| {
        service.status.ingress.addresses.contains(address) && (!is_old_family(address) || !record.probing.is_empty())
    });
    addresses.extend(unchanged);
    addresses.sort_by_key(|address| service.families.iter().position(|family| *family == Family::of(*address)));
    let working = if old.is_on_nodes() { service.wanted_ports() } else { old.ports.clone() };
    decision.ingress = Ingress::new(service, addresses, context.ip_mode(record), &working);
    if !kept.is_empty() {
        decision.note(&format!("Meanwhile it goes on serving on {kept}."));
    }
}

/// A node is listed only if the Service has all its ports there.
fn listed(context: &Context<'_>, service: &Service, old: &Assignment) -> Vec<IpAddr> {
    let wanted = service.wanted_ports();
    let whole = old.nodes().filter(|(_, ports)| wanted.difference(ports).is_empty());
    let hosts = whole.filter_map(|(name, _)| context.topology.host(name));
    let serving = hosts.filter(|host| not_serving(&host.node, context.inputs.snapshot).is_none());
    let on_nodes: BTreeSet<_> = serving.flat_map(|host| host.published(service, &old.only)).collect();
    old.addresses.iter().copied().chain(on_nodes).collect()
}
