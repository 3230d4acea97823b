//! Everything that `explain` reads from the cluster.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use moorlb_api::{Labels, names};
use moorlb_plan::assign::{self, Decision, Inputs};
use moorlb_plan::model::Service;
use moorlb_plan::{Settings, Snapshot};

use crate::cluster::{self, Cluster, request};
use crate::controller;

/// Well above the Lease's duration, since this machine's clock may differ from the controller's.
const CONTROLLER_SILENCE_SECONDS: i64 = 60;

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
        let Some(object) = request(services.get_opt(name)).await? else {
            bail!(
                "there is no Service {name:?} in namespace {namespace:?}: `moorlb status` lists them, and -n sets the namespace"
            );
        };
        let selector = object.spec.as_ref().and_then(|spec| spec.selector.clone()).unwrap_or_default();
        let pods = if selector.is_empty() {
            Vec::new()
        } else {
            let pods = Api::<core::Pod>::namespaced(cluster.client.clone(), namespace);
            request(pods.list(&ListParams::default().labels(&selector_text(&selector)))).await?.items
        };
        let snapshot = controller::snapshot(cluster).await?;
        let service = Service::from(object);
        let service = snapshot.services.get(&service.key).cloned().unwrap_or(service);

        let lease = request(cluster.own::<Lease>().get_opt(names::LEADER_LEASE)).await?.unwrap_or_default();
        let settings = lease.annotations().get(names::SETTINGS).and_then(|json| serde_json::from_str(json).ok());
        let (settings, now): (Settings, _) = (settings.unwrap_or_default(), cluster::now());
        let renewed = lease.spec.filter(|spec| spec.holder_identity.is_some()).and_then(|spec| spec.renew_time);
        let controller_runs = renewed.is_some_and(|time| now - time.0.as_second() < CONTROLLER_SILENCE_SECONDS);

        let trace = Some(&service.key);
        let inputs = Inputs { snapshot: &snapshot, settings: &settings, now, unconfirmed: &BTreeMap::new(), trace };
        let decision = assign::plan(inputs).services.remove(&service.key);
        Ok(Self { snapshot, service, decision, controller_runs, selector, pods })
    }
}

/// As `kubectl -l` takes it.
pub(super) fn selector_text(selector: &Labels) -> String {
    selector.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}
