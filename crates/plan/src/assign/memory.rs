//! Remembering who has had each address, so that a Service gets it back and a stranger gets it last.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use moorlb_api::names::NODES_POOL;
use moorlb_net::Family;

use super::{Context, Decision};
use crate::model::{Assignment, Key, Memory, Remembered, Service};
use crate::pools::Pools;

/// A ConfigMap holds 1 MiB. This is room for about 10,000 addresses.
const MOST_BYTES: usize = 1 << 20;
/// Besides those that hold the address now.
const MOST_FORMER_SHARERS: usize = 16;

/// The memory, with each address in the prefix that its pool has today.
pub(super) struct Recall<'a> {
    by_service: HashMap<&'a Key, Vec<(IpAddr, &'a Remembered)>>,
    /// Since when each is unused.
    pub(super) freed: HashMap<IpAddr, i64>,
}

impl<'a> Recall<'a> {
    pub(super) fn of(memory: &'a Memory, pools: &Pools<'_>) -> Self {
        let mut recall = Self { by_service: HashMap::new(), freed: HashMap::new() };
        for (address, entry) in memory {
            let address = entry.pool.as_ref().and_then(|name| pools.get(name)?.follow(*address)).unwrap_or(*address);
            let freed = recall.freed.entry(address).or_default();
            *freed = entry.freed.unwrap_or(i64::MAX).max(*freed);
            entry.services.iter().for_each(|key| recall.by_service.entry(key).or_default().push((address, entry)));
        }
        recall
    }

    pub(super) fn of_service(&self, key: &Key) -> &[(IpAddr, &'a Remembered)] {
        self.by_service.get(key).map_or(&[], Vec::as_slice)
    }
}

pub(super) fn revise(context: &Context<'_>, decisions: &BTreeMap<Key, Decision>) -> Memory {
    let services = &context.inputs.snapshot.services;
    let live = |key: &Key| Some((services.get(key)?, &decisions.get(key)?.assignment));
    let mut holders: BTreeMap<IpAddr, Vec<_>> = BTreeMap::new();
    for (service, record) in decisions.keys().filter_map(live) {
        record.confirmed().for_each(|address| holders.entry(address).or_default().push((service, record)));
    }

    let mut memory = context.inputs.memory.clone();
    for (address, entry) in &mut memory {
        entry.services.retain(|key| !live(key).is_some_and(|(service, record)| has_left(service, record, *address)));
        entry.freed.get_or_insert(context.inputs.now);
    }
    for (address, holders) in holders {
        let mut keys: Vec<_> = holders.iter().map(|(service, _)| service.key.clone()).collect();
        let mut former = memory.remove(&address).unwrap_or_default().services;
        let count = former.len();
        former.retain(|key| keys.binary_search(key).is_err());
        // If none of them holds it, it has gone to a stranger.
        former.truncate(if former.len() < count { MOST_FORMER_SHARERS } else { 0 });
        keys.extend(former);
        let record = holders[0].1;
        let entry = Remembered {
            services: keys,
            freed: None,
            named: holders.iter().all(|(service, _)| service.request.names_a_pool_or_address()),
            pool: context.pools.home(record).filter(|pool| pool.is_dynamic()).map(|pool| pool.name.to_owned()),
            mac: record.lease.as_ref().filter(|_| address.is_ipv4()).map(|lease| lease.mac),
        };
        memory.insert(address, entry);
    }
    bound(&mut memory);
    memory
}

fn has_left(service: &Service, record: &Assignment, address: IpAddr) -> bool {
    let request = &service.request;
    let asks_for_nodes = request.pool.as_deref() == Some(NODES_POOL) || !request.addresses.is_empty();
    let has_another = record.confirmed().any(|held| Family::of(held) == Family::of(address));
    !record.addresses.contains(&address)
        && (has_another || request.release.contains(&address) || (asks_for_nodes && !record.shares.is_empty()))
}

/// Forgets what has been unused for longest.
fn bound(memory: &mut Memory) {
    // The API server keeps each key twice: managedFields has it too.
    let size = |address: &IpAddr, entry: &Remembered| 2 * Remembered::key(*address).len() + entry.encode().len() + 16;
    let at_most = |entry: &Remembered| 512 + entry.services.iter().map(|key| key.as_str().len() + 3).sum::<usize>();
    if memory.values().map(at_most).sum::<usize>() <= MOST_BYTES {
        return;
    }
    let by_use =
        memory.iter().map(|(address, one)| (Reverse(one.freed.unwrap_or(i64::MAX)), *address, size(address, one)));
    let mut by_use: Vec<_> = by_use.collect();
    by_use.sort();
    let mut total = 0;
    for (_, address, size) in by_use {
        total += size;
        if total > MOST_BYTES {
            memory.remove(&address);
        }
    }
}
