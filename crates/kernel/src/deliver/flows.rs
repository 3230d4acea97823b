//! Which tracked flows a change of routes leaves pointing at the wrong place.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use moorlb_net::{Delivery, Family, Frontend, Protocol, Route};

use super::ruleset::keyword;
use crate::conntrack::{self, Flow};
use crate::nft::{self, TABLE};

/// UDP frontends whose flows must be looked at, each with whether MoorLB was translating it.
pub(super) type Suspects = BTreeMap<Frontend, bool>;

/// TCP and SCTP are left out: a connection to a pod that is gone ends by itself, and the next one starts afresh.
pub(super) fn suspects(old: &Delivery, changed: &[Frontend]) -> impl Iterator<Item = (Frontend, bool)> {
    let changed = changed.iter().copied().filter(|frontend| frontend.port.protocol == Protocol::Udp);
    changed.map(|frontend| (frontend, old.routes.get(&frontend).is_some_and(|route| !route.delegated)))
}

pub(super) fn flush(suspects: &Suspects, delivery: &Delivery) -> io::Result<()> {
    let kinds: BTreeSet<_> = suspects.keys().map(|f| (Family::of(f.address), f.port.protocol)).collect();
    kinds.into_iter().try_for_each(|(family, protocol)| {
        conntrack::delete(family, protocol, |flow| {
            let route = delivery.routes.get(&flow.frontend).map(AsRef::as_ref);
            suspects.get(&flow.frontend).is_some_and(|was_ours| is_stale(flow, *was_ours, route))
        })
    })
}

fn is_stale(flow: &Flow, was_ours: bool, route: Option<&Route>) -> bool {
    match route {
        Some(route) if !route.admits(flow.client) => true,
        Some(route) if !route.delegated => {
            !route.backends().any(|backend| backend.address == flow.backend) && !route.draining.contains(&flow.backend)
        }
        _ => was_ours && flow.is_translated(),
    }
}

/// The frontends that the kernel translates now, which an earlier agent may have left. `None` without the table.
pub(super) fn installed(family: Family) -> Option<Vec<Frontend>> {
    let listing = nft::run(&["--json", "--numeric", "list", "set", keyword(family), TABLE, "frontends"], "").ok()?;
    let listing: serde_json::Value = serde_json::from_str(&listing).ok()?;
    let set = listing["nftables"].as_array()?.iter().find_map(|object| object.get("set"))?;
    let frontend = |element: &serde_json::Value| {
        let [address, protocol, number] = &element["concat"].as_array()?[..] else { return None };
        let protocol = Protocol::ALL.into_iter().find(|known| *protocol == known.number())?;
        let port = moorlb_net::Port { protocol, number: number.as_u64()?.try_into().ok()? };
        Some(Frontend { address: address.as_str()?.parse().ok()?, port })
    };
    Some(set["elem"].as_array().into_iter().flatten().filter_map(frontend).collect())
}

#[cfg(test)]
mod tests {
    use moorlb_net::Backend;

    use super::*;

    fn flow_to(backend: &str) -> Flow {
        let frontend = Frontend { address: [192, 0, 2, 1].into(), port: "UDP/53".parse().unwrap() };
        Flow { client: [198, 51, 100, 7].into(), frontend, backend: backend.parse().unwrap() }
    }

    #[test]
    fn only_flows_to_removed_endpoints_or_from_barred_clients_are_stale() {
        let route = Route {
            inside: [Backend { address: "10.0.0.1:53".parse().unwrap(), local: false }].into(),
            draining: ["10.0.0.2:53".parse().unwrap()].into(),
            ..Route::default()
        };
        let stale = |backend, route: &Route| is_stale(&flow_to(backend), true, Some(route));
        assert!(!stale("10.0.0.1:53", &route));
        assert!(!stale("10.0.0.2:53", &route));
        assert!(stale("10.0.0.3:53", &route));
        assert!(stale("192.0.2.1:53", &route), "a flow older than the rule");
        assert!(stale("10.0.0.1:53", &Route { allowed: Some([].into()), ..route }));
    }

    #[test]
    fn flows_that_others_translated_are_left_alone() {
        let delegated = Route { delegated: true, ..Route::default() };
        assert!(!is_stale(&flow_to("10.0.0.1:53"), false, Some(&delegated)));
        assert!(!is_stale(&flow_to("10.0.0.1:53"), false, None));
        assert!(!is_stale(&flow_to("192.0.2.1:53"), true, None));
        assert!(is_stale(&flow_to("10.0.0.1:53"), true, None));
    }
}
