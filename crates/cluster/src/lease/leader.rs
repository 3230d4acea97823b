//! What the commands can know of the controller: what it has written on its Lease.

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use moorlb_api::names;
use moorlb_plan::{Settings, Snapshot};

use crate::{ApiError, Cluster, metallb, read, snapshot};

/// Well above the Lease's duration, since this machine's clock may differ from the controller's.
const SILENCE_SECONDS: i64 = 60;

pub struct Leader {
    /// The defaults, if no controller has ever led.
    pub settings: Settings,
    pub runs: bool,
    /// The cluster with the controller's choice of MetalLB's namespace, unless the command line has made one.
    pub cluster: Cluster,
}

impl Leader {
    pub async fn read(cluster: &Cluster) -> Result<Self, ApiError> {
        let lease = read::get(&cluster.own::<Lease>(), names::LEADER_LEASE).await?.unwrap_or_default();
        let settings = lease.annotations().get(names::SETTINGS).and_then(|json| serde_json::from_str(json).ok());
        let settings: Settings = settings.unwrap_or_default();
        let renewed = lease.spec.filter(|spec| spec.holder_identity.is_some()).and_then(|spec| spec.renew_time);
        let runs = renewed.is_some_and(|time| crate::now() - time.0.as_second() < SILENCE_SECONDS);
        let mut cluster = cluster.clone();
        if let Some(theirs) = settings.metallb_namespace.clone().filter(|_| cluster.metallb_namespace == metallb::AUTO)
        {
            cluster.metallb_namespace = theirs;
        }
        Ok(Self { settings, runs, cluster })
    }

    /// What it plans from. Before the CRDs are installed, what it will.
    pub async fn snapshot(&self) -> Result<Snapshot, ApiError> {
        match snapshot::whole(&self.cluster).await {
            Err(ApiError::MissingCrd(_)) => snapshot::without_own_kinds(&self.cluster).await,
            outcome => outcome,
        }
    }
}
