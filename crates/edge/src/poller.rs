//! An epoll instance with a mailbox: what each traffic thread waits on.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};

use crate::Millis;

const BATCH: usize = 256;

/// What an event is about. A listener goes by its descriptor, a connection or flow by its key in the thread's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    Mailbox,
    Listener(i32),
    Client(usize),
    Backend(usize),
}

pub(crate) struct Poller(OwnedFd);

pub(crate) struct Events(Vec<Event>);

pub(crate) struct Mailbox<T> {
    sender: mpsc::Sender<T>,
    bell: Arc<OwnedFd>,
}

pub(crate) struct Inbox<T> {
    receiver: mpsc::Receiver<T>,
    _bell: Arc<OwnedFd>,
}

impl Poller {
    pub(crate) fn new<T>() -> io::Result<(Self, Mailbox<T>, Inbox<T>)> {
        let poller = Self(epoll::create(CreateFlags::CLOEXEC)?);
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        // Edge-triggered, each write is an event, so the counter need never be read.
        poller.add(&bell, Token::Mailbox, EventFlags::IN | EventFlags::ET)?;
        let (sender, receiver) = mpsc::channel();
        Ok((poller, Mailbox { sender, bell: bell.clone() }, Inbox { receiver, _bell: bell }))
    }

    pub(crate) fn add(&self, socket: impl AsFd, token: Token, interest: EventFlags) -> io::Result<()> {
        Ok(epoll::add(&self.0, socket, EventData::new_u64(token.encode()), interest)?)
    }

    /// Only sockets shared with other threads need this; closing the others removes them.
    pub(crate) fn remove(&self, socket: impl AsFd) {
        let _ = epoll::delete(&self.0, socket);
    }

    pub(crate) fn wait(&self, events: &mut Events, timeout: Option<Millis>) {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(Duration::from_millis(timeout)).ok());
        events.0.clear();
        // With valid arguments only a signal makes this fail, and the caller's loop comes back.
        let _ = epoll::wait(&self.0, spare_capacity(&mut events.0), timeout.as_ref());
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Events {
    pub(crate) fn new() -> Self {
        Self(Vec::with_capacity(BATCH))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Token, EventFlags)> {
        self.0.iter().map(|&Event { data, flags, .. }| (Token::decode(data.u64()), flags))
    }
}

impl<T> Mailbox<T> {
    pub(crate) fn send(&self, message: T) {
        if self.sender.send(message).is_ok() {
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }
}

impl<T> Inbox<T> {
    pub(crate) fn next(&self) -> Option<T> {
        self.receiver.try_recv().ok()
    }
}

impl Token {
    fn encode(self) -> u64 {
        match self {
            Self::Mailbox => 0,
            Self::Listener(descriptor) => (descriptor as u64) << 2 | 1,
            Self::Client(key) => (key as u64) << 2 | 2,
            Self::Backend(key) => (key as u64) << 2 | 3,
        }
    }

    fn decode(bits: u64) -> Self {
        match bits & 3 {
            0 => Self::Mailbox,
            1 => Self::Listener((bits >> 2) as i32),
            2 => Self::Client((bits >> 2) as usize),
            _ => Self::Backend((bits >> 2) as usize),
        }
    }
}
