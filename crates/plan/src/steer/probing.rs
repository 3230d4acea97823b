//! Finds out, for each other node, whether direct return works.
//!
//! A foreign probe tries what direct return needs. When that fails, a plain one tells a network that filters source
//! addresses from a node that cannot be reached at all.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use moorlb_api::steer::Uplink;
use moorlb_net::{Family, Link, Peer, Probe};

const ROUTINE: Duration = Duration::from_secs(1);
/// While a verdict is in doubt.
const HURRIED: Duration = Duration::from_millis(50);
/// Pairs in one round. In a larger cluster each is probed less often.
const BUDGET: usize = 64;
const MISSES_FOR_UNANSWERED: u32 = 20;
const MISSES_FOR_FILTERED: u32 = 6;

/// This node and one other, on one link and in one family.
#[derive(Clone, Debug, PartialEq)]
pub struct Pair {
    key: Key,
    probe: Probe,
    /// A node or link that is known to be down keeps its verdict, so that it is used at once when it is back.
    down: bool,
}

#[derive(Default)]
pub struct Prober {
    states: BTreeMap<Key, State>,
    rounds: u64,
}

/// Link, family, node.
type Key = (String, Family, String);

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Direct,
    Filtered,
    Unanswered,
}

#[derive(Default)]
struct State {
    /// `None` while it must not be probed.
    probe: Option<Probe>,
    outcome: Option<Outcome>,
    /// The round in which it was last probed.
    round: u64,
    /// Foreign probes lost in a row.
    misses: u32,
    /// Of the latest of those, how many in a row had their plain probe answered.
    plain_answers: u32,
}

impl Pair {
    pub(super) fn new(link: &Link, node: &str, peer: Peer, (own_address, peer_address): (IpAddr, IpAddr)) -> Self {
        Self {
            key: (link.name.clone(), Family::of(own_address), node.to_owned()),
            probe: Probe { peer, own_address, peer_address, foreign: true },
            down: !(link.up && peer.alive),
        }
    }
}

impl Prober {
    /// Starts from an earlier agent's verdicts, so that a restart changes nothing.
    pub fn resume(links: &[Uplink]) -> Self {
        let mut prober = Self::default();
        for link in links {
            for (family, reach) in [(Family::V4, &link.ipv4), (Family::V6, &link.ipv6)] {
                let lists = [&reach.direct, &reach.filtered, &reach.unanswered];
                for (nodes, outcome) in lists.into_iter().zip([Outcome::Direct, Outcome::Filtered, Outcome::Unanswered])
                {
                    let state = || State { outcome: Some(outcome), ..State::default() };
                    prober.states.extend(nodes.iter().map(|node| ((link.name.clone(), family, node.clone()), state())));
                }
            }
        }
        prober
    }

    pub fn follow(&mut self, pairs: &[Pair]) {
        let mut known = std::mem::take(&mut self.states);
        for pair in pairs {
            let state = known.remove(&pair.key).unwrap_or_default();
            self.states.insert(pair.key.clone(), State { probe: (!pair.down).then_some(pair.probe), ..state });
        }
    }

    /// The probes to send now. Call [`Self::hear`] after [`Self::pause`].
    pub fn round(&mut self) -> Vec<Probe> {
        self.rounds += 1;
        let hurried = self.pause() == HURRIED;
        let due = |state: &&mut State| state.probe.is_some() && (state.is_in_doubt() || !hurried);
        let mut states: Vec<_> = self.states.values_mut().filter(due).collect();
        states.sort_by_key(|state| state.round);
        let mut probes = Vec::new();
        for state in states.into_iter().take(BUDGET) {
            state.round = self.rounds;
            probes.extend(state.probe);
            if state.misses > 0 {
                probes.extend(state.probe.map(|probe| Probe { foreign: false, ..probe }));
            }
        }
        probes
    }

    pub fn pause(&self) -> Duration {
        if self.states.values().any(|state| state.probe.is_some() && state.is_in_doubt()) { HURRIED } else { ROUTINE }
    }

    pub fn lacks_a_verdict(&self) -> bool {
        self.states.values().any(|state| state.probe.is_some() && state.outcome.is_none())
    }

    /// Returns whether any verdict has changed.
    pub fn hear(&mut self, answered: impl Fn(&Probe) -> bool) -> bool {
        let mut changed = false;
        for state in self.states.values_mut() {
            let (Some(probe), before) = (state.probe, state.outcome) else { continue };
            if answered(&probe) {
                (state.outcome, state.misses, state.plain_answers) = (Some(Outcome::Direct), 0, 0);
            } else if state.round == self.rounds {
                let plain = answered(&Probe { foreign: false, ..probe });
                state.misses = state.misses.saturating_add(1);
                state.plain_answers = if plain { state.plain_answers.saturating_add(1) } else { 0 };
                if state.plain_answers >= MISSES_FOR_FILTERED {
                    state.outcome = Some(Outcome::Filtered);
                } else if !plain && state.misses >= MISSES_FOR_UNANSWERED && before != Some(Outcome::Filtered) {
                    state.outcome = Some(Outcome::Unanswered);
                }
            }
            changed |= state.outcome != before;
        }
        changed
    }

    /// Adds the verdicts on the nodes that still exist. The others are forgotten only after the plan.
    pub(super) fn annotate(&self, mut link: Uplink, exists: impl Fn(&str) -> bool) -> Uplink {
        let on_link = self.states.iter().filter(|((name, _, node), _)| *name == link.name && exists(node));
        for ((_, family, node), state) in on_link {
            let reach = if *family == Family::V4 { &mut link.ipv4 } else { &mut link.ipv6 };
            match state.outcome {
                Some(Outcome::Direct) => reach.direct.insert(node.clone()),
                Some(Outcome::Filtered) => reach.filtered.insert(node.clone()),
                Some(Outcome::Unanswered) => reach.unanswered.insert(node.clone()),
                None => continue,
            };
        }
        link
    }
}

impl State {
    fn is_in_doubt(&self) -> bool {
        self.outcome.is_none() || (self.outcome == Some(Outcome::Direct) && self.misses > 0)
    }
}

#[cfg(test)]
mod tests {
    use moorlb_net::{Mac, NodeId};

    use super::*;

    fn pairs(count: u32, alive: bool) -> Vec<Pair> {
        let link = Link { name: "eth0".into(), up: true, ..Link::default() };
        let peer = |node| Peer { node: NodeId(node), link: 2, mac: Mac([2; 6]), own_mac: Mac([4; 6]), alive };
        let addresses = ([192, 0, 2, 1].into(), [192, 0, 2, 2].into());
        (0..count).map(|node| Pair::new(&link, &format!("n{node}"), peer(node), addresses)).collect()
    }

    /// How many peers are direct, filtered and unanswered after some rounds on a network that passes some probes.
    fn after(prober: &mut Prober, rounds: u32, passes: fn(&Probe) -> bool) -> [usize; 3] {
        for _ in 0..rounds {
            let sent = prober.round();
            assert!(sent.len() <= 2 * BUDGET);
            prober.hear(|probe| sent.contains(probe) && passes(probe));
        }
        let reach = prober.annotate(Uplink { name: "eth0".into(), ..Uplink::default() }, |_| true).ipv4;
        [reach.direct.len(), reach.filtered.len(), reach.unanswered.len()]
    }

    #[test]
    fn the_verdict_follows_the_network_but_not_a_few_lost_probes() {
        let mut prober = Prober::default();
        prober.follow(&pairs(1, true));
        assert_eq!(after(&mut prober, 1, |_| true), [1, 0, 0]);
        assert_eq!(after(&mut prober, 10, |_| false), [1, 0, 0]);
        assert_eq!(prober.pause(), HURRIED);
        assert_eq!(after(&mut prober, 10, |_| false), [0, 0, 1]);
        assert_eq!(after(&mut prober, 6, |probe| !probe.foreign), [0, 1, 0]);
        assert_eq!(prober.pause(), ROUTINE);
        assert_eq!(after(&mut prober, 1, |_| true), [1, 0, 0]);
    }

    #[test]
    fn a_restart_and_a_dead_node_change_no_verdict() {
        let mut first = Prober::default();
        first.follow(&pairs(2, true));
        after(&mut first, 1, |_| true);
        let mut second =
            Prober::resume(&[first.annotate(Uplink { name: "eth0".into(), ..Uplink::default() }, |_| true)]);
        second.follow(&pairs(2, false));
        assert_eq!(after(&mut second, 50, |_| false), [2, 0, 0]);
    }

    #[test]
    fn a_large_cluster_is_probed_in_turns() {
        let mut prober = Prober::default();
        prober.follow(&pairs(300, true));
        assert_eq!(after(&mut prober, 5, |_| true), [300, 0, 0]);
        assert_eq!(after(&mut prober, 200, |probe| !probe.foreign), [0, 300, 0]);
    }
}
