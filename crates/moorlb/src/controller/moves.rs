//! An Event on a Service whenever one of its layer-2 addresses gets a holder.

use std::collections::HashMap;
use std::net::IpAddr;

use moorlb_api::l2::MoveReason;
use moorlb_cluster::events::{self, Events};
use moorlb_plan::l2::Lan;
use moorlb_plan::{Snapshot, text};

pub(super) struct Moves {
    events: Events,
    holders: HashMap<IpAddr, String>,
}

impl Moves {
    /// What the snapshot shows already was the previous leader's to tell.
    pub(super) fn new(events: Events, snapshot: &Snapshot) -> Self {
        let mut moves = Self { events, holders: HashMap::new() };
        moves.follow(snapshot, false);
        moves
    }

    pub(super) fn review(&mut self, snapshot: &Snapshot) {
        self.follow(snapshot, true);
    }

    fn follow(&mut self, snapshot: &Snapshot, publish: bool) {
        let lan = Lan::of(snapshot);
        let before = std::mem::take(&mut self.holders);
        for service in snapshot.services.values() {
            let Some(assignment) = service.assignment().filter(|assignment| assignment.l2) else { continue };
            for &address in &assignment.addresses {
                let known = before.get(&address);
                let Some((node, holding)) = lan.holding(address) else {
                    // A holder whose agent is away for a while has not moved anything.
                    self.holders.extend(known.map(|node| (address, node.clone())));
                    continue;
                };
                self.holders.insert(address, node.to_owned());
                if !publish || known.is_some_and(|known| known == node) {
                    continue;
                }
                let pool = &assignment.pool;
                let link = &holding.link;
                let standbys = if holding.standbys.is_empty() { "none".into() } else { text::join(&holding.standbys) };
                let (reason, what) = match known {
                    None => ("Announced", format!("is held by {node} on {link}")),
                    Some(_) => ("AddressMoved", format!("moved to {node} on {link}, because {}", holding.why())),
                };
                let faults = [MoveReason::HolderLost, MoveReason::HolderStalled];
                let is_normal = faults.iter().all(|fault| fault.to_string() != holding.reason);
                let message = format!("{address} from AddressPool {pool} {what}. Standbys: {standbys}.");
                self.events.publish(events::about(service, is_normal, reason, &message));
            }
        }
    }
}
