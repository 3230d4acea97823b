//! Decides which node holds each floating address of one link, and answers for those that this node holds.
//!
//! Each agent publishes a list of claims and keeps a copy of every other's. A holder sends heartbeats to two
//! standbys, and a slower beacon to everyone. Every decision is taken in `rules` from those lists and from the
//! health of their authors; there is no vote.

mod announcer;
mod outbox;
mod peer;
mod prober;
mod pulse;
mod receive;
mod review;
mod roster;
mod rules;
mod session;
mod witnesses;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use moorlb_net::{Candidacies, Link, Mac, stable_hash};
use serde::{Deserialize, Serialize};

use self::announcer::Announcer;
use self::outbox::Outbox;
use self::peer::Peer;
use self::prober::Prober;
use self::pulse::Health;
use self::roster::Roster;
use self::rules::Stake;
use self::witnesses::Witnesses;
use super::Packet;
use super::frame::Claim;
use super::neighbor::Message;
use crate::{Time, millis};

const HEARTBEAT: Duration = millis(100);
/// After a restart, time to learn of a successor before announcing.
const LISTEN_FIRST: Duration = millis(600);
/// A probe's silence counts if another host was heard this recently.
const AUDIBLE_FOR: Duration = millis(150);

/// One node's part in the election on one link.
///
/// Feed it every waiting packet, call [`Self::tick`], send [`Self::take_packets`], and sleep until the deadline.
#[derive(Debug)]
pub struct Election {
    out: Outbox,
    candidacies: Candidacies,
    /// Every candidate of any address.
    nodes: BTreeSet<Mac>,
    /// The MACs of the ports of their bonds, which a balancing bond puts into its ARP messages.
    port_macs: BTreeSet<Mac>,
    stakes: BTreeMap<IpAddr, Stake>,
    peers: BTreeMap<Mac, Peer>,
    /// The peers that have claims.
    claimants: Vec<Mac>,
    /// Addresses whose holder's agent is silent, and for which this node answers with the holder's MAC.
    covered: BTreeMap<IpAddr, Mac>,
    /// Questions to other holders, to be answered here if their agent turns out to have been silent.
    overheard: VecDeque<(Time, Message)>,
    roster: Roster,
    witnesses: Witnesses,
    prober: Prober,
    announcer: Announcer,
    review_at: Option<Time>,
    heartbeat_at: Time,
    beacon_at: Time,
    changes: u64,
}

/// An address that this node holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holding {
    pub address: IpAddr,
    pub term: u32,
    pub standbys: Vec<Mac>,
    pub cause: Cause,
    pub predecessor: Option<Mac>,
}

/// Why an address came to its holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// No node held it.
    Unheld,
    HolderLost,
    /// The predecessor's node answered, but its agent did not.
    HolderStalled,
    HandedOver,
}

/// What an agent needs to carry on where its predecessor on the same node stopped.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub mac: Mac,
    pub holdings: Vec<Holding>,
    pub conflicts: BTreeMap<IpAddr, Mac>,
    /// Other agents may be restarting too, and must not lose their addresses for being slower.
    others: Vec<RememberedPeer>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct RememberedPeer {
    mac: Mac,
    kernel: Option<IpAddr>,
    claims: Vec<Claim>,
}

impl Election {
    /// Starts on a link that has carrier. `seed` must be random: it keeps old frames from being accepted.
    pub fn new(link: Link, candidacies: Candidacies, memory: Memory, seed: u64, now: Time) -> Self {
        let mut election = Self {
            out: Outbox::new(link, seed),
            candidacies: Candidacies::new(),
            nodes: BTreeSet::new(),
            port_macs: BTreeSet::new(),
            stakes: BTreeMap::new(),
            peers: BTreeMap::new(),
            claimants: Vec::new(),
            covered: BTreeMap::new(),
            overheard: VecDeque::new(),
            roster: Roster::default(),
            witnesses: Witnesses::default(),
            prober: Prober::default(),
            announcer: Announcer::default(),
            review_at: None,
            heartbeat_at: now,
            beacon_at: now,
            changes: 0,
        };
        election.restore(memory, now);
        election.set_candidacies(candidacies);
        election.review(now);
        election.out.hello(Mac::BROADCAST, true);
        election
    }

    pub fn set_candidacies(&mut self, candidacies: Candidacies) {
        let lists: BTreeMap<_, _> = candidacies.values().map(|list| (list.as_ptr(), list)).collect();
        self.nodes = lists.values().flat_map(|list| list.iter().map(|candidate| candidate.mac)).collect();
        self.candidacies = candidacies;
        self.review_soon();
    }

    pub fn set_port_macs(&mut self, macs: &BTreeSet<Mac>) {
        self.port_macs.clone_from(macs);
    }

    /// Takes new addresses and gateways. A new MAC needs a new election, started from this one's memory.
    pub fn set_link(&mut self, link: Link) {
        self.out.link = link;
        self.review_soon();
    }

    /// Does what is due, and returns when to call again if nothing arrives.
    pub fn tick(&mut self, now: Time) -> Option<Time> {
        self.knock_on_quiet_claimants(now);
        self.probe(now);
        if self.out.has_claims() && now >= self.heartbeat_at {
            self.beat(now);
        }
        if self.review_at.is_some_and(|at| now >= at) {
            self.review(now);
        }
        self.announcer.tick(&mut self.out, now);

        let claimants = self.claimants.iter().filter_map(|mac| self.peers.get(mac));
        let knocks = claimants.map(|peer| peer.pulse.knock_due(peer.patience(), self.witnesses.heard_at));
        let heartbeat = self.out.has_claims().then_some(self.heartbeat_at);
        let others = [heartbeat, self.review_at, self.prober.next_deadline(), self.announcer.next_deadline()];
        knocks.chain(others.into_iter().flatten()).min()
    }

    pub fn take_packets(&mut self) -> Vec<Packet> {
        std::mem::take(&mut self.out.packets)
    }

    /// Differs from its last value whenever [`Self::memory`] may.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    pub fn holdings(&self) -> impl Iterator<Item = &Holding> {
        self.stakes.values().filter_map(Stake::holding)
    }

    /// The addresses that another host uses. Each stays for as long as that host answers, wanted or not.
    pub fn conflicts(&self) -> &BTreeMap<IpAddr, Mac> {
        &self.prober.conflicts
    }

    /// The holders that have missed a heartbeat and not answered since.
    pub fn suspects(&self) -> impl Iterator<Item = Mac> {
        self.claimants.iter().copied().filter(|mac| self.peers.get(mac).is_some_and(|peer| peer.pulse.knocks() > 0))
    }

    pub fn memory(&self) -> Memory {
        let others = self.peers.iter().filter(|(_, peer)| !peer.claims.is_empty());
        let remember = |(mac, peer): (&Mac, &Peer)| {
            let claims = peer.claims.iter().filter(|claim| claim.state.holds()).cloned().collect();
            RememberedPeer { mac: *mac, kernel: peer.kernel, claims }
        };
        Memory {
            mac: self.out.mac,
            holdings: self.holdings().cloned().collect(),
            conflicts: self.prober.conflicts.clone(),
            others: others.map(remember).collect(),
        }
    }

    fn restore(&mut self, memory: Memory, now: Time) {
        // To everyone else a new MAC is a new node, which must outbid the old one and say so at once.
        let moved = memory.mac != self.out.mac;
        for mut holding in memory.holdings {
            holding.term = holding.term.saturating_add(moved.into());
            self.announcer.start(holding.address, if moved { now } else { now + LISTEN_FIRST });
            self.stakes.insert(holding.address, Stake::resuming(holding));
        }
        for address in memory.conflicts.keys() {
            self.prober.start(*address, prober::THOROUGH, now);
        }
        self.prober.conflicts = memory.conflicts;
        for other in memory.others {
            let peer = self.peer(other.mac, now);
            (peer.kernel, peer.claims) = (other.kernel, other.claims);
        }
    }

    fn peer(&mut self, mac: Mac, now: Time) -> &mut Peer {
        let session = self.out.session;
        self.peers.entry(mac).or_insert_with(|| Peer::new(session ^ stable_hash(&[&mac.0]), now))
    }

    fn review_soon(&mut self) {
        self.review_at = Some(Time::ZERO);
    }

    fn beat(&mut self, now: Time) {
        self.heartbeat_at = now + HEARTBEAT;
        if self.roster.beat(&mut self.out) {
            self.review_soon();
        }
        if now >= self.beacon_at {
            self.beacon_at = now + millis(self.out.beacon_millis.into()) - HEARTBEAT / 2;
            self.out.hello(Mac::BROADCAST, false);
        }
    }

    fn knock_on_quiet_claimants(&mut self, now: Time) {
        for mac in &self.claimants {
            let Some(peer) = self.peers.get_mut(mac) else { continue };
            if now < peer.pulse.knock_due(peer.patience(), self.witnesses.heard_at) {
                continue;
            }
            let before = peer.pulse.health();
            peer.pulse.knock(now, self.witnesses.heard_at);
            if let Some(address) = peer.kernel {
                self.out.knock(*mac, address);
            }
            self.out.hello(*mac, true);
            if peer.pulse.knocks() > 1 && before != Health::Dead {
                self.witnesses.call(&mut self.out, now);
            }
            if peer.pulse.health() != before {
                self.review_at = Some(now);
            }
        }
    }

    fn probe(&mut self, now: Time) {
        if self.prober.next_deadline().is_none_or(|due| now < due) {
            return;
        }
        let in_contact = self.witnesses.heard_at.is_some_and(|at| now < at + AUDIBLE_FOR);
        // With no gateway there may be nobody to hear, and with no other candidate nobody to defer to.
        let no_gateway = self.out.link.gateways.is_empty();
        let alone = |address| self.candidacies.get(&address).is_some_and(|candidates| candidates.len() == 1);
        if self.prober.tick(&mut self.out, |address| in_contact || no_gateway || alone(address), now) {
            self.review_soon();
        }
        if !no_gateway {
            self.witnesses.call(&mut self.out, now);
        }
    }
}
