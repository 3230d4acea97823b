//! Where a packet from outside goes, for each node that it can enter at.

use std::net::SocketAddr;

use moorlb_net::{Family, Port, rules};
use moorlb_plan::entry::Entries;
use moorlb_plan::model::Service;
use moorlb_plan::service::{self, EntryPaths};
use serde::Serialize;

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
    /// local, direct, tunnel or nat.
    pub(super) path: String,
    /// The source address that the pod sees.
    pub(super) source: Source,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Source {
    Client,
    EntryNode,
}

pub(super) fn find<'a>(entries: &Entries<'a>, service: &'a Service, only: Option<&str>) -> Vec<Path> {
    let path = |EntryPaths { entry, frontend, reaches }: EntryPaths<'_>| Path {
        entry_node: entry.to_owned(),
        port: frontend.port,
        family: Family::of(frontend.address),
        endpoints: reaches.iter().map(reach).collect(),
    };
    service::paths(entries, service, only).into_iter().map(path).collect()
}

fn reach(planned: &service::Reach<'_>) -> Reach {
    Reach {
        address: planned.address,
        pod: planned.endpoint.pod.as_deref().map(str::to_owned),
        node: planned.endpoint.node.as_deref().map(str::to_owned),
        hops: (planned.path != rules::Path::Local).into(),
        path: planned.path.to_string(),
        source: if planned.keeps_client { Source::Client } else { Source::EntryNode },
    }
}
