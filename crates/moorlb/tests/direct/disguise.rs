//! Nothing that a client can put in its packets makes the pod take it for a node.

use std::io::Read;
use std::net::UdpSocket;

use etherparse::{IpFragOffset, IpNumber, Ipv4Header, Ipv6FragmentHeader, Ipv6Header, PacketBuilder};
use socket2::{Domain, Protocol, Socket, Type};

use super::*;

/// The sender writes the IP header.
const IPPROTO_RAW: i32 = 255;
const OPTIONS: IpNumber = IpNumber::IPV6_DESTINATION_OPTIONS;

/// The addresses of a node that hands a Service's packets to its one pod.
fn entry(lab: &Lab) -> [SocketAddr; 2] {
    let pods = pods(lab, "web", &[lab.node(1)]);
    reaches(lab, &direct(&service(lab, "web", "nodes").apply(), 6), &pods);
    lab.node(0).addresses().both().map(|address| (address, PORT).into())
}

fn socket(lab: &Lab, target: SocketAddr, kind: Type, protocol: Option<Protocol>) -> Socket {
    let socket = lab.client().enter(|| Socket::new(Domain::for_address(target), kind, protocol)).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket
}

pub(super) fn no_ttl_hides_the_client(lab: &Lab) {
    for target in entry(lab) {
        // Three is the least that takes a packet through two nodes.
        for (ttl, kind) in (3..=9).flat_map(|ttl| [(ttl, Type::STREAM), (ttl, Type::DGRAM)]) {
            let (mut socket, mut reply) = (socket(lab, target, kind, None), [0; 256]);
            if target.is_ipv4() { socket.set_ttl_v4(ttl) } else { socket.set_unicast_hops_v6(ttl) }.unwrap();
            socket.connect_timeout(&target.into(), TIMEOUT).unwrap();
            socket.send(b"x").unwrap();
            let length = socket.read(&mut reply).unwrap();
            let seen = Answer::parse(&reply[..length]).unwrap().0.client;
            assert_eq!(seen, lab.client_addresses().like(target.ip()), "TTL {ttl}, {kind:?}");
        }
    }
}

pub(super) fn no_order_of_fragments_hides_the_client(lab: &Lab) {
    let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
    let payload: Vec<u8> = (0..3000).map(|index| (index % 251) as u8).collect();
    for target in entry(lab) {
        let client = lab.client_addresses().like(target.ip());
        let raw = socket(lab, target, Type::RAW, Some(IPPROTO_RAW.into()));
        for (id, order) in (1..).zip(orders) {
            let listener = UdpSocket::from(socket(lab, target, Type::DGRAM, None));
            listener.connect(target).unwrap();
            let parts = fragments(listener.local_addr().unwrap(), target, &payload, id);
            for index in order {
                raw.send_to(&parts[index], &SocketAddr::new(target.ip(), 0).into()).unwrap();
            }
            let mut reply = [0; 4096];
            let length = listener.recv(&mut reply).unwrap_or_else(|error| panic!("{order:?} to {target}: {error}"));
            let (answer, echoed) = Answer::parse(&reply[..length]).unwrap();
            assert_eq!((answer.client, echoed == payload), (client, true), "{order:?} to {target}");
        }
    }
}

pub(super) fn a_long_chain_of_headers_does_not_hide_the_client(lab: &Lab) {
    let [_, target] = entry(lab);
    let raw = socket(lab, target, Type::RAW, Some(IPPROTO_RAW.into()));
    let seen_behind = |headers: usize, timeout| {
        let listener = UdpSocket::from(socket(lab, target, Type::DGRAM, None));
        listener.connect(target).unwrap();
        listener.set_read_timeout(Some(timeout)).unwrap();
        let whole = datagram(listener.local_addr().unwrap(), target, b"x");
        let (mut ip, udp) = Ipv6Header::from_slice(&whole).unwrap();
        let padding = |left| [if left == 0 { IpNumber::UDP.0 } else { OPTIONS.0 }, 0, 1, 4, 0, 0, 0, 0];
        let chain: Vec<_> = (0..headers).rev().flat_map(padding).collect();
        (ip.next_header, ip.payload_length) = (OPTIONS, (chain.len() + udp.len()) as u16);
        raw.send_to(&[&ip.to_bytes(), &chain[..], udp].concat(), &SocketAddr::new(target.ip(), 0).into()).unwrap();
        let mut reply = [0; 256];
        listener.recv(&mut reply).ok().map(|length| Answer::parse(&reply[..length]).unwrap().0.client)
    };
    assert_eq!(seen_behind(1, TIMEOUT), Some(lab.client_addresses().v6));
    assert_eq!(seen_behind(4, Duration::from_secs(1)), None);
}

/// With its IP header.
fn datagram(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    let builder = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), 64),
        _ => panic!("mixed families"),
    };
    let mut whole = Vec::new();
    builder.udp(from.port(), to.port()).write(&mut whole, payload).unwrap();
    whole
}

/// A UDP datagram as three IP packets.
fn fragments(from: SocketAddr, to: SocketAddr, payload: &[u8], id: u16) -> Vec<Vec<u8>> {
    const SIZE: usize = 1200;
    let whole = datagram(from, to, payload);
    let datagram = &whole[if from.is_ipv4() { Ipv4Header::MIN_LEN } else { Ipv6Header::LEN }..];
    let fragment = |(index, part): (usize, &[u8])| {
        let offset = IpFragOffset::try_new((index * SIZE / 8) as u16).unwrap();
        let more = (index + 1) * SIZE < datagram.len();
        if let Ok((mut ip, _)) = Ipv4Header::from_slice(&whole) {
            // The kernel fills in the length and the checksum.
            (ip.identification, ip.dont_fragment, ip.more_fragments, ip.fragment_offset) = (id, false, more, offset);
            return [&ip.to_bytes(), part].concat();
        }
        let (mut ip, _) = Ipv6Header::from_slice(&whole).unwrap();
        (ip.next_header, ip.payload_length) = (IpNumber::IPV6_FRAGMENTATION_HEADER, 8 + part.len() as u16);
        [&ip.to_bytes()[..], &Ipv6FragmentHeader::new(IpNumber::UDP, offset, more, id.into()).to_bytes(), part].concat()
    };
    datagram.chunks(SIZE).enumerate().map(fragment).collect()
}
