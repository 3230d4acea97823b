//! Builds the probes that `bpf/probe.h` answers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::PacketBuilder;
use moorlb_net::Probe;

use super::layout::AnswerKey;

const PORT: u16 = 9;
/// From the ranges for benchmarking (RFC 2544, RFC 5180), which no host has.
const STRANGER_V4: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 254);
const STRANGER_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 0xfffe);

/// A foreign probe is addressed like a client's packet to this node, so its answer is like a direct reply.
pub(super) fn frame(probe: &Probe) -> Option<Vec<u8>> {
    let ethernet = PacketBuilder::ethernet2(probe.peer.own_mac.0, probe.peer.mac.0);
    let ip = match (probe.own_address, probe.peer_address) {
        (IpAddr::V4(own), _) if probe.foreign => ethernet.ipv4(STRANGER_V4.octets(), own.octets(), 1),
        (IpAddr::V6(own), _) if probe.foreign => ethernet.ipv6(STRANGER_V6.octets(), own.octets(), 1),
        (IpAddr::V4(own), IpAddr::V4(peer)) => ethernet.ipv4(own.octets(), peer.octets(), 1),
        (IpAddr::V6(own), IpAddr::V6(peer)) => ethernet.ipv6(own.octets(), peer.octets(), 1),
        _ => return None,
    };
    let payload = [&b"MOORLB\0\x01"[..], &[0, 1, 0, 0, kind(probe), 0, 0, 0]].concat();
    let mut frame = Vec::new();
    ip.udp(PORT, PORT).write(&mut frame, &payload).ok()?;
    Some(frame)
}

pub(super) fn answer(probe: &Probe) -> AnswerKey {
    AnswerKey { link: probe.peer.link, node: probe.peer.node.0, probe: kind(probe).into() }
}

fn kind(probe: &Probe) -> u8 {
    u8::from(probe.foreign) | u8::from(probe.own_address.is_ipv6()) << 1
}
