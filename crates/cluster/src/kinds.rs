//! Where each kind of object goes in the snapshot, and what a change of one means.

use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex, PoisonError};

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::ListParams;
use kube::{Api, Resource, ResourceExt};
use moorlb_api::node_set::SharedSets;
use moorlb_api::report::NodeReportStatus;
use moorlb_api::steer::SteerReport;
use moorlb_api::{AddressPool, BgpPeer, Labels, NodeReport, names};
use moorlb_plan::metallb::Translated;
use moorlb_plan::model::{Changes, HostPortPod, Node, Peer, Pool, Service, Slice};
use moorlb_plan::{Key, Snapshot};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::decode::{Decoded, Name};
use crate::table::Entry;
use crate::{ApiError, Cluster, stand_in};

/// A kind of object that has a table in the snapshot.
pub trait Kind: Resource<DynamicType = ()> + Clone + DeserializeOwned + Send + Sync + 'static {
    type Key: Clone + Ord + From<Name> + Send + 'static;
    type Value: Clone + PartialEq + Send + 'static;

    fn table(snapshot: &mut Snapshot) -> &mut BTreeMap<Self::Key, Self::Value>;

    /// `None` for an object that decisions do not depend on.
    fn value(self) -> Option<Self::Value>;

    /// Notes that `old` and `new` differ.
    fn record(changes: &mut Changes, key: &Self::Key, old: Option<&Self::Value>, new: Option<&Self::Value>);

    fn key(name: Name) -> Self::Key {
        name.into()
    }

    /// A trimmed value still has the room of the whole object's lists and strings. Its copy has none to spare.
    fn compact(value: Self::Value) -> Self::Value {
        value.clone()
    }

    /// What takes the place of an object that has never been readable.
    fn stand_in(_key: &Self::Key, _remains: &Value) -> Option<Self::Value> {
        None
    }

    /// MetalLB's values, which fill the keys that no object of this kind has.
    fn translated(_metallb: &Translated) -> Option<&BTreeMap<Self::Key, Self::Value>> {
        None
    }

    fn api(cluster: &Cluster) -> Api<Self> {
        cluster.all()
    }

    fn selection() -> ListParams {
        ListParams::default()
    }
}

/// `decoded` is `None` for an object that has been deleted.
pub(crate) fn entry<K: Kind>(name: Name, decoded: Option<Decoded<K>>) -> Entry<K::Key, K::Value> {
    let key = K::key(name);
    match decoded.transpose() {
        Ok(object) => Entry { key, value: object.and_then(K::value), is_readable: true },
        Err(unreadable) => Entry { value: K::stand_in(&key, &unreadable.remains), key, is_readable: false },
    }
}

pub(crate) fn name_missing_crd<K: Kind>(error: ApiError) -> ApiError {
    if error.is(404) { ApiError::MissingCrd(K::kind(&()).into_owned()) } else { error }
}

macro_rules! table {
    ($table:ident: $key:ty => $value:ty) => {
        type Key = $key;
        type Value = $value;

        fn table(snapshot: &mut Snapshot) -> &mut BTreeMap<$key, $value> {
            &mut snapshot.$table
        }
    };
}

impl Kind for core::Service {
    table!(services: Key => Service);

    fn value(self) -> Option<Service> {
        Some(Service::from(self)).filter(Service::is_relevant)
    }

    fn record(changes: &mut Changes, key: &Key, _: Option<&Service>, _: Option<&Service>) {
        changes.services.insert(key.clone());
    }

    fn stand_in(key: &Key, remains: &Value) -> Option<Service> {
        stand_in::of_service(key, remains)
    }
}

impl Kind for EndpointSlice {
    table!(slices: Key => Slice);

    fn value(self) -> Option<Slice> {
        Slice::of(self)
    }

    fn record(changes: &mut Changes, key: &Key, old: Option<&Slice>, new: Option<&Slice>) {
        changes.slices.extend(old.into_iter().chain(new).map(|slice| (slice.service.clone(), key.clone())));
    }

    fn selection() -> ListParams {
        ListParams::default().labels("!service.kubernetes.io/headless")
    }
}

impl Kind for core::Node {
    table!(nodes: String => Node);

    fn value(self) -> Option<Node> {
        Some(self.into())
    }

    fn record(changes: &mut Changes, name: &String, _: Option<&Node>, _: Option<&Node>) {
        changes.nodes.insert(name.clone());
    }
}

impl Kind for core::Namespace {
    table!(namespaces: String => Labels);

    fn value(self) -> Option<Labels> {
        Some(self.metadata.labels.unwrap_or_default())
    }

    fn record(changes: &mut Changes, _: &String, _: Option<&Labels>, _: Option<&Labels>) {
        changes.other = true;
    }
}

impl Kind for core::Pod {
    table!(host_port_pods: Key => HostPortPod);

    fn value(self) -> Option<HostPortPod> {
        HostPortPod::of(self)
    }

    fn record(changes: &mut Changes, _: &Key, _: Option<&HostPortPod>, _: Option<&HostPortPod>) {
        changes.other = true;
    }
}

impl Kind for AddressPool {
    table!(pools: String => Pool);

    fn value(self) -> Option<Pool> {
        Some(self.into())
    }

    fn record(changes: &mut Changes, _: &String, _: Option<&Pool>, _: Option<&Pool>) {
        changes.pools = true;
    }

    fn stand_in(name: &String, _: &Value) -> Option<Pool> {
        stand_in::of_pool(name)
    }

    fn translated(metallb: &Translated) -> Option<&BTreeMap<String, Pool>> {
        Some(&metallb.pools)
    }
}

impl Kind for BgpPeer {
    table!(peers: String => Peer);

    fn value(self) -> Option<Peer> {
        Some(self.into())
    }

    fn record(changes: &mut Changes, _: &String, _: Option<&Peer>, _: Option<&Peer>) {
        changes.pools = true;
    }

    fn translated(metallb: &Translated) -> Option<&BTreeMap<String, Peer>> {
        Some(&metallb.peers)
    }
}

impl Kind for NodeReport {
    table!(reports: String => NodeReportStatus);

    fn value(self) -> Option<NodeReportStatus> {
        self.status
    }

    fn compact(report: NodeReportStatus) -> NodeReportStatus {
        static KNOWN: LazyLock<Mutex<SharedSets>> = LazyLock::new(Mutex::default);
        let (mut report, mut known) = (report.clone(), KNOWN.lock().unwrap_or_else(PoisonError::into_inner));
        report.steer.iter_mut().flat_map(SteerReport::node_sets).for_each(|set| known.share(set));
        report
    }

    /// Traffic counters change no decision.
    fn record(changes: &mut Changes, node: &String, old: Option<&NodeReportStatus>, new: Option<&NodeReportStatus>) {
        let uncounted = |report: &NodeReportStatus| {
            let mut report = report.clone();
            report.steer.iter_mut().for_each(|steer| steer.traffic.clear());
            report
        };
        if old.map(uncounted) != new.map(uncounted) {
            changes.nodes.insert(node.clone());
        }
    }
}

impl Kind for Lease {
    table!(agents: String => String);

    fn value(self) -> Option<String> {
        self.resource_version().filter(|_| self.name_any().starts_with(names::AGENT_LEASE_PREFIX))
    }

    /// A renewal changes no decision.
    fn record(changes: &mut Changes, _: &String, old: Option<&String>, new: Option<&String>) {
        changes.other |= old.is_some() != new.is_some();
    }

    fn key(name: Name) -> String {
        name.name.strip_prefix(names::AGENT_LEASE_PREFIX).unwrap_or_default().to_owned()
    }

    fn api(cluster: &Cluster) -> Api<Self> {
        cluster.own()
    }
}
