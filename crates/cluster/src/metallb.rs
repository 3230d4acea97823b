//! Reading MetalLB's objects, whose CRDs may come and go at any time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use moorlb_compat::metallb::{self, GROUP, Kind, Object};
use moorlb_plan::metallb::Translated;
use tokio::sync::mpsc;
use tokio::time::{Instant, interval_at, sleep};

use crate::decode::Decoded;
use crate::retry::Backoff;
use crate::table::{self, Entry};
use crate::updates::{Update, updates};
use crate::{ApiError, Cluster, read, request};

/// The values of `--metallb-namespace` that are no namespace.
pub const AUTO: &str = "auto";
pub const NONE: &str = "none";

/// Where there is no MetalLB, each look is one request that the API server answers from memory.
const LOOK_EVERY: Duration = Duration::from_secs(5);

/// What a cluster has of MetalLB.
#[derive(Clone, Debug, PartialEq)]
pub struct Installation {
    /// Objects elsewhere count for nothing, as in MetalLB: a tenant may have written them.
    pub namespace: String,
    kinds: BTreeSet<Kind>,
}

pub fn resource(kind: Kind) -> ApiResource {
    ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(GROUP, kind.version(), kind.name()), kind.plural())
}

/// Some of MoorLB's own kinds have the same names.
fn title(kind: Kind) -> String {
    format!("MetalLB's {}", kind.name())
}

impl Installation {
    pub async fn find(cluster: &Cluster) -> Result<Option<Self>, ApiError> {
        let kinds = served_kinds(cluster).await?;
        if kinds.is_empty() {
            return Ok(None);
        }
        let namespace = match cluster.metallb_namespace.as_str() {
            AUTO => webhook_namespace(cluster).await?.unwrap_or(metallb::NAMESPACE.to_owned()),
            named => named.to_owned(),
        };
        Ok(Some(Self { namespace, kinds }))
    }

    /// The objects of every namespace: those that count, and the others.
    pub async fn objects(&self, cluster: &Cluster) -> Result<(Vec<Object>, Vec<Object>), ApiError> {
        let mut objects = Vec::new();
        for kind in &self.kinds {
            let api = Api::<DynamicObject>::all_with(cluster.client.clone(), &resource(*kind));
            let keep = |one: Decoded<_>| objects.extend(one.map(|one| trim(*kind, one)));
            read::each(cluster, &title(*kind), &api, &ListParams::default(), keep).await?;
        }
        Ok(objects.into_iter().partition(|object| object.metadata.namespace.as_ref() == Some(&self.namespace)))
    }

    fn translate<'a>(&self, objects: impl IntoIterator<Item = &'a Object>) -> Translated {
        Translated::new(metallb::translate(objects), &self.namespace)
    }
}

/// The translation of MetalLB's objects as they are.
pub async fn read(cluster: &Cluster) -> Result<Translated, ApiError> {
    let Some(installation) = Installation::find(cluster).await? else { return Ok(Translated::default()) };
    Ok(installation.translate(&installation.objects(cluster).await?.0))
}

async fn served_kinds(cluster: &Cluster) -> Result<BTreeSet<Kind>, ApiError> {
    let mut kinds = BTreeSet::new();
    let versions = [Kind::Pool.version(), Kind::Peer.version()];
    for version in versions.into_iter().filter(|_| cluster.metallb_namespace != NONE) {
        let served = match request(cluster.client.list_api_group_resources(&format!("{GROUP}/{version}"))).await {
            Err(error) if error.is(404) => break,
            served => served?.resources,
        };
        let is_served = |kind: &Kind| kind.version() == version && served.iter().any(|one| one.name == kind.plural());
        kinds.extend(Kind::ALL.into_iter().filter(is_served));
    }
    Ok(kinds)
}

/// Every way of installing MetalLB points this CRD at the controller, and only an administrator can change it.
async fn webhook_namespace(cluster: &Cluster) -> Result<Option<String>, ApiError> {
    let name = format!("{}.{GROUP}", Kind::Peer.plural());
    let crd = read::get(&cluster.all::<CustomResourceDefinition>(), &name).await?;
    Ok(crd.and_then(|crd| Some(crd.spec.conversion?.webhook?.client_config?.service?.namespace)))
}

fn trim(kind: Kind, mut object: DynamicObject) -> Object {
    object.metadata.managed_fields = None;
    object.metadata.annotations = None;
    Object {
        kind,
        spec: object.data.get_mut("spec").map(std::mem::take).unwrap_or_default(),
        metadata: object.metadata,
    }
}

/// Sends the translation whenever it may have changed. While the API server is away, the last one stands.
pub(crate) async fn follow<T: From<Translated>>(cluster: Cluster, translations: mpsc::Sender<T>) {
    let mut backoff = Backoff::default();
    let mut has_warned = false;
    let mut was_there = false;
    loop {
        let outcome = match Installation::find(&cluster).await {
            Ok(Some(installation)) => {
                was_there = true;
                follow_installation(&cluster, &installation, &translations).await
            }
            Ok(None) => {
                // An API server that is starting may not list its CRDs yet, so one look takes no peering down.
                if !was_there {
                    translations.send(Translated::default().into()).await.ok();
                }
                was_there = false;
                sleep(LOOK_EVERY).await;
                Ok(())
            }
            Err(error) => Err(error),
        };
        let Err(error) = outcome else { continue };
        // The watches of the other kinds report an outage.
        if error.is(403) && !has_warned {
            has_warned = true;
            tracing::warn!(%error, "cannot read MetalLB's objects; to do without them, set --metallb-namespace=none");
        }
        backoff.wait().await;
    }
}

/// Returns when the set of MetalLB's CRDs has changed.
async fn follow_installation<T: From<Translated>>(
    cluster: &Cluster,
    installation: &Installation,
    translations: &mpsc::Sender<T>,
) -> Result<(), ApiError> {
    let Installation { namespace, kinds } = installation;
    tracing::info!(namespace, "reading MetalLB's objects");
    let mut updates = futures::stream::select_all(kinds.iter().map(|kind| updates_of(cluster, namespace, *kind)));
    let mut listed = BTreeMap::<Kind, BTreeMap<String, Object>>::new();
    let mut look = interval_at(Instant::now() + LOOK_EVERY, LOOK_EVERY);
    loop {
        let (kind, update) = tokio::select! {
            Some(update) = updates.next() => update,
            _ = look.tick(), if kinds.len() < Kind::ALL.len() => match served_kinds(cluster).await {
                Ok(served) if served != *kinds => return Ok(()),
                _ => continue,
            },
        };
        match update {
            Update::Listed(list) => {
                let objects = listed.entry(kind).or_default();
                *objects = table::relisted(objects, list);
            }
            Update::Changed(entry) => entry.apply(listed.entry(kind).or_default(), &mut |_, _, _| {}),
            Update::Interrupted(Some(error)) if error.is_permanent() => return Err(error),
            Update::Interrupted(_) | Update::Watching => continue,
        }
        // A pool seen without its advertisements would stop being announced.
        if listed.len() == kinds.len() {
            let translated = installation.translate(listed.values().flat_map(BTreeMap::values));
            translations.send(translated.into()).await.ok();
        }
    }
}

fn updates_of(cluster: &Cluster, namespace: &str, kind: Kind) -> BoxStream<'static, (Kind, Update<String, Object>)> {
    let api = Api::<DynamicObject>::namespaced_with(cluster.client.clone(), namespace, &resource(kind));
    let unreadables = cluster.unreadables.clone();
    let updates = updates(&api, ListParams::default(), move |name, decoded| {
        unreadables.note(&title(kind), &name, decoded.as_ref());
        let is_readable = !matches!(decoded, Some(Err(_)));
        let value = decoded.and_then(Result::ok).map(|object| trim(kind, object));
        Entry { key: name.name, value, is_readable }
    });
    updates.map(move |update| (kind, update)).boxed()
}
