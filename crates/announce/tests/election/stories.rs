//! One situation each, with the timing that it is owed.

use moorlb_announce::l2::Packet;
use moorlb_announce::l2::election::Cause;
use moorlb_announce::l2::neighbor::Message;
use moorlb_net::Candidate;

use crate::lan::{FAILOVER, GATEWAY, Lan, floating, mac, ms, node_of, own_address};

#[test]
fn a_lone_node_holds_everything_even_if_nobody_is_heard() {
    let mut lan = Lan::new(1, 1, 2);
    lan.nodes[0].side = 1;
    let lan = lan.settled();
    assert_eq!((lan.holders(floating(0)), lan.holders(floating(1))), (vec![0], vec![0]));
}

#[test]
fn the_first_standby_takes_over_within_the_bound_and_the_returning_node_takes_nothing_back() {
    for seed in 0..200 {
        let mut lan = Lan::new(seed, 2 + seed as usize % 4, 1).settled();
        lan.run(ms(seed));
        let (holder, before) = lan.holding(floating(0));
        lan.nodes[holder].side = 1;
        lan.run(FAILOVER);
        assert_eq!(lan.cache[&floating(0)], before.standbys[0], "seed {seed}");

        lan.nodes[holder].side = 0;
        lan.run(ms(1000));
        let (successor, after) = lan.holding(floating(0));
        assert_eq!((mac(successor), lan.cache[&floating(0)]), (before.standbys[0], before.standbys[0]));
        assert_eq!((after.cause, after.predecessor), (Cause::HolderLost, Some(mac(holder))));
        assert_eq!(lan.takeovers.len(), 1, "seed {seed}: {:?} after {before:?}", lan.takeovers);
    }
}

#[test]
fn a_holder_that_is_silent_for_under_150_ms_keeps_its_address() {
    for seed in 0..120 {
        let mut lan = Lan::new(seed, 2 + seed as usize % 3, 1).settled();
        lan.run(ms(seed));
        let (holder, _) = lan.holding(floating(0));
        lan.pause(holder);
        lan.nodes[holder].side = 1;
        lan.run(ms(149));
        lan.nodes[holder].side = 0;
        lan.start(holder);
        lan.run(ms(1000));
        assert_eq!(lan.takeovers, [], "seed {seed}");
    }
}

#[test]
fn an_address_survives_the_loss_of_its_holder_and_both_standbys() {
    let mut lan = Lan::new(1, 8, 1).settled();
    let (holder, holding) = lan.holding(floating(0));
    holding.standbys.iter().map(|standby| node_of(*standby)).chain([holder]).for_each(|node| lan.power_off(node));
    lan.run(ms(1000));
    assert_eq!(lan.cache[&floating(0)], mac(lan.holding(floating(0)).0));
}

#[test]
fn the_winner_of_a_partition_corrects_the_losers_neighbours() {
    let mut lan = Lan::new(1, 3, 1).settled();
    let (holder, _) = lan.holding(floating(0));
    (0..3).for_each(|node| lan.nodes[node].side = usize::from(node != holder));
    lan.run(ms(10_000));
    assert_eq!((lan.holders(floating(0)).len(), lan.cache[&floating(0)]), (2, mac(holder)));
    (0..3).for_each(|node| lan.nodes[node].side = 0);
    lan.run(ms(500));
    assert_eq!(lan.cache[&floating(0)], mac(lan.holding(floating(0)).0));
}

#[test]
fn without_a_gateway_a_node_that_was_cut_off_gives_way_when_it_returns() {
    let mut lan = Lan::new(1, 2, 1);
    lan.has_gateway = false;
    let mut lan = lan.settled();
    let (holder, _) = lan.holding(floating(0));
    lan.nodes[1 - holder].side = 1;
    lan.run(ms(2000));
    assert_eq!(lan.holders(floating(0)).len(), 2);
    lan.nodes[1 - holder].side = 0;
    lan.run(ms(500));
    assert_eq!(lan.holders(floating(0)), [holder]);
}

#[test]
fn a_silent_agent_is_answered_for_and_replaced_after_a_minute() {
    let mut lan = Lan::new(1, 3, 2).settled();
    let (holder, _) = lan.holding(floating(1));
    lan.pause(holder);
    for wait in [200, 57_000] {
        lan.ask(floating(1));
        lan.run(ms(wait));
        assert_eq!((lan.cache[&floating(1)], lan.takeovers.len()), (mac(holder), 0));
    }
    lan.run(ms(4000));
    lan.start(holder);
    lan.run(ms(300));
    let (successor, holding) = lan.holding(floating(1));
    assert_ne!(successor, holder);
    assert_eq!((holding.cause, lan.cache[&floating(1)]), (Cause::HolderStalled, mac(successor)));
}

#[test]
fn agents_that_restart_together_at_different_speeds_move_nothing() {
    let mut lan = Lan::new(1, 3, 12).settled();
    // The probes for so many addresses take more than one second's budget.
    lan.run(ms(2000));
    lan.takeovers.clear();
    (0..3).for_each(|node| lan.kill(node));
    for node in 0..3 {
        lan.start(node);
        lan.run(ms(5000));
    }
    assert_eq!(lan.takeovers, []);
}

#[test]
fn a_cordoned_holder_hands_over_at_once_but_only_if_the_successor_agrees() {
    let mut lan = Lan::new(1, 3, 1).settled();
    let (holder, _) = lan.holding(floating(0));
    lan.rank(holder, Some(1), [holder]);
    lan.run(ms(1000));
    assert_eq!(lan.holders(floating(0)), [holder]);
    (0..3).for_each(|node| lan.inform(node));
    lan.run(ms(5));
    assert_eq!(lan.holding(floating(0)).1.cause, Cause::HandedOver);
    lan.rank(holder, Some(0), 0..3);
    lan.run(ms(5000));
    assert_eq!(lan.takeovers.len(), 1);
}

#[test]
fn a_preferred_node_gets_a_new_address_even_if_it_hears_of_it_last() {
    for alive in [true, false] {
        let mut lan = Lan::new(1, 3, 0).settled();
        let candidate = |node| Candidate { mac: mac(node), tier: 0, preference: i32::from(node == 2) };
        lan.candidacies.insert(floating(0), (0..3).map(candidate).collect());
        (0..2).for_each(|node| lan.inform(node));
        lan.run(ms(1500));
        if alive {
            lan.inform(2);
        }
        lan.run(ms(1500));
        assert_eq!(lan.holding(floating(0)).0 == 2, alive);
    }
}

#[test]
fn with_no_successor_a_cordoned_holder_stays_and_an_excluded_one_quits() {
    let mut lan = Lan::new(1, 2, 1).settled();
    let (holder, _) = lan.holding(floating(0));
    lan.power_off(1 - holder);
    lan.rank(holder, Some(1), [holder]);
    lan.run(ms(5000));
    assert_eq!(lan.holders(floating(0)), [holder]);
    lan.rank(holder, None, [holder]);
    assert_eq!(lan.holders(floating(0)), []);
}

#[test]
fn a_conflict_is_known_for_as_long_as_the_other_host_answers() {
    let mut lan = Lan::new(1, 3, 2);
    lan.squatted = vec![floating(0), floating(1)];
    let mut lan = lan.settled();
    let conflicts = |lan: &Lan| -> Vec<_> {
        let agents = lan.nodes.iter().flat_map(|node| &node.agent);
        agents.flat_map(|agent| agent.conflicts().values().copied()).collect()
    };
    lan.candidacies.remove(&floating(1));
    (0..3).for_each(|node| lan.inform(node));
    lan.run(ms(20_000));
    assert_eq!((conflicts(&lan), lan.takeovers.len()), (vec![GATEWAY; 2], 0));
    lan.squatted.clear();
    lan.run(ms(4000));
    assert_eq!((conflicts(&lan), lan.holders(floating(0)).len()), (vec![], 1));
}

#[test]
fn an_address_that_is_assigned_to_any_node_is_a_conflict_too() {
    for owner in 0..2 {
        let mut lan = Lan::new(1, 2, 1);
        let everyone = lan.candidacies[&floating(0)].clone();
        lan.candidacies = [(own_address(owner), everyone[..1].into())].into();
        let mut lan = lan.settled();
        lan.run(ms(4000));
        assert_eq!(lan.holders(own_address(owner)), []);
        assert_eq!(*lan.nodes[0].agent.as_ref().unwrap().conflicts(), [(own_address(owner), mac(owner))].into());
    }
}

#[test]
fn a_held_address_is_defended_once_in_ten_seconds() {
    let mut lan = Lan::new(1, 1, 1).settled();
    lan.run(ms(5000));
    lan.recording = Some(Vec::new());
    for _ in 0..50 {
        Message::announcements(GATEWAY, floating(0)).for_each(|message| lan.send(0, Packet::Neighbor(message)));
        lan.run(ms(100));
    }
    let defence = Message::announcements(mac(0), floating(0)).map(Packet::Neighbor).next();
    assert_eq!(lan.recording.iter().flatten().filter(|packet| Some(*packet) == defence.as_ref()).count(), 1);
    assert_eq!(lan.holders(floating(0)), [0]);
}

#[test]
fn addresses_spread_over_the_nodes_and_a_dead_nodes_over_its_standbys() {
    let mut lan = Lan::new(1, 3, 300).settled();
    let held = |lan: &Lan, node| (0..300).filter(|number| lan.holders(floating(*number)) == [node]).count();
    assert!((0..3).all(|node| held(&lan, node) > 70));
    lan.power_off(0);
    lan.run(FAILOVER);
    assert!(held(&lan, 1) > 120 && held(&lan, 2) > 120 && held(&lan, 1) + held(&lan, 2) == 300);
}

#[test]
fn large_clusters_fail_over_as_fast_and_no_node_hears_a_hundred_packets_a_second() {
    for (nodes, addresses) in [(40, 16), (500, 3)] {
        let mut lan = Lan::new(1, nodes, addresses);
        // Losing the first greetings spares the simulation a quarter of a million deliveries.
        lan.loss_percent = 100;
        (0..nodes).for_each(|node| lan.start(node));
        lan.loss_percent = 0;
        lan.run(ms(4000));
        lan.nodes.iter_mut().for_each(|node| node.received = 0);
        lan.run(ms(1000));
        let busiest = lan.nodes.iter().map(|node| node.received).max();
        assert!(busiest < Some(100), "{busiest:?} packets a second among {nodes} nodes");

        let (holder, holding) = lan.holding(floating(0));
        lan.power_off(holder);
        lan.run(FAILOVER);
        assert_eq!(lan.cache[&floating(0)], holding.standbys[0]);
    }
}
