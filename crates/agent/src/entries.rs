//! Remembers the entry nodes to which this node sends replies by the tunnel.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use moorlb_announce::Time;
use moorlb_net::NodeId;
use moorlb_net::health::{Hop, Seen};

/// How long after the last reply a node's health is still checked.
const EXPIRY: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Entries(BTreeMap<NodeId, Time>);

impl Entries {
    pub(crate) fn follow(&mut self, traffic: &BTreeMap<Hop, Seen>, now: Time) -> BTreeSet<NodeId> {
        self.0.extend(traffic.iter().filter(|(_, seen)| seen.replied).map(|(hop, _)| (hop.node, now + EXPIRY)));
        self.0.retain(|_, expiry| now < *expiry);
        self.0.keys().copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_counts_from_the_first_reply_until_long_after_the_last() {
        let mut entries = Entries::default();
        let mut count = |second, replied| {
            let traffic = [(Hop::by_tunnel(NodeId(16)), Seen { replied, opened: 1, ..Seen::default() })].into();
            entries.follow(&traffic, Duration::from_secs(second)).len()
        };
        assert_eq!([count(0, false), count(1, true), count(600, false), count(601, false)], [0, 1, 1, 0]);
    }
}
