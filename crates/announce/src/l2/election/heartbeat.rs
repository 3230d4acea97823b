//! Tells a dead node from a silent agent, and both from this node's own isolation.
//!
//! A peer whose heartbeat is late is polled: its agent by a frame, and its kernel by unicast ARP or NDP.

use std::time::Duration;

use crate::{Time, millis};

const POLL_INTERVAL: Duration = millis(20);
const SLOW_POLL_INTERVAL: Duration = millis(250);
const QUICK_POLLS: u8 = 25;
/// Polls are counted, not timed, so this node's own pause condemns nobody. The last is not waited for.
const POLLS_TO_GIVE_UP: u8 = 8;
/// So many of them must fall in a time when other hosts could be heard.
const POLLS_WITH_EVIDENCE: u8 = 5;
const EVIDENCE_VALID_FOR: Duration = millis(60);

const STALLED_AFTER: Duration = Duration::from_secs(1);
const ABANDONED_AFTER: Duration = Duration::from_secs(60);
/// A longer gap between two signs was spent paused or cut off, and says nothing about the agent.
const LONGEST_COUNTED_GAP: Duration = millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Health {
    Present,
    /// The kernel answers, and the agent has missed a heartbeat.
    Late,
    /// The kernel answers, and the agent has been silent for a second.
    Stalled,
    /// The kernel answers, and the agent has been silent for a minute.
    Abandoned,
    /// Nothing answers, but neither does any other host.
    Unreachable,
    Dead,
}

#[derive(Debug, Default)]
pub(super) struct HeartbeatMonitor {
    agent_at: Time,
    sign_at: Time,
    stalled_for: Duration,
    polls: u8,
    polls_with_evidence: u8,
    first_poll_at: Time,
    last_poll_at: Time,
}

impl HeartbeatMonitor {
    pub(super) fn agent_heard(now: Time) -> Self {
        Self { agent_at: now, sign_at: now, ..Self::default() }
    }

    pub(super) fn kernel_heard(&mut self, now: Time, timeout: Duration) {
        if now >= self.agent_at + timeout {
            self.stalled_for += now.saturating_sub(self.sign_at).min(LONGEST_COUNTED_GAP);
        }
        self.sign_at = now;
        self.polls = 0;
        self.polls_with_evidence = 0;
    }

    /// When to poll next, given how long the node may be quiet and when another host was last heard.
    pub(super) fn poll_due(&self, timeout: Duration, evidence_at: Option<Time>) -> Time {
        let verdict_near = self.health() != Health::Dead && self.has_evidence(self.last_poll_at, evidence_at);
        match self.polls {
            0 => self.sign_at + timeout,
            polls if polls < QUICK_POLLS || verdict_near => self.last_poll_at + POLL_INTERVAL,
            _ => self.last_poll_at + SLOW_POLL_INTERVAL,
        }
    }

    pub(super) fn poll(&mut self, now: Time, evidence_at: Option<Time>) {
        if self.polls == 0 {
            self.first_poll_at = now;
        } else if self.has_evidence(now, evidence_at) {
            self.polls_with_evidence = self.polls_with_evidence.saturating_add(1);
        }
        self.polls = self.polls.saturating_add(1);
        self.last_poll_at = now;
    }

    pub(super) fn polls(&self) -> u8 {
        self.polls
    }

    pub(super) fn health(&self) -> Health {
        match self.stalled_for {
            _ if self.polls >= POLLS_TO_GIVE_UP && self.polls_with_evidence >= POLLS_WITH_EVIDENCE => Health::Dead,
            _ if self.polls >= POLLS_TO_GIVE_UP => Health::Unreachable,
            time if time >= ABANDONED_AFTER => Health::Abandoned,
            time if time >= STALLED_AFTER => Health::Stalled,
            Duration::ZERO => Health::Present,
            _ => Health::Late,
        }
    }

    fn has_evidence(&self, now: Time, evidence_at: Option<Time>) -> bool {
        evidence_at.is_some_and(|at| at > self.first_poll_at && now < at + EVIDENCE_VALID_FOR)
    }
}
