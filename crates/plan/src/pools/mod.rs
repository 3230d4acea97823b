//! Pools, checked: which are valid, what they contain and whom they admit.

pub(crate) mod bgp;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::IpAddr;

use moorlb_api::Labels;
use moorlb_api::names::NODES_POOL;
use moorlb_api::pool::{AddressPoolSpec, Announcement};
use moorlb_api::selector::any_matches;
use moorlb_net::Family;

use crate::model::{Assignment, Pool, Service, Snapshot};
use crate::ranges::{self, Range};

/// Addresses that no host can be reached at.
const UNUSABLE: [(&str, &str); 7] = [
    ("0.0.0.0/8", "unspecified"),
    ("127.0.0.0/8", "loopback"),
    ("224.0.0.0/4", "multicast"),
    ("255.255.255.255", "broadcast"),
    ("::/80", "unspecified, loopback or IPv4-mapped"),
    ("fe80::/10", "link-local"),
    ("ff00::/8", "multicast"),
];

pub struct Pools<'a>(BTreeMap<&'a str, CheckedPool<'a>>);

pub struct CheckedPool<'a> {
    pub name: &'a str,
    pub spec: &'a AddressPoolSpec,
    /// The readable entries, in their order.
    pub ranges: Vec<Range>,
    /// A pool with a fault hands out nothing. What it has handed out keeps working.
    pub fault: Option<Fault>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub reason: &'static str,
    pub message: String,
}

impl<'a> Pools<'a> {
    pub fn check(snapshot: &'a Snapshot) -> Self {
        let mut by_seniority: Vec<_> = snapshot.pools.values().collect();
        by_seniority.sort_by_key(|pool| (!pool.is_settled(), pool.created, &pool.name));
        let mut pools = Self(BTreeMap::new());
        for pool in by_seniority {
            let mut checked = CheckedPool::read(pool);
            if checked.fault.is_none() && checked.name != NODES_POOL {
                checked.fault = pools.usable().find_map(|senior| checked.overlap(senior));
            }
            pools.0.insert(&pool.name, checked);
        }
        pools
    }

    pub fn get(&self, name: &str) -> Option<&CheckedPool<'a>> {
        self.0.get(name)
    }

    pub fn all(&self) -> impl Iterator<Item = &CheckedPool<'a>> {
        self.0.values()
    }

    /// The valid pools of floating addresses.
    pub fn usable(&self) -> impl Iterator<Item = &CheckedPool<'a>> {
        self.all().filter(|pool| pool.fault.is_none() && pool.name != NODES_POOL)
    }

    pub fn containing(&self, address: IpAddr) -> Option<&CheckedPool<'a>> {
        self.usable().find(|pool| pool.contains(address))
    }

    /// The pool that governs an assignment: the one that has its addresses today, else the one that it names.
    pub fn home(&self, assignment: &Assignment) -> Option<&CheckedPool<'a>> {
        let named = self.get(&assignment.pool);
        named
            .filter(|pool| assignment.addresses.iter().any(|address| pool.contains(*address)))
            .or_else(|| assignment.addresses.iter().find_map(|address| self.containing(*address)))
            .or(named)
    }

    /// The spec to announce an assignment by. After its pool is deleted, that is the defaults of the recorded kinds.
    pub fn spec_for(&self, assignment: &Assignment) -> Cow<'a, AddressPoolSpec> {
        if let Some(pool) = self.home(assignment) {
            return Cow::Borrowed(pool.spec);
        }
        let announcement = Announcement {
            l2: assignment.l2.then(Default::default),
            bgp: assignment.bgp.then(Default::default),
            none: (!assignment.l2 && !assignment.bgp).then(Default::default),
        };
        Cow::Owned(AddressPoolSpec { announce: vec![announcement], ..AddressPoolSpec::default() })
    }
}

impl<'a> CheckedPool<'a> {
    fn read(pool: &'a Pool) -> Self {
        let mut checked = Self { name: &pool.name, spec: &pool.spec, ranges: Vec::new(), fault: None };
        if pool.is_unreadable {
            let message = "It cannot be read, and `moorlb doctor` says why.".to_owned();
            checked.fault = Some(Fault { reason: "Unreadable", message });
        }
        for (index, entry) in pool.spec.addresses.iter().enumerate() {
            match entry.parse().and_then(|range| if pool.name == NODES_POOL { Ok(range) } else { reachable(range) }) {
                Ok(range) => checked.ranges.push(range),
                Err(why) => {
                    let message = format!(
                        "spec.addresses[{index}]: {why}. Write an address, a range such as 192.0.2.240-192.0.2.250, \
                         or a CIDR."
                    );
                    checked.fault.get_or_insert(Fault { reason: "InvalidAddresses", message });
                }
            }
        }
        if let Some(message) = bgp::fault(&pool.spec, &checked.ranges) {
            checked.fault.get_or_insert(Fault { reason: "InvalidAnnouncement", message });
        }
        checked
    }

    fn overlap(&self, senior: &Self) -> Option<Fault> {
        self.ranges.iter().enumerate().find_map(|(index, range)| {
            let other = senior.ranges.iter().find(|other| other.overlaps(range))?;
            let message = format!(
                "spec.addresses[{index}]: {range} overlaps {other} of pool {}. Remove the overlap from one of them.",
                senior.name
            );
            Some(Fault { reason: "Overlap", message })
        })
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.ranges.iter().any(|range| range.contains(address))
    }

    pub fn offers(&self, family: Family) -> bool {
        self.ranges.iter().any(|range| range.family == family)
    }

    /// Whether the pool passes over one of its addresses. In IPv6 the first address of a /64 is the routers' anycast.
    pub fn skips(&self, address: IpAddr) -> bool {
        match address {
            IpAddr::V4(address) => self.spec.skip_end_addresses && matches!(address.octets()[3], 0 | 255),
            IpAddr::V6(address) => address.to_bits() as u64 == 0,
        }
    }

    /// How many addresses of a family it can hand out, counted without visiting them.
    pub fn size(&self, family: Family) -> u128 {
        let merged = ranges::merge(self.ranges.iter().copied().filter(|range| range.family == family));
        let size = |Range { first, last, .. }: Range| {
            let ending_in = |modulus: u128, rest: u128| {
                let up_to = |end: u128| end / modulus + u128::from(end % modulus >= rest);
                up_to(last) - first.checked_sub(1).map_or(0, up_to)
            };
            let skipped = match family {
                Family::V4 if self.spec.skip_end_addresses => ending_in(256, 0) + ending_in(256, 255),
                Family::V4 => 0,
                Family::V6 => ending_in(1 << 64, 0),
            };
            (last - first).saturating_add(1) - skipped
        };
        merged.into_iter().map(size).fold(0, u128::saturating_add)
    }

    pub fn is_selective(&self) -> bool {
        let spec = self.spec;
        !(spec.namespaces.is_empty() && spec.namespace_selectors.is_empty() && spec.service_selectors.is_empty())
    }

    /// Why the Service cannot have an address from this pool, as the end of a sentence about the pool.
    pub fn refusal(&self, service: &Service, snapshot: &Snapshot) -> Option<String> {
        let (spec, namespace) = (self.spec, service.key.namespace());
        let no_labels = Labels::new();
        let labels = snapshot.namespaces.get(namespace).unwrap_or(&no_labels);
        let admits_namespace = (spec.namespaces.is_empty() && spec.namespace_selectors.is_empty())
            || spec.namespaces.iter().any(|name| name.trim() == namespace)
            || spec.namespace_selectors.iter().any(|selector| selector.matches(labels));
        if let Some(fault) = &self.fault {
            Some(format!("is invalid: {}", fault.message))
        } else if !admits_namespace {
            Some(format!("does not admit namespace {namespace}. Add it to the pool's spec.namespaces."))
        } else if !any_matches(&spec.service_selectors, &service.labels) {
            Some("does not admit the Service's labels. Make them match the pool's spec.serviceSelectors.".to_owned())
        } else {
            None
        }
    }
}

fn reachable(range: Range) -> Result<Range, String> {
    match UNUSABLE.iter().find(|(text, _)| text.parse().is_ok_and(|unusable| range.overlaps(&unusable))) {
        Some((_, kind)) => Err(format!("{range} includes {kind} addresses")),
        None => Ok(range),
    }
}

pub fn announces_l2(spec: &AddressPoolSpec) -> bool {
    spec.announce.is_empty() || spec.announce.iter().any(|entry| entry.l2.is_some())
}

pub fn announces_bgp(spec: &AddressPoolSpec) -> bool {
    spec.announce.iter().any(|entry| entry.bgp.is_some())
}
