//! Reading manifests from files, without a cluster.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Result, anyhow, bail};
use k8s_openapi::api::core::v1 as core;
use moorlb_compat::manifests::Manifests;
use moorlb_compat::{Note, kubevip};
use moorlb_net::read_text;
use moorlb_plan::Snapshot;
use moorlb_plan::model::Service;

use super::{Migration, check_peer, forecast};

const MOST_MIB: u64 = 64;

/// `namespace` is MoorLB's.
pub(super) fn convert(paths: &[PathBuf], namespace: &str) -> Result<Migration> {
    let mut manifests = Manifests::default();
    let named = |path: &Path, error: anyhow::Error| anyhow!("{}: {error}", path.display());
    for path in paths {
        for file in files_at(path).map_err(|error| named(path, error.into()))? {
            let text = read(&file).map_err(|error| named(&file, error.into()))?;
            manifests.read(&text, &notes_on).map_err(|error| named(&file, error.into()))?;
        }
    }
    let mut converted = manifests.convert(namespace, check_peer);
    if converted.found.is_empty() && converted.notes.is_empty() {
        bail!("found nothing to convert: give it MetalLB's objects, or the ConfigMap {}", kubevip::CONFIG_MAP);
    }
    let mut snapshot = Snapshot::default();
    forecast::add_pools(&mut snapshot, &converted.pools, 0);
    forecast::note_faults(&mut converted, &snapshot);
    Ok(Migration { converted, ..Migration::default() })
}

fn notes_on(service: core::Service) -> Vec<Note> {
    let service = Service::from(service);
    if !service.wants_load_balancer {
        return Vec::new();
    }
    let object = format!("Service {}", service.key.as_str().trim_start_matches('/'));
    forecast::remarks(&service).into_iter().map(|message| Note { object: object.clone(), message }).collect()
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
