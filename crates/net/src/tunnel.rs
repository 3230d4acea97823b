//! The tunnel between nodes: its link, its keys, and what the kernel must know of its ends.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use hmac::{Hmac, Mac as _};
use sha2::Sha256;

use crate::mark::Mark;
use crate::{Family, NodeId};

/// The VXLAN link.
pub const LINK: &str = "moorlb0";
/// Makes pieces of what is too large for an IPv6 peer. Only nodes with such a peer have it.
pub const SPLITTER: &str = "moorlb1";
/// Stands for the link's index, which only the kernel knows.
pub const INDEX: u32 = 0;
/// There is one path to each peer, whatever it carries. It is filed under this family.
pub const FAMILY: Family = Family::V4;
/// Next to the ports of MoorLB's metrics. No CNI or VPN has it as its default.
pub const DEFAULT_PORT: u16 = 7475;

/// The cluster's secret.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(Arc<[u8]>);

/// What a packet must carry for one node to take it out of the tunnel.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Key(pub [u8; 8]);

/// This node's end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tunnel {
    pub port: u16,
    /// Has a packet routed as the tunnel's.
    pub mark: Mark,
    pub key: Key,
    /// Where the peers send to.
    pub addresses: Vec<IpAddr>,
    /// Of the largest reply that every entry node can send on.
    pub mtu: u32,
    pub peers: Vec<TunnelPeer>,
    /// Some peer has no other way here, so replies are routed before any asks.
    pub is_expected: bool,
    /// The link and the router for replies from the pool addresses that have a return path.
    pub exits: BTreeMap<IpAddr, (u32, IpAddr)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TunnelPeer {
    pub node: NodeId,
    pub address: IpAddr,
    pub key: Key,
    /// For a packet that is to arrive in one piece.
    pub room: u32,
    pub alive: bool,
    /// Probes have got there.
    pub proven: bool,
    /// Who sends on the replies to the flows that have entered at this peer: itself, or another while it is dead.
    /// `None` is this node.
    pub replies_via: Option<NodeId>,
}

/// How much of a packet is left for the client's, between two addresses of this family.
pub fn room(mtu: u32, outer: Family) -> u32 {
    mtu.saturating_sub(if outer == Family::V4 { 50 } else { 70 })
}

impl Secret {
    pub fn new(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Tells two secrets apart, and may be shown to anyone.
    pub fn id(&self) -> String {
        format!("{:016x}", u64::from_be_bytes(self.derive("moorlb tunnel id", "")))
    }

    pub fn key_of(&self, node: &str) -> Key {
        Key(self.derive("moorlb tunnel key", node))
    }

    /// Every release must derive the same. No heartbeat begins like these purposes, so no signature is a key.
    fn derive(&self, purpose: &str, name: &str) -> [u8; 8] {
        let hmac = Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes keys of any length");
        let digest = hmac.chain_update(purpose).chain_update([0]).chain_update(name).finalize().into_bytes();
        std::array::from_fn(|position| digest[position])
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Secret({})", self.id())
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The values are from Python's `hmac`.
    #[test]
    fn each_node_has_a_key_of_its_own_which_no_release_may_change() {
        let secret = Secret::new(b"0123456789abcdef");
        assert_eq!(u64::from_be_bytes(secret.key_of("node1").0), 0x1828_9572_22eb_5f76);
        assert_eq!(secret.id(), "d3e6cba46a0fbe00");
        assert_ne!(secret.key_of("node1"), secret.key_of("node2"));
        assert_ne!(secret.key_of("node1"), Secret::new(b"0123456789abcdeg").key_of("node1"));
    }
}
