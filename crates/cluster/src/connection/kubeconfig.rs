//! Finding the kubeconfig, and reading it with the files that it refers to.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::Config;
use kube::config::{AuthInfo, Kubeconfig};
use secrecy::ExposeSecret;

use super::proxy::Proxy;
use super::tls::Identity;
use crate::error::cause;

const K3S_KUBECONFIG: &str = "/etc/rancher/k3s/k3s.yaml";
const REMEDY: &str = "name a valid one with --kubeconfig or KUBECONFIG";

#[derive(Clone)]
pub(crate) enum Source {
    /// Of several files, the first to set something wins.
    Files {
        paths: Vec<PathBuf>,
        context: Option<String>,
    },
    Pod,
}

/// All that a client is made from.
pub(super) struct Access {
    /// With the context that was current, so that `kubectl config use-context` moves no running process.
    pub(super) source: Source,
    pub(super) config: Config,
    pub(super) identity: Option<Identity>,
    pub(super) proxy: Option<Proxy>,
    /// Changes with the credentials, the certificate authority and the proxy.
    pub(super) fingerprint: u64,
}

impl Source {
    pub(crate) fn find(named: Option<&Path>, context: Option<String>) -> Result<Self> {
        let listed = std::env::var_os("KUBECONFIG").filter(|paths| !paths.is_empty());
        let home = std::env::home_dir().map(|home| home.join(".kube/config")).filter(|path| path.exists());
        let paths = if let Some(path) = named {
            vec![path.to_owned()]
        } else if let Some(paths) = listed {
            std::env::split_paths(&paths).filter(|path| !path.as_os_str().is_empty()).collect()
        } else if let Some(path) = home {
            vec![path]
        } else if Config::incluster().is_ok() {
            return Ok(Self::Pod);
        } else if Path::new(K3S_KUBECONFIG).exists() {
            vec![K3S_KUBECONFIG.into()]
        } else {
            bail!("found no kubeconfig, and this is not a pod: {REMEDY}");
        };
        Ok(Self::Files { paths, context })
    }

    /// A pipe has nothing more to give, and opening it may wait for ever.
    pub(super) fn can_be_read_again(&self) -> bool {
        let is_pipe = |path: &PathBuf| path.metadata().is_ok_and(|file| !file.is_file());
        !matches!(self, Self::Files { paths, .. } if paths.iter().any(is_pipe))
    }
}

impl Access {
    pub(super) fn read(mut source: Source) -> Result<Self> {
        let (mut config, proxy) = match &mut source {
            Source::Pod => {
                let unusable = |error| anyhow!("cannot use the pod's service account ({})", cause(&error));
                (Config::incluster().map_err(unusable)?, None)
            }
            Source::Files { paths, context } => {
                let (config, named_proxy) = load(paths, context).map_err(|error| {
                    let paths = moorlb_plan::text::join(paths.iter().map(|path| path.display()));
                    anyhow!("cannot use the kubeconfig {paths} ({}): {REMEDY}", cause(&error))
                })?;
                let proxy = Proxy::choose(&config.cluster_url, named_proxy, |name| std::env::var(name).ok())?;
                (config, proxy)
            }
        };
        let identity = read_files(&mut config.auth_info)?;
        let mut hasher = DefaultHasher::new();
        serde_json::to_value(&config.auth_info)?.to_string().hash(&mut hasher);
        (&identity, &proxy, &config.root_cert, &config.tls_server_name, config.accept_invalid_certs).hash(&mut hasher);
        Ok(Self { source, config, identity, proxy, fingerprint: hasher.finish() })
    }
}

/// Also returns the cluster's `proxy-url`, and fills in the context.
fn load(
    paths: &[PathBuf],
    context: &mut Option<String>,
) -> Result<(Config, Option<String>), kube::config::KubeconfigError> {
    // kubectl passes over the files of a list that do not exist.
    let any_exists = paths.iter().any(|path| path.exists());
    let mut present = paths.iter().filter(|path| path.exists() || !any_exists);
    let mut file = present.try_fold(Kubeconfig::default(), |all, path| all.merge(Kubeconfig::read_from(path)?))?;
    *context = context.take().or(file.current_context.take());
    file.current_context.clone_from(context);

    let chosen = file.contexts.iter().find(|named| Some(&named.name) == context.as_ref());
    let chosen = chosen.and_then(|named| Some(&named.context.as_ref()?.cluster));
    let cluster = file.clusters.iter_mut().find(|named| Some(&named.name) == chosen);
    // Without a value here, kube reads HTTPS_PROXY by rules of its own, and fails on some that kubectl accepts.
    let proxy = cluster.and_then(|named| named.cluster.as_mut()?.proxy_url.replace("unused".to_owned()));
    let mut config = Config::try_from(file)?;
    if let Some(told) = config.auth_info.exec.as_mut().and_then(|plugin| plugin.cluster.as_mut()) {
        told.proxy_url.clone_from(&proxy);
    }
    Ok((config, proxy))
}

/// Puts the token in place of its file, and takes the client certificate out.
fn read_files(user: &mut AuthInfo) -> Result<Option<Identity>> {
    if let Some(path) = user.token_file.take() {
        match read("token", None, Some(path)) {
            Ok(token) => user.token = token.map(|token| String::from_utf8_lossy(&token).trim().into()),
            Err(error) if user.token.is_none() => return Err(error),
            Err(_) => {}
        }
    }
    let certificate = user.client_certificate_data.take();
    let key = user.client_key_data.take();
    let certificate = read("client certificate", certificate.as_deref(), user.client_certificate.take())?;
    match (certificate, read("client key", key.as_ref().map(ExposeSecret::expose_secret), user.client_key.take())?) {
        (Some(certificate), Some(key)) => Ok(Some(Identity { certificate, key })),
        (Some(_), None) => bail!("the kubeconfig has a client certificate and no key: add client-key to its user"),
        (None, _) => Ok(None),
    }
}

fn read(what: &str, data: Option<&str>, path: Option<String>) -> Result<Option<Vec<u8>>> {
    match (data.filter(|data| !data.is_empty()), path.filter(|path| !path.is_empty())) {
        (Some(data), _) => BASE64_STANDARD
            .decode(data.replace(['\r', '\n'], ""))
            .map(Some)
            .map_err(|_| anyhow!("the kubeconfig's {what} is not base64: get a new kubeconfig")),
        (None, Some(path)) => std::fs::read(&path)
            .map(Some)
            .map_err(|error| anyhow!("cannot read the {what} {path} ({error}): check the path and its permissions")),
        (None, None) => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kubeconfig(current: &str, token: &str) -> String {
        format!(
            "{{current-context: {current}, users: [{{name: me, user: {{token: {token}}}}}],
              clusters: [{{name: a, cluster: {{server: 'https://127.0.0.1'}}}}, {{name: b, cluster: {{server: 'https://127.0.0.2'}}}}],
              contexts: [{{name: a, context: {{cluster: a, user: me}}}}, {{name: b, context: {{cluster: b, user: me}}}}]}}"
        )
    }

    #[test]
    fn reading_again_takes_new_credentials_and_keeps_the_context() {
        let directory = tempfile::tempdir().unwrap();
        let paths = vec![directory.path().join("absent"), directory.path().join("config")];
        let read = |source: &Source, text| {
            std::fs::write(&paths[1], text).unwrap();
            Access::read(source.clone()).unwrap()
        };
        let first = read(&Source::Files { paths: paths.clone(), context: None }, kubeconfig("a", "old"));
        let switched = read(&first.source, kubeconfig("b", "old"));
        assert_eq!((switched.config.cluster_url.host(), switched.fingerprint), (Some("127.0.0.1"), first.fingerprint));
        assert_ne!(read(&first.source, kubeconfig("a", "new")).fingerprint, first.fingerprint);
    }
}
