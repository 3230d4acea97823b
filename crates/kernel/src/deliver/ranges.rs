//! Source ranges as prefixes that admit or deny, of which the longest match counts.

use std::iter;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use moorlb_net::Family;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Prefix {
    pub(super) address: IpAddr,
    pub(super) length: u32,
    pub(super) admits: bool,
}

/// The first and the last address.
type Interval = (u128, u128);

/// Lists the admitted addresses or the denied ones, whichever takes fewer prefixes. `/0` stands for the others.
pub(super) fn prefixes(allowed: &[IpNet], family: Family) -> Vec<Prefix> {
    let admitted = merged(allowed, family);
    let listing = |intervals: Vec<Interval>, admits| {
        let blocks = intervals.into_iter().flat_map(blocks);
        blocks.map(move |(first, bits)| Prefix {
            address: address(family, first),
            length: width(family) - bits,
            admits,
        })
    };
    let denying = listing(gaps(&admitted, family), false);
    let admitting: Vec<_> = listing(admitted, true).collect();
    let denying: Vec<_> = denying.take(admitting.len()).collect();
    let admits_others = denying.len() < admitting.len();
    let mut prefixes = if admits_others { denying } else { admitting };
    prefixes.push(Prefix { address: address(family, 0), length: 0, admits: admits_others });
    prefixes
}

pub(super) fn width(family: Family) -> u32 {
    if family == Family::V4 { Ipv4Addr::BITS } else { Ipv6Addr::BITS }
}

pub(super) fn netmask(family: Family, length: u32) -> IpAddr {
    address(family, !ones(width(family) - length))
}

fn merged(allowed: &[IpNet], family: Family) -> Vec<Interval> {
    let of_family = allowed.iter().filter(|range| Family::of(range.addr()) == family);
    let mut intervals: Vec<_> = of_family.map(|range| (value(range.network()), value(range.broadcast()))).collect();
    intervals.sort_unstable();
    let mut merged: Vec<Interval> = Vec::new();
    for (first, last) in intervals {
        match merged.last_mut() {
            Some((_, end)) if first <= end.saturating_add(1) => *end = last.max(*end),
            _ => merged.push((first, last)),
        }
    }
    merged
}

fn gaps(intervals: &[Interval], family: Family) -> Vec<Interval> {
    let firsts = iter::once(Some(0)).chain(intervals.iter().map(|(_, last)| last.checked_add(1)));
    let lasts = intervals.iter().map(|(first, _)| first.checked_sub(1)).chain([Some(ones(width(family)))]);
    firsts.zip(lasts).filter_map(|(first, last)| first.zip(last)).filter(|(first, last)| first <= last).collect()
}

/// The fewest aligned blocks that make up an interval, each as its first address and its number of host bits.
fn blocks((first, last): Interval) -> impl Iterator<Item = (u128, u32)> {
    let block_at = move |start: u128| {
        let fitting = (last - start).checked_add(1).map_or(u128::BITS, u128::ilog2);
        (start, fitting.min(start.trailing_zeros()))
    };
    iter::successors(Some(block_at(first)), move |(start, bits)| {
        let end = start | ones(*bits);
        (end < last).then(|| block_at(end + 1))
    })
}

fn ones(bits: u32) -> u128 {
    u128::MAX.checked_shr(u128::BITS - bits).unwrap_or(0)
}

fn value(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

fn address(family: Family, value: u128) -> IpAddr {
    if family == Family::V4 { Ipv4Addr::from_bits(value as u32).into() } else { Ipv6Addr::from_bits(value).into() }
}

#[cfg(test)]
mod tests {
    use moorlb_net::mix;

    use super::*;

    fn network(prefix: &Prefix) -> IpNet {
        IpNet::new(prefix.address, prefix.length as u8).unwrap()
    }

    #[test]
    fn the_longest_match_admits_whom_the_ranges_admit() {
        for (seed, family) in (0..400_u64).flat_map(|seed| Family::BOTH.map(|family| (seed, family))) {
            let range = |index| {
                let random = mix(seed * 100 + index);
                let first = address(family, u128::from(random >> 58) << (width(family) - 6));
                IpNet::new(first, [0, 1, 2, 2, 3, 3, 4, 6, 32][random as usize % 9]).unwrap().trunc()
            };
            let allowed: Vec<_> = (0..seed % 7).map(range).collect();
            let prefixes = prefixes(&allowed, family);
            assert!(prefixes.len() <= allowed.len() + 1, "{allowed:?}");
            let edges = (0..64).map(|block: u128| block << (width(family) - 6));
            for client in edges.flat_map(|edge| [edge.wrapping_sub(1), edge, edge + 1]) {
                let client = address(family, client);
                let matching = prefixes.iter().filter(|prefix| network(prefix).contains(&client));
                let admits = matching.max_by_key(|prefix| prefix.length).unwrap().admits;
                assert_eq!(admits, allowed.iter().any(|range| range.contains(&client)), "{client} in {allowed:?}");
            }
        }
    }

    #[test]
    fn a_deny_list_costs_what_it_denies() {
        for family in Family::BOTH {
            let denied: Vec<_> = (1..=100).map(|index| index * 40_000_001).map(|host| (host, host)).collect();
            let blocks = gaps(&denied, family).into_iter().flat_map(blocks);
            let range = |(first, bits)| IpNet::new(address(family, first), (width(family) - bits) as u8).unwrap();
            let allowed: Vec<_> = blocks.map(range).collect();
            assert!(allowed.len() > 2000);
            assert_eq!(prefixes(&allowed, family).len(), 101);
        }
    }
}
