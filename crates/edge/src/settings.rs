//! What is fixed for a proxy's lifetime.

use std::num::NonZeroUsize;
use std::thread;
use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Threads for TCP.
    pub threads: NonZeroUsize,
    /// How long one backend may take to accept before the next is tried.
    pub connect_timeout: Duration,
    /// `None` leaves only the passive checks.
    pub check_interval: Option<Duration>,
    /// Ends a silent UDP flow whose mapping has no idle timeout.
    pub flow_timeout: Duration,
    pub max_flows: usize,
    /// Left to the rest of the process, beyond what any process needs.
    pub other_descriptors: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            threads: thread::available_parallelism().unwrap_or(NonZeroUsize::MIN),
            connect_timeout: Duration::from_secs(2),
            check_interval: Some(Duration::from_secs(2)),
            flow_timeout: Duration::from_secs(60),
            max_flows: 16_384,
            other_descriptors: 0,
        }
    }
}
