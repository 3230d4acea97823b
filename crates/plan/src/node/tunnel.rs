//! This node's end of the tunnel: what it reports of it, and the peers that the kernel is given.

use std::collections::{BTreeMap, BTreeSet};

use moorlb_api::steer::{TunnelGap, TunnelReport};
use moorlb_net::health::{PathEnds, PathId, ProbeTargets, TunnelEnds, Verdict, Verdicts};
use moorlb_net::mark::Marks;
use moorlb_net::tunnel::{Secret, Tunnel, TunnelPeer};
use moorlb_net::{Family, NodeId, ReturnPath};

use crate::path::Need;
use crate::path::tunnel::{Pair, address_of, end_of};
use crate::topology::{Host, Topology};

/// What only the node's own agent knows of the tunnel.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TunnelFacts {
    /// 0 turns the tunnel off.
    pub port: u16,
    pub marks: Marks,
    pub secret: Option<Secret>,
    /// For the peers that have not seen the latest yet.
    pub former_secret: Option<Secret>,
    /// Why the kernel cannot carry a family or, under `None`, anything.
    pub faults: BTreeMap<Option<Family>, String>,
    pub firewall_gaps: Vec<TunnelGap>,
    /// The nodes that this one has lately sent replies to, and whose health it must therefore check.
    pub entries: BTreeSet<NodeId>,
}

impl TunnelFacts {
    pub(super) fn describe(&self, mtu: u32, verdicts: &Verdicts) -> TunnelReport {
        let problem = match (self.port, &self.secret) {
            (0, _) => Some("its agent runs with --tunnel-port=0".to_owned()),
            (_, None) => Some("its agent cannot read the Secret moorlb-key".to_owned()),
            _ => self.faults.get(&None).cloned(),
        };
        let gap = |(family, cause): (&Option<Family>, &String)| {
            Some(TunnelGap { family: (*family)?.to_string(), scope: TunnelGap::LINK.to_owned(), cause: cause.clone() })
        };
        let with = |wanted| {
            let paths = verdicts.iter().filter(|(path, verdict)| path.is_tunnel() && **verdict == wanted);
            paths.map(|(path, _)| path.node.clone()).collect()
        };
        let [working, no_fragments, narrow, unanswered] = Verdict::OF_TUNNEL.map(with);
        TunnelReport {
            problem,
            port: self.port,
            key_id: self.secret.as_ref().map(Secret::id).unwrap_or_default(),
            mtu,
            gaps: self.faults.iter().filter_map(gap).chain(self.firewall_gaps.iter().cloned()).collect(),
            working,
            no_fragments,
            narrow,
            unanswered,
        }
    }
}

/// Adds the tunnel's paths to `probes`. A node that is alone has no tunnel.
pub(super) fn of(
    topology: &Topology,
    own: &Host,
    facts: &TunnelFacts,
    is_needed: impl Fn(Need) -> bool,
    return_paths: &[ReturnPath],
    probes: &mut ProbeTargets,
) -> Option<Tunnel> {
    let others = || topology.hosts().filter(|other| other.name() != own.name());
    let secret = facts.secret.as_ref().filter(|_| facts.port != 0 && others().next().is_some())?;
    let former = facts.former_secret.as_ref().map(|former| (former.id(), former));
    let mtu = topology.hosts().filter_map(|host| end_of(host).ok()).map(|end| end.mtu).min().unwrap_or(LEAST_MTU);
    let pairs: Vec<_> = others().filter_map(|other| Some((other, Pair::between(own, other).ok()?))).collect();
    let mut peers = Vec::new();
    for (other, pair) in &pairs {
        let (node, address, room) = (other.id, pair.address, pair.room());
        let alive = !own.unreachable.contains(&node);
        let secret = former.as_ref().filter(|(id, _)| id == pair.key_id()).map_or(secret, |(_, former)| former);
        let proven = pair.verdict().is_some_and(Verdict::carries_handshakes);
        // Across a router that drops ping, only the probes show a death.
        let replies_via = if alive && pair.verdict() != Some(Verdict::Unanswered) {
            Some(node)
        } else {
            stand_in(own, other, &pairs)
        };
        peers.push(TunnelPeer { node, address, key: secret.key_of(other.name()), room, alive, proven, replies_via });

        let is_needed = is_needed(Need::by_tunnel(node)) || facts.entries.contains(&node);
        // As for the direct path, one that has worked is remembered.
        if is_needed || pair.verdict() == Some(Verdict::Tunnel) {
            let ends = PathEnds::Tunnel(TunnelEnds { node, address, full: room.min(mtu), oversize: mtu });
            probes.insert(PathId::by_tunnel(other.name()), (is_needed && alive).then_some(ends));
        }
    }
    let exits =
        return_paths.iter().flat_map(|path| path.addresses.iter().map(|vip| (*vip, (path.link.index, path.gateway))));
    let is_apart =
        |other: &Host| [own, other].iter().all(|host| !host.uplinks().is_empty()) && !are_neighbors(own, other);
    Some(Tunnel {
        port: facts.port,
        mark: facts.marks.for_tunnel(),
        key: secret.key_of(own.name()),
        addresses: Family::BOTH.into_iter().filter_map(|family| address_of(own, family)).collect(),
        mtu,
        peers,
        is_expected: pairs.iter().any(|(other, _)| other.has_vpn || is_apart(other)),
        exits: exits.collect(),
    })
}

/// While the link cannot be made, there is no report to take it from.
const LEAST_MTU: u32 = 1280;

/// Who sends on the replies that are due to a dead entry node, until their clients' next packets show its successor.
///
/// That is a node on the same subnet, where the network admits the same source addresses. `None` is this node.
fn stand_in(own: &Host, dead: &Host, pairs: &[(&Host, Pair<'_>)]) -> Option<NodeId> {
    let is_beside = |host: &Host| are_neighbors(dead, host);
    let is_fit = |(host, pair): &&(&Host, Pair<'_>)| {
        !own.unreachable.contains(&host.id) && pair.verdict().is_none_or(Verdict::carries_handshakes) && is_beside(host)
    };
    pairs.iter().find(is_fit).filter(|_| !is_beside(own)).map(|(host, _)| host.id)
}

fn are_neighbors(one: &Host, other: &Host) -> bool {
    one.uplinks().iter().any(|link| link.neighbor_among(other.uplinks()).is_some())
}
