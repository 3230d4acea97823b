//! Gratuitous announcements of the addresses that this node holds.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use super::outbox::Outbox;
use crate::l2::neighbor::Message;
use crate::timers::Timers;
use crate::{Time, millis};

/// The pauses after the first announcements, and after each further one.
const PAUSES: [Duration; 3] = [millis(200), millis(1000), millis(2000)];
const REPEAT: Duration = Duration::from_secs(30);
/// Every host on the link has to read each repetition, so a node with hundreds of addresses repeats them less often.
const REPEAT_PER_ADDRESS: Duration = millis(100);

#[derive(Debug, Default)]
pub(super) struct Announcer {
    timers: Timers<IpAddr>,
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
        self.timers.set(address, at);
    }

    pub(super) fn stop(&mut self, address: IpAddr) {
        self.series.remove(&address);
        self.timers.remove(&address);
    }

    /// Contradicts another host, but once in `interval` at most, since it may do the same (RFC 5227 section 2.4).
    pub(super) fn defend(&mut self, address: IpAddr, interval: Duration, now: Time) {
        let Some(series) = self.series.get_mut(&address) else { return };
        if series.defended_at.is_none_or(|at| now >= at + interval) {
            *series = Series { sent: PAUSES.len(), defended_at: Some(now) };
            self.timers.set(address, now);
        }
    }

    pub(super) fn tick(&mut self, out: &mut Outbox, now: Time) {
        let repeat = REPEAT.max(REPEAT_PER_ADDRESS * self.series.len() as u32);
        for address in self.timers.take_due(now) {
            let series = self.series.entry(address).or_default();
            out.send_messages(Message::announcements(out.mac, address));
            let next = match PAUSES.get(series.sent) {
                Some(pause) => now + *pause,
                // On a whole second, so that this node and its neighbours wake once for many addresses.
                None => Duration::from_secs((now + repeat).as_secs()),
            };
            self.timers.set(address, next);
            series.sent += 1;
        }
    }

    pub(super) fn next_deadline(&self) -> Option<Time> {
        self.timers.next()
    }
}

#[cfg(test)]
mod tests {
    use moorlb_net::Link;

    use super::*;

    /// How often each address is announced in the ten minutes after its first series.
    fn repetitions(addresses: u32) -> usize {
        let (mut announcer, mut out) = (Announcer::default(), Outbox::new(Link::default(), 0));
        (0..addresses).for_each(|number| announcer.start(IpAddr::V4(number.into()), Time::ZERO));
        let mut run_until = |end| {
            while let Some(now) = announcer.next_deadline().filter(|now| *now < Duration::from_secs(end)) {
                announcer.tick(&mut out, now);
            }
            std::mem::take(&mut out.packets).len()
        };
        let first_series = run_until(10);
        run_until(610) * (PAUSES.len() + 1) / first_series
    }

    #[test]
    fn repetitions_slow_down_beyond_300_addresses() {
        assert_eq!([1, 300, 600, 2000].map(repetitions), [20, 20, 10, 3]);
    }
}
