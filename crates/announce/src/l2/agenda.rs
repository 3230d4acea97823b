//! One deadline per address, served at a bounded rate.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use super::{Time, millis};

/// Thousands of addresses fall due together in a takeover; a link's queue takes a few hundred frames.
const BATCH: usize = 64;
const PAUSE_AFTER_BATCH: Duration = millis(4);

#[derive(Debug, Default)]
pub(super) struct Agenda {
    by_address: BTreeMap<IpAddr, Time>,
    by_time: BTreeSet<(Time, IpAddr)>,
    paused_until: Time,
}

impl Agenda {
    pub(super) fn set(&mut self, address: IpAddr, due: Time) {
        self.remove(address);
        self.by_address.insert(address, due);
        self.by_time.insert((due, address));
    }

    pub(super) fn remove(&mut self, address: IpAddr) {
        if let Some(due) = self.by_address.remove(&address) {
            self.by_time.remove(&(due, address));
        }
    }

    pub(super) fn next(&self) -> Option<Time> {
        self.by_time.first().map(|(due, _)| self.paused_until.max(*due))
    }

    /// Removes and returns a batch of the addresses that are due.
    pub(super) fn take_due(&mut self, now: Time) -> Vec<IpAddr> {
        if self.next().is_none_or(|due| now < due) {
            return Vec::new();
        }
        let due = self.by_time.iter().take_while(|(due, _)| *due <= now);
        let batch: Vec<_> = due.take(BATCH).map(|(_, address)| *address).collect();
        batch.iter().for_each(|address| self.remove(*address));
        if batch.len() == BATCH {
            self.paused_until = now + PAUSE_AFTER_BATCH;
        }
        batch
    }
}
