//! The eBPF program's life: loading it, probing with it, and doing without it.
//!
//! Whatever goes wrong here costs only the direct path and the tunnel.
//! The program is taken off, and nftables forwards alone.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use moorlb_announce::Time;
use moorlb_announce::health::PathProber;
use moorlb_api::steer::ServiceTraffic;
use moorlb_net::health::{Hop, ProbeTargets, Seen, Verdict, Verdicts};
use moorlb_net::rules::{Neighbors, Outcome, RuleChanges, ServiceId, Services, Traffic};
use moorlb_net::{Throttle, tunnel};
use moorlb_plan::Snapshot;
use moorlb_plan::model::Service;
use moorlb_plan::node::{NodePlan, Observations};
use moorlb_plan::service::id_of;

use crate::entries::Entries;
use crate::message::{Command, Counters, EbpfError, EbpfJob, EbpfReply, PathCounters, Podless};
use crate::strays::Strays;
use crate::timer::Timer;

/// The verifier takes a fraction of this, and with it no early connection goes unsteered. A slower one is not awaited.
const VERIFIER_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(30);
const RENEW_EVERY: Duration = Duration::from_millis(500);
const WATCH_EVERY: Duration = Duration::from_millis(500);
/// How long new rules wait for a new path's verdict, so that its first connections keep their client's address too.
const FIRST_VERDICT_TIMEOUT: Duration = Duration::from_millis(150);
/// How soon the Services that found the maps full try again.
const RETRY_UNSTEERED: Duration = Duration::from_secs(60);
/// Reading the counters takes a system call for each Service, so thousands are read less often.
const COUNTING: Throttle = Throttle { factor: 300, longest: Duration::from_secs(15) };
const COST_OF_A_COUNTER: Duration = Duration::from_micros(10);
const SHORTEST_COUNTING_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Program {
    /// Not accepted yet, or taken off after a failure.
    Absent,
    /// The maps are an earlier agent's. They may be newer than the cache, so they stay for as long as the plan does.
    Adopted,
    /// The maps must be filled.
    Unknown,
    Loaded,
}

pub(crate) struct Ebpf {
    program: Program,
    may_adopt: bool,
    /// Of an earlier agent's maps, until they are filled anew.
    pub(crate) podless: Option<Podless>,
    is_busy: bool,
    /// Those that the maps were last given.
    neighbors: Arc<Neighbors>,
    prober: PathProber,
    /// Set while a path has no verdict.
    first_verdict_timeout: Option<Timer>,
    strays: Strays,
    entries: Entries,
    paths: PathCounters,
    pub(crate) counters: Arc<Counters>,
    opening: Timer,
    verifier_timeout: Timer,
    renewal: Timer,
    watching: Timer,
    counting: Timer,
    unsteered_retry: Timer,
}

impl Ebpf {
    pub(crate) fn new(may_adopt: bool, now: Time) -> Self {
        Self {
            program: Program::Absent,
            may_adopt,
            podless: None,
            is_busy: false,
            neighbors: Arc::default(),
            prober: PathProber::default(),
            first_verdict_timeout: None,
            strays: Strays::default(),
            entries: Entries::default(),
            paths: PathCounters::default(),
            counters: Arc::default(),
            opening: Timer::default(),
            verifier_timeout: Timer::at(now + VERIFIER_TIMEOUT),
            renewal: Timer::default(),
            watching: Timer::default(),
            counting: Timer::default(),
            unsteered_retry: Timer::NEVER,
        }
    }

    pub(crate) fn end_adoption(&mut self) {
        self.may_adopt = false;
        if self.program == Program::Adopted {
            self.program = Program::Unknown;
        }
    }

    /// Whether the first rules should still wait for the verifier.
    pub(crate) fn is_awaited(&self, now: Time) -> bool {
        !self.verifier_timeout.is_due(now)
    }

    pub(crate) fn needs_load(&self) -> bool {
        self.program == Program::Unknown
    }

    pub(crate) fn is_loaded(&self) -> bool {
        self.program == Program::Loaded
    }

    pub(crate) fn is_idle(&self) -> bool {
        !self.is_busy
    }

    /// Whether some path has no verdict yet, though it will.
    pub(crate) fn is_probing(&self, observations: &Observations) -> bool {
        observations.steering_problem.is_none() && (self.program == Program::Absent || self.prober.lacks_a_verdict())
    }

    /// Whether changes of the rules should wait for the probes a moment longer.
    pub(crate) fn awaits_a_verdict(&mut self, now: Time) -> bool {
        if !self.is_loaded() || !self.prober.lacks_a_verdict() {
            self.first_verdict_timeout = None;
            return false;
        }
        !self.first_verdict_timeout.get_or_insert(Timer::at(now + FIRST_VERDICT_TIMEOUT)).is_due(now)
    }

    /// Starts from an earlier agent's verdicts, so that a restart changes no path.
    pub(crate) fn resume(&mut self, verdicts: Verdicts, observations: &mut Observations) {
        self.prober = PathProber::resume(verdicts);
        self.share_verdicts(observations);
    }

    pub(crate) fn probe(&mut self, targets: &ProbeTargets, observations: &mut Observations) {
        self.prober.follow(targets);
        self.share_verdicts(observations);
    }

    fn share_verdicts(&self, observations: &mut Observations) {
        if observations.verdicts != *self.prober.verdicts() {
            for (path, verdict) in self.prober.verdicts() {
                if observations.verdicts.get(path).is_none_or(|before| before == verdict) {
                    continue;
                }
                if path.is_tunnel() {
                    tracing::info!(to = path.node, ?verdict, "a tunnel has changed");
                } else {
                    tracing::info!(to = path.node, link = path.link, family = %path.family, ?verdict, "a direct path has changed");
                }
            }
            observations.verdicts.clone_from(self.prober.verdicts());
        }
    }

    pub(crate) fn open_if_due(&mut self, now: Time, commands: &mut Vec<Command>) {
        if self.is_idle() && self.opening.is_due(now) {
            self.opening = Timer::NEVER;
            self.run(EbpfJob::Open, commands);
        }
    }

    pub(crate) fn load(&mut self, plan: &NodePlan, services: Services, commands: &mut Vec<Command>) {
        self.program = Program::Loaded;
        self.podless = None;
        self.neighbors = Arc::clone(plan.neighbors());
        self.run(EbpfJob::Load(Arc::clone(&self.neighbors), services), commands);
    }

    pub(crate) fn update(&mut self, plan: &NodePlan, changes: RuleChanges, commands: &mut Vec<Command>) {
        self.neighbors = Arc::clone(plan.neighbors());
        self.run(EbpfJob::Update(Arc::clone(&self.neighbors), changes), commands);
    }

    /// Starts the most urgent job that changes no Service. None of them waits for nftables.
    pub(crate) fn keep_up(&mut self, plan: &NodePlan, now: Time, commands: &mut Vec<Command>) {
        if self.is_busy || !matches!(self.program, Program::Adopted | Program::Loaded) {
            return;
        }
        if self.is_loaded() && !Arc::ptr_eq(&self.neighbors, plan.neighbors()) {
            self.update(plan, RuleChanges::new(), commands);
        } else if self.renewal.fires(now, RENEW_EVERY) {
            self.run(EbpfJob::Renew { repair: self.is_loaded() }, commands);
        } else if self.has_peers() && self.watching.fires(now, WATCH_EVERY) {
            self.run(EbpfJob::Watch, commands);
        } else if self.prober.next_deadline().is_some_and(|deadline| deadline <= now) {
            self.run(EbpfJob::ReadAnswers, commands);
        } else if self.counting.is_due(now) {
            let pause = COUNTING.after_items(plan.rules().len(), COST_OF_A_COUNTER);
            self.counting = Timer::at(now + pause.max(SHORTEST_COUNTING_PAUSE));
            self.run(EbpfJob::Count, commands);
        }
    }

    fn has_peers(&self) -> bool {
        !self.neighbors.peers.is_empty() || self.neighbors.tunnel.is_some()
    }

    fn run(&mut self, job: EbpfJob, commands: &mut Vec<Command>) {
        self.is_busy = true;
        commands.push(Command::Ebpf(job));
    }

    /// What the plan must know of the reply goes into the observations.
    pub(crate) fn finish(
        &mut self,
        reply: Result<EbpfReply, EbpfError>,
        snapshot: &Snapshot,
        observations: &mut Observations,
        now: Time,
        commands: &mut Vec<Command>,
    ) {
        self.is_busy = false;
        self.verifier_timeout = Timer::default();
        match reply {
            Ok(EbpfReply::Opened { inherited, podless }) => {
                self.podless = inherited.then_some(podless);
                self.program = if inherited && self.may_adopt { Program::Adopted } else { Program::Unknown };
                observations.steering_problem = None;
            }
            Ok(EbpfReply::Applied(outcome)) => self.observe(outcome, snapshot, observations, now),
            Ok(EbpfReply::Renewed) => {}
            Ok(EbpfReply::Answers(answered)) => {
                commands.push(Command::SendProbes(self.prober.tick(answered, now)));
                self.share_verdicts(observations);
            }
            Ok(EbpfReply::Seen(traffic)) => self.watch(&traffic, observations, now),
            Ok(EbpfReply::Counted { preceding_programs, traffic, flow_table_fill, dropped }) => {
                observations.preceding_programs = preceding_programs;
                let (traffic, paths) = (by_service(&traffic, snapshot), self.count_paths());
                self.counters = Arc::new(Counters { traffic, flow_table_fill: Some(flow_table_fill), paths, dropped });
            }
            Err(error) => self.fail(error, observations, now, commands),
        }
    }

    fn watch(&mut self, traffic: &BTreeMap<Hop, Seen>, observations: &mut Observations, now: Time) {
        self.prober.watch(traffic, now);
        observations.routed_elsewhere = self.strays.follow(traffic, now);
        observations.tunnel.entries = self.entries.follow(traffic, now);
        for (_, seen) in traffic.iter().filter(|(hop, _)| hop.link != tunnel::INDEX) {
            self.paths.opened += u64::from(seen.opened);
            self.paths.completed += u64::from(seen.completed);
            self.paths.strayed += u64::from(seen.strayed.count);
        }
    }

    fn count_paths(&self) -> PathCounters {
        let mut verdicts = BTreeMap::new();
        verdicts.extend(Verdict::OF_DIRECT.map(|verdict| ((false, verdict), 0)));
        verdicts.extend(Verdict::OF_TUNNEL.map(|verdict| ((true, verdict), 0)));
        for (path, verdict) in self.prober.verdicts() {
            *verdicts.entry((path.is_tunnel(), *verdict)).or_default() += 1;
        }
        PathCounters { verdicts, probing: self.prober.totals().clone(), ..self.paths }
    }

    fn observe(&mut self, outcome: Outcome, snapshot: &Snapshot, observations: &mut Observations, now: Time) {
        for (link, error) in
            outcome.failed_links.iter().filter(|(link, _)| !observations.failed_links.contains_key(link))
        {
            tracing::warn!(link, error, "no direct return on one link; trying again");
        }
        if outcome.tunnel_faults != observations.tunnel.faults {
            outcome
                .tunnel_faults
                .values()
                .for_each(|error| tracing::warn!(error, "the tunnel is not set up; trying again"));
        }
        observations.tunnel.faults = outcome.tunnel_faults;
        observations.failed_links = outcome.failed_links;
        observations.without_egress_hook = outcome.without_egress_hook;
        if !outcome.full.is_empty() {
            if observations.unsteered.is_empty() {
                self.unsteered_retry = Timer::at(now + RETRY_UNSTEERED);
            }
            let full = snapshot.services.values().filter(|service| outcome.full.contains(&id_of(service)));
            observations.unsteered.extend(full.map(|service| service.key.clone()));
        } else if self.unsteered_retry.is_due(now) {
            self.unsteered_retry = Timer::NEVER;
            observations.unsteered = BTreeSet::new();
        }
    }

    fn fail(&mut self, error: EbpfError, observations: &mut Observations, now: Time, commands: &mut Vec<Command>) {
        if observations.steering_problem.as_ref() != Some(&error.cause) {
            tracing::warn!(error = error.cause, "no direct return on this node; other nodes' pods are reached by nat");
            // A program that nobody updates would go on steering to pods that have gone.
            commands.push(Command::RemoveEbpf);
        }
        self.program = Program::Absent;
        self.may_adopt = false;
        self.counters = Arc::default();
        self.opening = if error.is_lasting { Timer::NEVER } else { Timer::at(now + RETRY) };
        observations.steering_problem = Some(error.cause);
    }

    pub(crate) fn deadline(&self, now: Time) -> Option<Time> {
        let probing = self.prober.next_deadline().map_or(Timer::NEVER, Timer::at);
        [self.verifier_timeout, probing]
            .into_iter()
            .chain(self.first_verdict_timeout)
            .filter_map(|timer| timer.upcoming(now))
            .min()
    }
}

fn by_service(totals: &BTreeMap<ServiceId, Traffic>, snapshot: &Snapshot) -> Vec<ServiceTraffic> {
    if totals.is_empty() {
        return Vec::new();
    }
    let entry = |service: &Service| {
        let Traffic { packets, bytes, connections } = *totals.get(&id_of(service))?;
        Some(ServiceTraffic { service: service.key.to_string(), connections, packets, bytes })
    };
    snapshot.services.values().filter_map(entry).collect()
}
