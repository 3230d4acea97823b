//! Real connections over real links, while someone removes the program.
//!
//! A client, an entry node and the pod's node share a bridge. The nftables rules stand in for the deliver stage's.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::mpsc;
use std::time::Instant;

use moorlb_net::KEPT_PRIORITY;

use super::attachment::tc;
use super::*;
use crate::isolation::in_namespace;

pub(super) const TIMEOUT: Duration = Duration::from_secs(30);
const LINK: u32 = 50;
const CLIENT: usize = 9;

/// A thread in a network namespace of its own, with a link to the caller's bridge.
struct Host(mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl Host {
    fn new(number: usize) -> Self {
        let (jobs, queue) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        std::thread::spawn(|| in_namespace(|| queue.into_iter().for_each(|job| job())));
        let host = Self(jobs);
        let thread = host.call(|| std::fs::read_link("/proc/thread-self").unwrap());
        let thread = thread.file_name().unwrap().display();
        run(&format!(
            "ip link add name eth0 index {LINK} address {} netns {thread} type veth peer name port{number} netns {}",
            mac(number),
            own_thread()
        ));
        run(&format!("ip link set port{number} master lan up"));
        host.call(move || {
            run(&format!("ip address add 192.0.2.{}/24 dev eth0", 10 + number));
            run("ip link set eth0 up");
            run("ip link set lo up");
        });
        host
    }

    fn call<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> T {
        let (sender, result) = mpsc::channel();
        self.0.send(Box::new(move || drop(sender.send(job())))).unwrap();
        result.recv().unwrap()
    }
}

fn own_thread() -> String {
    std::fs::read_link("/proc/thread-self").unwrap().file_name().unwrap().display().to_string()
}

pub(super) fn run(command: &str) {
    let mut words = command.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).output().expect("this test needs iproute2");
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
}

pub(super) fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        assert!(Instant::now() < deadline, "waited in vain");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Node 0 is the entry node. Node 1 has the only pod, which is a listener on its own address.
fn start_node(node: usize, service: SocketAddr, entrances: [Entrance; 2], guarded: bool) -> Steer {
    let other = 1 - node;
    let guard = format!(
        "tcp dport 80 tcp flags & syn == 0 meta priority != {} meta priority != {} counter drop;",
        class(LOCAL_PRIORITY),
        class(KEPT_PRIORITY)
    );
    let guard = if guarded { &guard } else { "" };
    let chain = format!("type nat hook prerouting priority -110; {guard} tcp dport 80 dnat to 192.0.2.1{node}:8080;");
    crate::nft::commit(&format!("table ip stand_in {{ chain prerouting {{ {chain} }}; }}\n")).unwrap();

    let peer = Peer { node: id(other), link: LINK, mac: mac(other), own_mac: mac(node), alive: true };
    let neighbors = Neighbors {
        node: id(node),
        links: [(LINK, Framing::Ethernet)].into(),
        peers: vec![peer],
        ..Neighbors::default()
    };
    let share = Share { node: id(1), weight: 1, path: [Path::Direct, Path::Local][node] };
    let spread = Spread { shares: [share].into(), serves: node == 1, ..Spread::default() };
    let services = Services::from([(ID, Arc::new(rules(service, entrances[node], spread)))]);
    let mut steer = Steer::open(EXPIRY).unwrap();
    assert_eq!(steer.load(&neighbors, &services).unwrap(), Outcome::default());
    steer
}

fn class(priority: u32) -> String {
    format!("{:x}:{:x}", priority >> 16, priority & 0xffff)
}

/// How many of 30 connections carry data that is sent while node `victim` has no qdisc.
fn survivors(service: &str, entrances: [Entrance; 2], victim: usize, guarded: bool) -> usize {
    let service: SocketAddr = service.parse().unwrap();
    let (sender, result) = mpsc::channel();
    in_namespace(move || {
        run("ip link add lan up type bridge");
        let client = Host::new(CLIENT);
        let nodes = [0, 1].map(Host::new);
        let mut steers =
            Vec::from_iter((0..2).map(|node| nodes[node].call(move || start_node(node, service, entrances, guarded))));
        let listener = nodes[1].call(|| TcpListener::bind("0.0.0.0:8080").unwrap());
        client.call(move || run(&format!("ip neighbour replace {} lladdr {} dev eth0", service.ip(), mac(0))));
        let connect = |_| {
            let stream = client.call(move || TcpStream::connect_timeout(&service, TIMEOUT).unwrap());
            (stream, listener.accept().unwrap().0)
        };
        let mut connections = Vec::from_iter((0..30).map(connect));

        nodes[victim].call(|| tc("qdisc del dev eth0 clsact"));
        connections.iter_mut().for_each(|(client, _)| client.write_all(b"x").unwrap());
        if guarded && victim == 0 {
            let rules = || nodes[0].call(|| crate::nft::run(&["list", "ruleset"], "").unwrap());
            let dropped = || rules().split_once("packets ")?.1.split(' ').next()?.parse::<usize>().ok();
            eventually(|| dropped().filter(|dropped| *dropped >= 30));
        } else if victim == 0 {
            // Each waits for its reset.
            for (client, _) in &mut connections {
                client.set_read_timeout(Some(TIMEOUT)).unwrap();
                assert_eq!(client.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
            }
            connections.clear();
        }
        assert_eq!(steers[victim].repair().unwrap(), Outcome::default());

        let works = |(client, server): &mut (TcpStream, TcpStream)| {
            server.set_read_timeout(Some(TIMEOUT)).unwrap();
            client.write_all(b"y").is_ok() && server.read_exact(&mut [0; 2]).is_ok()
        };
        sender.send(connections.iter_mut().map(works).filter(|works| *works).count()).unwrap();
    });
    result.recv().unwrap()
}

const ADDRESSES: [(&str, [Entrance; 2]); 2] =
    [("192.0.2.80:80", [Entrance::Floating; 2]), ("192.0.2.10:80", [Entrance::ThisNode, Entrance::OtherNode])];

#[test]
fn connections_survive_the_loss_of_either_nodes_qdisc() {
    for (service, entrances) in ADDRESSES {
        for victim in [0, 1] {
            assert_eq!(survivors(service, entrances, victim, true), 30, "{service}, node {victim}");
        }
    }
}

#[test]
fn without_the_guard_conntrack_picks_them_up_at_the_entry_node() {
    for (service, entrances) in ADDRESSES {
        assert_eq!(survivors(service, entrances, 0, false), 0, "{service}");
    }
}

#[test]
fn a_segment_that_no_node_knows_passes_the_guard_and_so_gets_its_reset() {
    for (home, pods, priority) in
        [(Some(0), [0, 1], KEPT_PRIORITY), (None, [0, 0], KEPT_PRIORITY), (None, [0, 1], LOCAL_PRIORITY)]
    {
        let cluster = Cluster::new(BOTH_FAMILIES[0], home, &pods);
        assert_eq!(cluster.trace(0, tcp(cluster.client(1), cluster.service, ".")).1, priority);
    }
}
