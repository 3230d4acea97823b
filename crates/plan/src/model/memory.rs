//! Who has had each pool address, stored as one entry for each in the ConfigMap `moorlb-addresses`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use moorlb_net::Mac;
use serde::{Deserialize, Serialize};

use super::Key;

pub type Memory = BTreeMap<IpAddr, Remembered>;

/// Stored in users' clusters and files: fields may be added, with a default, but never renamed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Remembered {
    /// Those that hold it, or held it last and have got no other since.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<Key>,
    /// Since when nobody holds it, in Unix seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub freed: Option<i64>,
    /// They asked for it or for its pool by name, and must do so again unless the pool has `autoAssign`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub named: bool,
    /// Its pool, if that has no fixed addresses.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    /// What its DHCP lease went by.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mac: Option<Mac>,
}

impl Remembered {
    /// A ConfigMap's keys cannot have colons.
    pub fn key(address: IpAddr) -> String {
        address.to_string().replace(':', "-")
    }

    pub fn encode(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

/// Returns also the keys of the entries that cannot be read.
pub fn read_memory(data: &BTreeMap<String, String>) -> (Memory, Vec<&str>) {
    let (mut memory, mut unreadable) = (Memory::new(), Vec::new());
    for (key, value) in data {
        match (key.replace('-', ":").parse(), serde_json::from_str(value)) {
            (Ok(address), Ok(entry)) => drop(memory.insert(address, entry)),
            _ => unreadable.push(key.as_str()),
        }
    }
    (memory, unreadable)
}
