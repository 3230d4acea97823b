//! Editing a snapshot, and keeping account of which keys that changes.

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use moorlb_api::{AddressPool, BgpPeer, NodeReport};
use moorlb_plan::Snapshot;
use moorlb_plan::metallb::Translated;
use moorlb_plan::model::Changes;

use crate::kinds::Kind;
use crate::table::{self, Entry};

#[derive(Default)]
pub(crate) struct Tracked {
    pub(crate) snapshot: Snapshot,
    pub(crate) changes: Changes,
    metallb: Translated,
}

impl Tracked {
    pub(crate) fn apply<K: Kind>(&mut self, mut entry: Entry<K::Key, K::Value>) {
        if entry.value.is_none() {
            entry.value = K::translated(&self.metallb).and_then(|table| table.get(&entry.key)).cloned();
        }
        entry.apply(K::table(&mut self.snapshot), &mut |key, old, new| K::record(&mut self.changes, key, old, new));
    }

    pub(crate) fn relist<K: Kind>(&mut self, list: Vec<Entry<K::Key, K::Value>>) {
        let current = K::table(&mut self.snapshot);
        let mut listed = table::relisted(current, list);
        for (key, value) in K::translated(&self.metallb).into_iter().flatten() {
            listed.entry(key.clone()).or_insert_with(|| value.clone());
        }
        table::compare(current, &listed, &mut |key, old, new| K::record(&mut self.changes, key, old, new));
        *current = listed;
    }

    pub(crate) fn set_metallb(&mut self, translated: Translated) {
        if translated != self.metallb {
            self.changes.pools |= translated.merge_into(&mut self.snapshot);
            self.metallb = translated;
        }
    }

    /// Counts as changed exactly what differs from `earlier`.
    pub(crate) fn count_from(&mut self, mut earlier: Snapshot) {
        self.changes = Changes::default();
        self.compare::<Service>(&mut earlier);
        self.compare::<EndpointSlice>(&mut earlier);
        self.compare::<Node>(&mut earlier);
        self.compare::<Namespace>(&mut earlier);
        self.compare::<Pod>(&mut earlier);
        self.compare::<Lease>(&mut earlier);
        self.compare::<AddressPool>(&mut earlier);
        self.compare::<BgpPeer>(&mut earlier);
        self.compare::<NodeReport>(&mut earlier);
    }

    fn compare<K: Kind>(&mut self, earlier: &mut Snapshot) {
        let current = K::table(&mut self.snapshot);
        table::compare(K::table(earlier), current, &mut |key, old, new| K::record(&mut self.changes, key, old, new));
    }
}

/// False if all that has changed is slices of Services that are not in the snapshot, as most slices are.
pub fn affects_services(changes: &Changes, snapshot: &Snapshot) -> bool {
    let Changes { services, slices, nodes, pools, other } = changes;
    *pools
        || *other
        || !services.is_empty()
        || !nodes.is_empty()
        || slices.iter().any(|(service, _)| snapshot.services.contains_key(service))
}

#[cfg(test)]
mod tests;
