//! Whether Helm itself is uninstalling a release. To any other tool, the chart's hook is just a Job to run.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::ListParams;
use moorlb_cluster::{ApiError, Cluster, request};

/// Helm relabels its record of the release, a Secret or a ConfigMap, before it creates a pre-delete hook.
pub(super) async fn is_uninstalling(cluster: &Cluster, release: &str) -> Result<bool, ApiError> {
    let record = ListParams::default().labels(&format!("owner=helm,name={release},status=uninstalling"));
    Ok(!request(cluster.own::<Secret>().list_metadata(&record)).await?.items.is_empty()
        || !request(cluster.own::<ConfigMap>().list_metadata(&record)).await?.items.is_empty())
}
