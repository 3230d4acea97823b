//! The status of pools and peers. Those translated from MetalLB's have no object to write to.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use moorlb_api::bgp::BgpPeerStatus;
use moorlb_api::pool::AddressPoolStatus;
use moorlb_api::{AddressPool, BgpPeer};
use moorlb_plan::Snapshot;
use moorlb_plan::assign::{Plan, PoolVerdict};
use moorlb_plan::bgp::PeerVerdict;
use moorlb_plan::model::Peer;
use moorlb_plan::model::Pool;

use super::patch::StatusPatch;

/// A patch for each status that differs from the stored one.
pub(super) fn patches(snapshot: &Snapshot, plan: &Plan, now: i64) -> Vec<StatusPatch> {
    let pools = snapshot.pools.values().filter(|pool| pool.metallb.is_none() && !pool.is_unreadable);
    let pools = pools.filter_map(|pool| of_pool(pool, plan.pools.get(&pool.name)?, now));
    let peers = snapshot.peers.values().filter(|peer| !peer.from_metallb);
    let peers = peers.filter_map(|peer| of_peer(peer, plan.peers.get(&peer.name)?, now));
    pools.chain(peers).collect()
}

fn of_pool(pool: &Pool, verdict: &PoolVerdict, now: i64) -> Option<StatusPatch> {
    let PoolVerdict { ready, reason, message, ipv4, ipv6, prefix, .. } = verdict.clone();
    let conditions = vec![ready_condition(&pool.status.conditions, pool.generation, (ready, reason, message), now)];
    // A merge patch that leaves it out would not remove it.
    let prefix = prefix.map(|prefix| prefix.to_string()).or(pool.status.prefix.as_ref().map(|_| String::new()));
    let status = AddressPoolStatus { used: ipv4.used + ipv6.used, ipv4, ipv6, prefix, conditions };
    (status != pool.status).then(|| StatusPatch::of_resource::<AddressPool>(&pool.name, &status))
}

fn of_peer(peer: &Peer, verdict: &PeerVerdict, now: i64) -> Option<StatusPatch> {
    let PeerVerdict { ready, reason, message, nodes, established, peerings } = verdict.clone();
    let conditions = vec![ready_condition(&peer.status.conditions, peer.generation, (ready, &reason, message), now)];
    let status = BgpPeerStatus { nodes: nodes as i64, established: established as i64, peerings, conditions };
    (status != peer.status).then(|| StatusPatch::of_resource::<BgpPeer>(&peer.name, &status))
}

/// A `Ready` condition that keeps its time for as long as its status stays the same.
fn ready_condition(
    old: &[Condition],
    generation: Option<i64>,
    (ready, reason, message): (bool, &str, String),
    now: i64,
) -> Condition {
    let status = if ready { "True" } else { "False" };
    let unchanged = old.iter().find(|condition| condition.type_ == "Ready" && condition.status == status);
    let now = Time(Timestamp::from_second(now).unwrap_or_default());
    Condition {
        type_: "Ready".to_owned(),
        status: status.to_owned(),
        reason: reason.to_owned(),
        message,
        observed_generation: generation,
        last_transition_time: unchanged.map_or(now, |old| old.last_transition_time.clone()),
    }
}
