//! Checks that no other host uses an address (RFC 5227 section 2.1, RFC 4862 section 5.4, with short timers), and
//! keeps checking on the hosts that do.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use moorlb_net::Mac;

use super::outbox::Outbox;
use crate::l2::neighbor::Message;
use crate::timers::Timers;
use crate::{Time, millis};

const PROBES: u8 = 4;
/// Leaves time for slow hosts to answer.
pub(super) const THOROUGH: Duration = millis(100);
/// For an address that the cluster has been using, and whose clients are waiting.
pub(super) const BRISK: Duration = millis(40);

const RECHECK_NODE: Duration = millis(300);
const RECHECK_STRANGER: Duration = Duration::from_secs(3);
/// However many strangers there are, about ten are rechecked a second.
const RECHECK_SPACING: Duration = millis(100);
/// A node that answers is usually a holder whose claim is on its way. If none comes, other software there answers.
const NODE_ANSWERS_TO_CONFLICT: u8 = 10;
const MOST_CONFLICTS: usize = 4096;

/// Who says that an address is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Objector {
    Stranger,
    Node,
    /// A standby, for a holder whose agent is silent.
    Standby,
}

#[derive(Debug, Default)]
pub(super) struct Prober {
    pub conflicts: BTreeMap<IpAddr, Mac>,
    checks: BTreeMap<IpAddr, Check>,
    timers: Timers<IpAddr>,
}

#[derive(Debug)]
struct Check {
    spacing: Duration,
    unanswered: u8,
    node_answers: u8,
}

impl Prober {
    pub(super) fn start(&mut self, address: IpAddr, spacing: Duration, now: Time) {
        self.checks.insert(address, Check { spacing, unanswered: 0, node_answers: 0 });
        self.timers.set(address, now);
    }

    /// Ends the check, unless a conflict needs following up.
    pub(super) fn stop(&mut self, address: IpAddr) {
        if !self.conflicts.contains_key(&address) {
            self.checks.remove(&address);
            self.timers.remove(&address);
        }
    }

    pub(super) fn is_checking(&self, address: IpAddr) -> bool {
        self.checks.contains_key(&address)
    }

    /// Takes word that `mac` uses `address`. Returns whether the conflicts have changed.
    pub(super) fn object(&mut self, address: IpAddr, mac: Mac, objector: Objector, now: Time) -> bool {
        let check = self.checks.entry(address).or_insert(Check { spacing: THOROUGH, unanswered: 0, node_answers: 0 });
        check.unanswered = 0;
        check.node_answers = if objector == Objector::Node { check.node_answers.saturating_add(1) } else { 0 };
        let is_conflict = objector == Objector::Stranger || check.node_answers >= NODE_ANSWERS_TO_CONFLICT;
        let pause = match objector {
            Objector::Stranger => RECHECK_STRANGER.max(RECHECK_SPACING * self.conflicts.len() as u32),
            Objector::Node | Objector::Standby => RECHECK_NODE,
        };
        self.timers.set(address, now + pause);
        // Of several hosts that answer, the first stays on record, so that the report does not flap.
        let is_news = is_conflict && !self.conflicts.contains_key(&address) && self.conflicts.len() < MOST_CONFLICTS;
        if is_news {
            self.conflicts.insert(address, mac);
        }
        is_news
    }

    /// Sends the probes that are due; silence counts only where `audible`. Returns whether there is news.
    pub(super) fn tick(&mut self, out: &mut Outbox, audible: impl Fn(IpAddr) -> bool, now: Time) -> bool {
        let mut news = false;
        for address in self.timers.take_due(now) {
            let Some(check) = self.checks.get_mut(&address) else { continue };
            if out.link.addresses.iter().any(|own| own.addr() == address) {
                // This node's kernel would answer, but it does not hear this node's probes.
                news |= self.object(address, out.mac, Objector::Node, now);
            } else if check.unanswered >= PROBES {
                self.checks.remove(&address);
                self.conflicts.remove(&address);
                news = true;
            } else {
                check.unanswered += u8::from(audible(address));
                out.tell([Message::probe(out.mac, address)]);
                self.timers.set(address, now + check.spacing);
            }
        }
        news
    }

    pub(super) fn next_deadline(&self) -> Option<Time> {
        self.timers.next()
    }
}
