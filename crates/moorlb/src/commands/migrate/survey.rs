//! Reading a cluster as another load balancer has left it.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{Api, ResourceExt};
use moorlb_cluster::lease::Leader;
use moorlb_cluster::{ApiError, Cluster, read};
use moorlb_compat::kubevip;
use moorlb_compat::metallb::{self, Password, password_in};
use moorlb_compat::product::{METALLB_WEBHOOK, Product};
use moorlb_plan::{Snapshot, text};

use super::{Migration, check_peer, forecast};
use crate::commands::others::{MetalLb, Others};

pub(super) struct Survey {
    leader: Leader,
    others: Others,
    /// With MoorLB's own pools and peers only.
    snapshot: Snapshot,
}

impl Survey {
    pub(super) async fn take(cluster: &Cluster) -> Result<Self, ApiError> {
        let leader = Leader::read(cluster).await?;
        let others = Others::find(&leader).await?;
        let mut snapshot = leader.snapshot().await?;
        moorlb_plan::metallb::Translated::default().merge_into(&mut snapshot);
        Ok(Self { leader, others, snapshot })
    }

    pub(super) fn cluster(&self) -> &Cluster {
        &self.leader.cluster
    }

    pub(super) async fn migration(&self) -> Result<Migration, ApiError> {
        let others = &self.others;
        let mut migration = Migration {
            daemon_sets_to_delete: others.svclb_daemonsets.clone(),
            finalizers_to_remove: others.finalized.clone(),
            ..Migration::default()
        };
        migration.converted.found.extend(others.running.iter().map(|(product, _)| *product));
        if let Some(metallb) = &others.metallb {
            self.add_metallb(&mut migration, metallb).await?;
        }
        let maps = Api::<ConfigMap>::namespaced(self.cluster().client.clone(), kubevip::NAMESPACE);
        if let Some(map) = read::get(&maps, kubevip::CONFIG_MAP).await? {
            kubevip::translate(&map.data.unwrap_or_default(), &mut migration.converted);
        }
        // k3s deletes the DaemonSets itself when ServiceLB is turned off, and then only the finalizers tell.
        let has_traces = !others.finalized.is_empty() && !migration.converted.found.contains(&Product::KubeVip);
        if has_traces || !others.svclb_daemonsets.is_empty() || !others.servicelb_on.is_empty() {
            migration.converted.found.insert(Product::ServiceLb);
        }
        for (object, cause) in self.cluster().unreadables.all() {
            migration.converted.note(object, format!("It is left out, because it cannot be read ({cause})."));
        }
        self.leave_existing(&mut migration);
        forecast::complete(&mut migration, self.snapshot.clone(), &self.leader.settings, moorlb_cluster::now());
        Ok(migration)
    }

    async fn add_metallb(&self, migration: &mut Migration, theirs: &MetalLb) -> Result<(), ApiError> {
        let client = &self.cluster().client;
        let namespace = &theirs.namespace;
        let translation = metallb::translate(&theirs.objects);
        let mut passwords = BTreeMap::new();
        for peer in &translation.peers {
            let Some(Password::Secret(name)) = &peer.password else { continue };
            let secret = read::get(&Api::<Secret>::namespaced(client.clone(), namespace), name).await?;
            passwords.extend(secret.as_ref().and_then(password_in).map(|password| (name.clone(), password)));
        }
        migration.converted.found.insert(Product::MetalLb);
        migration.converted.add_metallb(
            translation,
            &self.cluster().namespace,
            |name| passwords.get(name).cloned(),
            check_peer,
        );
        for object in &theirs.elsewhere {
            let message = format!(
                "It is left out, because it is not in MetalLB's namespace, {namespace}. If MetalLB is elsewhere, set \
                 --metallb-namespace."
            );
            let place = object.metadata.namespace.as_deref().unwrap_or_default();
            migration.converted.note(format!("{} {place}/{}", object.kind.name(), object.name()), message);
        }
        for name in metallb::CONFIG_MAPS {
            let map = read::get(&Api::<ConfigMap>::namespaced(client.clone(), namespace), name).await?;
            migration.converted.notes.extend(map.as_ref().and_then(metallb::unconverted));
        }
        Ok(())
    }

    /// An object of MoorLB's is never overwritten: its owner may have edited it since an earlier migration.
    fn leave_existing(&self, migration: &mut Migration) {
        let mut differing = Vec::new();
        migration.converted.pools.retain(|new| {
            let old = self.snapshot.pools.get(&new.name_any());
            differing.extend(old.filter(|old| old.spec != new.spec).map(|old| format!("AddressPool {}", old.name)));
            old.is_none()
        });
        migration.converted.peers.retain(|new| {
            let old = self.snapshot.peers.get(&new.name_any());
            differing.extend(old.filter(|old| old.spec != new.spec).map(|old| format!("BGPPeer {}", old.name)));
            old.is_none()
        });
        let wanted: Vec<_> =
            migration.converted.peers.iter().filter_map(|peer| peer.spec.password_secret.as_ref()).collect();
        migration.converted.secrets.retain(|secret| wanted.iter().any(|wanted| wanted.name == secret.name_any()));
        for object in differing {
            migration
                .converted
                .note(object, "It exists with other settings, and stays so. To convert it afresh, delete it.");
        }
    }

    /// What makes applying harmful whatever the operator accepts.
    pub(super) fn obstacle(&self) -> Option<String> {
        let servers = text::some(&self.others.servicelb_on);
        (!servers.is_empty()).then(|| {
            let remedy = Product::ServiceLb.how_to_stop();
            format!("ServiceLB is still on at {servers}, and would clear the addresses once its pods go. {remedy}")
        })
    }

    pub(super) fn steps(&self, migration: &Migration) -> Vec<String> {
        let mut steps = Vec::new();
        if !self.others.servicelb_on.is_empty() {
            steps.push(Product::ServiceLb.how_to_stop().to_owned());
        }
        if migration.has_work() && !migration.applied {
            steps.push("Run moorlb migrate --apply. Nothing has been changed yet.".to_owned());
        }
        let running = Product::WITH_PODS.into_iter().filter(|product| !self.others.pods_of(*product).is_empty());
        steps.extend(running.map(|product| product.how_to_stop().to_owned()));
        if !self.leader.runs {
            steps.push("Install MoorLB: moorlb manifests | kubectl apply -f -".to_owned());
        }
        if self.others.has_metallb_webhook {
            steps.push(format!("Uninstall the rest of MetalLB, {METALLB_WEBHOOK} included."));
        }
        steps
    }
}
