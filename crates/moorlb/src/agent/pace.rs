//! When the next whole plan is due. In a large cluster one is dear, and most changes can do without it for a while.

use std::time::Duration;

use tokio::time::Instant;

/// Under constant churn, whole plans get a fifth of the time.
const PROMPT_REST: u32 = 4;
/// For changes that the kernel has already, or does not need: a hundredth of the time.
const LEISURELY_REST: u32 = 100;
/// A plan that was interrupted by a pause of the process must not bring a rest many times as long.
const HIGHEST_COST: Duration = Duration::from_millis(200);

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
        *self = Self { last: (now, HIGHEST_COST.min(now - started)), due: None, outdated: false };
    }

    pub(super) fn at_once(&mut self, now: Instant) {
        self.by(now);
    }

    pub(super) fn promptly(&mut self) {
        self.outdated = true;
        self.by(self.last.0 + self.last.1 * PROMPT_REST);
    }

    pub(super) fn at_leisure(&mut self, now: Instant) {
        self.by(now + self.last.1 * LEISURELY_REST);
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
