//! Thousands of seeded schedules of faults. `ELECTION_SCHEDULES=100000` runs more of them.

use crate::lan::{Dice, Lan, floating, ms};

#[expect(clippy::disallowed_methods, reason = "the test may be asked for a longer run")]
pub(crate) fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("ELECTION_SCHEDULES").map_or(1000, |count| count.parse().expect("a number of schedules"))
}

/// Mostly small clusters, where the corner cases are; every fiftieth has up to 50 nodes.
fn cluster(seed: u64) -> Lan {
    let mut dice = Dice(seed);
    let nodes = match seed % 100 {
        0 => 50,
        50 => 7 + dice.below(43),
        _ => 2 + dice.below(5),
    };
    let mut lan = Lan::new(seed, nodes, 1 + dice.below(4));
    lan.has_gateway = dice.below(5) > 0;
    lan.drops_ping = dice.below(4) == 0;
    lan.settled()
}

#[test]
fn one_second_after_any_faults_each_address_has_one_holder_and_keeps_it() {
    for seed in seeds() {
        let mut lan = cluster(seed);
        let (count, mut longest_delay) = (lan.nodes.len(), ms(0));
        for _ in 0..1 + lan.dice.below(8) {
            let holder = lan.holders(floating(0)).first().copied().filter(|_| lan.dice.below(2) == 0);
            let node = holder.unwrap_or(lan.dice.below(count));
            match lan.dice.below(9) {
                0 => lan.pause(node),
                1 => lan.kill(node),
                2 => lan.power_off(node),
                3 | 4 => lan.start(node),
                5 => lan.nodes[node].side = 1 + node,
                6 => (0..count).for_each(|node| lan.nodes[node].side = lan.dice.below(3)),
                7 => lan.loss_percent = lan.dice.below(70),
                _ => lan.jitter = ms(1 + lan.dice.below(200) as u64),
            }
            longest_delay = longest_delay.max(lan.jitter);
            let span = lan.dice.below(600);
            lan.run(ms(span as u64));
        }

        // The network settles. Nodes that are off may stay off, as long as one is left.
        (lan.loss_percent, lan.jitter) = (0, ms(1));
        for node in 0..count {
            lan.nodes[node].side = 0;
            if lan.nodes[node].powered || node == 0 || lan.dice.below(2) == 0 {
                lan.start(node);
            }
        }
        // A gateway that drops ping is asked by ARP, twice a second at most.
        lan.run(ms(if lan.drops_ping { 2000 } else { 1000 }));
        // A node that died when it seemed far away gets its seven polls at 3/8 of that round trip.
        lan.run((longest_delay * 2 * 3 / 8).saturating_sub(ms(20)) * 7);
        lan.takeovers.clear();
        for _ in 0..2 {
            for address in lan.candidacies.keys() {
                assert_eq!(lan.holders(*address).len(), 1, "seed {seed}: {address} at {:?}", lan.holders(*address));
            }
            lan.run(ms(400));
        }
        assert_eq!(lan.takeovers, [], "seed {seed}");
    }
}

#[test]
fn nothing_moves_an_address_whose_holder_is_healthy() {
    for seed in seeds() {
        let mut lan = cluster(seed);
        let (holder, _) = lan.holding(floating(0));
        (lan.loss_percent, lan.jitter) = (lan.dice.below(6), ms(1 + lan.dice.below(15) as u64));
        let count = lan.nodes.len();
        for _ in 0..8 {
            let node = lan.dice.below(count);
            let other = (holder + 1 + lan.dice.below(count - 1)) % count;
            match lan.dice.below(8) {
                // The holder's agent may stall or restart, but is not away while another node loses its saved state.
                0 if node != holder || lan.nodes.iter().all(|node| node.powered) => lan.pause(node),
                1 if node != holder || lan.nodes.iter().all(|node| node.powered) => lan.kill(node),
                2 => {
                    lan.start(holder);
                    lan.power_off(other);
                }
                // Without a gateway, a node that is cut off cannot tell.
                3 if lan.has_gateway => lan.nodes[other].side = 1 + other,
                4 => lan.nodes[other].side = 0,
                _ if lan.nodes[node].powered => lan.start(node),
                _ => {
                    lan.nodes[node].side = 0;
                    lan.start(node);
                    lan.run(ms(400));
                }
            }
            let span = lan.dice.below(500);
            lan.run(ms(span as u64));
        }
        lan.takeovers.retain(|(_, address, _)| *address == floating(0));
        assert_eq!((lan.holders(floating(0)), lan.takeovers), (vec![holder], vec![]), "seed {seed}");
    }
}
