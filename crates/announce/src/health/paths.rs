//! Finds out, for each path that is needed, whether direct server return or the tunnel works on it.
//!
//! A check sends each [`Part`] again until it is answered. What stays unanswered while the plain probe gets through
//! names the cause. Real traffic only brings a check forward, so no client can change a verdict.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use moorlb_net::health::{Hop, Part, PathEnds, PathId, Probe, ProbeTargets, Seen, Verdict, Verdicts};

use super::checker::{Check, HealthChecker};
use crate::{Time, millis};

/// Each part with the verdict that its loss means, the worst first.
const DIRECT_PARTS: [(Part, Verdict); 4] = [
    (Part::Datagram, Verdict::Filtered),
    (Part::Syn, Verdict::Filtered),
    (Part::Ack, Verdict::Stateful),
    (Part::Fragment, Verdict::Tracked),
];
const TUNNEL_PARTS: [(Part, Verdict); 2] = [(Part::Full, Verdict::Narrow), (Part::Oversize, Verdict::NoFragments)];

/// The first look for answers comes early, because a new Service's rules wait for it.
const FIRST_TIMEOUT: Duration = millis(10);
const RETRY_INTERVAL: Duration = millis(50);
const SILENT_TRIES_FOR_UNANSWERED: u32 = 20;
const PLAIN_ANSWERS_FOR_A_CAUSE: u32 = 8;

/// Between the checks of a path that carries new flows. Traffic is read twice a second, so this makes one a second.
const BUSY_INTERVAL: Duration = millis(750);
/// Between the checks of a path that has just failed, or is on its way back.
const WATCHFUL_INTERVAL: Duration = Duration::from_secs(1);
const WATCHFUL_CHECKS: u32 = 5;

/// How long a path that has failed must pass every check before it is used again. It doubles with each relapse.
const HOLD_DOWN: Duration = Duration::from_secs(10);
/// Silence is more often the other agent's absence than the network's doing.
const HOLD_DOWN_AFTER_SILENCE: Duration = Duration::from_secs(2);
const LONGEST_HOLD_DOWN: Duration = Duration::from_secs(300);

#[derive(Debug, Default)]
pub struct PathProber {
    /// Only the paths that have ends.
    checker: HealthChecker<PathId, Path>,
    verdicts: Verdicts,
    serial: u16,
    totals: PathTotals,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PathTotals {
    pub probes: u64,
    /// Checks that missing handshakes have brought forward.
    pub triggered: u64,
    /// By whether it is the tunnel: how often a path that was flawless has got each other verdict.
    pub failures: BTreeMap<(bool, Verdict), u64>,
}

#[derive(Debug)]
struct Path {
    ends: PathEnds,
    verdict: Option<Verdict>,
    progress: Progress,
    /// What a check has found, until it is acted on.
    outcome: Option<Verdict>,
    checked_at: Time,
    /// How many checks in a row have had this verdict.
    repeats: u32,
    hold_down: HoldDown,
}

/// Of the check that is running.
#[derive(Debug, Default)]
struct Progress {
    answered: BTreeSet<Part>,
    plain_answers: u32,
    /// Tries since the last answer of any kind.
    silent_tries: u32,
}

#[derive(Debug, Default)]
struct HoldDown {
    /// Zero for a path that has never failed while it was in use.
    length: Duration,
    /// Since when every check has passed.
    passing_since: Option<Time>,
}

impl PathProber {
    /// Starts from an earlier agent's verdicts, so that a restart changes nothing.
    pub fn resume(verdicts: Verdicts) -> Self {
        Self { verdicts, ..Self::default() }
    }

    /// Sets the paths to keep a verdict on, and forgets the others.
    pub fn follow(&mut self, targets: &ProbeTargets) {
        self.verdicts.retain(|id, _| targets.contains_key(id));
        // What a path did with other MACs or addresses is not held against it.
        self.checker.retain(|id, path| targets.get(id) == Some(&Some(path.ends)));
        for (id, ends) in targets {
            if let Some(ends) = ends.filter(|_| self.checker.get(id).is_none()) {
                self.checker.add(id.clone(), Path::new(ends, self.verdicts.get(id).copied()));
                self.checker.expedite(id, Time::ZERO);
            }
        }
    }

    /// Takes what real traffic has done since the last call.
    pub fn watch(&mut self, traffic: &BTreeMap<Hop, Seen>, now: Time) {
        let mut due = Vec::new();
        for (id, path, misses) in self.checker.iter() {
            let Some(seen) = traffic.get(&path.ends.hop()).filter(|_| misses == 0) else { continue };
            let is_busy = seen.opened > 0 || seen.udp_flows > 0 || seen.replied;
            // A few are always on their way.
            let lacks_handshakes = seen.opened.saturating_sub(seen.completed) > seen.opened / 4;
            self.totals.triggered += u64::from(lacks_handshakes);
            if lacks_handshakes || (is_busy && now >= path.checked_at + BUSY_INTERVAL) {
                due.push(id.clone());
            }
        }
        due.iter().for_each(|id| self.checker.expedite(id, now));
    }

    /// When to call [`Self::tick`] next. It may have passed.
    pub fn next_deadline(&self) -> Option<Time> {
        self.checker.next_deadline()
    }

    /// Takes the answers that have arrived since the last call, and returns the probes to send now.
    pub fn tick(&mut self, answered: impl Fn(&Probe) -> bool, now: Time) -> Vec<Probe> {
        self.checker.iter_mut().for_each(|(_, path)| path.take_answers(&answered));
        self.conclude_checks(now);
        let due = self.checker.tick(now);
        self.conclude_checks(now);
        let mut probes = Vec::new();
        for (path, misses) in due.iter().filter_map(|id| self.checker.get(id)) {
            self.serial = self.serial.wrapping_add(1);
            let needs_control = misses > 0 || path.verdict.is_some_and(|verdict| !verdict.is_flawless());
            let parts = path.missing().map(|(part, _)| part).chain(needs_control.then_some(Part::Plain));
            probes.extend(parts.map(|part| Probe { path: path.ends, part, serial: self.serial }));
        }
        self.totals.probes += probes.len() as u64;
        probes
    }

    pub fn verdicts(&self) -> &Verdicts {
        &self.verdicts
    }

    pub fn totals(&self) -> &PathTotals {
        &self.totals
    }

    /// Whether any path that can be probed has no verdict yet.
    pub fn lacks_a_verdict(&self) -> bool {
        self.checker.iter().any(|(_, path, _)| path.verdict.is_none())
    }

    fn conclude_checks(&mut self, now: Time) {
        let mut concluded = Vec::new();
        for (id, path) in self.checker.iter_mut() {
            let Some(outcome) = path.outcome.take() else { continue };
            if path.is_flawless() && !outcome.is_flawless() {
                *self.totals.failures.entry((id.is_tunnel(), outcome)).or_default() += 1;
            }
            self.verdicts.insert(id.clone(), path.conclude(outcome, now));
            concluded.push((id.clone(), path.needs_watching()));
        }
        for (id, needs_watching) in concluded {
            self.checker.answered(&id, now);
            if needs_watching {
                self.checker.expedite(&id, now + WATCHFUL_INTERVAL);
            }
        }
    }
}

impl Path {
    fn new(ends: PathEnds, verdict: Option<Verdict>) -> Self {
        let (progress, hold_down) = Default::default();
        Self { ends, verdict, progress, outcome: None, checked_at: Time::ZERO, repeats: 0, hold_down }
    }

    /// The parts of its check, and the verdict if all pass.
    fn check(&self) -> (&'static [(Part, Verdict)], Verdict) {
        match self.ends {
            PathEnds::Direct(_) => (&DIRECT_PARTS, Verdict::Direct),
            PathEnds::Tunnel(_) => (&TUNNEL_PARTS, Verdict::Tunnel),
        }
    }

    fn missing(&self) -> impl Iterator<Item = (Part, Verdict)> {
        self.check().0.iter().copied().filter(|(part, _)| !self.progress.answered.contains(part))
    }

    fn is_flawless(&self) -> bool {
        self.verdict.is_some_and(Verdict::is_flawless)
    }

    fn take_answers(&mut self, answered: impl Fn(&Probe) -> bool) {
        let is_answered = |part: &Part| answered(&Probe { path: self.ends, part: *part, serial: 0 });
        let (parts, best) = self.check();
        let parts: Vec<_> = parts.iter().map(|(part, _)| *part).chain([Part::Plain]).filter(is_answered).collect();
        if parts.is_empty() {
            return;
        }
        self.progress.silent_tries = 0;
        self.progress.plain_answers += u32::from(parts.contains(&Part::Plain));
        self.progress.answered.extend(parts);
        if self.missing().next().is_none() {
            self.outcome = Some(best);
        }
    }

    /// Returns the verdict that holds now.
    fn conclude(&mut self, outcome: Verdict, now: Time) -> Verdict {
        self.progress = Progress::default();
        self.checked_at = now;
        let mut verdict = outcome;
        if !outcome.is_flawless() {
            self.hold_down.fail(self.is_flawless(), outcome, now);
        } else if !self.hold_down.pass(now) {
            verdict = self.verdict.unwrap_or(outcome);
        }
        self.repeats = if self.verdict == Some(verdict) { self.repeats.saturating_add(1) } else { 0 };
        *self.verdict.insert(verdict)
    }

    fn is_on_its_way_back(&self) -> bool {
        !self.is_flawless() && self.hold_down.passing_since.is_some()
    }

    fn needs_watching(&self) -> bool {
        self.is_on_its_way_back() || (!self.is_flawless() && self.repeats < WATCHFUL_CHECKS)
    }
}

impl Check for Path {
    const INTERVAL: Duration = Duration::from_secs(5);
    const TURNS_PER_ROUND: usize = 64;
    const BATCH_GAP: Duration = FIRST_TIMEOUT;

    fn timeout(&self, misses: u32) -> Option<Duration> {
        Some(if misses == 0 && self.verdict.is_none() { FIRST_TIMEOUT } else { RETRY_INTERVAL })
    }

    fn missed(&mut self, _: u32) -> bool {
        let cause = self.missing().next().map(|(_, cause)| cause);
        let progress = &mut self.progress;
        progress.silent_tries += 1;
        let suspected = if progress.answered.is_empty() { Some(Verdict::Unanswered) } else { cause };
        if progress.plain_answers >= PLAIN_ANSWERS_FOR_A_CAUSE {
            self.outcome = cause;
        } else if progress.silent_tries > SILENT_TRIES_FOR_UNANSWERED {
            self.outcome = Some(Verdict::Unanswered);
        } else if suspected == self.verdict && !self.is_on_its_way_back() {
            // No news, so no need to be sure.
            self.outcome = suspected;
        }
        self.outcome.is_none()
    }
}

impl HoldDown {
    fn fail(&mut self, was_in_use: bool, cause: Verdict, now: Time) {
        let since = self.passing_since.take();
        if was_in_use {
            let shortest = if cause == Verdict::Unanswered { HOLD_DOWN_AFTER_SILENCE } else { HOLD_DOWN };
            let is_relapse = since.is_some_and(|since| now < since + self.length + LONGEST_HOLD_DOWN);
            self.length = if is_relapse { (2 * self.length).clamp(shortest, LONGEST_HOLD_DOWN) } else { shortest };
        }
    }

    /// Returns whether the path may be used.
    fn pass(&mut self, now: Time) -> bool {
        now >= *self.passing_since.get_or_insert(now) + self.length
    }
}
