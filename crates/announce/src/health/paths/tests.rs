use moorlb_net::health::{DirectEnds, TunnelEnds};
use moorlb_net::{Family, Mac, NodeId, Peer, mix};

use super::*;

type Network = fn(&Probe) -> bool;

const OPEN: Network = |_| true;
const FIREWALL: Network = |probe| probe.part < Part::Ack;
const HOSTILE: [(Network, Verdict); 5] = [
    (|probe| probe.part != Part::Fragment, Verdict::Tracked),
    (FIREWALL, Verdict::Stateful),
    (|probe| probe.part != Part::Syn, Verdict::Filtered),
    (|probe| probe.part == Part::Plain, Verdict::Filtered),
    (|_| false, Verdict::Unanswered),
];

const READING: Duration = millis(500);
const HEALTHY: Seen = traffic(100, 99);
const FLOOD: Seen = traffic(1_000_000, 5);

const fn traffic(opened: u32, completed: u32) -> Seen {
    let none = moorlb_net::health::Clients { count: 0, last: None };
    Seen { opened, completed, udp_flows: 0, taken: none, strayed: none, replied: false }
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn ends(node: u32) -> PathEnds {
    let peer = Peer { node: NodeId(node), link: 2, mac: Mac([2; 6]), own_mac: Mac([4; 6]), alive: true };
    PathEnds::Direct(DirectEnds { peer, own_address: [192, 0, 2, 1].into(), peer_address: [192, 0, 2, 2].into() })
}

fn targets(count: u32, probed: bool) -> ProbeTargets {
    let id = |node| PathId { link: "eth0".into(), family: Family::V4, node: format!("n{node}") };
    (0..count).map(|node| (id(node), probed.then(|| ends(node)))).collect()
}

#[derive(Default)]
struct Rig {
    prober: PathProber,
    now: Time,
    next_reading: Time,
    round_trip: Duration,
    /// On the path to the first node.
    traffic: Seen,
    answers: Vec<(Time, Probe)>,
    /// The first path's.
    history: Vec<(Time, Verdict)>,
}

impl Rig {
    fn following(count: u32) -> Self {
        let mut rig = Self::default();
        rig.prober.follow(&targets(count, true));
        rig
    }

    fn direct() -> Self {
        let mut rig = Self::following(1);
        rig.run(seconds(1), OPEN);
        assert_eq!(rig.verdict(), Verdict::Direct);
        rig
    }

    fn run(&mut self, span: Duration, passes: Network) {
        let end = self.now + span;
        while self.now < end {
            if self.now >= self.next_reading {
                self.next_reading = self.now + READING;
                self.prober.watch(&[(ends(0).hop(), self.traffic)].into(), self.now);
            }
            let arrived = self.answers.extract_if(.., |(at, _)| *at <= self.now);
            let arrived: BTreeSet<_> = arrived.map(|(_, probe)| (probe.path.hop(), probe.part)).collect();
            let sent = self.prober.tick(|probe| arrived.contains(&(probe.path.hop(), probe.part)), self.now);
            assert!(sent.len() <= 5 * Path::TURNS_PER_ROUND);
            self.answers.extend(sent.into_iter().filter(passes).map(|probe| (self.now + self.round_trip, probe)));
            let verdict = self.prober.verdicts().values().next().copied();
            if verdict != self.history.last().map(|(_, last)| *last) {
                self.history.extend(verdict.map(|verdict| (self.now, verdict)));
            }
            let next = self.prober.next_deadline().unwrap_or(end).min(self.next_reading).min(end);
            self.now = next.max(self.now + millis(1));
        }
    }

    fn verdict(&self) -> Verdict {
        self.history.last().unwrap().1
    }

    /// How long after the network has changed the first path gets `verdict`.
    fn time_to(&mut self, verdict: Verdict, passes: Network) -> Duration {
        let start = self.now;
        while self.history.last().is_none_or(|(_, last)| *last != verdict) {
            assert!(self.now < start + seconds(1000), "{:?}", self.history);
            self.run(READING, passes);
        }
        self.history.last().unwrap().0 - start
    }

    fn probes_in(&mut self, span: Duration, passes: Network) -> u64 {
        let before = self.prober.totals().probes;
        self.run(span, passes);
        self.prober.totals().probes - before
    }
}

#[test]
fn each_network_gets_its_verdict_and_never_another_first() {
    for round_trip in [0, 300, 800].map(millis) {
        for (network, verdict) in HOSTILE.into_iter().chain([(OPEN, Verdict::Direct)]) {
            let mut rig = Rig { round_trip, ..Rig::following(1) };
            rig.run(seconds(120), network);
            assert_eq!(Vec::from_iter(rig.history.iter().map(|(_, verdict)| *verdict)), [verdict], "{round_trip:?}");
        }
    }
    assert_eq!(Rig::following(1).time_to(Verdict::Direct, OPEN), FIRST_TIMEOUT);
}

#[test]
fn a_path_under_traffic_is_left_within_two_seconds_whenever_it_fails() {
    for (network, verdict) in HOSTILE {
        for delay in (0..6000).step_by(130).map(millis) {
            let mut rig = Rig { traffic: HEALTHY, ..Rig::direct() };
            rig.run(delay, OPEN);
            // If the entry node still sees the ACKs, the loss is on their way to a peer that answers.
            rig.traffic = if verdict == Verdict::Unanswered { traffic(100, 0) } else { HEALTHY };
            let took = rig.time_to(verdict, network);
            assert!(took < millis(1600), "{verdict:?} after {delay:?} took {took:?}");
            assert_eq!(rig.prober.totals().failures, [((false, verdict), 1)].into());
        }
    }
}

#[test]
fn one_missing_handshake_brings_the_check_forward() {
    let mut rig = Rig { traffic: traffic(1, 0), ..Rig::direct() };
    assert!(rig.time_to(Verdict::Stateful, FIREWALL) < seconds(1));
    assert!(rig.prober.totals().triggered > 0);
    assert!(Rig::direct().time_to(Verdict::Stateful, FIREWALL) > seconds(3));
}

#[test]
fn a_syn_flood_that_costs_a_fifth_of_the_probes_changes_no_verdict() {
    let mut rig = Rig { traffic: FLOOD, ..Rig::direct() };
    let sent =
        rig.probes_in(seconds(3600), |probe| !mix(u64::from(probe.serial) * 8 + probe.part as u64).is_multiple_of(5));
    assert_eq!(rig.history.len(), 1);
    assert!(sent < 3600 * 16, "{sent}");
}

#[test]
fn the_way_back_is_slow_and_slower_after_each_relapse() {
    let mut rig = Rig { traffic: HEALTHY, ..Rig::direct() };
    for hold_down in [10, 20, 40, 80, 160, 300, 300].map(seconds) {
        rig.time_to(Verdict::Stateful, FIREWALL);
        let took = rig.time_to(Verdict::Direct, OPEN);
        assert!((hold_down..hold_down + seconds(3)).contains(&took), "{took:?}, not {hold_down:?}");
    }
    rig.run(seconds(400), OPEN);
    rig.time_to(Verdict::Stateful, FIREWALL);
    assert!(rig.time_to(Verdict::Direct, OPEN) < seconds(13));
}

#[test]
fn a_network_that_comes_and_goes_is_left_once() {
    let mut rig = Rig { traffic: HEALTHY, ..Rig::direct() };
    for _ in 0..50 {
        rig.run(seconds(3), FIREWALL);
        rig.run(seconds(7), OPEN);
    }
    assert_eq!(Vec::from_iter(rig.history.iter().map(|(_, verdict)| *verdict)), [Verdict::Direct, Verdict::Stateful]);
}

#[test]
fn a_path_that_was_never_used_is_taken_at_once() {
    let mut rig = Rig::following(1);
    rig.time_to(Verdict::Unanswered, |_| false);
    assert!(rig.time_to(Verdict::Direct, OPEN) < seconds(2));
}

#[test]
fn an_idle_path_costs_a_probe_a_second_at_most() {
    for (network, _) in HOSTILE.into_iter().chain([(OPEN, Verdict::Direct)]) {
        let mut rig = Rig::following(1);
        rig.run(seconds(20), network);
        assert!((70..=100).contains(&rig.probes_in(seconds(100), network)));
    }
}

#[test]
fn a_restart_and_a_path_without_ends_change_no_verdict_and_send_nothing() {
    let mut first = Rig::following(2);
    first.run(seconds(1), OPEN);
    let mut second =
        Rig { prober: PathProber::resume(first.prober.verdicts().clone()), traffic: FLOOD, ..Rig::default() };
    second.prober.follow(&targets(2, false));
    assert_eq!(second.probes_in(seconds(50), |_| false), 0);
    assert_eq!(second.prober.verdicts(), first.prober.verdicts());
    second.prober.follow(&targets(1, true));
    assert_eq!(second.prober.verdicts().len(), 1);
    assert!(!second.prober.lacks_a_verdict());
    assert!(second.time_to(Verdict::Stateful, FIREWALL) < seconds(1));
}

#[test]
fn a_large_cluster_is_probed_in_turns() {
    let mut rig = Rig::following(300);
    for (network, verdict, span) in [(OPEN, Verdict::Direct, 1), (FIREWALL, Verdict::Stateful, 40)] {
        rig.run(seconds(span), network);
        assert_eq!(rig.prober.verdicts().values().filter(|found| **found == verdict).count(), 300);
    }
}

#[test]
fn a_tunnel_gets_the_verdict_of_the_smallest_probe_that_is_lost_and_recovers() {
    let networks: [(Network, Verdict); 3] = [
        (|probe| probe.part != Part::Oversize, Verdict::NoFragments),
        (|probe| probe.part == Part::Plain, Verdict::Narrow),
        (|_| false, Verdict::Unanswered),
    ];
    for (network, verdict) in networks {
        let ends = TunnelEnds { node: NodeId(0), address: [192, 0, 2, 2].into(), full: 1450, oversize: 1500 };
        let mut rig = Rig::default();
        rig.prober.follow(&[(PathId::by_tunnel("n0"), Some(PathEnds::Tunnel(ends)))].into());
        for (network, verdict) in [(OPEN, Verdict::Tunnel), (network, verdict), (OPEN, Verdict::Tunnel)] {
            rig.time_to(verdict, network);
        }
        assert_eq!(rig.history.len(), 3, "{:?}", rig.history);
        assert_eq!(rig.prober.totals().failures, [((true, verdict), 1)].into());
    }
}
