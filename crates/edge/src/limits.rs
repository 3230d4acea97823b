//! How many ports, connections and flows the proxy admits, so that it never runs out of descriptors by its own doing.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::Settings;

pub(crate) const CHECKS_AT_ONCE: usize = 32;
/// For the API client, name lookups and the configuration file.
const HOUSEKEEPING: usize = 32;
/// An epoll instance, its waker and a spare.
const PER_THREAD: usize = 3;
/// Under a tiny limit, serving a few clients on a few ports beats keeping the whole reserve.
const LEAST: usize = 16;
/// Ports leave clients a quarter of the descriptors, or this many if that is less.
const KEPT_FOR_CLIENTS: usize = 512;
/// What new ports may take from the reserve while clients have all the rest, so that a busy edge still opens them.
const SPARE_FOR_PORTS: usize = 8;

/// The descriptors that ports and clients share.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget(usize);

/// The limits in force.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub connections: usize,
    pub flows: usize,
    /// What connections, at two each, and flows, at one each, share.
    descriptors: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Admission {
    max_connections: AtomicUsize,
    max_flows: AtomicUsize,
    descriptors: AtomicUsize,
    connections: AtomicUsize,
    pub(crate) flows: AtomicUsize,
}

/// One admitted TCP connection.
#[derive(Debug)]
pub(crate) struct Permit(Arc<Admission>);

/// Lifts the soft limit on open files to the hard one, as any user may.
pub fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
}

pub(crate) fn descriptor_limit() -> usize {
    getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

/// How many pipes each TCP thread may hold. Together they take up to a sixteenth of the descriptors, and half of
/// the kernel's default quota of pipe memory, which the user's other programs share.
pub(crate) fn pipes_per_thread(descriptors: usize, threads: usize) -> usize {
    ((descriptors / 32).min(32) / threads).max(1)
}

/// Whether an error is this host's lack of something, and so no fault of the backend.
pub(crate) fn is_local_shortage(error: &io::Error) -> bool {
    use Errno as E;
    matches!(E::from_io_error(error), Some(E::MFILE | E::NFILE | E::NOBUFS | E::NOMEM | E::NOSPC | E::ADDRNOTAVAIL))
}

impl Budget {
    pub(crate) fn new(descriptors: usize, settings: &Settings) -> Self {
        let threads = settings.threads.get();
        let pipes = 2 * threads * pipes_per_thread(descriptors, threads);
        let reserved = HOUSEKEEPING + CHECKS_AT_ONCE + (threads + 1) * PER_THREAD + pipes + settings.other_descriptors;
        Self(descriptors.saturating_sub(reserved).max(LEAST))
    }

    /// How many more ports can open beside `listeners`, while clients hold `in_use` descriptors.
    pub(crate) fn room_for_ports(self, listeners: usize, in_use: usize) -> usize {
        let for_clients = (self.0 / 4).min(KEPT_FOR_CLIENTS).max(in_use.saturating_sub(SPARE_FOR_PORTS));
        self.0.saturating_sub(for_clients + listeners)
    }

    /// The wanted limits, lowered to what `listeners` leave.
    pub(crate) fn fit(self, connections: usize, flows: usize, listeners: usize) -> Limits {
        let descriptors = self.0.saturating_sub(listeners).max(LEAST);
        Limits { connections: connections.min(descriptors / 2), flows: flows.min(descriptors / 2), descriptors }
    }
}

impl Admission {
    pub(crate) fn set(&self, limits: Limits) {
        self.max_connections.store(limits.connections, Relaxed);
        self.max_flows.store(limits.flows, Relaxed);
        self.descriptors.store(limits.descriptors, Relaxed);
    }

    pub(crate) fn limits(&self) -> Limits {
        Limits {
            connections: self.max_connections.load(Relaxed),
            flows: self.max_flows.load(Relaxed),
            descriptors: self.descriptors.load(Relaxed),
        }
    }

    pub(crate) fn connections(&self) -> usize {
        self.connections.load(Relaxed)
    }

    pub(crate) fn descriptors_in_use(&self) -> usize {
        2 * self.connections() + self.flows.load(Relaxed)
    }

    pub(crate) fn admit_connection(self: &Arc<Self>) -> Option<Permit> {
        let open = self.connections.fetch_add(1, Relaxed) + 1;
        let permit = Permit(self.clone());
        let limits = self.limits();
        (open <= limits.connections && 2 * open + self.flows.load(Relaxed) <= limits.descriptors).then_some(permit)
    }

    pub(crate) fn has_room_for_flow(&self, flows: usize) -> bool {
        let limits = self.limits();
        flows < limits.flows && 2 * self.connections() + flows < limits.descriptors
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn budget(descriptors: usize) -> Budget {
        Budget::new(descriptors, &Settings { threads: 4.try_into().unwrap(), ..Settings::default() })
    }

    #[test]
    fn ports_leave_room_for_clients_and_take_little_that_clients_hold() {
        let ports = budget(1024).room_for_ports(0, 0);
        assert!((600..768).contains(&ports) && budget(1024).fit(usize::MAX, 0, ports).connections > 100, "{ports}");
        assert_eq!(budget(1024).room_for_ports(ports + 1, 0), 0);
        let full = budget(1024).fit(usize::MAX, 0, 1).descriptors;
        assert_eq!(budget(1024).room_for_ports(1, full), SPARE_FOR_PORTS);
        assert!(budget(4096).room_for_ports(0, 0) > 2768 && budget(64).room_for_ports(0, 0) > 0);
    }

    #[test]
    fn limits_shrink_to_the_descriptors_that_listeners_leave() {
        let roomy = budget(1 << 20).fit(1000, 500, 10);
        assert_eq!((roomy.connections, roomy.flows), (1000, 500));
        let tight = budget(4096).fit(usize::MAX, usize::MAX, 2768);
        assert!((500..(4096 - 2768) / 2).contains(&tight.connections), "{tight:?}");
    }

    #[test]
    fn a_full_flow_table_leaves_half_the_descriptors_to_connections() {
        let admission = Arc::new(Admission::default());
        admission.set(Limits { connections: 50, flows: 50, descriptors: 100 });
        admission.flows.store(50, Relaxed);
        let permits: Vec<_> = std::iter::from_fn(|| admission.admit_connection()).collect();
        assert_eq!(permits.len(), 25);
        drop(permits);
        assert_eq!(admission.connections(), 0);
    }
}
