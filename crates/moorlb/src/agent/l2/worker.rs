//! The layer-2 thread's loop.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1 as meta;
use k8s_openapi::jiff::Timestamp;
use moorlb_agent::L2Facts;
use moorlb_announce::Time;
use moorlb_announce::l2::election::{self, Cause, Election};
use moorlb_announce::l2::frame::Key;
use moorlb_api::l2::{Conflict, Holding, MoveReason};
use moorlb_api::names::KEY_SECRET;
use moorlb_kernel::links;
use moorlb_net::health::Fitness;
use moorlb_net::tunnel::Secret;
use moorlb_net::{Candidacies, Link, Links, Mac, Throttle};
use moorlb_plan::node::L2Plan;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::figures::Figures;
use super::node_health::NodeHealth;
use super::set;
use super::sources::Filtered;
use super::store::Saved;
use crate::segment::{Segment, Sent};

const RETRY: Duration = Duration::from_secs(2);
/// Thousands of holdings take milliseconds to copy, which gets a twentieth of the thread's time at most.
const AFTER_PUBLISHING: Throttle = Throttle { factor: 19, longest: Duration::from_millis(500) };

/// What the rest of the agent tells the thread.
pub(super) struct Inputs {
    pub(super) plan: watch::Receiver<Option<Arc<L2Plan>>>,
    pub(super) secret: watch::Receiver<Option<Secret>>,
    /// The nodes that an earlier agent could not reach. They come before the first plan.
    pub(super) presumed: watch::Receiver<BTreeSet<String>>,
    pub(super) fitness: watch::Receiver<Fitness>,
    /// The packets received so far for each address.
    pub(super) traffic: watch::Receiver<BTreeMap<IpAddr, u64>>,
    pub(super) filtered: watch::Receiver<Filtered>,
}

pub(super) struct Worker {
    inputs: Inputs,
    links: watch::Receiver<Links>,
    store: watch::Sender<Arc<Saved>>,
    observed: watch::Sender<L2Facts>,
    saved: Arc<Saved>,
    segments: BTreeMap<String, Segment>,
    node_health: NodeHealth,
    sent: Sent,
    figures: Figures,
    problem: Option<String>,
    started: Instant,
}

impl Worker {
    pub(super) async fn new(
        inputs: Inputs,
        store: watch::Sender<Arc<Saved>>,
        figures: Figures,
    ) -> io::Result<(Self, watch::Receiver<L2Facts>)> {
        let links = links::watch().await?;
        let saved = store.borrow().clone();
        let (observed, observations) = watch::channel(L2Facts::default());
        let mut worker = Self {
            inputs,
            links,
            store,
            observed,
            saved,
            segments: BTreeMap::new(),
            node_health: NodeHealth::new(),
            sent: Sent::default(),
            figures,
            problem: None,
            started: Instant::now(),
        };
        worker.publish();
        Ok((worker, observations))
    }

    pub(super) async fn run(mut self) {
        let mut deadline = None;
        let mut retry_at = Instant::now();
        let mut throttled_until = Instant::now();
        let mut published_changes = 0;
        let mut unpublished = false;
        loop {
            let reconfigure = tokio::select! {
                change = self.inputs.plan.changed() => if change.is_ok() { true } else { return },
                Ok(()) = self.inputs.secret.changed() => true,
                Ok(()) = self.links.changed() => true,
                Ok(()) = self.inputs.fitness.changed() => false,
                Ok(()) = self.inputs.filtered.changed() => {
                    unpublished = true;
                    false
                }
                Ok(()) = self.inputs.traffic.changed() => {
                    self.rank_addresses();
                    false
                }
                () = sleep_until(retry_at), if self.problem.is_some() || self.inputs.secret.borrow().is_none() => true,
                () = sleep_until(self.started + deadline.unwrap_or_default()), if deadline.is_some() => false,
                () = sleep_until(throttled_until), if unpublished => false,
                () = poll_fn(|context| poll_arrival(&self.segments, &self.node_health, context)) => false,
            };
            let now = self.started.elapsed();
            if reconfigure {
                self.reconfigure(now);
                retry_at = Instant::now() + RETRY;
            }
            deadline = self.exchange(now);
            let running = elections(&self.segments).map(|(_, election)| election);
            self.figures.publish(&self.sent, self.node_health.checks(), running, now);
            deadline = deadline.into_iter().chain(self.figures.deadline()).min();

            let changes: u64 = elections(&self.segments).map(|(_, election)| election.changes()).sum();
            let peers_changed = self.has_news_of_nodes();
            let links_changed = reconfigure && *self.links.borrow() != self.observed.borrow().links;
            unpublished |= reconfigure || changes != published_changes;
            // Forwarding waits for news of other nodes and of links, but not for the holdings.
            if peers_changed || links_changed || (unpublished && Instant::now() >= throttled_until) {
                let started = Instant::now();
                self.publish();
                published_changes = changes;
                unpublished = false;
                throttled_until = Instant::now() + AFTER_PUBLISHING.after(started.elapsed());
            }
        }
    }

    fn rank_addresses(&mut self) {
        let (traffic, now) = (self.inputs.traffic.borrow(), self.started.elapsed());
        for election in self.segments.values_mut().filter_map(|segment| segment.election.as_mut()) {
            election.set_traffic(&traffic, now);
        }
    }

    fn has_news_of_nodes(&self) -> bool {
        let published = self.observed.borrow();
        self.node_health.unreachable() != published.unreachable || *self.node_health.answering() != published.answering
    }

    /// Opens and closes segments to match the links, and gives each its part of the plan.
    fn reconfigure(&mut self, now: Time) {
        let Some(plan) = self.inputs.plan.borrow().clone() else { return };
        let links = self.links.borrow().clone();
        self.node_health.set_nodes(&plan, &links);
        let needed = plan.elections.keys().chain(self.saved.elections.keys()).chain(self.node_health.links());
        let needed: BTreeSet<_> = needed.cloned().collect();
        for (name, mut segment) in std::mem::take(&mut self.segments) {
            // An election goes on, since it may have addresses to withdraw.
            let in_use = needed.contains(&name) || segment.election.is_some();
            let Some(link) = links.named(&name).filter(|_| in_use) else { continue };
            let can_go_on = segment.follow(link);
            if can_go_on {
                self.segments.insert(name, segment);
            }
        }

        let mut unusable = BTreeSet::new();
        let mut problem = None;
        for link in needed.iter().filter_map(|name| links.named(name)).filter(|link| link.up && link.mac.is_some()) {
            let Entry::Vacant(entry) = self.segments.entry(link.name.clone()) else { continue };
            match Segment::open(link) {
                Ok(segment) => {
                    entry.insert(segment);
                }
                Err(error) => {
                    problem = Some(format!("cannot use {} ({error}); it needs the NET_RAW capability", link.name));
                    unusable.insert(link.name.clone());
                }
            }
        }
        self.node_health.start_probing(&unusable);
        if self.inputs.presumed.has_changed().unwrap_or(false) {
            let presumed = self.inputs.presumed.borrow_and_update().clone();
            self.node_health.presume_unreachable(&presumed);
            // The agent counts on these, and must be told of any that is not probed.
            self.observed.send_modify(|facts| facts.unreachable = presumed);
        }

        if self.inputs.secret.borrow().is_some() {
            self.configure_elections(&plan, now);
        } else if !plan.elections.is_empty() && now >= RETRY {
            problem = Some(format!("it has no heartbeat key; the controller creates Secret {KEY_SECRET} at its start"));
        }
        if let Some(problem) = problem.as_ref().filter(|_| self.problem.is_none()) {
            tracing::error!(problem, "cannot announce");
        }
        self.problem = problem;
    }

    fn configure_elections(&mut self, plan: &L2Plan, now: Time) {
        // A plan that was made while a link was down, or had another MAC, would have this node give up.
        let is_planned = |link: &Link| {
            let planned = plan.links.iter().find(|planned| planned.name == link.name);
            planned.is_none_or(|planned| planned.up && planned.mac.parse().ok() == link.mac)
        };
        let none = Candidacies::new();
        for (name, segment) in self.segments.iter_mut().filter(|(_, segment)| is_planned(&segment.link)) {
            let candidacies = plan.elections.get(name).unwrap_or(&none);
            segment.set_candidacies(candidacies, self.saved.elections.get(name), now);
            if let Some(election) = &mut segment.election {
                election.set_port_macs(&plan.port_macs);
            }
        }
    }

    /// Reads before it looks at the clock, so that what arrived during a pause is not taken for silence.
    fn exchange(&mut self, now: Time) -> Option<Time> {
        let plan = self.inputs.plan.borrow().clone()?;
        let key = self.inputs.secret.borrow().as_ref().map(|secret| Key::new(secret.bytes()));
        let fitness = *self.inputs.fitness.borrow();
        let mut deadlines = Vec::new();
        for segment in self.segments.values_mut() {
            let more = segment.receive(key.as_ref(), &self.sent, now, |heard| self.node_health.observe(heard, now));
            if more {
                deadlines.push(now);
            }
            if let Some(key) = &key {
                deadlines.extend(segment.tick(fitness, now));
                segment.flush(key, &self.sent);
            }
            // A holder's pods must be left out by the time that its addresses arrive here.
            let suspects = segment.election.iter().flat_map(Election::suspects);
            for node in suspects.filter_map(|mac| plan.names.get(&mac)) {
                self.node_health.suspect(node, now);
            }
        }
        deadlines.extend(self.node_health.tick(&self.segments, &self.sent, now));
        deadlines.into_iter().min()
    }

    fn publish(&mut self) {
        let links = self.links.borrow().clone();
        let plan = self.inputs.plan.borrow().clone().unwrap_or_default();
        let saved = Arc::make_mut(&mut self.saved);
        let mut former = std::mem::take(&mut saved.holdings);
        for (name, election) in elections(&self.segments) {
            saved.elections.insert(name.clone(), election.saved_state());
        }
        saved.elections.retain(|name, _| links.named(name).is_some());
        for (link, election) in &saved.elections {
            let is_main = |held: &&election::Holding| {
                plan.further.is_empty() || !plan.further.contains(&(held.address, link.clone()))
            };
            for held in election.holdings.iter().filter(is_main) {
                let mut holding = former.remove(&held.address).unwrap_or_else(|| new_holding(&plan, link, held));
                if !plan.names.is_empty() {
                    holding.standbys = held.standbys.iter().map(|mac| name_of(&plan, *mac)).collect();
                }
                if let Some(filtered) = &*self.inputs.filtered.borrow() {
                    holding.unanswered_by = filtered.get(&held.address).copied();
                }
                saved.holdings.insert(held.address, Holding { link: link.clone(), term: held.term.into(), ..holding });
            }
        }
        former.keys().for_each(|address| tracing::info!(%address, "no longer holding"));

        let is_up = |holding: &&Holding| links.named(&holding.link).is_some_and(|link| link.up);
        let mut holdings: Vec<_> = saved.holdings.values().filter(is_up).cloned().collect();
        Holding::abridge(&mut holdings);
        let (mut unheard, mut unheard_macs) = (BTreeMap::<_, BTreeSet<_>>::new(), BTreeSet::new());
        for (link, election) in elections(&self.segments) {
            for mac in election.unheard() {
                unheard.entry(link.clone()).or_default().insert(name_of(&plan, mac));
                unheard_macs.insert(mac);
            }
        }
        // A holder whose heartbeats are filtered is no foreign host.
        let conflicts = saved.elections.values().flat_map(|election| &election.conflicts);
        let conflicts = conflicts.filter(|(_, mac)| !unheard_macs.contains(mac));
        let conflicts = conflicts.map(|(address, mac)| Conflict { address: *address, mac: mac.to_string() }).collect();
        let unreachable = self.node_health.unreachable();
        let answering = self.node_health.answering().clone();
        let problem = self.problem.clone();
        if unreachable != self.observed.borrow().unreachable {
            tracing::info!(?unreachable, "the nodes that do not answer have changed");
        }
        set(
            &self.observed,
            L2Facts { links, unreachable, answering, holdings: holdings.into(), conflicts, unheard, problem },
        );
        set(&self.store, Arc::clone(&self.saved));
    }
}

fn elections(segments: &BTreeMap<String, Segment>) -> impl Iterator<Item = (&String, &Election)> {
    segments.iter().filter_map(|(name, segment)| Some((name, segment.election.as_ref()?)))
}

fn poll_arrival(segments: &BTreeMap<String, Segment>, node_health: &NodeHealth, context: &mut Context<'_>) -> Poll<()> {
    // Each must be polled, to register its waker.
    let mut ready = node_health.poll_arrival(context).is_ready();
    for segment in segments.values() {
        ready |= segment.poll_arrival(context).is_ready();
    }
    if ready { Poll::Ready(()) } else { Poll::Pending }
}

/// The record of an address that has just come to this node.
fn new_holding(plan: &L2Plan, link: &str, held: &election::Holding) -> Holding {
    let own = plan.links.iter().find(|own| own.name == link).and_then(|own| own.mac.parse().ok());
    let reason = match held.cause {
        Cause::Unheld => MoveReason::Unheld,
        Cause::HolderLost => MoveReason::HolderLost,
        Cause::HolderStalled => MoveReason::HolderStalled,
        Cause::HandedOver => match (held.predecessor_fitness, held.predecessor.zip(own)) {
            (Some(Fitness::OutOfTouch), _) => MoveReason::HolderOutOfTouch,
            (Some(Fitness::CannotForward), _) => MoveReason::HolderCannotForward,
            (_, Some((from, to))) => plan.handover_reason(link, held.address, from, to),
            (_, None) => MoveReason::HandedOver,
        },
    };
    let holding = Holding {
        address: held.address,
        link: link.to_owned(),
        standbys: Vec::new(),
        term: held.term.into(),
        // Whole seconds, as the API server stores it.
        since: Timestamp::from_second(moorlb_cluster::now()).ok().map(meta::Time),
        reason: reason.to_string(),
        previous: held.predecessor.map(|mac| name_of(plan, mac)),
        unanswered_by: None,
    };
    tracing::info!(address = %held.address, link, "holding, because {}", holding.why());
    holding
}

fn name_of(plan: &L2Plan, mac: Mac) -> String {
    plan.names.get(&mac).cloned().unwrap_or_else(|| mac.to_string())
}
