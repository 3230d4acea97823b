//! What the eBPF program and the plan both speak of: neighbours, and the marks on a packet.

use crate::{Mac, stable_hash};

/// The packet priority by which the steer stage asks the deliver stage for a pod on this node.
pub const LOCAL_PRIORITY: u32 = 0x4d4c_0000;
/// The packet priority by which it says that it could not find the packet's ports.
pub const UNREAD_PRIORITY: u32 = 0x4d4c_0001;
/// The packet priority of a TCP segment without SYN that it has seen and keeps here, unless that is [`LOCAL_PRIORITY`].
pub const KEPT_PRIORITY: u32 = 0x4d4c_0010;

/// Another node, as a neighbour on one link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub node: NodeId,
    pub link: u32,
    pub mac: Mac,
    pub own_mac: Mac,
    /// A peer that is not alive gets no new flows.
    pub alive: bool,
}

/// Where packets for an address enter the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entrance {
    /// A pool address: at any node.
    Floating,
    ThisNode,
    OtherNode,
}

/// A node's name as the steering program knows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub u32);

impl NodeId {
    pub fn of(name: &str) -> Self {
        // The program gives the lowest numbers other meanings.
        Self((stable_hash(&[name.as_bytes()]) as u32).max(16))
    }

    /// Stands for the tunnel to this node.
    pub fn by_tunnel(self) -> Self {
        Self(self.0 ^ 1)
    }
}
