//! The rules that one of nftables and eBPF has while the other changes from a Service's old rules to its new ones.
//!
//! eBPF picks a node or a pod, and nftables must know the pod. So a backend is added before it is chosen, and is no
//! longer chosen when it is removed. A frontend is the other way round: eBPF must see each connection begin.

use std::collections::BTreeMap;
use std::sync::Arc;

use moorlb_net::rules::{Backend, BackendGroup, Path, Route, ServiceRules};

use crate::message::Podless;

/// For nftables. `None` if the old rules will do.
pub(crate) fn between(old: &ServiceRules, new: &Arc<ServiceRules>) -> Option<Arc<ServiceRules>> {
    let mut interim = ServiceRules { routes: Vec::new(), groups: Vec::new(), ..ServiceRules::clone(new) };
    let mut positions = BTreeMap::new();
    let mut gains_a_backend = false;
    for route in &new.routes {
        let Some(before) = old.route(&route.frontend).filter(|old| old.ports() == route.ports()) else { continue };
        // With another target port, the old backends would lead to the wrong place.
        let old_group = Some(before.group).filter(|_| before.target_port == route.target_port);
        let group = *positions.entry((old_group, route.group)).or_insert_with(|| {
            let (none, after) = (BackendGroup::default(), &new.groups[route.group]);
            let before = old_group.map_or(&none, |position| &old.groups[position]);
            gains_a_backend |= gains(before, after);
            interim.groups.push(bridge(before, after, new.affinity.is_some()));
            interim.groups.len() - 1
        });
        interim.routes.push(Route { group, ..*route });
    }
    gains_a_backend.then(|| if is_alike(&interim, new) { Arc::clone(new) } else { Arc::new(interim) })
}

/// For eBPF, while nftables has an earlier agent's rules: without this node's pods where that agent knew of none.
///
/// `None` if the new rules will do.
pub(crate) fn after_restart(new: &ServiceRules, podless: &Podless) -> Option<Arc<ServiceRules>> {
    let mut interim = None;
    let gains_pods = |route: &&Route| !own_pods(&new.groups[route.group]).is_empty() && podless(&route.frontend);
    for route in new.routes.iter().filter(gains_pods) {
        let spread = interim.get_or_insert_with(|| new.clone()).groups[route.group].spread.as_mut()?;
        spread.serves = false;
        spread.shares = spread.shares.iter().copied().filter(|share| share.path != Path::Local).collect();
        spread.pods = spread.pods.iter().copied().filter(|pod| pod.path != Path::Local).collect();
    }
    interim.map(Arc::new)
}

/// The groups may be in another order.
fn is_alike(interim: &ServiceRules, new: &ServiceRules) -> bool {
    let pairs: BTreeMap<_, _> =
        interim.routes.iter().zip(&new.routes).map(|(one, other)| (one.group, other.group)).collect();
    interim.routes.len() == new.routes.len()
        && pairs.iter().all(|(one, other)| interim.groups[*one] == new.groups[*other])
}

fn gains(old: &BackendGroup, new: &BackendGroup) -> bool {
    let adds = |old: &[Backend], new: &[Backend]| new.iter().any(|backend| old.binary_search(backend).is_err());
    adds(&old.inside, &new.inside) || adds(&old.outside, &new.outside) || adds(own_pods(old), own_pods(new))
}

/// What a flow gets that eBPF keeps on this node.
fn own_pods(group: &BackendGroup) -> &[Backend] {
    match group.spread.as_ref().is_some_and(|spread| spread.serves) {
        true if group.local.is_empty() => &group.outside,
        true => &group.local,
        false => &[],
    }
}

/// eBPF asks for a list, which must not be empty, or under affinity for one very pod.
fn bridge(old: &BackendGroup, new: &BackendGroup, names_pods: bool) -> BackendGroup {
    let list =
        |old: &[Backend], new: &[Backend]| if new.is_empty() || names_pods { union(old, new) } else { new.into() };
    // Until eBPF knows of the first pods, nftables would masquerade what is about to be handed over.
    let goes_on_refusing = old.spread.is_some() && old.outside.is_empty() && hands_over_without_nat(new);
    let outside = if goes_on_refusing { Arc::default() } else { list(&old.outside, &new.outside) };
    let own = list(own_pods(old), own_pods(new));
    BackendGroup { local: if own == outside { Arc::default() } else { own }, outside, ..new.clone() }
}

fn hands_over_without_nat(group: &BackendGroup) -> bool {
    let Some(spread) = group.spread.as_ref().filter(|spread| spread.relays) else { return false };
    let takes = |path| spread.shares.iter().any(|share| share.path == path && share.weight > 0);
    (takes(Path::Direct) || takes(Path::Tunnel)) && !takes(Path::Nat)
}

fn union(old: &[Backend], new: &[Backend]) -> Arc<[Backend]> {
    let leaving = old.iter().filter(|backend| new.binary_search(backend).is_err());
    let mut both: Vec<_> = new.iter().chain(leaving).copied().take(BackendGroup::MAX_BACKENDS).collect();
    both.sort();
    both.into()
}
