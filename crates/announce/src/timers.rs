//! One timer per key, served at a bounded rate.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::{Time, millis};

/// Thousands of addresses fall due together in a takeover; a link's queue takes a few hundred frames.
pub(crate) const BATCH: usize = 64;
const PAUSE_AFTER_BATCH: Duration = millis(4);

#[derive(Debug)]
pub(crate) struct Timers<K> {
    by_key: BTreeMap<K, Time>,
    by_time: BTreeSet<(Time, K)>,
    paused_until: Time,
}

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self { by_key: BTreeMap::new(), by_time: BTreeSet::new(), paused_until: Time::ZERO }
    }
}

impl<K: Ord + Clone> Timers<K> {
    pub(crate) fn set(&mut self, key: K, due: Time) {
        self.remove(&key);
        self.by_key.insert(key.clone(), due);
        self.by_time.insert((due, key));
    }

    pub(crate) fn remove(&mut self, key: &K) {
        if let Some((key, due)) = self.by_key.remove_entry(key) {
            self.by_time.remove(&(due, key));
        }
    }

    pub(crate) fn is_set(&self, key: &K) -> bool {
        self.by_key.contains_key(key)
    }

    pub(crate) fn next(&self) -> Option<Time> {
        self.by_time.first().map(|(due, _)| self.paused_until.max(*due))
    }

    /// Removes and returns a batch of the keys that are due.
    pub(crate) fn take_due(&mut self, now: Time) -> Vec<K> {
        if self.next().is_none_or(|due| now < due) {
            return Vec::new();
        }
        let due = self.by_time.iter().take_while(|(due, _)| *due <= now);
        let batch: Vec<_> = due.take(BATCH).map(|(_, key)| key.clone()).collect();
        for key in &batch {
            self.remove(key);
        }
        if batch.len() == BATCH {
            self.paused_until = now + PAUSE_AFTER_BATCH;
        }
        batch
    }
}
