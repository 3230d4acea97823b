//! The tables that take a bucket to a node. Each is named by its content, so Services and agents share them.

use std::sync::Arc;

use moorlb_net::rules::{Path, Pod, Share};
use moorlb_net::{NodeId, affinity, mix};

use super::layout::{LOCAL, MEMBERS, NAT, Table, is_table};
use super::maglev;

/// One way to place flows: in one place, or by a table.
#[derive(Clone, Debug)]
pub(super) struct Choice {
    /// As a frontend holds it.
    pub(super) key: u64,
    /// Sorted.
    members: Vec<u32>,
    source: Source,
}

#[derive(Clone, Debug)]
enum Source {
    Maglev(Arc<[Share]>),
    /// The place of each affinity bucket's pod.
    Pods(Vec<u32>),
}

impl Choice {
    pub(super) fn maglev(shares: Arc<[Share]>) -> Self {
        let unit = shares.iter().map(|share| share.weight).fold(0, gcd).max(1);
        let parts = shares.iter().flat_map(|share| [share.node.0, share.weight / unit, place_of(share)]);
        Self::new(hash(parts) | 1 << 63, shares.iter().map(place_of).collect(), Source::Maglev(Arc::clone(&shares)))
    }

    /// The nodes of `shares` are members too, so that they keep their UDP flows.
    pub(super) fn by_pod(pods: &[Pod], shares: &[Share]) -> Self {
        let winners = affinity::buckets(pods.iter().map(|pod| pod.address));
        let places: Vec<_> = winners.into_iter().map(|winner| place(pods[winner].node, pods[winner].path)).collect();
        let members: Vec<_> = shares.iter().map(place_of).chain(places.iter().copied()).collect();
        Self::new(hash(members.iter().copied()) >> 2 | 1 << 62, members, Source::Pods(places))
    }

    fn new(table_key: u64, mut members: Vec<u32>, source: Source) -> Self {
        members.sort_unstable();
        members.dedup();
        members.shrink_to_fit();
        let key = match members[..] {
            [] => 0,
            [only] => only.into(),
            _ => table_key,
        };
        Self { key, members, source }
    }

    pub(super) fn needs_table(&self) -> bool {
        is_table(self.key)
    }

    /// The plan keeps to this bound.
    pub(super) fn fits_a_table(&self) -> bool {
        self.members.len() <= MEMBERS
    }

    pub(super) fn table(&self) -> Table {
        let index = |place: u32| self.members.partition_point(|member| *member < place) as u8;
        let indexes: Vec<_> = match &self.source {
            Source::Maglev(shares) => {
                let owners = maglev::owners(shares).unwrap_or_default();
                owners.into_iter().map(|owner| index(place_of(&shares[owner]))).collect()
            }
            Source::Pods(places) => places.iter().copied().map(index).collect(),
        };
        let mut table = Table { members: [0; _], buckets: [0; _], zero: [0; _] };
        table.members.iter_mut().zip(&self.members).for_each(|(slot, member)| *slot = *member);
        table.buckets.iter_mut().zip(indexes.iter().cycle()).for_each(|(slot, index)| *slot = *index);
        table
    }
}

/// Where the program sends a flow for `node`.
pub(super) fn place(node: NodeId, path: Path) -> u32 {
    match path {
        Path::Local => LOCAL,
        Path::Direct => node.0,
        Path::Tunnel => node.by_tunnel().0,
        Path::Nat => NAT,
    }
}

pub(super) fn hash(parts: impl Iterator<Item = u32>) -> u64 {
    parts.fold(0, |hash, part| mix(hash ^ u64::from(part)))
}

fn place_of(share: &Share) -> u32 {
    place(share.node, share.path)
}

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}
