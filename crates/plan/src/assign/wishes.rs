//! The addresses that Services name.

use std::collections::HashMap;
use std::net::IpAddr;

use crate::model::Service;
use crate::pools::{CheckedPool, Pools, is_suffix};
use crate::view::View;

/// Each pool address that some Service names and may have, with the oldest such Service.
pub(super) struct Wishes<'a>(HashMap<IpAddr, &'a Service>);

impl<'a> Wishes<'a> {
    /// `services` come oldest first.
    pub(super) fn of(view: &View<'_>, services: &[&'a Service]) -> Self {
        let mut wishes = HashMap::new();
        for service in services.iter().rev().filter(|service| service.request.problem.is_none()) {
            let admits = |pool: &CheckedPool<'_>| pool.refusal(service, view.snapshot).is_none();
            let named = named_addresses(&view.pools, service).into_iter();
            let admitted = named.filter(|address| view.pools.containing(*address).is_some_and(admits));
            wishes.extend(admitted.map(|address| (address, *service)));
        }
        Self(wishes)
    }

    /// Whether another Service names the address, and would not share it with this one.
    pub(super) fn is_anothers(&self, address: IpAddr, service: &Service) -> bool {
        let key = &service.request.sharing_key;
        let other = self.0.get(&address).filter(|other| other.key != service.key);
        other.is_some_and(|other| key.is_none() || *key != other.request.sharing_key)
    }
}

/// What the Service names, with each suffix in its pool's prefix.
pub(super) fn named_addresses(pools: &Pools<'_>, service: &Service) -> Vec<IpAddr> {
    let is_meant = |pool: &&CheckedPool<'_>| service.request.pool.as_ref().is_none_or(|name| name == pool.name);
    let placed = |&address: &IpAddr| match is_suffix(address) {
        true => pools.usable().filter(is_meant).find_map(|pool| pool.follow(address)).unwrap_or(address),
        false => address,
    };
    service.request.addresses.iter().map(placed).collect()
}
