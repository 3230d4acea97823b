//! Runs the real program in the kernel on hand-made frames, one loaded copy for each pretended node.

mod affinity;
mod attachment;
mod flows;
mod memory;
mod packets;
mod probes;
mod reuse;
mod services;
mod wire;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use etherparse::{PacketBuilder, PacketBuilderStep};
use moorlb_net::rules::{BackendGroup, Path, Pod, Route, Share, Spread};
use moorlb_net::{Entrance, Frontend, LOCAL_PRIORITY, Mac, NodeId, Peer, Port, Protocol, UNREAD_PRIORITY};

use super::*;

/// Test runs arrive on the loopback link, whose MAC is all zeros.
const LOOPBACK: u32 = 1;
const ID: ServiceId = ServiceId(1);
const EXPIRY: Duration = Duration::from_secs(900);
const STOLEN: i32 = 4;
const REDIRECT: i32 = 7;

struct Cluster {
    nodes: Vec<Steer>,
    plans: Vec<Plan>,
    service: SocketAddr,
    /// `None` for a floating address.
    home: Option<usize>,
    /// For the next [`Self::tell`].
    affinity: Option<Duration>,
}

#[derive(Clone, Default)]
struct Plan {
    neighbors: Neighbors,
    rules: ServiceRules,
}

/// The nodes that a packet visited, and whether the last one asked for a pod of its own.
#[derive(Debug, PartialEq)]
struct Journey {
    path: Vec<usize>,
    local: bool,
}

impl object::Program {
    fn test(&self, frame: &mut Vec<u8>) -> (i32, u32) {
        self.run(frame).unwrap()
    }
}

impl Journey {
    fn end(&self) -> usize {
        *self.path.last().unwrap()
    }
}

fn id(node: usize) -> NodeId {
    NodeId(100 + 2 * node as u32)
}

fn mac(node: usize) -> Mac {
    Mac([2, 0, 0, 0, 0, node as u8])
}

fn pod(node: usize, number: u32) -> IpAddr {
    IpAddr::from([10, 244, node as u8, number as u8])
}

/// A Service with one port, for TCP and UDP.
fn rules(service: SocketAddr, entrance: Entrance, spread: Spread) -> ServiceRules {
    let route = |protocol| {
        let frontend = Frontend { address: service.ip(), port: Port { protocol, number: service.port() } };
        Route { frontend, further_ports: 0, entrance, group: 0, target_port: 8080 }
    };
    ServiceRules {
        routes: [Protocol::Tcp, Protocol::Udp].map(route).into(),
        groups: vec![BackendGroup { spread: Some(spread), ..BackendGroup::default() }],
        ..ServiceRules::default()
    }
}

impl Cluster {
    fn new(service: &str, home: Option<usize>, pods: &[u32]) -> Self {
        let open = |_| Steer::open(EXPIRY).expect("these tests need root and eBPF");
        let nodes = pods.iter().map(open).collect();
        let plans = vec![Plan::default(); pods.len()];
        let mut cluster = Self { nodes, plans, service: service.parse().unwrap(), home, affinity: None };
        cluster.place(pods);
        cluster
    }

    /// Tells every node how many pods each has.
    fn place(&mut self, pods: &[u32]) {
        (0..pods.len()).for_each(|node| self.tell(node, pods));
    }

    fn tell(&mut self, node: usize, pods: &[u32]) {
        let path = |other| if other == node { Path::Local } else { Path::Direct };
        let shares = pods.iter().enumerate().filter(|(_, pods)| **pods > 0);
        let pods_of = |other: usize| {
            (0..pods[other]).map(move |number| Pod { address: pod(other, number), node: id(other), path: path(other) })
        };
        let spread = Spread {
            shares: shares.map(|(other, &weight)| Share { node: id(other), weight, path: path(other) }).collect(),
            pods: (0..pods.len()).flat_map(pods_of).filter(|_| self.affinity.is_some()).collect(),
            serves: pods[node] > 0,
            relays: true,
            tunnels: false,
        };
        let entrance = match self.home {
            None => Entrance::Floating,
            Some(home) if home == node => Entrance::ThisNode,
            Some(_) => Entrance::OtherNode,
        };
        let peer = |other| Peer { node: id(other), link: LOOPBACK, mac: mac(other), own_mac: mac(node), alive: true };
        let peers = (0..pods.len()).filter(|other| *other != node).map(peer).collect();
        self.plans[node] = Plan {
            neighbors: Neighbors { node: id(node), peers, ..Neighbors::default() },
            rules: ServiceRules { affinity: self.affinity, ..rules(self.service, entrance, spread) },
        };
        self.change(node, |_| {});
    }

    fn change(&mut self, node: usize, change: impl FnOnce(&mut Plan)) {
        let (steer, plan) = (&mut self.nodes[node], &mut self.plans[node]);
        change(plan);
        let changes = RuleChanges::from([(ID, Some(Arc::new(plan.rules.clone())))]);
        assert_eq!(steer.update(&plan.neighbors, &changes).unwrap(), Outcome::default());
        steer.renew().unwrap();
    }

    fn change_spreads(&mut self, node: usize, change: impl Fn(&mut Spread)) {
        self.change(node, |plan| plan.rules.groups.iter_mut().flat_map(|group| &mut group.spread).for_each(change));
    }

    /// Only for a namespace of the test's own.
    fn load(&mut self, node: usize) -> Outcome {
        let Plan { neighbors, rules } = &self.plans[node];
        self.nodes[node].load(neighbors, &Services::from([(ID, Arc::new(rules.clone()))])).unwrap()
    }

    fn send(&self, entry: usize, frame: Vec<u8>) -> Journey {
        let (path, priority) = self.trace(entry, frame);
        Journey { path, local: priority == LOCAL_PRIORITY }
    }

    /// The nodes that a frame visits, and its priority at the last.
    fn trace(&self, entry: usize, mut frame: Vec<u8>) -> (Vec<usize>, u32) {
        let mut path = vec![entry];
        loop {
            let (verdict, priority) = self.nodes[*path.last().unwrap()].programs.ingress.test(&mut frame);
            if verdict != REDIRECT {
                assert_eq!(verdict, -1, "other filters must get their turn");
                return (path, priority);
            }
            if let Ok((header, _)) = etherparse::Ipv4Header::from_slice(&frame[14..]) {
                assert_eq!(header.header_checksum, header.calc_header_checksum());
            }
            path.push(frame[5].into());
            frame[..6].fill(0);
            assert!(path.len() <= 5, "the packet is looping: {path:?}");
        }
    }

    fn client(&self, number: u32) -> SocketAddr {
        let host = (number / 50_000) as u8 + 1;
        let address = match self.service {
            SocketAddr::V4(_) => IpAddr::from([198, 51, 100, host]),
            SocketAddr::V6(_) => IpAddr::from([0x2001, 0xdb8, 9, 0, 0, 0, 0, host.into()]),
        };
        SocketAddr::new(address, 10_000 + (number % 50_000) as u16)
    }

    /// `flags` as tcpdump writes them.
    fn tcp(&self, entry: usize, client: u32, flags: &str) -> Journey {
        self.send(entry, tcp(self.client(client), self.service, flags))
    }

    fn udp(&self, entry: usize, client: u32) -> Journey {
        self.send(entry, udp(self.client(client), self.service, 8))
    }

    /// Opens connections, and returns the node of each.
    fn connect(&self, entry: usize, clients: std::ops::Range<u32>) -> Vec<usize> {
        let connect = |client| {
            let opened = self.tcp(entry, client, "S");
            assert_eq!(self.tcp(entry, client, ".").end(), opened.end());
            opened.end()
        };
        clients.map(connect).collect()
    }

    /// Where the next packet of each of the first connections ends up.
    fn ends(&self, entry: usize, count: u32) -> Vec<usize> {
        (0..count).map(|client| self.tcp(entry, client, ".").end()).collect()
    }
}

fn ip(from: IpAddr, to: IpAddr) -> PacketBuilderStep<etherparse::IpHeaders> {
    let ethernet = PacketBuilder::ethernet2([2, 0, 0, 0, 9, 9], [0; 6]);
    match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), 64),
        _ => panic!("mixed families"),
    }
}

fn tcp(from: SocketAddr, to: SocketAddr, flags: &str) -> Vec<u8> {
    segment(from, to, flags, 1, 0)
}

fn segment(from: SocketAddr, to: SocketAddr, flags: &str, sequence: u32, acknowledged: u32) -> Vec<u8> {
    let mut header = etherparse::TcpHeader::new(from.port(), to.port(), sequence, 1000);
    header.acknowledgment_number = acknowledged;
    [header.syn, header.fin, header.rst, header.ack] = ['S', 'F', 'R', '.'].map(|flag| flags.contains(flag));
    let mut frame = Vec::new();
    ip(from.ip(), to.ip()).tcp_header(header).write(&mut frame, &[]).unwrap();
    frame
}

fn udp(from: SocketAddr, to: SocketAddr, length: usize) -> Vec<u8> {
    let mut frame = Vec::new();
    ip(from.ip(), to.ip()).udp(from.port(), to.port()).write(&mut frame, &vec![0; length]).unwrap();
    frame
}

const BOTH_FAMILIES: [&str; 2] = ["192.0.2.80:80", "[2001:db8::80]:80"];
