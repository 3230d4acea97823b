//! Builds the probes that `bpf/probe.h` and `bpf/tunnel.h` answer.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::{EtherType, Ethernet2Header, IpFragOffset, IpHeaders, IpNumber, Ipv4Header, Ipv6Extensions};
use etherparse::{Ipv6FragmentHeader, Ipv6Header, PacketBuilder, PacketBuilderStep};
use moorlb_net::health::{DirectEnds, Hop, Part, PathEnds, Probe, TunnelEnds};
use moorlb_net::{Family, NodeId, tunnel};

use super::layout::AnswerKey;

const PORT: u16 = 9;
const FIRST_CLIENT_PORT: u16 = 0x8000;
/// From the ranges for benchmarking (RFC 2544, RFC 5180), which no host has.
const STRANGER_V4: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 254);
const STRANGER_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 0xfffe);
/// No router passes a probe on.
const TTL: u8 = 1;
const SEQUENCE: u32 = 1000;
const WINDOW: u16 = 1000;
/// In an answer's kind.
const NO_HANDSHAKES: u32 = 16;

/// The EtherType of the tunnel's probes.
const BY_TUNNEL: u16 = 0x88b5;

/// A probe of the direct path.
#[derive(Clone, Copy)]
struct Direct {
    path: DirectEnds,
    part: Part,
    serial: u16,
}

/// The EtherType, and the frames to send in their order. `own` is this node.
pub(super) fn frames(&Probe { path, part, serial }: &Probe, own: NodeId) -> (u16, Vec<Vec<u8>>) {
    let path = match path {
        PathEnds::Direct(path) => path,
        PathEnds::Tunnel(ends) => return (BY_TUNNEL, vec![by_tunnel(ends, part, own)]),
    };
    let (probe, port) = (&Direct { path, part, serial }, FIRST_CLIENT_PORT | serial << 1);
    let frames = match part {
        Part::Syn => vec![segment(probe, port, true)],
        Part::Ack => vec![segment(probe, port | 1, true), segment(probe, port | 1, false)],
        _ => vec![datagram(probe)],
    };
    (ether_type(&path).0, frames.into_iter().flatten().collect())
}

pub(super) fn is_answered(&Probe { path, part, .. }: &Probe, answers: &BTreeSet<AnswerKey>) -> bool {
    let Hop { link, node, family } = path.hop();
    let has = |probe| answers.contains(&AnswerKey { link, node: node.0, probe });
    // A program of format version 1 answers only datagrams, and its answer shows that.
    let judged_by = if matches!(part, Part::Syn | Part::Ack) { Part::Datagram } else { part };
    has(kind(part, family).into()) || has(u32::from(kind(judged_by, family)) | NO_HANDSHAKES)
}

fn kind(part: Part, family: Family) -> u8 {
    let part = match part {
        Part::Plain => 0,
        Part::Datagram => 1,
        Part::Fragment => 5,
        Part::Syn => 8,
        Part::Ack => 12,
        Part::Full => 32,
        Part::Oversize => 64,
    };
    part | u8::from(family == Family::V6) << 1
}

/// `struct order`, then `struct tunnel_probe` and padding.
fn by_tunnel(ends: TunnelEnds, part: Part, own: NodeId) -> Vec<u8> {
    let ids = [ends.node.0.to_ne_bytes(), own.0.to_ne_bytes()].concat();
    let mut frame = [&b"MOOR"[..], &ids, &BY_TUNNEL.to_be_bytes(), &[kind(part, tunnel::FAMILY)]].concat();
    let size = match part {
        Part::Full => ends.full,
        Part::Oversize => ends.oversize,
        _ => 64,
    };
    frame.resize(Ethernet2Header::LEN + size as usize, 0);
    frame
}

fn datagram(probe: &Direct) -> Option<Vec<u8>> {
    let kind = kind(probe.part, Family::of(probe.path.own_address));
    let payload = [&b"MOORLB\0\x01"[..], &[0, 1, 0, 0, kind, 0, 0, 1]].concat();
    let mut frame = ethernet(probe);
    ip(probe)?.udp(PORT, PORT).write(&mut frame, &payload).ok()?;
    Some(frame)
}

fn segment(probe: &Direct, port: u16, is_syn: bool) -> Option<Vec<u8>> {
    let tcp = ip(probe)?.tcp(port, PORT, SEQUENCE + u32::from(!is_syn), WINDOW);
    let mut frame = ethernet(probe);
    if is_syn { tcp.syn() } else { tcp.ack(1) }.write(&mut frame, &[]).ok()?;
    Some(frame)
}

fn ether_type(path: &DirectEnds) -> EtherType {
    if path.own_address.is_ipv4() { EtherType::IPV4 } else { EtherType::IPV6 }
}

fn ethernet(Direct { path, .. }: &Direct) -> Vec<u8> {
    let ether_type = ether_type(path);
    Ethernet2Header { source: path.peer.own_mac.0, destination: path.peer.mac.0, ether_type }.to_bytes().into()
}

/// All but the plain probe are addressed like a client's packet to this node, so their answers are like direct replies.
fn ip(&Direct { path, part, serial }: &Direct) -> Option<PacketBuilderStep<IpHeaders>> {
    let addresses = match path.own_address {
        own if part == Part::Plain => (own, path.peer_address),
        own @ IpAddr::V4(_) => (STRANGER_V4.into(), own),
        own @ IpAddr::V6(_) => (STRANGER_V6.into(), own),
    };
    let is_fragment = part == Part::Fragment;
    Some(PacketBuilder::ip(match addresses {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let mut header = Ipv4Header::new(0, TTL, IpNumber::UDP, from.octets(), to.octets()).ok()?;
            (header.identification, header.more_fragments, header.dont_fragment) = (serial, is_fragment, !is_fragment);
            IpHeaders::Ipv4(header, Default::default())
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let header =
                Ipv6Header { hop_limit: TTL, source: from.octets(), destination: to.octets(), ..Ipv6Header::default() };
            let fragment = Ipv6FragmentHeader::new(IpNumber::UDP, IpFragOffset::ZERO, true, serial.into());
            IpHeaders::Ipv6(header, Ipv6Extensions { fragment: is_fragment.then_some(fragment), ..Default::default() })
        }
        _ => return None,
    }))
}
