//! Keeping host names resolved.
//!
//! The system resolver blocks and cannot be cancelled, so each name has a thread: a slow one delays no other, and
//! does not hold up the process's exit.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

const REFRESH: Duration = Duration::from_secs(1);

type Answer = (String, io::Result<Vec<IpAddr>>);

pub(super) struct Names {
    names: BTreeMap<String, Name>,
    answers: (mpsc::Sender<Answer>, mpsc::Receiver<Answer>),
}

#[derive(Default)]
struct Name {
    addresses: Vec<IpAddr>,
    /// Whether the latest lookup worked; `None` before the first.
    resolves: Option<bool>,
    /// Dropping this ends the name's thread. An address written as such has none.
    thread: Option<mpsc::Sender<()>>,
}

impl Default for Names {
    fn default() -> Self {
        Self { names: BTreeMap::new(), answers: mpsc::channel() }
    }
}

impl Names {
    /// Follows exactly `wanted`, and waits a while for first answers.
    pub(super) fn follow<'a>(&mut self, wanted: impl Iterator<Item = &'a String>, timeout: Duration) {
        let wanted: BTreeSet<_> = wanted.collect();
        // A name that failed is asked for afresh: the rewrite may be the news that it now exists.
        self.names.retain(|name, known| wanted.contains(name) && !known.addresses.is_empty());
        for name in wanted {
            self.names.entry(name.clone()).or_insert_with(|| Name::start(name, self.answers.0.clone()));
        }
        let deadline = Instant::now() + timeout;
        while self.names.values().any(|name| name.resolves.is_none()) && Instant::now() < deadline {
            self.wait(deadline.saturating_duration_since(Instant::now()));
        }
    }

    /// Waits for one answer. True if it changed any address.
    pub(super) fn wait(&mut self, timeout: Duration) -> bool {
        self.answers.1.recv_timeout(timeout).is_ok_and(|answer| self.record(answer))
    }

    pub(super) fn addresses(&self) -> BTreeMap<String, Vec<IpAddr>> {
        self.names.iter().map(|(name, known)| (name.clone(), known.addresses.clone())).collect()
    }

    fn record(&mut self, (name, answer): Answer) -> bool {
        let resolver_works =
            |(other, known): (&String, &Name)| *other != name && known.thread.is_some() && known.resolves == Some(true);
        let resolver_works = self.names.iter().any(resolver_works);
        let Some(known) = self.names.get_mut(&name) else { return false };
        let before = known.resolves.replace(answer.is_ok());
        let addresses = match answer {
            Ok(addresses) => addresses,
            Err(error) if before != Some(false) => {
                // k3d looks for these words.
                tracing::warn!("host not found in upstream {name:?}: {error}; the other backends serve meanwhile");
                return false;
            }
            // Only a name that fails again while others resolve is gone. Otherwise the resolver is, and the last
            // addresses are the best guess.
            Err(_) if resolver_works => Vec::new(),
            Err(_) => return false,
        };
        let has_changed = known.addresses != addresses;
        known.addresses = addresses;
        has_changed
    }
}

impl Name {
    fn start(name: &str, answers: mpsc::Sender<Answer>) -> Self {
        if let Ok(address) = name.parse() {
            return Self { addresses: vec![address], resolves: Some(true), thread: None };
        }
        let ((stop, stopped), owned) = (mpsc::channel(), name.to_owned());
        let keep_resolving = move || {
            while answers.send((owned.clone(), resolve(&owned))).is_ok()
                && stopped.recv_timeout(REFRESH) == Err(RecvTimeoutError::Timeout)
            {}
        };
        if let Err(error) = thread::Builder::new().name("edge-resolve".into()).spawn(keep_resolving) {
            tracing::error!("cannot start resolving {name:?}: {error}");
        }
        Self { thread: Some(stop), ..Self::default() }
    }
}

fn resolve(name: &str) -> io::Result<Vec<IpAddr>> {
    let addresses: BTreeSet<_> = (name, 0).to_socket_addrs()?.map(|address| address.ip()).collect();
    Ok(addresses.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vanished_name_is_dropped_but_a_resolver_outage_changes_nothing() {
        let address = IpAddr::from([192, 0, 2, 1]);
        let known = || Name { addresses: vec![address], resolves: Some(true), thread: Some(mpsc::channel().0) };
        let mut names = Names { names: [("a".into(), known()), ("b".into(), known())].into(), ..Names::default() };
        let failure = |name: &str| (name.to_owned(), Err(io::Error::other("no answer")));
        for name in ["a", "b", "a", "b"] {
            assert!(!names.record(failure(name)));
        }
        assert!(!names.record(("a".into(), Ok(vec![address]))));
        assert!(names.record(failure("b")));
        assert_eq!(names.addresses(), [("a".into(), vec![address]), ("b".into(), vec![])].into());
    }
}
