//! Connects the agent's state machine to the API server, the kernel and the clock.

mod bgp;
mod cache;
mod ebpf;
mod endpoints;
mod features;
mod firewall;
pub(crate) mod host;
mod l2;
mod metrics;
mod nftables;
mod secret;
mod traffic;
mod worker;

use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Node, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use moorlb_agent::{self as machine, Command, Event, Owner, Settings};
use moorlb_api::report::NodeReportStatus;
use moorlb_api::{AddressPool, BgpPeer, NodeReport};
use moorlb_cluster::lease::renew_agent_lease;
use moorlb_cluster::report::write_report;
use moorlb_cluster::{ApiError, Cluster, Watches};
use moorlb_kernel::deliver::Deliver;
use moorlb_net::tunnel::{self, Secret};
use moorlb_plan::{Snapshot, projection};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use crate::metrics::Metrics;
use crate::state_dir::{self, StateDir};
use bgp::Bgp;
use cache::Cache;
use ebpf::Ebpf;
use endpoints::EndpointChecks;
use firewall::Firewall;
use host::Host;
use l2::L2;
use metrics::Figures;
use traffic::{Inquiry, Traffic};
use worker::{Events, Worker};

/// A plan needs several times the memory that is left of it afterwards.
const TRIM_AFTER: Duration = Duration::from_secs(3);
/// How long a stopping agent waits for a change of the kernel that has begun.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// Every file that an agent may leave in its state directory.
pub(crate) const STATE_FILES: &[&str] = &[cache::FILE, secret::FILE, l2::MEMORY_FILE];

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
    /// false sends no probe from another address than the node's own, and so rules out direct forwarding
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set, num_args = 0..=1, default_missing_value = "true", value_name = "BOOL")]
    path_probes: bool,
    /// The UDP port of the tunnel between nodes, the same on all of them; 0 turns the tunnel off
    #[arg(long, default_value_t = tunnel::DEFAULT_PORT, value_name = "PORT")]
    tunnel_port: u16,
    #[command(flatten)]
    firewall: firewall::Options,
}

pub(crate) struct Agent {
    machine: machine::Agent,
    started: Instant,
    pod_networks: Vec<IpNet>,
    cluster: Cluster,
    watches: Watches,
    secret: watch::Receiver<Option<Secret>>,
    events: Events,
    replies: mpsc::UnboundedReceiver<Result<Event>>,
    host: Worker<Host>,
    nftables: Worker<Deliver>,
    ebpf: Worker<Ebpf>,
    endpoints: EndpointChecks,
    l2: L2,
    bgp: Bgp,
    traffic: Traffic,
    figures: Figures,
    cache: Cache,
    trim_at: Option<Instant>,
    _state_dir: StateDir,
}

impl Agent {
    /// Fails with one line if something that an agent needs is missing. An absent API server is no failure.
    pub(crate) async fn start(cluster: Cluster, options: Options, metrics: &Metrics) -> Result<Self> {
        host::require_capabilities()?;
        let Options { node_name, pod_networks, .. } = options;
        let expiry = Duration::from_secs(options.lapse_after.into());
        let marks = options.firewall.marks();
        let deliver = Deliver::open(expiry, marks)?;
        let state_dir = StateDir::lock(&options.state)?;
        let cache = Cache::new(state_dir.path(), &node_name);
        let cached = cache.load(expiry);
        let (events, replies) = mpsc::unbounded_channel();
        let settings = Settings {
            node_name: node_name.clone(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            pod_networks: pod_networks.clone(),
            expiry,
            path_probes: options.path_probes,
            tunnel_port: options.tunnel_port,
            marks,
        };
        let mut secret = secret::follow(&cluster, state_dir.path());
        secret.mark_changed();
        let figures = Figures::new(metrics, &node_name);
        let l2_figures = l2::Figures::new(metrics, &node_name);
        cached.iter().for_each(|snapshot| figures.access.admit_cluster(snapshot, &pod_networks));
        Ok(Self {
            machine: machine::Agent::new(settings, cached.is_some(), Duration::ZERO),
            traffic: Traffic::start(&cluster, &node_name, metrics),
            watches: watch(&cluster, node_name, cached.unwrap_or_default()),
            host: Worker::start(
                "host",
                Host::new(metrics.port, Firewall::new(options.firewall.accepted_mark())),
                &events,
            )?,
            nftables: Worker::start("nftables", deliver, &events)?,
            ebpf: Worker::start("ebpf", Ebpf::new(expiry), &events)?,
            endpoints: EndpointChecks::start()?,
            l2: L2::start(secret.clone(), state_dir.path(), expiry, marks, options.path_probes, l2_figures).await?,
            secret,
            bgp: Bgp::new(&cluster),
            started: Instant::now(),
            pod_networks,
            cluster,
            events,
            replies,
            figures,
            cache,
            trim_at: None,
            _state_dir: state_dir,
        })
    }

    /// Leaves the kernel as it is when it returns, so that a restart drops nothing.
    pub(crate) async fn run(mut self, shutdown: CancellationToken) -> Result<()> {
        let mut contact = self.watches.contact();
        let mut deadline = self.started;
        loop {
            self.figures.part.beat();
            let event = tokio::select! {
                changes = self.watches.changed() => Event::Cluster(changes?),
                Ok(()) = contact.changed() => Event::Contact(*contact.borrow_and_update()),
                Ok(()) = self.secret.changed() => self.secret.borrow_and_update().clone().map_or(Event::Timer, Event::Secret),
                Some(reply) = self.replies.recv() => reply?,
                event = self.endpoints.next() => event?,
                event = self.l2.next() => event?,
                report = self.bgp.next_report() => Event::Bgp(report),
                Some(inquiry) = self.traffic.inquiries.recv() => {
                    self.answer(inquiry);
                    continue;
                }
                () = sleep_until(deadline) => Event::Timer,
                () = shutdown.cancelled() => break,
            };
            if matches!(&event, Event::Cluster(changes) if !changes.nodes.is_empty()) {
                self.figures.access.admit_cluster(self.watches.snapshot(), &self.pod_networks);
            }
            let now = self.started.elapsed();
            for command in self.machine.handle(event, self.watches.snapshot(), now) {
                self.execute(command).await?;
            }
            deadline = self.started + self.machine.deadline(now);
            self.bgp.retry().await;
            if self.trim_at.take_if(|at| *at <= Instant::now()).is_some() {
                self.host.run(|_| moorlb_kernel::heap::trim());
            }
        }
        self.stop().await
    }

    /// Nothing here waits for the kernel or the API server.
    async fn execute(&mut self, command: Command) -> Result<()> {
        match command {
            Command::InspectHost { set_up, firewall } => {
                self.host.ask(|host| Event::Host(Box::new(host.inspect(set_up, firewall))));
            }
            Command::FindConnections(routes) => self.host.ask(move |_| Event::Connections(host::in_use(routes))),
            Command::Nft(job) => self.nftables.ask(|deliver| Event::Nft(nftables::run(deliver, job))),
            Command::Ebpf(job) => self.ebpf.ask(|ebpf| Event::Ebpf(ebpf.run(job))),
            Command::SendProbes(probes) => self.ebpf.run(move |ebpf| ebpf.send(&probes)),
            Command::RemoveEbpf => self.ebpf.run(Ebpf::remove),
            Command::L2(plan) => self.l2.announce(plan),
            Command::PresumeUnreachable(nodes) => self.l2.presume_unreachable(nodes),
            Command::Fitness(fitness) => self.l2.set_fitness(fitness),
            Command::Bgp(speaker) => self.bgp.announce(speaker).await,
            Command::CheckEndpoints(targets, known) => self.endpoints.follow(targets, known),
            Command::WriteReport(Owner { name, uid }, status) => {
                let (cluster, status) = (self.cluster.clone(), NodeReportStatus::clone(&status));
                self.request(async move { write_report(&cluster, &name, &uid, status).await }, Event::ReportWritten);
            }
            Command::RenewLease(Owner { name, uid }) => {
                let cluster = self.cluster.clone();
                self.request(async move { renew_agent_lease(&cluster, &name, &uid).await }, Event::LeaseRenewed);
            }
            Command::SaveCache { changed } => self.cache.save(self.watches.snapshot(), changed),
            Command::InSync { took } => {
                self.figures.in_sync(took);
                self.trim_at.get_or_insert(Instant::now() + TRIM_AFTER);
            }
            Command::Publish { status, frontends, counters, dropped } => {
                self.l2.set_traffic(&counters.traffic, self.watches.snapshot());
                self.figures.publish(&status, frontends, &counters, &dropped);
            }
            Command::Exit(cause) => bail!(cause),
        }
        Ok(())
    }

    fn answer(&self, inquiry: Inquiry) {
        match inquiry {
            Inquiry::Scope(selection, reply) => {
                drop(reply.send(self.machine.scope(self.watches.snapshot(), &selection)))
            }
            Inquiry::Entered(reply) => self.ebpf.run(|ebpf| drop(reply.send(ebpf.traffic()))),
        }
    }

    fn request(
        &self,
        request: impl Future<Output = Result<(), ApiError>> + Send + 'static,
        reply: fn(Result<(), String>) -> Event,
    ) {
        let events = self.events.clone();
        tokio::spawn(async move {
            let outcome = request.await.map_err(|error| error.to_string());
            events.send(Ok(reply(outcome))).ok();
        });
    }

    async fn stop(mut self) -> Result<()> {
        self.bgp.stop(self.machine.plan().is_some_and(|plan| plan.speaker().departing)).await;
        for command in self.machine.stop() {
            self.execute(command).await?;
        }
        // An uninstall cleans the node next, and nothing may be put back after that.
        timeout(STOP_TIMEOUT, async { tokio::join!(self.nftables.finish(), self.host.finish()) }).await.ok();
        if self.machine.may_change_ebpf() {
            timeout(STOP_TIMEOUT, self.ebpf.finish()).await.ok();
        }
        tracing::info!("stopping; the kernel keeps forwarding");
        Ok(())
    }
}

fn watch(cluster: &Cluster, own: String, until_synced: Snapshot) -> Watches {
    Watches::new(cluster, until_synced)
        .with_projection::<Service>(|_, service| projection::of_service(service))
        .with::<EndpointSlice>()
        .with::<Node>()
        .with::<AddressPool>()
        .with::<BgpPeer>()
        .with_projection::<NodeReport>(move |node, report| {
            Some(if *node == own { report } else { projection::of_another_nodes_report(report) })
        })
        .with_metallb()
}
