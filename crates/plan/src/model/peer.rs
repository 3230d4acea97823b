//! BGPPeers, as their authors wrote them.

use moorlb_api::Labels;
use moorlb_api::bgp::{BgpPeer, BgpPeerSpec, BgpPeerStatus};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Peer {
    pub name: String,
    pub created: i64,
    pub generation: Option<i64>,
    pub labels: Labels,
    pub spec: BgpPeerSpec,
    pub status: BgpPeerStatus,
    /// It is translated from MetalLB's objects, and has no status to write.
    pub from_metallb: bool,
    /// Stands in for `spec.passwordSecret`.
    pub metallb_password: Option<SecretKey>,
}

/// Where a password is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SecretKey {
    pub secret: String,
    pub key: String,
    pub keeper: Keeper,
}

/// What kind of object `secret` names. MetalLB's come with its namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Keeper {
    OwnSecret,
    MetalLbSecret(String),
    MetalLbPeer(String),
}

impl From<BgpPeer> for Peer {
    fn from(peer: BgpPeer) -> Self {
        Self {
            created: super::created(&peer.metadata),
            name: peer.metadata.name.unwrap_or_default(),
            generation: peer.metadata.generation,
            labels: peer.metadata.labels.unwrap_or_default(),
            spec: peer.spec,
            status: peer.status.unwrap_or_default(),
            ..Self::default()
        }
    }
}
