//! What probes and real traffic can show about the direct path and the tunnel to another node.

use std::collections::BTreeMap;
use std::net::IpAddr;

use crate::{Family, NodeId, Peer, tunnel};

/// This node and one other, on one link and in one family.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PathId {
    pub link: String,
    pub family: Family,
    pub node: String,
}

/// The same, as the eBPF program knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hop {
    pub link: u32,
    pub family: Family,
    pub node: NodeId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// Direct server return works.
    Direct,
    /// Handshakes pass, but through a connection tracker. That breaks the connections that it has translated.
    Tracked,
    /// A firewall drops connections of which it sees one direction.
    Stateful,
    /// Only packets with their sender's own source address get through.
    Filtered,
    /// The tunnel works.
    Tunnel,
    /// It does, but a packet that must be fragmented to fit is lost.
    NoFragments,
    /// Only small packets get through it.
    Narrow,
    /// No probe is answered.
    Unanswered,
}

pub type Verdicts = BTreeMap<PathId, Verdict>;

/// The paths to keep a verdict on. One without ends is not probed, and keeps the verdict that it has.
pub type ProbeTargets = BTreeMap<PathId, Option<PathEnds>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathEnds {
    Direct(DirectEnds),
    Tunnel(TunnelEnds),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DirectEnds {
    pub peer: Peer,
    pub own_address: IpAddr,
    pub peer_address: IpAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TunnelEnds {
    pub node: NodeId,
    pub address: IpAddr,
    /// The sizes of a packet that just fits, and of one as large as they come.
    pub full: u32,
    pub oversize: u32,
}

/// A test of whether one kind of packet reaches a peer, and whether the peer's answer comes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    pub path: PathEnds,
    pub part: Part,
    /// Differs from try to try, so that a firewall takes each for a new connection.
    pub serial: u16,
}

/// From `Datagram` to `Fragment`, they and their answers have a source address that is not their sender's, as
/// in direct return.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    /// The control: a datagram between the nodes' own addresses.
    Plain,
    Datagram,
    /// Answered by a SYN-ACK.
    Syn,
    /// A SYN and its ACK with no SYN-ACK between them, which is all that passes an entry node.
    Ack,
    /// A first fragment alone. A connection tracker keeps it, to wait for the rest.
    Fragment,
    /// By the tunnel, as large as a TCP segment gets there.
    Full,
    /// By the tunnel, and too large to be wrapped whole.
    Oversize,
}

/// What real traffic has done on one hop since the last reading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Seen {
    /// TCP connections handed to the peer.
    pub opened: u32,
    /// Those whose client has gone on from its SYN.
    pub completed: u32,
    pub udp_flows: u32,
    /// TCP connections that the peer has handed here, and whose replies leave by the same link.
    pub taken: Clients,
    /// TCP connections and UDP datagrams that it has handed here, and whose replies would not.
    pub strayed: Clients,
    /// Replies have been due to the peer by the tunnel.
    pub replied: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Clients {
    pub count: u32,
    pub last: Option<IpAddr>,
}

impl Verdict {
    /// From the best to the worst.
    pub const OF_DIRECT: [Self; 5] = [Self::Direct, Self::Tracked, Self::Stateful, Self::Filtered, Self::Unanswered];
    pub const OF_TUNNEL: [Self; 4] = [Self::Tunnel, Self::NoFragments, Self::Narrow, Self::Unanswered];

    /// Whether every part of a check has passed.
    pub fn is_flawless(self) -> bool {
        matches!(self, Self::Direct | Self::Tunnel)
    }

    /// Whether the probes show that TCP gets through.
    pub fn carries_handshakes(self) -> bool {
        self.is_flawless() || matches!(self, Self::Tracked | Self::NoFragments)
    }
}

impl PathId {
    pub fn by_tunnel(node: &str) -> Self {
        Self { link: tunnel::LINK.to_owned(), family: tunnel::FAMILY, node: node.to_owned() }
    }

    pub fn is_tunnel(&self) -> bool {
        self.link == tunnel::LINK
    }
}

impl Hop {
    pub fn by_tunnel(node: NodeId) -> Self {
        Self { link: tunnel::INDEX, family: tunnel::FAMILY, node }
    }
}

impl PathEnds {
    pub fn hop(&self) -> Hop {
        match *self {
            Self::Direct(DirectEnds { peer, own_address, .. }) => {
                Hop { link: peer.link, family: Family::of(own_address), node: peer.node }
            }
            Self::Tunnel(ends) => Hop::by_tunnel(ends.node),
        }
    }
}

/// How fit a node is to hold a VIP, by its own account. Lower is better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fitness {
    #[default]
    Fit,
    /// Its agent has lost the API server, so its plan may be out of date.
    OutOfTouch,
    /// Its kernel does not take the rules.
    CannotForward,
}
