//! Switches that limit or answer ARP, firewalls that drop ping or heartbeats, and distance.

use std::collections::BTreeMap;
use std::net::IpAddr;

use moorlb_announce::Time;
use moorlb_announce::l2::neighbor::Body;
use moorlb_net::Mac;

use crate::lan::{FAILOVER, Lan, floating, mac, ms, node_of};

/// When the node sent ARP, or else NDP, from `since` on. Its kernel's replies count too.
fn sent(lan: &Lan, node: usize, arp: bool, since: Time) -> Vec<Time> {
    let own = lan.messages.iter().filter(|(at, message)| *at >= since && message.from == mac(node));
    own.filter(|(_, message)| message.subject().is_ipv4() == arp).map(|(at, _)| *at).collect()
}

fn most_in_a_second(times: &[Time]) -> usize {
    times
        .iter()
        .enumerate()
        .map(|(first, at)| times[first..].partition_point(|t| *t < *at + ms(1000)))
        .max()
        .unwrap_or(0)
}

/// The most ARP or NDP that any node sent within a second.
fn peak(lan: &Lan, since: Time) -> usize {
    let each = (0..lan.nodes.len()).flat_map(|node| [true, false].map(|arp| sent(lan, node, arp, since)));
    each.map(|times| most_in_a_second(&times)).max().unwrap_or(0)
}

/// Node 0 holds every address, and its announcements are over.
fn held_by_first(mut lan: Lan) -> Lan {
    lan.start(0);
    lan.run(ms(6000));
    (1..lan.nodes.len()).for_each(|node| lan.start(node));
    lan.run(ms(25_000));
    assert!(lan.candidacies.keys().all(|address| lan.holders(*address) == [0]));
    lan.takeovers.clear();
    lan
}

#[test]
fn an_idle_node_sends_under_5_arp_or_ndp_packets_in_any_second() {
    for (nodes, addresses) in [(3, 6), (3, 300), (50, 12)] {
        let mut lan = Lan::new(1, nodes, addresses).settled();
        lan.run(ms(if addresses > 12 { 20_000 } else { 6000 }));
        let since = lan.now;
        lan.run(ms(30_000));
        assert!((1..5).contains(&peak(&lan, since)), "{} at {nodes} nodes", peak(&lan, since));
    }
}

#[test]
fn every_address_is_refreshed_in_both_forms() {
    let mut lan = held_by_first(Lan::new(1, 2, 40));
    lan.messages.clear();
    lan.run(ms(100_000));
    let has = |body| lan.messages.iter().any(|(_, message)| message.body == body);
    for &address in lan.candidacies.keys() {
        assert!(has(Body::Announce { address, mac: mac(0) }));
        assert_eq!(has(Body::Reply { address, mac: mac(0), requester: Some(address) }), address.is_ipv4());
    }
}

#[test]
fn few_addresses_are_probed_and_fail_over_in_time_on_under_15_packets_a_second() {
    for seed in 0..48 {
        let (nodes, addresses, drops_ping) = (2 + seed as usize % 3, [2, 6, 12, 24][seed as usize / 12], seed % 2 == 1);
        let mut lan = Lan::new(seed, nodes, addresses);
        lan.drops_ping = drops_ping && addresses <= 12;
        lan.start(0);
        lan.run(ms(9000));
        let mut lan = held_by_first(lan);
        lan.run(ms(seed * 7));
        lan.power_off(0);
        lan.run(FAILOVER);
        assert!(lan.candidacies.keys().all(|address| lan.cache[address] != mac(0)), "seed {seed}");
        lan.run(ms(20_000));
        assert!(peak(&lan, Time::ZERO) < 15, "seed {seed}: {}", peak(&lan, Time::ZERO));
    }
}

#[test]
fn restarting_any_agent_moves_nothing_and_stays_under_15_packets_a_second() {
    for (nodes, drops_ping) in [(3, false), (3, true), (12, false)] {
        let mut lan = Lan::new(1, nodes, 100);
        lan.drops_ping = drops_ping;
        let mut lan = held_by_first(lan);
        let since = lan.now;
        for node in 0..3 {
            lan.kill(node);
            lan.run(ms(10_000));
            lan.start(node);
            lan.run(ms(20_000));
        }
        assert_eq!(lan.takeovers, []);
        assert!(peak(&lan, since) < 15, "{} at {nodes} nodes", peak(&lan, since));
    }
}

#[test]
fn a_switch_that_answers_arp_delays_no_failover() {
    for seed in 0..50 {
        let mut lan = held_by_first(Lan::new(seed, 2 + seed as usize % 4, 2));
        lan.answers_arp = true;
        if seed % 2 == 1 {
            lan.kill(0);
        }
        lan.run(ms(2000 + seed * 3));
        assert_eq!(lan.takeovers, [], "seed {seed}");
        lan.power_off(0);
        lan.run(FAILOVER);
        assert!((0..2).all(|number| lan.cache[&floating(number)] != mac(0)), "seed {seed}");
    }
}

#[test]
fn such_a_switch_does_not_keep_an_address_for_a_holder_that_died_with_its_standbys() {
    let mut lan = held_by_first(Lan::new(1, 6, 1));
    lan.answers_arp = true;
    let standbys = lan.holding(floating(0)).1.standbys;
    standbys.into_iter().map(node_of).chain([0]).for_each(|node| lan.power_off(node));
    lan.run(ms(1000));
    assert_eq!(lan.holders(floating(0)).len(), 1);
}

#[test]
fn a_distant_holder_keeps_its_addresses_through_stalls_and_restarts_until_it_dies() {
    for seed in 0..40 {
        let mut lan = Lan::new(seed, 2 + seed as usize % 4, 2);
        lan.nodes[0].distance = ms(150);
        lan.drops_ping = seed % 3 == 0;
        lan.has_gateway = seed % 5 > 0;
        lan.start(0);
        lan.run(ms(3000));
        (1..lan.nodes.len()).for_each(|node| lan.start(node));
        lan.run(ms(3000));
        lan.takeovers.retain(|(.., node)| *node != 0);
        for node in [0, 1, 0, 1] {
            if lan.dice.below(2) == 0 {
                lan.pause(node)
            } else {
                lan.kill(node)
            }
            let span = lan.dice.below(3000);
            lan.run(ms(span as u64));
            lan.start(node);
            lan.run(ms(3000));
        }
        assert_eq!(lan.takeovers, [], "seed {seed}");
        lan.power_off(0);
        lan.run(ms(1500));
        assert_eq!(lan.holders(floating(0)).len(), 1, "seed {seed}");
    }
}

#[test]
fn a_distant_node_and_earlier_stalls_do_not_slow_a_failover_between_near_ones() {
    for seed in 0..20 {
        let mut lan = Lan::new(seed, 3, 1);
        let mut all = lan.candidacies[&floating(0)].to_vec();
        all[2].preference = -1;
        lan.candidacies.insert(floating(0), all.into());
        lan.nodes[2].distance = ms(150);
        let mut lan = held_by_first(lan);
        lan.pause(0);
        lan.run(ms(900 + seed * 11));
        lan.start(0);
        lan.run(ms(100));
        lan.power_off(0);
        lan.run(FAILOVER);
        assert_eq!(lan.cache[&floating(0)], mac(1), "seed {seed}");
    }
}

#[test]
fn hundreds_of_addresses_are_announced_at_a_pace_the_busiest_first_and_repeatedly() {
    let mut lan = held_by_first(Lan::new(1, 2, 300));
    let busiest = [floating(299), floating(150), floating(7)];
    let traffic = busiest.into_iter().zip([1_000_000, 10_000, 100]).collect();
    lan.nodes[0].agent.as_mut().expect("it runs").set_traffic(&traffic, lan.now);
    lan.run(ms(1000));
    lan.ask(floating(0));
    lan.run(ms(10));
    lan.power_off(0);
    lan.messages.clear();
    lan.run(ms(400));
    assert!(lan.candidacies.keys().all(|address| lan.cache[address] == mac(1)), "the gateway is told by unicast");
    lan.run(ms(25_000));

    lan.messages.retain(|(_, message)| message.to == Mac::BROADCAST);
    let (times, addresses): (Vec<Time>, Vec<IpAddr>) =
        lan.messages.iter().filter(|(_, message)| message.from == mac(1)).map(|(at, one)| (*at, one.subject())).unzip();
    assert_eq!(addresses[..3], busiest);
    assert!(most_in_a_second(&times) <= 100, "{}", most_in_a_second(&times));
    let counts = |addresses: &[IpAddr]| {
        let mut counts = BTreeMap::<_, usize>::new();
        addresses.iter().for_each(|address| *counts.entry(*address).or_default() += 1);
        counts
    };
    assert_eq!(counts(&addresses[..300]).len(), 300, "none is repeated before all are announced");
    assert!(times[299] < times[0] + ms(4000));
    assert!(counts(&addresses).values().all(|count| *count >= 4));
}

#[test]
fn a_new_address_does_not_wait_for_the_announcements_of_hundreds() {
    let mut lan = Lan::new(1, 1, 600).settled();
    lan.run(ms(1000));
    let candidates = lan.candidacies[&floating(0)].clone();
    lan.candidacies.insert(floating(600), candidates);
    lan.inform(0);
    lan.run(ms(600));
    assert_eq!(lan.holders(floating(600)), [0]);
}

#[test]
fn filtered_heartbeats_are_noticed_and_a_stopped_agent_is_not_mistaken_for_them() {
    let unheard = |lan: &Lan| -> Vec<_> {
        lan.nodes.iter().flat_map(|node| &node.agent).flat_map(|agent| agent.unheard()).collect()
    };
    let mut lan = held_by_first(Lan::new(1, 3, 2));
    lan.pause(0);
    lan.run(ms(40_000));
    assert_eq!(unheard(&lan), []);
    lan.start(0);
    lan.run(ms(5000));

    lan.drops_frames = true;
    lan.run(ms(7000));
    assert_eq!(unheard(&lan), [mac(0); 2]);
    lan.drops_frames = false;
    lan.run(ms(1000));
    assert_eq!(unheard(&lan), []);

    let mut lan = Lan::new(1, 3, 2);
    lan.drops_frames = true;
    let mut lan = lan.settled();
    lan.run(ms(10_000));
    assert!(!unheard(&lan).is_empty());
    assert!((0..2).all(|number| lan.holders(floating(number)).len() == 1));
}
