//! Everything that `explain` reads from the cluster.

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kube::api::ListParams;
use moorlb_api::Labels;
use moorlb_cluster::lease::Leader;
use moorlb_cluster::{self as cluster, Cluster, read};
use moorlb_plan::Snapshot;
use moorlb_plan::assign::{self, Decision, Inputs};
use moorlb_plan::model::Service;

pub(super) struct Facts {
    pub(super) snapshot: Snapshot,
    pub(super) service: Service,
    /// What the controller decides on this snapshot. `None` if the Service is not the controller's.
    pub(super) decision: Option<Decision>,
    pub(super) controller_runs: bool,
    pub(super) selector: Labels,
    /// The pods that the selector matches.
    pub(super) pods: Vec<core::Pod>,
}

impl Facts {
    pub(super) async fn gather(cluster: &Cluster, namespace: &str, name: &str) -> Result<Self> {
        let services = Api::<core::Service>::namespaced(cluster.client.clone(), namespace);
        let Some(object) = read::get(&services, name).await? else {
            bail!(
                "there is no Service {name:?} in namespace {namespace:?}: `moorlb status` lists them, and -n sets the namespace"
            );
        };
        let selector = object.spec.as_ref().and_then(|spec| spec.selector.clone()).unwrap_or_default();
        let pods = if selector.is_empty() {
            Vec::new()
        } else {
            let pods = Api::<core::Pod>::namespaced(cluster.client.clone(), namespace);
            read::sift(cluster, &pods, &ListParams::default().labels(&selector_text(&selector)), Some).await?
        };
        let Leader { settings, runs: controller_runs, cluster } = Leader::read(cluster).await?;
        let snapshot = cluster::snapshot::whole(&cluster).await?;
        let service = Service::from(object);
        let service = snapshot.services.get(&service.key).cloned().unwrap_or(service);

        let memory = cluster::memory::read(&cluster).await?;
        let inputs = Inputs::new(&snapshot, &settings, cluster::now());
        let inputs = Inputs { memory: &memory, trace: Some(&service.key), ..inputs };
        let decision = assign::plan(inputs).services.remove(&service.key);
        Ok(Self { snapshot, service, decision, controller_runs, selector, pods })
    }
}

/// As `kubectl -l` takes it.
pub(super) fn selector_text(selector: &Labels) -> String {
    selector.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}
