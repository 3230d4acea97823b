//! What this node knows of another agent on the link.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use moorlb_net::health::Fitness;

use super::HEARTBEAT;
use super::heartbeat::{Health, HeartbeatMonitor, Timing};
use super::replay::ReplayGuard;
use crate::health::RoundTrip;
use crate::l2::frame::{Claim, Frame};
use crate::{Time, millis};

const REQUEST_INTERVAL: Duration = millis(30);
/// Polls come four to a timeout, so the seven of a verdict take well over two round trips.
const SHORTEST_TIMEOUT: Duration = millis(80);
/// Until a frame tells the interval.
const FIRST_BEACON: Duration = millis(100);
/// Until the round trip is known.
const FIRST_TIMEOUT: Duration = millis(240);
const MEASURE_IN_DOUBT: Duration = millis(100);
const MEASURE_AS_STANDBY: Duration = millis(500);
/// Times the number of nodes, so that a holder is asked ten times a second at most.
const MEASURE_PER_NODE: Duration = millis(100);
const MEASURE_AT_LEAST: Duration = Duration::from_secs(5);
/// A kernel that answers only ARP or NDP gets this rest from a standby, and this times the number of nodes from others.
const ARP_REST: Duration = millis(500);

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
    /// When a frame signed by it last came, replays included.
    pub frame_at: Option<Time>,
    pub round_trip: RoundTrip,
    measured_at: Option<Time>,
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
            frame_at: None,
            round_trip: RoundTrip::default(),
            measured_at: None,
            revision: None,
            pages: BTreeMap::new(),
            next_request: Time::ZERO,
            beacon: FIRST_BEACON,
        }
    }

    /// Asking is cheap, so one missed frame is enough. Distance delays each frame alike, so it only slows the polls.
    pub(super) fn timing(&self) -> Timing {
        Timing {
            timeout: if self.names_us_standby { HEARTBEAT + millis(10) } else { self.beacon + millis(50) },
            poll_interval: self.round_trip.timeout(SHORTEST_TIMEOUT).unwrap_or(FIRST_TIMEOUT) / 4,
        }
    }

    pub(super) fn arp_rest(&self, nodes: usize) -> Duration {
        if self.names_us_standby { ARP_REST } else { ARP_REST * nodes as u32 }
    }

    /// A challenge that measures the round trip, if that is due among so many `nodes`; else 0.
    pub(super) fn measure_if_due(&mut self, nodes: usize, now: Time) -> u64 {
        let pause = match self.names_us_standby {
            _ if self.round_trip.estimate().is_none() || self.round_trip.is_in_doubt(SHORTEST_TIMEOUT) => {
                MEASURE_IN_DOUBT
            }
            true => MEASURE_AS_STANDBY,
            false => MEASURE_AT_LEAST.max(MEASURE_PER_NODE * nodes as u32),
        };
        if self.claims.is_empty() || self.measured_at.is_some_and(|at| now < at + pause) {
            return 0;
        }
        self.measured_at = Some(now);
        timestamp(now)
    }

    /// Takes a fresh frame. Returns whether it completed a new list of claims.
    pub(super) fn receive(&mut self, frame: &Frame, new_session: bool, now: Time) -> bool {
        if self.monitor.polls() > 0 || self.monitor.health() != Health::Present {
            // It is about to answer the polls that have waited for it, and their times say nothing of its distance.
            self.measured_at = None;
        }
        self.monitor = HeartbeatMonitor::agent_heard(now);
        if let Some(round_trip) = time_of(frame.echo).and_then(|sent_at| now.checked_sub(sent_at)) {
            self.round_trip.record(round_trip);
        }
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

/// A challenge that tells when it was sent. Every release echoes it. It is even, and those against replay are odd.
pub(super) fn timestamp(now: Time) -> u64 {
    (now.as_micros() as u64 + 1) << 1
}

fn time_of(echo: u64) -> Option<Time> {
    (echo >> 1).checked_sub(1).filter(|_| echo & 1 == 0).map(Duration::from_micros)
}
