//! The TCP threads.
//!
//! They share one listening socket for each port. `SO_REUSEPORT` would cost a socket per port and thread, spread a
//! few heavy connections by chance, and let a second edge take half of a port's clients without a word.

mod connection;
mod header;
mod relay;
mod worker;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use socket2::{Socket, TcpKeepalive};

use crate::Settings;
use crate::limits::{Admission, Permit};
use crate::listener::Update;
use crate::poller::{Mailbox, Poller};
use crate::route::Route;
use worker::Worker;

/// Finds a vanished peer in two minutes, and keeps idle connections alive in the NATs on the way.
pub(crate) const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(15)).with_retries(4);

pub(crate) enum Message {
    Listen(Update),
    /// A client that a busier thread accepted.
    Adopt(Client),
    Stop,
}

pub(crate) struct Client {
    socket: Socket,
    address: SocketAddr,
    route: Arc<Route>,
    permit: Permit,
}

/// Aligned so that two threads' counts never share a cache line.
#[repr(align(128))]
pub(crate) struct Handle {
    pub(crate) mailbox: Mailbox<Message>,
    connections: AtomicUsize,
}

type Threads = (Arc<[Handle]>, Vec<JoinHandle<()>>);

pub(crate) fn spawn(settings: &Settings, admission: &Arc<Admission>) -> io::Result<Threads> {
    let mut handles = Vec::new();
    let mut ends = Vec::new();
    for _ in 0..settings.threads.get() {
        let (poller, mailbox, inbox) = Poller::new()?;
        handles.push(Handle { mailbox, connections: 0.into() });
        ends.push((poller, inbox));
    }
    let handles: Arc<[Handle]> = handles.into();
    let threads = ends.into_iter().enumerate().map(|(index, (poller, inbox))| {
        let worker = Worker::new(poller, handles.clone(), index, admission.clone(), settings);
        thread::Builder::new().name(format!("edge-tcp-{index}")).spawn(move || worker.run(&inbox))
    });
    let threads = threads.collect::<io::Result<_>>()?;
    Ok((handles, threads))
}

/// Makes the coming close a reset, so that the peer cannot take a failure for a clean end.
fn reset_on_close(socket: &Socket) {
    let _ = socket.set_linger(Some(Duration::ZERO));
}
