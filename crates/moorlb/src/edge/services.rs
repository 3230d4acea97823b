//! The cluster as a source of mappings.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use moorlb_plan::model::Service;
use moorlb_plan::{Key, Snapshot};
use serde::Deserialize;

use crate::cluster::Cluster;
use crate::cluster::watch::{Kind, Watches};

/// A Service, kept in the snapshot also if it has only NodePorts.
#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = core::Service)]
struct ExposedService {
    metadata: ObjectMeta,
    spec: Option<core::ServiceSpec>,
    status: Option<core::ServiceStatus>,
}

/// Watches only kinds that every cluster has.
pub(super) fn watch(cluster: &Cluster) -> Watches {
    Watches::new(cluster, Snapshot::default()).with::<ExposedService>().with::<EndpointSlice>().with::<core::Node>()
}

impl Kind for ExposedService {
    type Key = Key;
    type Value = Service;

    fn table(snapshot: &mut Snapshot) -> &mut BTreeMap<Key, Service> {
        &mut snapshot.services
    }

    fn entry(self) -> (Key, Option<Service>) {
        let service = Service::from(core::Service { metadata: self.metadata, spec: self.spec, status: self.status });
        let is_exposed = service.is_relevant() || service.ports.iter().any(|port| port.node_port.is_some());
        (service.key.clone(), is_exposed.then_some(service))
    }
}
