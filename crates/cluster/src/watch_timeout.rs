//! How long a watch request lasts, and whether the next one may go on from where it ended.
//!
//! After etcd has been restored, a resource version may lie in the future or in another history, and the API server
//! accepts it all the same. A restore takes the server down, so only a watch that the server has ended on time goes on.

use std::time::Duration;

pub(crate) const LONGEST: Duration = Duration::from_secs(60);
/// How late the end may come. A process that sees it later may have slept through a restore.
pub(crate) const GRACE: Duration = Duration::from_secs(10);
/// How early it may come, since the server has another clock.
const DRIFT: Duration = Duration::from_millis(500);
/// No proxy gives up on a connection sooner.
const SHORTEST_CUT: Duration = Duration::from_secs(8);

pub(crate) struct WatchTimeout {
    length: Duration,
    was_cut: bool,
}

impl WatchTimeout {
    pub(crate) fn new(length: Duration) -> Self {
        Self { length, was_cut: false }
    }

    pub(crate) fn length(&self) -> Duration {
        self.length
    }

    /// Whether to go on without listing. `is_whole` says that the reply came to its proper end.
    pub(crate) fn end(&mut self, lasted: Duration, is_whole: bool) -> bool {
        let is_early = lasted + DRIFT < self.length;
        let is_cut = is_early && lasted >= SHORTEST_CUT;
        // Twice in a row, with the server there all along, is a proxy's timeout. Renewing before it spares the lists.
        if self.was_cut && is_cut {
            self.length = Duration::from_secs(lasted.as_secs() * 3 / 4);
            self.was_cut = false;
        } else {
            self.was_cut = is_cut;
        }
        is_whole && !is_early && lasted < self.length + GRACE
    }

    /// A request has failed, so the last cut was no proxy's timeout.
    pub(crate) fn fail(&mut self) {
        self.was_cut = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_watch_that_the_server_ended_on_time_goes_on() {
        for (seconds, is_whole, goes_on) in [(60, true, true), (60, false, false), (20, true, false), (90, true, false)]
        {
            assert_eq!(WatchTimeout::new(LONGEST).end(Duration::from_secs(seconds), is_whole), goes_on, "{seconds} s");
        }
    }

    #[test]
    fn a_proxy_that_cuts_watches_shortens_them_and_restarts_do_not() {
        let (mut timeout, cut) = (WatchTimeout::new(LONGEST), Duration::from_secs(35));
        timeout.end(cut, false);
        timeout.fail();
        timeout.end(cut, false);
        assert_eq!(timeout.length(), LONGEST);
        timeout.end(cut, false);
        assert_eq!(timeout.length(), Duration::from_secs(26));
        assert!(timeout.end(timeout.length(), true));
    }
}
