//! Manifests as people save them, converted without a cluster.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ConfigMap, Secret, Service};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use moorlb_api::bgp::BgpPeerSpec;
use serde::Deserialize;
use serde_json::Value;

use crate::metallb::{self, Kind, Object};
use crate::{Conversion, Note, Product, kubevip};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this is neither YAML nor JSON: {0}")]
    Syntax(String),
    #[error("{object} cannot be read ({cause}): correct it")]
    Unreadable { object: String, cause: serde_json::Error },
    #[error("{0} has no apiVersion: add it")]
    NoVersion(String),
    #[error("one {0} has no metadata.name: add it")]
    NoName(String),
}

#[derive(Default)]
pub struct Manifests {
    objects: BTreeMap<(Kind, String), Object>,
    passwords: BTreeMap<String, String>,
    conversion: Conversion,
}

impl Manifests {
    /// Takes in one file of YAML or JSON documents. `remarks` says what does not carry over of a Service.
    pub fn read(&mut self, text: &str, remarks: &impl Fn(Service) -> Vec<Note>) -> Result<(), Error> {
        documents(text)?.iter().try_for_each(|document| self.add(document, remarks))
    }

    /// `namespace` is MoorLB's. A peer that `check` refuses is left out.
    pub fn convert(self, namespace: &str, check: impl Fn(&BgpPeerSpec) -> Result<(), String>) -> Conversion {
        let Self { objects, passwords, mut conversion } = self;
        let translation = metallb::translate(objects.values());
        conversion.add_metallb(translation, namespace, |name| passwords.get(name).cloned(), check);
        conversion
    }

    fn add(&mut self, document: &Value, remarks: &impl Fn(Service) -> Vec<Note>) -> Result<(), Error> {
        let text = |field: &str| document[field].as_str().unwrap_or_default();
        if let Some(items) = document.as_array().or(document["items"].as_array()) {
            for mut item in items.iter().filter(|item| item.is_object()).cloned() {
                // The API server's own lists name the kind only once.
                if let Some(kind) = text("kind").strip_suffix("List").filter(|_| item["kind"].is_null()) {
                    item["kind"] = kind.into();
                    item["apiVersion"] = text("apiVersion").into();
                }
                self.add(&item, remarks)?;
            }
            return Ok(());
        }
        let kind = text("kind");
        let name = document["metadata"]["name"].as_str().unwrap_or_default();
        let unreadable = |cause| Error::Unreadable { object: format!("{kind} {name}"), cause };
        match (text("apiVersion").split('/').next().unwrap_or_default(), kind) {
            (metallb::GROUP, "ServiceL2Status" | "ServiceBGPStatus" | "ConfigurationState") => {}
            (metallb::GROUP, _) => {
                let metadata = ObjectMeta::deserialize(&document["metadata"]).map_err(unreadable)?;
                self.add_metallb(kind, metadata, document["spec"].clone())?;
            }
            ("", _) if Kind::named(kind).is_some() => return Err(Error::NoVersion(format!("{kind} {name}"))),
            ("v1", "ConfigMap") if name == kubevip::CONFIG_MAP => {
                let map = ConfigMap::deserialize(document).map_err(unreadable)?;
                kubevip::translate(&map.data.unwrap_or_default(), &mut self.conversion);
            }
            // The rest are most often unrelated, so one that cannot be read is not ours to complain of.
            ("v1", "ConfigMap") => self
                .conversion
                .notes
                .extend(metallb::unconverted(&ConfigMap::deserialize(document).unwrap_or_default())),
            ("v1", "Secret") => {
                let password = metallb::password_in(&Secret::deserialize(document).unwrap_or_default());
                self.passwords.extend(password.map(|password| (name.to_owned(), password)));
            }
            ("v1", "Service") => {
                self.conversion.notes.extend(remarks(Service::deserialize(document).unwrap_or_default()))
            }
            _ => {}
        }
        Ok(())
    }

    fn add_metallb(&mut self, kind_name: &str, metadata: ObjectMeta, spec: Value) -> Result<(), Error> {
        let Some(name) = metadata.name.clone().filter(|name| !name.is_empty()) else {
            return Err(Error::NoName(kind_name.to_owned()));
        };
        let object = format!("{kind_name} {name}");
        self.conversion.found.insert(Product::MetalLb);
        let Some(kind) = Kind::named(kind_name) else {
            self.conversion.note(object, "It is left out: MetalLB 0.14 and later have no such kind.");
            return Ok(());
        };
        let earlier = self.objects.insert((kind, name), Object { kind, metadata, spec: spec.clone() });
        if earlier.is_some_and(|earlier| earlier.spec != spec) {
            self.conversion.note(object, "It is given more than once, and the last one counts.");
        }
        Ok(())
    }
}

fn documents(text: &str) -> Result<Vec<Value>, Error> {
    if let Ok(documents) = serde_json::Deserializer::from_str(text).into_iter().collect() {
        return Ok(documents);
    }
    // A dump of a whole cluster is beyond the default budget, and a snippet could show a password.
    let budget = serde_saphyr::budget! { max_events: usize::MAX, max_nodes: usize::MAX, max_documents: usize::MAX };
    let options = serde_saphyr::options! { budget: budget, with_snippet: false };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| Error::Syntax(error.to_string()))
}
