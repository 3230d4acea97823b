//! Takes MoorLB's words out of the status of Services, pools and peers.

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::Service;
use kube::{Resource, ResourceExt};
use moorlb_api::{AddressPool, BgpPeer};
use moorlb_plan::{Snapshot, text};
use serde_json::Value;

use super::patch::StatusPatch;
use crate::error::unless_absent;
use crate::{ApiError, Cluster, read, snapshot};

/// A write is lost only when someone else changes the Service at that moment.
const ATTEMPTS: usize = 5;

/// The names of the Services that bear MoorLB's marks.
pub async fn served(cluster: &Cluster) -> Result<Vec<String>, ApiError> {
    Ok(releases(cluster).await?.into_iter().map(|(name, _)| name).collect())
}

/// Returns the names of the Services.
pub async fn clear(cluster: &Cluster) -> Result<Vec<String>> {
    clear_all::<AddressPool>(cluster).await?;
    clear_all::<BgpPeer>(cluster).await?;
    let mut pending = releases(cluster).await?;
    let names = pending.iter().map(|(name, _)| name.clone()).collect();
    for _ in 0..ATTEMPTS {
        for (_, patch) in pending {
            match patch.send(cluster.client.clone()).await {
                Err(error) if !error.is(404) && !error.is(409) => return Err(error.into()),
                _ => {}
            }
        }
        pending = releases(cluster).await?;
        if pending.is_empty() {
            return Ok(names);
        }
    }
    let stubborn = text::some(pending.iter().map(|(name, _)| name));
    bail!("the status of {stubborn} keeps coming back: stop the controller that writes it, and try again")
}

async fn releases(cluster: &Cluster) -> Result<Vec<(String, StatusPatch)>, ApiError> {
    let mut snapshot = Snapshot::default();
    snapshot::list::<Service>(cluster, &mut snapshot).await?;
    let services = snapshot.services.iter();
    Ok(services
        .filter_map(|(key, service)| Some((key.to_string(), StatusPatch::release(service, crate::now())?)))
        .collect())
}

async fn clear_all<K: Resource<DynamicType = ()> + Clone>(cluster: &Cluster) -> Result<(), ApiError> {
    for object in unless_absent(read::metadata(&cluster.all::<K>()).await)? {
        let removal = StatusPatch::of_resource::<K>(&object.name_any(), &Value::Null);
        unless_absent(removal.send(cluster.client.clone()).await)?;
    }
    Ok(())
}
