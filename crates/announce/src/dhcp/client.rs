//! One lease, by the states of RFC 2131, section 4.4.

use std::net::Ipv4Addr;
use std::time::Duration;

use moorlb_net::lease::{Granted, Trouble, WantedLease};
use moorlb_net::{Mac, mix};

use super::packet::{Kind, Reply, Request};
use super::{Clock, Status};
use crate::{Time, millis};

/// How many requests go unanswered before another way is tried.
const ATTEMPTS: u32 = 3;
const FIRST_RETRY: Duration = Duration::from_secs(4);
/// The RFC's 64 s would leave a Service without an address for that long after its server has returned.
const LONGEST_RETRY: Duration = Duration::from_secs(16);
const AFTER_DECLINING: Duration = Duration::from_secs(10);
/// How long a refused address is still used, while the server may grant it after all, or another.
const AFTER_A_REFUSAL: Duration = Duration::from_secs(20);
/// A server pings an address before it offers it, so a refused one must have stopped answering.
const TO_FALL_SILENT: Duration = Duration::from_secs(2);
/// Another node's clock has set the end of an adopted lease, so the server is asked before that is believed.
const TO_CONFIRM: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Selecting,
    Requesting { address: Ipv4Addr, server: Ipv4Addr },
    Rebooting,
    Bound,
    Renewing,
    Rebinding,
}

#[derive(Clone, Copy)]
struct Lease {
    granted: Granted,
    rebinds: Time,
    ends: Time,
}

pub(super) struct Client {
    mac: Mac,
    host_name: String,
    state: State,
    lease: Option<Lease>,
    /// From then on it knows more of the lease than the record does.
    has_had_one: bool,
    preferred: Option<Ipv4Addr>,
    trouble: Option<Trouble>,
    message: String,
    random: u64,
    transaction: u32,
    /// When this exchange began, and how many requests of it have been sent.
    began: Time,
    attempts: u32,
    /// Since the last grant.
    refusals: u32,
    due: Time,
}

impl Client {
    pub(super) fn new(mac: Mac, wanted: &WantedLease, seed: u64, now: Time) -> Self {
        Self {
            mac,
            host_name: wanted.host_name.clone(),
            state: State::Selecting,
            lease: None,
            has_had_one: false,
            preferred: wanted.preferred,
            trouble: None,
            message: String::new(),
            random: seed,
            transaction: seed as u32,
            began: now,
            attempts: 0,
            refusals: 0,
            due: now,
        }
    }

    /// Returns a message to send.
    pub(super) fn follow(&mut self, wanted: &WantedLease, clock: Clock) -> Option<Request> {
        self.host_name.clone_from(&wanted.host_name);
        if let Some(granted) = wanted.granted.filter(|_| !self.has_had_one) {
            let seconds = granted.expires.saturating_sub(clock.unix).clamp(0, u32::MAX.into());
            let left = Duration::from_secs(seconds.unsigned_abs()).max(TO_CONFIRM);
            self.take(Lease { granted, rebinds: clock.now + left / 4 * 3, ends: clock.now + left });
            self.begin(State::Rebooting, clock.now);
        }
        let Granted { address, server, .. } =
            self.lease.take_if(|one| Some(one.granted.address) == wanted.taken)?.granted;
        (self.preferred, self.trouble) = (None, Some(Trouble::Declined));
        self.begin(State::Selecting, clock.now + AFTER_DECLINING);
        Some(Request {
            requested: Some(address),
            chosen: Some(server.address),
            ..self.request(Kind::Decline, clock.now)
        })
    }

    pub(super) fn release(&self, now: Time) -> Option<Request> {
        let Granted { address, server, .. } = self.lease?.granted;
        let request = self.request(Kind::Release, now);
        Some(Request { own: Some(address), chosen: Some(server.address), to: Some(server), ..request })
    }

    pub(super) fn receive(&mut self, reply: &Reply, clock: Clock) {
        if reply.transaction != self.transaction || self.attempts == 0 {
            return;
        }
        let address = reply.address;
        let is_usable =
            !(address.is_unspecified() || address.is_loopback() || address.is_multicast() || address.is_broadcast());
        match (self.state, reply.kind) {
            (State::Selecting, Kind::Offer) if is_usable => {
                self.state = State::Requesting { address, server: reply.server.address };
                (self.attempts, self.due) = (0, clock.now);
            }
            (State::Selecting | State::Bound, _) => {}
            (State::Requesting { server, .. }, _) if server != reply.server.address => {}
            (_, Kind::Ack) if is_usable => self.bind(reply, clock),
            (_, Kind::Nak) => self.refused(reply, clock.now),
            _ => {}
        }
    }

    fn bind(&mut self, reply: &Reply, Clock { now, unix }: Clock) {
        let Some(length) = reply.lease.filter(|length| !length.is_zero()) else { return };
        let rebinding = reply.rebinding.filter(|time| *time < length).unwrap_or(length / 8 * 7);
        let renewal = reply.renewal.filter(|time| *time <= rebinding).unwrap_or((length / 2).min(rebinding));
        let expires = unix.saturating_add_unsigned(length.as_secs());
        let granted = Granted { address: reply.address, expires, server: reply.server };
        self.take(Lease { granted, rebinds: now + rebinding, ends: now + length });
        self.begin(State::Bound, now + renewal.max(Duration::from_secs(1)));
    }

    fn take(&mut self, lease: Lease) {
        (self.lease, self.has_had_one, self.preferred) = (Some(lease), true, Some(lease.granted.address));
        (self.trouble, self.refusals) = (None, 0);
        self.message.clear();
    }

    fn refused(&mut self, reply: &Reply, now: Time) {
        self.lease.iter_mut().for_each(|lease| lease.ends = lease.ends.min(now + AFTER_A_REFUSAL));
        self.trouble = Some(Trouble::Refused);
        self.message.clone_from(&reply.message);
        let pause = if self.refusals == 0 { TO_FALL_SILENT } else { self.backoff(self.refusals) };
        self.refusals = self.refusals.saturating_add(1);
        self.begin(State::Selecting, now + pause);
    }

    pub(super) fn expire(&mut self, now: Time) {
        if self.lease.take_if(|lease| lease.ends <= now).is_some() && self.trouble != Some(Trouble::Refused) {
            self.trouble = Some(Trouble::Expired);
            self.begin(State::Selecting, now + TO_FALL_SILENT);
        }
    }

    /// To be called at [`Self::due`] or later.
    pub(super) fn send(&mut self, now: Time) -> Request {
        // An offer can take seconds, while the server pings.
        if self.attempts > u32::from(self.state == State::Selecting) {
            self.trouble.get_or_insert(Trouble::Unanswered);
        }
        let may_rebind = self.lease.is_some_and(|lease| lease.rebinds <= now);
        match self.state {
            State::Bound | State::Renewing if may_rebind => self.begin(State::Rebinding, now),
            State::Bound => self.begin(State::Renewing, now),
            // A server that has lost the lease stays silent here, and refuses a renewal.
            State::Rebooting if self.attempts > 0 => self.begin(State::Renewing, now),
            State::Requesting { .. } if self.attempts >= ATTEMPTS => self.begin(State::Selecting, now),
            _ => {}
        }
        self.attempts = self.attempts.saturating_add(1);
        self.due = now + self.backoff(self.attempts);
        if let (State::Renewing | State::Rebinding, Some(lease)) = (self.state, self.lease) {
            let end = if self.state == State::Renewing { lease.rebinds } else { lease.ends };
            // Half of the time that is left, but soon enough at first to make up for a lost packet.
            let half = now + (end.saturating_sub(now) / 2).max(Duration::from_secs(1));
            self.due = if self.attempts < ATTEMPTS { self.due.min(half) } else { half };
        }
        let request = self.request(Kind::Request, now);
        let (address, server) = self.lease.map(|lease| (lease.granted.address, lease.granted.server)).unzip();
        match self.state {
            State::Selecting => Request { kind: Kind::Discover, requested: self.preferred, ..request },
            State::Requesting { address, server } => {
                Request { requested: Some(address), chosen: Some(server), ..request }
            }
            State::Rebooting => Request { requested: address, ..request },
            State::Bound | State::Renewing => Request { own: address, to: server, ..request },
            State::Rebinding => Request { own: address, ..request },
        }
    }

    pub(super) fn due(&self) -> Time {
        self.due
    }

    pub(super) fn ends(&self) -> Option<Time> {
        self.lease.map(|lease| lease.ends)
    }

    pub(super) fn awaits_an_answer(&self) -> bool {
        self.state != State::Bound
    }

    pub(super) fn status(&self) -> Status {
        let granted = self.lease.map(|lease| lease.granted);
        Status { mac: self.mac, granted, trouble: self.trouble, message: self.message.clone() }
    }

    fn begin(&mut self, state: State, at: Time) {
        (self.state, self.transaction) = (state, self.draw() as u32);
        (self.began, self.due, self.attempts) = (at, at, 0);
    }

    fn request(&self, kind: Kind, now: Time) -> Request {
        Request {
            kind,
            transaction: self.transaction,
            elapsed: now.saturating_sub(self.began),
            mac: self.mac,
            host_name: matches!(kind, Kind::Discover | Kind::Request).then(|| self.host_name.clone()),
            own: None,
            requested: None,
            chosen: None,
            to: None,
        }
    }

    /// Doubles with each attempt, give or take a second.
    fn backoff(&mut self, attempts: u32) -> Duration {
        let wait = FIRST_RETRY.saturating_mul(2_u32.saturating_pow(attempts - 1)).min(LONGEST_RETRY);
        wait - Duration::from_secs(1) + millis(self.draw() % 2000)
    }

    fn draw(&mut self) -> u64 {
        self.random = self.random.wrapping_add(1);
        mix(self.random)
    }
}
