//! The UDP thread.

mod flows;
mod socket;

pub(crate) use socket::prepare;

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};

use mio::{Events, Interest};
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

use crate::counters::Refusal;
use crate::limits::{Admission, is_local_shortage};
use crate::listener::{Listener, Update};
use crate::poller::{BATCH, Inbox, Mailbox, Poller, Token};
use crate::route::Route;
use crate::{Millis, Settings, millis, now};
use flows::{Flow, FlowId, Flows, Stage};

const HOUSEKEEPING_INTERVAL: Millis = 500;
const LARGEST_DATAGRAM: usize = 65_535;
const LARGEST_KEPT_DATAGRAM: usize = 1500;
/// Datagrams from one socket in one turn. A socket that may have more is rearmed, and so comes up again.
const DATAGRAMS_PER_TURN: usize = 32;

pub(crate) enum Message {
    Listen(Update),
    Stop,
}

struct Worker {
    poller: Poller,
    listeners: HashMap<RawFd, Listener>,
    flows: Flows,
    flow_timeout: Millis,
    now: Millis,
}

pub(crate) fn spawn(settings: &Settings, admission: &Arc<Admission>) -> io::Result<(Mailbox<Message>, JoinHandle<()>)> {
    let (poller, mailbox, inbox) = Poller::new()?;
    let flows = Flows::new(admission.clone());
    let flow_timeout = millis(settings.flow_timeout);
    let worker = Worker { poller, listeners: HashMap::new(), flows, flow_timeout, now: 0 };
    Ok((mailbox, thread::Builder::new().name("edge-udp".into()).spawn(move || worker.run(&inbox))?))
}

impl Worker {
    fn run(mut self, inbox: &Inbox<Message>) {
        let mut events = Events::with_capacity(BATCH);
        let mut buffer = vec![0; LARGEST_DATAGRAM];
        let mut next_housekeeping = 0;
        loop {
            self.poller.wait(&mut events, (!self.flows.is_empty()).then_some(HOUSEKEEPING_INTERVAL));
            self.now = now();
            // An event for a flow that was replaced meanwhile costs one empty read and does no harm.
            for event in &events {
                match Token::of(event) {
                    Token::Listener(descriptor) => self.read_clients(descriptor, &mut buffer),
                    Token::Backend(key) => self.read_backend(key, &mut buffer),
                    Token::Mailbox | Token::Client(_) => {}
                }
            }
            while let Some(message) = inbox.next() {
                match message {
                    Message::Listen(update) => self.listen(&update.listeners),
                    Message::Stop => return,
                }
            }
            if self.now >= next_housekeeping {
                next_housekeeping = self.now + HOUSEKEEPING_INTERVAL;
                self.prune();
            }
        }
    }

    fn listen(&mut self, listeners: &[Listener]) {
        let mut old = std::mem::take(&mut self.listeners);
        for listener in listeners {
            let descriptor = listener.socket.as_raw_fd();
            if old.remove(&descriptor).is_none()
                && let Err(error) = self.poller.add(&listener.socket, Token::Listener(descriptor), Interest::READABLE)
            {
                tracing::error!("cannot wait for datagrams on {}: {error}", listener.route.mapping.frontend);
                continue;
            }
            self.listeners.insert(descriptor, listener.clone());
        }
        old.values().for_each(|listener| self.poller.remove(&listener.socket));
        self.prune();
    }

    /// Ends the flows that are idle or no longer allowed. A flow never ends by itself, so it cannot be left to drain.
    fn prune(&mut self) {
        let now = self.now;
        self.flows.retain(|flow| {
            let Some(Listener { route, .. }) = self.listeners.get(&flow.id.0) else { return false };
            now - flow.last_active < route.idle_timeout().unwrap_or(self.flow_timeout)
                && Arc::ptr_eq(&route.counters, &flow.counters)
                && route.mapping.admits(flow.id.1.client.ip())
                && route.leads_to(flow.backend.address)
                && (flow.backend.is_up(now)
                    || flow.is_being_answered(now)
                    || !route.choices.iter().any(|choice| choice.backend.is_up(now)))
        });
    }

    fn read_clients(&mut self, descriptor: RawFd, buffer: &mut [u8]) {
        let Some(Listener { socket, route }) = self.listeners.get(&descriptor).cloned() else { return };
        for _ in 0..DATAGRAMS_PER_TURN {
            let (length, ends) = match socket::receive(&socket, buffer) {
                Ok(received) => received,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) => break,
            };
            if !route.mapping.admits(ends.client.ip()) {
                route.refused(Refusal::SourceRange, ends.client, self.now);
                continue;
            }
            route.counters.from_clients.fetch_add(length as u64, Relaxed);
            self.forward(&route, (descriptor, ends), &buffer[..length]);
        }
        self.poller.rearm(&socket, Token::Listener(descriptor));
    }

    fn forward(&mut self, route: &Route, id: FlowId, datagram: &[u8]) {
        let Some((key, flow)) = self.flows.find(id).and_then(|key| Some((key, self.flows.get(key)?))) else {
            return self.open(route, id, datagram, Vec::new());
        };
        flow.client_spoke(self.now);
        if let Some(error) = flow.socket.send(datagram).err().filter(is_backends_fault) {
            let flow = self.flows.remove(key);
            flow.backend.failed_client(self.now, error);
            self.open(route, id, datagram, Vec::new());
        }
    }

    fn open(&mut self, route: &Route, id: FlowId, datagram: &[u8], mut tried: Vec<SocketAddr>) {
        let client = id.1.client;
        let mut refusal = Refusal::NoBackend;
        while let Some(backend) = route.pick(client.ip(), &tried, self.now) {
            let Some(key) = self.flows.make_room() else { return route.refused(Refusal::Limit, client, self.now) };
            tried.push(backend.address);
            match self.connect(backend.address, key, datagram) {
                Ok(socket) => {
                    let datagram = (datagram.len() <= LARGEST_KEPT_DATAGRAM && route.choices.len() > tried.len())
                        .then(|| datagram.into());
                    let backend = backend.lease();
                    let counters = route.counters.clone();
                    let stage = Stage::Opening { datagram, tried };
                    let flow = Flow { id, socket, backend, counters, stage, last_active: self.now, last_answer: None };
                    return self.flows.insert(flow);
                }
                Err(error) if is_backends_fault(&error) => backend.failed_client(self.now, error),
                Err(_) => refusal = Refusal::Resources,
            }
        }
        route.refused(refusal, client, self.now);
    }

    fn connect(&self, backend: SocketAddr, key: usize, datagram: &[u8]) -> io::Result<UdpSocket> {
        let socket = Socket::new(Domain::for_address(backend), Type::DGRAM.nonblocking(), None)?;
        socket.connect(&backend.into())?;
        self.poller.add(&socket, Token::Backend(key), Interest::READABLE)?;
        socket.send(datagram)?;
        Ok(socket.into())
    }

    fn read_backend(&mut self, key: usize, buffer: &mut [u8]) {
        let Some(flow) = self.flows.get(key) else { return };
        let Some(listener) = self.listeners.get(&flow.id.0) else { return };
        for _ in 0..DATAGRAMS_PER_TURN {
            match flow.socket.recv(buffer) {
                Ok(length) => {
                    flow.backend_spoke(self.now);
                    // A datagram that does not fit in the send buffer is lost, as it would be on any full link.
                    let sent = socket::reply(&listener.socket, flow.id.1, &buffer[..length]).unwrap_or(0);
                    flow.counters.to_clients.fetch_add(sent as u64, Relaxed);
                }
                Err(error) if is_backends_fault(&error) => {
                    let route = listener.route.clone();
                    let flow = self.flows.remove(key);
                    flow.backend.failed_client(self.now, error);
                    if let Stage::Opening { datagram: Some(datagram), tried } = flow.stage {
                        self.open(&route, flow.id, &datagram, tried);
                    }
                    return;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) => break,
            }
        }
        self.poller.rearm(&flow.socket, Token::Backend(key));
    }
}

/// True of an unreachable port or host; not of a full buffer or an oversized datagram, which a client can cause.
fn is_backends_fault(error: &io::Error) -> bool {
    !is_local_shortage(error) && !matches!(Errno::from_io_error(error), Some(Errno::AGAIN | Errno::MSGSIZE))
}
