//! MetalLB's configuration, translated into pools and peers.
//!
//! MetalLB rejects its whole configuration over one mistake. Here a mistake costs only the object that has it, and
//! whatever is not carried over gets a [`Note`].

mod peer;
mod pool;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use moorlb_api::names::NODES_POOL;
use moorlb_api::{AddressPool, BgpPeer};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Note;

pub const GROUP: &str = "metallb.io";
/// Where MetalLB's own manifests install it.
pub const NAMESPACE: &str = "metallb-system";
/// The key of a `passwordSecret`.
pub const PASSWORD_KEY: &str = "password";
/// Those that [`unconverted`] has something to say about.
pub const CONFIG_MAPS: [&str; 2] = ["config", "bgpextras"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Pool,
    L2Advertisement,
    BgpAdvertisement,
    Peer,
    BfdProfile,
    Community,
}

/// One of MetalLB's objects, its spec still unread.
#[derive(Clone, Debug, PartialEq)]
pub struct Object {
    pub kind: Kind,
    pub metadata: ObjectMeta,
    pub spec: Value,
}

#[derive(Clone, Debug, Default)]
pub struct Translation {
    pub pools: Vec<Pool>,
    pub peers: Vec<Peer>,
    pub notes: Vec<Note>,
}

#[derive(Clone, Debug)]
pub struct Pool {
    pub pool: AddressPool,
    /// The notes that bear on this pool's Services.
    pub notes: Vec<Note>,
}

#[derive(Clone, Debug)]
pub struct Peer {
    /// Its `passwordSecret` names a Secret in MoorLB's namespace, which a migration makes from `password`.
    pub peer: BgpPeer,
    pub password: Option<Password>,
}

/// Where MetalLB has a peer's password.
#[derive(Clone, Debug, PartialEq)]
pub enum Password {
    /// In the BGPPeer itself.
    Inline(String),
    /// In the Secret of this name, in MetalLB's namespace.
    Secret(String),
}

/// `objects` are those of one namespace. Their order does not matter.
pub fn translate<'a>(objects: impl IntoIterator<Item = &'a Object>) -> Translation {
    let mut objects: Vec<_> = objects.into_iter().collect();
    objects.sort_by_key(|object| (object.kind, object.name()));
    let mut of_routing = Vec::new();
    let mut notes = Vec::new();
    let peers = peer::translate(&objects, &mut of_routing);
    let pools = pool::translate(&objects, &of_routing, &mut notes);
    notes.extend(of_routing);
    notes.sort();
    notes.dedup();
    Translation { pools, peers, notes }
}

/// The name that one of MetalLB's pools has here, where `nodes` means the nodes' own addresses.
pub fn pool_name(name: &str) -> &str {
    if name == NODES_POOL { "metallb-nodes" } else { name }
}

pub fn password_in(secret: &Secret) -> Option<String> {
    let typed = secret.string_data.as_ref().and_then(|data| data.get(PASSWORD_KEY).cloned());
    typed.or_else(|| String::from_utf8(secret.data.as_ref()?.get(PASSWORD_KEY)?.0.clone()).ok())
}

/// A note on one of MetalLB's ConfigMaps, if it holds configuration.
pub fn unconverted(map: &ConfigMap) -> Option<Note> {
    let value = |key: &str| map.data.as_ref().and_then(|data| data.get(key)).map_or("", |value| value.trim());
    let message = if value("config").contains("address-pools") {
        "It is in the format of MetalLB before 0.13, which is not read. Convert it with MetalLB's configmaptocrs first."
    } else if map.name_any() == "bgpextras" && !value("extras").is_empty() {
        "Its FRR configuration has no effect: MoorLB does not use FRR."
    } else {
        return None;
    };
    Some(Note { object: format!("ConfigMap {}", map.name_any()), message: message.to_owned() })
}

impl Kind {
    pub const ALL: [Self; 6] =
        [Self::Pool, Self::L2Advertisement, Self::BgpAdvertisement, Self::Peer, Self::BfdProfile, Self::Community];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }

    pub fn name(self) -> &'static str {
        self.names().0
    }

    pub fn plural(self) -> &'static str {
        self.names().1
    }

    /// The stored version, which can be read after MetalLB's conversion webhook has gone.
    pub fn version(self) -> &'static str {
        if self == Self::Peer { "v1beta2" } else { "v1beta1" }
    }

    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Pool => ("IPAddressPool", "ipaddresspools"),
            Self::L2Advertisement => ("L2Advertisement", "l2advertisements"),
            Self::BgpAdvertisement => ("BGPAdvertisement", "bgpadvertisements"),
            Self::Peer => ("BGPPeer", "bgppeers"),
            Self::BfdProfile => ("BFDProfile", "bfdprofiles"),
            Self::Community => ("Community", "communities"),
        }
    }
}

impl Object {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    fn note(&self, message: impl Into<String>) -> Note {
        Note { object: format!("{} {}", self.kind.name(), self.name()), message: message.into() }
    }

    /// What the translated object inherits.
    fn identity(&self, name: &str) -> ObjectMeta {
        let ObjectMeta { labels, creation_timestamp, .. } = self.metadata.clone();
        ObjectMeta { name: Some(name.to_owned()), labels, creation_timestamp, ..ObjectMeta::default() }
    }

    /// Names every field that `T` has no use for, and the field that makes a spec unreadable.
    fn read<T: DeserializeOwned>(&self, notes: &mut Vec<Note>) -> Option<T> {
        let spec = if self.spec.is_null() { Value::Object(Default::default()) } else { without_nulls(&self.spec) };
        match Spec::<T>::deserialize(&spec) {
            Ok(Spec { known, unknown }) => {
                let unused =
                    |field| self.note(format!("spec.{field} is not a field that MoorLB knows, and has no effect."));
                notes.extend(unknown.keys().map(|field| unused(field.escape_debug())));
                Some(known)
            }
            Err(error) => {
                let is_culprit = |(field, value): &(&String, &Value)| {
                    T::deserialize(Value::from_iter([(field.as_str(), (*value).clone())])).is_err()
                };
                let message = match spec.as_object().into_iter().flatten().find(is_culprit) {
                    // The error would quote it.
                    Some((field, _)) if field == "password" => "spec.password is not a string".to_owned(),
                    Some((field, _)) => format!("spec.{field} cannot be read ({error})"),
                    None => format!("spec cannot be read ({error})"),
                };
                notes.push(self.note(format!("{message}, so the object is left out. Correct it.")));
                None
            }
        }
    }
}

#[derive(Deserialize)]
struct Spec<T> {
    #[serde(flatten)]
    known: T,
    #[serde(flatten)]
    unknown: BTreeMap<String, Value>,
}

fn of_kind<'a>(objects: &[&'a Object], kind: Kind) -> impl Iterator<Item = &'a Object> {
    objects.iter().copied().filter(move |object| object.kind == kind)
}

/// As the API server does, so that a key with nothing after it means the default.
fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Object(fields) => {
            let set = fields.iter().filter(|(_, value)| !value.is_null());
            set.map(|(name, value)| (name.as_str(), without_nulls(value))).collect()
        }
        Value::Array(items) => items.iter().map(without_nulls).collect(),
        other => other.clone(),
    }
}
