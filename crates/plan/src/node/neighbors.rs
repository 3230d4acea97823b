//! The nodes that share a link with this one: where eBPF can send packets, and which paths to probe.

use moorlb_net::health::{PathId, ProbeTargets};
use moorlb_net::rules::Neighbors;
use moorlb_net::{Family, Peer, Probe};

use super::observations::Observations;
use crate::topology::{Host, Topology};

pub(super) fn of(topology: &Topology, own: &Host, observations: &Observations) -> (Neighbors, ProbeTargets) {
    let mut neighbors = Neighbors { node: own.id, ..Neighbors::default() };
    let mut probes = ProbeTargets::new();
    for uplink in own.uplinks() {
        let Some(link) = observations.links.named(&uplink.name) else { continue };
        neighbors.links.insert(link.index);
        for other in topology.hosts().filter(|other| other.name() != own.name()) {
            let Some(theirs) = uplink.neighbor_among(other.uplinks()) else { continue };
            // The link knows of a bond's new MAC before the API does. Only the bond's own ports are believed.
            let answering = observations.answering.get(other.name()).filter(|mac| theirs.port_macs.contains(mac));
            let mac = *answering.unwrap_or(&theirs.mac);
            let alive = !own.unreachable.contains(&other.id);
            let peer = Peer { node: other.id, link: link.index, mac, own_mac: uplink.mac, alive };
            neighbors.peers.push(peer);
            let aliases = theirs.port_macs.iter().chain([&theirs.mac]).filter(|alias| **alias != mac);
            neighbors.aliases.extend(aliases.map(|alias| (*alias, other.id)));

            let can_probe = link.up && alive && uplink.problem.is_none();
            for family in Family::BOTH {
                let Some((own_address, peer_address)) = uplink.addresses_with(theirs, family) else { continue };
                let path = PathId { link: link.name.clone(), family, node: other.name().to_owned() };
                probes.insert(path, can_probe.then_some(Probe { peer, own_address, peer_address, foreign: true }));
            }
        }
    }
    (neighbors, probes)
}
