//! One proxied connection, from the choice of a backend to its end.

use std::io;
use std::mem::take;
use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mio::event::Event;
use moorlb_net::ProxyProtocol;
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

use super::relay::{Nagle, Progress, Relay, Scratch, Side};
use super::{Client, KEEPALIVE, header, reset_on_close};
use crate::Millis;
use crate::backend::Lease;
use crate::counters::Refusal;
use crate::limits::{Permit, is_local_shortage};
use crate::poller::{Poller, Token};
use crate::route::Route;

pub(super) struct Connection {
    /// When the backend now being tried runs out of time.
    pub(super) deadline: Millis,
    client: Side,
    backend: Side,
    upstream: Relay,
    downstream: Relay,
    /// Present until a backend has accepted.
    search: Option<Box<Search>>,
    route: Arc<Route>,
    lease: Lease,
    last_active: Millis,
    told_backend_of_end: bool,
    told_client_of_end: bool,
    backend_has_keepalive: bool,
    /// Waits in the thread's queue for another turn.
    pub(super) queued: bool,
    _permit: Permit,
}

struct Search {
    client: SocketAddr,
    tried: Vec<SocketAddr>,
}

/// What the thread must do next with a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Next {
    Wait,
    RunAgain,
    TryAnotherBackend,
    Close,
}

impl Connection {
    /// Starts connecting to a backend, or refuses the client.
    pub(super) fn open(client: Client, poller: &Poller, key: usize, now: Millis) -> Option<Self> {
        let Client { socket, address, route, permit } = client;
        let mut search = Box::new(Search { client: address, tried: Vec::new() });
        let prepared = preamble(&socket, address, &route)
            .and_then(|header| poller.add(&socket, Token::Client(key), Side::INTEREST).map(|()| header))
            .map_err(|_| Refusal::Resources)
            .and_then(|header| Ok((header, search.dial(&route, poller, key, now)?)));
        let (header, (backend, lease)) = prepared
            .inspect_err(|&reason| {
                route.refused(reason, address, now);
                reset_on_close(&socket);
            })
            .ok()?;
        route.counters.opened.fetch_add(1, Relaxed);
        Some(Self {
            deadline: 0,
            client: Side::new(socket, Nagle::Off),
            backend,
            upstream: Relay::starting_with(header),
            downstream: Relay::default(),
            search: Some(search),
            route,
            lease,
            last_active: now,
            told_backend_of_end: false,
            told_client_of_end: false,
            backend_has_keepalive: false,
            queued: false,
            _permit: permit,
        })
    }

    pub(super) fn is_connecting(&self) -> bool {
        self.search.is_some()
    }

    /// Moves on to the next backend. False means that none is left and the client is refused.
    pub(super) fn redial(&mut self, poller: &Poller, key: usize, now: Millis) -> bool {
        let Some(search) = &mut self.search else { return false };
        search.tried.push(self.lease.address);
        match search.dial(&self.route, poller, key, now) {
            Ok(attempt) => (self.backend, self.lease) = attempt,
            Err(reason) => {
                self.route.refused(reason, search.client, now);
                reset_on_close(&self.client.socket);
                return false;
            }
        }
        true
    }

    pub(super) fn blame_backend(&self, now: Millis, cause: &io::Error) {
        self.lease.failed_client(now, cause);
    }

    pub(super) fn note_client(&mut self, event: &Event) {
        self.client.note(event);
    }

    pub(super) fn note_backend(&mut self, event: &Event) {
        self.backend.note(event);
    }

    pub(super) fn run(&mut self, scratch: &mut Scratch, now: Millis) -> Next {
        if self.is_connecting() {
            // A backend that accepted, spoke and then reset has answered: its words are owed to the client.
            if self.backend.broken && !rustix::io::ioctl_fionread(&self.backend.socket).is_ok_and(|unread| unread > 0) {
                let cause = self.backend.socket.take_error().ok().flatten();
                self.blame_backend(now, &cause.unwrap_or(io::ErrorKind::ConnectionReset.into()));
                return Next::TryAnotherBackend;
            } else if !self.backend.writable {
                return if self.client.broken { Next::Close } else { Next::Wait };
            }
            self.search = None;
            self.lease.answered();
        }
        self.last_active = now;
        self.relay(scratch)
    }

    fn relay(&mut self, scratch: &mut Scratch) -> Next {
        let was_broken = (self.client.broken, self.backend.broken);
        let up = self.upstream.run(&mut self.client, &mut self.backend, scratch);
        let down = self.downstream.run(&mut self.backend, &mut self.client, scratch);

        // A dead peer's last bytes are passed on if there is room, but not waited for: the receiver may itself be
        // waiting to write to it.
        let abandoned = |source: &Side, progress| source.broken && progress == Progress::Blocked;
        let lost = abandoned(&self.client, up) || abandoned(&self.backend, down);
        if lost || (up == Progress::Finished && down == Progress::Finished) {
            if lost || self.client.cut || self.backend.cut {
                self.abort();
            }
            return Next::Close;
        }
        if was_broken != (self.client.broken, self.backend.broken) {
            return Next::RunAgain;
        }
        let directions = [
            (up, &self.client, &self.backend, &mut self.told_backend_of_end),
            (down, &self.backend, &self.client, &mut self.told_client_of_end),
        ];
        for (progress, from, to, told) in directions {
            if progress == Progress::Finished && !*told && !from.cut && !to.broken {
                *told = true;
                let _ = to.socket.shutdown(Shutdown::Write);
            }
        }
        if up == Progress::Yielded || down == Progress::Yielded { Next::RunAgain } else { Next::Wait }
    }

    /// The periodic housekeeping. False means that the connection has been idle for too long.
    pub(super) fn housekeeping(&mut self, now: Millis) -> bool {
        if self.is_connecting() {
            return true;
        }
        self.count_bytes();
        // Set late, since most connections are gone before it could matter.
        if !self.backend_has_keepalive {
            self.backend_has_keepalive = self.backend.socket.set_tcp_keepalive(&KEEPALIVE).is_ok();
        }
        self.route.idle_timeout().is_none_or(|limit| now - self.last_active < limit)
    }

    pub(super) fn abort(&self) {
        reset_on_close(&self.client.socket);
        reset_on_close(&self.backend.socket);
    }

    pub(super) fn close(mut self, scratch: &mut Scratch) {
        self.upstream.discard(scratch);
        self.downstream.discard(scratch);
        self.count_bytes();
        self.route.counters.closed.fetch_add(1, Relaxed);
    }

    fn count_bytes(&mut self) {
        let counters = &self.route.counters;
        for (relay, total) in
            [(&mut self.upstream, &counters.from_clients), (&mut self.downstream, &counters.to_clients)]
        {
            if relay.carried > 0 {
                total.fetch_add(take(&mut relay.carried), Relaxed);
            }
        }
    }
}

impl Search {
    fn dial(&mut self, route: &Route, poller: &Poller, key: usize, now: Millis) -> Result<(Side, Lease), Refusal> {
        let mut refusal = Refusal::NoBackend;
        while let Some(backend) = route.pick(self.client.ip(), &self.tried, now) {
            match connect(backend.address, poller, key) {
                Ok(socket) => return Ok((Side::new(socket, Nagle::Harmless), backend.lease())),
                Err(error) if is_local_shortage(&error) => refusal = Refusal::Resources,
                Err(error) => backend.failed_client(now, error),
            }
            self.tried.push(backend.address);
        }
        Err(refusal)
    }
}

fn connect(address: SocketAddr, poller: &Poller, key: usize) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    match rustix::net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => poller.add(&socket, Token::Backend(key), Side::INTEREST).map(|()| socket),
        Err(error) => Err(error.into()),
    }
}

fn preamble(socket: &Socket, client: SocketAddr, route: &Route) -> io::Result<Vec<u8>> {
    match route.mapping.options.proxy_protocol {
        ProxyProtocol::Off => Ok(Vec::new()),
        version => {
            let dialled = socket.local_addr()?.as_socket().unwrap_or(route.mapping.frontend.socket_address());
            header::encode(version, client, dialled)
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_idle_connection_is_small() {
        assert!(size_of::<super::Connection>() <= 128, "{}", size_of::<super::Connection>());
    }
}
