//! What the traffic threads count, and its Prometheus form.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use tokio::sync::watch;

use crate::backend::Backend;
use crate::limits::Admission;
use crate::route::Route;

/// Reads the proxy's counters at each scrape, without involving its threads.
#[derive(Debug)]
pub struct Metrics {
    pub(crate) routes: watch::Receiver<Arc<[Arc<Route>]>>,
    pub(crate) backends: watch::Receiver<Arc<[Arc<Backend>]>>,
    pub(crate) admission: Arc<Admission>,
}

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
    const ALL: [Self; 4] = [Self::SourceRange, Self::NoBackend, Self::Limit, Self::Resources];

    fn label(self) -> &'static str {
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

type Labels = Vec<(&'static str, String)>;

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (routes, backends) = (self.routes.borrow().clone(), self.backends.borrow().clone());
        let mut family =
            |name, help, kind, samples: Vec<(Labels, u64)>| encode(&mut encoder, name, help, kind, samples);
        let by_port = |value: &dyn Fn(&Counters) -> u64, extra: Option<(&'static str, &str)>| -> Vec<_> {
            let extra = extra.map(|(name, value)| (name, value.to_owned()));
            let labels = |route| port_labels(route).into_iter().chain(extra.clone()).collect();
            routes.iter().map(|route| (labels(route), value(&route.counters))).collect()
        };
        let by_backend = |value: &dyn Fn(&Backend) -> u64| {
            let labels = |b: &Backend| vec![("backend", b.address.to_string()), ("protocol", b.protocol.to_string())];
            backends.iter().map(|backend| (labels(backend), value(backend))).collect()
        };

        let opened = by_port(&|port| port.opened.load(Relaxed), None);
        family("edge_connections", "TCP connections and UDP flows admitted.", Counter, opened)?;
        let open = by_port(&|port| port.opened.load(Relaxed).saturating_sub(port.closed.load(Relaxed)), None);
        family("edge_open_connections", "TCP connections and UDP flows now open.", Gauge, open)?;
        let refused = Refusal::ALL.map(|reason| {
            by_port(&|port| port.refused[reason as usize].count.load(Relaxed), Some(("reason", reason.label())))
        });
        family("edge_refused", "Connections and datagrams turned away.", Counter, refused.concat())?;
        let evicted = by_port(&|port| port.evicted.load(Relaxed), None);
        family("edge_evicted_flows", "UDP flows forgotten early to make room.", Counter, evicted)?;
        let bytes = [
            by_port(&|port| port.from_clients.load(Relaxed), Some(("direction", "from_client"))),
            by_port(&|port| port.to_clients.load(Relaxed), Some(("direction", "to_client"))),
        ];
        family("edge_bytes", "Payload carried.", Counter, bytes.concat())?;

        let now = crate::now();
        family("edge_backend_up", "Whether a backend is healthy.", Gauge, by_backend(&|b| b.is_up(now).into()))?;
        family("edge_backend_connections", "Open connections to a backend.", Gauge, by_backend(&|b| b.load().into()))?;
        let failures = by_backend(&|backend| backend.failures.load(Relaxed));
        family("edge_backend_failures", "Clients that a backend refused or left waiting.", Counter, failures)?;

        let limits = self.admission.limits();
        let limits = [("TCP", limits.connections), ("UDP", limits.flows)];
        let limits = limits.map(|(protocol, limit)| (vec![("protocol", protocol.to_owned())], limit as u64));
        family("edge_connection_limit", "The most connections or flows admitted at once.", Gauge, limits.into())
    }
}

fn port_labels(route: &Arc<Route>) -> [(&'static str, String); 3] {
    let frontend = route.mapping.frontend;
    // The encoder writes label values as they are.
    let owner = route.mapping.owner.replace(['"', '\\', '\n'], "_");
    [
        ("owner", owner),
        ("listen", frontend.socket_address().to_string()),
        ("protocol", frontend.port.protocol.to_string()),
    ]
}

fn encode(
    encoder: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    kind: MetricType,
    samples: Vec<(Labels, u64)>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, kind)?;
    for (labels, value) in samples {
        let mut sample = family.encode_family(&labels)?;
        match kind {
            Counter => sample.encode_counter::<Labels, _, u64>(&value, None)?,
            _ => sample.encode_gauge(&i64::try_from(value).unwrap_or(i64::MAX))?,
        }
    }
    Ok(())
}
