//! AddressPools, as their authors wrote them.

use moorlb_api::AddressPool;
use moorlb_api::pool::{AddressPoolSpec, AddressPoolStatus};
use moorlb_compat::Note;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pool {
    pub name: String,
    pub created: i64,
    pub generation: Option<i64>,
    pub spec: AddressPoolSpec,
    pub status: AddressPoolStatus,
    /// Set if it is translated from MetalLB's objects, to what does not carry over. It then has no status to write.
    pub metallb: Option<Vec<Note>>,
    /// Nothing but its name is known.
    pub is_unreadable: bool,
}

impl Pool {
    /// Whether the controller has accepted this very spec. In an overlap such a pool is the incumbent.
    pub fn is_settled(&self) -> bool {
        let mut conditions = self.status.conditions.iter();
        conditions.any(|c| c.type_ == "Ready" && c.status == "True" && c.observed_generation == self.generation)
    }
}

impl From<AddressPool> for Pool {
    fn from(pool: AddressPool) -> Self {
        Self {
            created: super::created(&pool.metadata),
            name: pool.metadata.name.unwrap_or_default(),
            generation: pool.metadata.generation,
            spec: pool.spec,
            status: pool.status.unwrap_or_default(),
            ..Self::default()
        }
    }
}
