//! `moorlb export`: the pools and who has which address, as manifests for a rebuilt cluster.

use anyhow::Result;
use moorlb_api::AddressPool;
use moorlb_api::names::{NODES_POOL, annotation};
use moorlb_cluster::lease::Leader;
use moorlb_cluster::{self as cluster, Cluster, memory};
use moorlb_plan::assign::{self, Inputs};
use moorlb_plan::model::Service;
use moorlb_plan::text;

use super::manifests::namespace_object;
use super::output::{self, yaml};

pub(crate) async fn run(cluster: &Cluster) -> Result<()> {
    let Leader { settings, cluster, .. } = Leader::read(cluster).await?;
    let mut snapshot = cluster::snapshot::whole(&cluster).await?;
    // The plan would give these an address that they may never get.
    snapshot
        .services
        .retain(|_, service| service.assignment().is_some() || !service.status.ingress.addresses.is_empty());
    let stored = memory::read_or_refuse(&cluster).await?;
    let plan = assign::plan(Inputs { memory: &stored, ..Inputs::new(&snapshot, &settings, cluster::now()) });

    let (unreadable, readable): (Vec<_>, Vec<_>) = snapshot.pools.values().partition(|pool| pool.is_unreadable);
    let pools: Vec<_> = readable.iter().map(|pool| AddressPool::new(&pool.name, pool.spec.clone())).collect();
    let mut remarks = Vec::new();
    if !unreadable.is_empty() {
        let names = text::join(unreadable.iter().map(|pool| &pool.name));
        remarks.push(format!("These pools cannot be read, and are left out: {names}."));
    }
    let strays = text::join(snapshot.services.values().filter(is_on_nodes_unasked).map(|service| &service.key));
    if !strays.is_empty() && readable.iter().any(|pool| pool.name != NODES_POOL && pool.spec.auto_assign) {
        remarks.push(format!(
            "These Services have node addresses without asking for them, and may get a pool's when they are created \
             again: {strays}. To prevent that, annotate them {}: nodes.",
            annotation::POOL
        ));
    }
    remarks.iter().for_each(|remark| output::complain(format_args!("moorlb: {remark}")));
    // The memory goes before the pools, so that no Service gets an address without it.
    let documents = [
        yaml(&[namespace_object(&cluster.namespace)]),
        yaml(&[memory::object(&cluster.namespace, &plan.memory)]),
        yaml(&pools),
    ];
    output::print(&documents.concat().join("---\n"))
}

fn is_on_nodes_unasked(service: &&Service) -> bool {
    let asks = service.request.names_a_pool_or_address();
    !asks && service.assignment().is_some_and(|record| record.pool_name() == NODES_POOL)
}
