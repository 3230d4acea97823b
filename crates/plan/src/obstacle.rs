//! Why a path is not taken, or not by every client: the cause and the remedy, in the words of the Service's condition.

use std::fmt;
use std::net::IpAddr;

use moorlb_net::Family;
use moorlb_net::rules::Spread;

/// Why one node does not hand a Service's packets to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle<'a> {
    Sctp,
    OutsideCluster,
    NoAgent(&'a str),
    Problem(&'a str, &'a str),
    NoUplink(&'a str),
    NoEthernet(&'a str),
    MissingFamily(&'a str, Family),
    Unsteered(&'a str, &'a str),
    NoEgressHook(&'a str),
    TooManyNodes,
    OtherSubnet,
    SameMac,
    ProbesOff(&'a str),
    Tracked,
    Stateful,
    Filtered,
    /// The node, and the program that runs before MoorLB's there.
    Preceded(&'a str, &'a str),
    Unanswered,
    Probing,
    OldAgent(&'a str),
    NoTunnel(&'a str, &'a str),
    TunnelGap(&'a str, &'a str),
    TunnelPorts(u16, u16),
    NoCommonFamily,
    TunnelKeys,
    /// At this UDP port.
    TunnelBlocked(u16),
    /// For packets of this size.
    Narrow(u32),
    NoFragments,
    /// Only for the clients that `node` routes by another link than `link`.
    RoutedElsewhere {
        node: &'a str,
        link: &'a str,
        client: IpAddr,
    },
    /// Only for the packets that enter by `link`, which is in the same subnet as the node's main one.
    SecondLink {
        node: &'a str,
        link: &'a str,
    },
}

impl fmt::Display for Obstacle<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sctp => f.write_str("SCTP has no direct path"),
            Self::OutsideCluster => f.write_str("the endpoints name no node"),
            Self::NoAgent(node) => write!(f, "no agent on {node} has reported"),
            Self::Problem(node, problem) => write!(f, "{node} has no eBPF steering ({problem})"),
            Self::NoUplink(node) => write!(f, "the agent on {node} steers on no link that has the node's address"),
            Self::NoEthernet(node) => write!(f, "the address of {node} is not on an Ethernet link"),
            Self::MissingFamily(node, family) => write!(f, "{node} has no {family} rules; moorlb doctor says why"),
            Self::Unsteered(node, cause) => write!(f, "on {node} {cause}"),
            Self::NoEgressHook(node) => {
                write!(f, "on {node} the link has an ingress qdisc, and UDP on the node's address needs clsact instead")
            }
            Self::TooManyNodes => write!(f, "its pods are on more than {} nodes", Spread::MAX_NODES),
            Self::OtherSubnet => f.write_str("the nodes are on different subnets"),
            Self::SameMac => f.write_str("the nodes have the same MAC address; give each its own"),
            Self::ProbesOff(node) => write!(f, "the agent on {node} runs with --path-probes=false"),
            Self::Tracked => f.write_str(
                "a bridge between the nodes tracks connections or drops fragments, which breaks direct return for \
                 clients behind that host's NAT; on the host, set net.bridge.bridge-nf-call-iptables and -ip6tables to 0",
            ),
            Self::Stateful => f.write_str(
                "a firewall between the nodes drops connections of which it sees one direction; turn off the \
                 hypervisor's firewall for the nodes, or have it accept ct state invalid",
            ),
            Self::Filtered => f.write_str(
                "the network drops packets with a foreign source address; turn off source checks on the nodes' ports",
            ),
            Self::Preceded(node, program) => write!(
                f,
                "probes go unanswered, and on {node} the tcx program {program} runs before MoorLB's; it must return \
                 TCX_NEXT for packets that are not its own"
            ),
            Self::Unanswered => f.write_str(
                "probes go unanswered; check that both agents run and that the nodes share an Ethernet segment",
            ),
            Self::Probing => f.write_str("the path is still being probed"),
            Self::OldAgent(node) => write!(f, "the agent on {node} is of a release without the tunnel"),
            Self::NoTunnel(node, problem) => write!(f, "{node} has no tunnel ({problem})"),
            Self::TunnelGap(node, cause) => write!(f, "on {node} {cause}"),
            Self::TunnelPorts(one, other) => {
                write!(f, "the agents have the tunnel ports {one} and {other}; give all the same --tunnel-port")
            }
            Self::NoCommonFamily => f.write_str("the nodes have no InternalIPs of one family"),
            Self::TunnelKeys => f.write_str(
                "the agents have different versions of the Secret moorlb-key; see that both reach the API server",
            ),
            Self::TunnelBlocked(port) => {
                write!(f, "the tunnel's probes go unanswered; open UDP/{port} between the nodes' InternalIPs")
            }
            Self::Narrow(mtu) => write!(
                f,
                "the network between the nodes drops packets of {mtu} bytes; lower the MTU of their links to what it \
                 carries"
            ),
            Self::NoFragments => f.write_str(
                "the network between the nodes drops fragments, which the tunnel needs for large datagrams; let them pass",
            ),
            Self::RoutedElsewhere { node, link, client } => write!(
                f,
                "{node} has no route by {link} to some clients, such as {client}; give it the route that the entry \
                 node has"
            ),
            Self::SecondLink { node, link } => write!(
                f,
                "{node} has a second link in the subnet, {link}, on which probes fail; take that link out of the subnet"
            ),
        }
    }
}
