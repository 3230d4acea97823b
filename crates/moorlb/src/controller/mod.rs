//! The controller: while it leads, it plans every Service's addresses and writes them to status.

mod election;
mod key;
mod leader;
mod liveness;
mod metrics;
mod moves;
mod peers;
mod resources;
mod rivals;
mod services;

pub(crate) use leader::Leader;

use std::time::Duration;

use anyhow::Result;
use clap::{ArgAction, Args};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use moorlb_api::{AddressPool, BgpPeer, NodeReport};
use moorlb_net::PortRange;
use moorlb_plan::assign::{self, Inputs};
use moorlb_plan::settings::{DEFAULT_MAX_NODES, DEFAULT_RESERVED_PORTS};
use moorlb_plan::{Settings, Snapshot};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, sleep_until};

use crate::cluster::events::Events;
use crate::cluster::watch::{self, Watches};
use crate::cluster::{self, ApiError, Cluster, Doubt};
use crate::metrics::{Metrics, Part, catalog};
use crate::shutdown::Shutdown;
use election::Election;
use liveness::Liveness;
use moorlb_net::Throttle;
use moves::Moves;
use resources::ResourceWriter;
pub(crate) use services::{Role, ServiceWriter};

#[derive(Args)]
#[group(skip)]
pub(crate) struct Options {
    /// Serve Services that have no loadBalancerClass, besides those of class moorlb.io/lb
    #[arg(long, default_value_t = true, action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true", value_name = "BOOL")]
    default_class: bool,
    /// The most nodes whose addresses one Service gets
    #[arg(long, default_value_t = DEFAULT_MAX_NODES, value_parser = clap::value_parser!(u16).range(1..=512), value_name = "N")]
    max_nodes: u16,
    /// Ports that no Service gets on a node's address; give no value to reserve none
    #[arg(long, default_value = DEFAULT_RESERVED_PORTS, value_delimiter = ',', num_args = 0.., value_name = "PORTS")]
    reserved_ports: Vec<PortRange>,
}

pub(crate) async fn run(cluster: Cluster, options: Options, metrics: Metrics, mut shutdown: Shutdown) -> Result<()> {
    let part = metrics.part(&catalog::CONTROLLER_SYNC);
    metrics::stand_by(&part);
    let settings = tokio::select! {
        settings = first_contact(&cluster, options, metrics.port) => settings?,
        () = shutdown.requested() => return Ok(()),
    };
    part.ready();
    let mut election = Election::new(&cluster, &settings);
    let terms = async {
        loop {
            election.win().await?;
            tracing::info!(version = env!("CARGO_PKG_VERSION"), "leading");
            tokio::select! {
                // After a pause, the lapsed Lease must be noticed before any write.
                biased;
                () = election.hold() => tracing::warn!("lost the lead"),
                failure = lead(&cluster, &settings, &part) => return failure,
            }
        }
    };
    let outcome = tokio::select! {
        failure = terms => failure,
        () = shutdown.requested() => Ok(()),
    };
    election.resign().await;
    Ok(outcome?)
}

/// What a leader plans from, read once. It has the kinds that [`lead`] watches.
pub(crate) async fn snapshot(cluster: &Cluster) -> Result<Snapshot, ApiError> {
    let mut snapshot = Snapshot::default();
    watch::list::<Service>(cluster, &mut snapshot).await?;
    watch::list::<EndpointSlice>(cluster, &mut snapshot).await?;
    watch::list::<Node>(cluster, &mut snapshot).await?;
    watch::list::<Namespace>(cluster, &mut snapshot).await?;
    watch::list::<Pod>(cluster, &mut snapshot).await?;
    watch::list::<Lease>(cluster, &mut snapshot).await?;
    watch::list::<AddressPool>(cluster, &mut snapshot).await?;
    watch::list::<BgpPeer>(cluster, &mut snapshot).await?;
    watch::list::<NodeReport>(cluster, &mut snapshot).await?;
    cluster::metallb::read(cluster).await?.lend_to(&mut snapshot);
    Ok(snapshot)
}

/// Waits for the API server, and checks what an operator must have set up.
async fn first_contact(cluster: &Cluster, options: Options, metrics_port: Option<u16>) -> Result<Settings, ApiError> {
    let check = async || {
        watch::list::<AddressPool>(cluster, &mut Snapshot::default()).await?;
        key::ensure(cluster).await?;
        cluster.stores_ip_mode().await
    };
    let (mut failures, mut doubt) = (0_u32, Doubt::default());
    let ip_mode_supported = loop {
        match check().await {
            Ok(supported) => break supported,
            Err(error) if doubt.is_final(&error, cluster).await => return Err(error),
            Err(error) if failures % 30 == 1 => tracing::warn!(%error, "waiting"),
            Err(_) => {}
        }
        failures += 1;
        sleep(Duration::from_secs(1)).await;
    };
    let Options { default_class, max_nodes, reserved_ports } = options;
    let (metallb_namespace, version) =
        (Some(cluster.metallb_namespace.clone()), Some(env!("CARGO_PKG_VERSION").into()));
    Ok(Settings {
        default_class,
        max_nodes,
        reserved_ports,
        ip_mode_supported,
        metrics_port,
        metallb_namespace,
        version,
    })
}

/// One term. It lists everything afresh, so it starts from all that the previous leader wrote.
async fn lead(cluster: &Cluster, settings: &Settings, part: &Part) -> Result<(), ApiError> {
    let mut watches = Watches::new(cluster, Snapshot::default())
        .with::<Service>()
        .with::<EndpointSlice>()
        .with::<Node>()
        .with::<Namespace>()
        .with::<Pod>()
        .with::<Lease>()
        .with::<AddressPool>()
        .with::<BgpPeer>()
        .with::<NodeReport>()
        .with_metallb();
    watches.changed().await?;
    let events = Events::start(cluster.client.clone());
    let mut services = ServiceWriter::new(cluster.client.clone(), events.clone(), Role::Controller);
    let resources = ResourceWriter::start(cluster.client.clone());
    let mut moves = Moves::new(events.clone(), watches.snapshot());
    let mut liveness = Liveness::new(cluster);
    let term = metrics::Term(part);
    let mut tick = interval(Duration::from_secs(1));
    tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut stale, mut temporary, mut rested) = (true, false, Instant::now());
    loop {
        tokio::select! {
            change = watches.changed() => {
                change?;
                stale = true;
            }
            () = services.progress() => {}
            _ = tick.tick() => {
                liveness.expire(watches.snapshot());
                stale |= temporary || services.is_waiting();
            }
            () = sleep_until(rested), if stale => {
                let (started, snapshot, now) = (Instant::now(), watches.snapshot(), cluster::now());
                let unconfirmed = services.unconfirmed(snapshot);
                let plan = assign::plan(Inputs { snapshot, settings, now, unconfirmed: &unconfirmed, trace: None });
                term.planned(snapshot, &plan, started.elapsed());
                let pools = resources::pool_statuses(snapshot, &plan.pools, now);
                resources.want([pools, peers::statuses(snapshot, &plan.peers, now)].concat());
                moves.review(snapshot);
                temporary = plan.is_temporary;
                services.want(snapshot, plan.services, now);
                (stale, rested) = (false, Instant::now() + Throttle::AFTER_PLANNING.after(started.elapsed()));
            }
        }
    }
}
