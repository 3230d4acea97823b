//! Pauses that grow with the work before them, so that in a large cluster no one task takes all the time.

use std::time::Duration;

#[derive(Clone, Copy)]
pub(crate) struct Rest {
    /// The pause is this many times as long as the work.
    pub(crate) factor: u32,
    /// Work that was interrupted by a pause of the whole process only seems dear.
    pub(crate) longest: Duration,
}

impl Rest {
    /// For a loop that plans: under churn, planning gets a quarter of the time.
    pub(crate) const AFTER_PLANNING: Self = Self { factor: 3, longest: Duration::from_secs(3) };

    pub(crate) fn after(self, work: Duration) -> Duration {
        self.longest.min(work.saturating_mul(self.factor))
    }
}
