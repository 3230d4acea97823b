//! The nodes that share a link with this one: where eBPF can send packets, and which paths to probe.

use std::collections::BTreeMap;

use moorlb_net::health::{DirectEnds, Hop, PathEnds, PathId, ProbeTargets, Verdict};
use moorlb_net::rules::{Framing, Neighbors};
use moorlb_net::{Family, Link, Peer, ReturnPath};

use super::observations::Observations;
use super::tunnel;
use crate::path::Need;
use crate::service::ServicePlan;
use crate::topology::{Host, Topology, Uplink};

/// For how many Services each path is needed.
#[derive(Default)]
pub(super) struct Needs(BTreeMap<Need, usize>);

struct Survey<'a> {
    own: &'a Host,
    observations: &'a Observations,
    needs: &'a Needs,
    return_paths: &'a [ReturnPath],
    neighbors: Neighbors,
    probes: ProbeTargets,
}

impl Needs {
    pub(super) fn replace(&mut self, old: Option<&ServicePlan>, new: Option<&ServicePlan>) {
        for need in new.iter().flat_map(|plan| &plan.needs) {
            *self.0.entry(*need).or_default() += 1;
        }
        for need in old.iter().flat_map(|plan| &plan.needs) {
            let rest = self.0.remove(need).unwrap_or_default().saturating_sub(1);
            self.0.extend((rest > 0).then_some((*need, rest)));
        }
    }
}

pub(super) fn of(
    topology: &Topology,
    own: &Host,
    observations: &Observations,
    needs: &Needs,
    return_paths: &[ReturnPath],
) -> (Neighbors, ProbeTargets) {
    let neighbors = Neighbors { node: own.id, ..Neighbors::default() };
    let mut survey = Survey { own, observations, needs, return_paths, neighbors, probes: ProbeTargets::new() };
    for uplink in own.uplinks() {
        let Some(link) = observations.links.named(&uplink.name) else { continue };
        survey.neighbors.links.insert(link.index, framing(link));
        for other in topology.hosts().filter(|other| other.name() != own.name()) {
            survey.add(uplink, link, other);
        }
    }
    let Survey { mut neighbors, mut probes, .. } = survey;
    let is_needed = |need| needs.0.contains_key(&need);
    neighbors.tunnel = tunnel::of(topology, own, &observations.tunnel, is_needed, return_paths, &mut probes);
    (neighbors, probes)
}

fn framing(link: &Link) -> Framing {
    match link.mac {
        Some(mac) if link.bridge => Framing::Bridge(mac, link.outward_ports.clone()),
        Some(_) => Framing::Ethernet,
        None => Framing::Raw,
    }
}

impl Survey<'_> {
    fn add(&mut self, uplink: &Uplink, link: &Link, other: &Host) {
        let Some(theirs) = uplink.neighbor_among(other.uplinks()) else { return };
        let Some((own_mac, reported)) = uplink.mac.zip(theirs.mac) else { return };
        // The link knows of a bond's new MAC before the API does. Only the bond's own ports are believed.
        let answering = self.observations.answering.get(other.name()).filter(|mac| theirs.port_macs.contains(mac));
        let mac = *answering.unwrap_or(&reported);
        let alive = !self.own.unreachable.contains(&other.id);
        let peer = Peer { node: other.id, link: link.index, mac, own_mac, alive };
        self.neighbors.peers.push(peer);
        let macs = uplink.sharing_a_subnet(other.uplinks()).flat_map(|one| one.port_macs.iter().chain(&one.mac));
        self.neighbors.aliases.extend(macs.filter(|alias| **alias != mac).map(|alias| (*alias, other.id)));

        let is_second = self.own.uplinks().iter().any(|first| first.is_joined_by(uplink));
        let may_probe = !self.own.forbids_probes() && !other.forbids_probes();
        for family in Family::BOTH {
            let Some((own_address, peer_address)) = uplink.addresses_with(theirs, family) else { continue };
            let hop = Hop { link: link.index, family, node: other.id };
            let path = PathId { link: link.name.clone(), family, node: other.name().to_owned() };
            let verdict = self.observations.verdicts.get(&path).copied();
            // The plan goes by the first link in a subnet, so on a second only this keeps flows from a doubtful path.
            if verdict.is_some_and(|verdict| !verdict.carries_handshakes() || (is_second && verdict != Verdict::Direct))
            {
                self.neighbors.broken.insert(hop);
            }
            self.neighbors.symmetric.extend(theirs.routes(family).replies_here.then_some(hop));
            let is_marked = |path: &ReturnPath| path.link.index == link.index && Family::of(path.gateway) == family;
            self.neighbors.marked.extend(self.return_paths.iter().any(is_marked).then_some(hop));

            let is_needed = self.needs.0.contains_key(&Need { uplink: uplink.position, family, node: other.id });
            let can_probe = is_needed && link.up && alive && uplink.problem.is_none();
            // A path that has worked is remembered, so that pods which come and go do not make every node report.
            if may_probe && (is_needed || verdict == Some(Verdict::Direct)) {
                let ends = PathEnds::Direct(DirectEnds { peer, own_address, peer_address });
                self.probes.insert(path, can_probe.then_some(ends));
            }
        }
    }
}
