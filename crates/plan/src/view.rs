//! The cluster as every decision reads it, in the controller, the agents and the commands alike.

use crate::endpoints::Endpoints;
use crate::index::Index;
use crate::model::Snapshot;
use crate::pools::{Catalog, Pools};
use crate::topology::Topology;

/// What is worked out from a snapshot and can be kept up to date with it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Derived {
    pub(crate) index: Index,
    pub(crate) topology: Topology,
    pub(crate) catalog: Catalog,
}

/// Cheap to make, whatever the number of Services and nodes.
pub struct View<'a> {
    pub snapshot: &'a Snapshot,
    pub index: &'a Index,
    pub topology: &'a Topology,
    pub endpoints: Endpoints<'a>,
    pub pools: Pools<'a>,
}

impl Derived {
    pub fn of(snapshot: &Snapshot) -> Self {
        Self { index: Index::of(snapshot), topology: Topology::of(snapshot), catalog: Catalog::of(snapshot) }
    }

    pub fn view<'a>(&'a self, snapshot: &'a Snapshot) -> View<'a> {
        View {
            snapshot,
            index: &self.index,
            topology: &self.topology,
            endpoints: Endpoints::indexed(snapshot, &self.index.slices),
            pools: Pools::of(snapshot, &self.catalog),
        }
    }
}
