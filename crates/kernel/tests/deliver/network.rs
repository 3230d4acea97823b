//! A node between clients and pods. The test's thread is the node, and nothing leads anywhere else.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::thread;
use std::time::Duration;

use moorlb_kernel::deliver::Deliver;
use moorlb_kernel::nft;
use moorlb_net::Family;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use socket2::{Domain, Socket, Type};

use crate::support::{TARGET_PORT, isolate, open, sh};

/// For an answer that must come.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);
/// For one that must not.
const SILENCE: Duration = Duration::from_millis(300);

pub(crate) struct Host(File);

/// Each host has all of `10.NET.0.0/16` and `fd00:NET::/64`.
pub(crate) struct Network {
    pub(crate) node: Host,
    pub(crate) pods: Host,
    pub(crate) clients: Host,
}

/// A connection as the pod sees it.
#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) backend: SocketAddr,
    pub(crate) source: IpAddr,
}

impl Network {
    pub(crate) fn start() -> (Self, Deliver) {
        isolate();
        sh("ip link set lo up; cd /proc/sys/net; echo 1 > ipv4/ip_forward; echo 1 > ipv6/conf/all/forwarding
            echo 0 > ipv6/conf/default/accept_dad");
        let network = Self { node: Host::current(), pods: Host::attach(2), clients: Host::attach(3) };
        sh("ip route add 10.1.0.0/16 via 10.0.3.2; ip route add fd00:1::/64 via fd00:0:3::2");
        network.pods.run(|| [TARGET_PORT, TARGET_PORT + 1].map(serve));
        (network, open())
    }

    /// Does what the steer stage would, and what a CNI might, to each packet that arrives or is sent.
    pub(crate) fn stamp(&self, priority: u32, mark: u32) {
        let rule = format!("meta l4proto {{ tcp, udp }} meta priority set {} meta mark set {mark}", class(priority));
        let chain = |hook| format!("chain {hook} {{\ntype filter hook {hook} priority raw\n{rule}\n}}\n");
        let chains = chain("prerouting") + &chain("output");
        nft::commit(&format!("table inet stamp\ndelete table inet stamp\ntable inet stamp {{\n{chains}}}")).unwrap();
    }
}

pub(crate) fn class(priority: u32) -> String {
    format!("{:x}:{:x}", priority >> 16, priority & 0xffff)
}

impl Host {
    fn current() -> Self {
        Self(File::open("/proc/thread-self/ns/net").unwrap())
    }

    fn attach(net: u8) -> Self {
        let create = || {
            isolate();
            Self::current()
        };
        let host = thread::spawn(create).join().unwrap();
        let namespace = format!("/proc/{}/fd/{}", std::process::id(), host.0.as_raw_fd());
        let configure = |link: &str, end: u8| {
            format!(
                "ip link set {link} up; ip address add 10.0.{net}.{end}/24 dev {link}
                 ip address add fd00:0:{net}::{end}/64 dev {link} nodad"
            )
        };
        sh(&format!("ip link add net{net} type veth peer name eth0 netns {namespace}"));
        sh(&configure(&format!("net{net}"), 1));
        host.run(|| {
            sh("echo 0 > /proc/sys/net/ipv6/conf/eth0/accept_dad; echo 1 > /proc/sys/net/ipv6/ip_nonlocal_bind");
            sh(&configure("eth0", 2));
            sh(&format!(
                "ip link set lo up; ip route add default via 10.0.{net}.1; ip route add default via fd00:0:{net}::1
                 ip route add local 10.{net}.0.0/16 dev lo; ip route add local fd00:{net}::/64 dev lo"
            ))
        });
        sh(&format!("ip route add 10.{net}.0.0/16 via 10.0.{net}.2; ip route add fd00:{net}::/64 via fd00:0:{net}::2"));
        host
    }

    pub(crate) fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    #[track_caller]
    pub(crate) fn ask(&self, from: IpAddr, to: (IpAddr, u16)) -> Answer {
        self.run(|| ask(from, to, TIMEOUT)).unwrap()
    }

    pub(crate) fn is_refused(&self, from: IpAddr, to: (IpAddr, u16)) -> bool {
        self.run(|| ask(from, to, TIMEOUT)).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    }

    pub(crate) fn is_dropped(&self, from: IpAddr, to: (IpAddr, u16)) -> bool {
        self.run(|| ask(from, to, SILENCE)).is_err_and(|error| error.kind() == io::ErrorKind::TimedOut)
    }
}

pub(crate) fn ask(from: IpAddr, to: (IpAddr, u16), timeout: Duration) -> io::Result<Answer> {
    let socket = Socket::new(Domain::for_address(to.into()), Type::STREAM, None)?;
    socket.bind(&SocketAddr::new(from, 0).into())?;
    socket.connect_timeout(&SocketAddr::from(to).into(), timeout)?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    let mut text = String::new();
    TcpStream::from(socket).read_to_string(&mut text)?;
    let (backend, source) = text.split_once(' ').unwrap();
    Ok(Answer { backend: backend.parse().unwrap(), source: source.parse().unwrap() })
}

fn serve(port: u16) {
    let listener = TcpListener::bind(("::", port)).unwrap();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let backend = SocketAddr::new(stream.local_addr().unwrap().ip().to_canonical(), port);
            let source = stream.peer_addr().unwrap().ip().to_canonical();
            stream.write_all(format!("{backend} {source}").as_bytes()).unwrap();
        }
    });
}

/// The node's address on the link to the host with this net.
pub(crate) fn node_address(family: Family, net: u8) -> IpAddr {
    match family {
        Family::V4 => [10, 0, net, 1].into(),
        Family::V6 => [0xfd00, 0, net.into(), 0, 0, 0, 0, 1].into(),
    }
}
