//! A backend's health and load, shared by every thread and kept across reloads.

use std::fmt::Display;
use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use moorlb_net::Protocol;

use crate::Millis;

/// How long a backend that failed a client is avoided, unless it proves itself sooner.
const PENALTY: Millis = 10_000;
const UNTIL_IT_ANSWERS: Millis = Millis::MAX;

#[derive(Debug)]
pub(crate) struct Backend {
    pub(crate) address: SocketAddr,
    pub(crate) protocol: Protocol,
    pub(crate) failures: AtomicU64,
    load: AtomicU32,
    down_until: AtomicU64,
    /// Ports that never worked, such as most of a mapped NodePort range, are not logged and are checked less.
    has_answered: AtomicBool,
}

/// Counts towards a backend's load while it lives.
#[derive(Debug)]
pub(crate) struct Lease(Arc<Backend>);

impl Backend {
    pub(crate) fn new(protocol: Protocol, address: SocketAddr) -> Self {
        Self { address, protocol, failures: 0.into(), load: 0.into(), down_until: 0.into(), has_answered: false.into() }
    }

    pub(crate) fn is_up(&self, now: Millis) -> bool {
        self.down_until.load(Relaxed) <= now
    }

    pub(crate) fn has_answered(&self) -> bool {
        self.has_answered.load(Relaxed)
    }

    pub(crate) fn load(&self) -> u32 {
        self.load.load(Relaxed)
    }

    pub(crate) fn lease(self: &Arc<Self>) -> Lease {
        self.load.fetch_add(1, Relaxed);
        Lease(self.clone())
    }

    pub(crate) fn answered(&self) {
        // Reading first keeps the cache line shared between threads in the usual case.
        if self.down_until.load(Relaxed) != 0 {
            let was_down = self.down_until.swap(0, Relaxed) != 0;
            if was_down {
                tracing::info!("backend {}/{} is up", self.address, self.protocol);
            }
        }
        if !self.has_answered() {
            self.has_answered.store(true, Relaxed);
        }
    }

    pub(crate) fn failed_client(&self, now: Millis, cause: impl Display) {
        self.failures.fetch_add(1, Relaxed);
        let was_up = self.down_until.fetch_max(now + PENALTY, Relaxed) <= now;
        if was_up {
            self.log_down(cause);
        }
    }

    pub(crate) fn failed_check(&self, cause: impl Display) {
        let was_up = self.down_until.swap(UNTIL_IT_ANSWERS, Relaxed) == 0;
        if was_up && self.has_answered() {
            self.log_down(cause);
        }
    }

    /// The host is there, which says nothing of the port: a penalty from a client's failure stands.
    pub(crate) fn host_answered(&self) {
        if self.down_until.load(Relaxed) == UNTIL_IT_ANSWERS {
            self.answered();
        }
    }

    fn log_down(&self, cause: impl Display) {
        tracing::warn!("backend {}/{} is down: {cause}", self.address, self.protocol);
    }
}

impl Deref for Lease {
    type Target = Backend;

    fn deref(&self) -> &Backend {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.load.fetch_sub(1, Relaxed);
    }
}
