//! Pauses that grow with the work before them, so that in a large cluster no one task takes all the time.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Throttle {
    /// The pause is this many times as long as the work.
    pub factor: u32,
    /// Work that was interrupted by a pause of the whole process only seems dear.
    pub longest: Duration,
}

impl Throttle {
    /// For a loop that plans: under churn, planning gets a quarter of the time.
    pub const AFTER_PLANNING: Self = Self { factor: 3, longest: Duration::from_secs(3) };

    pub fn after(self, work: Duration) -> Duration {
        self.longest.min(work.saturating_mul(self.factor))
    }

    /// For work that is counted and not timed.
    pub fn after_items(self, count: usize, each: Duration) -> Duration {
        self.after(each.saturating_mul(count.try_into().unwrap_or(u32::MAX)))
    }
}
