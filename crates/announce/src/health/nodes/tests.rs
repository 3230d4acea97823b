use std::ops::Range;

use super::*;

/// What answers for one node, and from how far.
#[derive(Clone, Copy)]
struct Host {
    agent: bool,
    ping: bool,
    arp: bool,
    round_trip: Duration,
}

const HEALTHY: Host = Host { agent: true, ping: true, arp: true, round_trip: millis(1) };
const DEAD: Host = Host { agent: false, ping: false, arp: false, ..HEALTHY };
/// Also a node whose agent is of a release without echoes.
const STOPPED: Host = Host { agent: false, ..HEALTHY };
/// Also a dead node that a switch answers for.
const ONLY_ARP: Host = Host { arp: true, ..DEAD };

struct Bench {
    prober: NodeProber,
    answers: Vec<(Time, IpAddr, Sign)>,
    /// Of the latest run.
    sent: Vec<NodeProbe>,
    ever_silent: BTreeSet<IpAddr>,
}

fn node(number: u16) -> IpAddr {
    [10, 0, (number >> 8) as u8, number as u8].into()
}

fn watching(count: u16, reach: Reach) -> Bench {
    let mut prober = NodeProber::new(1);
    prober.follow(&(0..count).map(|number| (node(number), reach)).collect(), count.into());
    Bench { prober, answers: Vec::new(), sent: Vec::new(), ever_silent: BTreeSet::new() }
}

fn first_is(first: Host) -> impl Fn(IpAddr) -> Host {
    move |address| if address == node(0) { first } else { HEALTHY }
}

impl Bench {
    fn run(&mut self, span: Range<u64>, hosts: impl Fn(IpAddr) -> Host) -> &mut Self {
        self.sent.clear();
        self.ever_silent.clear();
        for now in span.step_by(5).map(millis) {
            for (_, address, sign) in self.answers.extract_if(.., |(at, ..)| now >= *at) {
                self.prober.heard(address, sign, now);
            }
            for (address, probe) in self.prober.tick(now) {
                let host = hosts(address);
                let sign = match probe {
                    NodeProbe::Echo => host.agent.then_some(Sign::Echo(host.round_trip)),
                    NodeProbe::Ping => host.ping.then_some(Sign::Ping(host.round_trip)),
                    NodeProbe::Poll | NodeProbe::Resolve => host.arp.then_some(Sign::NeighborReply),
                };
                self.answers.extend(sign.map(|sign| (now + host.round_trip, address, sign)));
                self.sent.push(probe);
            }
            self.ever_silent.extend(self.prober.silent());
        }
        self
    }

    fn count(&self, kind: NodeProbe) -> usize {
        self.sent.iter().filter(|probe| **probe == kind).count()
    }

    fn arp(&self) -> usize {
        self.count(NodeProbe::Poll) + self.count(NodeProbe::Resolve)
    }
}

#[test]
fn a_dead_node_is_silent_within_360_ms_and_then_comes_back() {
    let without_ping = Host { ping: false, ..HEALTHY };
    for (before, after) in
        [(HEALTHY, DEAD), (STOPPED, DEAD), (without_ping, DEAD), (HEALTHY, ONLY_ARP), (STOPPED, ONLY_ARP)]
    {
        let mut bench = watching(3, Reach::Neighbor);
        assert_eq!(bench.run(0..3005, first_is(before)).ever_silent, [].into());
        assert_eq!(bench.run(3005..3360, first_is(after)).prober.silent(), [node(0)].into());
        assert!(bench.run(3360..13_360, first_is(after)).arp() <= 12, "{}", bench.arp());
        assert_eq!(bench.prober.silent(), [node(0)].into());
        bench.run(13_360..if before.agent { 13_620 } else { 14_620 }, first_is(before));
        assert_eq!(bench.prober.silent(), [].into());
    }
}

#[test]
fn a_node_that_an_earlier_agent_found_silent_stays_so_only_until_it_answers() {
    for (reach, host) in [(Reach::Neighbor, HEALTHY), (Reach::Neighbor, STOPPED), (Reach::Routed, STOPPED)] {
        let [mut dead, mut back] = [(); 2].map(|()| watching(2, reach));
        [&mut dead, &mut back].into_iter().for_each(|bench| bench.prober.presume_silent(node(0)));
        for start in (0..3000).step_by(100) {
            assert_eq!(dead.run(start..start + 100, first_is(DEAD)).prober.silent(), [node(0)].into());
        }
        assert_eq!(back.run(0..10, first_is(host)).prober.silent(), [].into());
    }
}

#[test]
fn live_nodes_cost_no_arp_whether_or_not_their_agents_run() {
    for count in [2, 49] {
        let mut bench = watching(count, Reach::Neighbor);
        assert_eq!(bench.run(0..10_000, |_| HEALTHY).arp(), 0);
        assert_eq!(bench.run(10_000..20_000, |_| STOPPED).arp(), 0);
        assert_eq!(bench.ever_silent, [].into());
    }
}

#[test]
fn nodes_that_answer_only_arp_stay_alive_on_two_requests_a_second() {
    for count in [2, 49] {
        let mut bench = watching(count, Reach::Neighbor);
        assert_eq!(bench.run(0..5000, |_| ONLY_ARP).ever_silent, [].into());
        assert!(bench.run(5000..65_000, |_| ONLY_ARP).arp() <= 125, "{}", bench.arp());
        bench.prober.suspect(node(0), millis(65_000));
        assert_eq!(bench.run(65_000..65_200, |_| DEAD).prober.silent().first(), Some(&node(0)));
    }
}

#[test]
fn a_firewall_that_begins_to_drop_ping_does_not_make_a_stopped_agent_a_dead_node() {
    let mut bench = watching(2, Reach::Neighbor);
    bench.run(0..3000, |_| HEALTHY).run(3000..5000, first_is(Host { ping: false, ..HEALTHY }));
    assert_eq!(bench.run(5000..10_000, first_is(ONLY_ARP)).ever_silent, [].into());
}

#[test]
fn a_node_that_loses_its_agent_and_ping_at_once_is_not_silent_for_ever() {
    let mut bench = watching(2, Reach::Neighbor);
    bench.run(0..3000, |_| HEALTHY).run(3000..125_000, first_is(ONLY_ARP));
    assert_eq!(bench.prober.silent(), [].into());
}

#[test]
fn a_distant_node_is_not_taken_for_dead_and_does_not_slow_the_verdict_on_a_near_one() {
    for (reach, host) in
        [(Reach::Neighbor, HEALTHY), (Reach::Neighbor, STOPPED), (Reach::Routed, STOPPED), (Reach::Neighbor, ONLY_ARP)]
    {
        let far = Host { round_trip: millis(if host.ping { 300 } else { 250 }), ..host };
        let mut bench = watching(2, reach);
        assert_eq!(bench.run(0..20_005, first_is(far)).ever_silent, [].into());
        let end = if reach == Reach::Neighbor { 20_360 } else { 20_760 };
        bench.run(20_005..end, |address| if address == node(0) { far } else { DEAD });
        assert_eq!(bench.prober.silent(), [node(1)].into());
        assert_eq!(bench.run(end..25_000, |_| DEAD).prober.silent().len(), 2);
    }
}

#[test]
fn a_node_that_moves_away_is_taken_for_dead_once_at_most() {
    let (mut bench, far) = (watching(2, Reach::Neighbor), Host { round_trip: millis(300), ..HEALTHY });
    bench.run(0..2000, |_| HEALTHY).run(2000..3000, first_is(far));
    assert_eq!(bench.run(3000..20_000, first_is(far)).ever_silent, [].into());
}

#[test]
fn five_hundred_nodes_cost_what_ten_do_and_all_get_their_turn() {
    for count in [10, 500] {
        assert_eq!(watching(count, Reach::Neighbor).run(0..13_000, |_| HEALTHY).count(NodeProbe::Echo), 520);
    }
    let mut all_dead = watching(500, Reach::Neighbor);
    assert!(all_dead.run(0..13_500, |_| DEAD).count(NodeProbe::Echo) <= 6 * 540);
    assert_eq!(all_dead.prober.silent().len(), 500);
}

#[test]
fn a_node_that_never_answered_ping_is_not_taken_for_dead() {
    let mut bench = watching(2, Reach::Routed);
    bench.run(0..1000, first_is(DEAD)).run(1000..3000, |_| DEAD);
    assert_eq!(bench.prober.silent(), [node(1)].into());
}

#[test]
fn our_own_pause_condemns_nobody() {
    let mut prober = watching(1, Reach::Neighbor).prober;
    prober.tick(millis(0));
    prober.tick(millis(60_000));
    assert_eq!(prober.silent(), [].into());
}

#[test]
fn what_an_agent_answers_after_a_stall_does_not_slow_the_next_verdict() {
    let mut bench = watching(1, Reach::Neighbor);
    bench.run(0..2000, first_is(HEALTHY)).run(2000..5000, first_is(STOPPED));
    for age in [3000, 2750, 2500, 2250] {
        bench.prober.heard(node(0), Sign::Echo(millis(age)), millis(5000));
    }
    assert_eq!(bench.run(5000..5500, first_is(ONLY_ARP)).ever_silent, [node(0)].into());
}
