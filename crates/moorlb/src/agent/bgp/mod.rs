//! The agent's BGP speaker: one task for each peering, on a thread of their own.
//!
//! Planning and nftables can keep the agent busy for longer than BFD allows, so they never share that thread.

mod monitor;
mod password;
mod path;
mod peering;
mod status;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use moorlb_announce::bgp::Stop;
use moorlb_api::bgp::{BgpReport, PeeringReport};
use moorlb_cluster::Cluster;
use moorlb_kernel::links;
use moorlb_net::Links;
use moorlb_plan::Snapshot;
use moorlb_plan::bgp::{self, Speaker};
use tokio::runtime::{Builder, Handle};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::forwarder::Forwarder;
use password::PasswordWatch;
use peering::{Orders, Peering};
use status::Status;

/// How long a plan from the cache waits for the API server. The cache may lack routes that the router has kept.
const WAIT_FOR_API: Duration = Duration::from_secs(2);

/// The least time between reports that differ only in their prefix counts. Every agent reads every report.
const COUNT_PAUSE: Duration = Duration::from_secs(10);

pub(super) struct Bgp {
    secrets: Api<Secret>,
    started: Instant,
    planned: Speaker,
    /// The peerings have not been given `planned` yet.
    pending: bool,
    running: BTreeMap<String, Running>,
    /// Made for the first peering, so that a node without BGP pays nothing.
    thread: Option<(Handle, watch::Receiver<Links>)>,
    report: watch::Sender<BgpReport>,
    observed: watch::Receiver<BgpReport>,
    reported: (BgpReport, Instant),
}

struct Running {
    orders: watch::Sender<Orders>,
    status: Status,
    task: JoinHandle<()>,
}

impl Bgp {
    pub(super) fn new(cluster: &Cluster) -> Self {
        let (report, observed) = watch::channel(BgpReport::default());
        Self {
            secrets: cluster.own(),
            started: Instant::now(),
            planned: Speaker::default(),
            pending: false,
            running: BTreeMap::new(),
            thread: None,
            report,
            observed,
            reported: (BgpReport::default(), Instant::now()),
        }
    }

    /// Call before the kernel's rules change: it takes back the routes that the new rules will not serve.
    pub(super) fn plan(&mut self, snapshot: &Snapshot, node: &str) {
        let node = snapshot.nodes.get(node);
        (self.planned, self.pending) = (node.map(|node| bgp::plan(snapshot, node)).unwrap_or_default(), true);
        for (name, running) in &self.running {
            let kept = self.planned.peerings.get(name).and_then(|next| next.covered(&running.orders.borrow().routes));
            if let Some(kept) = kept {
                running.orders.send_modify(|orders| orders.routes = Arc::new(kept));
            }
        }
    }

    pub(super) fn aggregates(&self) -> Vec<IpNet> {
        self.planned.aggregates()
    }

    /// Call after every attempt to load the rules: it announces the plan once the kernel forwards it.
    pub(super) async fn announce(&mut self, forwarder: &Forwarder, synced: bool) {
        if forwarder.problem().is_some() {
            self.pending = true;
            for running in self.running.values() {
                running.orders.send_if_modified(|orders| !std::mem::take(&mut orders.routes).is_empty());
            }
        } else if self.pending && forwarder.is_current() && (synced || self.started.elapsed() > WAIT_FOR_API) {
            let outcome = self.update(self.planned.clone()).await;
            self.pending =
                outcome.inspect_err(|error| tracing::warn!(%error, "cannot start BGP; trying again")).is_err();
        }
    }

    /// Returns when a peering has something new to report.
    pub(super) async fn changed(&mut self) {
        let _ = self.observed.changed().await;
    }

    pub(super) fn report(&mut self) -> Option<BgpReport> {
        let current = self.observed.borrow().clone();
        let uncounted = |report: &BgpReport| -> Vec<_> {
            report.peerings.iter().map(|peering| PeeringReport { prefixes: 0, ..peering.clone() }).collect()
        };
        let (last, at) = &self.reported;
        if current != *last && (at.elapsed() > COUNT_PAUSE || uncounted(&current) != uncounted(last)) {
            self.reported = (current, Instant::now());
        }
        Some(self.reported.0.clone()).filter(|report| !report.peerings.is_empty())
    }

    /// Ends every peering. Routers that agreed to graceful restart keep the routes, unless the node is drained.
    pub(super) async fn stop(&mut self) {
        let why = if self.planned.departing { Stop::Shutdown } else { Stop::Restart };
        let closing = std::mem::take(&mut self.running).into_values().map(|running| {
            running.orders.send_modify(|orders| orders.stop = Some(why));
            running.task
        });
        futures::future::join_all(closing).await;
    }

    async fn update(&mut self, speaker: Speaker) -> io::Result<()> {
        for (_, running) in self.running.extract_if(.., |name, _| !speaker.peerings.contains_key(name)) {
            running.status.retire();
            running.orders.send_modify(|orders| orders.stop = Some(Stop::Removed));
        }
        for (name, wanted) in speaker.peerings {
            let before = self.running.get(&name).map(|running| running.orders.borrow().clone());
            let Some(config) = wanted.config.or_else(|| Some(before.as_ref()?.config.clone())) else { continue };
            let password = config.password.as_ref().map(|place| match &before {
                Some(Orders { password: Some(watch), .. }) if watch.place() == place => watch.clone(),
                _ => PasswordWatch::start(self.secrets.clone(), place.clone()),
            });
            let orders = Orders { config, password, routes: wanted.routes, stop: None };
            match (self.running.get(&name), before) {
                (Some(_), Some(before)) if (&before.config, &before.routes) == (&orders.config, &orders.routes) => {}
                (Some(running), _) => drop(running.orders.send_replace(orders)),
                (None, _) => self.start(name, orders).await?,
            }
        }
        Ok(())
    }

    async fn start(&mut self, name: String, orders: Orders) -> io::Result<()> {
        let (runtime, links) = match &self.thread {
            Some(thread) => thread,
            None => {
                let links = links::watch().await?;
                self.thread.insert((start_thread()?, links))
            }
        };
        let (orders, receiver) = watch::channel(orders);
        let status = Status::open(self.report.clone(), &name);
        let task = runtime.spawn(Peering::new(receiver, links.clone(), status.clone()).run());
        self.running.insert(name, Running { orders, status, task });
        Ok(())
    }
}

fn start_thread() -> io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().name("bgp".to_owned()).spawn(move || {
        // Ahead of busy neighbours where the agent may ask for that.
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), -10);
        runtime.block_on(std::future::pending::<()>());
    })?;
    Ok(handle)
}
