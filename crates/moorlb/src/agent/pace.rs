//! When the next whole plan is due. In a large cluster one is dear, and most changes can do without it for a while.

use std::time::Duration;

use tokio::time::Instant;

use moorlb_net::Throttle;

/// Under constant churn, whole plans get a fifth of the time.
const PROMPT: Throttle = Throttle { factor: 4, longest: Duration::from_millis(800) };
/// For changes that the kernel has already, or does not need: a hundredth of the time.
const LEISURELY: Throttle = Throttle { factor: 100, longest: Duration::from_secs(20) };

pub(super) struct Pace {
    /// When the last whole plan was finished, and how long it took.
    last: (Instant, Duration),
    due: Option<Instant>,
    /// The last plan is wrong in more than endpoints, so it cannot be amended.
    outdated: bool,
}

impl Pace {
    pub(super) fn new(now: Instant) -> Self {
        Self { last: (now, Duration::ZERO), due: None, outdated: false }
    }

    pub(super) fn planned(&mut self, started: Instant, now: Instant) {
        *self = Self { last: (now, now - started), due: None, outdated: false };
    }

    pub(super) fn at_once(&mut self, now: Instant) {
        self.by(now);
    }

    pub(super) fn promptly(&mut self) {
        self.outdated = true;
        self.by(self.last.0 + PROMPT.after(self.last.1));
    }

    pub(super) fn at_leisure(&mut self, now: Instant) {
        self.by(now + LEISURELY.after(self.last.1));
    }

    pub(super) fn due(&self) -> Option<Instant> {
        self.due
    }

    pub(super) fn is_outdated(&self) -> bool {
        self.outdated
    }

    fn by(&mut self, deadline: Instant) {
        self.due = Some(self.due.map_or(deadline, |due| due.min(deadline)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rest_follows_the_cost_and_further_changes_never_prolong_it() {
        let (start, cost) = (Instant::now(), Duration::from_millis(10));
        let mut pace = Pace::new(start);
        pace.planned(start, start + cost);
        assert_eq!(pace.due(), None);
        pace.at_leisure(start + cost);
        pace.at_leisure(start + cost * 50);
        assert_eq!((pace.due(), pace.is_outdated()), (Some(start + cost * 101), false));
        pace.promptly();
        assert_eq!((pace.due(), pace.is_outdated()), (Some(start + cost * 5), true));
    }

    #[test]
    fn a_pause_during_a_plan_delays_the_next_by_less_than_a_second() {
        let (start, pause) = (Instant::now(), Duration::from_secs(60));
        let mut pace = Pace::new(start);
        pace.planned(start, start + pause);
        pace.promptly();
        assert!(pace.due().is_some_and(|due| due < start + pause + Duration::from_secs(1)));
    }
}
