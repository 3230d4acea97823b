//! The Lease that says that a node's agent is alive.

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use moorlb_api::names::{AGENT_LEASE_DURATION, AGENT_LEASE_PREFIX, MANAGER};

use crate::report::owned_by_node;
use crate::{ApiError, Cluster, write};

/// Creates or renews the Lease for the Node with this name and UID.
pub async fn renew_agent_lease(cluster: &Cluster, node: &str, uid: &str) -> Result<(), ApiError> {
    let name = format!("{AGENT_LEASE_PREFIX}{node}");
    let spec = LeaseSpec {
        holder_identity: Some(node.to_owned()),
        lease_duration_seconds: Some(AGENT_LEASE_DURATION.as_secs() as i32),
        renew_time: Some(MicroTime(Timestamp::now())),
        ..LeaseSpec::default()
    };
    let lease = Lease { metadata: owned_by_node(&name, node, uid), spec: Some(spec) };
    write(cluster.own::<Lease>().patch(&name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(lease))).await
}
