//! Moving bytes from one socket to another.
//!
//! Small messages are copied through a buffer that the thread's connections share, and bulk data is spliced through
//! a pooled pipe. A connection holds memory only while its receiver is behind, and reads no more until that is sent.

use std::os::fd::OwnedFd;

use mio::Interest;
use mio::event::Event;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use socket2::Socket;

/// The most that a slow receiver can make the process hold. A read that fills it marks bulk data.
const BUFFER_SIZE: usize = 16 * 1024;
const PIPE_SIZE: usize = 1024 * 1024;
/// Reads in one turn, after which other connections get theirs.
const READS_PER_TURN: usize = 4;

/// A socket and what edge-triggered epoll has said of it.
pub(super) struct Side {
    pub(super) socket: Socket,
    readable: bool,
    pub(super) writable: bool,
    /// The peer will send no more than is already queued.
    hung_up: bool,
    /// Urgent data stops reads short and splices altogether, so neither shortcut is safe any more.
    urgent: bool,
    /// Nothing can be written any more.
    pub(super) broken: bool,
    /// What the peer sent was cut off, not ended.
    pub(super) cut: bool,
    nagle: Nagle,
}

/// Nagle's algorithm never delays a first write, so one-request connections need no system call to turn it off.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Nagle {
    Harmless,
    WouldDelay,
    Off,
}

/// One direction of a connection.
#[derive(Default)]
pub(super) struct Relay {
    backlog: Option<Box<Backlog>>,
    bulk: bool,
    source_ended: bool,
    /// Bytes read since the count was last taken.
    pub(super) carried: u64,
}

enum Backlog {
    Copied { bytes: Vec<u8>, sent: usize },
    Piped { pipe: Pipe, left: usize },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    /// Waits for the source.
    Idle,
    /// Waits for the receiver.
    Blocked,
    /// Has more to do, and no event will say so.
    Yielded,
    Finished,
}

/// What a thread's connections share.
pub(super) struct Scratch {
    buffer: Box<[u8]>,
    idle_pipes: Vec<Pipe>,
    /// How many more may be made. Without a pipe, bulk data is copied.
    pipes_left: usize,
}

struct Pipe {
    read: OwnedFd,
    write: OwnedFd,
}

impl Side {
    pub(super) const INTEREST: Interest = Interest::READABLE.add(Interest::WRITABLE).add(Interest::PRIORITY);

    pub(super) fn new(socket: Socket, nagle: Nagle) -> Self {
        Self {
            socket,
            readable: false,
            writable: false,
            hung_up: false,
            urgent: false,
            broken: false,
            cut: false,
            nagle,
        }
    }

    pub(super) fn note(&mut self, event: &Event) {
        self.readable |= event.is_readable() || event.is_read_closed() || event.is_error();
        self.writable |= event.is_writable();
        self.hung_up |= event.is_read_closed();
        self.urgent |= event.is_priority();
        self.broken |= event.is_error();
    }

    /// Writes what fits, and returns how much that was.
    fn write(&mut self, length: usize, call: impl Fn(&Socket, usize) -> Result<usize, Errno>) -> usize {
        let mut written = 0;
        while written < length && self.writable && !self.broken {
            self.nagle = match self.nagle {
                Nagle::Harmless => Nagle::WouldDelay,
                Nagle::WouldDelay => self.socket.set_tcp_nodelay(true).map_or(Nagle::WouldDelay, |()| Nagle::Off),
                Nagle::Off => Nagle::Off,
            };
            match call(&self.socket, written) {
                Ok(count) => written += count,
                Err(Errno::AGAIN) => self.writable = false,
                // A broken pipe follows the peer's clean end; any other error takes the place of one.
                Err(error) => (self.broken, self.readable, self.cut) = (true, true, self.cut || error != Errno::PIPE),
            }
        }
        written
    }

    fn send(&mut self, bytes: &[u8], flags: SendFlags) -> usize {
        self.write(bytes.len(), |socket, done| send(socket, &bytes[done..], flags | SendFlags::NOSIGNAL))
    }

    fn drain(&mut self, pipe: &Pipe, length: usize) -> usize {
        self.write(length, |socket, done| splice(&pipe.read, None, socket, None, length - done, SpliceFlags::NONBLOCK))
    }
}

impl Relay {
    /// A relay that sends `bytes` before anything that it reads.
    pub(super) fn starting_with(bytes: Vec<u8>) -> Self {
        Self { backlog: (!bytes.is_empty()).then(|| Box::new(Backlog::Copied { bytes, sent: 0 })), ..Self::default() }
    }

    pub(super) fn run(&mut self, from: &mut Side, to: &mut Side, scratch: &mut Scratch) -> Progress {
        self.flush(to, scratch);
        for _ in 0..READS_PER_TURN {
            if to.broken {
                return Progress::Finished;
            } else if self.backlog.is_some() {
                return Progress::Blocked;
            } else if self.source_ended {
                return Progress::Finished;
            } else if !from.readable {
                return Progress::Idle;
            }
            match (self.bulk && !from.urgent).then(|| scratch.take_pipe()).flatten() {
                Some(pipe) => self.splice(from, to, pipe, scratch),
                None => self.copy(from, to, &mut scratch.buffer),
            }
        }
        Progress::Yielded
    }

    /// Gives up what is unsent. A pipe with data in it cannot be used again.
    pub(super) fn discard(&mut self, scratch: &mut Scratch) {
        if let Some(Backlog::Piped { .. }) = self.backlog.take().as_deref() {
            scratch.pipes_left += 1;
        }
    }

    fn flush(&mut self, to: &mut Side, scratch: &mut Scratch) {
        let emptied = match self.backlog.as_deref_mut() {
            None => return,
            Some(Backlog::Copied { bytes, sent }) => {
                *sent += to.send(&bytes[*sent..], SendFlags::empty());
                *sent == bytes.len()
            }
            Some(Backlog::Piped { pipe, left }) => {
                *left -= to.drain(pipe, *left);
                *left == 0
            }
        };
        if let Some(Backlog::Piped { pipe, .. }) = self.backlog.take_if(|_| emptied).map(|backlog| *backlog) {
            scratch.idle_pipes.push(pipe);
        }
    }

    fn copy(&mut self, from: &mut Side, to: &mut Side, buffer: &mut [u8]) {
        let length = match recv(&from.socket, &mut *buffer, RecvFlags::empty()) {
            Ok((0, _)) => return self.source_ended = true,
            Ok((length, _)) => length,
            Err(error) => return self.read_failed(from, error),
        };
        self.carried += length as u64;
        self.bulk = length == buffer.len();
        // A short read emptied the socket, which spares the call that would only say so.
        if !self.bulk && !from.urgent && !from.broken {
            from.readable = false;
            self.source_ended = from.hung_up;
        }
        // Holding back the last bytes lets them share a packet with the end of the stream.
        let flags = if self.source_ended { SendFlags::MORE } else { SendFlags::empty() };
        let sent = to.send(&buffer[..length], flags);
        if sent < length {
            self.backlog = Some(Box::new(Backlog::Copied { bytes: buffer[sent..length].to_vec(), sent: 0 }));
        }
    }

    fn splice(&mut self, from: &mut Side, to: &mut Side, pipe: Pipe, scratch: &mut Scratch) {
        let length = splice(&from.socket, None, &pipe.write, None, PIPE_SIZE, SpliceFlags::NONBLOCK);
        // Splicing returns nothing both at the end and at urgent data; the copy that follows tells them apart.
        self.bulk = length == Err(Errno::AGAIN) || length.is_ok_and(|length| length >= BUFFER_SIZE);
        let length = length.unwrap_or_else(|error| {
            self.read_failed(from, error);
            0
        });
        self.carried += length as u64;
        match length - to.drain(&pipe, length) {
            0 => scratch.idle_pipes.push(pipe),
            left => self.backlog = Some(Box::new(Backlog::Piped { pipe, left })),
        }
    }

    fn read_failed(&mut self, from: &mut Side, error: Errno) {
        match error {
            Errno::AGAIN => from.readable = false,
            _ => (from.broken, from.cut, self.source_ended) = (true, true, true),
        }
    }
}

impl Scratch {
    pub(super) fn new(pipes: usize) -> Self {
        Self { buffer: vec![0; BUFFER_SIZE].into(), idle_pipes: Vec::new(), pipes_left: pipes }
    }

    fn take_pipe(&mut self) -> Option<Pipe> {
        self.idle_pipes.pop().or_else(|| {
            let left = self.pipes_left.checked_sub(1)?;
            let (read, write) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
            // A user over the kernel's pipe quota keeps the default size, which is only slower.
            let _ = fcntl_setpipe_size(&write, PIPE_SIZE);
            self.pipes_left = left;
            Some(Pipe { read, write })
        })
    }
}
