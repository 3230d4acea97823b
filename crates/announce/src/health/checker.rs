//! Decides when each of many targets is probed, and counts the probes that it misses.
//!
//! Targets take turns at a fixed rate, whatever their number. One that misses a probe may be retried at once. Misses
//! are counted, not timed, so a pause of the caller costs a target one miss at most.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::time::Duration;

use crate::Time;
use crate::timers::{BATCH, Timers};

/// What differs between kinds of health check. A value is the state of one target.
pub(super) trait Check {
    /// The time between rounds. No target's turn comes more often.
    const INTERVAL: Duration;
    const TURNS_PER_ROUND: usize;
    /// The least time between two batches of probes.
    const BATCH_GAP: Duration;

    /// How long to wait for an answer after so many misses in a row. With `None`, silence is not counted.
    fn timeout(&self, _misses: u32) -> Option<Duration> {
        None
    }

    /// Takes a miss, the last of so many in a row. Returns whether to retry at once.
    fn missed(&mut self, _misses: u32) -> bool {
        false
    }
}

#[derive(Debug)]
pub(super) struct HealthChecker<K, C> {
    targets: BTreeMap<K, Target<C>>,
    /// When the probe in flight times out or, with none in flight, when to probe out of turn.
    timers: Timers<K>,
    last_turn: Option<K>,
    next_round: Time,
    next_batch: Time,
}

#[derive(Debug)]
struct Target<C> {
    check: C,
    misses: u32,
    /// Of the probe in flight.
    sent_at: Option<Time>,
}

impl<K, C> Default for HealthChecker<K, C> {
    fn default() -> Self {
        Self {
            targets: BTreeMap::new(),
            timers: Timers::default(),
            last_turn: None,
            next_round: Time::ZERO,
            next_batch: Time::ZERO,
        }
    }
}

impl<K: Ord + Clone, C: Check> HealthChecker<K, C> {
    /// Adds a target, unless it is there already.
    pub(super) fn add(&mut self, key: K, check: C) -> &mut C {
        &mut self.targets.entry(key).or_insert(Target { check, misses: 0, sent_at: None }).check
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&K, &C) -> bool) {
        let unwanted = self.targets.iter().filter(|(key, target)| !keep(key, &target.check));
        let unwanted: Vec<_> = unwanted.map(|(key, _)| key.clone()).collect();
        for key in unwanted {
            self.targets.remove(&key);
            self.timers.remove(&key);
        }
    }

    /// A target's state, and its misses in a row.
    pub(super) fn get(&self, key: &K) -> Option<(&C, u32)> {
        self.targets.get(key).map(|target| (&target.check, target.misses))
    }

    pub(super) fn get_mut(&mut self, key: &K) -> Option<&mut C> {
        self.targets.get_mut(key).map(|target| &mut target.check)
    }

    /// Every target, its state, and its misses in a row.
    pub(super) fn iter(&self) -> impl Iterator<Item = (&K, &C, u32)> {
        self.targets.iter().map(|(key, target)| (key, &target.check, target.misses))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (&K, &mut C)> {
        self.targets.iter_mut().map(|(key, target)| (key, &mut target.check))
    }

    /// Takes an answer, in time or not. Returns the round trip, if a probe was in flight.
    pub(super) fn answered(&mut self, key: &K, now: Time) -> Option<Duration> {
        let target = self.targets.get_mut(key)?;
        self.timers.remove(key);
        target.misses = 0;
        target.sent_at.take().map(|sent_at| now.saturating_sub(sent_at))
    }

    pub(super) fn presume_missed(&mut self, key: &K, misses: u32) {
        self.targets.get_mut(key).into_iter().for_each(|target| target.misses = misses);
    }

    /// Probes the target out of turn, unless a probe is in flight.
    pub(super) fn expedite(&mut self, key: &K, now: Time) {
        if self.targets.get(key).is_some_and(|target| target.sent_at.is_none()) {
            self.timers.set(key.clone(), now);
        }
    }

    /// Counts the probes that have timed out, and returns the targets to probe now: one batch at most, retries first.
    pub(super) fn tick(&mut self, now: Time) -> Vec<K> {
        if now < self.next_batch {
            return Vec::new();
        }
        let mut batch = self.take_retries(now);
        self.mark_sent(&batch, now);
        if now >= self.next_round && !self.targets.is_empty() {
            self.next_round = now + C::INTERVAL;
            let turns = self.take_turns(C::TURNS_PER_ROUND.min(BATCH - batch.len()), now);
            self.mark_sent(&turns, now);
            batch.extend(turns);
        }
        if !batch.is_empty() {
            self.next_batch = now + C::BATCH_GAP;
        }
        batch
    }

    pub(super) fn next_deadline(&self) -> Option<Time> {
        let round = (!self.targets.is_empty()).then_some(self.next_round);
        let earliest = self.timers.next().into_iter().chain(round).min()?;
        Some(earliest.max(self.next_batch))
    }

    fn take_retries(&mut self, now: Time) -> Vec<K> {
        let mut retries = Vec::new();
        for key in self.timers.take_due(now) {
            let Some(target) = self.targets.get_mut(&key) else { continue };
            let timed_out = target.sent_at.take().is_some();
            if timed_out {
                target.misses = target.misses.saturating_add(1);
                if !target.check.missed(target.misses) {
                    continue;
                }
            }
            retries.push(key);
        }
        retries
    }

    /// A target that is being probed already passes its turn.
    fn take_turns(&mut self, count: usize, now: Time) -> Vec<K> {
        let after = self.last_turn.clone().map_or(Bound::Unbounded, Bound::Excluded);
        let ring = self.targets.range((after, Bound::Unbounded)).chain(&self.targets);
        let mut turns = Vec::new();
        for (key, target) in ring.take(count.min(self.targets.len())) {
            self.last_turn = Some(key.clone());
            if !self.timers.is_set(key) && target.sent_at != Some(now) {
                turns.push(key.clone());
            }
        }
        turns
    }

    fn mark_sent(&mut self, keys: &[K], now: Time) {
        for key in keys {
            let Some(target) = self.targets.get_mut(key) else { continue };
            target.sent_at = Some(now);
            if let Some(timeout) = target.check.timeout(target.misses) {
                self.timers.set(key.clone(), now + timeout);
            }
        }
    }
}
