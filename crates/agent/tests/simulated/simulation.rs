//! Runs an agent, and answers its commands after a while.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use moorlb_agent::{
    Agent, Command, EbpfError, EbpfJob, EbpfReply, Event, HostFacts, L2Facts, NftJob, NftReply, Settings, Time,
};
use moorlb_api::report::NodeReportStatus;
use moorlb_net::endpoint::{CheckTargets, Failures};
use moorlb_net::health::{Fitness, Probe};
use moorlb_net::rules::{Neighbors, Outcome, RuleChanges, Services};
use moorlb_plan::Snapshot;
use moorlb_plan::model::Changes;

use crate::cluster;

pub(crate) const EXPIRY: Duration = Duration::from_secs(900);

pub(crate) fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub(crate) struct Simulation {
    pub(crate) agent: Agent,
    pub(crate) snapshot: Snapshot,
    pub(crate) now: Time,
    pub(crate) world: World,
    /// Each command's name, with when it was given.
    pub(crate) log: Vec<(Time, &'static str)>,
    /// Called whenever the kernel has changed.
    pub(crate) invariant: fn(&World),
    /// The commands that are being carried out, by when they finish.
    running: BTreeMap<(Time, usize), Command>,
}

#[derive(Default)]
pub(crate) struct World {
    /// `None` without the tables.
    pub(crate) nft: Option<Services>,
    pub(crate) nft_takes: Duration,
    pub(crate) nft_refuses: bool,
    pub(crate) nft_is_damaged: bool,
    pub(crate) ebpf: Services,
    pub(crate) neighbors: Arc<Neighbors>,
    pub(crate) verifier_takes: Duration,
    pub(crate) ebpf_error: Option<EbpfError>,
    pub(crate) ebpf_outcome: Outcome,
    pub(crate) loses_probes: bool,
    probes: Vec<Probe>,
    pub(crate) api_refuses_reports: bool,
    pub(crate) api_takes: Duration,
    pub(crate) prefixes: usize,
    pub(crate) vips: usize,
    pub(crate) fitness: Fitness,
    pub(crate) presumed_unreachable: BTreeSet<String>,
    pub(crate) checks: (Arc<CheckTargets>, Failures),
    pub(crate) exit: Option<String>,
}

impl Simulation {
    /// With the cluster's snapshot as its cache, or with no cache.
    pub(crate) fn new(from_cache: bool, prepare: impl FnOnce(&mut World)) -> Self {
        let settings = Settings {
            node_name: "a".into(),
            version: "1".into(),
            pod_networks: Vec::new(),
            expiry: EXPIRY,
            path_probes: true,
            tunnel_port: 0,
            marks: Default::default(),
        };
        let mut world = World { nft_takes: ms(10), verifier_takes: ms(100), api_takes: ms(5), ..World::default() };
        prepare(&mut world);
        let mut simulation = Self {
            agent: Agent::new(settings, from_cache, Time::ZERO),
            snapshot: if from_cache { cluster::snapshot() } else { Snapshot::default() },
            now: Time::ZERO,
            world,
            log: Vec::new(),
            invariant: |_| {},
            running: BTreeMap::new(),
        };
        simulation.send(Event::Timer);
        simulation.send(Event::L2(L2Facts { links: cluster::links(), ..L2Facts::default() }));
        simulation
    }

    /// Synced and at rest, with an empty log.
    pub(crate) fn settled() -> Self {
        let mut simulation = Self::new(false, |_| {});
        simulation.sync();
        simulation.run(ms(10_000));
        simulation.log.clear();
        simulation
    }

    pub(crate) fn sync(&mut self) {
        self.snapshot = cluster::snapshot();
        self.send(Event::Cluster(Changes::default()));
        self.send(Event::Contact(true));
    }

    pub(crate) fn change(&mut self, edit: impl FnOnce(&mut Snapshot) -> Changes) {
        let changes = edit(&mut self.snapshot);
        self.send(Event::Cluster(changes));
    }

    pub(crate) fn send(&mut self, event: Event) {
        for command in self.agent.handle(event, &self.snapshot, self.now) {
            self.log.push((self.now, name(&command)));
            let takes = match &command {
                Command::Nft(NftJob::Check { .. } | NftJob::Count) => ms(0),
                Command::Nft(_) => self.world.nft_takes,
                Command::Ebpf(EbpfJob::Open) => self.world.verifier_takes,
                Command::Ebpf(_) | Command::InspectHost { .. } => ms(1),
                Command::WriteReport(..) | Command::RenewLease(_) => self.world.api_takes,
                _ => ms(0),
            };
            self.running.insert((self.now + takes, self.log.len()), command);
        }
    }

    pub(crate) fn run(&mut self, span: Duration) {
        let end = self.now + span;
        for _ in 0..1_000_000 {
            let deadline = self.agent.deadline(self.now);
            let finish = self.running.first_key_value().map(|((finish, _), _)| *finish);
            self.now = finish.map_or(deadline, |finish| finish.min(deadline)).min(end);
            if self.world.exit.is_some() || (self.now == end && finish != Some(end)) {
                return;
            }
            let command =
                self.running.first_entry().filter(|first| first.key().0 <= self.now).map(|first| first.remove());
            let event = command.map_or(Some(Event::Timer), |command| self.finish(command));
            (self.invariant)(&self.world);
            event.into_iter().for_each(|event| self.send(event));
        }
        panic!("the agent spins at {:?}", self.now);
    }

    pub(crate) fn times(&self, name: &str) -> Vec<Time> {
        self.log.iter().filter(|(_, logged)| *logged == name).map(|(time, _)| *time).collect()
    }

    pub(crate) fn count(&self, name: &str) -> usize {
        self.times(name).len()
    }

    /// The commands so far that change what is forwarded or announced.
    pub(crate) fn story(&self) -> String {
        let told = ["nft load", "nft update", "ebpf load", "ebpf update", "ebpf remove", "l2", "bgp"];
        let names: Vec<_> = self.log.iter().map(|(_, name)| *name).filter(|name| told.contains(name)).collect();
        names.join(", ")
    }

    pub(crate) fn report(&self) -> &NodeReportStatus {
        &self.snapshot.reports["a"]
    }

    pub(crate) fn assert_in_sync(&self) {
        let planned = self.agent.plan().unwrap().rules();
        assert_eq!(self.world.nft.as_ref(), Some(planned));
        assert_eq!(self.world.ebpf, *planned);
    }

    fn finish(&mut self, command: Command) -> Option<Event> {
        let world = &mut self.world;
        match command {
            Command::Nft(job) => return Some(Event::Nft(world.run_nft(job))),
            Command::Ebpf(job) => return Some(Event::Ebpf(world.run_ebpf(job))),
            Command::InspectHost { .. } => {
                let (listeners, pod_networks, set_up) = Default::default();
                return Some(Event::Host(Box::new(HostFacts {
                    listeners,
                    ephemeral_ports: 0..=0,
                    tunnel_gaps: Vec::new(),
                    pod_networks,
                    set_up,
                    mark: None,
                })));
            }
            Command::WriteReport(..) if world.api_refuses_reports => {
                return Some(Event::ReportWritten(Err("refused".into())));
            }
            Command::WriteReport(owner, status) => {
                self.send(Event::ReportWritten(Ok(())));
                self.snapshot.reports.insert(owner.name.clone(), NodeReportStatus::clone(&status));
                return Some(Event::Cluster(Changes { nodes: [owner.name].into(), ..Changes::default() }));
            }
            Command::FindConnections(routes) => return Some(Event::Connections(routes)),
            Command::RenewLease(_) => return Some(Event::LeaseRenewed(Ok(()))),
            Command::RemoveEbpf => world.ebpf.clear(),
            Command::L2(plan) => world.vips = plan.elections.values().map(BTreeMap::len).sum(),
            Command::Bgp(speaker) => world.prefixes = speaker.peerings.values().map(|one| one.routes.len()).sum(),
            Command::PresumeUnreachable(nodes) => world.presumed_unreachable = nodes,
            Command::Fitness(fitness) => world.fitness = fitness,
            Command::CheckEndpoints(targets, known) => world.checks = (targets, known),
            Command::Exit(cause) => world.exit = Some(cause),
            Command::SendProbes(probes) if !world.loses_probes => world.probes.extend(probes),
            Command::SendProbes(_) | Command::SaveCache { .. } | Command::InSync { .. } | Command::Publish { .. } => {}
        }
        None
    }
}

impl World {
    fn run_nft(&mut self, job: NftJob) -> NftReply {
        match (job, &mut self.nft) {
            (NftJob::Check { .. }, _) if std::mem::take(&mut self.nft_is_damaged) => NftReply::Damaged,
            (NftJob::Check { .. }, _) => NftReply::Done,
            (NftJob::Count, _) => NftReply::Counted(Default::default()),
            _ if self.nft_refuses => NftReply::Failed("refused".into()),
            (NftJob::Load(_, services), tables) => {
                *tables = Some(services);
                NftReply::Loaded(Vec::new())
            }
            (_, None) => NftReply::Failed("no such table".into()),
            (NftJob::Update(_, changes), Some(tables)) => {
                apply(tables, changes);
                NftReply::Done
            }
            (NftJob::Renew, Some(_)) => NftReply::Done,
        }
    }

    fn run_ebpf(&mut self, job: EbpfJob) -> Result<EbpfReply, EbpfError> {
        self.ebpf_error.clone().map_or(Ok(()), Err)?;
        let mut outcome = self.ebpf_outcome.clone();
        match job {
            EbpfJob::Open => {
                let services = self.ebpf.clone();
                let podless = move |frontend: &_| {
                    let mut groups = services.values().filter_map(|one| one.groups.get(one.route(frontend)?.group));
                    groups.any(|group| group.spread.as_ref().is_some_and(|spread| !spread.serves))
                };
                return Ok(EbpfReply::Opened { inherited: !self.ebpf.is_empty(), podless: Box::new(podless) });
            }
            EbpfJob::ReadAnswers => {
                let sent = std::mem::take(&mut self.probes);
                let is_answered =
                    move |probe: &Probe| sent.iter().any(|one| (one.path, one.part) == (probe.path, probe.part));
                return Ok(EbpfReply::Answers(Box::new(is_answered)));
            }
            EbpfJob::Watch => return Ok(EbpfReply::Seen(BTreeMap::new())),
            EbpfJob::Count => {
                return Ok(EbpfReply::Counted {
                    preceding_programs: BTreeMap::new(),
                    traffic: BTreeMap::new(),
                    flow_table_fill: 0.0,
                    dropped: Default::default(),
                });
            }
            EbpfJob::Renew { repair: false } => return Ok(EbpfReply::Renewed),
            EbpfJob::Renew { repair: true } => outcome.full.clear(),
            EbpfJob::Load(neighbors, services) => {
                self.neighbors = neighbors;
                self.ebpf = services;
            }
            EbpfJob::Update(neighbors, changes) => {
                self.neighbors = neighbors;
                outcome.full.retain(|id| changes.contains_key(id));
                apply(&mut self.ebpf, changes);
            }
        }
        Ok(EbpfReply::Applied(outcome))
    }
}

fn apply(services: &mut Services, changes: RuleChanges) {
    for (id, rules) in changes {
        services.remove(&id);
        services.extend(rules.map(|rules| (id, rules)));
    }
}

fn name(command: &Command) -> &'static str {
    match command {
        Command::Nft(NftJob::Load(..)) => "nft load",
        Command::Nft(NftJob::Update(..)) => "nft update",
        Command::Nft(NftJob::Renew) => "nft renew",
        Command::Ebpf(EbpfJob::Open) => "ebpf open",
        Command::Ebpf(EbpfJob::Load(..)) => "ebpf load",
        Command::Ebpf(EbpfJob::Update(..)) => "ebpf update",
        Command::Ebpf(EbpfJob::Renew { .. }) => "ebpf renew",
        Command::SendProbes(probes) if !probes.is_empty() => "probe",
        Command::RemoveEbpf => "ebpf remove",
        Command::L2(_) => "l2",
        Command::Bgp(_) => "bgp",
        Command::WriteReport(..) => "report",
        Command::RenewLease(_) => "lease",
        Command::SaveCache { changed: true } => "save",
        Command::InSync { .. } => "in sync",
        _ => "other",
    }
}
