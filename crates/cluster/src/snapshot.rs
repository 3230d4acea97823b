//! Reading a snapshot once.

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use moorlb_api::{AddressPool, BgpPeer, NodeReport};
use moorlb_plan::Snapshot;

use crate::decode::Name;
use crate::kinds::{self, Kind, name_missing_crd};
use crate::{ApiError, Cluster, metallb, read};

/// Fills one table of a snapshot.
pub async fn list<K: Kind>(cluster: &Cluster, snapshot: &mut Snapshot) -> Result<(), ApiError> {
    let enter = |decoded| {
        let entry = kinds::entry::<K>(Name::of(&decoded), Some(decoded));
        K::table(snapshot).extend(entry.value.map(|value| (entry.key, value)));
    };
    read::each(cluster, &K::kind(&()), &K::api(cluster), &K::selection(), enter).await.map_err(name_missing_crd::<K>)
}

/// What the controller plans from.
pub async fn whole(cluster: &Cluster) -> Result<Snapshot, ApiError> {
    let mut snapshot = without_own_kinds(cluster).await?;
    list::<Lease>(cluster, &mut snapshot).await?;
    list::<AddressPool>(cluster, &mut snapshot).await?;
    list::<BgpPeer>(cluster, &mut snapshot).await?;
    list::<NodeReport>(cluster, &mut snapshot).await?;
    Ok(snapshot)
}

/// What the controller will plan from once MoorLB's CRDs are installed.
pub async fn without_own_kinds(cluster: &Cluster) -> Result<Snapshot, ApiError> {
    let mut snapshot = Snapshot::default();
    list::<Service>(cluster, &mut snapshot).await?;
    list::<EndpointSlice>(cluster, &mut snapshot).await?;
    list::<Node>(cluster, &mut snapshot).await?;
    list::<Namespace>(cluster, &mut snapshot).await?;
    list::<Pod>(cluster, &mut snapshot).await?;
    metallb::read(cluster).await?.merge_into(&mut snapshot);
    Ok(snapshot)
}
