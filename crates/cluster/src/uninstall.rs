//! How `moorlb uninstall` stops the controller and the agents.
//!
//! SIGTERM means an upgrade, and leaves the kernel forwarding. The order to leave for good is a ConfigMap, which only
//! an administrator can write. While it exists each process stops, and each agent cleans its node and says so.

use futures::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::{ObjectMeta, Patch, PostParams};
use moorlb_api::NodeReport;
use serde_json::json;

use crate::{ApiError, Cluster, as_moorlb, read, request, unless_absent, watch_one, write};

/// The ConfigMap's name, in MoorLB's own namespace.
pub const ORDER: &str = "moorlb-uninstall";
/// On a NodeReport: the UID of the order on which the node was cleaned.
pub const CLEANED: &str = "moorlb.io/cleaned";

/// Returns the order's UID, or `None` if the namespace has gone, so that nothing can be running.
pub async fn give_order(cluster: &Cluster) -> Result<Option<String>, ApiError> {
    let orders = cluster.own::<ConfigMap>();
    let metadata = ObjectMeta { name: Some(ORDER.to_owned()), ..ObjectMeta::default() };
    match request(orders.create(&PostParams::default(), &ConfigMap { metadata, ..ConfigMap::default() })).await {
        Ok(order) => Ok(order.uid()),
        Err(error) if error.is(409) => Ok(request(orders.get(ORDER)).await?.uid()),
        Err(error) if error.is(404) || error.to_string().contains("being terminated") => Ok(None),
        Err(error) => Err(error),
    }
}

/// The order's UID, if there is one.
pub async fn read_order(cluster: &Cluster) -> Result<Option<String>, ApiError> {
    Ok(read::get(&cluster.own::<ConfigMap>(), ORDER).await?.and_then(|order| order.uid()))
}

/// Waits for the order and returns its UID. Trouble with the API server is for the daemon's own watches to report.
pub async fn wait_for_order(cluster: Cluster) -> String {
    let mut versions = watch_one(&cluster.own::<ConfigMap>(), ORDER);
    loop {
        if let Some(Ok(Some(order))) = versions.next().await
            && let Some(uid) = order.uid()
        {
            return uid;
        }
    }
}

/// Says that `node` was cleaned on the order with this UID. Nobody waits for a node that has no report.
pub async fn confirm_cleaned(cluster: &Cluster, node: &str, order: &str) -> Result<(), ApiError> {
    let receipt = Patch::Merge(json!({"metadata": {"annotations": {CLEANED: order}}}));
    unless_absent(write(cluster.all::<NodeReport>().patch(node, &as_moorlb(), &receipt)).await)
}
