//! The objects that take the place of another load balancer's configuration.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use moorlb_api::bgp::BgpPeerSpec;
use moorlb_api::{AddressPool, BgpPeer};
use serde::Serialize;

use crate::metallb::{self, Password, Translation};
use crate::{Note, Product};

#[derive(Default, Serialize)]
pub struct Conversion {
    pub found: BTreeSet<Product>,
    pub pools: Vec<AddressPool>,
    pub peers: Vec<BgpPeer>,
    /// The peers' passwords.
    pub secrets: Vec<Secret>,
    /// What does not carry over.
    pub notes: Vec<Note>,
}

impl Conversion {
    /// `secret` looks up one of MetalLB's Secrets by name. `namespace` is MoorLB's.
    /// A peer that `check` refuses is left out.
    pub fn add_metallb(
        &mut self,
        translation: Translation,
        namespace: &str,
        secret: impl Fn(&str) -> Option<String>,
        check: impl Fn(&BgpPeerSpec) -> Result<(), String>,
    ) {
        self.notes.extend(translation.notes);
        // Labels stay behind: by them Helm or Argo CD would take the new object for theirs, and prune it.
        let bare = |metadata: ObjectMeta| ObjectMeta { name: metadata.name, ..ObjectMeta::default() };
        let pools = translation.pools.into_iter().map(|theirs| theirs.pool);
        self.pools.extend(pools.map(|pool| AddressPool { metadata: bare(pool.metadata), ..pool }));
        for metallb::Peer { peer, password } in translation.peers {
            let object = format!("BGPPeer {}", peer.metadata.name.as_deref().unwrap_or_default());
            if let Err(why) = check(&peer.spec) {
                self.note(object, format!("It is left out, because its translation is invalid: {why}."));
                continue;
            }
            let name = peer.spec.password_secret.as_ref().map(|secret| secret.name.clone());
            let password = password.map(|password| match password {
                Password::Inline(text) => Ok(text),
                Password::Secret(theirs) => secret(&theirs).ok_or(theirs),
            });
            match name.zip(password) {
                Some((name, Ok(password))) => self.secrets.push(password_secret(namespace, name, password)),
                Some((name, Err(theirs))) => self.note(
                    object,
                    format!(
                        "Its Secret {theirs} was not found. Create the Secret {namespace}/{name}, with the key password."
                    ),
                ),
                None => {}
            }
            self.peers.push(BgpPeer { metadata: bare(peer.metadata), ..peer });
        }
    }

    pub fn note(&mut self, object: impl Into<String>, message: impl Into<String>) {
        self.notes.push(Note { object: object.into(), message: message.into() });
    }
}

fn password_secret(namespace: &str, name: String, password: String) -> Secret {
    Secret {
        metadata: ObjectMeta { name: Some(name), namespace: Some(namespace.to_owned()), ..ObjectMeta::default() },
        string_data: Some([(metallb::PASSWORD_KEY.to_owned(), password)].into()),
        ..Secret::default()
    }
}
