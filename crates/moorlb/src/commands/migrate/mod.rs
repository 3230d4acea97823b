//! `moorlb migrate`: from ServiceLB, MetalLB or kube-vip to MoorLB's own objects, with the same addresses.

mod apply;
mod files;
mod forecast;
mod kubevip;
mod render;
mod survey;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use moorlb_api::metallb::{self, Note, Password, Translation};
use moorlb_api::{AddressPool, BgpPeer};
use moorlb_plan::bgp::Config;
use moorlb_plan::{Key, text};
use serde::Serialize;

use super::others::Product;
use super::output::Output;
use crate::cluster;

#[derive(Args)]
#[group(skip)]
pub(crate) struct Options {
    /// Convert this file or directory, or - for standard input, and leave the cluster alone; can be repeated
    #[arg(short, long = "filename", value_name = "FILE", conflicts_with = "apply")]
    files: Vec<PathBuf>,
    /// Create the objects, and remove ServiceLB's DaemonSets and stranded finalizers
    #[arg(long)]
    apply: bool,
    /// Apply even though a Service would lose an address
    #[arg(long, requires = "apply")]
    accept_losses: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Migration {
    found: BTreeSet<Product>,
    pools: Vec<AddressPool>,
    peers: Vec<BgpPeer>,
    /// The peers' passwords. Those read from a cluster are never printed.
    secrets: Vec<Secret>,
    services: Vec<Move>,
    daemon_sets_to_delete: Vec<Key>,
    finalizers_to_remove: Vec<Key>,
    /// What does not carry over.
    notes: Vec<Note>,
    /// What the operator must do.
    steps: Vec<String>,
    applied: bool,
}

#[derive(Debug, Serialize)]
struct Move {
    service: Key,
    before: Vec<IpAddr>,
    after: Vec<IpAddr>,
    lost: Vec<IpAddr>,
    pool: Option<String>,
    /// It needs the addresses annotation to return to `before`.
    pinned: bool,
}

pub(crate) async fn run(access: &cluster::Options, options: &Options) -> Result<()> {
    if !options.files.is_empty() {
        let migration = files::convert(&options.files, &access.system_namespace)?;
        return options.output.show(&migration, render::as_yaml);
    }
    let survey = survey::Survey::take(&access.connect().await?).await?;
    let mut migration = survey.migration().await?;
    let obstacle = survey.obstacle().or_else(|| migration.losses().filter(|_| !options.accept_losses));
    if options.apply && obstacle.is_none() {
        apply::run(survey.cluster(), &migration).await?;
        migration.applied = true;
    }
    migration.steps = survey.steps(&migration);
    migration.secrets.iter_mut().for_each(|secret| (secret.data, secret.string_data) = (None, None));
    options.output.show(&migration, render::as_report)?;
    match obstacle.filter(|_| options.apply) {
        Some(obstacle) => bail!("nothing was changed: {obstacle}"),
        None => Ok(()),
    }
}

impl Migration {
    /// `secret` looks up one of MetalLB's Secrets by name. `namespace` is MoorLB's.
    fn add_metallb(&mut self, translation: Translation, namespace: &str, secret: impl Fn(&str) -> Option<String>) {
        self.notes.extend(translation.notes);
        // Labels stay behind: by them Helm or Argo CD would take the new object for theirs, and prune it.
        let bare = |metadata: ObjectMeta| ObjectMeta { name: metadata.name, ..ObjectMeta::default() };
        let pools = translation.pools.into_iter().map(|theirs| theirs.pool);
        self.pools.extend(pools.map(|pool| AddressPool { metadata: bare(pool.metadata), ..pool }));
        for metallb::Peer { peer, password } in translation.peers {
            let object = format!("BGPPeer {}", peer.metadata.name.as_deref().unwrap_or_default());
            if let Err(why) = Config::read(&peer.spec) {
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

    fn note(&mut self, object: impl Into<String>, message: impl Into<String>) {
        self.notes.push(Note { object: object.into(), message: message.into() });
    }

    fn losses(&self) -> Option<String> {
        let losers = text::some(self.services.iter().filter(|one| !one.lost.is_empty()).map(|one| &one.service));
        (!losers.is_empty())
            .then(|| format!("{losers} would lose an address. Mend the causes, or add --accept-losses."))
    }

    fn has_work(&self) -> bool {
        let objects = self.pools.len() + self.peers.len();
        let removals = self.daemon_sets_to_delete.len() + self.finalizers_to_remove.len();
        objects + removals > 0 || self.services.iter().any(|one| one.pinned)
    }
}

fn password_secret(namespace: &str, name: String, password: String) -> Secret {
    Secret {
        metadata: ObjectMeta { name: Some(name), namespace: Some(namespace.to_owned()), ..ObjectMeta::default() },
        string_data: Some([(metallb::PASSWORD_KEY.to_owned(), password)].into()),
        ..Secret::default()
    }
}

fn password_in(secret: &Secret) -> Option<String> {
    let typed = secret.string_data.as_ref().and_then(|data| data.get(metallb::PASSWORD_KEY).cloned());
    typed.or_else(|| String::from_utf8(secret.data.as_ref()?.get(metallb::PASSWORD_KEY)?.0.clone()).ok())
}
