//! A seeded run of faults and churn under steady traffic. It panics if a promise is broken.
//!
//! The seed fixes what is done and in which order, not how the processes interleave.

mod budget;
mod churn;
mod faults;
mod fresh;
mod scene;
mod settled;
mod traffic;
mod watchers;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use budget::Episode;
use churn::Churn;
use faults::{Fault, Undo};
use scene::Scene;
use traffic::Traffic;

/// A process on every node listens here, and a Service wants the port.
const HOST_PORT: u16 = 9020;
const POD_PORT: u16 = 8080;
const MOST_FAULTS_AT_ONCE: usize = 2;
const STEP: Duration = Duration::from_millis(700);

pub struct Options {
    pub moorlb: PathBuf,
    /// An earlier release. The first tenth of the run upgrades the cluster from it.
    pub upgrade_from: Option<PathBuf>,
    pub seed: u64,
    pub duration: Duration,
    /// Whether two nodes also run API servers, and share an address for them.
    pub api_servers: bool,
    /// Added to every budget and to a request's timeout, for a machine that has other work.
    pub slack: Duration,
}

pub fn run(options: &Options) {
    let mut scene = Scene::set(options);
    let mut random = StdRng::seed_from_u64(options.seed);
    let mut duration = options.duration;
    if options.upgrade_from.is_some() {
        let mut upgrades = Fault::upgrades();
        upgrades.shuffle(&mut random);
        scene.install(&options.moorlb);
        Storm::new(&scene, &mut random, upgrades).rage(duration / 10, options);
        duration -= duration / 10;
    }
    scene.add_what_is_new(options);
    let _dhcp = scene.lease();
    Storm::new(&scene, &mut random, Vec::new()).rage(duration, options);
    fresh::compare(&scene.lab);
}

struct Storm<'a> {
    scene: &'a Scene,
    random: &'a mut StdRng,
    churn: Churn<'a>,
    /// The processes that still run the earlier release.
    upgrades: Vec<Fault>,
    is_upgrade: bool,
    history: Vec<Episode>,
    /// Each with its place in the history, and the time at which it is to end.
    lasting: Vec<(usize, Duration, Undo<'a>)>,
}

impl<'a> Storm<'a> {
    fn new(scene: &'a Scene, random: &'a mut StdRng, upgrades: Vec<Fault>) -> Self {
        let is_upgrade = !upgrades.is_empty();
        Self {
            scene,
            random,
            churn: Churn::new(scene, is_upgrade),
            upgrades,
            is_upgrade,
            history: Vec::new(),
            lasting: Vec::new(),
        }
    }

    fn rage(mut self, duration: Duration, options: &Options) {
        let (scene, running) = (self.scene, AtomicBool::new(true));
        settled::check(scene, &[]);
        let traffic = Traffic::new(scene, options.slack);
        thread::scope(|scope| {
            let _stop = Stop(&running);
            let watchers = watchers::start(scope, scene, &running);
            let is_broken = || watchers.iter().any(|watcher| watcher.is_finished());
            traffic.start(scope, &running);
            let (start, mut tenths, mut reported) = (scene.now(), 0, 0);
            while (scene.now() < start + duration || !self.upgrades.is_empty()) && !is_broken() {
                let is_upgrade_due = (scene.now() - start) * 6 >= duration * (6 - self.upgrades.len() as u32);
                self.step(duration, is_upgrade_due, options);
                if scene.now() >= start + duration * tenths / 10 && !self.is_upgrade {
                    tenths += 1;
                    scene.say(&scene.footprint());
                }
                let losses = traffic.beyond_budget(&self.history);
                losses.iter().skip(reported).for_each(|loss| scene.say(&format!("OVER BUDGET: {loss}")));
                reported = losses.len();
                thread::sleep(STEP);
            }
            while !self.lasting.is_empty() {
                self.end_faults(Duration::MAX);
            }
            if !is_broken() {
                settled::check(scene, &self.churn.services());
                scene.say(&format!("settled; {}", scene.footprint()));
                traffic.judge(&self.history);
                traffic.prove_that_it_can_fail(&self.history);
            }
        });
        if self.is_upgrade {
            self.churn.clear();
        }
    }

    fn step(&mut self, run: Duration, is_upgrade_due: bool, options: &Options) {
        let scene = self.scene;
        self.end_faults(scene.now());
        // Every step draws the same amount, so timing does not shift the sequence.
        let (drawn, length) = (Fault::draw(self.random), faults::length(self.random, run));
        let (is_calm, change) = (self.random.random_ratio(2, 3), self.random.random());
        let upgrade = self.upgrades.last().copied().filter(|_| is_upgrade_due);
        let is_staged =
            !(drawn.needs_this_release() && self.is_upgrade) && (options.api_servers || !drawn.needs_servers());
        let fault = upgrade.or((is_staged && !is_calm).then_some(drawn));
        let has_room = |fault: &Fault| {
            self.lasting.len() < MOST_FAULTS_AT_ONCE && !self.faults().any(|other| fault.clashes_with(other))
        };
        if let Some(fault) = fault.filter(has_room) {
            let length = if fault.is_instant() { Duration::ZERO } else { length };
            self.upgrades.retain(|upgrade| *upgrade != fault);
            fault.prepare(scene);
            scene.say(&format!("fault: {fault:?} for {length:.1?}"));
            self.history.push(Episode { fault, start: scene.now(), end: None });
            if fault == Fault::RestoreEtcd {
                self.churn.note_backup();
            }
            self.lasting.push((self.history.len() - 1, scene.now() + length, fault.inflict(scene)));
        }
        if !self.faults().any(|fault| fault == Fault::StopApi) {
            scene.say(&self.churn.step(change));
        }
    }

    fn faults(&self) -> impl Iterator<Item = Fault> {
        self.lasting.iter().map(|(index, ..)| self.history[*index].fault)
    }

    fn end_faults(&mut self, due_by: Duration) {
        let faults = Vec::from_iter(self.faults());
        let is_over = |fault: Fault, until| until <= due_by && !faults.iter().any(|other| fault.outlasts(*other));
        let over = self.lasting.extract_if(.., |(index, until, _)| is_over(self.history[*index].fault, *until));
        for (index, _, undo) in Vec::from_iter(over) {
            let episode = &mut self.history[index];
            self.scene.say(&format!("ends: {:?}", episode.fault));
            undo();
            episode.end = Some(self.scene.now());
            if episode.fault == Fault::RestoreEtcd {
                self.churn.rewind();
            }
        }
    }
}

/// Ends the threads also when the run panics.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(false, Relaxed);
    }
}
