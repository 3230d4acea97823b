//! Chooses a holder's standbys and keeps in touch with them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use moorlb_net::{Candidate, Mac, stable_hash};

use super::outbox::Outbox;

const STANDBYS: usize = 2;
/// Both in heartbeats since the standby was last heard.
const ASK_AFTER: u8 = 3;
const ABSENT_AFTER: u8 = 8;

#[derive(Debug, Default)]
pub(super) struct Roster {
    unanswered: BTreeMap<Mac, u8>,
    serving: BTreeSet<Mac>,
    /// Absent, and otherwise first in line.
    passed_over: BTreeSet<Mac>,
    last_recalled: Mac,
}

impl Roster {
    /// Starts a new round of [`Self::choose`].
    pub(super) fn dismiss(&mut self) {
        self.serving.clear();
        self.passed_over.clear();
    }

    /// The best candidates that are present. Among equals they are the next ones on a ring of all nodes, so a
    /// holder has the same standbys for most addresses, and a standby serves few holders.
    pub(super) fn choose(&mut self, holder: Mac, candidates: &[Candidate]) -> Vec<Candidate> {
        let position = |mac: Mac| stable_hash(&[&mac.0]);
        let mut line: Vec<_> = candidates.iter().filter(|candidate| candidate.mac != holder).copied().collect();
        line.sort_by_cached_key(|c| (c.tier, Reverse(c.preference), position(c.mac).wrapping_sub(position(holder))));
        let mut chosen = Vec::new();
        for candidate in line {
            if chosen.len() == STANDBYS {
                break;
            } else if self.unanswered.get(&candidate.mac).is_some_and(|count| *count >= ABSENT_AFTER) {
                self.passed_over.insert(candidate.mac);
            } else {
                self.serving.insert(candidate.mac);
                chosen.push(candidate);
            }
        }
        chosen
    }

    /// Returns whether `mac` was absent until now.
    pub(super) fn heard(&mut self, mac: Mac) -> bool {
        self.unanswered.remove(&mac).is_some_and(|count| count >= ABSENT_AFTER)
    }

    /// Sends one heartbeat to each standby and one to an absentee. Returns whether a standby has become absent.
    pub(super) fn beat(&mut self, out: &mut Outbox) -> bool {
        let mut lost = false;
        for mac in &self.serving {
            let unanswered = self.unanswered.entry(*mac).or_default();
            *unanswered = unanswered.saturating_add(1);
            out.hello(*mac, *unanswered >= ASK_AFTER);
            lost |= *unanswered >= ABSENT_AFTER;
        }
        let after_last = self.passed_over.range((Bound::Excluded(self.last_recalled), Bound::Unbounded));
        if let Some(mac) = after_last.chain(&self.passed_over).next() {
            self.last_recalled = *mac;
            out.hello(*mac, true);
        }
        lost
    }
}
