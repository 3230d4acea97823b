//! Tells a dead node from a silent agent, and both from this node's own isolation.
//!
//! A peer whose heartbeat is late is polled: its agent by a frame, and its kernel by ping. A kernel that is not
//! known to answer ping is also asked by ARP or NDP, but sparingly: switches limit those.

use std::time::Duration;

use crate::{Time, millis};

const SLOW_POLL_INTERVAL: Duration = millis(250);
/// A timer fires so much late, which must not add up over the polls.
const TIMER_SLACK: Duration = millis(2);
const QUICK_POLLS: u8 = 25;
/// Polls are counted, not timed, so this node's own pause condemns nobody. The last is not waited for.
const POLLS_TO_GIVE_UP: u8 = 8;
/// So many of them must fall in a time when other hosts could be heard.
const POLLS_WITH_EVIDENCE: u8 = 5;
/// In poll intervals.
const EVIDENCE_VALID_FOR: u32 = 3;
/// Beyond these, the polls with evidence ask by ARP or NDP, and one in a second.
const POLLS_WITH_ARP: [u8; 3] = [3, 5, 7];
const SLOW_ARP_INTERVAL: Duration = Duration::from_secs(1);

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

/// What a peer's distance and role allow it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Timing {
    /// How long it may be quiet before it is polled.
    pub timeout: Duration,
    pub poll_interval: Duration,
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
    last_arp_at: Time,
    /// The least time from the last sign to the next poll.
    rest: Duration,
}

impl HeartbeatMonitor {
    pub(super) fn agent_heard(now: Time) -> Self {
        Self { agent_at: now, sign_at: now, ..Self::default() }
    }

    /// If this ends a series of polls, the next one waits for `rest` at least.
    pub(super) fn kernel_heard(&mut self, now: Time, timing: Timing, rest: Duration) {
        if now >= self.agent_at + timing.timeout {
            self.stalled_for += now.saturating_sub(self.sign_at).min(LONGEST_COUNTED_GAP + self.rest);
        }
        if self.polls > 0 {
            self.rest = rest;
        }
        self.sign_at = now;
        self.polls = 0;
        self.polls_with_evidence = 0;
    }

    /// When to poll next, given when another host was last heard.
    pub(super) fn poll_due(&self, timing: Timing, evidence_at: Option<Time>) -> Time {
        let verdict_near = self.health() != Health::Dead && self.has_evidence(self.last_poll_at, timing, evidence_at);
        match self.polls {
            0 => self.sign_at + timing.timeout.max(self.rest),
            polls if polls < QUICK_POLLS || verdict_near => self.last_poll_at + timing.poll_interval,
            _ => self.last_poll_at + SLOW_POLL_INTERVAL.max(timing.poll_interval),
        }
    }

    /// Returns whether this poll may use ARP or NDP.
    pub(super) fn poll(&mut self, now: Time, timing: Timing, evidence_at: Option<Time>) -> bool {
        let due = self.poll_due(timing, evidence_at);
        let has_evidence = self.polls > 0 && self.has_evidence(now, timing, evidence_at);
        if self.polls == 0 {
            self.first_poll_at = now;
        }
        self.polls_with_evidence = self.polls_with_evidence.saturating_add(has_evidence.into());
        self.polls = self.polls.saturating_add(1);
        self.last_poll_at = due.max(now.saturating_sub(TIMER_SLACK));

        let verdict_near = has_evidence && self.polls_with_evidence < POLLS_WITH_EVIDENCE;
        let is_overdue = verdict_near || now >= self.last_arp_at + SLOW_ARP_INTERVAL;
        let with_arp = POLLS_WITH_ARP.contains(&self.polls) || (self.polls >= POLLS_TO_GIVE_UP && is_overdue);
        if with_arp {
            self.last_arp_at = now;
        }
        with_arp
    }

    /// Whether a poll that should have been answered is not yet. A resting kernel answers none before the first ARP.
    pub(super) fn is_suspect(&self) -> bool {
        self.polls > if self.rest.is_zero() { 0 } else { POLLS_WITH_ARP[0] }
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

    fn has_evidence(&self, now: Time, timing: Timing, evidence_at: Option<Time>) -> bool {
        evidence_at.is_some_and(|at| at > self.first_poll_at && now < at + timing.poll_interval * EVIDENCE_VALID_FOR)
    }
}
