//! Converting manifests as people save them, without a cluster.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Result, anyhow, bail};
use k8s_openapi::api::core::v1::{self as core, ConfigMap, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use moorlb_api::metallb::{self, Kind, Note, Object};
use moorlb_net::read_text;
use moorlb_plan::Snapshot;
use moorlb_plan::model::Service;
use serde::Deserialize;
use serde_json::Value;

use super::{Migration, forecast, kubevip, password_in};
use crate::commands::others::Product;

const MOST_MIB: u64 = 64;
/// Those that [`unconverted`] has something to say about.
pub(super) const METALLB_CONFIG_MAPS: [&str; 2] = ["config", "bgpextras"];

#[derive(Default)]
struct Collection {
    objects: BTreeMap<(Kind, String), Object>,
    passwords: BTreeMap<String, String>,
    migration: Migration,
}

/// `namespace` is MoorLB's.
pub(super) fn convert(paths: &[PathBuf], namespace: &str) -> Result<Migration> {
    let mut collection = Collection::default();
    for path in paths {
        let named = |path: &Path, error: anyhow::Error| anyhow!("{}: {error}", path.display());
        for file in files_at(path).map_err(|error| named(path, error.into()))? {
            let mut add = || documents(&read(&file)?)?.iter().try_for_each(|document| collection.add(document));
            add().map_err(|error| named(&file, error))?;
        }
    }
    let Collection { objects, passwords, mut migration } = collection;
    migration.add_metallb(metallb::translate(objects.values()), namespace, |name| passwords.get(name).cloned());
    if migration.found.is_empty() && migration.notes.is_empty() {
        bail!("found nothing to convert: give it MetalLB's objects, or the ConfigMap {}", kubevip::CONFIG_MAP);
    }
    let mut snapshot = Snapshot::default();
    forecast::add_pools(&mut snapshot, &migration.pools, 0);
    forecast::note_faults(&mut migration, &snapshot);
    Ok(migration)
}

/// As `kubectl -f` takes a directory.
fn files_at(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files
        .retain(|file| file.extension().is_some_and(|ending| ["yaml", "yml", "json"].iter().any(|one| ending == *one)));
    files.sort();
    Ok(files)
}

fn read(path: &Path) -> io::Result<String> {
    if path == Path::new("-") { read_text(io::stdin(), MOST_MIB) } else { read_text(fs::File::open(path)?, MOST_MIB) }
}

fn documents(text: &str) -> Result<Vec<Value>> {
    if let Ok(documents) = serde_json::Deserializer::from_str(text).into_iter().collect() {
        return Ok(documents);
    }
    // A dump of a whole cluster is beyond the default budget, and a snippet could show a password.
    let budget = serde_saphyr::budget! { max_events: usize::MAX, max_nodes: usize::MAX, max_documents: usize::MAX };
    let options = serde_saphyr::options! { budget: budget, with_snippet: false };
    serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| anyhow!("this is neither YAML nor JSON: {error}"))
}

impl Collection {
    fn add(&mut self, document: &Value) -> Result<()> {
        let text = |field: &str| document[field].as_str().unwrap_or_default();
        if let Some(items) = document.as_array().or(document["items"].as_array()) {
            for mut item in items.iter().filter(|item| item.is_object()).cloned() {
                // The API server's own lists name the kind only once.
                if let Some(kind) = text("kind").strip_suffix("List").filter(|_| item["kind"].is_null()) {
                    (item["kind"], item["apiVersion"]) = (kind.into(), text("apiVersion").into());
                }
                self.add(&item)?;
            }
            return Ok(());
        }
        let (kind, name) = (text("kind"), document["metadata"]["name"].as_str().unwrap_or_default());
        let unreadable = |error: serde_json::Error| anyhow!("{kind} {name} cannot be read ({error}): correct it");
        match (text("apiVersion").split('/').next().unwrap_or_default(), kind) {
            (metallb::GROUP, "ServiceL2Status" | "ServiceBGPStatus" | "ConfigurationState") => {}
            (metallb::GROUP, _) => {
                let metadata = ObjectMeta::deserialize(&document["metadata"]).map_err(unreadable)?;
                self.add_metallb(kind, metadata, document["spec"].clone())?;
            }
            ("", _) if Kind::named(kind).is_some() => bail!("{kind} {name} has no apiVersion: add it"),
            ("v1", "ConfigMap") if name == kubevip::CONFIG_MAP => {
                let map = ConfigMap::deserialize(document).map_err(unreadable)?;
                kubevip::translate(&map.data.unwrap_or_default(), &mut self.migration);
            }
            // The rest are most often unrelated, so one that cannot be read is not ours to complain of.
            ("v1", "ConfigMap") => {
                self.migration.notes.extend(unconverted(&ConfigMap::deserialize(document).unwrap_or_default()))
            }
            ("v1", "Secret") => {
                let password = password_in(&Secret::deserialize(document).unwrap_or_default());
                self.passwords.extend(password.map(|password| (name.to_owned(), password)));
            }
            ("v1", "Service") => {
                let service = Service::from(core::Service::deserialize(document).unwrap_or_default());
                for remark in forecast::remarks(&service).into_iter().filter(|_| service.wants_load_balancer) {
                    self.migration.note(format!("Service {}", service.key.as_str().trim_start_matches('/')), remark);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn add_metallb(&mut self, kind_name: &str, metadata: ObjectMeta, spec: Value) -> Result<()> {
        let Some(name) = metadata.name.clone().filter(|name| !name.is_empty()) else {
            bail!("one {kind_name} has no metadata.name: add it");
        };
        let object = format!("{kind_name} {name}");
        self.migration.found.insert(Product::MetalLb);
        let Some(kind) = Kind::named(kind_name) else {
            self.migration.note(object, "It is left out: MetalLB 0.14 and later have no such kind.");
            return Ok(());
        };
        let earlier = self.objects.insert((kind, name), Object { kind, metadata, spec: spec.clone() });
        if earlier.is_some_and(|earlier| earlier.spec != spec) {
            self.migration.note(object, "It is given more than once, and the last one counts.");
        }
        Ok(())
    }
}

pub(super) fn unconverted(map: &ConfigMap) -> Option<Note> {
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
