//! What other load balancers run in the cluster, and what they have left behind.

use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, Pod, Service};
use kube::api::ListParams;
use kube::{Resource, ResourceExt};
use moorlb_cluster::lease::Leader;
use moorlb_cluster::metallb::Installation;
use moorlb_cluster::{ApiError, Cluster, read};
use moorlb_compat::metallb::Object;
use moorlb_compat::product::{self, FINALIZERS, METALLB_WEBHOOK, Product, runs_servicelb};
use moorlb_plan::Key;
use serde::de::DeserializeOwned;

#[derive(Default)]
pub(super) struct Others {
    /// Pods that serve LoadBalancer Services.
    pub(super) running: Vec<(Product, Key)>,
    /// The k3s servers that have ServiceLB on.
    pub(super) servicelb_on: Vec<String>,
    pub(super) svclb_daemonsets: Vec<Key>,
    /// Services with a finalizer that no controller will remove once MoorLB serves them.
    pub(super) finalized: Vec<Key>,
    pub(super) has_metallb_webhook: bool,
    pub(super) metallb: Option<MetalLb>,
}

pub(super) struct MetalLb {
    pub(super) namespace: String,
    pub(super) objects: Vec<Object>,
    /// Objects in other namespaces.
    pub(super) elsewhere: Vec<Object>,
}

impl Others {
    pub(super) async fn find(leader: &Leader) -> Result<Self, ApiError> {
        let cluster = &leader.cluster;
        let finalized = |service: Service| {
            let is_classless = service.spec.as_ref().is_none_or(|spec| spec.load_balancer_class.is_none());
            let has_one = service.finalizers().iter().any(|name| FINALIZERS.contains(&name.as_str()));
            (has_one && is_classless && leader.settings.default_class).then(|| Key::of(&service.metadata))
        };
        let svclb = |set: DaemonSet| product::is_servicelbs(&set).then(|| Key::of(&set.metadata));
        let webhooks = cluster.all::<ValidatingWebhookConfiguration>();
        let metallb = match Installation::find(cluster).await? {
            Some(installation) => {
                let (objects, elsewhere) = installation.objects(cluster).await?;
                Some(MetalLb { namespace: installation.namespace, objects, elsewhere })
            }
            None => None,
        };
        Ok(Self {
            running: sift(cluster, |pod: Pod| Some((product::of_pod(&pod)?, Key::of(&pod.metadata)))).await?,
            servicelb_on: sift(cluster, |node: Node| runs_servicelb(&node).then(|| node.name_any())).await?,
            svclb_daemonsets: sift(cluster, svclb).await?,
            finalized: sift(cluster, finalized).await?,
            has_metallb_webhook: read::get(&webhooks, METALLB_WEBHOOK).await?.is_some(),
            metallb,
        })
    }

    pub(super) fn pods_of(&self, product: Product) -> Vec<&Key> {
        self.running.iter().filter(|(of, _)| *of == product).map(|(_, pod)| pod).collect()
    }
}

/// Goes through every object of a kind.
async fn sift<K, T: Send>(cluster: &Cluster, keep: impl Fn(K) -> Option<T> + Sync) -> Result<Vec<T>, ApiError>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned,
{
    read::sift(cluster, &cluster.all(), &ListParams::default(), keep).await
}
