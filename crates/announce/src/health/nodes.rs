//! Finds the dead among the nodes that this one forwards to, long before the API server does.
//!
//! A node that misses its turn is asked a few more times in quick succession, and is then silent until it answers.
//! Switches limit ARP and may answer it themselves. So a neighbour's agent is asked first, then its kernel by ping,
//! and only a node that answers neither is judged by ARP or NDP.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use moorlb_net::mix;

use super::checker::{Check, HealthChecker};
use super::pings::PingSurvey;
use super::rtt::RoundTrip;
use crate::rate::RateLimit;
use crate::{Time, millis};

const MISSES_FOR_SILENT: u32 = 5;
/// By then a ping has gone unanswered too.
const MISSES_FOR_ARP: u32 = 2;
const LAST_MISS: u32 = MISSES_FOR_SILENT - 1;
const RESOLVE_EVERY: Duration = Duration::from_secs(1);
/// Until the round trip is known. Five of these reach round the world.
const FIRST_TIMEOUT: Duration = millis(100);
/// Times the number of nodes, the pause between two ARP requests to one: each then sends and answers two a second.
const ARP_PAUSE_PER_NODE: Duration = millis(500);
/// Kubernetes has noticed a dead node by then. A live one has begun to drop pings, and ARP must count again.
const TRUST_PING_FOR: Duration = Duration::from_secs(120);

/// How a node is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// On a shared link, where every host answers ARP or NDP at least.
    Neighbor,
    /// By ping, which a firewall may drop: such a node is silent only if it has answered before.
    Routed,
}

/// What to send to a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeProbe {
    /// A frame to its agent.
    Echo,
    Ping,
    /// ARP or NDP, to the MAC that it had.
    Poll,
    /// ARP or NDP by broadcast, in case its MAC has changed.
    Resolve,
}

/// What has come from a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    /// With the round trip.
    Echo(Duration),
    Ping(Duration),
    /// By ARP or NDP. A switch may have sent it.
    NeighborReply,
    /// Any other ARP or NDP, which a switch does not make up.
    NeighborRequest,
}

/// How one node is being checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeCheck {
    /// What its turns rely on.
    pub probe: NodeProbe,
    pub round_trip: Option<Duration>,
    pub timeout: Duration,
}

#[derive(Debug)]
pub struct NodeProber {
    checker: HealthChecker<IpAddr, Node>,
    pings: PingSurvey,
    seed: u64,
    arp_pause: Duration,
    /// For the ARP and NDP that no verdict waits for: to a node that has missed a ping, and to a silent one.
    resolving: RateLimit,
    rechecking: RateLimit,
    /// Silent nodes that something has just answered ARP or NDP for.
    to_ping: Vec<IpAddr>,
}

#[derive(Debug)]
struct Node {
    reach: Reach,
    heard_at: Option<Time>,
    agent_answers: bool,
    round_trip: RoundTrip,
    /// When the probe of the latest sample was sent.
    measured_at: Option<Time>,
    /// When ARP or NDP was last sent, if no reply has come since.
    asked_at: Option<Time>,
    rest_until: Time,
    /// It answers only ARP or NDP, and has just done so.
    is_resting: bool,
}

impl Check for Node {
    // 40 turns a second. Taking a few together saves waking up for each.
    const INTERVAL: Duration = millis(250);
    const TURNS_PER_ROUND: usize = 10;
    const BATCH_GAP: Duration = Duration::ZERO;

    fn timeout(&self, misses: u32) -> Option<Duration> {
        (misses < MISSES_FOR_SILENT && (misses > 0 || !self.is_resting)).then(|| self.probe_timeout())
    }

    fn missed(&mut self, misses: u32) -> bool {
        self.agent_answers = false;
        misses <= MISSES_FOR_SILENT
    }
}

impl Node {
    fn new(reach: Reach) -> Self {
        Self {
            reach,
            heard_at: None,
            agent_answers: reach == Reach::Neighbor,
            round_trip: RoundTrip::default(),
            measured_at: None,
            asked_at: None,
            rest_until: Time::ZERO,
            is_resting: false,
        }
    }

    /// An answer that a later probe's has overtaken was held up by a stalled agent, and says nothing of the distance.
    fn measure(&mut self, round_trip: Duration, now: Time) {
        let sent_at = Some(now.saturating_sub(round_trip));
        if sent_at >= self.measured_at {
            self.measured_at = sent_at;
            self.round_trip.record(round_trip);
        }
    }

    fn probe_timeout(&self) -> Duration {
        let floor = if self.reach == Reach::Neighbor { millis(20) } else { millis(100) };
        self.round_trip.timeout(floor).unwrap_or(FIRST_TIMEOUT)
    }
}

impl NodeProber {
    /// `seed` should differ from node to node.
    pub fn new(seed: u64) -> Self {
        Self {
            checker: HealthChecker::default(),
            pings: PingSurvey::new(seed),
            seed,
            arp_pause: ARP_PAUSE_PER_NODE,
            resolving: RateLimit::new(RESOLVE_EVERY, 1),
            rechecking: RateLimit::new(RESOLVE_EVERY, 1),
            to_ping: Vec::new(),
        }
    }

    /// Sets the nodes to probe, among so many `others` in the cluster. What is known of those that stay is kept.
    pub fn follow(&mut self, nodes: &BTreeMap<IpAddr, Reach>, others: usize) {
        self.checker.retain(|address, node| nodes.get(address) == Some(&node.reach));
        for (&address, &reach) in nodes {
            self.checker.add(address, Node::new(reach));
        }
        let neighbors = nodes.iter().filter(|(_, reach)| **reach == Reach::Neighbor);
        self.pings.follow(neighbors.map(|(address, _)| *address).collect(), others);
        self.arp_pause = ARP_PAUSE_PER_NODE * others.max(1) as u32;
    }

    /// Takes an earlier agent's word that the node has fallen silent, until it answers.
    pub fn presume_silent(&mut self, address: IpAddr) {
        self.checker.presume_missed(&address, MISSES_FOR_SILENT);
        if let Some(node) = self.checker.get_mut(&address).filter(|node| node.reach == Reach::Routed) {
            // It would not have counted as silent if it had never answered.
            node.heard_at = Some(Time::ZERO);
        }
    }

    pub fn heard(&mut self, address: IpAddr, sign: Sign, now: Time) {
        let Some((_, misses)) = self.checker.get(&address) else { return };
        let Some(node) = self.checker.get_mut(&address) else { return };
        match sign {
            Sign::Echo(round_trip) => {
                node.agent_answers = true;
                node.measure(round_trip, now);
            }
            Sign::Ping(round_trip) => {
                self.pings.answered(address, now);
                node.measure(round_trip, now);
            }
            Sign::NeighborReply if self.pings.answers(address) => {
                if node.asked_at.take().is_some() && misses >= MISSES_FOR_SILENT {
                    self.to_ping.push(address);
                }
                return;
            }
            Sign::NeighborReply => {
                node.asked_at.take().into_iter().for_each(|at| node.measure(now.saturating_sub(at), now));
                // Nodes that began together drift apart.
                let share = 192 + (mix(self.seed ^ now.as_micros() as u64) % 128) as u32;
                node.rest_until = now + self.arp_pause * share / 256;
            }
            Sign::NeighborRequest if misses >= MISSES_FOR_SILENT => self.pings.forget(address),
            Sign::NeighborRequest => {}
        }
        node.heard_at = Some(now);
        self.checker.answered(&address, now);
    }

    /// Probes `address` out of turn, because something else has missed it.
    pub fn suspect(&mut self, address: IpAddr, now: Time) {
        let is_waited_for = self.checker.get(&address).is_some_and(|(node, misses)| misses > 0 || !node.is_resting);
        if let Some(node) = self.checker.get_mut(&address).filter(|_| !is_waited_for) {
            node.rest_until = now;
            node.is_resting = false;
            // Nothing waits for the probes that a resting node was sent.
            self.checker.answered(&address, now);
        }
        self.checker.expedite(&address, now);
    }

    /// What to send now.
    pub fn tick(&mut self, now: Time) -> Vec<(IpAddr, NodeProbe)> {
        for (address, node) in self.checker.iter_mut() {
            node.is_resting = now < node.rest_until && !node.agent_answers && !self.pings.answers(*address);
        }
        let mut probes = Vec::new();
        for address in self.checker.tick(now) {
            probes.extend(self.probes_for(address, now).into_iter().map(|probe| (address, probe)));
        }
        probes.extend(self.recheck_silent(now).map(|address| (address, NodeProbe::Resolve)));
        let is_alive =
            |address| self.checker.get(&address).is_some_and(|(node, _)| node.agent_answers && node.heard_at.is_some());
        let pings = self.pings.tick(is_alive, now).into_iter().chain(self.to_ping.drain(..));
        probes.extend(pings.map(|address| (address, NodeProbe::Ping)));
        probes
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.checker.next_deadline()
    }

    pub fn silent(&self) -> BTreeSet<IpAddr> {
        let can_answer = |node: &Node| node.heard_at.is_some() || node.reach == Reach::Neighbor;
        let silent = self.checker.iter().filter(|(_, node, misses)| *misses >= MISSES_FOR_SILENT && can_answer(node));
        silent.map(|(address, ..)| *address).collect()
    }

    pub fn agent_answers(&self, address: IpAddr) -> bool {
        self.checker.get(&address).is_some_and(|(node, _)| node.agent_answers)
    }

    pub fn checks(&self) -> impl Iterator<Item = NodeCheck> {
        self.checker.iter().map(|(address, node, _)| {
            let probe = match node.reach {
                Reach::Neighbor if node.agent_answers => NodeProbe::Echo,
                Reach::Neighbor if !self.pings.answers(*address) => NodeProbe::Poll,
                Reach::Neighbor | Reach::Routed => NodeProbe::Ping,
            };
            NodeCheck { probe, round_trip: node.round_trip.estimate(), timeout: node.probe_timeout() }
        })
    }

    fn probes_for(&mut self, address: IpAddr, now: Time) -> Vec<NodeProbe> {
        use NodeProbe::{Echo, Ping, Poll, Resolve};
        let Some((node, misses)) = self.checker.get(&address) else { return Vec::new() };
        let answers_ping = self.pings.answers(address);
        let probes = match misses {
            _ if node.reach == Reach::Routed => vec![Ping],
            // Each ping to a dead neighbour would have the kernel broadcast for it.
            MISSES_FOR_SILENT.. => vec![Echo],
            0 if node.agent_answers => vec![Echo],
            0 if !answers_ping && !node.is_resting => vec![Echo, Ping, Poll],
            MISSES_FOR_ARP | LAST_MISS if !answers_ping => vec![Echo, Ping, Resolve],
            MISSES_FOR_ARP if self.resolving.take(now) => vec![Echo, Ping, Resolve],
            _ => vec![Echo, Ping],
        };
        if let Some(node) = self.checker.get_mut(&address).filter(|_| matches!(probes.last(), Some(Poll | Resolve))) {
            // A reply may be to any of the retries, and the first gives the safer round trip.
            node.asked_at = node.asked_at.filter(|_| misses > 0).or(Some(now));
        }
        probes
    }

    /// The silent neighbour that has waited longest to be asked for.
    fn recheck_silent(&mut self, now: Time) -> Option<IpAddr> {
        let is_silent = |(_, node, misses): &(_, &Node, u32)| {
            let has_waited = node.heard_at.is_none_or(|at| now >= at + 2 * RESOLVE_EVERY);
            *misses >= MISSES_FOR_SILENT && node.reach == Reach::Neighbor && has_waited
        };
        let (&address, ..) = self.checker.iter().filter(is_silent).min_by_key(|(_, node, _)| node.rest_until)?;
        let node = self.checker.get_mut(&address).filter(|_| self.rechecking.take(now))?;
        node.asked_at = Some(now);
        node.rest_until = now;
        if node.heard_at.is_some_and(|at| now >= at + TRUST_PING_FOR) {
            self.pings.forget(address);
        }
        Some(address)
    }
}

#[cfg(test)]
mod tests;
