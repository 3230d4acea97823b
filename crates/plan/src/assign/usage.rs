//! Each pool's status.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use moorlb_api::names::NODES_POOL;
use moorlb_api::pool::Usage;
use moorlb_net::Family;

use super::{Context, Decision};
use crate::model::Key;
use crate::pools::CheckedPool;
use crate::text;

const MOST_COUNTED: u128 = (1 << 53) - 1;

#[derive(Clone, Debug, PartialEq)]
pub struct PoolVerdict {
    pub ready: bool,
    pub reason: &'static str,
    pub message: String,
    pub ipv4: Usage,
    pub ipv6: Usage,
}

pub(super) fn verdicts(context: &Context<'_>, decisions: &BTreeMap<Key, Decision>) -> BTreeMap<String, PoolVerdict> {
    let mut used: HashMap<&str, BTreeSet<IpAddr>> = HashMap::new();
    for Decision { assignment, ingress, .. } in decisions.values() {
        let addresses = if assignment.is_on_nodes() { &ingress.addresses } else { &assignment.addresses };
        used.entry(&assignment.pool).or_default().extend(addresses);
    }
    let verdict = |pool: &CheckedPool<'_>| verdict(context, pool, &used.remove(pool.name).unwrap_or_default());
    context.pools.all().map(|pool| pool.name.to_owned()).zip(context.pools.all().map(verdict)).collect()
}

fn verdict(context: &Context<'_>, pool: &CheckedPool<'_>, used: &BTreeSet<IpAddr>) -> PoolVerdict {
    let usage = |family| {
        let of_family = |address: &IpAddr| Family::of(*address) == family;
        let taken = used.iter().copied().chain(context.topology.node_addresses());
        let taken = taken.filter(|address| of_family(address) && pool.contains(*address) && !pool.skips(*address));
        let free = match pool.name == NODES_POOL || pool.fault.is_some() {
            true => 0,
            false => pool.size(family).saturating_sub(taken.count() as u128).min(MOST_COUNTED),
        };
        Usage { used: used.iter().filter(|address| of_family(address)).count() as i64, free: free as i64 }
    };
    let strays = text::some(used.iter().filter(|address| !pool.contains(**address)));
    let (reason, message) = match &pool.fault {
        Some(fault) => (fault.reason, fault.message.clone()),
        None if pool.name == NODES_POOL => ("Valid", "Restricts the use of the nodes' own addresses.".to_owned()),
        None if strays.is_empty() => ("Valid", "Hands out addresses.".to_owned()),
        None => ("Valid", format!("Hands out addresses. Services still use {strays}, which it no longer has.")),
    };
    PoolVerdict { ready: pool.fault.is_none(), reason, message, ipv4: usage(Family::V4), ipv6: usage(Family::V6) }
}
