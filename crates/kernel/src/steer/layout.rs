//! The maps' keys and values, as `bpf/maps.h` declares them. None has padding, on any architecture.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::{IpNet, Ipv4Subnets};
use moorlb_net::rules::Route;
use moorlb_net::{Frontend, affinity, mix};

pub(super) const TICK_SHIFT: u32 = 27;

pub(super) const LOCAL: u32 = 1;
pub(super) const NAT: u32 = 2;

pub(super) const AFFINITY: u32 = 1;
pub(super) const FLOATING: u32 = 2;
pub(super) const OWN: u32 = 4;
pub(super) const SERVES: u32 = 8;
pub(super) const RELAYS: u32 = 16;
pub(super) const TUNNELS: u32 = 32;
pub(super) const POD_SET_SHIFT: u32 = 8;

pub(super) const ALIVE: u32 = 1;
pub(super) const NO_EGRESS_HOOK: u32 = 2;
/// These three are for IPv4, and the next bit for IPv6.
pub(super) const BROKEN: u32 = 4;
pub(super) const SYMMETRIC: u32 = 16;
pub(super) const MARKED: u32 = 64;
pub(super) const TUNNELLED: u32 = 256;

/// The state of a flow, from `bpf/memory.h`.
pub(super) const CLOSED: u32 = 2;
/// The bits of a state that hold sequence numbers.
pub(super) const POSITION: u32 = 0xffff << 14;

pub(super) const GENERATIONS: usize = 8;
pub(super) const BUCKETS: usize = 3001;
pub(super) const MEMBERS: usize = 256;
pub(super) const POD_BUCKETS: usize = affinity::BUCKETS as usize;
pub(super) const ROWS: usize = 16_384;
pub(super) const WAYS: usize = 16;

macro_rules! plain_data {
    ($($(#[$doc:meta])* struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        #[repr(C)]
        pub(super) struct $name { $(pub(super) $field: $type),* }

        const _: () = assert!(size_of::<$name>() == 0 $(+ size_of::<$type>())*);

        #[expect(unsafe_code, reason = "aya copies map entries as bytes")]
        // SAFETY: the fields are made of integers, so every bit pattern is valid, and the assertion rules out padding.
        unsafe impl aya::Pod for $name {}
    )*};
}

plain_data! {
    struct Settings { seed: u64, renewed: i64, expiry: i64 }
    struct FrontendKey { address: [u8; 16], port: [u8; 2], protocol: u8, zero: [u8; 5] }
    struct BlockKey { bits: u32, address: [u8; 16], zero: u8, protocol: u8, port: [u8; 2] }
    struct FrontendValue { choices: [u64; GENERATIONS], service: u64, ranges: u32, flags: u32 }
    struct Table { members: [u32; MEMBERS], buckets: [u8; BUCKETS], zero: [u8; 3] }
    struct PodSet { all: [u32; POD_BUCKETS], local: [u32; POD_BUCKETS], timeout: u32 }
    struct PodKey { set: u64, pod: u32, zero: u32 }
    struct PodValue { node: u32, priority: u32 }
    struct Flow { node: u32, state: u32 }
    struct Row { tags: [u32; WAYS], until: [u32; WAYS], flows: [Flow; WAYS] }
    struct RangeKey { bits: u32, ranges: u32, address: [u8; 16] }
    struct PeerKey { link: u32, node: u32 }
    struct PeerValue { mac: [u8; 6], own_mac: [u8; 6], flags: u32 }
    struct SenderKey { mac: [u8; 6], zero: [u8; 2] }
    struct AnswerKey { link: u32, node: u32, probe: u32 }
    struct HopKey { link: u32, node: u32, is_ipv6: u32 }
    struct SeenValue { counts: [u32; 6], taken: [u8; 16], strayed: [u8; 16] }
    struct Counts { packets: u64, bytes: u64, connections: u64 }
    struct TunnelSettings {
        key: [u8; 8], former_key: [u8; 8], former_until: u32, link: u32, splitter: u32, node: u32, mark: u32,
        port: [u8; 2], has_raw_links: u8, has_exits: u8, is_asked: u32, is_routed: u32, addresses: [[u8; 16]; 2],
    }
    struct End { address: [u8; 16], key: [u8; 8], room: u32, replies_via: u32, replied: u32, zero: u32 }
    struct Exit { link: u32, family: u32, address: [u8; 16] }
    struct LinkValue { bridge: u32, mac: [u8; 6], zero: [u8; 2] }
}

impl From<&Frontend> for FrontendKey {
    fn from(frontend: &Frontend) -> Self {
        Self {
            address: mapped(frontend.address),
            port: frontend.port.number.to_be_bytes(),
            protocol: frontend.port.protocol.number(),
            zero: [0; 5],
        }
    }
}

impl BlockKey {
    /// The fewest aligned blocks that cover a route's ports: 30 at most, and none for a single port.
    pub(super) fn all_of(route: &Route) -> impl Iterator<Item = Self> + use<> {
        let FrontendKey { address, protocol, .. } = (&route.frontend).into();
        let [first, last] = [route.ports().first, route.ports().last].map(|port| Ipv4Addr::from_bits(port.into()));
        let blocks = route.is_range().then(|| Ipv4Subnets::new(first, last, 0)).into_iter().flatten();
        blocks.map(move |block| {
            let [_, _, port @ ..] = block.addr().octets();
            Self { bits: 128 + u32::from(block.prefix_len()), address, zero: 0, protocol, port }
        })
    }
}

impl FrontendValue {
    /// The key of its set of pods, if it has one.
    pub(super) fn pod_set(&self) -> Option<u64> {
        let version = self.flags >> POD_SET_SHIFT;
        (version != 0).then(|| pod_set_key(self.service, version))
    }
}

pub(super) fn pod_set_key(service: u64, version: u32) -> u64 {
    mix(service) ^ u64::from(version)
}

impl RangeKey {
    pub(super) fn new(ranges: u32, range: &IpNet) -> Self {
        let host_bits = range.max_prefix_len() - range.prefix_len();
        Self { bits: 32 + 128 - u32::from(host_bits), ranges, address: mapped(range.network()) }
    }
}

/// Whether one of a frontend's choices names a table, and not the one place for all flows.
pub(super) fn is_table(choice: u64) -> bool {
    choice >> 32 != 0
}

pub(super) fn mapped(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
        IpAddr::V6(v6) => v6.octets(),
    }
}
