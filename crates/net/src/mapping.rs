//! What the edge serves: the planner's output and the proxy's input.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;

use crate::Frontend;

/// One port that the edge opens, and where its clients go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    /// Who asked for the port. It keeps the port against later claimants, and names it in logs and metrics.
    pub owner: String,
    pub frontend: Frontend,
    /// Empty refuses every client.
    pub targets: Vec<Target>,
    /// The clients that may connect. `None` admits all.
    pub allowed: Option<Arc<[IpNet]>>,
    pub options: ProxyOptions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub address: SocketAddr,
    /// Its share of the clients, relative to the other targets.
    pub weight: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProxyOptions {
    pub balance: Balance,
    /// The header that tells a TCP backend who the client is.
    pub proxy_protocol: ProxyProtocol,
    /// Ends a connection or flow that carried nothing for this long.
    pub idle_timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Balance {
    #[default]
    RoundRobin,
    LeastConnections,
    /// One client address always meets the same healthy target.
    ClientAddress,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ProxyProtocol {
    #[default]
    Off,
    V1,
    V2,
}

/// What became of a [`Mapping`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Binding {
    Open,
    /// Another mapping has the port.
    HeldBy(String),
    /// The host refused the port; the text gives the cause and the remedy.
    Failed(String),
}

impl Mapping {
    pub fn admits(&self, client: IpAddr) -> bool {
        self.allowed.as_ref().is_none_or(|ranges| ranges.iter().any(|range| range.contains(&client)))
    }
}

impl From<SocketAddr> for Target {
    fn from(address: SocketAddr) -> Self {
        Self { address, weight: 1 }
    }
}

impl FromStr for Balance {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "round-robin" => Ok(Self::RoundRobin),
            "least-connections" => Ok(Self::LeastConnections),
            "client-address" => Ok(Self::ClientAddress),
            _ => Err(format!("{text:?} is not round-robin, least-connections or client-address")),
        }
    }
}

impl FromStr for ProxyProtocol {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "off" => Ok(Self::Off),
            "v1" => Ok(Self::V1),
            "v2" => Ok(Self::V2),
            _ => Err(format!("{text:?} is not off, v1 or v2")),
        }
    }
}
