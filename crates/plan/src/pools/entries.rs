//! The pools' entries, parsed and held against each other once for each change of a pool.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::LazyLock;

use ipnet::{IpNet, Ipv6Net};
use moorlb_api::names::NODES_POOL;
use moorlb_net::Family;

use super::bgp;
use crate::model::{Pool, Snapshot};
use crate::ranges::{self, Range};

/// Addresses that no host can be reached at.
static UNUSABLE: LazyLock<Vec<(Range, &str)>> = LazyLock::new(|| {
    let kinds = [
        ("0.0.0.0/8", "unspecified"),
        ("127.0.0.0/8", "loopback"),
        ("224.0.0.0/4", "multicast"),
        ("255.255.255.255", "broadcast"),
        ("::/80", "unspecified, loopback or IPv4-mapped"),
        ("fe80::/10", "link-local"),
        ("ff00::/8", "multicast"),
    ];
    kinds.into_iter().filter_map(|(text, kind)| Some((text.parse().ok()?, kind))).collect()
});

const SUFFIX_BITS: u128 = u64::MAX as u128;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Catalog(pub(super) BTreeMap<String, Entries>);

/// One pool's readable entries.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entries {
    /// In their order. Suffixes are here with the link's prefix, once that is known.
    pub ranges: Vec<Range>,
    /// The same, sorted and without overlaps.
    pub(super) merged: Vec<Range>,
    pub(crate) host_addresses: Vec<Range>,
    suffixes: Vec<Range>,
    pub(crate) within: Option<Range>,
    pub(crate) prefix: Option<Ipv6Net>,
    /// A pool with a fault hands out nothing. What it has handed out keeps working.
    pub fault: Option<Fault>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub reason: &'static str,
    pub message: String,
}

impl Catalog {
    pub fn of(snapshot: &Snapshot) -> Self {
        let mut by_seniority: Vec<_> = snapshot.pools.values().collect();
        by_seniority.sort_by_key(|pool| (!pool.is_settled(), pool.created, &pool.name));
        let mut catalog = Self::default();
        // By the start of each range of a valid pool: its end, and the pool.
        let mut taken = BTreeMap::new();
        for pool in by_seniority {
            let mut entries = Entries::read(pool);
            if entries.fault.is_none() && pool.name != NODES_POOL {
                entries.fault = catalog.overlap(pool, &entries, &taken);
                let valid = entries.merged.iter().filter(|_| entries.fault.is_none());
                taken.extend(valid.map(|range| ((range.family, range.first), (range.last, pool.name.as_str()))));
            }
            catalog.0.insert(pool.name.clone(), entries);
        }
        catalog
    }

    fn overlap(&self, pool: &Pool, entries: &Entries, taken: &BTreeMap<(Family, u128), (u128, &str)>) -> Option<Fault> {
        let field = if pool.spec.link_prefix.is_some() { "linkPrefix.suffixes" } else { "addresses" };
        entries.ranges.iter().enumerate().find_map(|(index, range)| {
            let (_, (last, senior)) = taken.range((range.family, 0)..=(range.family, range.last)).next_back()?;
            let senior = Some(*senior).filter(|_| *last >= range.first)?;
            let other = self.0.get(senior)?.ranges.iter().find(|other| other.overlaps(range))?;
            let message = format!(
                "spec.{field}[{index}]: {range} overlaps {other} of pool {senior}. Remove the overlap from one of them."
            );
            Some(Fault { reason: "Overlap", message })
        })
    }
}

impl Entries {
    fn read(pool: &Pool) -> Self {
        let spec = &pool.spec;
        let mut entries = Self::default();
        if pool.is_unreadable {
            let message = "It cannot be read, and `moorlb doctor` says why.".to_owned();
            entries.fault = Some(Fault { reason: "Unreadable", message });
        }
        entries.ranges =
            entries.parse("addresses", &spec.addresses, if pool.name == NODES_POOL { Ok } else { reachable });
        entries.host_addresses = entries.parse("hostAddresses", &spec.host_addresses, Ok);
        if let Some(link) = &spec.link_prefix {
            entries.suffixes = entries.parse("linkPrefix.suffixes", &link.suffixes, suffix);
            entries.within = entries.parse("linkPrefix.within", link.within.as_slice(), ipv6).pop();
            entries.prefix = pool.status.prefix.as_ref().and_then(|text| entries.admitted_prefix(text));
            let prefix = entries.prefix.map(|prefix| prefix.network().to_bits());
            let placed =
                |range: &Range| Some(Range { first: prefix? | range.first, last: prefix? | range.last, ..*range });
            entries.ranges.extend(entries.suffixes.iter().filter_map(placed));
        }
        entries.merged = ranges::merge(entries.ranges.iter().copied());
        if let Some(message) = bgp::fault(spec, &entries.ranges) {
            entries.fault.get_or_insert(Fault { reason: "InvalidAnnouncement", message });
        }
        entries
    }

    fn parse(&mut self, field: &str, texts: &[String], check: fn(Range) -> Result<Range, String>) -> Vec<Range> {
        let mut ranges = Vec::new();
        for (index, text) in texts.iter().enumerate() {
            match text.parse().and_then(check) {
                Ok(range) => ranges.push(range),
                Err(why) => {
                    let place = if field.ends_with('s') { format!("{field}[{index}]") } else { field.to_owned() };
                    let example =
                        if field.starts_with("linkPrefix") { "::100-::1ff" } else { "192.0.2.240-192.0.2.250" };
                    let message =
                        format!("spec.{place}: {why}. Write an address, a range such as {example}, or a CIDR.");
                    self.fault.get_or_insert(Fault { reason: "InvalidAddresses", message });
                }
            }
        }
        ranges
    }

    /// A link's prefix, if the pool may use it.
    pub(crate) fn admitted_prefix(&self, text: &str) -> Option<Ipv6Net> {
        let prefix = text.parse::<Ipv6Net>().ok().filter(|prefix| prefix.prefix_len() == 64)?.trunc();
        let range = reachable(IpNet::from(prefix).into()).ok()?;
        self.within.is_none_or(|within| within.overlaps(&range)).then_some(prefix)
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        let place = (Family::of(address), ranges::number(address));
        let after = self.merged.partition_point(|range| (range.family, range.first) <= place);
        self.merged[..after].last().is_some_and(|range| range.contains(address))
    }

    /// The address with the same suffix in the link's prefix, if the pool has that suffix.
    pub(crate) fn follow(&self, address: IpAddr) -> Option<IpAddr> {
        let IpAddr::V6(address) = address else { return None };
        let suffix = address.to_bits() & SUFFIX_BITS;
        let moved = Ipv6Addr::from_bits(self.prefix?.network().to_bits() | suffix).into();
        self.contains(moved).then_some(moved)
    }
}

/// Whether it is written as `::105` is, without a prefix. `::1` is the loopback address.
pub(crate) fn is_suffix(address: IpAddr) -> bool {
    address.is_ipv6() && !address.is_loopback() && ranges::number(address) <= SUFFIX_BITS
}

fn reachable(range: Range) -> Result<Range, String> {
    match UNUSABLE.iter().find(|(unusable, _)| range.overlaps(unusable)) {
        Some((_, kind)) => Err(format!("{range} includes {kind} addresses")),
        None => Ok(range),
    }
}

fn ipv6(range: Range) -> Result<Range, String> {
    if range.family == Family::V6 { Ok(range) } else { Err(format!("{range} is not IPv6")) }
}

fn suffix(range: Range) -> Result<Range, String> {
    if ipv6(range)?.last <= SUFFIX_BITS { Ok(range) } else { Err(format!("{range} has more than the last 64 bits")) }
}
