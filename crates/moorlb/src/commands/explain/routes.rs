//! What each node announces for the Service by BGP, and which peerings should have it and do not.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use moorlb_plan::bgp::{Routing, Silence};
use moorlb_plan::endpoints::Endpoints;
use moorlb_plan::pools::Pools;
use moorlb_plan::text;
use serde::Serialize;

use super::facts::Facts;
use crate::commands::output::paragraph;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Announcement {
    node: String,
    address: IpAddr,
    routes: Vec<Route>,
    /// Why there is no route, or why a peer lacks one.
    why_not: Option<String>,
}

#[derive(Serialize)]
struct Route {
    peer: String,
    prefix: IpNet,
}

pub(super) fn find(facts: &Facts, only: Option<&str>) -> Vec<Announcement> {
    let Facts { snapshot, service, .. } = facts;
    let Some(assignment) = service.assignment().filter(|assignment| assignment.bgp) else { return Vec::new() };
    let (pools, endpoints) = (Pools::check(snapshot), Endpoints::of(snapshot));
    let routing = Routing::of(snapshot, &pools, &endpoints);
    let mut found = Vec::new();
    for node in snapshot.nodes.values().filter(|node| only.is_none_or(|name| name == node.name)) {
        for address in assignment.confirmed() {
            let standing = routing.standing(service, assignment, address, node);
            let routes = standing.routes.into_iter().map(|(peer, prefix)| Route { peer: peer.to_owned(), prefix });
            let why_not = standing.silence.map(|silence| match silence {
                // A Service's condition names only the first few.
                Silence::Down(causes) => {
                    text::join(causes.iter().map(|(peer, cause)| format!("BGPPeer {peer}: {cause}")))
                }
                other => other.to_string(),
            });
            found.push(Announcement { node: node.name.clone(), address, routes: routes.collect(), why_not });
        }
    }
    found
}

/// Nodes that do the same share a line.
pub(super) fn as_text(announcements: &[Announcement]) -> String {
    let mut facts: BTreeMap<(&str, String), Vec<&str>> = BTreeMap::new();
    for Announcement { node, routes, why_not, .. } in announcements {
        let routes = routes.iter().map(|Route { peer, prefix }| ("  announced:     ", format!("{prefix} to {peer}")));
        for fact in routes.chain(why_not.clone().map(|cause| ("  not announced: ", cause))) {
            facts.entry(fact).or_default().push(node);
        }
    }
    let line = |((lead, fact), mut nodes): ((&str, String), Vec<&str>)| {
        nodes.dedup();
        paragraph(lead, &format!("{}: {fact}", text::join(nodes)))
    };
    facts.into_iter().map(line).collect()
}
