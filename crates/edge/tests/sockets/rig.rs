//! A proxy, backends and clients, each on a loopback address of its own so that tests never share a port.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use moorlb_edge::{Proxy, Settings};
use moorlb_net::metric::Kind;
use moorlb_net::{Binding, Frontend, Mapping, Port, Protocol};
use socket2::{Domain, SockRef, Socket, Type};
use tokio::runtime::{Builder, Runtime};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Rig {
    pub(crate) proxy: Proxy,
    _checks: Runtime,
}

/// A TCP server. Dropping it closes its port and leaves its connections open.
pub(crate) struct Server {
    pub(crate) address: SocketAddr,
    accepted: Arc<AtomicUsize>,
    listener: TcpListener,
    thread: Option<JoinHandle<()>>,
}

pub(crate) fn settings() -> Settings {
    Settings { threads: 2.try_into().unwrap(), check_interval: None, connect_timeout: TIMEOUT, ..Settings::default() }
}

pub(crate) fn fresh_address() -> SocketAddr {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    let host = (std::process::id() % 0x3f00 + 0x40) << 10 | NEXT.fetch_add(1, Relaxed);
    (Ipv4Addr::from_bits(127 << 24 | host), 19_080).into()
}

pub(crate) fn mapping(protocol: Protocol, backends: &[SocketAddr]) -> Mapping {
    let address = fresh_address();
    Mapping {
        owner: "test".into(),
        frontend: Frontend { address: address.ip(), port: Port { protocol, number: address.port() } },
        targets: backends.iter().map(|&backend| backend.into()).collect(),
        allowed: None,
        options: Default::default(),
    }
}

#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TIMEOUT, "never happened: {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

impl Rig {
    pub(crate) fn new(settings: Settings) -> Self {
        let checks = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        Self { proxy: checks.block_on(async { Proxy::start(settings) }).unwrap(), _checks: checks }
    }

    pub(crate) fn tcp(backends: &[SocketAddr]) -> (Self, SocketAddr) {
        let mut rig = Self::new(settings());
        let front = rig.serve(&mapping(Protocol::Tcp, backends));
        (rig, front)
    }

    /// Serves only this mapping, and returns where.
    #[track_caller]
    pub(crate) fn serve(&mut self, mapping: &Mapping) -> SocketAddr {
        assert_eq!(self.proxy.apply(std::slice::from_ref(mapping)), [Binding::Open]);
        mapping.frontend.socket_address()
    }

    /// The sum of the samples of one metric whose labels contain `label`.
    pub(crate) fn metric(&self, name: &str, label: &str) -> u64 {
        let mut values = Vec::new();
        self.proxy.metrics().read(|metric, labels, value| {
            let suffix = if metric.kind == Kind::Counter { "_total" } else { "" };
            if format!("{}{suffix}", metric.name) == format!("edge_{name}") && format!("{labels:?}").contains(label) {
                values.push(value);
            }
        });
        assert!(!values.is_empty(), "no {name} with {label}");
        values.iter().sum()
    }
}

impl Server {
    /// Sends its one-byte name, then echoes.
    pub(crate) fn named(name: u8) -> Self {
        Self::named_at(name, fresh_address())
    }

    pub(crate) fn named_at(name: u8, address: SocketAddr) -> Self {
        Self::at(address, move |mut stream| {
            stream.write_all(&[name])?;
            io::copy(&mut &stream, &mut &stream).map(drop)
        })
    }

    pub(crate) fn at(
        address: SocketAddr,
        serve: impl Fn(TcpStream) -> io::Result<()> + Clone + Send + 'static,
    ) -> Self {
        let (listener, accepted) = (TcpListener::bind(address).unwrap(), Arc::new(AtomicUsize::new(0)));
        let (incoming, count) = (listener.try_clone().unwrap(), accepted.clone());
        let thread = thread::spawn(move || {
            while let Ok((stream, _)) = incoming.accept() {
                count.fetch_add(1, Relaxed);
                let serve = serve.clone();
                thread::spawn(move || stream.set_nodelay(true).and_then(|()| serve(stream)));
            }
        });
        Self { address, accepted, listener, thread: Some(thread) }
    }

    pub(crate) fn accepted(&self) -> usize {
        self.accepted.load(Relaxed)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        SockRef::from(&self.listener).shutdown(Shutdown::Both).unwrap();
        self.thread.take().unwrap().join().unwrap();
    }
}

pub(crate) fn connect_from(source: SocketAddr, target: SocketAddr) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.bind(&SocketAddr::new(source.ip(), 0).into())?;
    socket.connect(&target.into())?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.set_tcp_nodelay(true)?;
    Ok(socket.into())
}

pub(crate) fn connect(target: SocketAddr) -> io::Result<TcpStream> {
    connect_from((Ipv4Addr::LOCALHOST, 0).into(), target)
}

pub(crate) fn read_byte(mut stream: &TcpStream) -> io::Result<u8> {
    let mut byte = [0];
    stream.read_exact(&mut byte).map(|()| byte[0])
}

/// A connection to a [`Server::named`], and the name.
pub(crate) fn greeted(target: SocketAddr) -> io::Result<(u8, TcpStream)> {
    let stream = connect(target)?;
    Ok((read_byte(&stream)?, stream))
}

pub(crate) fn names(target: SocketAddr, count: usize) -> String {
    (0..count).map(|_| char::from(greeted(target).unwrap().0)).collect()
}

#[track_caller]
pub(crate) fn assert_echoes(mut stream: &TcpStream) {
    stream.write_all(b"?").unwrap();
    assert_eq!(read_byte(stream).unwrap(), b'?');
}

#[track_caller]
pub(crate) fn assert_reset<T: std::fmt::Debug>(outcome: io::Result<T>) {
    assert_eq!(outcome.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
}

pub(crate) fn reset(stream: TcpStream) {
    SockRef::from(&stream).set_linger(Some(Duration::ZERO)).unwrap();
}
