//! Tells a dead node from a silent agent, and both from this node's own isolation.

use std::time::Duration;

use crate::{Time, millis};

const KNOCK_INTERVAL: Duration = millis(20);
const SLOW_KNOCK_INTERVAL: Duration = millis(250);
const QUICK_KNOCKS: u8 = 25;
/// Knocks are counted, not timed, so this node's own pause condemns nobody. The last is not waited for.
const KNOCKS_TO_GIVE_UP: u8 = 8;
/// So many of them must fall in a time when other hosts could be heard.
const WITNESSED_KNOCKS: u8 = 5;
const WITNESS_VALID_FOR: Duration = millis(60);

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
pub(super) struct Pulse {
    agent_at: Time,
    sign_at: Time,
    stalled_for: Duration,
    knocks: u8,
    witnessed_knocks: u8,
    first_knock_at: Time,
    last_knock_at: Time,
}

impl Pulse {
    pub(super) fn agent_heard(now: Time) -> Self {
        Self { agent_at: now, sign_at: now, ..Self::default() }
    }

    pub(super) fn kernel_heard(&mut self, now: Time, patience: Duration) {
        if now >= self.agent_at + patience {
            self.stalled_for += now.saturating_sub(self.sign_at).min(LONGEST_COUNTED_GAP);
        }
        (self.sign_at, self.knocks, self.witnessed_knocks) = (now, 0, 0);
    }

    /// When to knock next, given how long the node may be quiet and when another host was last heard.
    pub(super) fn knock_due(&self, patience: Duration, witness_at: Option<Time>) -> Time {
        let verdict_near = self.health() != Health::Dead && self.witnessed(self.last_knock_at, witness_at);
        match self.knocks {
            0 => self.sign_at + patience,
            knocks if knocks < QUICK_KNOCKS || verdict_near => self.last_knock_at + KNOCK_INTERVAL,
            _ => self.last_knock_at + SLOW_KNOCK_INTERVAL,
        }
    }

    pub(super) fn knock(&mut self, now: Time, witness_at: Option<Time>) {
        if self.knocks == 0 {
            self.first_knock_at = now;
        } else if self.witnessed(now, witness_at) {
            self.witnessed_knocks = self.witnessed_knocks.saturating_add(1);
        }
        (self.knocks, self.last_knock_at) = (self.knocks.saturating_add(1), now);
    }

    pub(super) fn knocks(&self) -> u8 {
        self.knocks
    }

    pub(super) fn health(&self) -> Health {
        match self.stalled_for {
            _ if self.knocks >= KNOCKS_TO_GIVE_UP && self.witnessed_knocks >= WITNESSED_KNOCKS => Health::Dead,
            _ if self.knocks >= KNOCKS_TO_GIVE_UP => Health::Unreachable,
            time if time >= ABANDONED_AFTER => Health::Abandoned,
            time if time >= STALLED_AFTER => Health::Stalled,
            Duration::ZERO => Health::Present,
            _ => Health::Late,
        }
    }

    fn witnessed(&self, now: Time, witness_at: Option<Time>) -> bool {
        witness_at.is_some_and(|at| at > self.first_knock_at && now < at + WITNESS_VALID_FOR)
    }
}
