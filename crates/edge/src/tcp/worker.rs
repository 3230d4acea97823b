//! One TCP thread's event loop.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mio::Events;
use mio::event::Event;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{DupFlags, Errno, dup3};
use rustix::net::{SocketFlags, acceptfrom_with};
use slab::Slab;
use socket2::Socket;

use super::connection::{Connection, Next};
use super::relay::Scratch;
use super::{Client, Handle, Message, reset_on_close};
use crate::counters::Refusal;
use crate::limits::{Admission, descriptor_limit, pipes_per_thread};
use crate::listener::Listener;
use crate::poller::{BATCH, Inbox, Poller, Token};
use crate::{Millis, Settings, millis, now};

const HOUSEKEEPING_INTERVAL: Millis = 500;

pub(super) struct Worker {
    poller: Poller,
    threads: Arc<[Handle]>,
    index: usize,
    admission: Arc<Admission>,
    listeners: HashMap<RawFd, Listener>,
    /// Listeners that are not polled until the next housekeeping, because accepting from them failed.
    paused: Vec<RawFd>,
    /// Given up for a moment when descriptors run out, to refuse a client instead of leaving it waiting.
    spare: Option<OwnedFd>,
    connections: Slab<Connection>,
    connect_timeout: Millis,
    /// Connection attempts by deadline; one timeout for all keeps them in order.
    attempts: VecDeque<(Millis, usize)>,
    /// Connections to run once the present events are noted.
    runnable: Vec<usize>,
    scratch: Scratch,
    next_housekeeping: Millis,
    now: Millis,
}

impl Worker {
    pub(super) fn new(
        poller: Poller,
        threads: Arc<[Handle]>,
        index: usize,
        admission: Arc<Admission>,
        settings: &Settings,
    ) -> Self {
        Self {
            poller,
            scratch: Scratch::new(pipes_per_thread(descriptor_limit(), threads.len())),
            threads,
            index,
            admission,
            listeners: HashMap::new(),
            paused: Vec::new(),
            spare: spare_descriptor(),
            connections: Slab::new(),
            connect_timeout: millis(settings.connect_timeout),
            attempts: VecDeque::new(),
            runnable: Vec::new(),
            next_housekeeping: 0,
            now: 0,
        }
    }

    pub(super) fn run(mut self, inbox: &Inbox<Message>) {
        let mut events = Events::with_capacity(BATCH);
        let mut batch = Vec::new();
        loop {
            self.poller.wait(&mut events, self.timeout());
            self.now = now();
            for event in &events {
                let token = Token::of(event);
                match token {
                    Token::Mailbox if !self.read_mail(inbox) => {
                        return self.connections.iter().for_each(|c| c.1.abort());
                    }
                    Token::Mailbox => {}
                    Token::Listener(descriptor) => self.accept(descriptor),
                    Token::Client(key) | Token::Backend(key) => self.note(token, key, event),
                }
            }
            std::mem::swap(&mut batch, &mut self.runnable);
            batch.drain(..).for_each(|key| self.advance(key));
            self.expire_attempts();
            if self.now >= self.next_housekeeping {
                self.housekeeping();
            }
        }
    }

    fn timeout(&self) -> Option<Millis> {
        if !self.runnable.is_empty() {
            return Some(0);
        }
        let deadline = self.attempts.front().map_or(self.next_housekeeping, |(at, _)| self.next_housekeeping.min(*at));
        (!self.connections.is_empty() || !self.paused.is_empty()).then(|| deadline.saturating_sub(self.now))
    }

    /// False means stop.
    fn read_mail(&mut self, inbox: &Inbox<Message>) -> bool {
        while let Some(message) = inbox.next() {
            match message {
                Message::Listen(update) => self.listen(&update.listeners),
                Message::Adopt(client) => self.adopt(client),
                Message::Stop => return false,
            }
        }
        true
    }

    fn listen(&mut self, listeners: &[Listener]) {
        let mut old = std::mem::take(&mut self.listeners);
        for listener in listeners {
            let descriptor = listener.socket.as_raw_fd();
            self.listeners.insert(descriptor, listener.clone());
            if old.remove(&descriptor).is_none() {
                self.watch(descriptor);
            }
        }
        old.values().for_each(|listener| self.poller.remove(&listener.socket));
        self.paused.retain(|descriptor| !old.contains_key(descriptor));
    }

    fn watch(&mut self, descriptor: RawFd) {
        let Some(listener) = self.listeners.get(&descriptor) else { return };
        if self.poller.add_shared(&listener.socket, Token::Listener(descriptor)).is_err() {
            self.paused.push(descriptor);
        }
    }

    /// Takes one client. The listener is level-triggered, so it comes up again if more are waiting.
    fn accept(&mut self, descriptor: RawFd) {
        let Some(Listener { socket: listener, route }) = self.listeners.get(&descriptor) else { return };
        let accept = || {
            let (socket, address) = acceptfrom_with(listener, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC)?;
            Ok((Socket::from(socket), address.ok_or(Errno::CONNABORTED)?.try_into()?))
        };
        let refuse = |socket: &Socket, address, reason| {
            route.refused(reason, address, self.now);
            reset_on_close(socket);
        };
        match accept() {
            Ok((socket, address)) if !route.mapping.admits(SocketAddr::ip(&address)) => {
                refuse(&socket, address, Refusal::SourceRange);
            }
            Ok((socket, address)) => match self.admission.admit_connection() {
                Some(permit) => self.assign(Client { socket, address, route: route.clone(), permit }),
                None => refuse(&socket, address, Refusal::Limit),
            },
            Err(Errno::MFILE | Errno::NFILE) if self.spare.take().is_some() => {
                self.spare = accept().ok().map_or_else(spare_descriptor, |(socket, address)| {
                    refuse(&socket, address, Refusal::Resources);
                    // Closes the socket but keeps its number, which the next client would otherwise take.
                    let mut spare = OwnedFd::from(socket);
                    dup3(&self.poller, &mut spare, DupFlags::CLOEXEC).ok().map(|()| spare)
                });
            }
            Err(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM) => {
                self.poller.remove(listener);
                self.paused.push(descriptor);
            }
            Err(_) => {}
        }
    }

    /// Keeps a client unless another thread has clearly fewer, since handing over costs a wake-up.
    fn assign(&mut self, client: Client) {
        let load = |thread: &Handle| thread.connections.load(Relaxed);
        let own = &self.threads[self.index];
        match self.threads.iter().min_by_key(|thread| load(thread)) {
            Some(idlest) if load(own) > load(idlest) + load(idlest) / 2 && !std::ptr::eq(own, idlest) => {
                idlest.connections.fetch_add(1, Relaxed);
                idlest.mailbox.send(Message::Adopt(client));
            }
            _ => {
                own.connections.fetch_add(1, Relaxed);
                self.adopt(client);
            }
        }
    }

    fn adopt(&mut self, client: Client) {
        match Connection::open(client, &self.poller, self.connections.vacant_key(), self.now) {
            Some(connection) => {
                let key = self.connections.insert(connection);
                self.time_attempt(key);
            }
            None => _ = self.threads[self.index].connections.fetch_sub(1, Relaxed),
        }
    }

    fn time_attempt(&mut self, key: usize) {
        let deadline = self.now.saturating_add(self.connect_timeout);
        self.connections[key].deadline = deadline;
        self.attempts.push_back((deadline, key));
    }

    /// Sockets close only after a batch of events is noted, so no event here is for a key's earlier tenant.
    fn note(&mut self, token: Token, key: usize, event: &Event) {
        let Some(connection) = self.connections.get_mut(key) else { return };
        match token {
            Token::Client(_) => connection.note_client(event),
            _ => connection.note_backend(event),
        }
        if !connection.queued {
            connection.queued = true;
            self.runnable.push(key);
        }
    }

    fn advance(&mut self, key: usize) {
        let Some(connection) = self.connections.get_mut(key) else { return };
        let next = connection.run(&mut self.scratch, self.now);
        connection.queued = next == Next::RunAgain;
        match next {
            Next::Wait => {}
            Next::RunAgain => self.runnable.push(key),
            Next::TryAnotherBackend => self.redial(key),
            Next::Close => self.close(key),
        }
    }

    fn redial(&mut self, key: usize) {
        if self.connections[key].redial(&self.poller, key, self.now) {
            self.time_attempt(key);
        } else {
            self.close(key);
        }
    }

    fn close(&mut self, key: usize) {
        self.connections.remove(key).close(&mut self.scratch);
        self.threads[self.index].connections.fetch_sub(1, Relaxed);
    }

    fn expire_attempts(&mut self) {
        while let Some(&(deadline, key)) = self.attempts.front() {
            let pending = self.connections.get(key).filter(|c| c.deadline == deadline && c.is_connecting());
            if pending.is_some() && deadline > self.now {
                return;
            }
            self.attempts.pop_front();
            if let Some(connection) = pending {
                connection.blame_backend(self.now, &io::ErrorKind::TimedOut.into());
                self.redial(key);
            }
        }
    }

    fn housekeeping(&mut self) {
        self.next_housekeeping = self.now + HOUSEKEEPING_INTERVAL;
        let idle = self.connections.iter_mut().filter_map(|(key, c)| (!c.housekeeping(self.now)).then_some(key));
        for key in idle.collect::<Vec<_>>() {
            self.close(key);
        }
        self.spare = self.spare.take().or_else(spare_descriptor);
        for descriptor in std::mem::take(&mut self.paused) {
            self.watch(descriptor);
        }
    }
}

fn spare_descriptor() -> Option<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC).ok()
}
