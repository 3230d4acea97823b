//! The status of BGPPeers.

use std::collections::BTreeMap;

use moorlb_api::BgpPeer;
use moorlb_api::bgp::BgpPeerStatus;
use moorlb_plan::Snapshot;
use moorlb_plan::bgp::PeerVerdict;

use super::resources::{NewStatus, ready_condition};

/// Those that differ from what is stored. A peer read from MetalLB has no object to write to.
pub(super) fn statuses(snapshot: &Snapshot, verdicts: &BTreeMap<String, PeerVerdict>, now: i64) -> Vec<NewStatus> {
    let differing = snapshot.peers.values().filter(|peer| !peer.from_metallb).filter_map(|peer| {
        let PeerVerdict { ready, reason, message, nodes, established, peerings } = verdicts.get(&peer.name)?.clone();
        let conditions =
            vec![ready_condition(&peer.status.conditions, peer.generation, (ready, &reason, message), now)];
        let status = BgpPeerStatus { nodes: nodes as i64, established: established as i64, peerings, conditions };
        (status != peer.status).then(|| NewStatus::new::<BgpPeer>(&peer.name, &status))
    });
    differing.collect()
}
