//! What this node knows of another agent on the link.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use moorlb_net::health::Fitness;

use super::HEARTBEAT;
use super::heartbeat::HeartbeatMonitor;
use super::replay::ReplayGuard;
use crate::l2::frame::{Claim, Frame};
use crate::{Time, millis};

const REQUEST_INTERVAL: Duration = millis(30);

#[derive(Debug)]
pub(super) struct Peer {
    pub guard: ReplayGuard,
    pub monitor: HeartbeatMonitor,
    pub kernel: Option<IpAddr>,
    /// As its newest frame advertises it.
    pub fitness: Option<Fitness>,
    /// The last complete list, which may be out of date.
    pub claims: Vec<Claim>,
    /// Whether `claims` is the list of the latest revision heard of.
    pub current: bool,
    /// Whether the peer names this node as a standby, and so owes it heartbeats.
    pub names_us_standby: bool,
    revision: Option<u32>,
    pages: BTreeMap<u16, Vec<Claim>>,
    next_request: Time,
    beacon: Duration,
}

impl Peer {
    pub(super) fn new(seed: u64, now: Time) -> Self {
        Self {
            guard: ReplayGuard::new(seed),
            monitor: HeartbeatMonitor::agent_heard(now),
            kernel: None,
            fitness: None,
            claims: Vec::new(),
            current: false,
            names_us_standby: false,
            revision: None,
            pages: BTreeMap::new(),
            next_request: Time::ZERO,
            beacon: HEARTBEAT,
        }
    }

    /// How long the peer may be quiet before it is asked. Asking is cheap, so one missed frame is enough.
    pub(super) fn timeout(&self) -> Duration {
        if self.names_us_standby { HEARTBEAT + millis(25) } else { self.beacon + millis(50) }
    }

    /// Takes a fresh frame. Returns whether it completed a new list of claims.
    pub(super) fn receive(&mut self, frame: &Frame, new_session: bool, now: Time) -> bool {
        self.monitor = HeartbeatMonitor::agent_heard(now);
        self.kernel = frame.kernel;
        self.beacon = millis(frame.beacon_millis.into());
        if self.guard.is_newest(frame) {
            self.fitness = frame.fitness;
        }
        if new_session || self.revision < Some(frame.revision) {
            self.revision = Some(frame.revision);
            self.current = false;
            self.next_request = now;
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
