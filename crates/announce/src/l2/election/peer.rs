//! What this node knows of another agent on the link.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use super::HEARTBEAT;
use super::pulse::Pulse;
use super::session::Guard;
use crate::l2::frame::{Claim, Frame};
use crate::{Time, millis};

const REQUEST_INTERVAL: Duration = millis(30);

#[derive(Debug)]
pub(super) struct Peer {
    pub guard: Guard,
    pub pulse: Pulse,
    pub kernel: Option<IpAddr>,
    /// The last complete list, which may be out of date.
    pub claims: Vec<Claim>,
    /// Whether `claims` is the list of the latest revision heard of.
    pub current: bool,
    /// Whether the peer names this node as a standby, and so owes it heartbeats.
    pub relies_on_us: bool,
    revision: Option<u32>,
    pages: BTreeMap<u16, Vec<Claim>>,
    next_request: Time,
    beacon: Duration,
}

impl Peer {
    pub(super) fn new(seed: u64, now: Time) -> Self {
        Self {
            guard: Guard::new(seed),
            pulse: Pulse::agent_heard(now),
            kernel: None,
            claims: Vec::new(),
            current: false,
            relies_on_us: false,
            revision: None,
            pages: BTreeMap::new(),
            next_request: Time::ZERO,
            beacon: HEARTBEAT,
        }
    }

    /// How long the peer may be quiet before it is asked. Asking is cheap, so one missed frame is enough.
    pub(super) fn patience(&self) -> Duration {
        if self.relies_on_us { HEARTBEAT + millis(25) } else { self.beacon + millis(50) }
    }

    /// Takes a fresh frame. Returns whether it completed a new list of claims.
    pub(super) fn absorb(&mut self, frame: &Frame, new_session: bool, now: Time) -> bool {
        self.pulse = Pulse::agent_heard(now);
        (self.kernel, self.beacon) = (frame.kernel, millis(frame.beacon_millis.into()));
        if new_session || self.revision < Some(frame.revision) {
            (self.revision, self.current, self.next_request) = (Some(frame.revision), false, now);
            self.pages.clear();
        }
        if self.current || self.revision != Some(frame.revision) {
            return false;
        }
        self.current = match &frame.page {
            Some(page) => {
                self.pages.insert(page.index, page.claims.clone());
                self.pages.len() >= page.count.into()
            }
            None => frame.revision == 0,
        };
        if self.current {
            self.claims = std::mem::take(&mut self.pages).into_values().flatten().collect();
        }
        self.current
    }

    /// Whether to ask for the claims now.
    pub(super) fn request_claims(&mut self, now: Time) -> bool {
        let request = !self.current && now >= self.next_request;
        if request {
            self.next_request = now + REQUEST_INTERVAL;
        }
        request
    }
}
