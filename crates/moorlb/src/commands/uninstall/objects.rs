//! Listing and deleting objects that may have gone already.

use std::fmt::Debug;

use anyhow::Result;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, TypeMeta};
use kube::core::PartialObjectMeta;
use kube::{Api, Resource, ResourceExt};
use moorlb_api::NodeReport;
use moorlb_api::names::{AGENT_LEASE_PREFIX, KEY_SECRET, LEADER_LEASE};
use moorlb_cluster::{ApiError, Cluster, read, unless_absent, write};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Only the metadata, so that an object that this version cannot read is no obstacle.
pub(super) async fn list<K>(api: &Api<K>) -> Result<Vec<PartialObjectMeta<K>>, ApiError>
where
    K: Resource + Clone + DeserializeOwned + Debug,
{
    unless_absent(read::metadata(api).await)
}

pub(super) async fn delete_one<K>(api: &Api<K>, name: &str) -> Result<(), ApiError>
where
    K: Clone + DeserializeOwned + Debug,
{
    unless_absent(write(api.delete(name, &DeleteParams::background())).await)
}

/// Deletes what these manifests describe.
pub(super) async fn delete(cluster: &Cluster, manifests: &[Value]) -> Result<()> {
    for manifest in manifests {
        let object = DynamicObject::deserialize(manifest)?;
        let resource = ApiResource::from_gvk(&GroupVersionKind::try_from(TypeMeta::deserialize(manifest)?)?);
        let api: Api<DynamicObject> = match object.namespace() {
            Some(namespace) => Api::namespaced_with(cluster.client.clone(), &namespace, &resource),
            None => Api::all_with(cluster.client.clone(), &resource),
        };
        delete_one(&api, &object.name_any()).await?;
    }
    Ok(())
}

/// Deletes what the controller and the agents created as they ran, but for the memory of addresses.
pub(super) async fn delete_traces(cluster: &Cluster) -> Result<(), ApiError> {
    let reports = cluster.all::<NodeReport>();
    let leases = cluster.own::<Lease>();
    // A report without its Lease would hold up the next run, so the reports go first.
    for report in list(&reports).await? {
        delete_one(&reports, &report.name_any()).await?;
    }
    for name in list(&leases).await?.iter().map(ResourceExt::name_any) {
        if name == LEADER_LEASE || name.starts_with(AGENT_LEASE_PREFIX) {
            delete_one(&leases, &name).await?;
        }
    }
    delete_one(&cluster.own::<Secret>(), KEY_SECRET).await
}
