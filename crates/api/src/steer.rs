//! What an agent reports about its steer stage.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SteerReport {
    /// Why this node can neither hand packets over nor be handed them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// The links on which it steers. The one with the node's address comes first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<Uplink>,
    /// Services that this node cannot steer although it steers others.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unsteered: Vec<Unsteered>,
    /// What clients have sent in through this node, for its busiest Services.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub traffic: Vec<ServiceTraffic>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Uplink {
    pub name: String,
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
    pub ipv4: Reach,
    pub ipv6: Reach,
}

/// What probing has shown about the other nodes on a link.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Reach {
    /// Direct return works.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub direct: BTreeSet<String>,
    /// Only packets with their sender's own source address get through.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub filtered: BTreeSet<String>,
    /// No probe is answered.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub unanswered: BTreeSet<String>,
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
