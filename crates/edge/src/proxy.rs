//! The proxy's handle: it opens and closes ports and tells the traffic threads about them.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use moorlb_net::{Binding, Frontend, Mapping, Protocol};
use tokio::sync::watch;

use crate::backend::Backend;
use crate::limits::{Admission, Budget, Limits, descriptor_limit};
use crate::listener::{Frontends, Listener, Update};
use crate::metrics::Metrics;
use crate::poller::Mailbox;
use crate::route::{Choice, Route};
use crate::{Settings, bind, checks, tcp, udp};

/// A running proxy. Dropping it ends every connection.
pub struct Proxy {
    settings: Settings,
    max_connections: Option<usize>,
    listeners: BTreeMap<Frontend, Listener>,
    admission: Arc<Admission>,
    tcp: Arc<[tcp::Handle]>,
    udp: Mailbox<udp::Message>,
    threads: Vec<JoinHandle<()>>,
    routes: watch::Sender<Arc<[Arc<Route>]>>,
    backends: watch::Sender<Arc<[Arc<Backend>]>>,
}

type Backends = BTreeMap<(Protocol, SocketAddr), Arc<Backend>>;

impl Proxy {
    /// Starts the traffic threads, with no port open. Health checks run on the caller's Tokio runtime.
    pub fn start(settings: Settings) -> io::Result<Self> {
        let admission = Arc::new(Admission::default());
        let (tcp, mut threads) = tcp::spawn(&settings, &admission)?;
        let (udp, udp_thread) = udp::spawn(&settings, &admission)?;
        threads.push(udp_thread);
        let routes = watch::Sender::default();
        let backends = watch::Sender::default();
        if let Some(interval) = settings.check_interval {
            tokio::spawn(checks::run(backends.subscribe(), interval, settings.connect_timeout));
        }
        let listeners = BTreeMap::new();
        let proxy = Self { settings, max_connections: None, listeners, admission, tcp, udp, threads, routes, backends };
        proxy.fit_limits();
        Ok(proxy)
    }

    /// Makes the open ports match `mappings`, and says what became of each. Calling it again retries the failed.
    ///
    /// An owner keeps a port that it has; otherwise the earlier mapping wins, also when descriptors are short. Open TCP
    /// connections run to their end.
    pub fn apply(&mut self, mappings: &[Mapping]) -> Vec<Binding> {
        let wanted = Frontends::of(mappings);
        let before = self.listeners.len();
        self.listeners.retain(|frontend, _| wanted.contains(frontend));
        if self.listeners.len() < before {
            // A new port may overlap an old one, which must be closed first.
            self.publish();
        }

        let mut backends: Backends = self.backends.borrow().iter().map(keyed).collect();
        let previous = std::mem::take(&mut self.listeners);
        let (incumbents, newcomers): (Vec<_>, Vec<_>) = mappings.iter().enumerate().partition(|(_, mapping)| {
            previous.get(&mapping.frontend).is_some_and(|listener| listener.route.mapping.owner == mapping.owner)
        });
        let mut bindings = vec![Binding::Open; mappings.len()];
        let mut room = self.budget().room_for_ports(previous.len(), self.admission.descriptors_in_use());
        for (index, mapping) in incumbents.into_iter().chain(newcomers) {
            bindings[index] = self.open(mapping, previous.get(&mapping.frontend), &wanted, &mut backends, &mut room);
        }
        self.publish();
        bindings
    }

    /// `None` admits as many TCP connections as there are descriptors for.
    pub fn limit_connections(&mut self, max_connections: Option<usize>) {
        self.max_connections = max_connections;
        self.fit_limits();
    }

    pub fn limits(&self) -> Limits {
        self.admission.limits()
    }

    pub fn open_connections(&self) -> usize {
        self.admission.connections()
    }

    /// False if a traffic thread has died, after which the process should exit and be restarted.
    pub fn is_running(&self) -> bool {
        !self.threads.iter().any(JoinHandle::is_finished)
    }

    pub fn metrics(&self) -> Metrics {
        Metrics {
            routes: self.routes.subscribe(),
            backends: self.backends.subscribe(),
            admission: self.admission.clone(),
        }
    }

    fn open(
        &mut self,
        mapping: &Mapping,
        previous: Option<&Listener>,
        wanted: &Frontends,
        backends: &mut Backends,
        room: &mut usize,
    ) -> Binding {
        if let Some(holder) = self.listeners.get(&mapping.frontend) {
            return Binding::HeldBy(holder.route.mapping.owner.clone());
        }
        let socket = match previous {
            Some(listener) => listener.socket.clone(),
            None if *room == 0 => return Binding::Failed(bind::NO_DESCRIPTOR.into()),
            None => match bind::bind(mapping.frontend) {
                Ok(socket) => {
                    *room -= 1;
                    Arc::new(socket)
                }
                Err(cause) => {
                    return self.overlapping(mapping.frontend).map_or(Binding::Failed(cause), Binding::HeldBy);
                }
            },
        };
        let route = match previous.map(|listener| &listener.route).filter(|route| route.mapping.owner == mapping.owner)
        {
            Some(route) if route.mapping == *mapping => route.clone(),
            earlier => {
                let counters = earlier.map(|route| route.counters.clone()).unwrap_or_default();
                Arc::new(Route::new(mapping.clone(), choices(mapping, wanted, backends), counters))
            }
        };
        self.listeners.insert(mapping.frontend, Listener { socket, route });
        Binding::Open
    }

    /// The owner of the same port on the wildcard address, or on an address that this wildcard covers.
    fn overlapping(&self, frontend: Frontend) -> Option<String> {
        let overlaps = |other: &Frontend| {
            other.port == frontend.port
                && other.address.is_ipv4() == frontend.address.is_ipv4()
                && (other.address.is_unspecified() || frontend.address.is_unspecified())
        };
        self.listeners.iter().find(|(other, _)| overlaps(other)).map(|(_, holder)| holder.route.mapping.owner.clone())
    }

    /// Returns once every thread serves exactly `self.listeners`.
    fn publish(&self) {
        self.fit_limits();
        let of = |protocol| -> Arc<[Listener]> {
            let matching = self.listeners.iter().filter(|(frontend, _)| frontend.port.protocol == protocol);
            matching.map(|(_, listener)| listener.clone()).collect()
        };
        let (done, all_done) = mpsc::channel();
        let streams = of(Protocol::Tcp);
        for thread in self.tcp.iter() {
            thread.mailbox.send(tcp::Message::Listen(Update { listeners: streams.clone(), _done: done.clone() }));
        }
        self.udp.send(udp::Message::Listen(Update { listeners: of(Protocol::Udp), _done: done }));
        let _ = all_done.recv();

        let routes: Arc<[_]> = self.listeners.values().map(|listener| listener.route.clone()).collect();
        let choices = routes.iter().flat_map(|route| &route.choices);
        let backends: Backends = choices.map(|choice| keyed(&choice.backend)).collect();
        self.backends.send_replace(backends.into_values().collect());
        self.routes.send_replace(routes);
    }

    fn fit_limits(&self) {
        let connections = self.max_connections.unwrap_or(usize::MAX);
        self.admission.set(self.budget().fit(connections, self.settings.max_flows, self.listeners.len()));
    }

    fn budget(&self) -> Budget {
        Budget::new(descriptor_limit(), &self.settings)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.tcp.iter().for_each(|thread| thread.mailbox.send(tcp::Message::Stop));
        self.udp.send(udp::Message::Stop);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

fn keyed(backend: &Arc<Backend>) -> ((Protocol, SocketAddr), Arc<Backend>) {
    ((backend.protocol, backend.address), backend.clone())
}

/// A mapping's distinct targets, each with the health and load already known of it.
fn choices(mapping: &Mapping, wanted: &Frontends, backends: &mut Backends) -> Vec<Choice> {
    let Mapping { frontend, owner, .. } = mapping;
    let protocol = frontend.port.protocol;
    let mut seen = BTreeSet::new();
    let mut choices = Vec::new();
    for target in mapping.targets.iter().filter(|target| seen.insert(target.address)) {
        let address = target.address;
        if wanted.leads_back(frontend.port, address) {
            tracing::warn!(
                "{frontend} ({owner}): backend {address} is the edge itself and is left out; check --listen"
            );
            continue;
        }
        let backend = backends.entry((protocol, address)).or_insert_with(|| Arc::new(Backend::new(protocol, address)));
        choices.push(Choice { backend: backend.clone(), weight: target.weight.max(1) });
    }
    choices
}
