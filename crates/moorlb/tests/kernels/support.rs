//! What the cases share.

use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use moorlb_lab::{Builder, Check, Guest, Lab, Node, Pod, Service, ServiceBuilder, equal, within};

/// The port that every pod serves.
pub(crate) const TARGET: u16 = 9011;
pub(crate) const LOG_THE_VERDICT: &str = "--log-level=debug";
pub(crate) const TIMEOUT: Duration = Duration::from_secs(120);

/// A guest takes a whole processor.
static ONE_GUEST: Mutex<()> = Mutex::new(());

pub(crate) struct Cluster {
    lab: Lab,
    _turn: MutexGuard<'static, ()>,
}

impl Cluster {
    /// With MoorLB running, and a pool named `lan`.
    pub(crate) fn start(guest: Guest) -> Self {
        let cluster = Self::of(builder().guest(guest));
        cluster.start_moorlb_with(&[], &[LOG_THE_VERDICT]);
        cluster.api().apply(
            "apiVersion: moorlb.io/v1beta1
kind: AddressPool
metadata: {name: lan}
spec: {addresses: [192.0.2.64/27, '2001:db8::100/120']}",
        );
        cluster
    }

    pub(crate) fn of(builder: Builder) -> Self {
        let turn = ONE_GUEST.lock().unwrap_or_else(PoisonError::into_inner);
        Self { lab: builder.start(), _turn: turn }
    }
}

impl Deref for Cluster {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}

pub(crate) fn builder() -> Builder {
    Lab::builder(env!("CARGO_BIN_EXE_moorlb")).nodes(2)
}

/// The node on this machine's own kernel.
pub(crate) fn native(lab: &Lab) -> &Node {
    lab.node(0)
}

pub(crate) fn guest(lab: &Lab) -> &Node {
    lab.nodes().last().unwrap()
}

#[track_caller]
pub(crate) fn in_time<C: Check>(what: &str, check: impl FnMut() -> C) -> C::Value {
    within(TIMEOUT, what, check)
}

/// A Service for TCP and UDP, and its one pod.
pub(crate) fn app(lab: &Lab, name: &str, port: u16, node: &Node) -> (ServiceBuilder, Pod) {
    let service = lab.service(name).tcp(port, TARGET).udp(port, TARGET).annotate("moorlb.io/pool", "nodes");
    (service, lab.pod(name, name, node).port(TARGET).start())
}

#[track_caller]
pub(crate) fn says(service: &Service, words: &str) {
    in_time(&format!("the condition says {words:?}"), || {
        let condition = service.condition();
        if condition.message.contains(words) { Ok(()) } else { Err(condition) }
    });
}

#[track_caller]
pub(crate) fn published(service: &Service, count: usize) -> Vec<IpAddr> {
    in_time(&format!("it has {count} addresses"), || {
        let addresses = service.addresses();
        if addresses.len() == count { Ok(addresses) } else { Err((addresses, service.condition())) }
    })
}

/// Waits until `pod` answers twenty connections and datagrams in a row, and sees the client beyond the router.
#[track_caller]
pub(crate) fn sees_the_client(lab: &Lab, target: impl Into<SocketAddr>, pod: &Pod) {
    let target = target.into();
    let dial = lab.outside().dial(target);
    let expected = (pod.name().to_owned(), lab.outside_addresses().like(target.ip()));
    in_time(&format!("{} sees the client at {target}", pod.name()), || {
        let mut attempts = (0..20).map(|count| if count % 2 == 0 { dial.fetch_tcp() } else { dial.fetch_udp() });
        attempts
            .try_for_each(|outcome| equal(outcome.map(|answer| (answer.server, answer.client)), Ok(expected.clone())))
    });
}
