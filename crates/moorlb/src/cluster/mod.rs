//! The Kubernetes API: connecting, reading into a snapshot, and writing.

mod change;
mod doubt;
mod error;
pub(crate) mod events;
mod kinds;
pub(crate) mod metallb;
pub(crate) mod status;
pub(crate) mod watch;

pub(crate) use change::Change;
pub(crate) use doubt::Doubt;
pub(crate) use error::{ApiError, request};

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Args;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::jiff::Timestamp;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, Resource};
use moorlb_api::names;

const K3S_KUBECONFIG: &str = "/etc/rancher/k3s/k3s.yaml";

#[derive(Args)]
#[group(skip)]
pub(crate) struct Options {
    /// The kubeconfig to use [default: KUBECONFIG, ~/.kube/config, the pod's service account, or k3s's]
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// MoorLB's own namespace
    #[arg(long, global = true, env = "MOORLB_NAMESPACE", default_value = names::NAMESPACE, value_name = "NAME")]
    pub(crate) system_namespace: String,
    /// Where to read MetalLB's objects: auto finds its namespace, and none does without them
    #[arg(long, global = true, env = "MOORLB_METALLB_NAMESPACE", default_value = metallb::AUTO, value_name = "NAME")]
    pub(crate) metallb_namespace: String,
}

#[derive(Clone)]
pub(crate) struct Cluster {
    pub(crate) client: Client,
    /// MoorLB's own namespace.
    pub(crate) namespace: String,
    pub(crate) metallb_namespace: String,
}

impl Options {
    /// Whether the command line itself names a cluster.
    pub(crate) fn is_named(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some()
    }

    /// Sends nothing yet, so it succeeds while the API server is away.
    pub(crate) async fn connect(&self) -> Result<Cluster> {
        let mut config = self.config().await?;
        config.connect_timeout = Some(Duration::from_secs(5));
        // The server ends each watch in time, so a longer silence is a dead connection.
        config.read_timeout = Some(Duration::from_secs(u64::from(watch::SECONDS) + 10));
        let client = Client::try_from(config)
            .map_err(|error| anyhow!("the kubeconfig's credentials are unusable ({error}): check it with kubectl"))?;
        Ok(Cluster {
            client,
            namespace: self.system_namespace.clone(),
            metallb_namespace: self.metallb_namespace.clone(),
        })
    }

    async fn config(&self) -> Result<Config> {
        const REMEDY: &str = "name a valid one with --kubeconfig or KUBECONFIG";
        let named = std::env::var_os("KUBECONFIG").filter(|paths| !paths.is_empty());
        let home = std::env::home_dir().map(|home| home.join(".kube/config")).filter(|path| path.exists());
        let (source, file) = if let Some(path) = &self.kubeconfig {
            (path.clone(), Kubeconfig::read_from(path))
        } else if let Some(paths) = named.map(PathBuf::from).or(home) {
            (paths, Kubeconfig::read())
        } else if let Ok(config) = Config::incluster() {
            return Ok(config);
        } else if Path::new(K3S_KUBECONFIG).exists() {
            (K3S_KUBECONFIG.into(), Kubeconfig::read_from(K3S_KUBECONFIG))
        } else {
            return Err(anyhow!("found no kubeconfig, and this is not a pod: {REMEDY}"));
        };
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let config = async { Config::from_custom_kubeconfig(file?, &options).await }.await;
        config.map_err(|error| {
            anyhow!("cannot use the kubeconfig {} ({}): {REMEDY}", source.display(), error::cause(&error))
        })
    }
}

impl Cluster {
    /// Whether the API server is new enough to keep `ipMode` in a Service's status.
    pub(crate) async fn stores_ip_mode(&self) -> Result<bool, ApiError> {
        let version = request(self.client.apiserver_version()).await?;
        // Some distributions write the minor version as "29+".
        Ok(version.minor.trim_end_matches('+').parse::<u32>().map_or(true, |minor| minor >= 30))
    }

    /// The objects of one kind in MoorLB's own namespace.
    pub(crate) fn own<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    pub(crate) fn all<K: Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }
}

/// Unix seconds.
pub(crate) fn now() -> i64 {
    Timestamp::now().as_second()
}
