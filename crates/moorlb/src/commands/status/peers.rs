//! The BGP part of `moorlb status`: each BGPPeer, as its status stands.

use moorlb_api::bgp::NodePeering;
use moorlb_plan::Snapshot;
use moorlb_plan::model::Peer;
use serde::Serialize;

use crate::commands::output::{paragraph, table, verdict};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Row {
    name: String,
    address: Option<String>,
    interface: Option<String>,
    nodes: i64,
    established: i64,
    ready: bool,
    reason: String,
    message: String,
    peerings: Vec<NodePeering>,
}

pub(super) fn rows(snapshot: &Snapshot) -> Vec<Row> {
    let row = |Peer { name, spec, status, .. }: &Peer| {
        let ready = status.conditions.iter().find(|condition| condition.type_ == "Ready");
        let unserved = ("NotServed", "No MoorLB controller has written its status. Check that one runs.");
        let (reason, message) = ready.map_or(unserved, |ready| (&ready.reason, &ready.message));
        Row {
            name: name.clone(),
            address: spec.peer_address.clone(),
            interface: spec.interface.clone(),
            nodes: status.nodes,
            established: status.established,
            ready: ready.is_some_and(|ready| ready.status == "True"),
            reason: reason.to_owned(),
            message: message.to_owned(),
            peerings: status.peerings.clone(),
        }
    };
    snapshot.peers.values().map(row).collect()
}

pub(super) fn as_text(rows: &[Row]) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let cells = |row: &Row| {
        let router: Vec<_> =
            [&row.address, &row.interface].into_iter().flatten().map(|text| text.escape_debug().to_string()).collect();
        vec![
            row.name.clone(),
            router.join("%"),
            format!("{}/{}", row.established, row.nodes),
            verdict(row.ready, &row.reason),
        ]
    };
    let troubled = rows.iter().filter(|row| row.reason != "Established");
    let notes: String =
        troubled.map(|row| format!("\n{}", paragraph(&format!("{}: ", row.name), &row.message))).collect();
    format!("\n{}{notes}", table("", &["BGP PEER", "ROUTER", "NODES", "STATE"], rows.iter().map(cells)))
}
