//! Layer 2 on this node: holding floating addresses, and noticing dead nodes.
//!
//! The work is done on a thread of its own, which never waits for the API server, nftables or a disk.

mod figures;
mod leases;
mod neighbors;
mod node_health;
mod sources;
mod store;
mod worker;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use moorlb_agent::{Event, L2Facts};
use moorlb_api::l2::LeaseReport;
use moorlb_api::steer::ServiceTraffic;
use moorlb_kernel::return_path;
use moorlb_net::ReturnPath;
use moorlb_net::health::Fitness;
use moorlb_net::mark::Marks;
use moorlb_net::tunnel::Secret;
use moorlb_plan::Snapshot;
use moorlb_plan::model::Key;
use moorlb_plan::node::L2Plan;
use tokio::sync::{oneshot, watch};

use worker::{Inputs, Worker};

pub(super) use figures::Figures;
pub(super) use store::FILE as MEMORY_FILE;

/// How soon return paths come back after someone has flushed the ruleset.
const RETURN_PATH_REFRESH: Duration = Duration::from_secs(10);

/// Dropping it ends the thread without a word to the other nodes, so that a restart moves nothing.
pub(super) struct L2 {
    plan: watch::Sender<Option<Arc<L2Plan>>>,
    presumed: watch::Sender<BTreeSet<String>>,
    fitness: watch::Sender<Fitness>,
    traffic: watch::Sender<BTreeMap<IpAddr, u64>>,
    return_paths: watch::Sender<Option<Vec<ReturnPath>>>,
    /// Why the return paths cannot be set up.
    return_path_error: watch::Receiver<Option<String>>,
    facts: watch::Receiver<L2Facts>,
    leases: watch::Receiver<Vec<LeaseReport>>,
}

impl L2 {
    pub(super) async fn start(
        secret: watch::Receiver<Option<Secret>>,
        state_dir: &Path,
        expiry: Duration,
        marks: Marks,
        may_probe: bool,
        figures: Figures,
    ) -> Result<Self> {
        let store = store::open(state_dir);
        let (plan, plans) = watch::channel(None);
        let (fitness, fitnesses) = watch::channel(Fitness::default());
        let (traffic, totals) = watch::channel(BTreeMap::new());
        let (filtered, verdicts) = watch::channel((!may_probe).then(BTreeMap::new));
        let (presumed, presumptions) = watch::channel(BTreeSet::new());
        let inputs = Inputs {
            plan: plans,
            secret,
            presumed: presumptions,
            fitness: fitnesses,
            traffic: totals,
            filtered: verdicts,
        };
        let (started, start) = oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        std::thread::Builder::new().name("l2".to_owned()).spawn(move || {
            runtime.block_on(async {
                match Worker::new(inputs, store, figures).await {
                    Ok((worker, facts)) => {
                        started.send(Ok(facts)).ok();
                        worker.run().await;
                    }
                    Err(error) => drop(started.send(Err(error))),
                }
            });
        })?;
        let mut facts = start.await?.context("cannot read this node's links")?;
        facts.mark_changed();
        if may_probe {
            tokio::spawn(sources::keep_checked(facts.clone(), filtered));
        }
        tokio::spawn(neighbors::resolve_after_outages(facts.clone()));
        let (reports, leases) = watch::channel(Vec::new());
        tokio::spawn(leases::keep_leased(plan.subscribe(), facts.clone(), reports));
        let (return_paths, wanted_paths) = watch::channel(None);
        let (errors, return_path_error) = watch::channel(None);
        tokio::spawn(neighbors::keep_gateways_resolved(wanted_paths.clone()));
        tokio::spawn(keep_return_paths(wanted_paths, errors, expiry, marks));
        Ok(Self { plan, presumed, fitness, traffic, return_paths, return_path_error, facts, leases })
    }

    pub(super) fn announce(&self, plan: Arc<L2Plan>) {
        set(&self.return_paths, Some(plan.return_paths.clone()));
        self.plan.send_replace(Some(plan));
    }

    pub(super) fn presume_unreachable(&self, nodes: BTreeSet<String>) {
        set(&self.presumed, nodes);
    }

    pub(super) fn set_fitness(&self, fitness: Fitness) {
        self.fitness.send_replace(fitness);
    }

    /// Tells the elections how busy each address is. The addresses of a Service share its count.
    pub(super) fn set_traffic(&self, traffic: &[ServiceTraffic], snapshot: &Snapshot) {
        let mut totals = BTreeMap::<_, u64>::new();
        for counted in traffic {
            let key = counted.service.split_once('/').map(|(namespace, name)| Key::new(namespace, name));
            let assignment = key.and_then(|key| snapshot.services.get(&key)?.assignment()).filter(|one| one.l2);
            for address in assignment.iter().flat_map(|one| &one.addresses) {
                *totals.entry(*address).or_default() += counted.packets;
            }
        }
        set(&self.traffic, totals);
    }

    /// Safe to cancel.
    pub(super) async fn next(&mut self) -> Result<Event> {
        tokio::select! {
            changed = self.facts.changed() => {
                changed.context("the layer-2 thread has ended")?;
                Ok(Event::L2(self.facts.borrow_and_update().clone()))
            }
            Ok(()) = self.leases.changed() => Ok(Event::Leases(self.leases.borrow_and_update().clone())),
            Ok(()) = self.return_path_error.changed() => {
                Ok(Event::ReturnPaths(self.return_path_error.borrow_and_update().clone()))
            }
        }
    }
}

/// Wakes the receivers only if the value is new.
fn set<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    if *sender.borrow() != value {
        sender.send_replace(value);
    }
}

async fn keep_return_paths(
    mut wanted: watch::Receiver<Option<Vec<ReturnPath>>>,
    errors: watch::Sender<Option<String>>,
    expiry: Duration,
    marks: Marks,
) {
    let mut refresh = false;
    let mut failing = false;
    loop {
        tokio::select! {
            change = wanted.changed() => if change.is_err() { return },
            () = tokio::time::sleep(RETURN_PATH_REFRESH.min(expiry / 3)), if refresh => {}
        }
        let paths = wanted.borrow_and_update().clone().unwrap_or_default();
        let outcome = return_path::apply(&paths, expiry, marks).await;
        if let (Err(error), false) = (&outcome, failing) {
            tracing::warn!(%error, "cannot route replies through the pools' links; trying again");
        }
        failing = outcome.is_err();
        set(&errors, outcome.err().filter(|_| !paths.is_empty()).map(|error| error.to_string()));
        refresh = failing || !paths.is_empty();
    }
}
