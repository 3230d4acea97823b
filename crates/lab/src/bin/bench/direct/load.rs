//! The loads. One thread is both client and pod, and the kernel carries each packet all the way on that thread, so
//! elapsed time is the whole path's CPU cost and no wake-up is in it.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use super::cluster::Route;

const TIMEOUT: Option<Duration> = Some(Duration::from_secs(10));
const CHUNK: usize = 60_000;
const BURST: usize = 20;

#[derive(Clone, Copy, Debug)]
pub(super) enum Load {
    /// Connect, one byte each way, close.
    Connections,
    RoundTrips,
    Download,
    Upload,
    /// 64-byte datagrams from the client.
    Packets,
}

impl Load {
    pub(super) const ALL: [Self; 5] =
        [Self::Connections, Self::RoundTrips, Self::Download, Self::Upload, Self::Packets];
}

/// Both ends of one path.
pub(super) struct Meter<'a> {
    route: &'a Route<'a>,
    client: TcpStream,
    server: TcpStream,
    sender: UdpSocket,
}

/// A pod's sockets.
pub(super) struct Sink {
    pub(super) listener: TcpListener,
    pub(super) datagrams: UdpSocket,
}

impl Sink {
    pub(super) fn bind(port: u16) -> io::Result<Self> {
        let (listener, datagrams) = (TcpListener::bind(("0.0.0.0", port))?, UdpSocket::bind(("0.0.0.0", port))?);
        // Accepted connections inherit it.
        socket2::SockRef::from(&listener).set_read_timeout(TIMEOUT)?;
        socket2::SockRef::from(&listener).set_tcp_nodelay(true)?;
        datagrams.set_read_timeout(TIMEOUT)?;
        Ok(Self { listener, datagrams })
    }
}

impl<'a> Meter<'a> {
    /// Call it, and [`Self::time`], in the client's namespace.
    pub(super) fn open(route: &'a Route<'a>) -> Self {
        let open = || {
            let client = TcpStream::connect(route.target)?;
            client.set_nodelay(true)?;
            client.set_read_timeout(TIMEOUT)?;
            client.set_write_timeout(TIMEOUT)?;
            let (server, seen) = route.sink.listener.accept()?;
            assert_eq!(seen == client.local_addr()?, route.path.keeps_client(), "{:?} sees {seen}", route.path);
            let sender = UdpSocket::bind(("0.0.0.0", 0))?;
            sender.connect(route.target)?;
            io::Result::Ok(Self { route, client, server, sender })
        };
        open().unwrap_or_else(|error| panic!("cannot open {:?}: {error}", route.path))
    }

    /// Seconds for one connection, round trip, byte or packet.
    pub(super) fn time(&self, load: Load) -> f64 {
        let mut chunk = vec![0; CHUNK];
        let mut step = || match load {
            Load::Connections => self.connection().map(|()| 1),
            Load::RoundTrips => exchange(&self.client, &self.server).map(|()| 1),
            Load::Download => transfer(&self.server, &self.client, &mut chunk).map(|()| CHUNK),
            Load::Upload => transfer(&self.client, &self.server, &mut chunk).map(|()| CHUNK),
            Load::Packets => self.burst().map(|()| BURST),
        };
        let steps = if matches!(load, Load::Packets) { 5 } else { 40 };
        let mut run = |steps| -> usize {
            let units = (0..steps).map(|_| step()).sum::<io::Result<_>>();
            units.unwrap_or_else(|error| panic!("{load:?} on {:?}: {error}", self.route.path))
        };
        // The other paths have had the caches since the last round.
        run(steps / 5);
        let start = Instant::now();
        let units = run(steps);
        start.elapsed().as_secs_f64() / units as f64
    }

    fn connection(&self) -> io::Result<()> {
        let client = TcpStream::connect(self.route.target)?;
        exchange(&client, &self.route.sink.listener.accept()?.0)
    }

    fn burst(&self) -> io::Result<()> {
        let mut datagram = [0; 64];
        (0..BURST).try_for_each(|_| self.sender.send(&datagram).map(drop))?;
        (0..BURST).try_for_each(|_| self.route.sink.datagrams.recv(&mut datagram).map(drop))
    }
}

fn exchange(client: &TcpStream, server: &TcpStream) -> io::Result<()> {
    transfer(client, server, &mut [0])?;
    transfer(server, client, &mut [0])
}

fn transfer(mut from: &TcpStream, mut to: &TcpStream, bytes: &mut [u8]) -> io::Result<()> {
    from.write_all(bytes)?;
    to.read_exact(bytes)
}
