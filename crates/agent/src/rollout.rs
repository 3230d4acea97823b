//! Brings the plan's changes to the kernel in batches, each in an order that refuses no connection.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use moorlb_announce::Time;
use moorlb_net::rules::{NodeRules, RuleChanges, ServiceId, ServiceRules, Services};
use moorlb_plan::node::NodePlan;

use crate::announcer::Announcements;
use crate::ebpf::Ebpf;
use crate::interim;
use crate::message::{Command, NftJob, Podless};
use crate::nftables::Nftables;

/// A Service with more routes and backends gets a batch of its own, and the others have their turn in between.
const LARGE: usize = 1000;

#[derive(Default)]
pub(crate) struct Rollout {
    /// What the kernel has, as of the last batch that went through.
    applied: Services,
    applied_node: Arc<NodeRules>,
    /// Services whose rules may differ from the applied ones.
    pending: BTreeSet<ServiceId>,
    batch: Option<Batch>,
    /// The last batch was a large Service's.
    was_large: bool,
    last_large: ServiceId,
}

struct Batch {
    changes: RuleChanges,
    node: Arc<NodeRules>,
    steps: VecDeque<Step>,
    /// Set if no change is left for a later batch.
    announcements: Option<Announcements>,
    awaits: Option<Stage>,
}

enum Step {
    Nft(NftJob),
    EbpfLoad(Services),
    EbpfUpdate,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Nft,
    Ebpf,
}

impl Rollout {
    /// The first plan counts as applied: it is either adopted, or loaded whole.
    pub(crate) fn new(plan: &NodePlan) -> Self {
        Self { applied: plan.rules().clone(), applied_node: Arc::clone(plan.node_rules()), ..Self::default() }
    }

    pub(crate) fn note(&mut self, changed: BTreeSet<ServiceId>) {
        self.pending.extend(changed);
    }

    pub(crate) fn is_behind(&self, plan: &NodePlan) -> bool {
        !self.pending.is_empty() || !Arc::ptr_eq(&self.applied_node, plan.node_rules())
    }

    /// Takes whatever steps can be taken now. Returns what may be announced, when nothing stands before that.
    pub(crate) fn advance(
        &mut self,
        plan: &NodePlan,
        nft: &mut Nftables,
        ebpf: &mut Ebpf,
        now: Time,
        commands: &mut Vec<Command>,
    ) -> Option<Announcements> {
        let mut announcements = None;
        let may_begin = !ebpf.awaits_a_verdict(now);
        loop {
            let mut batch = match self.batch.take() {
                Some(batch) => batch,
                None if !(self.is_behind(plan) || nft.needs_load() || ebpf.needs_load()) => {
                    return Some(Announcements::of(plan));
                }
                None if may_begin && nft.is_idle(now) => self.begin(plan, nft, ebpf),
                None => return announcements,
            };
            match batch.advance(plan, nft, ebpf, now, commands) {
                Progress::Waiting => {
                    self.batch = Some(batch);
                    return announcements;
                }
                Progress::Failed => self.pending.extend(batch.changes.keys()),
                Progress::Done => self.record(&batch),
            }
            announcements = batch.announcements.or(announcements);
        }
    }

    fn record(&mut self, batch: &Batch) {
        for (id, rules) in &batch.changes {
            match rules {
                Some(rules) => self.applied.insert(*id, Arc::clone(rules)),
                None => self.applied.remove(id),
            };
        }
        self.applied_node = Arc::clone(&batch.node);
    }

    fn begin(&mut self, plan: &NodePlan, nft: &Nftables, ebpf: &Ebpf) -> Batch {
        let is_whole = nft.needs_load() || ebpf.needs_load();
        let ids = if is_whole { self.pending.clone() } else { self.choose(plan.rules()) };
        self.pending.retain(|id| !ids.contains(id));
        let mut changes: RuleChanges = ids.into_iter().map(|id| (id, plan.rules().get(&id).cloned())).collect();
        let node = Arc::clone(plan.node_rules());

        let mut ebpf_step = match ebpf.needs_load() {
            true => Some(Step::EbpfLoad(plan.rules().clone())),
            false => (ebpf.is_loaded() && !changes.is_empty()).then_some(Step::EbpfUpdate),
        };
        let mut steps = VecDeque::new();
        if nft.needs_load() {
            let held_back = match (&mut ebpf_step, &ebpf.podless) {
                (Some(Step::EbpfLoad(services)), Some(podless)) => hold_back_first_pods(services, podless),
                _ => RuleChanges::new(),
            };
            steps.extend(ebpf_step);
            steps.push_back(Step::Nft(NftJob::Load(Arc::clone(&node), plan.rules().clone())));
            steps.extend((!held_back.is_empty()).then_some(Step::EbpfUpdate));
            changes.extend(held_back);
        } else {
            let first = if ebpf_step.is_some() { self.interim(&changes) } else { RuleChanges::new() };
            let mut last = changes.clone();
            last.retain(|id, rules| first.get(id) != Some(rules));
            let changes_node = first.is_empty() && !Arc::ptr_eq(&node, &self.applied_node);
            let update = |changes| Step::Nft(NftJob::Update(Arc::clone(&node), changes));
            steps.extend((!first.is_empty()).then(|| update(first)));
            steps.extend(ebpf_step);
            steps.extend((!last.is_empty() || changes_node).then(|| update(last)));
        }
        let announcements = self.pending.is_empty().then(|| Announcements::of(plan));
        Batch { changes, node, steps, announcements, awaits: None }
    }

    fn interim(&self, changes: &RuleChanges) -> RuleChanges {
        let interim = |(id, new): (&ServiceId, &Option<_>)| {
            Some((*id, Some(interim::between(self.applied.get(id)?, new.as_ref()?)?)))
        };
        changes.iter().filter_map(interim).collect()
    }

    /// Either all the small Services or one large one, in turns.
    fn choose(&mut self, planned: &Services) -> BTreeSet<ServiceId> {
        let is_large = |id: &ServiceId| {
            [planned.get(id), self.applied.get(id)].into_iter().flatten().any(|rules| size(rules) > LARGE)
        };
        let (large, mut chosen): (BTreeSet<_>, BTreeSet<_>) = self.pending.iter().copied().partition(is_large);
        let next_large = large.iter().find(|id| **id > self.last_large).or(large.first());
        let next_large = next_large.filter(|_| chosen.is_empty() || !self.was_large);
        self.was_large = next_large.is_some();
        if let Some(id) = next_large {
            self.last_large = *id;
            chosen = BTreeSet::from([*id]);
        }
        // A frontend leaves one Service no later than it comes to another.
        if chosen.iter().any(|id| has_more_frontends(planned.get(id), self.applied.get(id))) {
            let losers = self.pending.iter().filter(|id| has_more_frontends(self.applied.get(id), planned.get(id)));
            chosen.extend(losers);
        }
        chosen
    }
}

enum Progress {
    Waiting,
    Failed,
    Done,
}

impl Batch {
    fn advance(
        &mut self,
        plan: &NodePlan,
        nft: &mut Nftables,
        ebpf: &mut Ebpf,
        now: Time,
        commands: &mut Vec<Command>,
    ) -> Progress {
        match self.awaits {
            Some(Stage::Nft) if nft.is_running() => return Progress::Waiting,
            Some(Stage::Nft) if nft.needs_load() => return Progress::Failed,
            Some(Stage::Ebpf) if !ebpf.is_idle() => return Progress::Waiting,
            _ => self.awaits = None,
        }
        while let Some(step) = self.steps.front() {
            let stage = if matches!(step, Step::Nft(_)) { Stage::Nft } else { Stage::Ebpf };
            let is_wanted = match step {
                Step::Nft(NftJob::Update(..)) if nft.needs_load() => return Progress::Failed,
                Step::Nft(_) => true,
                // The program may have failed since the batch began.
                Step::EbpfLoad(_) => ebpf.needs_load(),
                Step::EbpfUpdate => ebpf.is_loaded(),
            };
            if is_wanted && !(if stage == Stage::Nft { nft.is_idle(now) } else { ebpf.is_idle() }) {
                return Progress::Waiting;
            }
            match self.steps.pop_front().filter(|_| is_wanted) {
                Some(Step::Nft(job)) => nft.run(job, now, commands),
                Some(Step::EbpfLoad(services)) => ebpf.load(plan, services, commands),
                Some(Step::EbpfUpdate) => ebpf.update(plan, self.changes.clone(), commands),
                None => continue,
            }
            self.awaits = Some(stage);
            return Progress::Waiting;
        }
        Progress::Done
    }
}

/// Returns the rules that it has replaced.
fn hold_back_first_pods(services: &mut Services, podless: &Podless) -> RuleChanges {
    let hold_back = |(id, rules): (&ServiceId, &mut Arc<_>)| {
        let interim = interim::after_restart(rules, podless)?;
        Some((*id, Some(std::mem::replace(rules, interim))))
    };
    services.iter_mut().filter_map(hold_back).collect()
}

fn size(rules: &ServiceRules) -> usize {
    let backends: usize = rules.groups.iter().map(|group| group.inside.len()).sum();
    rules.routes.len() + backends + rules.allowed.as_ref().map_or(0, |ranges| ranges.len())
}

/// Whether `one` has a frontend that `other` lacks.
fn has_more_frontends(one: Option<&Arc<ServiceRules>>, other: Option<&Arc<ServiceRules>>) -> bool {
    let mut routes = one.iter().flat_map(|rules| &rules.routes);
    routes.any(|route| other.is_none_or(|rules| rules.route(&route.frontend).is_none()))
}
