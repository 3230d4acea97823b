//! The server in every pod. It runs inside this process, so a pod costs almost nothing.
//!
//! On TCP it sends the line `NAME CLIENT:PORT` and then echoes. On UDP it answers each datagram with that line
//! followed by the datagram.

use std::net::{self, Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use crate::api::run_on;
use crate::{Host, Must, lock};

/// Sockets remember their namespace, so one runtime serves every lab.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    // Tests hold thousands of connections, with both ends in this process.
    let mut files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    files.current = files.maximum;
    let _ = rustix::process::setrlimit(rustix::process::Resource::Nofile, files);
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().must("start a runtime")
});

/// A set of listening sockets with one name. Dropping it closes them and their connections.
#[must_use = "the server stops when it is dropped"]
pub struct Server {
    host: Host,
    shared: Arc<Shared>,
    tasks: Mutex<JoinSet<()>>,
}

struct Shared {
    name: String,
    connections: AtomicU64,
    datagrams: AtomicU64,
}

impl Host {
    /// Serves TCP and UDP on `port`, on every address of both families.
    pub fn serve(&self, name: &str, port: u16) -> Server {
        let server = Server::new(self, name);
        server.listen_tcp((Ipv6Addr::UNSPECIFIED, port));
        server.listen_udp((Ipv6Addr::UNSPECIFIED, port));
        server
    }
}

impl Server {
    /// A server that listens nowhere yet.
    pub fn new(host: &Host, name: &str) -> Self {
        let shared = Shared { name: name.to_owned(), connections: 0.into(), datagrams: 0.into() };
        Self { host: host.clone(), shared: Arc::new(shared), tasks: Mutex::default() }
    }

    pub fn listen_tcp(&self, address: impl Into<SocketAddr>) {
        self.accept(address.into(), greet_and_echo);
    }

    /// Answers HTTP requests with the greeting as the body, for people with curl.
    pub fn listen_http(&self, address: impl Into<SocketAddr>) {
        self.accept(address.into(), answer_http);
    }

    pub fn listen_udp(&self, address: impl Into<SocketAddr>) {
        let _runtime = RUNTIME.enter();
        let socket = UdpSocket::from_std(self.bind(address.into(), Type::DGRAM).into()).must("watch a socket");
        let shared = self.shared.clone();
        lock(&self.tasks).spawn(async move {
            let mut buffer = vec![0; 65536];
            while let Ok((length, client)) = socket.recv_from(&mut buffer).await {
                shared.datagrams.fetch_add(1, Relaxed);
                let _ = socket.send_to(&[shared.greeting(client).as_bytes(), &buffer[..length]].concat(), client).await;
            }
        });
    }

    /// TCP connections accepted so far.
    pub fn connections(&self) -> u64 {
        self.shared.connections.load(Relaxed)
    }

    /// UDP datagrams received so far.
    pub fn datagrams(&self) -> u64 {
        self.shared.datagrams.load(Relaxed)
    }

    /// Closes every socket; the ports are free on return.
    pub fn stop(&self) {
        let mut tasks = std::mem::take(&mut *lock(&self.tasks));
        run_on(&RUNTIME, async move { tasks.shutdown().await });
    }

    fn accept<F>(&self, address: SocketAddr, talk: fn(TcpStream, String) -> F)
    where
        F: Future<Output = std::io::Result<()>> + Send + 'static,
    {
        let _runtime = RUNTIME.enter();
        let socket = self.bind(address, Type::STREAM);
        socket.listen(4096).must(format_args!("listen on {address}"));
        let listener = TcpListener::from_std(net::TcpListener::from(socket)).must("watch a socket");
        let shared = self.shared.clone();
        lock(&self.tasks).spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                match listener.accept().await {
                    Ok((stream, client)) => {
                        shared.connections.fetch_add(1, Relaxed);
                        connections.spawn(talk(stream, shared.greeting(client)));
                        while connections.try_join_next().is_some() {}
                    }
                    Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
                }
            }
        });
    }

    fn bind(&self, address: SocketAddr, kind: Type) -> Socket {
        let open = || {
            let socket = self.host.socket(Domain::for_address(address), kind)?;
            socket.set_reuse_address(kind == Type::STREAM)?;
            socket.set_nonblocking(true)?;
            socket.bind(&address.into()).map(|()| socket)
        };
        open().must(format_args!("bind {address} on {:?}", self.host))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Shared {
    fn greeting(&self, client: SocketAddr) -> String {
        format!("{} {}\n", self.name, SocketAddr::new(client.ip().to_canonical(), client.port()))
    }
}

async fn greet_and_echo(mut stream: TcpStream, greeting: String) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    stream.write_all(greeting.as_bytes()).await?;
    let (mut reader, mut writer) = stream.split();
    tokio::io::copy(&mut reader, &mut writer).await.map(drop)
}

async fn answer_http(mut stream: TcpStream, greeting: String) -> std::io::Result<()> {
    let mut lines = BufReader::new(&mut stream).lines();
    while lines.next_line().await?.is_some_and(|line| !line.is_empty()) {}
    let head = format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", greeting.len());
    stream.write_all((head + &greeting).as_bytes()).await
}
