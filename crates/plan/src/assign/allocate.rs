//! Choosing a Service's pool and its addresses in it.

use std::cmp::Reverse;
use std::net::IpAddr;

use moorlb_api::Reason;
use moorlb_api::names::annotation;
use moorlb_net::Family;

use super::ledger::Ledger;
use super::{Context, Refusal};
use crate::model::{Assignment, Service};
use crate::pools::{CheckedPool, announces_l2};
use crate::{ranges, text};

/// The pool, addresses and `probing` of the Service's next record.
pub(super) fn assign<'a>(
    context: &Context<'a>,
    ledger: &mut Ledger<'a>,
    service: &'a Service,
    held: &Assignment,
) -> Result<Assignment, Refusal> {
    let request = &service.request;
    let mut held = held.clone();
    // An address that never worked is no loss.
    held.addresses.retain(|address| {
        request.addresses.contains(address)
            || !held.probing.contains(address)
            || context.lan.conflict(*address).is_none()
    });
    let mut allocator = Allocator { context, ledger, service, held: &held };
    if allocator.is_satisfied() {
        return Ok(allocator.complete());
    }
    if let Some(address) = request.addresses.first() {
        return allocator.named_addresses(*address);
    }
    let pools = match &request.pool {
        Some(name) => vec![allocator.named_pool(name)?],
        None => automatic_pools(context, service),
    };
    allocator.first_with_room(&pools)
}

/// The pools for a Service that asks for none, in the order to try them.
pub(super) fn automatic_pools<'a, 'c>(context: &'c Context<'a>, service: &Service) -> Vec<&'c CheckedPool<'a>> {
    let admits = |pool: &&CheckedPool<'_>| pool.refusal(service, context.inputs.snapshot).is_none();
    let candidates = context.pools.usable().filter(|pool| pool.spec.auto_assign && has_families(pool, service));
    let mut pools: Vec<_> = candidates.filter(admits).collect();
    pools.sort_by_key(|pool| (Reverse(pool.spec.priority), !pool.is_selective()));
    pools
}

fn has_families(pool: &CheckedPool<'_>, service: &Service) -> bool {
    let offered = service.families.iter().filter(|family| pool.offers(**family)).count();
    offered >= fewest_addresses(service)
}

fn fewest_addresses(service: &Service) -> usize {
    if service.needs_every_family { service.families.len().max(1) } else { 1 }
}

fn of_family(addresses: &[IpAddr], family: Family) -> Option<IpAddr> {
    addresses.iter().copied().find(|address| Family::of(*address) == family)
}

struct Allocator<'a, 'b> {
    context: &'b Context<'a>,
    ledger: &'b mut Ledger<'a>,
    service: &'a Service,
    held: &'b Assignment,
}

impl<'a, 'b> Allocator<'a, 'b> {
    /// Whether what it holds is what it asks for. No change to the pools can make this false.
    fn is_satisfied(&self) -> bool {
        let (request, held) = (&self.service.request, self.held);
        let home = self.context.pools.home(held).map(|pool| pool.name);
        let in_pool = |name: &str| Some(name) == held.asked.as_deref() || Some(name) == home;
        !held.addresses.is_empty()
            && request.addresses.iter().all(|address| held.addresses.contains(address))
            && request.pool.as_deref().is_none_or(in_pool)
    }

    /// Keeps what it holds, and adds a missing family from the same pool.
    fn complete(&mut self) -> Assignment {
        let (held, service) = (self.held, self.service);
        let Some(pool) = self.context.pools.home(held) else { return held.clone() };
        let admitted = pool.refusal(service, self.context.inputs.snapshot).is_none();
        let addresses = service.families.iter().filter_map(|family| {
            of_family(&held.addresses, *family).or_else(|| admitted.then(|| self.pick(pool, *family)).flatten())
        });
        let addresses = addresses.collect();
        self.record(pool, addresses)
    }

    fn named_pool(&self, name: &str) -> Result<&'b CheckedPool<'a>, Refusal> {
        let refuse = |why: String| (Reason::PoolUnavailable, format!("AddressPool {name} {why}"));
        let missing = || refuse(format!("does not exist. Create it, or correct the annotation {}.", annotation::POOL));
        let pool = self.context.pools.get(name).ok_or_else(missing)?;
        if let Some(why) = pool.refusal(self.service, self.context.inputs.snapshot) {
            return Err(refuse(why));
        }
        if !has_families(pool, self.service) {
            let missing = text::join(self.service.families.iter().filter(|family| !pool.offers(**family)));
            return Err(refuse(format!("has no {missing} addresses. Add some, or change the Service's ipFamilies.")));
        }
        Ok(pool)
    }

    fn named_addresses(&mut self, first: IpAddr) -> Result<Assignment, Refusal> {
        let service = self.service;
        let unavailable = |address, why| (Reason::AddressUnavailable, format!("The requested address {address} {why}"));
        let name = match (&service.request.pool, self.context.pools.containing(first)) {
            (Some(name), _) => name.as_str(),
            (None, Some(pool)) => pool.name,
            (None, None) => {
                let why = "is in no valid AddressPool. Add it to a pool, or ask for another.".to_owned();
                return Err(unavailable(first, why));
            }
        };
        let pool = self.named_pool(name)?;
        for address in service.request.addresses.iter().filter(|address| !self.held.addresses.contains(address)) {
            if let Some(why) = self.obstacle(pool, *address) {
                return Err(unavailable(*address, why));
            }
        }
        let named = |family| of_family(&service.request.addresses, family);
        let addresses: Vec<_> =
            service.families.iter().filter_map(|f| named(*f).or_else(|| self.pick(pool, *f))).collect();
        if addresses.len() < fewest_addresses(service) {
            return Err(self.exhausted(&[pool]));
        }
        Ok(self.record(pool, addresses))
    }

    /// Both families come from one pool: the first with both, else with the primary family, else with the other.
    fn first_with_room(&mut self, pools: &[&CheckedPool<'a>]) -> Result<Assignment, Refusal> {
        let (service, held) = (self.service, self.held);
        let offers = pools.iter().map(|pool| {
            let addresses: Vec<_> = service.families.iter().filter_map(|family| self.pick(pool, *family)).collect();
            (*pool, addresses)
        });
        let best =
            offers.filter(|(_, addresses)| addresses.len() >= fewest_addresses(service)).min_by_key(|(_, offer)| {
                let primary = offer.first().map(|address| Family::of(*address)) == service.families.first().copied();
                (!offer.iter().any(|address| held.former.contains(address)), Reverse(offer.len()), !primary)
            });
        best.map(|(pool, addresses)| self.record(pool, addresses)).ok_or_else(|| self.exhausted(pools))
    }

    fn exhausted(&self, pools: &[&CheckedPool<'a>]) -> Refusal {
        let names = text::some(pools.iter().map(|pool| pool.name));
        let message = format!(
            "No address is free in AddressPool {names}. Add addresses, delete a Service, or set {}: nodes to use the \
             nodes' addresses.",
            annotation::POOL
        );
        (Reason::PoolExhausted, message)
    }

    /// An address of its own or its past, else one to share, else the first that is free.
    fn pick(&mut self, pool: &CheckedPool<'a>, family: Family) -> Option<IpAddr> {
        if let Some(own) = of_family(&self.held.addresses, family).filter(|address| pool.contains(*address)) {
            return Some(own);
        }
        let unconfirmed = self.context.inputs.unconfirmed.get(&self.service.key).into_iter().flat_map(|a| &a.addresses);
        let shared = self.service.request.sharing_key.iter().flat_map(|key| self.ledger.shared(key));
        let preferred = unconfirmed.chain(&self.held.former).copied().chain(shared).find(|address| {
            Family::of(*address) == family
                && self.obstacle(pool, *address).is_none()
                && (self.held.former.contains(address) || self.context.lan.conflict(*address).is_none())
        });
        preferred.or_else(|| self.first_free(pool, family))
    }

    /// Visits only addresses that are taken, and each once in a plan, so a pool's size costs nothing.
    fn first_free(&mut self, pool: &CheckedPool<'a>, family: Family) -> Option<IpAddr> {
        let (entry, from) = self.ledger.cursors.get(&(pool.name, family)).copied().unwrap_or_default();
        let entries = pool.ranges.iter().enumerate().skip(entry).filter(|(_, range)| range.family == family);
        let positions = entries.flat_map(|(index, range)| {
            let first = if index == entry { from.max(range.first) } else { range.first };
            (first..=range.last).map(move |number| (index, number))
        });
        let mut free = positions.map(|at| (at, ranges::address(family, at.1))).filter(|(_, address)| {
            self.ledger.tenants(*address).is_empty()
                && !pool.skips(*address)
                && !self.context.claims.is_external_ip(*address)
                && self.context.topology.owner(*address).is_none()
                && self.context.lan.conflict(*address).is_none()
        });
        let first = free.next();
        let chosen = first.into_iter().chain(free).find(|(_, address)| !self.service.request.release.contains(address));
        self.ledger.cursors.insert((pool.name, family), first.map_or((pool.ranges.len(), 0), |(at, _)| at));
        chosen.map(|(_, address)| address)
    }

    /// Why the Service cannot be given this address, as the end of a sentence about the address.
    fn obstacle(&self, pool: &CheckedPool<'a>, address: IpAddr) -> Option<String> {
        let service = self.service;
        if !service.families.contains(&Family::of(address)) {
            Some(format!("is {}, which is not among the Service's ipFamilies. Ask for another.", Family::of(address)))
        } else if let Some(node) = self.context.topology.owner(address) {
            Some(format!("is node {node}'s own. Ask for another, or set {}: nodes.", annotation::POOL))
        } else if !pool.contains(address) {
            Some(format!("is not in AddressPool {}. All of a Service's addresses must be in its one pool.", pool.name))
        } else if pool.skips(address) {
            Some(format!("is a network, broadcast or anycast address, which AddressPool {} skips.", pool.name))
        } else if service.request.release.contains(&address) {
            Some(format!("is also in the annotation {}. Remove it from one of them.", annotation::RELEASE))
        } else {
            let others = self.ledger.tenants(address).iter().filter(|tenant| tenant.key != service.key);
            let shared = others.into_iter().find_map(|tenant| self.sharing_obstacle(pool, address, tenant));
            shared.or_else(|| self.claimed_port(address))
        }
    }

    fn claimed_port(&self, address: IpAddr) -> Option<String> {
        self.service.ports.iter().map(|port| port.port).find_map(|port| {
            let claim = self.context.claims.on_address(self.service, address, port)?;
            Some(format!("has its port {port} held by {claim}. Use another port, or ask for another address."))
        })
    }

    fn sharing_obstacle(&self, pool: &CheckedPool<'a>, address: IpAddr, tenant: &Service) -> Option<String> {
        let (service, key) = (self.service, &self.service.request.sharing_key);
        let taken = |port| self.ledger.rival(service, address, port).is_some_and(|holder| holder.key == tenant.key);
        let remedy = if !tenant.is_served(self.context.inputs.settings.default_class) {
            "That is another load balancer's Service. Ask for another address.".to_owned()
        } else if key.is_none() || *key != tenant.request.sharing_key {
            format!("To share it, give both the same {} annotation.", annotation::SHARING_KEY)
        } else if tenant.key.namespace() != service.key.namespace() && !pool.spec.share_across_namespaces {
            format!("To share it across namespaces, set shareAcrossNamespaces: true on AddressPool {}.", pool.name)
        } else {
            let port = service.ports.iter().map(|port| port.port).find(|port| taken(*port))?;
            format!("Both want port {port}. To share the address, use different ports.")
        };
        Some(format!("is held by Service {}. {remedy}", tenant.key))
    }

    fn record(&self, pool: &CheckedPool<'a>, addresses: Vec<IpAddr>) -> Assignment {
        let held = self.held;
        let is_unproven = |address: &IpAddr| match held.addresses.contains(address) {
            true => held.probing.contains(address),
            false => announces_l2(pool.spec),
        };
        Assignment {
            pool: pool.name.to_owned(),
            asked: self.service.request.pool.clone(),
            probing: addresses.iter().copied().filter(is_unproven).collect(),
            addresses,
            ports: held.ports.clone(),
            delegated: held.delegated,
            ..Assignment::default()
        }
    }
}
