//! Which nodes still have something of MoorLB.

use std::collections::BTreeSet;

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use moorlb_api::NodeReport;
use moorlb_api::names::AGENT_LEASE_PREFIX;
use moorlb_cluster::uninstall::CLEANED;
use moorlb_cluster::{ApiError, Cluster};

use super::objects;

/// The nodes on which an agent has ever reported.
#[derive(Default)]
pub(super) struct Nodes {
    pub(super) clean: Vec<String>,
    /// Not clean yet, with an agent.
    pub(super) busy: Vec<String>,
    /// Not clean, and without an agent.
    pub(super) unattended: Vec<String>,
}

impl Nodes {
    /// `order` is the UID of the order that stands: an answer to an earlier one does not count.
    pub(super) async fn read(cluster: &Cluster, order: Option<&str>) -> Result<Self, ApiError> {
        let leases: BTreeSet<_> =
            objects::list(&cluster.own::<Lease>()).await?.iter().map(ResourceExt::name_any).collect();
        let mut nodes = Self::default();
        for report in objects::list(&cluster.all::<NodeReport>()).await? {
            let name = report.name_any();
            if report.annotations().get(CLEANED).is_some_and(|answered| Some(answered.as_str()) == order) {
                nodes.clean.push(name);
            } else if leases.contains(&format!("{AGENT_LEASE_PREFIX}{name}")) {
                nodes.busy.push(name);
            } else {
                nodes.unattended.push(name);
            }
        }
        Ok(nodes)
    }
}
