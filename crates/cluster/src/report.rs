//! Writing a node's NodeReport.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::api::{Patch, PatchParams};
use moorlb_api::NodeReport;
use moorlb_api::names::MANAGER;
use moorlb_api::report::{NodeReportSpec, NodeReportStatus};

use crate::{ApiError, Cluster, write};

/// Creates or replaces the report of the Node with this name and UID.
pub async fn write_report(cluster: &Cluster, node: &str, uid: &str, status: NodeReportStatus) -> Result<(), ApiError> {
    let report = NodeReport { metadata: owned_by_node(node, node, uid), spec: NodeReportSpec {}, status: Some(status) };
    write(cluster.all::<NodeReport>().patch(node, &PatchParams::apply(MANAGER).force(), &Patch::Apply(report))).await
}

/// The metadata of an object that goes when its Node does.
pub(crate) fn owned_by_node(name: &str, node: &str, uid: &str) -> ObjectMeta {
    let owner = OwnerReference {
        api_version: "v1".to_owned(),
        kind: "Node".to_owned(),
        name: node.to_owned(),
        uid: uid.to_owned(),
        ..OwnerReference::default()
    };
    ObjectMeta { name: Some(name.to_owned()), owner_references: Some(vec![owner]), ..ObjectMeta::default() }
}
