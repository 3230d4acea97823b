//! The agent: it makes one node's kernel match the plan, and reports what only that node knows.

mod bgp;
mod cache;
mod features;
mod forwarder;
pub(crate) mod host;
mod l2;
mod metrics;
mod pace;
mod reporter;
pub(crate) mod state_dir;
mod steer;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Node, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use moorlb_api::report::NodeReportStatus;
use moorlb_api::{AddressPool, BgpPeer, NodeReport};
use moorlb_cluster::{Cluster, Watches};
use moorlb_net::Delivery;
use moorlb_plan::{essence, model, text};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::metrics::Metrics;
use bgp::Bgp;
use cache::Cache;
use forwarder::Forwarder;
use host::Host;
use l2::L2;
use metrics::Figures;
use pace::Pace;
use reporter::Reporter;
use state_dir::StateDir;
use steer::Steerer;

/// How often the host's listeners are read and the rules are checked.
const TICK: Duration = Duration::from_millis(500);
/// A plan needs several times the memory that is left of it afterwards.
const TRIM_EVERY: Duration = Duration::from_secs(3);

/// Every file that an agent may leave in its state directory.
pub(crate) const STATE_FILES: &[&str] = &[cache::FILE, l2::KEY_FILE, l2::MEMORY_FILE];

#[derive(Args)]
#[group(skip)]
pub(crate) struct Options {
    /// This node's name, as `kubectl get nodes` shows it
    #[arg(long, env = "NODE_NAME", value_name = "NAME")]
    pub(crate) node_name: String,
    #[command(flatten)]
    pub(crate) state: state_dir::Options,
    /// Networks of this node's pods, if the CNI does not use the Node's podCIDRs
    #[arg(long, value_delimiter = ',', value_name = "CIDRS")]
    pod_networks: Vec<IpNet>,
    /// Seconds for which the kernel goes on forwarding after the agent has gone
    #[arg(long, default_value_t = 900, value_parser = clap::value_parser!(u32).range(3..), value_name = "SECONDS")]
    lapse_after: u32,
}

pub(crate) struct Agent {
    options: Options,
    watches: Watches,
    /// Whether the snapshot is real: listed from the API server, or read from the cache.
    informed: bool,
    host: Host,
    forwarder: Forwarder,
    steerer: Steerer,
    l2: L2,
    bgp: Bgp,
    reporter: Reporter,
    figures: Figures,
    cache: Cache,
    _state_dir: StateDir,
}

impl Agent {
    /// Fails with one line if something that an agent needs is missing. An absent API server is no failure.
    pub(crate) async fn start(cluster: Cluster, options: Options, metrics: &Metrics) -> Result<Self> {
        host::require_capabilities()?;
        let lapse = Duration::from_secs(options.lapse_after.into());
        let forwarder = Forwarder::open(lapse)?;
        let state_dir = StateDir::lock(&options.state)?;
        let cache = Cache::new(state_dir.path(), &options.node_name);
        let cached = cache.load(lapse);
        let mut steerer = Steerer::open(lapse, moorlb_kernel::links::watch().await?).await;
        if let Some(snapshot) = &cached {
            steerer.resume(snapshot, &options.node_name);
        }
        let (informed, own) = (cached.is_some(), options.node_name.clone());
        let watches = Watches::new(&cluster, cached.unwrap_or_default())
            .with_projection::<Service>(|_, service| Some(essence::of_service(service)))
            .with::<EndpointSlice>()
            .with::<Node>()
            .with::<AddressPool>()
            .with::<BgpPeer>()
            .with_projection::<NodeReport>(move |node, report| match *node == own {
                true => Some(report),
                false => Some(essence::of_another_nodes_report(report)),
            })
            .with_metallb();
        let reporter = Reporter::start(&cluster);
        let figures = Figures::new(metrics, &options.node_name);
        let mut agent = Self {
            options,
            watches,
            informed,
            host: Host::new(metrics.port),
            forwarder,
            steerer,
            l2: L2::start(&cluster, state_dir.path()).await?,
            bgp: Bgp::new(&cluster),
            reporter,
            figures,
            cache,
            _state_dir: state_dir,
        };
        agent.host.observe(agent.watches.snapshot().nodes.get(&agent.options.node_name));
        if informed {
            let cached = agent.plan();
            agent.forwarder.adopt(cached);
            agent.steerer.adopt();
        }
        Ok(agent)
    }

    /// Leaves the kernel as it is when it returns, so that a restart drops nothing.
    pub(crate) async fn run(mut self, shutdown: CancellationToken) -> Result<()> {
        let mut tick = interval(TICK);
        tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut delivery, mut pace) = (self.plan(), Pace::new(Instant::now()));
        let (mut untrimmed, mut trimmed) = (false, Instant::now());
        loop {
            self.figures.part.beat();
            let was_synced = self.watches.is_synced();
            let urgent = tokio::select! {
                watched = self.watches.plan_outdated() => {
                    self.cache.mark_stale();
                    watched?;
                    pace.promptly();
                    !was_synced
                }
                _ = tick.tick() => self.host.observe(self.watches.snapshot().nodes.get(&self.options.node_name)),
                replan = self.l2.changed() => replan?,
                () = self.bgp.changed() => false,
                () = self.steerer.changed() => true,
                () = sleep_until(pace.due().unwrap_or_else(Instant::now)), if pace.due().is_some() => true,
                () = shutdown.cancelled() => break,
            };
            if self.watches.is_synced() && !was_synced {
                self.first_sync()?;
            }
            if !self.informed {
                continue;
            }
            let (started, before) = (Instant::now(), Arc::clone(&delivery));
            if urgent || (pace.is_outdated() && pace.due().is_some_and(|due| due <= started)) {
                delivery = self.plan();
                pace.planned(started, Instant::now());
            }
            let is_new = !Arc::ptr_eq(&before, &delivery);
            drop(before);
            self.steerer.apply(|| self.forwarder.apply(&delivery))?;
            self.l2.announce();
            self.bgp.announce(&self.forwarder, self.watches.is_synced()).await;
            self.figures.applied(is_new.then(|| started.elapsed()));
            self.report(&delivery);
            self.cache.save_if_due(self.watches.snapshot());
            untrimmed |= is_new;
            if untrimmed && !is_new && trimmed.elapsed() > TRIM_EVERY {
                moorlb_kernel::heap::trim();
                (untrimmed, trimmed) = (false, Instant::now());
            }
        }
        self.bgp.stop().await;
        if self.informed {
            self.cache.save(self.watches.snapshot());
        }
        tracing::info!("stopping; the kernel keeps forwarding");
        Ok(())
    }

    fn first_sync(&mut self) -> Result<()> {
        let (name, nodes) = (&self.options.node_name, &self.watches.snapshot().nodes);
        if !nodes.contains_key(name) {
            let known = if nodes.is_empty() { "it has none yet".to_owned() } else { text::some(nodes.keys()) };
            bail!(
                "the cluster has no Node named {name:?}: set --node-name to a name from `kubectl get nodes` ({known})"
            );
        }
        if !self.informed {
            self.steerer.resume(self.watches.snapshot(), name);
        }
        self.informed = true;
        self.host.inspect(nodes.get(name));
        self.forwarder.distrust_adopted();
        self.steerer.distrust_adopted();
        tracing::info!(node = name, version = env!("CARGO_PKG_VERSION"), "following the cluster");
        Ok(())
    }

    fn plan(&mut self) -> Arc<Delivery> {
        let (snapshot, name) = (self.watches.snapshot(), &self.options.node_name);
        self.figures.access.admit_cluster(snapshot, &self.options.pod_networks);
        self.bgp.plan(snapshot, name);
        // A node whose Node was deleted still has pods and processes that call Services.
        let deleted = model::Node { name: name.clone(), ..model::Node::default() };
        let node = snapshot.nodes.get(name).unwrap_or(&deleted);
        self.l2.plan(snapshot, node);
        let viewpoint = self.l2.viewpoint(node, self.host.listeners());
        let mut delivery = self.steerer.plan(snapshot, viewpoint);
        delivery.pod_networks.extend(&self.options.pod_networks);
        delivery.aggregates = self.bgp.aggregates();
        Arc::new(delivery)
    }

    fn report(&mut self, delivery: &Delivery) {
        let snapshot = self.watches.snapshot();
        let Some(node) = snapshot.nodes.get(&self.options.node_name) else { return };
        let mut status = NodeReportStatus {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            problem: self.forwarder.problem(),
            l2: Some(self.l2.report()),
            bgp: self.bgp.report(),
            steer: Some(self.steerer.report(snapshot)),
            ..self.host.report(snapshot)
        };
        status.findings.extend(self.forwarder.findings());
        status.findings.extend(self.l2.finding());
        self.figures.publish(&status, delivery.routes.len(), || self.steerer.traffic(snapshot));
        if self.watches.is_synced() {
            self.reporter.offer(node, status, snapshot.reports.get(&node.name), self.steerer.is_probing());
        }
    }
}
