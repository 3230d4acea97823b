//! Unrelated Services whose status names one address, as after a restore. The one that serves keeps it.

use std::collections::HashMap;
use std::net::IpAddr;

use crate::model::{Key, Memory, Service};
use crate::view::View;

/// For each Service that must give addresses up: each of them, with the Service that keeps it.
pub(super) struct Duplicates<'a>(HashMap<&'a Key, Vec<(IpAddr, &'a Key)>>);

impl<'a> Duplicates<'a> {
    /// `services` come oldest first.
    pub(super) fn of(view: &View<'_>, memory: &Memory, services: &[&'a Service]) -> Self {
        let mut claimants: HashMap<IpAddr, Vec<&Service>> = HashMap::new();
        for service in services {
            let status = &service.status;
            let named = status.assignment.as_ref().map_or(&status.ingress.addresses, |record| &record.addresses);
            for address in named.iter().filter(|address| view.topology.owner(**address).is_none()) {
                claimants.entry(*address).or_default().push(service);
            }
        }
        let mut losses: HashMap<_, Vec<_>> = HashMap::new();
        for (address, mut claimants) in claimants.into_iter().filter(|(_, claimants)| claimants.len() > 1) {
            // The memory has those that were given the address, or were found sharing it.
            let is_known = |one: &Service| memory.get(&address).is_some_and(|entry| entry.services.contains(&one.key));
            claimants.sort_by_cached_key(|one| {
                (!is_known(one), one.status.assignment.is_none(), view.endpoints.usable(one, None).is_empty())
            });
            let keeper = claimants[0];
            let mut ports = Vec::new();
            for service in claimants.iter().copied() {
                let own =
                    service.status.assignment.as_ref().map_or_else(|| service.wanted_ports(), |one| one.ports.clone());
                let shares_with = |other: &&Service| {
                    let key = &service.request.sharing_key;
                    key.is_some() && *key == other.request.sharing_key && is_known(other)
                };
                let is_related = is_known(service) || !is_known(keeper) || claimants.iter().any(shares_with);
                if is_related && !ports.iter().any(|held| own.overlaps(*held)) {
                    ports.extend(own.iter());
                } else if service.key != keeper.key {
                    losses.entry(&service.key).or_default().push((address, &keeper.key));
                }
            }
        }
        Self(losses)
    }

    pub(super) fn must_give_up(&self, service: &Key, address: IpAddr) -> bool {
        self.0.get(service).is_some_and(|losses| losses.iter().any(|(lost, _)| *lost == address))
    }

    pub(super) fn warning(&self, service: &Key) -> Option<(&'static str, String)> {
        let (address, keeper) = self.0.get(service)?.iter().min()?;
        let message = format!(
            "Its status named {address}, which Service {keeper} serves, as can happen after a restore. It gives that \
             address up and gets another."
        );
        Some(("DuplicateAddress", message))
    }
}
