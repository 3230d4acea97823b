//! The mode that a Service is forwarded in, and how much traffic it has had.

use moorlb_net::Family;
use moorlb_plan::endpoints::Endpoints;
use moorlb_plan::l2::Lan;
use moorlb_plan::pools::Pools;
use moorlb_plan::steer::{Fabric, Mode};
use moorlb_plan::text;
use serde::Serialize;

use super::facts::Facts;
use crate::commands::output::paragraph;

#[derive(Serialize)]
pub(super) struct Forwarding {
    mode: Mode,
    obstacles: Vec<Obstacle>,
}

/// Why one node does not hand packets to another.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Obstacle {
    entry_node: String,
    node: Option<String>,
    family: Family,
    cause: String,
}

/// What outside clients have sent, over all nodes.
#[derive(Default, Serialize)]
pub(super) struct Traffic {
    connections: u64,
    packets: u64,
    bytes: u64,
}

pub(super) fn find(facts: &Facts, only: Option<&str>) -> Option<Forwarding> {
    let (snapshot, service) = (&facts.snapshot, &facts.service);
    let cluster = (snapshot, &Pools::check(snapshot), &Lan::of(snapshot), &Endpoints::of(snapshot));
    let verdict = Fabric::of(snapshot).verdict(cluster, service, service.assignment()?)?;
    let obstacles = verdict.hops.iter().filter(|hop| only.is_none_or(|node| node == hop.entry)).filter_map(|hop| {
        Some(Obstacle {
            entry_node: hop.entry.to_owned(),
            node: Some(hop.target.to_owned()).filter(|node| !node.is_empty()),
            family: hop.family,
            cause: hop.obstacle?.to_string(),
        })
    });
    Some(Forwarding { mode: verdict.mode, obstacles: obstacles.collect() })
}

/// `None` if no node reports any.
pub(super) fn traffic(facts: &Facts) -> Option<Traffic> {
    let reports = facts.snapshot.reports.values().filter_map(|report| report.steer.as_ref());
    let counts =
        reports.flat_map(|report| &report.traffic).filter(|traffic| traffic.service == facts.service.key.as_str());
    counts.fold(None, |total, counts| {
        let total: Traffic = total.unwrap_or_default();
        Some(Traffic {
            connections: total.connections.saturating_add(counts.connections),
            packets: total.packets.saturating_add(counts.packets),
            bytes: total.bytes.saturating_add(counts.bytes),
        })
    })
}

impl Forwarding {
    pub(super) fn as_text(&self) -> String {
        let mut groups: Vec<(&Obstacle, Vec<&str>)> = Vec::new();
        for obstacle in &self.obstacles {
            let node = obstacle.node.as_deref().unwrap_or("elsewhere");
            match groups
                .iter_mut()
                .find(|(like, _)| (&like.entry_node, &like.cause) == (&obstacle.entry_node, &obstacle.cause))
            {
                Some((_, nodes)) if nodes.contains(&node) => {}
                Some((_, nodes)) => nodes.push(node),
                None => groups.push((obstacle, vec![node])),
            }
        }
        let line = |(Obstacle { entry_node, cause, .. }, nodes): (&Obstacle, Vec<_>)| {
            paragraph("  - ", &format!("From {entry_node} to {}: {cause}.", text::join(nodes)))
        };
        groups.into_iter().map(line).collect()
    }
}

impl Traffic {
    pub(super) fn as_text(&self) -> String {
        let counts = [(self.connections, "connection"), (self.packets, "packet"), (self.bytes, "byte")];
        let count = |(number, noun)| format!("{number} {noun}{}", if number == 1 { "" } else { "s" });
        format!("  {}\n", text::join(counts.map(count)))
    }
}
