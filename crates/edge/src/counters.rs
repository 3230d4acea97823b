//! What the traffic threads count.

use std::sync::atomic::AtomicU64;

/// One port's counters. A UDP flow counts as a connection.
#[derive(Debug, Default)]
pub(crate) struct Counters {
    pub(crate) opened: AtomicU64,
    pub(crate) closed: AtomicU64,
    pub(crate) evicted: AtomicU64,
    pub(crate) from_clients: AtomicU64,
    pub(crate) to_clients: AtomicU64,
    pub(crate) refused: [Tally; Refusal::ALL.len()],
}

#[derive(Debug, Default)]
pub(crate) struct Tally {
    pub(crate) count: AtomicU64,
    pub(crate) quiet_until: AtomicU64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    SourceRange,
    NoBackend,
    Limit,
    Resources,
}

impl Refusal {
    pub(crate) const ALL: [Self; 4] = [Self::SourceRange, Self::NoBackend, Self::Limit, Self::Resources];

    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::SourceRange => "source_range",
            Self::NoBackend => "no_backend",
            Self::Limit => "limit",
            Self::Resources => "resources",
        }
    }

    pub(crate) fn explanation(self) -> &'static str {
        match self {
            Self::SourceRange => "the client is outside the source ranges",
            Self::NoBackend => "no backend accepts connections",
            Self::Limit => {
                "the connection limit is reached; raise --max-connections, settings.workerConnections or ulimit -n"
            }
            Self::Resources => "this host is out of file descriptors, memory or local ports; check ulimit -n",
        }
    }
}
