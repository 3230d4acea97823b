//! Whether the routers have a route to the addresses that BGP announces.

use std::collections::BTreeMap;

use moorlb_api::Reason;

use super::{Context, Decision};
use crate::bgp::{PeerVerdict, Routing};
use crate::model::Key;

/// Amends the decisions, and returns each BGPPeer's status.
pub(super) fn review(context: &Context<'_>, decisions: &mut BTreeMap<Key, Decision>) -> BTreeMap<String, PeerVerdict> {
    let snapshot = context.inputs.snapshot;
    let routing = Routing::of(snapshot, &context.pools, &context.endpoints);
    for (key, decision) in decisions.iter_mut().filter(|(_, one)| one.assignment.bgp && one.reason.is_ready()) {
        let assignment = &decision.assignment;
        let Some(why) = snapshot.services.get(key).and_then(|service| routing.unannounced(service, assignment)) else {
            continue;
        };
        if assignment.l2 && assignment.addresses.iter().all(|address| context.lan.holder(*address).is_some()) {
            decision.note(&format!("Warning: {why}"));
        } else {
            (decision.reason, decision.message) = (Reason::NotAnnounced, why);
        }
    }
    routing.verdicts().into_iter().map(|(name, verdict)| (name.to_owned(), verdict)).collect()
}
