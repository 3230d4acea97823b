//! The sockets that clients reach.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, mpsc};

use moorlb_net::{Frontend, Mapping, Port};
use socket2::Socket;

use crate::route::Route;

/// A bound socket and where its clients go. The socket outlives reloads, so no client finds the port closed.
#[derive(Clone, Debug)]
pub(crate) struct Listener {
    pub(crate) socket: Arc<Socket>,
    pub(crate) route: Arc<Route>,
}

/// The whole set of listeners for one thread. Dropping it tells the sender that the old ones are released.
pub(crate) struct Update {
    pub(crate) listeners: Arc<[Listener]>,
    pub(crate) _done: mpsc::Sender<()>,
}

/// The frontends about to be served, to recognise a backend that is one of them.
pub(crate) struct Frontends {
    wanted: BTreeSet<Frontend>,
    host_addresses: LazyCell<BTreeSet<IpAddr>>,
}

impl Frontends {
    pub(crate) fn of(mappings: &[Mapping]) -> Self {
        Self { wanted: mappings.iter().map(|m| m.frontend).collect(), host_addresses: LazyCell::new(host_addresses) }
    }

    pub(crate) fn contains(&self, frontend: &Frontend) -> bool {
        self.wanted.contains(frontend)
    }

    /// Whether a client of `port` that is sent to `target` would arrive at `port` again, without end.
    pub(crate) fn leads_back(&self, port: Port, target: SocketAddr) -> bool {
        let address = target.ip().to_canonical();
        let wildcard = if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let listens_on = |address| self.contains(&Frontend { address, port });
        let is_local = || address.is_loopback() || self.host_addresses.contains(&address);
        target.port() == port.number
            && (address == wildcard || listens_on(address) || (listens_on(wildcard) && is_local()))
    }
}

fn host_addresses() -> BTreeSet<IpAddr> {
    if_addrs::get_if_addrs().iter().flatten().map(if_addrs::Interface::ip).collect()
}
