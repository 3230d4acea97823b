//! Finds the dead among the nodes that this one forwards to, long before the API server does.
//!
//! A node that misses its turn is asked a few more times in quick succession, and is then silent until it answers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use super::checker::{Check, HealthChecker};
use crate::{Time, millis};

const MISSES_FOR_SILENT: u32 = 5;

/// How a node is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// By ARP or NDP, which every host answers.
    Neighbor,
    /// By ping, which a firewall may drop: such a node is silent only if it has answered before.
    Routed,
}

#[derive(Debug, Default)]
pub struct NodeProber {
    checker: HealthChecker<IpAddr, Node>,
}

#[derive(Debug)]
struct Node {
    reach: Reach,
    has_answered: bool,
    round_trip: Duration,
}

impl Check for Node {
    // 40 turns a second. Taking a few together saves waking up for each.
    const INTERVAL: Duration = millis(250);
    const TURNS_PER_ROUND: usize = 10;
    const BATCH_GAP: Duration = Duration::ZERO;

    fn timeout(&self, misses: u32) -> Option<Duration> {
        let timeout = match self.reach {
            Reach::Neighbor => millis(20),
            Reach::Routed => millis(100).max(self.round_trip),
        };
        (misses < MISSES_FOR_SILENT).then_some(timeout)
    }

    fn missed(&mut self, misses: u32) -> bool {
        misses <= MISSES_FOR_SILENT
    }
}

impl NodeProber {
    /// Sets the nodes to probe. What is known of those that stay is kept.
    pub fn follow(&mut self, nodes: &BTreeMap<IpAddr, Reach>) {
        self.checker.retain(|address, node| nodes.get(address) == Some(&node.reach));
        for (&address, &reach) in nodes {
            self.checker.add(address, Node { reach, has_answered: false, round_trip: Duration::ZERO });
        }
    }

    /// Takes a sign of life from `address`.
    pub fn heard(&mut self, address: IpAddr, now: Time) {
        let round_trip = self.checker.answered(&address, now);
        if let Some(node) = self.checker.get_mut(&address) {
            node.has_answered = true;
            node.round_trip = round_trip.unwrap_or(node.round_trip);
        }
    }

    /// Probes `address` out of turn, because something else has missed it.
    pub fn suspect(&mut self, address: IpAddr, now: Time) {
        self.checker.expedite(&address, now);
    }

    /// The nodes to probe now.
    pub fn tick(&mut self, now: Time) -> Vec<IpAddr> {
        self.checker.tick(now)
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.checker.next_deadline()
    }

    pub fn silent(&self) -> BTreeSet<IpAddr> {
        let can_answer = |node: &Node| node.has_answered || node.reach == Reach::Neighbor;
        let silent = self.checker.iter().filter(|(_, node, misses)| *misses >= MISSES_FOR_SILENT && can_answer(node));
        silent.map(|(address, ..)| *address).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(number: u16) -> IpAddr {
        [10, 0, (number >> 8) as u8, number as u8].into()
    }

    fn watching(count: u16, reach: Reach) -> NodeProber {
        let mut prober = NodeProber::default();
        prober.follow(&(0..count).map(|number| (node(number), reach)).collect());
        prober
    }

    /// Returns the number of probes sent.
    fn run(prober: &mut NodeProber, span: std::ops::Range<u64>, alive: impl Fn(IpAddr) -> bool) -> usize {
        let mut sent = 0;
        for now in span.map(millis) {
            for address in prober.tick(now) {
                sent += 1;
                if alive(address) {
                    prober.heard(address, now);
                }
            }
        }
        sent
    }

    #[test]
    fn a_dead_node_is_silent_within_400_ms_and_back_within_a_round() {
        let mut prober = watching(3, Reach::Neighbor);
        run(&mut prober, 0..1001, |_| true);
        run(&mut prober, 1001..1400, |address| address != node(1));
        assert_eq!(prober.silent(), [node(1)].into());
        run(&mut prober, 1400..1650, |_| true);
        assert_eq!(prober.silent(), [].into());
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
        let mut prober = watching(2, Reach::Routed);
        run(&mut prober, 0..1000, |address| address == node(0));
        run(&mut prober, 1000..3000, |_| false);
        assert_eq!(prober.silent(), [node(0)].into());
    }

    #[test]
    fn our_own_pause_condemns_nobody() {
        let mut prober = watching(1, Reach::Neighbor);
        prober.tick(millis(0));
        prober.tick(millis(60_000));
        assert_eq!(prober.silent(), [].into());
    }
}
