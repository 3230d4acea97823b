//! Finds out, for each other node, whether direct server return works.
//!
//! A foreign probe tries what direct server return needs. When that fails, a plain one tells a network that filters
//! source addresses from a node that cannot be reached at all.

use std::time::Duration;

use moorlb_net::Probe;
use moorlb_net::health::{PathId, ProbeTargets, Verdict, Verdicts};

use super::checker::{Check, HealthChecker};
use crate::{Time, millis};

/// Between probes while a verdict is unsettled.
const RETRY_INTERVAL: Duration = millis(50);
const MISSES_FOR_UNANSWERED: u32 = 20;
const PLAIN_ANSWERS_FOR_FILTERED: u32 = 6;

#[derive(Debug, Default)]
pub struct PathProber {
    /// Only the paths that have a probe.
    checker: HealthChecker<PathId, Path>,
    verdicts: Verdicts,
}

#[derive(Debug)]
struct Path {
    probe: Probe,
    verdict: Option<Verdict>,
    /// Whether a plain probe was answered since the last miss.
    plain_answered: bool,
    /// Of the latest misses, how many in a row had their plain probe answered.
    plain_answers: u32,
}

impl PathProber {
    /// Starts from an earlier agent's verdicts, so that a restart changes nothing.
    pub fn resume(verdicts: Verdicts) -> Self {
        Self { verdicts, ..Self::default() }
    }

    /// Sets the paths to keep a verdict on, and forgets the others.
    pub fn follow(&mut self, targets: &ProbeTargets) {
        self.verdicts.retain(|id, _| targets.contains_key(id));
        self.checker.retain(|id, _| targets.get(id).is_some_and(Option::is_some));
        for (id, probe) in targets {
            let Some(probe) = *probe else { continue };
            let verdict = self.verdicts.get(id).copied();
            let is_new = self.checker.get(id).is_none();
            let path = self.checker.add(id.clone(), Path { probe, verdict, plain_answered: false, plain_answers: 0 });
            path.probe = probe;
            if is_new && verdict.is_none() {
                self.checker.expedite(id, Time::ZERO);
            }
        }
    }

    /// When to call [`Self::tick`] next. It may have passed.
    pub fn next_deadline(&self) -> Option<Time> {
        self.checker.next_deadline()
    }

    /// Takes the answers that have arrived since the last call, and returns the probes to send now.
    pub fn tick(&mut self, answered: impl Fn(&Probe) -> bool, now: Time) -> Vec<Probe> {
        self.take_answers(answered, now);
        let due = self.checker.tick(now);
        self.record_verdicts();
        let mut probes = Vec::new();
        for (path, misses) in due.iter().filter_map(|id| self.checker.get(id)) {
            probes.push(path.probe);
            if misses > 0 {
                probes.push(path.plain_probe());
            }
        }
        probes
    }

    pub fn verdicts(&self) -> &Verdicts {
        &self.verdicts
    }

    /// Whether any path that can be probed has no verdict yet.
    pub fn lacks_a_verdict(&self) -> bool {
        self.checker.iter().any(|(_, path, _)| path.verdict.is_none())
    }

    fn take_answers(&mut self, answered: impl Fn(&Probe) -> bool, now: Time) {
        let mut direct = Vec::new();
        for (id, path) in self.checker.iter_mut() {
            if answered(&path.probe) {
                path.verdict = Some(Verdict::Direct);
                path.plain_answered = false;
                path.plain_answers = 0;
                direct.push(id.clone());
            } else if answered(&path.plain_probe()) {
                path.plain_answered = true;
            }
        }
        for id in &direct {
            self.checker.answered(id, now);
        }
    }

    fn record_verdicts(&mut self) {
        for (id, path, _) in self.checker.iter() {
            if let Some(verdict) = path.verdict
                && self.verdicts.get(id) != Some(&verdict)
            {
                self.verdicts.insert(id.clone(), verdict);
            }
        }
    }
}

impl Path {
    fn plain_probe(&self) -> Probe {
        Probe { foreign: false, ..self.probe }
    }

    fn is_unsettled(&self, misses: u32) -> bool {
        self.verdict.is_none() || (self.verdict == Some(Verdict::Direct) && misses > 0)
    }
}

impl Check for Path {
    const INTERVAL: Duration = Duration::from_secs(1);
    const TURNS_PER_ROUND: usize = 64;
    const BATCH_GAP: Duration = RETRY_INTERVAL;

    fn timeout(&self, misses: u32) -> Option<Duration> {
        Some(if self.is_unsettled(misses) { RETRY_INTERVAL } else { Self::INTERVAL })
    }

    fn missed(&mut self, misses: u32) -> bool {
        let plain_answered = std::mem::take(&mut self.plain_answered);
        self.plain_answers = if plain_answered { self.plain_answers.saturating_add(1) } else { 0 };
        if self.plain_answers >= PLAIN_ANSWERS_FOR_FILTERED {
            self.verdict = Some(Verdict::Filtered);
        } else if !plain_answered && misses >= MISSES_FOR_UNANSWERED && self.verdict != Some(Verdict::Filtered) {
            self.verdict = Some(Verdict::Unanswered);
        }
        self.is_unsettled(misses)
    }
}

#[cfg(test)]
mod tests {
    use moorlb_net::{Family, Mac, NodeId, Peer};

    use super::*;

    fn targets(count: u32, up: bool) -> ProbeTargets {
        let target = |node| {
            let id = PathId { link: "eth0".into(), family: Family::V4, node: format!("n{node}") };
            let peer = Peer { node: NodeId(node), link: 2, mac: Mac([2; 6]), own_mac: Mac([4; 6]), alive: true };
            let probe =
                Probe { peer, own_address: [192, 0, 2, 1].into(), peer_address: [192, 0, 2, 2].into(), foreign: true };
            (id, up.then_some(probe))
        };
        (0..count).map(target).collect()
    }

    #[derive(Default)]
    struct Rig {
        prober: PathProber,
        now: Time,
        in_flight: Vec<Probe>,
    }

    impl Rig {
        fn following(count: u32) -> Self {
            let mut rig = Self::default();
            rig.prober.follow(&targets(count, true));
            rig
        }

        fn tick(&mut self, passes: fn(&Probe) -> bool) {
            self.now = self.now.max(self.prober.next_deadline().unwrap());
            self.in_flight = self.prober.tick(|probe| self.in_flight.contains(probe) && passes(probe), self.now);
            assert!(self.in_flight.len() <= 2 * Path::TURNS_PER_ROUND);
        }

        /// How many paths are direct, filtered and unanswered after some batches on a network that passes some probes.
        fn after(&mut self, batches: u32, passes: fn(&Probe) -> bool) -> [usize; 3] {
            for _ in 0..batches {
                while self.in_flight.is_empty() {
                    self.tick(passes);
                }
                self.tick(passes);
            }
            let count = |kind| self.prober.verdicts().values().filter(|verdict| **verdict == kind).count();
            [Verdict::Direct, Verdict::Filtered, Verdict::Unanswered].map(count)
        }

        fn pause(&self) -> Duration {
            self.prober.next_deadline().unwrap() - self.now
        }
    }

    #[test]
    fn the_verdict_follows_the_network_but_not_a_few_lost_probes() {
        let mut rig = Rig::following(1);
        assert!(rig.prober.lacks_a_verdict());
        assert_eq!(rig.after(1, |_| true), [1, 0, 0]);
        assert!(!rig.prober.lacks_a_verdict());
        assert_eq!(rig.after(10, |_| false), [1, 0, 0]);
        assert_eq!(rig.pause(), RETRY_INTERVAL);
        assert_eq!(rig.after(10, |_| false), [0, 0, 1]);
        assert_eq!(rig.after(6, |probe| !probe.foreign), [0, 1, 0]);
        assert_eq!(rig.pause(), Path::INTERVAL);
        assert_eq!(rig.after(1, |_| true), [1, 0, 0]);
    }

    #[test]
    fn a_restart_and_a_dead_node_change_no_verdict() {
        let mut first = Rig::following(2);
        assert_eq!(first.after(1, |_| true), [2, 0, 0]);
        let mut second = PathProber::resume(first.prober.verdicts().clone());
        second.follow(&targets(2, false));
        for seconds in 0..50 {
            assert_eq!(second.tick(|_| false, Duration::from_secs(seconds)), []);
        }
        assert_eq!(second.verdicts(), first.prober.verdicts());
        second.follow(&targets(1, true));
        assert_eq!(second.verdicts().len(), 1);
        assert!(!second.lacks_a_verdict());
    }

    #[test]
    fn a_large_cluster_is_probed_in_turns() {
        let mut rig = Rig::following(300);
        assert_eq!(rig.after(5, |_| true), [300, 0, 0]);
        assert_eq!(rig.after(200, |probe| !probe.foreign), [0, 300, 0]);
    }

    #[test]
    fn ticks_ahead_of_the_deadline_count_no_miss_and_lose_no_answer() {
        let mut rig = Rig::following(1);
        let mut sent = 0;
        for now in (0..=350).map(millis) {
            assert!(rig.prober.lacks_a_verdict(), "at {now:?}");
            rig.in_flight = rig.prober.tick(|probe| rig.in_flight.contains(probe) && !probe.foreign, now);
            sent += rig.in_flight.len();
        }
        assert_eq!(sent, 1 + 2 * 6);
        assert_eq!(rig.after(0, |_| false), [0, 1, 0]);
    }
}
