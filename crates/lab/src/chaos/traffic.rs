//! The steady requests, and the verdict on those that were lost.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{Scope, sleep};
use std::time::Duration;

use super::budget::{Entry, Episode, allowances, overlap};
use super::faults;
use super::scene::{Scene, Stream};
use crate::{Failure, eventually, lock};

/// Shorter than TCP's first retransmission, so that one lost SYN counts.
const TIMEOUT: Duration = Duration::from_millis(900);
const PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Traffic<'a> {
    scene: &'a Scene,
    streams: Vec<Stream>,
    slack: Duration,
    /// In the order of their ends.
    requests: Mutex<Vec<Request>>,
}

struct Request {
    stream: usize,
    is_udp: bool,
    time: Range<Duration>,
    failure: Option<Failure>,
}

impl<'a> Traffic<'a> {
    pub(super) fn new(scene: &'a Scene, slack: Duration) -> Self {
        Self { scene, streams: scene.streams(), slack, requests: Mutex::default() }
    }

    pub(super) fn start<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>, running: &'scope AtomicBool) {
        for stream in 0..self.streams.len() {
            scope.spawn(move || {
                for is_udp in [false, true].into_iter().cycle().take_while(|_| running.load(Relaxed)) {
                    self.send(stream, is_udp && self.streams[stream].entry != Entry::Server);
                    sleep(PAUSE);
                }
            });
        }
    }

    fn send(&self, stream: usize, is_udp: bool) {
        let Stream { entry, target, .. } = self.streams[stream];
        let (dial, start) = (self.scene.client(entry).dial(target).timeout(TIMEOUT + self.slack), self.scene.now());
        let failure = match entry {
            Entry::Server => dial.connect().err(),
            _ if is_udp => dial.fetch_udp().err(),
            _ => dial.fetch_tcp().err(),
        };
        lock(&self.requests).push(Request { stream, is_udp, time: start..self.scene.now(), failure });
    }

    /// Calls `visit` with each request that no fault's budget covers.
    fn unexcused(&self, history: &[Episode], lost_only: bool, mut visit: impl FnMut(&Request)) {
        let allowed = Vec::from_iter(self.streams.iter().map(|stream| allowances(history, stream.entry, self.slack)));
        for request in lock(&self.requests).iter().filter(|request| request.failure.is_some() || !lost_only) {
            if !allowed[request.stream].iter().any(|window| overlap(window, &request.time)) {
                visit(request);
            }
        }
    }

    pub(super) fn beyond_budget(&self, history: &[Episode]) -> Vec<String> {
        let mut losses = Vec::new();
        self.unexcused(history, true, |Request { stream, is_udp, time, failure }| {
            let (Stream { name, target, .. }, protocol) = (&self.streams[*stream], if *is_udp { "UDP" } else { "TCP" });
            let lost =
                |failure| format!("{name}, {protocol} to {target} at {:.2} s: {failure:?}", time.start.as_secs_f64());
            losses.extend(failure.as_ref().map(lost));
        });
        losses
    }

    pub(super) fn judge(&self, history: &[Episode]) {
        let mut owed = 0;
        self.unexcused(history, false, |_| owed += 1);
        let losses = self.beyond_budget(history);
        let (sent, lost) = {
            let requests = lock(&self.requests);
            (requests.len(), requests.iter().filter(|request| request.failure.is_some()).count())
        };
        let (faults, over) = (history.len(), losses.len());
        self.scene.say(&format!(
            "{faults} faults; {lost} of {sent} requests were lost, {over} of the {owed} outside any budget"
        ));
        assert!(losses.is_empty(), "requests were lost beyond the budgets:\n{}", losses[..over.min(40)].join("\n"));
    }

    /// Has the switch drop the requests, which is in no history, until each stream counts as over its budget.
    pub(super) fn prove_that_it_can_fail(&self, history: &[Episode]) {
        let lab = &self.scene.lab;
        let (client, outside) = (lab.client_addresses(), lab.outside_addresses());
        let rules = [("ip", client.v4, outside.v4), ("ip6", client.v6, outside.v6)]
            .map(|(ip, one, other)| format!("{ip} saddr {{ {one}, {other} }} meta l4proto {{ tcp, udp }} drop"));
        let undo = faults::filter(lab, &rules.join("\n"));
        eventually("every stream loses a request beyond its budget", || {
            let mut has_failed = vec![false; self.streams.len()];
            self.unexcused(history, true, |request| has_failed[request.stream] = true);
            has_failed.iter().all(|has_failed| *has_failed)
        });
        undo();
    }
}
