//! A poller with a mailbox: what each traffic thread waits on.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use mio::event::Event;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Waker};
use rustix::event::epoll::{self, EventData, EventFlags};

use crate::Millis;

/// The most events of one wait.
pub(crate) const BATCH: usize = 256;

/// What an event is about. A listener goes by its descriptor, a connection or flow by its key in the thread's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    Mailbox,
    Listener(i32),
    Client(usize),
    Backend(usize),
}

pub(crate) struct Poller(Poll);

pub(crate) struct Mailbox<T> {
    sender: mpsc::Sender<T>,
    waker: Arc<Waker>,
}

pub(crate) struct Inbox<T> {
    receiver: mpsc::Receiver<T>,
    /// A waker that is dropped takes its last event with it.
    _waker: Arc<Waker>,
}

impl Poller {
    pub(crate) fn new<T>() -> io::Result<(Self, Mailbox<T>, Inbox<T>)> {
        let poll = Poll::new()?;
        let waker = Arc::new(Waker::new(poll.registry(), Token::Mailbox.encode())?);
        let (sender, receiver) = mpsc::channel();
        Ok((Self(poll), Mailbox { sender, waker: waker.clone() }, Inbox { receiver, _waker: waker }))
    }

    /// Edge-triggered.
    pub(crate) fn add(&self, socket: &impl AsRawFd, token: Token, interest: Interest) -> io::Result<()> {
        self.0.registry().register(&mut SourceFd(&socket.as_raw_fd()), token.encode(), interest)
    }

    /// Brings up again a socket that was not read to its end.
    pub(crate) fn rearm(&self, socket: &impl AsRawFd, token: Token) {
        let _ = self.0.registry().reregister(&mut SourceFd(&socket.as_raw_fd()), token.encode(), Interest::READABLE);
    }

    /// Level-triggered, for a listener that all threads wait on. mio has no `EPOLLEXCLUSIVE`, without which each
    /// client would wake every thread.
    pub(crate) fn add_shared(&self, listener: impl AsFd, token: Token) -> io::Result<()> {
        let data = EventData::new_u64(token.encode().0 as u64);
        Ok(epoll::add(self, listener, data, EventFlags::IN | EventFlags::EXCLUSIVE)?)
    }

    /// Only sockets shared with other threads need this; closing the others removes them.
    pub(crate) fn remove(&self, socket: &impl AsRawFd) {
        let _ = self.0.registry().deregister(&mut SourceFd(&socket.as_raw_fd()));
    }

    pub(crate) fn wait(&mut self, events: &mut Events, timeout: Option<Millis>) {
        // With valid arguments only a signal makes this fail, and the caller's loop comes back.
        let _ = self.0.poll(events, timeout.map(Duration::from_millis));
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.registry().as_fd()
    }
}

impl<T> Mailbox<T> {
    pub(crate) fn send(&self, message: T) {
        if self.sender.send(message).is_ok() {
            let _ = self.waker.wake();
        }
    }
}

impl<T> Inbox<T> {
    pub(crate) fn next(&self) -> Option<T> {
        self.receiver.try_recv().ok()
    }
}

impl Token {
    fn encode(self) -> mio::Token {
        mio::Token(match self {
            Self::Mailbox => 0,
            Self::Listener(descriptor) => (descriptor as usize) << 2 | 1,
            Self::Client(key) => key << 2 | 2,
            Self::Backend(key) => key << 2 | 3,
        })
    }

    pub(crate) fn of(event: &Event) -> Self {
        let bits = event.token().0;
        match bits & 3 {
            0 => Self::Mailbox,
            1 => Self::Listener((bits >> 2) as i32),
            2 => Self::Client(bits >> 2),
            _ => Self::Backend(bits >> 2),
        }
    }
}
