//! What an agent reports about its steer stage.

use std::collections::BTreeSet;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::node_set::NodeSet;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SteerReport {
    /// Why this node can neither hand packets over nor be handed them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// The agent may send no probes, so no direct path leads to or from this node.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub probes_off: bool,
    /// The links on which it steers. The one with the node's address comes first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<Uplink>,
    /// Its end of the tunnel.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tunnel: Option<TunnelReport>,
    /// Services that this node cannot steer although it steers others.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unsteered: Vec<Unsteered>,
    /// What clients have sent in through this node, for its busiest Services.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub traffic: Vec<ServiceTraffic>,
}

impl SteerReport {
    pub fn node_sets(&mut self) -> impl Iterator<Item = &mut NodeSet> {
        let reaches = self.links.iter_mut().flat_map(|link| [&mut link.ipv4, &mut link.ipv6]);
        let direct = reaches.flat_map(|Reach { direct, tracked, stateful, filtered, unanswered, .. }| {
            [direct, tracked, stateful, filtered, unanswered]
        });
        direct.chain(self.tunnel.iter_mut().flat_map(
            |TunnelReport { working, no_fragments, narrow, unanswered, .. }| {
                [working, no_fragments, narrow, unanswered]
            },
        ))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Uplink {
    pub name: String,
    /// Empty on a link without Ethernet.
    pub mac: String,
    /// On a bond: the other MACs of its ports, which it may send from or change to.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub port_macs: Vec<String>,
    /// With their prefix lengths.
    pub addresses: Vec<String>,
    /// Why the eBPF program is not on this link.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// The link has an ingress qdisc, so UDP on the node's own address is not handed to other nodes.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub no_egress_hook: bool,
    /// The name of a tcx program that gets the link's packets before MoorLB's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preceded_by: Option<String>,
    pub ipv4: Reach,
    pub ipv6: Reach,
}

/// What is known of one family on a link. Only the nodes to which a Service needs the direct path are probed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Reach {
    /// No other link has the node's default route.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub replies_here: bool,
    /// Replies from pool addresses leave by this link, wherever the default route is.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub return_path: bool,
    /// A client that another node has handed over on this link, and to which this node has no route by it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub routed_elsewhere: Option<IpAddr>,
    /// Direct return works.
    #[serde(skip_serializing_if = "NodeSet::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub direct: NodeSet,
    /// Handshakes pass, but through a connection tracker.
    #[serde(skip_serializing_if = "NodeSet::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub tracked: NodeSet,
    /// A firewall drops connections of which it sees one direction.
    #[serde(skip_serializing_if = "NodeSet::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub stateful: NodeSet,
    /// Only packets with their sender's own source address get through.
    #[serde(skip_serializing_if = "NodeSet::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub filtered: NodeSet,
    /// No probe is answered.
    #[serde(skip_serializing_if = "NodeSet::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub unanswered: NodeSet,
}

/// Only the nodes to which a Service needs the tunnel are probed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TunnelReport {
    /// Why the node has no tunnel.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// In UDP.
    pub port: u16,
    /// Names the version of the cluster's secret that its key is made from.
    pub key_id: String,
    /// The least of its main links'.
    pub mtu: u32,
    /// What the tunnel cannot carry on this node.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gaps: Vec<TunnelGap>,
    /// The tunnel to these nodes works.
    #[serde(skip_serializing_if = "NodeSet::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub working: NodeSet,
    /// A packet that must be fragmented to fit is lost.
    #[serde(skip_serializing_if = "NodeSet::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub no_fragments: NodeSet,
    /// Only small packets get through.
    #[serde(skip_serializing_if = "NodeSet::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub narrow: NodeSet,
    /// No probe is answered.
    #[serde(skip_serializing_if = "NodeSet::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub unanswered: NodeSet,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TunnelGap {
    /// IPv4 or IPv6.
    pub family: String,
    /// Link if the tunnel's link cannot route that family at all, else what the firewall keeps from: Pods or HostPods.
    pub scope: String,
    pub cause: String,
}

impl TunnelGap {
    pub const LINK: &str = "Link";
    pub const PODS: &str = "Pods";
    pub const HOST_PODS: &str = "HostPods";
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Unsteered {
    pub cause: String,
    /// Each as namespace/name.
    #[schemars(with = "Vec<String>")]
    pub services: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ServiceTraffic {
    /// namespace/name.
    pub service: String,
    #[schemars(with = "i64")]
    pub connections: u64,
    #[schemars(with = "i64")]
    pub packets: u64,
    #[schemars(with = "i64")]
    pub bytes: u64,
}
