//! The edge's metrics.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use moorlb_net::metric::Metric;
use tokio::sync::watch;

use crate::backend::Backend;
use crate::counters::Refusal;
use crate::limits::Admission;
use crate::route::Route;

moorlb_net::metrics! {
    CONNECTIONS = Counter "edge_connections" [owner, listen, protocol] "TCP connections and UDP flows admitted.";
    OPEN = Gauge "edge_open_connections" [owner, listen, protocol] "TCP connections and UDP flows now open.";
    REFUSED = Counter "edge_refused" [owner, listen, protocol, reason] "Connections and datagrams turned away.";
    EVICTED = Counter "edge_evicted_flows" [owner, listen, protocol] "UDP flows forgotten early to make room.";
    BYTES = Counter "edge_bytes" [owner, listen, protocol, direction] "Payload carried.";
    BACKEND_UP = Gauge "edge_backend_up" [backend, protocol] "Whether a backend is healthy.";
    BACKEND_CONNECTIONS = Gauge "edge_backend_connections" [backend, protocol] "Open connections to a backend.";
    BACKEND_FAILURES = Counter "edge_backend_failures" [backend, protocol]
        "Clients that a backend refused or left waiting.";
    LIMIT = Gauge "edge_connection_limit" [protocol] "The most connections or flows admitted at once.";
}

/// Reads the proxy's counters at each scrape, without involving its threads.
#[derive(Debug)]
pub struct Metrics {
    pub(crate) routes: watch::Receiver<Arc<[Arc<Route>]>>,
    pub(crate) backends: watch::Receiver<Arc<[Arc<Backend>]>>,
    pub(crate) admission: Arc<Admission>,
}

impl Metrics {
    /// Calls `set` for each sample, with the values of the metric's labels.
    pub fn read(&self, mut set: impl FnMut(&'static Metric, &[&str], u64)) {
        let routes = self.routes.borrow().clone();
        for route in routes.iter() {
            read_port(route, &mut set);
        }
        let backends = self.backends.borrow().clone();
        for backend in backends.iter() {
            let labels = [&*backend.address.to_string(), &*backend.protocol.to_string()];
            set(&BACKEND_UP, &labels, backend.is_up(crate::now()).into());
            set(&BACKEND_CONNECTIONS, &labels, backend.load().into());
            set(&BACKEND_FAILURES, &labels, backend.failures.load(Relaxed));
        }
        let limits = self.admission.limits();
        set(&LIMIT, &["TCP"], limits.connections as u64);
        set(&LIMIT, &["UDP"], limits.flows as u64);
    }
}

fn read_port(route: &Route, set: &mut impl FnMut(&'static Metric, &[&str], u64)) {
    let counters = &route.counters;
    let owner = &route.mapping.owner;
    let listen = &route.mapping.frontend.socket_address().to_string();
    let protocol = &route.mapping.frontend.port.protocol.to_string();
    let opened = counters.opened.load(Relaxed);
    set(&CONNECTIONS, &[owner, listen, protocol], opened);
    set(&OPEN, &[owner, listen, protocol], opened.saturating_sub(counters.closed.load(Relaxed)));
    for reason in Refusal::ALL {
        let count = counters.refused[reason as usize].count.load(Relaxed);
        set(&REFUSED, &[owner, listen, protocol, reason.label()], count);
    }
    set(&EVICTED, &[owner, listen, protocol], counters.evicted.load(Relaxed));
    set(&BYTES, &[owner, listen, protocol, "from_client"], counters.from_clients.load(Relaxed));
    set(&BYTES, &[owner, listen, protocol, "to_client"], counters.to_clients.load(Relaxed));
}
