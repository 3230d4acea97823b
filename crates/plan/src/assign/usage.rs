//! Each pool's status.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use ipnet::Ipv6Net;
use moorlb_api::names::NODES_POOL;
use moorlb_api::pool::Usage;
use moorlb_net::Family;

use super::{Context, Decision, free, prefix};
use crate::model::Key;
use crate::pools::CheckedPool;
use crate::text;

const VALID: &str = "Valid";
const MOST_COUNTED: u128 = (1 << 53) - 1;

#[derive(Clone, Debug, PartialEq)]
pub struct PoolVerdict {
    pub ready: bool,
    pub reason: &'static str,
    pub message: String,
    pub ipv4: Usage,
    pub ipv6: Usage,
    pub prefix: Option<Ipv6Net>,
    /// Only the DHCP server knows how many IPv4 addresses are free.
    pub is_leased: bool,
}

pub(super) fn verdicts(context: &Context<'_>, decisions: &BTreeMap<Key, Decision>) -> BTreeMap<String, PoolVerdict> {
    let mut used: HashMap<&str, BTreeSet<IpAddr>> = HashMap::new();
    for Decision { assignment, ingress, .. } in decisions.values() {
        let addresses = if assignment.is_on_nodes() { &ingress.addresses } else { &assignment.addresses };
        used.entry(assignment.pool_name()).or_default().extend(addresses);
    }
    let verdict = |pool: &CheckedPool<'_>| verdict(context, pool, &used.remove(pool.name).unwrap_or_default());
    context.pools.all().map(|pool| pool.name.to_owned()).zip(context.pools.all().map(verdict)).collect()
}

fn verdict(context: &Context<'_>, pool: &CheckedPool<'_>, used: &BTreeSet<IpAddr>) -> PoolVerdict {
    let usage = |family| {
        let of_family = |address: &IpAddr| Family::of(*address) == family;
        let ends = context.topology.subnet_ends().iter().filter(|end| free::is_skipped(context, pool, **end));
        let taken = used.iter().chain(ends).copied().chain(context.topology.node_addresses());
        let taken = taken.filter(|address| of_family(address) && pool.contains(*address) && !pool.skips(*address));
        let taken: BTreeSet<_> = taken.collect();
        let free = match pool.name == NODES_POOL || pool.fault.is_some() {
            true => 0,
            false => pool.size(family).saturating_sub(taken.len() as u128).min(MOST_COUNTED),
        };
        Usage { used: used.iter().filter(|address| of_family(address)).count() as i64, free: free as i64 }
    };
    let is_leased = pool.spec.dhcp.is_some();
    let strays = text::some(used.iter().filter(|address| !pool.contains(**address) && !pool.is_dynamic()));
    let prefix = prefix::of_the_link(context, pool);
    let (reason, message) = match &pool.fault {
        Some(fault) => (fault.reason, fault.message.clone()),
        None if pool.name == NODES_POOL => (VALID, of_the_nodes(context, pool)),
        None if pool.spec.link_prefix.is_some() && prefix.is_none() => {
            ("NoPrefix", format!("No node reports an IPv6 prefix that it may use. {}", prefix::REMEDY))
        }
        None if is_leased => (VALID, "Leases addresses from the DHCP server.".to_owned()),
        None if strays.is_empty() => (VALID, "Hands out addresses.".to_owned()),
        None => (VALID, format!("Hands out addresses. Services still use {strays}, which it no longer has.")),
    };
    let [ipv4, ipv6] = Family::BOTH.map(usage);
    PoolVerdict { ready: reason == VALID, reason, message, ipv4, ipv6, prefix: prefix.or(pool.prefix), is_leased }
}

/// An entry that matches nothing is no fault, since a VPN's or keepalived's address may come later.
fn of_the_nodes(context: &Context<'_>, pool: &CheckedPool<'_>) -> String {
    let selected: Vec<_> = context.topology.selected_addresses().collect();
    let unmatched = pool.host_addresses.iter().filter(|range| !selected.iter().any(|own| range.contains(*own)));
    match text::some(unmatched) {
        none if none.is_empty() => "Governs the use of the nodes' own addresses.".to_owned(),
        some => format!("Governs the use of the nodes' own addresses. Of spec.hostAddresses, no node has {some}."),
    }
}
