//! How long to wait before dialling a router again.

use std::time::Duration;

use moorlb_net::mix;

const FIRST: Duration = Duration::from_millis(500);

/// A peering that lasted this long has earned a quick retry. A shorter one may be flapping.
const STABLE: Duration = Duration::from_secs(10);

/// Waits that double up to a limit, with jitter (RFC 4271 section 10) so that nodes do not dial in step.
#[derive(Debug)]
pub struct Backoff {
    next: Duration,
    random: u64,
}

impl Backoff {
    pub fn new(seed: u64) -> Self {
        Self { next: FIRST, random: seed }
    }

    /// The wait after an attempt that was established for `uptime`.
    pub fn after(&mut self, uptime: Duration, limit: Duration) -> Duration {
        if uptime >= STABLE {
            self.reset();
        }
        let wait = self.next.min(limit);
        self.next = wait * 2;
        self.random = mix(self.random.wrapping_add(1));
        wait * (75 + (self.random % 26) as u32) / 100
    }

    /// For when the cause of the failures may have gone.
    pub fn reset(&mut self) {
        self.next = FIRST;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_to_the_limit_and_start_over_after_a_stable_peering() {
        let limit = Duration::from_secs(3);
        let mut backoff = Backoff::new(7);
        for (uptime, full) in [(0, 500), (0, 1000), (2, 2000), (0, 3000), (0, 3000), (60, 500), (0, 1000)] {
            let wait = backoff.after(Duration::from_secs(uptime), limit).as_millis();
            assert!((full * 3 / 4..=full).contains(&wait), "{wait} ms for {full} ms");
        }
    }
}
