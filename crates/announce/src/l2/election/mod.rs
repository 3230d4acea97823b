//! Decides which node holds each floating address of one link, and answers for those that this node holds.
//!
//! Each agent publishes a list of claims and keeps a copy of every other's. A holder sends heartbeats to two
//! standbys, and a slower beacon to everyone. Every decision is taken in `rules` from those lists and from the
//! health and fitness of their authors; there is no vote. docs/election.md describes the protocol.

mod announcer;
mod audience;
mod budget;
mod conflict_detection;
mod evaluate;
mod fitness;
mod heartbeat;
mod open;
mod outbox;
mod peer;
mod ranking;
mod reachability;
mod receive;
mod replay;
mod rules;
mod standbys;
mod unheard;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use moorlb_net::health::Fitness;
use moorlb_net::{Candidacies, Link, Mac, stable_hash};
use serde::{Deserialize, Serialize};

use self::announcer::Announcer;
use self::conflict_detection::ConflictDetector;
use self::fitness::OwnFitness;
use self::heartbeat::Health;
use self::outbox::Outbox;
use self::peer::Peer;
use self::ranking::Ranking;
use self::reachability::Reachability;
use self::rules::AddressState;
use self::standbys::Standbys;
use self::unheard::Unheard;
use super::Packet;
use super::frame::{Claim, Frame};
use super::neighbor::Message;
use crate::health::PingSurvey;
use crate::{Time, millis};

/// What the polls leave of a failover's 200 ms. Fewer polls would take a short freeze for death.
const HEARTBEAT: Duration = millis(40);
/// After a restart, time to learn of a successor before announcing.
const LISTEN_FIRST: Duration = millis(600);
/// Time to learn the others' claims, or a node that joins would probe for every address in use.
const LISTEN_BEFORE_PROBING: Duration = millis(50);
/// A probe's silence counts if another host was heard this recently.
const CONTACT_VALID_FOR: Duration = millis(150);

/// One node's part in the election on one link.
///
/// Feed it every waiting packet, call [`Self::tick`], send [`Self::take_packets`] and [`Self::take_pings`], and sleep
/// until the deadline.
#[derive(Debug)]
pub struct Election {
    out: Outbox,
    fitness: OwnFitness,
    candidacies: Candidacies,
    /// Started by [`Self::open`].
    is_open: bool,
    /// Every candidate of any address.
    nodes: BTreeSet<Mac>,
    /// The MACs of the ports of their bonds, which a balancing bond puts into its ARP messages.
    port_macs: BTreeSet<Mac>,
    addresses: BTreeMap<IpAddr, AddressState>,
    peers: BTreeMap<Mac, Peer>,
    /// The peers that have claims.
    claimants: Vec<Mac>,
    /// Addresses whose holder's agent is silent, and for which this node answers with the holder's MAC.
    proxied: BTreeMap<IpAddr, Mac>,
    /// Requests to other holders, to be answered here if their agent turns out to have been silent.
    pending_requests: VecDeque<(Time, Message)>,
    standbys: Standbys,
    reachability: Reachability,
    /// Which claimants answer ping.
    pings: PingSurvey,
    unheard: Unheard,
    ranking: Ranking,
    detector: ConflictDetector,
    announcer: Announcer,
    probe_from: Time,
    evaluate_at: Option<Time>,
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
    /// Set if the predecessor was unfit, and this node fitter. Not stored: the agent stores the reason that it reports.
    #[serde(skip)]
    pub predecessor_fitness: Option<Fitness>,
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
pub struct SavedState {
    pub mac: Mac,
    pub holdings: Vec<Holding>,
    pub conflicts: BTreeMap<IpAddr, Mac>,
    /// Other agents may be restarting too, and must not lose their addresses for being slower.
    others: Vec<SavedPeer>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct SavedPeer {
    mac: Mac,
    kernel: Option<IpAddr>,
    claims: Vec<Claim>,
}

impl Election {
    /// Starts on a link that has carrier. `seed` must be random: it keeps old frames from being accepted.
    pub fn new(link: Link, candidacies: Candidacies, saved: SavedState, seed: u64, now: Time) -> Self {
        let mut election = Self {
            reachability: Reachability::new(link.mac.unwrap_or_default()),
            out: Outbox::new(link, seed),
            fitness: OwnFitness::default(),
            candidacies: Candidacies::new(),
            is_open: false,
            nodes: BTreeSet::new(),
            port_macs: BTreeSet::new(),
            addresses: BTreeMap::new(),
            peers: BTreeMap::new(),
            claimants: Vec::new(),
            proxied: BTreeMap::new(),
            pending_requests: VecDeque::new(),
            standbys: Standbys::default(),
            pings: PingSurvey::new(seed),
            unheard: Unheard::default(),
            ranking: Ranking::default(),
            detector: ConflictDetector::default(),
            announcer: Announcer::default(),
            probe_from: now + LISTEN_BEFORE_PROBING,
            evaluate_at: None,
            heartbeat_at: now,
            beacon_at: now,
            changes: 0,
        };
        election.restore(saved, now);
        election.set_candidacies(candidacies);
        election.evaluate(now);
        election.out.hello(Mac::BROADCAST, true);
        election
    }

    pub fn set_candidacies(&mut self, candidacies: Candidacies) {
        let lists: BTreeMap<_, _> = candidacies.values().map(|list| (list.as_ptr(), list)).collect();
        self.nodes = lists.values().flat_map(|list| list.iter().map(|candidate| candidate.mac)).collect();
        self.announcer.audience.retain(|address| candidacies.contains_key(address), &self.out.link.gateways);
        self.candidacies = candidacies;
        self.evaluate_soon();
    }

    /// Takes effect at the next [`Self::tick`]. A node is fit until it is told otherwise.
    pub fn set_fitness(&mut self, fitness: Fitness) {
        self.fitness.set(fitness);
    }

    pub fn set_port_macs(&mut self, macs: &BTreeSet<Mac>) {
        self.port_macs.clone_from(macs);
    }

    /// Takes the packets that this node has received so far for each address, so that the busiest fail over first.
    pub fn set_traffic(&mut self, packets: &BTreeMap<IpAddr, u64>, now: Time) {
        let count = |holding: &Holding| (holding.address, packets.get(&holding.address).copied().unwrap_or(0));
        let totals = self.holdings().map(count).collect();
        if self.ranking.update(totals, now) {
            self.evaluate_soon();
        }
    }

    /// Takes new addresses and gateways. A new MAC needs a new election, started from this one's saved state.
    pub fn set_link(&mut self, link: Link) {
        self.out.link = link;
        self.evaluate_soon();
    }

    /// Does what is due, and returns when to call again if nothing arrives.
    pub fn tick(&mut self, now: Time) -> Option<Time> {
        self.advertise_fitness(now);
        self.poll_quiet_claimants(now);
        self.survey_pings(now);
        self.probe(now);
        self.changes += u64::from(self.unheard.tick(&mut self.out, now));
        if self.out.has_claims() && now >= self.heartbeat_at {
            self.send_heartbeats(now);
        }
        if self.evaluate_at.is_some_and(|at| now >= at) {
            self.evaluate(now);
        }
        self.announcer.tick(&mut self.out, now);

        let claimants = self.claimants.iter().filter_map(|mac| self.peers.get(mac));
        let polls = claimants.map(|peer| peer.monitor.poll_due(peer.timing(), self.reachability.heard_at));
        let heartbeat = self.out.has_claims().then_some(self.heartbeat_at);
        let others = [
            heartbeat,
            self.evaluate_at,
            self.detector.next_deadline(),
            self.announcer.next_deadline(&self.out),
            self.unheard.next_deadline(),
            self.fitness.next_deadline(),
        ];
        polls.chain(others.into_iter().flatten()).min()
    }

    pub fn take_packets(&mut self) -> Vec<Packet> {
        std::mem::take(&mut self.out.packets)
    }

    /// The addresses to ping through this link.
    pub fn take_pings(&mut self) -> Vec<IpAddr> {
        std::mem::take(&mut self.out.pings)
    }

    /// Differs from its last value whenever [`Self::saved_state`] or [`Self::unheard`] may.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    pub fn holdings(&self) -> impl Iterator<Item = &Holding> {
        self.addresses.values().filter_map(AddressState::holding)
    }

    /// The addresses that another host uses. Each stays for as long as that host answers, wanted or not.
    pub fn conflicts(&self) -> &BTreeMap<IpAddr, Mac> {
        &self.detector.conflicts
    }

    /// The holders that have missed a heartbeat and not answered since.
    pub fn suspects(&self) -> impl Iterator<Item = Mac> {
        self.claimants.iter().copied().filter(|mac| self.peers.get(mac).is_some_and(|peer| peer.monitor.is_suspect()))
    }

    /// The candidates whose agent is at work on the link, though none of its frames arrive.
    pub fn unheard(&self) -> impl Iterator<Item = Mac> {
        self.unheard.confirmed()
    }

    /// The round trip to the farthest holder.
    pub fn longest_round_trip(&self) -> Option<Duration> {
        self.claimants.iter().filter_map(|mac| self.peers.get(mac)?.round_trip.estimate()).max()
    }

    /// How many addresses wait for the pace to allow an announcement.
    pub fn waiting_announcements(&self) -> usize {
        self.announcer.waiting()
    }

    pub fn saved_state(&self) -> SavedState {
        let others = self.peers.iter().filter(|(_, peer)| !peer.claims.is_empty());
        let save = |(mac, peer): (&Mac, &Peer)| {
            let claims = peer.claims.iter().filter(|claim| claim.state.holds()).cloned().collect();
            SavedPeer { mac: *mac, kernel: peer.kernel, claims }
        };
        SavedState {
            mac: self.out.mac,
            holdings: self.holdings().cloned().collect(),
            conflicts: self.detector.conflicts.clone(),
            others: others.map(save).collect(),
        }
    }

    fn restore(&mut self, saved: SavedState, now: Time) {
        // To everyone else a new MAC is a new node, which must outbid the old one and say so at once.
        let moved = saved.mac != self.out.mac;
        for mut holding in saved.holdings {
            holding.term = holding.term.saturating_add(moved.into());
            if moved {
                self.announcer.start(holding.address, 0);
            } else {
                self.announcer.refresh(holding.address, now + LISTEN_FIRST);
            }
            self.addresses.insert(holding.address, AddressState::resuming(holding));
        }
        for address in saved.conflicts.keys() {
            self.detector.start(*address, conflict_detection::SLOW_SPACING, now);
        }
        self.detector.conflicts = saved.conflicts;
        for other in saved.others {
            let peer = self.peer(other.mac, now);
            peer.kernel = other.kernel;
            peer.claims = other.claims;
        }
    }

    fn peer(&mut self, mac: Mac, now: Time) -> &mut Peer {
        let session = self.out.session;
        self.peers.entry(mac).or_insert_with(|| Peer::new(session ^ stable_hash(&[&mac.0]), now))
    }

    fn evaluate_soon(&mut self) {
        self.evaluate_at = Some(Time::ZERO);
    }

    fn advertise_fitness(&mut self, now: Time) {
        if !self.fitness.tick(now) {
            return;
        }
        if self.out.fitness != self.fitness.advertised() {
            self.out.fitness = self.fitness.advertised();
            self.heartbeat_at = now;
            self.beacon_at = now;
        }
        // Before any frame tells of the change, or two standbys could each find itself first in a list of its own.
        self.evaluate(now);
    }

    fn send_heartbeats(&mut self, now: Time) {
        self.heartbeat_at = now + HEARTBEAT;
        if self.standbys.send_heartbeats(&mut self.out) {
            // If it is the heartbeats that no longer get through, this tells the standby.
            let first = self.holdings().next().map(|holding| holding.address);
            first.into_iter().for_each(|address| self.announcer.refresh(address, now + unheard::QUIET_FOR));
            self.evaluate_soon();
        }
        if now >= self.beacon_at {
            self.beacon_at = now + millis(self.out.beacon_millis.into()) - HEARTBEAT / 2;
            self.out.hello(Mac::BROADCAST, false);
        }
    }

    fn poll_quiet_claimants(&mut self, now: Time) {
        for mac in &self.claimants {
            let Some(peer) = self.peers.get_mut(mac) else { continue };
            if now < peer.monitor.poll_due(peer.timing(), self.reachability.heard_at) {
                continue;
            }
            let before = peer.monitor.health();
            let with_arp = peer.monitor.poll(now, peer.timing(), self.reachability.heard_at);
            if let Some(address) = peer.kernel {
                self.out.ping(address);
                if with_arp && !self.pings.answers(address) {
                    self.out.poll(*mac, address, now);
                }
            }
            // An agent that is known to be stalled will answer late, which says nothing of its distance.
            let is_stalled = matches!(before, Health::Late | Health::Stalled | Health::Abandoned);
            let challenge = if is_stalled { 0 } else { peer::timestamp(now) };
            self.out.send(*mac, Frame { wants_reply: true, challenge, ..Frame::default() });
            if peer.monitor.polls() > 1 && before != Health::Dead {
                self.reachability.solicit(&mut self.out, &self.nodes, Some(*mac), now);
            }
            if peer.monitor.health() != before {
                self.evaluate_at = Some(now);
            }
        }
    }

    fn survey_pings(&mut self, now: Time) {
        // Its verdicts move nothing, and the candidates do not count it among those that ask.
        if !self.nodes.contains(&self.out.mac) {
            return;
        }
        let is_heard = |peer: &&Peer| peer.monitor.health() == Health::Present && peer.monitor.polls() == 0;
        let heard = || self.claimants.iter().filter_map(|mac| self.peers.get(mac)).filter(is_heard);
        if let Some(address) = self.pings.tick(|address| heard().any(|peer| peer.kernel == Some(address)), now) {
            self.out.ping(address);
        }
    }

    fn probe(&mut self, now: Time) {
        if self.detector.next_deadline().is_none_or(|due| now < due) {
            return;
        }
        let in_contact = self.reachability.heard_at.is_some_and(|at| now < at + CONTACT_VALID_FOR);
        // With no gateway there may be nobody to hear, and with no other candidate nobody to defer to.
        let no_gateway = self.out.link.gateways.is_empty();
        let alone = |address| self.candidacies.get(&address).is_some_and(|candidates| candidates.len() == 1);
        if self.detector.tick(&mut self.out, |address| in_contact || no_gateway || alone(address), now) {
            self.evaluate_soon();
        }
        if !no_gateway {
            self.reachability.solicit(&mut self.out, &self.nodes, None, now);
        }
    }
}
