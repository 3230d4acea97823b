//! Clients for the lab's [`Server`](crate::Server).

mod silence;

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use crate::Host;

/// Who answered, and whom they took the client for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Answer {
    pub server: String,
    pub client: IpAddr,
    pub client_port: u16,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Failure {
    /// A TCP reset to the SYN, or ICMP "port unreachable".
    Refused,
    TimedOut,
    /// No route, or nobody answers ARP or NDP.
    Unreachable,
    /// An open connection was reset or closed.
    Reset,
    Other(String),
}

/// An attempt to reach an address from a host, with options.
#[derive(Debug, Clone)]
pub struct Dial {
    host: Host,
    target: SocketAddr,
    source: Option<SocketAddr>,
    timeout: Duration,
}

/// An open TCP connection whose greeting has been read.
#[derive(Debug)]
pub struct Connection {
    pub answer: Answer,
    pub stream: TcpStream,
}

/// A UDP socket that keeps its source port, and so its conntrack entry.
#[derive(Debug)]
pub struct Flow {
    pub socket: UdpSocket,
}

impl Host {
    /// One TCP connection: who answers?
    pub fn fetch_tcp(&self, target: impl Into<SocketAddr>) -> Result<Answer, Failure> {
        self.dial(target).fetch_tcp()
    }

    /// One datagram from a fresh port: who answers?
    pub fn fetch_udp(&self, target: impl Into<SocketAddr>) -> Result<Answer, Failure> {
        self.dial(target).fetch_udp()
    }

    pub fn dial(&self, target: impl Into<SocketAddr>) -> Dial {
        Dial { host: self.clone(), target: target.into(), source: None, timeout: Duration::from_secs(3) }
    }

    /// Whether one echo request is answered within a second.
    pub fn ping(&self, target: IpAddr) -> bool {
        self.run(self.command("ping").args(["-n", "-c1", "-W1", &target.to_string()])).success()
    }
}

impl Dial {
    /// How long connecting, and each later read or write, may take. The default is 3 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The address to send from; port 0 means any.
    pub fn source(self, source: impl Into<SocketAddr>) -> Self {
        Self { source: Some(source.into()), ..self }
    }

    pub fn fetch_tcp(&self) -> Result<Answer, Failure> {
        self.tcp().map(|connection| connection.answer)
    }

    pub fn fetch_udp(&self) -> Result<Answer, Failure> {
        self.udp()?.ask()
    }

    /// Only the handshake, for a server that is not the lab's.
    pub fn connect(&self) -> Result<TcpStream, Failure> {
        let socket = self.socket(Type::STREAM)?;
        socket.set_tcp_nodelay(true)?;
        socket.connect_timeout(&self.target.into(), self.timeout)?;
        Ok(socket.into())
    }

    pub fn tcp(&self) -> Result<Connection, Failure> {
        let stream = self.connect()?;
        let mut greeting = Vec::new();
        // The server says nothing more until we do, so the buffer holds nothing else.
        if BufReader::new(&stream).read_until(b'\n', &mut greeting)? == 0 {
            return Err(Failure::Reset);
        }
        Ok(Connection { answer: Answer::parse(&greeting)?.0, stream })
    }

    pub fn udp(&self) -> Result<Flow, Failure> {
        let socket = self.socket(Type::DGRAM)?;
        socket.connect(&self.target.into())?;
        Ok(Flow { socket: socket.into() })
    }

    fn socket(&self, kind: Type) -> io::Result<Socket> {
        let socket = self.host.socket(Domain::for_address(self.target), kind)?;
        socket.set_read_timeout(Some(self.timeout))?;
        socket.set_write_timeout(Some(self.timeout))?;
        if let Some(source) = self.source {
            socket.set_reuse_address(true)?;
            socket.bind(&source.into())?;
        }
        Ok(socket)
    }
}

impl Connection {
    /// Sends `length` bytes and checks that the same come back.
    pub fn echo(&self, length: usize) -> Result<(), Failure> {
        // In pieces that the buffers hold, since the server writes while it reads.
        for piece in payload(length).chunks(32 * 1024) {
            (&self.stream).write_all(piece)?;
            let mut echoed = vec![0; piece.len()];
            (&self.stream).read_exact(&mut echoed)?;
            if echoed != piece {
                return Err(Failure::Other("the echo differs from what was sent".into()));
            }
        }
        Ok(())
    }
}

impl Flow {
    /// Sends one small datagram and waits for its answer.
    pub fn ask(&self) -> Result<Answer, Failure> {
        self.echo(8)
    }

    /// Sends `length` bytes in one datagram and waits for them to come back, skipping late answers to earlier ones.
    pub fn echo(&self, length: usize) -> Result<Answer, Failure> {
        let sent = payload(length);
        self.socket.send(&sent)?;
        let mut buffer = vec![0; length + 4096];
        loop {
            let received = self.socket.recv(&mut buffer)?;
            let (answer, echoed) = Answer::parse(&buffer[..received])?;
            if echoed == sent {
                return Ok(answer);
            }
        }
    }
}

impl Answer {
    /// Splits a reply into its greeting and the rest.
    pub fn parse(reply: &[u8]) -> Result<(Self, &[u8]), Failure> {
        let parsed = reply.iter().position(|&byte| byte == b'\n').and_then(|end| {
            let (server, client) = str::from_utf8(&reply[..end]).ok()?.split_once(' ')?;
            let client: SocketAddr = client.parse().ok()?;
            Some((
                Self { server: server.to_owned(), client: client.ip(), client_port: client.port() },
                &reply[end + 1..],
            ))
        });
        parsed.ok_or_else(|| Failure::Other(format!("not a greeting: {:?}", String::from_utf8_lossy(reply))))
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::ConnectionRefused => Self::Refused,
            ErrorKind::TimedOut | ErrorKind::WouldBlock => Self::TimedOut,
            ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => Self::Unreachable,
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe | ErrorKind::UnexpectedEof => Self::Reset,
            _ => Self::Other(error.to_string()),
        }
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Refused => "connection refused",
            Self::TimedOut => "timed out",
            Self::Unreachable => "host unreachable",
            Self::Reset => "connection reset",
            Self::Other(cause) => cause,
        })
    }
}

impl std::error::Error for Failure {}

fn payload(length: usize) -> Vec<u8> {
    rand::random::<[u8; 13]>().into_iter().cycle().take(length).collect()
}
