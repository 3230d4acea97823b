//! Layer 2: a pool's `l2` announcement, and what an agent reports about it.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Selector;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct L2Announcement {
    /// Only nodes that match one of these hold addresses.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub node_selectors: Vec<Selector>,
    /// Among those, a new holder is the node whose matching entries weigh most.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub preferred_node_selectors: Vec<PreferredNodes>,
    /// Announces only the addresses of Services that match one of these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub service_selectors: Vec<Selector>,
    /// Names of the links to announce on. The default is the link whose subnet has the address, else the node
    /// address's link.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub interfaces: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PreferredNodes {
    #[schemars(range(min = 1, max = 100))]
    pub weight: u8,
    pub preference: Selector,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct L2Report {
    /// The addresses that this node answers for.
    pub holdings: Vec<Holding>,
    /// Pool addresses that some other host answers for.
    pub conflicts: Vec<Conflict>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Holding {
    pub address: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Conflict {
    pub address: IpAddr,
    pub mac: String,
}
