//! The layer-2 thread's loop.

use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1 as meta;
use k8s_openapi::jiff::Timestamp;
use moorlb_announce::l2::Time;
use moorlb_announce::l2::election::{self, Cause, Election};
use moorlb_announce::l2::frame::Key;
use moorlb_api::l2::{Conflict, Holding, MoveReason};
use moorlb_api::names::KEY_SECRET;
use moorlb_kernel::links;
use moorlb_net::Throttle;
use moorlb_net::{Candidacies, Link, Links, Mac};
use moorlb_plan::l2::Duties;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::segment::Segment;
use super::store::Saved;
use super::watchman::{Peers, Watchman};
use super::{Observed, set};

const RETRY: Duration = Duration::from_secs(2);
/// Thousands of holdings take milliseconds to copy, which gets a twentieth of the thread's time at most.
const AFTER_PUBLISHING: Throttle = Throttle { factor: 19, longest: Duration::from_millis(500) };

pub(super) struct Worker {
    duties: watch::Receiver<Option<Arc<Duties>>>,
    key: watch::Receiver<Option<Key>>,
    links: watch::Receiver<Links>,
    store: watch::Sender<Arc<Saved>>,
    observed: watch::Sender<Observed>,
    saved: Arc<Saved>,
    segments: BTreeMap<String, Segment>,
    watchman: Watchman,
    problem: Option<String>,
    started: Instant,
}

impl Worker {
    pub(super) async fn new(
        duties: watch::Receiver<Option<Arc<Duties>>>,
        key: watch::Receiver<Option<Key>>,
        store: watch::Sender<Arc<Saved>>,
    ) -> io::Result<(Self, watch::Receiver<Observed>)> {
        let (links, saved) = (links::watch().await?, store.borrow().clone());
        let (observed, observations) = watch::channel(Observed::default());
        let (segments, watchman, started) = (BTreeMap::new(), Watchman::default(), Instant::now());
        let mut worker =
            Self { duties, key, links, store, observed, saved, segments, watchman, problem: None, started };
        worker.publish();
        Ok((worker, observations))
    }

    pub(super) async fn run(mut self) {
        let (mut deadline, mut published) = (None, (0, Peers::default()));
        let (mut retry_at, mut rested, mut stale) = (Instant::now(), Instant::now(), false);
        loop {
            let rearrange = tokio::select! {
                change = self.duties.changed() => if change.is_ok() { true } else { return },
                Ok(()) = self.key.changed() => true,
                Ok(()) = self.links.changed() => true,
                () = sleep_until(retry_at), if self.problem.is_some() || self.key.borrow().is_none() => true,
                () = sleep_until(self.started + deadline.unwrap_or_default()), if deadline.is_some() => false,
                () = sleep_until(rested), if stale => false,
                () = poll_fn(|context| poll_arrival(&self.segments, &self.watchman, context)) => false,
            };
            let now = self.started.elapsed();
            if rearrange {
                self.arrange(now);
                retry_at = Instant::now() + RETRY;
            }
            deadline = self.exchange(now);
            let state = (elections(&self.segments).map(|(_, one)| one.changes()).sum::<u64>(), self.watchman.peers());
            stale |= rearrange || state != published;
            // Forwarding waits for news of other nodes and of links, but not for the holdings.
            let is_urgent =
                state.1 != published.1 || (rearrange && *self.links.borrow() != self.observed.borrow().links);
            if stale && (is_urgent || Instant::now() >= rested) {
                let started = Instant::now();
                self.publish();
                (published, stale, rested) = (state, false, Instant::now() + AFTER_PUBLISHING.after(started.elapsed()));
            }
        }
    }

    /// Opens and closes segments to match the links, and gives each its part of the duties.
    fn arrange(&mut self, now: Time) {
        let Some(duties) = self.duties.borrow().clone() else { return };
        let links = self.links.borrow().clone();
        self.watchman.watch(&duties, &links);
        let needed = duties.elections.keys().chain(self.saved.elections.keys()).chain(self.watchman.links());
        let needed: BTreeSet<_> = needed.cloned().collect();
        self.segments.retain(|name, segment| {
            // An election goes on, since it may have addresses to withdraw.
            let in_use = needed.contains(name) || segment.election.is_some();
            in_use && links.named(name).is_some_and(|link| segment.follow(link))
        });

        let (mut unusable, mut problem) = (BTreeSet::new(), None);
        for link in needed.iter().filter_map(|name| links.named(name)).filter(|link| link.up && link.mac.is_some()) {
            if !self.segments.contains_key(&link.name) {
                match Segment::open(link) {
                    Ok(segment) => drop(self.segments.insert(link.name.clone(), segment)),
                    Err(error) => {
                        problem = Some(format!("cannot use {} ({error}); it needs the NET_RAW capability", link.name));
                        unusable.insert(link.name.clone());
                    }
                }
            }
        }
        self.watchman.begin(&unusable);

        if self.key.borrow().is_some() {
            // Duties that were planned while a link was down, or had another MAC, would have this node give up.
            let is_planned = |link: &Link| {
                let planned = duties.links.iter().find(|planned| planned.name == link.name);
                planned.is_none_or(|planned| planned.up && planned.mac.parse().ok() == link.mac)
            };
            for (name, segment) in self.segments.iter_mut().filter(|(_, segment)| is_planned(&segment.link)) {
                let none = Candidacies::new();
                segment.contest(duties.elections.get(name).unwrap_or(&none), self.saved.elections.get(name), now);
                segment.election.iter_mut().for_each(|election| election.set_port_macs(&duties.port_macs));
            }
        } else if !duties.elections.is_empty() && now >= RETRY {
            problem = Some(format!("it has no heartbeat key; the controller creates Secret {KEY_SECRET} at its start"));
        }
        if let Some(problem) = problem.as_ref().filter(|_| self.problem.is_none()) {
            tracing::error!(problem, "cannot announce");
        }
        self.problem = problem;
    }

    /// Reads before it looks at the clock, so that what arrived during a pause is not taken for silence.
    fn exchange(&mut self, now: Time) -> Option<Time> {
        let (key, duties) = (self.key.borrow().clone(), self.duties.borrow().clone()?);
        let mut deadlines = Vec::new();
        for segment in self.segments.values_mut() {
            let more = segment.receive(key.as_ref(), now, |message| self.watchman.overhear(message, now));
            deadlines.extend(segment.tick(key.as_ref(), now).into_iter().chain(more.then_some(now)));
            // Its pods must be left out by the time that its addresses arrive here.
            let suspects = segment.election.iter().flat_map(Election::suspects);
            suspects.filter_map(|mac| duties.names.get(&mac)).for_each(|node| self.watchman.suspect(node, now));
        }
        deadlines.extend(self.watchman.tick(&self.segments, now));
        deadlines.into_iter().min()
    }

    fn publish(&mut self) {
        let (links, duties) = (self.links.borrow().clone(), self.duties.borrow().clone().unwrap_or_default());
        let saved = Arc::make_mut(&mut self.saved);
        let mut former = std::mem::take(&mut saved.holdings);
        for (name, election) in elections(&self.segments) {
            saved.elections.insert(name.clone(), election.memory());
        }
        saved.elections.retain(|name, _| links.named(name).is_some());
        for (link, memory) in &saved.elections {
            for held in &memory.holdings {
                let mut holding = former.remove(&held.address).unwrap_or_else(|| arrival(&duties, link, held));
                if !duties.names.is_empty() {
                    holding.standbys = held.standbys.iter().map(|mac| name_of(&duties, *mac)).collect();
                }
                saved.holdings.insert(held.address, Holding { link: link.clone(), term: held.term.into(), ..holding });
            }
        }
        former.keys().for_each(|address| tracing::info!(%address, "no longer holding"));

        let is_up = |holding: &&Holding| links.named(&holding.link).is_some_and(|link| link.up);
        let mut holdings: Vec<_> = saved.holdings.values().filter(is_up).cloned().collect();
        Holding::abridge(&mut holdings);
        let conflicts = saved.elections.values().flat_map(|memory| &memory.conflicts);
        let conflicts = conflicts.map(|(address, mac)| Conflict { address: *address, mac: mac.to_string() }).collect();
        let (peers, problem) = (self.watchman.peers(), self.problem.clone());
        if peers.silent != self.observed.borrow().peers.silent {
            tracing::info!(silent = ?peers.silent, "the nodes that do not answer have changed");
        }
        set(&self.observed, Observed { links, peers, holdings: holdings.into(), conflicts, problem });
        set(&self.store, Arc::clone(&self.saved));
    }
}

fn elections(segments: &BTreeMap<String, Segment>) -> impl Iterator<Item = (&String, &Election)> {
    segments.iter().filter_map(|(name, segment)| Some((name, segment.election.as_ref()?)))
}

fn poll_arrival(segments: &BTreeMap<String, Segment>, watchman: &Watchman, context: &mut Context<'_>) -> Poll<()> {
    let arrivals = segments.values().filter(|segment| segment.poll_arrival(context).is_ready()).count();
    if watchman.poll_arrival(context).is_ready() || arrivals > 0 { Poll::Ready(()) } else { Poll::Pending }
}

/// The record of an address that has just come to this node.
fn arrival(duties: &Duties, link: &str, held: &election::Holding) -> Holding {
    let own = duties.links.iter().find(|own| own.name == link).and_then(|own| own.mac.parse().ok());
    let reason = match (held.cause, held.predecessor.zip(own)) {
        (Cause::Unheld, _) => MoveReason::Unheld,
        (Cause::HolderLost, _) => MoveReason::HolderLost,
        (Cause::HolderStalled, _) => MoveReason::HolderStalled,
        (Cause::HandedOver, Some((from, to))) => duties.handover_reason(link, held.address, from, to),
        (Cause::HandedOver, None) => MoveReason::HandedOver,
    };
    let holding = Holding {
        address: held.address,
        link: link.to_owned(),
        standbys: Vec::new(),
        term: held.term.into(),
        // Whole seconds, as the API server stores it.
        since: Timestamp::from_second(moorlb_cluster::now()).ok().map(meta::Time),
        reason: reason.to_string(),
        previous: held.predecessor.map(|mac| name_of(duties, mac)),
    };
    tracing::info!(address = %held.address, link, "holding, because {}", holding.why());
    holding
}

fn name_of(duties: &Duties, mac: Mac) -> String {
    duties.names.get(&mac).cloned().unwrap_or_else(|| mac.to_string())
}
