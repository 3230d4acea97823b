//! Addresses, ranges and CIDRs as people type them, and arithmetic on them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};
use moorlb_net::Family;

use crate::text::quote;

/// Consecutive addresses of one family, both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Range {
    pub family: Family,
    pub first: u128,
    pub last: u128,
}

impl Range {
    pub fn contains(&self, address: IpAddr) -> bool {
        self.family == Family::of(address) && (self.first..=self.last).contains(&number(address))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.family == other.family && self.first <= other.last && other.first <= self.last
    }

    /// The fewest CIDRs that cover exactly this range.
    pub fn networks(&self) -> Vec<IpNet> {
        match self.family {
            Family::V4 => IpSubnets::from(Ipv4Subnets::new(v4(self.first), v4(self.last), 0)).collect(),
            Family::V6 => IpSubnets::from(Ipv6Subnets::new(self.first.into(), self.last.into(), 0)).collect(),
        }
    }
}

pub fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

pub fn address(family: Family, number: u128) -> IpAddr {
    match family {
        Family::V4 => v4(number).into(),
        Family::V6 => Ipv6Addr::from_bits(number).into(),
    }
}

fn v4(number: u128) -> Ipv4Addr {
    Ipv4Addr::from_bits(number as u32)
}

/// The same addresses, sorted and without overlaps.
pub fn merge(ranges: impl IntoIterator<Item = Range>) -> Vec<Range> {
    let mut sorted: Vec<_> = ranges.into_iter().collect();
    sorted.sort();
    sorted.dedup_by(|next, kept| {
        let touches = kept.family == next.family && next.first <= kept.last.saturating_add(1);
        if touches {
            kept.last = kept.last.max(next.last);
        }
        touches
    });
    sorted
}

/// Every address of both families that is in none of `ranges`.
pub fn complement(ranges: &[Range]) -> Vec<Range> {
    let merged = merge(ranges.iter().copied());
    let mut gaps = Vec::new();
    for (family, end) in [(Family::V4, u32::MAX.into()), (Family::V6, u128::MAX)] {
        let mut next = Some(0);
        for range in merged.iter().filter(|range| range.family == family) {
            if let Some(first) = next.filter(|first| *first < range.first) {
                gaps.push(Range { family, first, last: range.first - 1 });
            }
            next = (range.last < end).then(|| range.last + 1);
        }
        gaps.extend(next.map(|first| Range { family, first, last: end }));
    }
    gaps
}

pub fn parse_address(text: &str) -> Result<IpAddr, String> {
    let text = text.trim();
    text.parse().map_err(|_| format!("{} is not an IP address", quote(text)))
}

/// A number from the API as the type that the protocol has for it.
pub(crate) fn bounded<T: TryFrom<i64>>(
    field: &str,
    value: Option<i64>,
    least: i64,
    most: i64,
) -> Result<Option<T>, String> {
    let convert = |value| T::try_from(value).ok().filter(|_| (least..=most).contains(&value));
    value
        .map(|value| convert(value).ok_or_else(|| format!("{field}: {value} is not between {least} and {most}")))
        .transpose()
}

impl From<IpNet> for Range {
    fn from(network: IpNet) -> Self {
        Self { family: Family::of(network.addr()), first: number(network.network()), last: number(network.broadcast()) }
    }
}

impl FromStr for Range {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some((base, length)) = text.split_once('/') {
            let base = parse_address(base)?;
            let network = length.trim().parse().ok().and_then(|length| IpNet::new(base, length).ok());
            return network.map(Self::from).ok_or_else(|| format!("{} has no valid prefix length", quote(text)));
        }
        // Word processors and wikis turn a hyphen into a dash.
        let (first, last) = text.split_once(['-', '–', '—']).unwrap_or((text, text));
        let (first, last) = (parse_address(first)?, parse_address(last)?);
        if Family::of(first) != Family::of(last) {
            return Err(format!("{} mixes IPv4 and IPv6", quote(text)));
        }
        if first > last {
            return Err(format!("{} ends before it begins", quote(text)));
        }
        Ok(Self { family: Family::of(first), first: number(first), last: number(last) })
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.networks()[..] {
            _ if self.first == self.last => write!(f, "{}", address(self.family, self.first)),
            [network] => write!(f, "{network}"),
            _ => write!(f, "{}-{}", address(self.family, self.first), address(self.family, self.last)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::join;

    fn ranges(texts: &[&str]) -> Vec<Range> {
        texts.iter().map(|text| text.parse().unwrap()).collect()
    }

    #[test]
    fn entries_read_as_people_type_them() {
        let typed = [" 192.0.2.240 - 192.0.2.250 ", "192.0.2.77 / 24", "2001:DB8::5/120", "192.0.2.9", "::1–::3"];
        assert_eq!(join(ranges(&typed)), "192.0.2.240-192.0.2.250, 192.0.2.0/24, 2001:db8::/120, 192.0.2.9, ::1-::3");
    }

    #[test]
    fn bad_entries_say_what_is_wrong() {
        let cases = [
            ("192.0.2.9-192.0.2.1", "ends before it begins"),
            ("192.0.2.1-::1", "mixes IPv4 and IPv6"),
            ("192.0.2.0/33", "no valid prefix length"),
            ("192.0.2.240-250", "\"250\" is not an IP address"),
            ("192.0.2.010", "is not an IP address"),
            ("", "is not an IP address"),
        ];
        for (text, expected) in cases {
            let error = text.parse::<Range>().unwrap_err();
            assert!(error.contains(expected), "{text}: {error}");
        }
    }

    #[test]
    fn merging_joins_overlaps_and_neighbours_within_a_family() {
        let merged = merge(ranges(&["::/0", "10.0.1.0/24", "10.0.0.0/24", "10.0.0.7", "10.9.0.0/16", "::5"]));
        assert_eq!(join(merged), "10.0.0.0/23, 10.9.0.0/16, ::/0");
    }

    #[test]
    fn the_complement_covers_both_families() {
        assert_eq!(join(complement(&ranges(&["0.0.0.0/2", "128.0.0.0/1"]))), "64.0.0.0/2, ::/0");
        assert_eq!(join(complement(&ranges(&["::/0"]))), "0.0.0.0/0");
    }
}
