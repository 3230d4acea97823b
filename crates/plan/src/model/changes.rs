//! Which objects of a snapshot have come, gone or changed.

use std::collections::BTreeSet;

use super::Key;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Changes {
    pub services: BTreeSet<Key>,
    /// A Service's key and a slice's. A slice that moves between Services is listed with both.
    pub slices: BTreeSet<(Key, Key)>,
    /// The nodes whose Node or NodeReport has changed.
    pub nodes: BTreeSet<String>,
    /// Any AddressPool or BGPPeer.
    pub pools: bool,
    /// Something that only the controller reads.
    pub other: bool,
}

impl Changes {
    pub fn extend(&mut self, later: Self) {
        self.services.extend(later.services);
        self.slices.extend(later.slices);
        self.nodes.extend(later.nodes);
        self.pools |= later.pools;
        self.other |= later.other;
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
