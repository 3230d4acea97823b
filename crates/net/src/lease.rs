//! DHCP leases: the planner's output, and the input of the DHCP client.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::Mac;

/// Every lease that some Service wants, by the MAC that it goes by.
pub type Leases = BTreeMap<Mac, WantedLease>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WantedLease {
    /// The name for the server's list: one DNS label.
    pub host_name: String,
    /// The name of this node's link to the server, if it has one.
    pub link: Option<String>,
    /// This node is to ask, because no node holds an address for it yet. Otherwise the holder does.
    pub is_assigned_here: bool,
    pub granted: Option<Granted>,
    /// The address to ask for while it has none.
    pub preferred: Option<Ipv4Addr>,
    /// An address that the server has granted, although something else has it.
    pub taken: Option<Ipv4Addr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Granted {
    pub address: Ipv4Addr,
    /// When the lease ends, in Unix seconds.
    pub expires: i64,
    pub server: Server,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Server {
    pub address: Ipv4Addr,
    /// The MAC that its answer came from, which may be a relay's.
    pub via: Mac,
}

/// What keeps a lease from being simply granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    Unanswered,
    /// By the server.
    Refused,
    /// By MoorLB, because the address was taken.
    Declined,
    Expired,
}

impl Trouble {
    /// From its name in a NodeReport.
    pub fn named(name: &str) -> Option<Self> {
        [Self::Unanswered, Self::Refused, Self::Declined, Self::Expired].into_iter().find(|one| one.name() == name)
    }

    pub fn name(self) -> String {
        format!("{self:?}")
    }
}
