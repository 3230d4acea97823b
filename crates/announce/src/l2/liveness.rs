//! Finds the dead among the nodes that this one forwards to, long before the API server does.
//!
//! Nodes are probed in turn at a fixed rate, whatever their number. One that misses its turn is asked a few more
//! times in quick succession, and is then silent until it answers again.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::Bound;
use std::time::Duration;

use super::agenda::Agenda;
use super::{Time, millis};

/// No node's turn comes more often than this.
const ROUND: Duration = millis(250);
/// The budget: 40 turns a second.
const TURN: Duration = millis(25);
const PROBES_BEFORE_SILENT: u8 = 5;

/// How a node is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// By ARP or NDP, which every host answers.
    Neighbor,
    /// By ping, which a firewall may drop: such a node is silent only if it has answered before.
    Routed,
}

#[derive(Debug, Default)]
pub struct Liveness {
    nodes: BTreeMap<IpAddr, Node>,
    retries: Agenda,
    last_turn: Option<IpAddr>,
    next_turn: Time,
}

#[derive(Debug)]
struct Node {
    reach: Reach,
    unanswered: u8,
    has_answered: bool,
    probed_at: Time,
    round_trip: Duration,
}

impl Node {
    fn given_up(&self) -> bool {
        self.unanswered > PROBES_BEFORE_SILENT
    }

    fn patience(&self) -> Duration {
        let least = if self.reach == Reach::Neighbor { millis(20) } else { millis(100) };
        least.max(self.round_trip)
    }
}

impl Liveness {
    /// Sets the nodes to probe. What is known of those that stay is kept.
    pub fn watch(&mut self, nodes: &BTreeMap<IpAddr, Reach>) {
        self.nodes.retain(|address, node| nodes.get(address) == Some(&node.reach));
        for (&address, &reach) in nodes {
            let new = Node { reach, unanswered: 0, has_answered: false, probed_at: Time::ZERO, round_trip: millis(0) };
            self.nodes.entry(address).or_insert(new);
        }
    }

    /// Takes a sign of life from `address`.
    pub fn heard(&mut self, address: IpAddr, now: Time) {
        let Some(node) = self.nodes.get_mut(&address) else { return };
        if node.reach == Reach::Routed && node.unanswered > 0 {
            node.round_trip = now.saturating_sub(node.probed_at);
        }
        (node.unanswered, node.has_answered) = (0, true);
        self.retries.remove(address);
    }

    /// Probes `address` out of turn, because something else has missed it.
    pub fn suspect(&mut self, address: IpAddr, now: Time) {
        if self.nodes.get(&address).is_some_and(|node| node.unanswered == 0) {
            self.retries.set(address, now);
        }
    }

    /// The nodes to probe now. Misses are counted, not timed, so a pause of the caller condemns nobody.
    pub fn tick(&mut self, now: Time) -> Vec<IpAddr> {
        let mut due = self.retries.take_due(now);
        if now >= self.next_turn && !self.nodes.is_empty() {
            // A few nodes take their turns together, which saves waking up for each.
            let turns = self.nodes.len().min((ROUND.as_millis() / TURN.as_millis()) as usize);
            let after = self.last_turn.map_or(Bound::Unbounded, Bound::Excluded);
            for (address, node) in self.nodes.range((after, Bound::Unbounded)).chain(&self.nodes).take(turns) {
                self.last_turn = Some(*address);
                if (node.unanswered == 0 || node.given_up()) && !due.contains(address) {
                    due.push(*address);
                }
            }
            self.next_turn = now + ROUND;
        }
        due.retain(|address| {
            let Some(node) = self.nodes.get_mut(address) else { return false };
            (node.unanswered, node.probed_at) = (node.unanswered.saturating_add(1), now);
            if !node.given_up() {
                self.retries.set(*address, now + node.patience());
            }
            true
        });
        due
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.retries.next().into_iter().chain((!self.nodes.is_empty()).then_some(self.next_turn)).min()
    }

    pub fn silent(&self) -> BTreeSet<IpAddr> {
        let silent = |node: &Node| node.given_up() && (node.has_answered || node.reach == Reach::Neighbor);
        self.nodes.iter().filter(|(_, node)| silent(node)).map(|(address, _)| *address).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(number: u16) -> IpAddr {
        [10, 0, (number >> 8) as u8, number as u8].into()
    }

    fn watching(count: u16, reach: Reach) -> Liveness {
        let mut liveness = Liveness::default();
        liveness.watch(&(0..count).map(|number| (node(number), reach)).collect());
        liveness
    }

    /// Returns the number of probes sent.
    fn run(liveness: &mut Liveness, span: std::ops::Range<u64>, alive: impl Fn(IpAddr) -> bool) -> usize {
        let mut sent = 0;
        for now in span.map(millis) {
            for address in liveness.tick(now) {
                sent += 1;
                if alive(address) {
                    liveness.heard(address, now);
                }
            }
        }
        sent
    }

    #[test]
    fn a_dead_node_is_silent_within_400_ms_and_back_within_a_round() {
        let mut liveness = watching(3, Reach::Neighbor);
        run(&mut liveness, 0..1001, |_| true);
        run(&mut liveness, 1001..1400, |address| address != node(1));
        assert_eq!(liveness.silent(), [node(1)].into());
        run(&mut liveness, 1400..1650, |_| true);
        assert_eq!(liveness.silent(), [].into());
    }

    #[test]
    fn five_hundred_nodes_cost_what_ten_do_and_all_get_their_turn() {
        assert_eq!(run(&mut watching(10, Reach::Neighbor), 0..13_000, |_| true), 520);
        assert_eq!(run(&mut watching(500, Reach::Neighbor), 0..13_000, |_| true), 520);
        let mut all_dead = watching(500, Reach::Neighbor);
        assert!(run(&mut all_dead, 0..13_000, |_| false) <= 6 * 520);
        assert_eq!(all_dead.silent().len(), 500);
    }

    #[test]
    fn a_node_that_never_answered_ping_is_not_taken_for_dead() {
        let mut liveness = watching(2, Reach::Routed);
        run(&mut liveness, 0..1000, |address| address == node(0));
        run(&mut liveness, 1000..3000, |_| false);
        assert_eq!(liveness.silent(), [node(0)].into());
    }

    #[test]
    fn our_own_pause_condemns_nobody() {
        let mut liveness = watching(1, Reach::Neighbor);
        liveness.tick(millis(0));
        liveness.tick(millis(60_000));
        assert_eq!(liveness.silent(), [].into());
    }
}
