//! Layer 2 on this node: holding floating addresses, and noticing dead nodes.
//!
//! The work is done on a thread of its own, which never waits for the API server, nftables or a disk.

mod key;
mod segment;
mod store;
mod watchman;
mod worker;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use moorlb_api::l2::{Conflict, Holding, L2Report};
use moorlb_api::report::Finding;
use moorlb_cluster::Cluster;
use moorlb_kernel::return_path;
use moorlb_net::{Links, Listener, ReturnPath};
use moorlb_plan::Snapshot;
use moorlb_plan::delivery::Viewpoint;
use moorlb_plan::l2::{self, Duties};
use moorlb_plan::model::Node;
use tokio::sync::{oneshot, watch};

use watchman::Peers;
use worker::Worker;

pub(super) use key::FILE as KEY_FILE;
pub(super) use store::FILE as MEMORY_FILE;

/// How soon return paths come back after someone has flushed the ruleset.
const RETURN_PATH_REFRESH: Duration = Duration::from_secs(10);

/// Dropping it ends the thread without a word to the other nodes, so that a restart moves nothing.
pub(super) struct L2 {
    planned: Option<Duties>,
    duties: watch::Sender<Option<Arc<Duties>>>,
    return_paths: watch::Sender<Option<Vec<ReturnPath>>>,
    /// Why the return paths cannot be set up.
    return_path_error: watch::Receiver<Option<String>>,
    observations: watch::Receiver<Observed>,
    observed: Observed,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Observed {
    links: Links,
    peers: Peers,
    holdings: Arc<Vec<Holding>>,
    conflicts: Vec<Conflict>,
    problem: Option<String>,
}

impl L2 {
    pub(super) async fn start(cluster: &Cluster, state_dir: &Path) -> Result<Self> {
        let (key, store) = (key::follow(cluster, state_dir), store::open(state_dir));
        let (duties, duties_receiver) = watch::channel(None);
        let (started, start) = oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        std::thread::Builder::new().name("l2".to_owned()).spawn(move || {
            runtime.block_on(async {
                match Worker::new(duties_receiver, key, store).await {
                    Ok((worker, observations)) => {
                        started.send(Ok(observations)).ok();
                        worker.run().await;
                    }
                    Err(error) => drop(started.send(Err(error))),
                }
            });
        })?;
        let mut observations = start.await?.context("cannot read this node's links")?;
        let observed = observations.borrow_and_update().clone();
        let (return_paths, wanted_paths) = watch::channel(None);
        let (errors, return_path_error) = watch::channel(None);
        tokio::spawn(keep_return_paths(wanted_paths, errors));
        Ok(Self { planned: None, duties, return_paths, return_path_error, observations, observed })
    }

    pub(super) fn plan(&mut self, snapshot: &Snapshot, node: &Node) {
        self.planned = Some(l2::duties(snapshot, node, &self.observed.links));
    }

    /// Acts on the last plan. Call it once the kernel forwards what the plan announces.
    pub(super) fn announce(&mut self) {
        if let Some(duties) = self.planned.take() {
            set(&self.return_paths, Some(duties.return_paths.clone()));
            set(&self.duties, Some(Arc::new(duties)));
        }
    }

    /// Waits for something to report, and returns whether it also calls for a new plan. Safe to cancel.
    pub(super) async fn changed(&mut self) -> Result<bool> {
        self.observations.changed().await.context("the layer-2 thread has ended")?;
        let before = std::mem::replace(&mut self.observed, self.observations.borrow_and_update().clone());
        Ok(before.links != self.observed.links || before.peers != self.observed.peers)
    }

    /// Adds what is known of the other nodes that have endpoints.
    pub(super) fn viewpoint<'a>(&'a self, node: &'a Node, listeners: &'a [Listener]) -> Viewpoint<'a> {
        Viewpoint { node, listeners, silent: &self.observed.peers.silent, answering: &self.observed.peers.answering }
    }

    pub(super) fn finding(&self) -> Option<Finding> {
        self.return_path_error.borrow().as_ref().map(|error| Finding {
            reason: "NoReturnPath".to_owned(),
            message: format!("Replies for a pool on a further link leave by the default route: {error}."),
            remedy: "Use a kernel with policy routing and nftables' inet family.".to_owned(),
        })
    }

    pub(super) fn report(&self) -> L2Report {
        let Observed { holdings, conflicts, problem, .. } = &self.observed;
        let links = self.duties.borrow().as_ref().map(|duties| duties.links.clone()).unwrap_or_default();
        L2Report { links, holdings: holdings.clone(), conflicts: conflicts.clone(), problem: problem.clone() }
    }
}

/// Wakes the receivers only if the value is new.
fn set<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    sender.send_if_modified(|known| std::mem::replace(known, value) != *known);
}

async fn keep_return_paths(
    mut wanted: watch::Receiver<Option<Vec<ReturnPath>>>,
    errors: watch::Sender<Option<String>>,
) {
    let (mut refresh, mut failing) = (false, false);
    loop {
        tokio::select! {
            change = wanted.changed() => if change.is_err() { return },
            () = tokio::time::sleep(RETURN_PATH_REFRESH), if refresh => {}
        }
        let paths = wanted.borrow_and_update().clone().unwrap_or_default();
        let outcome = return_path::apply(&paths).await;
        if let (Err(error), false) = (&outcome, failing) {
            tracing::warn!(%error, "cannot route replies through the pools' links; trying again");
        }
        failing = outcome.is_err();
        set(&errors, outcome.err().filter(|_| !paths.is_empty()).map(|error| error.to_string()));
        refresh = failing || !paths.is_empty();
    }
}
