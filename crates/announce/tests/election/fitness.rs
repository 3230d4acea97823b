//! Nodes that lose the API server, or cannot load their rules.

use std::time::Duration;

use moorlb_announce::l2::election::Cause;
use moorlb_net::Candidate;
use moorlb_net::health::Fitness::{self, CannotForward, Fit, OutOfTouch};

use crate::lan::{Dice, Lan, floating, mac, ms, node_of};
use crate::schedules::seeds;

const HOLD_DOWN: Duration = Duration::from_secs(20);

/// One address, and every node fit for long enough to say so. Returns the holder too.
fn cluster(seed: u64, nodes: usize) -> (Lan, usize) {
    let mut lan = Lan::new(seed, nodes, 1).settled();
    lan.run(HOLD_DOWN);
    let holder = holder(&lan);
    (lan, holder)
}

fn holder(lan: &Lan) -> usize {
    lan.holding(floating(0)).0
}

fn standbys(lan: &Lan) -> Vec<usize> {
    lan.holding(floating(0)).1.standbys.into_iter().map(node_of).collect()
}

/// Runs, and checks that each address always has a holder, and a second one only while a handover's frames fly.
fn run_checked(lan: &mut Lan, span: Duration) {
    let end = lan.now + span;
    while lan.now < end {
        lan.run(ms(10));
        for address in lan.candidacies.keys() {
            let holders = lan.holders(*address);
            let is_moving = lan.takeovers.iter().any(|(at, moved, _)| moved == address && lan.now < *at + ms(1));
            assert!(holders.len() == 1 || (is_moving && holders.len() > 1), "{holders:?} at {:?}", lan.now);
        }
    }
}

#[test]
fn a_holder_that_alone_loses_the_api_server_hands_over_after_20_s_and_takes_nothing_back() {
    let (mut lan, first) = cluster(1, 3);
    let standby = standbys(&lan)[0];
    lan.set_fitness(first, OutOfTouch);
    run_checked(&mut lan, HOLD_DOWN - ms(100));
    assert_eq!(lan.takeovers, []);
    run_checked(&mut lan, ms(110));
    let (second, holding) = lan.holding(floating(0));
    assert_eq!((second, lan.cache[&floating(0)]), (standby, mac(standby)));
    assert_eq!((holding.cause, holding.predecessor_fitness), (Cause::HandedOver, Some(OutOfTouch)));

    run_checked(&mut lan, 2 * HOLD_DOWN);
    lan.set_fitness(first, Fit);
    run_checked(&mut lan, 2 * HOLD_DOWN);
    assert_eq!(lan.takeovers.len(), 1);
}

#[test]
fn nothing_moves_when_all_lose_and_regain_the_api_server_whoever_notices_first() {
    for outage in [1, 9, 15, 25, 60].map(Duration::from_secs) {
        // The holder is the first to notice the loss and the last to notice the return.
        let (mut lan, holder) = cluster(1, 4);
        let before = lan.holding(floating(0));
        let notice = Duration::from_secs(10);
        let mut events = vec![(Duration::ZERO, holder, OutOfTouch), (outage + notice, holder, Fit)];
        for other in (0..4).filter(|node| *node != holder && outage > notice) {
            events.extend([(notice, other, OutOfTouch), (outage, other, Fit)]);
        }
        events.sort();
        let start = lan.now;
        for (at, node, fitness) in events {
            let span = start + at - lan.now;
            run_checked(&mut lan, span);
            assert_eq!(lan.holding(floating(0)), before, "{outage:?}");
            lan.set_fitness(node, fitness);
        }
        run_checked(&mut lan, 2 * HOLD_DOWN);
        assert_eq!(lan.takeovers, [], "{outage:?}");
    }
}

#[test]
fn a_holder_that_stays_out_of_touch_after_an_outage_hands_over_to_the_one_node_that_is_back() {
    let (mut lan, first) = cluster(1, 6);
    (0..6).for_each(|node| lan.set_fitness(node, OutOfTouch));
    run_checked(&mut lan, 2 * HOLD_DOWN);
    let back = (0..6).find(|node| *node != first && !standbys(&lan).contains(node)).unwrap();
    lan.set_fitness(back, Fit);
    run_checked(&mut lan, HOLD_DOWN + ms(1000));
    assert_eq!((holder(&lan), lan.takeovers.len()), (back, 1));
}

#[test]
fn the_fresh_list_decides_who_relieves_a_holder_with_a_stale_one() {
    let (mut lan, first) = cluster(1, 4);
    let stale_standbys = standbys(&lan);
    let others: Vec<_> = (0..4).filter(|node| *node != first).collect();
    lan.set_fitness(first, OutOfTouch);
    lan.rank(stale_standbys[0], None, others.clone());
    lan.rank(stale_standbys[1], Some(1), others.clone());
    run_checked(&mut lan, 3 * HOLD_DOWN);
    let last = others.into_iter().find(|node| !stale_standbys.contains(node));
    assert_eq!((Some(holder(&lan)), lan.takeovers.len()), (last, 1));
}

#[test]
fn only_a_holder_that_cannot_forward_hands_over_to_a_worse_tier_and_flapping_brings_nothing_back() {
    let (mut lan, first) = cluster(1, 2);
    lan.rank(1 - first, Some(1), 0..2);
    lan.set_fitness(first, OutOfTouch);
    run_checked(&mut lan, 2 * HOLD_DOWN);
    assert_eq!(lan.takeovers, []);
    for fitness in [CannotForward, Fit, CannotForward, Fit, CannotForward, OutOfTouch, OutOfTouch, OutOfTouch] {
        lan.set_fitness(first, fitness);
        run_checked(&mut lan, HOLD_DOWN / 2);
        assert_eq!((holder(&lan), lan.takeovers.len()), (1 - first, 1));
    }
    // The cordoned holder's offer stands all along.
    lan.set_fitness(first, Fit);
    run_checked(&mut lan, ms(100));
    assert_eq!((holder(&lan), lan.takeovers.len()), (first, 2));
}

#[test]
fn a_holder_that_cannot_forward_hands_over_at_once_even_while_the_api_server_is_away() {
    for away_for in [Duration::ZERO, 2 * HOLD_DOWN] {
        let (mut lan, first) = cluster(1, 3);
        (0..3).for_each(|node| lan.set_fitness(node, OutOfTouch));
        lan.run(away_for);
        lan.set_fitness(first, CannotForward);
        run_checked(&mut lan, ms(10));
        let (second, holding) = lan.holding(floating(0));
        assert_ne!(second, first);
        assert_eq!((holding.predecessor_fitness, lan.cache[&floating(0)]), (Some(CannotForward), mac(second)));
        run_checked(&mut lan, 2 * HOLD_DOWN);
        assert_eq!(lan.takeovers.len(), 1);
    }
}

#[test]
fn where_no_node_can_forward_the_address_stays_until_one_can() {
    let (mut lan, first) = cluster(1, 5);
    (0..5).for_each(|node| lan.set_fitness(node, CannotForward));
    run_checked(&mut lan, 2 * HOLD_DOWN);
    assert_eq!(lan.takeovers, []);
    lan.set_fitness((first + 1) % 5, Fit);
    run_checked(&mut lan, ms(1000));
    assert_eq!((holder(&lan), lan.takeovers.len()), ((first + 1) % 5, 1));
}

#[test]
fn an_unfit_standby_is_replaced_until_it_recovers() {
    for unfitness in [OutOfTouch, CannotForward] {
        let (mut lan, _) = cluster(1, 5);
        let before = standbys(&lan);
        lan.set_fitness(before[0], unfitness);
        lan.run(HOLD_DOWN + ms(500));
        assert!(!standbys(&lan).contains(&before[0]));
        lan.set_fitness(before[0], Fit);
        lan.run(ms(500));
        assert_eq!((standbys(&lan), lan.takeovers.len()), (before, 0));
    }
}

#[test]
fn a_standby_that_has_just_become_unable_to_forward_lets_any_other_node_go_first() {
    let (mut lan, first) = cluster(1, 4);
    let before = standbys(&lan);
    before.iter().for_each(|standby| lan.set_fitness(*standby, CannotForward));
    lan.power_off(first);
    lan.run(ms(3000));
    assert!(!before.contains(&holder(&lan)));
    assert_eq!(lan.takeovers.len(), 1);
}

#[test]
fn a_new_address_goes_to_the_fittest_node() {
    let mut lan = Lan::new(1, 3, 0).settled();
    lan.set_fitness(0, CannotForward);
    lan.set_fitness(1, OutOfTouch);
    let all: Vec<_> = (0..3).map(|node| Candidate { mac: mac(node), tier: 0, preference: 0 }).collect();
    lan.candidacies = (0..12).map(|number| (floating(number), all.clone().into())).collect();
    (0..3).for_each(|node| lan.inform(node));
    lan.run(ms(3000));
    assert_eq!(lan.takeovers.iter().map(|(.., node)| *node).collect::<Vec<_>>(), [2; 12]);
}

#[test]
fn an_old_agent_is_never_taken_for_fitter_or_less_fit_and_still_takes_over_from_the_dead() {
    let (mut lan, first) = cluster(1, 2);
    lan.nodes[1 - first].is_old = true;
    for fitness in [OutOfTouch, CannotForward] {
        lan.set_fitness(first, fitness);
        run_checked(&mut lan, 2 * HOLD_DOWN);
    }
    assert_eq!(lan.takeovers, []);
    lan.power_off(first);
    lan.run(ms(300));
    assert_eq!(holder(&lan), 1 - first);
    lan.start(first);
    run_checked(&mut lan, 2 * HOLD_DOWN);
    assert_eq!(lan.takeovers.len(), 1);
}

/// Each schedule simulates minutes, so there are fewer of them.
fn long_schedules() -> impl Iterator<Item = (u64, Lan)> {
    seeds().step_by(20).map(|seed| {
        let mut dice = Dice(seed);
        (seed, Lan::new(seed, 2 + dice.below(5), 1 + dice.below(3)).settled())
    })
}

fn any_fitness(dice: &mut Dice) -> Fitness {
    [Fit, Fit, OutOfTouch, OutOfTouch, CannotForward][dice.below(5)]
}

#[test]
fn however_fitness_changes_each_address_has_one_holder_and_moves_only_to_a_fitter_node() {
    for (seed, mut lan) in long_schedules() {
        let count = lan.nodes.len();
        for _ in 0..10 {
            let holder = Some(holder(&lan)).filter(|_| lan.dice.below(2) == 0);
            let node = holder.unwrap_or(lan.dice.below(count));
            let fitness = any_fitness(&mut lan.dice);
            let mut holders =
                lan.candidacies.keys().map(|address| (*address, lan.holding(*address).0)).collect::<Vec<_>>();
            lan.takeovers.clear();
            lan.set_fitness(node, fitness);
            let span = [100, 1500, 12_000, 25_000][lan.dice.below(4)];
            run_checked(&mut lan, ms(span + 10));
            for (_, address, taker) in &lan.takeovers {
                let (_, giver) = holders.iter_mut().find(|(held, _)| held == address).unwrap();
                assert!(lan.nodes[*taker].fitness < lan.nodes[*giver].fitness, "seed {seed}: {:?}", lan.takeovers);
                *giver = *taker;
            }
        }
    }
}

#[test]
fn after_any_faults_stale_lists_and_changes_of_fitness_each_address_settles_on_a_node_that_can_forward() {
    for (seed, mut lan) in long_schedules() {
        let count = lan.nodes.len();
        for _ in 0..12 {
            let node = lan.dice.below(count);
            match lan.dice.below(10) {
                0 => lan.pause(node),
                1 => lan.kill(node),
                2 => lan.start(node),
                3 => lan.nodes[node].side = lan.dice.below(2),
                4 => lan.loss_percent = lan.dice.below(50),
                5 => lan.jitter = ms(1 + lan.dice.below(200) as u64),
                6 => {
                    let in_touch: Vec<_> = (0..count).filter(|node| lan.nodes[*node].fitness == Fit).collect();
                    let tier = lan.dice.below(2) as u8;
                    lan.rank(node, Some(tier), in_touch);
                }
                _ => {
                    let fitness = any_fitness(&mut lan.dice);
                    lan.set_fitness(node, fitness);
                }
            }
            let span = lan.dice.below(5000);
            lan.run(ms(span as u64));
        }

        lan.loss_percent = 0;
        lan.jitter = Duration::from_micros(200);
        for node in 0..count {
            lan.nodes[node].side = 0;
            lan.start(node);
            if lan.nodes[node].fitness == Fit {
                lan.inform(node);
            }
        }
        lan.run(HOLD_DOWN + ms(3000));
        lan.takeovers.clear();
        run_checked(&mut lan, HOLD_DOWN + ms(3000));
        assert_eq!(lan.takeovers, [], "seed {seed}");
        for (address, candidates) in &lan.candidacies {
            let holder = lan.holding(*address).0;
            let is_fitter = |other: usize| match lan.nodes[holder].fitness {
                Fit => false,
                OutOfTouch => lan.nodes[other].fitness == Fit && candidates[other].tier <= candidates[holder].tier,
                CannotForward => lan.nodes[other].fitness != CannotForward,
            };
            assert!(!(0..count).any(is_fitter), "seed {seed}: {address} stays at {holder}");
        }
    }
}
