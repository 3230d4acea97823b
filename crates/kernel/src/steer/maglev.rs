//! Weighted Maglev hashing (Eisenbud et al., NSDI 2016, section 3.4).
//!
//! Nodes of different releases must build the same table, so nothing here may change.

use moorlb_net::mix;
use moorlb_net::rules::Share;

use super::layout::BUCKETS;

/// For each bucket, the index of the share that owns it. `None` if no share has any weight.
///
/// Each node wants the buckets in an order of its own. The nodes take turns, as often as their weight says, to claim
/// their next free one.
pub(super) fn owners(shares: &[Share]) -> Option<Vec<usize>> {
    const FREE: usize = usize::MAX;
    let heaviest = shares.iter().map(|share| u64::from(share.weight)).max().filter(|weight| *weight > 0)?;
    let mut claimants: Vec<_> = shares.iter().map(Claimant::new).collect();
    let mut owners = vec![FREE; BUCKETS];
    let mut free = BUCKETS;
    loop {
        for (index, claimant) in claimants.iter_mut().enumerate() {
            claimant.credit += claimant.weight;
            if claimant.credit < heaviest {
                continue;
            }
            claimant.credit -= heaviest;
            // The number of buckets is prime, so any step visits them all.
            while owners[claimant.next] != FREE {
                claimant.next = (claimant.next + claimant.step) % BUCKETS;
            }
            owners[claimant.next] = index;
            free -= 1;
            if free == 0 {
                return Some(owners);
            }
        }
    }
}

struct Claimant {
    next: usize,
    step: usize,
    weight: u64,
    credit: u64,
}

impl Claimant {
    fn new(share: &Share) -> Self {
        let hash = mix(share.node.0.into());
        let next = (hash % BUCKETS as u64) as usize;
        let step = (mix(hash) % (BUCKETS as u64 - 1)) as usize + 1;
        Self { next, step, weight: share.weight.into(), credit: 0 }
    }
}

#[cfg(test)]
mod tests {
    use moorlb_net::rules::Path;
    use moorlb_net::{NodeId, stable_hash};
    use proptest::prelude::*;

    use super::*;

    fn shares(weights: &[u32]) -> Vec<Share> {
        let share = |(index, &weight)| Share { node: NodeId::of(&format!("n{index}")), weight, path: Path::Direct };
        weights.iter().enumerate().map(share).collect()
    }

    #[test]
    fn the_table_is_the_same_in_every_release() {
        let owners: Vec<u8> = owners(&shares(&[1, 2, 3])).unwrap().into_iter().map(|owner| owner as u8).collect();
        assert_eq!(stable_hash(&[&owners]), 11_598_578_158_202_069_126);
    }

    #[test]
    fn without_weight_there_is_no_table() {
        assert_eq!(owners(&shares(&[0, 0])), None);
        assert_eq!(owners(&[]), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 48,
            rng_seed: proptest::test_runner::RngSeed::Fixed(4),
            ..ProptestConfig::default()
        })]

        #[test]
        fn buckets_follow_the_weights(mut weights in prop::collection::vec(0..12u32, 1..60)) {
            weights[0] += 1;
            let owners = owners(&shares(&weights)).unwrap();
            let total: u32 = weights.iter().sum();
            for (index, weight) in weights.iter().enumerate() {
                let owned = owners.iter().filter(|owner| **owner == index).count() as f64;
                let due = BUCKETS as f64 * f64::from(*weight) / f64::from(total);
                prop_assert!((owned - due).abs() <= 1.5 + due / 100.0, "{owned} buckets where {due} are due");
                prop_assert!(*weight > 0 || owned == 0.0);
            }
        }

        #[test]
        fn a_new_node_moves_few_buckets_between_the_others(weights in prop::collection::vec(1..5u32, 2..20)) {
            let newcomer = weights.len() - 1;
            let (before, after) = (owners(&shares(&weights[..newcomer])).unwrap(), owners(&shares(&weights)).unwrap());
            let moved = before.iter().zip(&after).filter(|(old, new)| old != new && **new != newcomer).count();
            prop_assert!(moved < BUCKETS / 20, "{moved} buckets moved");
        }
    }
}
