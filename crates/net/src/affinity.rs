//! Which pod a new client gets under session affinity. nftables and eBPF choose alike, on every node.

use std::net::IpAddr;

use crate::{mix, stable_hash};

/// A client's bucket is what nftables computes as `jhash ip saddr mod BUCKETS seed BUCKET_SEED`.
pub const BUCKETS: u32 = 256;
/// Fixed, so that every node and release puts a client in the same bucket.
pub const BUCKET_SEED: u32 = 0x6d6f_6f72;

/// The top byte of every [`priority`].
pub const POD_PRIORITY: u32 = 0x4e00_0000;

/// For each bucket, the position of its pod among `pods`. Empty if there is no pod.
///
/// This is rendezvous hashing, so the pod that wins among all also wins in any list that has it.
pub fn buckets(pods: impl Iterator<Item = IpAddr>) -> Vec<usize> {
    let hashes: Vec<_> = pods.map(hash).collect();
    let winner = |bucket: u32| (0..hashes.len()).max_by_key(|position| mix(hashes[*position] ^ u64::from(bucket)));
    (0..BUCKETS).filter_map(winner).collect()
}

/// The packet priority by which eBPF asks nftables for this very pod. Two pods can have the same.
pub fn priority(pod: IpAddr) -> u32 {
    POD_PRIORITY | (hash(pod) as u32 >> 8)
}

fn hash(pod: IpAddr) -> u64 {
    stable_hash(&[pod.to_string().as_bytes()])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leaving_pod_moves_only_its_own_clients() {
        let pods = |count| (1..=count).map(|host| IpAddr::from([10, 0, 0, host]));
        let (before, after) = (buckets(pods(5)), buckets(pods(4)));
        assert!(before.iter().zip(&after).all(|(before, after)| before == after || *before == 4));
        for pod in 0..5 {
            let share = before.iter().filter(|chosen| **chosen == pod).count();
            assert!((30..=75).contains(&share), "pod {pod} has {share} of 256 buckets");
        }
    }
}
