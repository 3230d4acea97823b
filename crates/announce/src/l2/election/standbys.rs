//! Chooses a holder's standbys and sends them heartbeats.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use moorlb_net::health::Fitness;
use moorlb_net::{Candidate, Mac, stable_hash};

use super::outbox::Outbox;

const STANDBYS: usize = 2;
/// Both in heartbeats since the standby was last heard.
const ASK_AFTER: u8 = 8;
const ABSENT_AFTER: u8 = 20;
/// In heartbeats. A switch floods what is sent to a node that is gone.
const POLL_SKIPPED_EVERY: u8 = 3;

#[derive(Debug, Default)]
pub(super) struct Standbys {
    unanswered: BTreeMap<Mac, u8>,
    active: BTreeSet<Mac>,
    /// Passed over for being absent or unfit, and polled in turn to learn when that ends.
    skipped: BTreeSet<Mac>,
    last_polled: Mac,
    since_polled: u8,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Standby {
    pub candidate: Candidate,
    pub fitness: Fitness,
}

impl Standby {
    /// Lower is better. A stale plan counts for less than a tier, and a kernel without rules for more.
    pub(super) fn rank(&self) -> impl Ord + use<> {
        let Candidate { tier, preference, .. } = self.candidate;
        (self.fitness == Fitness::CannotForward, tier, self.fitness, Reverse(preference))
    }
}

impl Standbys {
    /// Starts a new round of [`Self::choose`].
    pub(super) fn clear(&mut self) {
        self.active.clear();
        self.skipped.clear();
    }

    /// The best candidates that are present. Among equals they are the next ones on a ring of all nodes, so a
    /// holder has the same standbys for most addresses, and a standby serves few holders.
    pub(super) fn choose(
        &mut self,
        holder: Mac,
        candidates: &[Candidate],
        fitness: impl Fn(Mac) -> Fitness,
    ) -> Vec<Standby> {
        let position = |mac: Mac| stable_hash(&[&mac.0]);
        let distance = |mac: Mac| position(mac).wrapping_sub(position(holder));
        let others = candidates.iter().filter(|candidate| candidate.mac != holder);
        let mut line: Vec<_> =
            others.map(|&candidate| Standby { candidate, fitness: fitness(candidate.mac) }).collect();
        line.sort_by_cached_key(|standby| (standby.rank(), distance(standby.candidate.mac)));
        let mut chosen = Vec::new();
        for standby in line {
            let mac = standby.candidate.mac;
            if chosen.len() == STANDBYS {
                if standby.fitness != Fitness::Fit {
                    self.skipped.insert(mac);
                }
            } else if self.unanswered.get(&mac).is_some_and(|count| *count >= ABSENT_AFTER) {
                self.skipped.insert(mac);
            } else {
                self.active.insert(mac);
                chosen.push(standby);
            }
        }
        chosen
    }

    /// Returns whether `mac` was absent until now.
    pub(super) fn heard(&mut self, mac: Mac) -> bool {
        self.unanswered.remove(&mac).is_some_and(|count| count >= ABSENT_AFTER)
    }

    /// Sends one heartbeat to each standby and at times to a skipped node. Returns whether a standby has become absent.
    pub(super) fn send_heartbeats(&mut self, out: &mut Outbox) -> bool {
        let mut lost = false;
        for mac in &self.active {
            let unanswered = self.unanswered.entry(*mac).or_default();
            *unanswered = unanswered.saturating_add(1);
            out.hello(*mac, *unanswered >= ASK_AFTER);
            lost |= *unanswered >= ABSENT_AFTER;
        }
        self.since_polled = (self.since_polled + 1) % POLL_SKIPPED_EVERY;
        let after_last = self.skipped.range((Bound::Excluded(self.last_polled), Bound::Unbounded));
        if let Some(mac) = after_last.chain(&self.skipped).next().filter(|_| self.since_polled == 0) {
            self.last_polled = *mac;
            out.hello(*mac, true);
        }
        lost
    }
}
