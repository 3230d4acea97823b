//! Gratuitous announcements of the addresses that this node holds.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use super::outbox::Outbox;
use crate::l2::agenda::Agenda;
use crate::l2::neighbor::Message;
use crate::l2::{Time, millis};

/// The pauses after the first announcements, and after each further one.
const PAUSES: [Duration; 3] = [millis(200), millis(1000), millis(2000)];
const REPEAT: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub(super) struct Announcer {
    agenda: Agenda,
    series: BTreeMap<IpAddr, Series>,
}

#[derive(Debug, Default)]
struct Series {
    sent: usize,
    defended_at: Option<Time>,
}

impl Announcer {
    /// Begins a series of announcements, or begins it again.
    pub(super) fn start(&mut self, address: IpAddr, at: Time) {
        self.series.entry(address).or_default().sent = 0;
        self.agenda.set(address, at);
    }

    pub(super) fn stop(&mut self, address: IpAddr) {
        self.series.remove(&address);
        self.agenda.remove(address);
    }

    /// Contradicts another host, but once in `interval` at most, since it may do the same (RFC 5227 section 2.4).
    pub(super) fn defend(&mut self, address: IpAddr, interval: Duration, now: Time) {
        let Some(series) = self.series.get_mut(&address) else { return };
        if series.defended_at.is_none_or(|at| now >= at + interval) {
            *series = Series { sent: PAUSES.len(), defended_at: Some(now) };
            self.agenda.set(address, now);
        }
    }

    pub(super) fn tick(&mut self, out: &mut Outbox, now: Time) {
        for address in self.agenda.take_due(now) {
            let series = self.series.entry(address).or_default();
            out.tell(Message::announcements(out.mac, address));
            let next = match PAUSES.get(series.sent) {
                Some(pause) => now + *pause,
                // On a whole second, so that a thousand addresses wake this node and its neighbours only 30 times.
                None => Duration::from_secs((now + REPEAT).as_secs()),
            };
            self.agenda.set(address, next);
            series.sent += 1;
        }
    }

    pub(super) fn next_deadline(&self) -> Option<Time> {
        self.agenda.next()
    }
}
