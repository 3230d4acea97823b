//! Follows the Secret with a peering's password. The password stays in memory: it is in no snapshot, report or log.

use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::api::DynamicObject;
use kube::{Api, Resource};
use moorlb_cluster::{ApiError, metallb, watch_one};
use moorlb_compat::metallb::Kind;
use moorlb_kernel::peering::Password;
use moorlb_plan::model::{Keeper, SecretKey};
use moorlb_plan::text::quote;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

/// The watch ends with its last clone.
#[derive(Clone)]
pub(super) struct PasswordWatch {
    place: SecretKey,
    found: watch::Receiver<Found>,
}

/// Neither field is set until the API server has answered.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Found {
    /// The last usable one, so that deleting the Secret by mistake ends no peering.
    pub password: Option<Password>,
    pub problem: Option<String>,
}

impl PasswordWatch {
    pub(super) fn start(secrets: Api<Secret>, place: SecretKey) -> Self {
        let (sender, found) = watch::channel(Found::default());
        let watched = place.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = sender.closed() => {}
                () = follow(secrets, &watched, &sender) => {}
            }
        });
        Self { place, found }
    }

    pub(super) fn place(&self) -> &SecretKey {
        &self.place
    }

    pub(super) fn found(&mut self) -> Found {
        self.found.borrow_and_update().clone()
    }

    pub(super) async fn changed(&mut self) {
        if self.found.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

async fn follow(secrets: Api<Secret>, place: &SecretKey, sender: &watch::Sender<Found>) {
    let client = secrets.clone().into_client();
    match &place.keeper {
        Keeper::OwnSecret => follow_object("Secret", secrets, place, read, sender).await,
        Keeper::MetalLbSecret(namespace) => {
            follow_object("Secret", Api::namespaced(client, namespace), place, read, sender).await;
        }
        Keeper::MetalLbPeer(namespace) => {
            let peers = Api::namespaced_with(client, namespace, &metallb::resource(Kind::Peer));
            follow_object("MetalLB's BGPPeer", peers, place, read_inline, sender).await;
        }
    }
}

async fn follow_object<K: Resource + Clone + DeserializeOwned + Send + 'static>(
    kind: &str,
    objects: Api<K>,
    place: &SecretKey,
    read: fn(&K, &str) -> Result<Password, String>,
    sender: &watch::Sender<Found>,
) {
    let name = format!("{kind} {}/{}", objects.namespace().unwrap_or_default(), place.secret);
    let mut versions = watch_one(&objects, &place.secret);
    while let Some(version) = versions.next().await {
        let outcome = match version {
            Ok(Some(secret)) => read(&secret, &place.key).map_err(|why| format!("{name} {why}")),
            Ok(None) => Err(format!("{name} does not exist; create it with the key {}", quote(&place.key))),
            // The cause is not shown: it could quote the password.
            Err(ApiError::Unreadable(_)) => Err(format!("{name} cannot be read; create it afresh")),
            Err(_) if *sender.borrow() == Found::default() => {
                Err(format!("{name} cannot be read; the API server is away, or no Role lets the agent watch it"))
            }
            Err(_) => continue,
        };
        let last = sender.borrow().password.clone();
        sender.send_replace(Found { password: outcome.clone().ok().or(last), problem: outcome.err() });
    }
}

fn read_inline(peer: &DynamicObject, field: &str) -> Result<Password, String> {
    let password = peer.data["spec"][field].as_str().and_then(|text| Password::new(text.as_bytes()));
    password.ok_or_else(|| format!("needs 1 to {} bytes in spec.{field}", Password::MAX_BYTES))
}

fn read(secret: &Secret, key: &str) -> Result<Password, String> {
    let key_name = quote(key);
    let value = secret.data.as_ref().and_then(|data| data.get(key));
    let value = value.ok_or_else(|| format!("has no key {key_name}; add it, or set spec.passwordSecret.key"))?;
    // `echo` and editors add a line break, which no router's password has.
    let length = value.0.iter().rposition(|byte| !b"\r\n".contains(byte)).map_or(0, |last| last + 1);
    Password::new(&value.0[..length])
        .ok_or_else(|| format!("needs a password of 1 to {} bytes in its key {key_name}", Password::MAX_BYTES))
}
