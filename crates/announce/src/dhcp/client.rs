//! One lease, by the states of RFC 2131, section 4.4.

use std::net::Ipv4Addr;
use std::time::Duration;

use moorlb_net::lease::{Trouble, WantedLease};
use moorlb_net::{Mac, mix};

use super::packet::{Kind, Reply, Request, Server};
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
/// Another node's clock has set the end of an adopted lease, so the server is asked before that is believed.
const TO_CONFIRM: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Selecting,
    /// `insists` if the server has offered another address than this one.
    Requesting {
        address: Ipv4Addr,
        server: Ipv4Addr,
        insists: bool,
    },
    Rebooting,
    Bound,
    Renewing,
    Rebinding,
}

#[derive(Clone, Copy)]
struct Grant {
    address: Ipv4Addr,
    rebinds: Time,
    ends: Time,
    /// The end again, in Unix seconds.
    expires: i64,
}

pub(super) struct Client {
    mac: Mac,
    host_name: String,
    state: State,
    grant: Option<Grant>,
    server: Option<Server>,
    preferred: Option<Ipv4Addr>,
    may_insist: bool,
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
    pub(super) fn new(mac: Mac, wanted: &WantedLease, seed: u64, clock: Clock) -> Self {
        let mut client = Self {
            mac,
            host_name: wanted.host_name.clone(),
            state: State::Selecting,
            grant: None,
            server: None,
            preferred: wanted.preferred,
            may_insist: true,
            trouble: None,
            message: String::new(),
            random: seed,
            transaction: 0,
            began: clock.now,
            attempts: 0,
            refusals: 0,
            due: clock.now,
        };
        client.begin(State::Selecting, clock.now);
        client
    }

    /// Returns a message to send.
    pub(super) fn follow(&mut self, wanted: &WantedLease, clock: Clock) -> Option<Request> {
        self.host_name.clone_from(&wanted.host_name);
        let is_fresh =
            self.state == State::Selecting && self.server.is_none() && self.trouble != Some(Trouble::Expired);
        if let Some((address, expires)) = wanted.granted.filter(|_| is_fresh && self.grant.is_none()) {
            let left = Duration::from_secs(expires.saturating_sub(clock.unix).clamp(0, u32::MAX.into()).unsigned_abs());
            self.grant = Some(Grant { address, rebinds: clock.now, ends: clock.now + left.max(TO_CONFIRM), expires });
            (self.preferred, self.trouble) = (Some(address), None);
            self.begin(State::Rebooting, clock.now);
        }
        let (address, server) = (self.grant?.address, self.server?);
        if wanted.taken != Some(address) {
            return None;
        }
        (self.grant, self.preferred, self.trouble) = (None, None, Some(Trouble::Declined));
        self.begin(State::Selecting, clock.now + AFTER_DECLINING);
        Some(Request {
            requested: Some(address),
            chosen: Some(server.address),
            ..self.request(Kind::Decline, clock.now)
        })
    }

    pub(super) fn release(&self, now: Time) -> Option<Request> {
        let (address, server) = (self.grant?.address, self.server?);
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
                // A server that has lost its leases pings the address that is asked for, and takes our own answer
                // for another host's. It grants the address all the same if it is requested.
                let own = self.preferred.filter(|own| *own != address && std::mem::take(&mut self.may_insist));
                let (address, server) = (own.unwrap_or(address), reply.server.address);
                self.state = State::Requesting { address, server, insists: own.is_some() };
                (self.attempts, self.due) = (0, clock.now);
            }
            (State::Selecting | State::Bound, _) => {}
            (State::Requesting { server, .. }, _) if server != reply.server.address => {}
            (State::Requesting { insists: true, .. }, Kind::Nak) => self.begin(State::Selecting, clock.now),
            (_, Kind::Ack) if is_usable => self.bind(reply, clock),
            (_, Kind::Nak) => self.refused(reply, clock.now),
            _ => {}
        }
    }

    fn bind(&mut self, reply: &Reply, clock: Clock) {
        let Some(lease) = reply.lease.filter(|lease| !lease.is_zero()) else { return };
        let rebinding = reply.rebinding.filter(|time| *time < lease).unwrap_or(lease / 8 * 7);
        let renewal = reply.renewal.filter(|time| *time <= rebinding).unwrap_or((lease / 2).min(rebinding));
        let expires = clock.unix.saturating_add_unsigned(lease.as_secs());
        let now = clock.now;
        self.grant = Some(Grant { address: reply.address, rebinds: now + rebinding, ends: now + lease, expires });
        (self.server, self.preferred, self.may_insist) = (Some(reply.server), Some(reply.address), true);
        (self.trouble, self.refusals) = (None, 0);
        self.message.clear();
        self.begin(State::Bound, now + renewal.max(Duration::from_secs(1)));
    }

    fn refused(&mut self, reply: &Reply, now: Time) {
        self.grant.iter_mut().for_each(|grant| grant.ends = grant.ends.min(now + AFTER_A_REFUSAL));
        (self.server, self.trouble) = (Some(reply.server), Some(Trouble::Refused));
        self.message.clone_from(&reply.message);
        let pause = if self.refusals == 0 { Duration::ZERO } else { self.backoff(self.refusals) };
        self.refusals = self.refusals.saturating_add(1);
        self.begin(State::Selecting, now + pause);
    }

    pub(super) fn expire(&mut self, now: Time) {
        if self.grant.take_if(|grant| grant.ends <= now).is_some() && self.trouble != Some(Trouble::Refused) {
            self.trouble = Some(Trouble::Expired);
            self.begin(State::Selecting, now);
        }
    }

    /// To be called at [`Self::due`] or later.
    pub(super) fn send(&mut self, now: Time) -> Request {
        if self.attempts > 0 && (self.attempts > 1 || self.state != State::Selecting) {
            self.trouble.get_or_insert(Trouble::Unanswered);
        }
        let may_rebind = self.grant.is_some_and(|grant| grant.rebinds <= now);
        match self.state {
            State::Bound | State::Renewing if may_rebind => self.begin(State::Rebinding, now),
            State::Bound => self.begin(State::Renewing, now),
            // A server that does not know the client stays silent here, and must answer there.
            State::Rebooting if self.attempts >= ATTEMPTS - 1 => self.begin(State::Rebinding, now),
            State::Requesting { insists, .. } if self.attempts >= if insists { 1 } else { ATTEMPTS } => {
                self.begin(State::Selecting, now);
            }
            _ => {}
        }
        self.attempts = self.attempts.saturating_add(1);
        self.due = now + self.backoff(self.attempts);
        let (request, address) = (self.request(Kind::Request, now), self.grant.map(|grant| grant.address));
        if let (State::Renewing | State::Rebinding, Some(grant)) = (self.state, self.grant) {
            let end = if self.state == State::Renewing { grant.rebinds } else { grant.ends };
            // Half of the time that is left, but soon enough at first to make up for a lost packet.
            let half = now + (end.saturating_sub(now) / 2).max(Duration::from_secs(1));
            self.due = if self.attempts < ATTEMPTS { self.due.min(half) } else { half };
        }
        match self.state {
            State::Selecting => Request { kind: Kind::Discover, requested: self.preferred, ..request },
            State::Requesting { address, server, .. } => {
                Request { requested: Some(address), chosen: Some(server), ..request }
            }
            State::Rebooting => Request { requested: address, ..request },
            State::Bound | State::Renewing => Request { own: address, to: self.server, ..request },
            State::Rebinding => Request { own: address, ..request },
        }
    }

    pub(super) fn due(&self) -> Time {
        self.due
    }

    pub(super) fn ends(&self) -> Option<Time> {
        self.grant.map(|grant| grant.ends)
    }

    pub(super) fn awaits_an_answer(&self) -> bool {
        self.state != State::Bound
    }

    pub(super) fn status(&self) -> Status {
        let granted = self.grant.map(|grant| (grant.address, grant.expires));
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
