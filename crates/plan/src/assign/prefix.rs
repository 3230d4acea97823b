//! Which IPv6 prefix a pool's link has.

use std::collections::BTreeMap;

use ipnet::Ipv6Net;
use moorlb_api::l2::L2Link;
use moorlb_api::selector::any_matches;

use super::Context;
use crate::pools::CheckedPool;

pub(super) const REMEDY: &str = "See that the router announces a /64, and that the nodes take an address from it. \
    Linux does so while forwarding only with the sysctl accept_ra=2.";

/// The newest prefix of most of the pool's nodes. A tie keeps the present one.
pub(super) fn of_the_link(context: &Context<'_>, pool: &CheckedPool<'_>) -> Option<Ipv6Net> {
    pool.spec.link_prefix.as_ref()?;
    let snapshot = context.inputs.snapshot;
    let entries = pool.spec.announce.iter().filter_map(|entry| entry.l2.as_ref());
    let named: Vec<_> = entries.flat_map(|entry| &entry.interfaces).collect();
    let is_meant = |link: &&L2Link| if named.is_empty() { link.primary } else { named.contains(&&link.name) };
    // While the provider is away, a router goes on announcing its unique local prefix. That is no substitute.
    let is_local = |prefix: &Ipv6Net| prefix.addr().is_unique_local();
    let stays_global = pool.prefix.is_some_and(|prefix| !is_local(&prefix));
    let mut votes = BTreeMap::<_, usize>::new();
    for node in snapshot.agents.keys().filter_map(|name| snapshot.nodes.get(name)) {
        let report = snapshot.reports.get(&node.name).filter(|_| any_matches(&pool.spec.node_selectors, &node.labels));
        let links = report.and_then(|report| report.l2.as_ref()).into_iter().flat_map(|l2| &l2.links).filter(is_meant);
        let prefixes = links.flat_map(|link| &link.prefixes).filter_map(|prefix| pool.admitted_prefix(prefix));
        if let Some(best) = prefixes.min_by_key(is_local).filter(|best| !(stays_global && is_local(best))) {
            *votes.entry(best).or_default() += 1;
        }
    }
    votes.into_iter().max_by_key(|(prefix, votes)| (*votes, Some(*prefix) == pool.prefix)).map(|(prefix, _)| prefix)
}
