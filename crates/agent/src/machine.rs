//! The agent: it makes one node's kernel match the plan, and reports what only that node knows.

use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use moorlb_announce::Time;
use moorlb_api::report::NodeReportStatus;
use moorlb_net::Throttle;
use moorlb_net::endpoint::CheckTargets;
use moorlb_net::health::Fitness;
use moorlb_net::lease::Trouble;
use moorlb_net::mark::Marks;
use moorlb_plan::model::Changes;
use moorlb_plan::node::{NodePlan, Observations, TunnelFacts, verdicts_in};
use moorlb_plan::topology::{describe_failures, failures_in};
use moorlb_plan::traffic::{Scope, Selection};
use moorlb_plan::{Snapshot, text};

use crate::announcer::Announcer;
use crate::draining::Draining;
use crate::ebpf::Ebpf;
use crate::message::{Command, Counters, Dropped, Event, NftReply, Owner};
use crate::nftables::Nftables;
use crate::planning::Planning;
use crate::reporter::Reporter;
use crate::rollout::Rollout;
use crate::status::Status;
use crate::timer::Timer;

/// How often the host's listeners are read. Timers that need not be exact are looked at then.
const TICK: Duration = Duration::from_millis(500);
const INSPECT_SET_UP_EVERY: Duration = Duration::from_secs(5);
/// How long the first plan waits for the secret. A plan without it takes an earlier agent's tunnel down.
const SECRET_TIMEOUT: Duration = Duration::from_secs(2);
/// A large snapshot is written less often, so that it takes a hundredth of the time.
const SAVING: Throttle = Throttle { factor: 100, longest: Duration::from_secs(10) };
const COST_OF_SAVING_AN_OBJECT: Duration = Duration::from_micros(10);

#[derive(Clone)]
pub struct Settings {
    pub node_name: String,
    pub version: String,
    /// Beside those that the Node names.
    pub pod_networks: Vec<IpNet>,
    /// How long the kernel goes on forwarding after the agent has gone.
    pub expiry: Duration,
    /// Whether direct paths may be probed, and so used.
    pub path_probes: bool,
    /// 0 turns the tunnel off.
    pub tunnel_port: u16,
    pub marks: Marks,
}

/// Where the snapshot comes from.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// Nowhere yet, so the kernel is left alone.
    Nothing,
    Cache,
    Api,
}

pub struct Agent {
    settings: Settings,
    source: Source,
    has_contact: bool,
    observations: Observations,
    secret_timeout: Timer,
    /// `None` until there is a snapshot, and the host has been looked at.
    work: Option<Work>,
    nft: Nftables,
    ebpf: Ebpf,
    announcer: Announcer,
    /// What the endpoints' health check was last given.
    checked: Option<Arc<CheckTargets>>,
    draining: Draining,
    status: Status,
    reporter: Reporter,
    /// What the metrics last got.
    published: Option<(Arc<NodeReportStatus>, usize, Arc<Counters>, Dropped)>,
    is_inspecting: bool,
    cache_is_stale: bool,
    tick: Timer,
    set_up_inspection: Timer,
    saving: Timer,
}

struct Work {
    planning: Planning,
    rollout: Rollout,
}

impl Agent {
    /// `from_cache` if the snapshot of the first events is the cache's, and not an empty one.
    pub fn new(settings: Settings, from_cache: bool, now: Time) -> Self {
        Self {
            source: if from_cache { Source::Cache } else { Source::Nothing },
            has_contact: false,
            observations: Observations {
                probes_off: !settings.path_probes,
                tunnel: TunnelFacts { port: settings.tunnel_port, marks: settings.marks, ..TunnelFacts::default() },
                ..Observations::default()
            },
            secret_timeout: Timer::at(now + SECRET_TIMEOUT),
            work: None,
            nft: Nftables::new(settings.expiry, from_cache),
            ebpf: Ebpf::new(from_cache, now),
            announcer: Announcer::new(now),
            checked: None,
            draining: Draining::default(),
            status: Status::default(),
            reporter: Reporter::default(),
            published: None,
            is_inspecting: false,
            cache_is_stale: false,
            tick: Timer::default(),
            set_up_inspection: Timer::default(),
            saving: Timer::default(),
            settings,
        }
    }

    /// The first event should be [`Event::Timer`]. The commands must be begun in their order.
    pub fn handle(&mut self, event: Event, snapshot: &Snapshot, now: Time) -> Vec<Command> {
        let mut commands = Vec::new();
        let is_to_report = concerns_the_report(&event) || self.reporter.urgency().is_due(now);
        self.take_in(event, snapshot, now, &mut commands);
        if commands.iter().any(|command| matches!(command, Command::Exit(_))) {
            return commands;
        }
        let is_tick = self.tick.fires(now, TICK);
        self.ebpf.open_if_due(now, &mut commands);
        self.begin_work(snapshot, now, &mut commands);
        let has_planned = self.work_on(snapshot, now, &mut commands);
        self.follow_checks(&mut commands);
        if is_tick || self.awaits_inspection(snapshot) {
            self.inspect_host(snapshot, now, &mut commands);
        }
        if is_tick || is_to_report || (has_planned && self.has_new_links_to_report()) {
            self.report(snapshot, now, &mut commands);
        }
        if is_tick && self.source != Source::Nothing {
            self.save_cache(snapshot, now, &mut commands);
        }
        commands
    }

    /// When to send [`Event::Timer`], unless another event comes first.
    pub fn deadline(&self, now: Time) -> Time {
        let planning = self.work.as_ref().and_then(|work| work.planning.deadline(now));
        let parts = [planning, self.nft.deadline(now), self.ebpf.deadline(now), self.announcer.deadline(now)];
        let parts = parts.into_iter().chain([self.reporter.urgency().upcoming(now)]);
        parts.flatten().fold(self.tick.upcoming(now).unwrap_or(now), Time::min)
    }

    pub fn plan(&self) -> Option<&NodePlan> {
        self.work.as_ref().map(|work| &work.planning.plan)
    }

    /// For watching the traffic of some Services.
    pub fn scope(&self, snapshot: &Snapshot, selection: &Selection) -> Scope {
        self.plan().map(|plan| plan.scope(snapshot, &self.observations.links, selection)).unwrap_or_default()
    }

    /// What to do before the process ends. The kernel stays as it is, so that a restart drops nothing.
    pub fn stop(&self) -> Vec<Command> {
        Vec::from_iter((self.source != Source::Nothing).then_some(Command::SaveCache { changed: self.cache_is_stale }))
    }

    /// False while the verifier works, which can take seconds and attaches nothing.
    pub fn may_change_ebpf(&self) -> bool {
        self.ebpf.is_loaded()
    }

    fn take_in(&mut self, event: Event, snapshot: &Snapshot, now: Time, commands: &mut Vec<Command>) {
        match event {
            Event::Timer => {}
            Event::Cluster(changes) => self.follow_cluster(changes, snapshot, commands),
            Event::Contact(has_contact) => self.has_contact = has_contact,
            Event::Secret(secret) => {
                let tunnel = &mut self.observations.tunnel;
                if tunnel.secret.as_ref() != Some(&secret) {
                    tunnel.former_secret = tunnel.secret.replace(secret);
                }
            }
            Event::Host(facts) => {
                self.is_inspecting = false;
                self.observations.listeners.clone_from(&facts.listeners);
                self.observations.mark = facts.mark;
                self.observations.tunnel.firewall_gaps.clone_from(&facts.tunnel_gaps);
                self.status.follow_host(*facts, now);
            }
            Event::L2(facts) => {
                self.observations.links.clone_from(&facts.links);
                self.observations.unreachable.clone_from(&facts.unreachable);
                self.observations.answering.clone_from(&facts.answering);
                self.status.l2 = Some(facts);
            }
            Event::Connections(in_use) => self.draining.finish(&in_use, now),
            Event::Leases(leases) => {
                let refused = leases.iter().filter(|lease| lease.trouble == Some(Trouble::Refused.name()));
                self.observations.refused = refused.filter_map(|lease| Some(lease.address?.into())).collect();
                self.status.leases = leases;
            }
            Event::ReturnPaths(error) => self.status.return_path_error = error,
            Event::Bgp(report) => self.status.bgp = report,
            Event::Endpoints(failures) => self.observations.endpoints = failures,
            Event::Nft(reply) => self.nft.finish(reply, now, commands),
            Event::Ebpf(reply) => {
                self.ebpf.finish(reply, snapshot, &mut self.observations, now, commands);
                self.status.tunnel_fault = self.observations.tunnel.faults.get(&None).cloned();
            }
            Event::ReportWritten(outcome) => self.reporter.written(outcome, now),
            Event::LeaseRenewed(outcome) => self.reporter.renewed(outcome, now),
        }
    }

    fn follow_cluster(&mut self, changes: Changes, snapshot: &Snapshot, commands: &mut Vec<Command>) {
        self.cache_is_stale = true;
        if let Some(work) = &mut self.work {
            work.planning.note(changes);
        }
        if self.source == Source::Api {
            return;
        }
        let Settings { node_name: name, version, .. } = &self.settings;
        if !snapshot.nodes.contains_key(name) {
            let known = if snapshot.nodes.is_empty() {
                "it has none yet".to_owned()
            } else {
                text::some(snapshot.nodes.keys())
            };
            return commands.push(Command::Exit(format!(
                "the cluster has no Node named {name:?}: set --node-name to a name from `kubectl get nodes` ({known})"
            )));
        }
        self.source = Source::Api;
        // What replaces an earlier agent's rules must not be the cache's plan.
        self.work.iter_mut().for_each(|work| work.planning.end_throttle());
        self.nft.end_adoption();
        self.ebpf.end_adoption();
        self.announcer.note_sync();
        tracing::info!(node = name, version, "following the cluster");
    }

    fn begin_work(&mut self, snapshot: &Snapshot, now: Time, commands: &mut Vec<Command>) {
        let is_informed = self.source != Source::Nothing && self.status.host.is_some() && self.status.l2.is_some();
        let tunnel = &self.observations.tunnel;
        let awaits_secret = tunnel.port != 0 && tunnel.secret.is_none() && !self.secret_timeout.is_due(now);
        if self.work.is_some() || !is_informed || awaits_secret || self.ebpf.is_awaited(now) {
            return;
        }
        let Settings { node_name, pod_networks, .. } = &self.settings;
        // What an earlier agent has found out holds until this one knows better.
        let earlier = snapshot.reports.get(node_name);
        self.ebpf.resume(earlier.map(verdicts_in).unwrap_or_default(), &mut self.observations);
        let checked = earlier.and_then(|report| report.endpoints.as_ref());
        self.observations.endpoints = checked.map(failures_in).unwrap_or_default();
        self.observations.unreachable = earlier.map(|report| report.unreachable.clone()).unwrap_or_default();
        commands.push(Command::PresumeUnreachable(self.observations.unreachable.clone()));
        let planning = Planning::start(node_name, pod_networks, snapshot, &self.observations, now);
        self.ebpf.probe(planning.plan.probes(), &mut self.observations);
        self.work = Some(Work { rollout: Rollout::new(&planning.plan), planning });
    }

    /// Plans, applies and announces. Returns whether it has planned.
    fn work_on(&mut self, snapshot: &Snapshot, now: Time, commands: &mut Vec<Command>) -> bool {
        let Some(Work { planning, rollout }) = &mut self.work else { return false };
        let neighbors = Arc::clone(planning.plan.neighbors());
        let mut has_planned = false;
        // The prober forgets the paths that a plan has no more, and the plan must then forget their verdicts.
        while let Some(changed) = planning.advance(snapshot, &self.observations, now) {
            has_planned = true;
            rollout.note(changed);
            self.ebpf.probe(planning.plan.probes(), &mut self.observations);
        }
        let plan = &planning.plan;
        self.draining.keep_up(plan, now, commands);
        if rollout.is_behind(plan) {
            self.nft.end_adoption();
        }
        if rollout.is_behind(plan) || !Arc::ptr_eq(&neighbors, plan.neighbors()) {
            self.ebpf.end_adoption();
        }

        let fitness = match self.nft.problem(now) {
            Some(_) => Fitness::CannotForward,
            None if self.has_contact => Fitness::Fit,
            None => Fitness::OutOfTouch,
        };
        self.announcer.set_fitness(fitness, commands);
        // Routes are withdrawn before the kernel changes.
        self.announcer.update_bgp(plan, now, commands);
        // A check that is overdue goes first, or constant changes would starve it.
        self.nft.keep_up(now, commands);
        if let Some(announcements) = rollout.advance(plan, &mut self.nft, &mut self.ebpf, now, commands) {
            let is_forwarded = self.nft.is_working();
            self.announcer.permit(announcements, is_forwarded, commands);
            self.announcer.update_bgp(plan, now, commands);
            if let Some(planned_at) = planning.planned_at.take_if(|_| is_forwarded) {
                commands.push(Command::InSync { took: now - planned_at });
            }
        }
        self.ebpf.keep_up(&planning.plan, now, commands);
        has_planned
    }

    fn follow_checks(&mut self, commands: &mut Vec<Command>) {
        let Some(targets) = self.plan().map(|plan| Arc::clone(plan.checks())) else { return };
        if self.checked.replace(Arc::clone(&targets)).is_none_or(|known| !Arc::ptr_eq(&known, &targets)) {
            commands.push(Command::CheckEndpoints(targets, self.observations.endpoints.clone()));
        }
    }

    fn own_pod_networks<'s>(&self, snapshot: &'s Snapshot) -> &'s [IpNet] {
        snapshot.nodes.get(&self.settings.node_name).map_or(&[], |node| &node.pod_networks)
    }

    /// Whether the host's set-up has not been inspected for the node's pod networks yet.
    fn awaits_inspection(&self, snapshot: &Snapshot) -> bool {
        self.status.host.as_ref().is_none_or(|host| host.pod_networks != self.own_pod_networks(snapshot))
    }

    fn inspect_host(&mut self, snapshot: &Snapshot, now: Time, commands: &mut Vec<Command>) {
        if self.is_inspecting {
            return;
        }
        self.is_inspecting = true;
        let is_due = self.set_up_inspection.fires(now, INSPECT_SET_UP_EVERY) || self.awaits_inspection(snapshot);
        let own = self.own_pod_networks(snapshot);
        let firewall =
            self.work.as_ref().map(|_| (self.observations.links.clone(), [own, &self.settings.pod_networks].concat()));
        commands.push(Command::InspectHost { set_up: is_due.then(|| own.to_vec()), firewall });
    }

    fn has_new_links_to_report(&self) -> bool {
        let published = self.published.as_ref().and_then(|(status, ..)| status.steer.as_ref());
        self.plan().is_some_and(|plan| {
            published
                .is_none_or(|steer| (&steer.links, &steer.tunnel) != (&plan.steering().links, &plan.steering().tunnel))
        })
    }

    fn report(&mut self, snapshot: &Snapshot, now: Time, commands: &mut Vec<Command>) {
        let Some(Work { planning: Planning { plan, .. }, .. }) = &self.work else { return };
        let Some(mut status) = self.status.assemble(snapshot, plan, &self.ebpf.counters, now) else { return };
        status.version.clone_from(&self.settings.version);
        status.draining = self.draining.busy_services(plan);
        status.problem = self.nft.problem(now);
        status.findings.extend(self.nft.findings.iter().cloned());
        status.endpoints = Some(describe_failures(&self.observations.endpoints));
        let status = Arc::new(status);
        let frontends = plan.frontend_count();
        let counters = Arc::clone(&self.ebpf.counters);
        let dropped = self.nft.dropped.clone();
        let published = Some((Arc::clone(&status), frontends, Arc::clone(&counters), dropped.clone()));
        if self.published != published {
            self.published = published;
            commands.push(Command::Publish { status: Arc::clone(&status), frontends, counters, dropped });
        }

        // A report invites traffic, so the first one waits for the rules.
        let can_report = self.source == Source::Api && self.nft.has_been_tried() && !self.awaits_inspection(snapshot);
        let Some(node) = snapshot.nodes.get(&self.settings.node_name).filter(|_| can_report) else { return };
        let owner = Owner { name: node.name.clone(), uid: node.uid.clone() };
        self.reporter.offer(&owner, &status, snapshot.reports.get(&node.name), now, commands);
        self.reporter.renew_if_due(&owner, self.ebpf.is_probing(&self.observations), now, commands);
    }

    fn save_cache(&mut self, snapshot: &Snapshot, now: Time, commands: &mut Vec<Command>) {
        if self.saving.is_due(now) {
            let changed = std::mem::take(&mut self.cache_is_stale);
            let objects = snapshot.services.len() + snapshot.slices.len() + snapshot.nodes.len();
            self.saving =
                Timer::at(now + SAVING.after_items(if changed { objects } else { 0 }, COST_OF_SAVING_AN_OBJECT));
            commands.push(Command::SaveCache { changed });
        }
    }
}

/// The others can wait for the next tick.
fn concerns_the_report(event: &Event) -> bool {
    match event {
        Event::L2(_) | Event::Bgp(_) | Event::Host(_) | Event::ReportWritten(_) => true,
        Event::Endpoints(_) | Event::Connections(_) | Event::Leases(_) => true,
        Event::Cluster(changes) => !changes.nodes.is_empty(),
        Event::Nft(reply) => matches!(reply, NftReply::Loaded(_)),
        _ => false,
    }
}
