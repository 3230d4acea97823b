//! Where a packet from outside goes, for each node that it can enter at.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use moorlb_net::{Family, Port};
use moorlb_plan::delivery::{self, Viewpoint};
use moorlb_plan::endpoints::{Endpoints, Target};
use moorlb_plan::l2::Lan;
use moorlb_plan::model::{Node, ServicePort};
use serde::Serialize;

use super::facts::Facts;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Path {
    pub(super) entry_node: String,
    pub(super) port: Port,
    pub(super) family: Family,
    /// Empty if the connection is refused.
    pub(super) endpoints: Vec<Reach>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Reach {
    pub(super) address: SocketAddr,
    pub(super) pod: Option<String>,
    pub(super) node: Option<String>,
    /// From the entry node to the pod's node: 0 or 1.
    pub(super) hops: u8,
    /// The source address that the pod sees.
    pub(super) source: Source,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Source {
    Client,
    EntryNode,
}

pub(super) fn find(facts: &Facts, only: Option<&str>) -> Vec<Path> {
    let (service, endpoints) = (&facts.service, Endpoints::of(&facts.snapshot));
    let Some(assignment) = service.assignment() else { return Vec::new() };
    let lan = Lan::of(&facts.snapshot);
    let mut paths = Vec::new();
    for port in &service.ports {
        let targets = endpoints.targets(service, port);
        for family in &service.families {
            let floating = assignment.confirmed().find(|address| Family::of(*address) == *family);
            let holder = floating.filter(|_| !assignment.bgp).and_then(|address| lan.holder(address));
            let enters = |node: &&Node| match floating {
                Some(_) => {
                    assignment.ports.contains(&port.port) && only.or(holder).is_none_or(|name| name == node.name)
                }
                None => {
                    only.is_none_or(|name| name == node.name)
                        && node.published(*family).is_some()
                        && assignment.nodes().any(|(name, ports)| name == node.name && ports.contains(&port.port))
                }
            };
            paths.extend(
                facts.snapshot.nodes.values().filter(enters).map(|node| path(facts, node, port, *family, &targets)),
            );
        }
    }
    paths
}

fn path(facts: &Facts, node: &Node, port: &ServicePort, family: Family, targets: &[Target<'_>]) -> Path {
    let viewpoint = Viewpoint { node, listeners: &[], silent: &BTreeSet::new() };
    // kube-proxy chooses among the same endpoints, so a delegated Service is planned as if it were not.
    let mut service = facts.service.clone();
    let delegated = service.status.assignment.as_mut().is_some_and(|record| std::mem::take(&mut record.delegated));
    let route = delivery::route(&service, targets, family, viewpoint);
    let reach = |target: &Target<'_>| {
        let backend = route.outside.iter().find(|backend| backend.address == target.address)?;
        let keeps_client = if delegated { service.local_policy } else { backend.local };
        Some(Reach {
            address: target.address,
            pod: target.endpoint.pod.as_deref().map(str::to_owned),
            node: target.endpoint.node.as_deref().map(str::to_owned),
            hops: (!backend.local).into(),
            source: if keeps_client { Source::Client } else { Source::EntryNode },
        })
    };
    Path {
        entry_node: node.name.clone(),
        port: port.port,
        family,
        endpoints: targets.iter().filter_map(reach).collect(),
    }
}
