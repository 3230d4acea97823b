//! Works out what the maps should hold, within their bounds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ipnet::IpNet;
use moorlb_net::{Entrance, Frontend, Protocol, Share, Spread, Steering, Way, mix, stable_hash};

use super::layout::{self, FrontendKey, FrontendValue, GENERATIONS, MEMBERS, RELAY, RangeKey, Table, is_table};
use super::maglev;

/// The last of a frontend's choices is not an earlier one, but [`others`].
const STAND_IN: usize = GENERATIONS - 1;

/// Why a frontend is left to the deliver stage although the plan steers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shortfall {
    /// There is no room for the frontend, its table or its source ranges.
    Full,
    /// Its pods are on more nodes than a table can name.
    TooManyNodes,
    /// The node's own UDP flows cannot be told apart, because a link has no egress hook.
    NoEgressHook,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Bounds {
    pub(super) frontends: usize,
    pub(super) tables: usize,
    pub(super) ranges: usize,
    pub(super) counters: usize,
    pub(super) egress_hook: bool,
}

#[derive(Debug, Default)]
pub(super) struct Image {
    pub(super) frontends: BTreeMap<FrontendKey, FrontendValue>,
    /// With the shares to build it from, unless it is an earlier table that the kernel has already.
    pub(super) tables: BTreeMap<u64, Option<Arc<[Share]>>>,
    pub(super) ranges: BTreeMap<RangeKey, u8>,
    pub(super) counters: BTreeSet<u64>,
    pub(super) shortfalls: BTreeMap<Frontend, Shortfall>,
}

impl Image {
    /// When room is short, frontends that are already there come first, and the oldest earlier tables go first.
    pub(super) fn new(steering: &Steering, present: &BTreeMap<FrontendKey, FrontendValue>, bounds: Bounds) -> Self {
        let (mut image, mut stand_ins) = (Self::default(), BTreeMap::new());
        let (incumbents, newcomers): (Vec<_>, Vec<_>) =
            steering.frontends.iter().partition(|(frontend, _)| present.contains_key(&FrontendKey::from(*frontend)));
        for (frontend, spread) in incumbents.into_iter().chain(newcomers) {
            if image.frontends.len() == bounds.frontends {
                image.shortfalls.insert(*frontend, Shortfall::Full);
                continue;
            }
            let (choice, ranges) = image.admit(frontend, spread, bounds).unwrap_or_else(|shortfall| {
                image.shortfalls.insert(*frontend, shortfall);
                (RELAY.into(), 0)
            });
            if image.counters.len() < bounds.counters {
                image.counters.insert(spread.counter);
            }
            let key = FrontendKey::from(frontend);
            let mut choices = succeed(choice, present.get(&key).map_or(&[], |value| &value.choices[..STAND_IN]));
            if let Some(others) = others(frontend, spread).filter(|_| choice != u64::from(RELAY)) {
                choices[STAND_IN] = choice_for(&others);
                stand_ins.insert(choices[STAND_IN], others);
            }
            image
                .frontends
                .insert(key, FrontendValue { choices, service: spread.counter, ranges, flags: flags(spread) });
        }
        for age in 1..GENERATIONS {
            for choice in image.frontends.values_mut().map(|value| &mut value.choices[age]) {
                if is_table(*choice) && !image.tables.contains_key(choice) {
                    if image.tables.len() < bounds.tables {
                        image.tables.insert(*choice, stand_ins.remove(choice));
                    } else {
                        *choice = 0;
                    }
                }
            }
        }
        image
    }

    /// Makes room for a frontend's table and source ranges, and returns their keys.
    fn admit(&mut self, frontend: &Frontend, spread: &Spread, bounds: Bounds) -> Result<(u64, u32), Shortfall> {
        if spread.shares.iter().all(|share| share.weight == 0) {
            return Ok((0, 0));
        }
        if spread.shares.len() > MEMBERS && members(&spread.shares).len() > MEMBERS {
            return Err(Shortfall::TooManyNodes);
        }
        let hands_over = spread.shares.iter().any(|share| share.way == Way::HandOver);
        if hands_over && needs_egress_hook(frontend, spread) && !bounds.egress_hook {
            return Err(Shortfall::NoEgressHook);
        }
        let ranges = spread.allowed.as_deref().map_or(Ok(0), |allowed| self.admit_ranges(allowed, bounds))?;
        let choice = choice_for(&spread.shares);
        if is_table(choice) {
            if self.tables.len() == bounds.tables && !self.tables.contains_key(&choice) {
                return Err(Shortfall::Full);
            }
            self.tables.insert(choice, Some(spread.shares.clone()));
        }
        Ok((choice, ranges))
    }

    fn admit_ranges(&mut self, allowed: &[IpNet], bounds: Bounds) -> Result<u32, Shortfall> {
        let hash = allowed
            .iter()
            .map(|range| RangeKey::new(0, range))
            .fold(0, |hash, range| mix(hash ^ stable_hash(&[&range.address, &range.bits.to_le_bytes()])));
        let ranges = hash as u32 | 1;
        let known = allowed.first().is_some_and(|range| self.ranges.contains_key(&RangeKey::new(ranges, range)));
        if !known && self.ranges.len() + allowed.len() > bounds.ranges {
            return Err(Shortfall::Full);
        }
        self.ranges.extend(allowed.iter().map(|range| (RangeKey::new(ranges, range), 1)));
        Ok(ranges)
    }
}

pub(super) fn needs_egress_hook(frontend: &Frontend, spread: &Spread) -> bool {
    frontend.port.protocol == Protocol::Udp && spread.entrance == Entrance::ThisNode
}

/// The table for shares that [`Image::new`] has admitted.
pub(super) fn table(shares: &[Share]) -> Table {
    let members = members(shares);
    let indexes: Vec<_> = shares.iter().map(|share| members.partition_point(|member| *member < place(share))).collect();
    let mut table = Table { members: [0; _], buckets: [0; _], zero: [0; _] };
    table.members.iter_mut().zip(&members).for_each(|(slot, member)| *slot = *member);
    for (bucket, owner) in table.buckets.iter_mut().zip(maglev::owners(shares).unwrap_or_default()) {
        *bucket = indexes[owner] as u8;
    }
    table
}

fn place(share: &Share) -> u32 {
    match share.way {
        Way::Here => layout::HERE,
        Way::HandOver => share.node.0,
        Way::Relay => RELAY,
    }
}

fn members(shares: &[Share]) -> Vec<u32> {
    let mut members: Vec<_> = shares.iter().map(place).collect();
    members.sort_unstable();
    members.dedup();
    members
}

/// The shares that the other nodes use while this one is away. It may never have seen them, having been down or cut off.
fn others(frontend: &Frontend, spread: &Spread) -> Option<Arc<[Share]>> {
    let has = |way| spread.shares.iter().any(|share| share.way == way && share.weight > 0);
    let can_move = spread.entrance == Entrance::Floating && frontend.port.protocol == Protocol::Tcp;
    (can_move && has(Way::Here) && has(Way::HandOver))
        .then(|| spread.shares.iter().copied().filter(|share| share.way != Way::Here).collect())
}

/// The only member, or else the key of a table.
fn choice_for(shares: &[Share]) -> u64 {
    let mut places = shares.iter().map(place);
    let first = places.next().unwrap_or_default();
    if places.all(|other| other == first) { first.into() } else { table_key(shares) }
}

/// Named by content, so Services with the same shares share a table, and so does the next agent.
fn table_key(shares: &[Share]) -> u64 {
    let gcd = |mut a: u32, mut b: u32| {
        while b != 0 {
            (a, b) = (b, a % b);
        }
        a
    };
    let unit = shares.iter().map(|share| share.weight).fold(0, gcd).max(1);
    let parts = shares.iter().flat_map(|share| [share.node.0, share.weight / unit, place(share)]);
    parts.fold(0, |hash, part| mix(hash ^ u64::from(part))) | 1 << 63
}

/// `choice`, then the earlier choices that could own a connection. The stand-in's place is left empty.
fn succeed(choice: u64, earlier: &[u64]) -> [u64; GENERATIONS] {
    let earlier = earlier.iter().copied().filter(|old| ![0, RELAY.into(), choice].contains(old));
    let mut choices = std::iter::once(choice).chain(earlier).take(STAND_IN);
    std::array::from_fn(|_| choices.next().unwrap_or(0))
}

fn flags(spread: &Spread) -> u32 {
    let flags = [
        (spread.affinity, layout::AFFINITY),
        (spread.entrance == Entrance::Floating, layout::FLOATING),
        (spread.entrance == Entrance::ThisNode, layout::OWN),
        (spread.serves, layout::SERVES),
        (spread.relays, layout::RELAYS),
    ];
    flags.into_iter().filter(|(set, _)| *set).map(|(_, flag)| flag).sum()
}

#[cfg(test)]
mod tests {
    use moorlb_net::{NodeId, Port};

    use super::*;

    const ROOMY: Bounds = Bounds { frontends: 9999, tables: 9999, ranges: 9999, counters: 9999, egress_hook: true };

    fn frontend(number: u16) -> Frontend {
        Frontend { address: [192, 0, 2, 1].into(), port: Port { protocol: Protocol::Udp, number } }
    }

    fn steering(services: impl IntoIterator<Item = (u16, Vec<u32>)>) -> Steering {
        let spread = |(port, weights): (u16, Vec<u32>)| {
            let shares =
                (100..).zip(weights).map(|(node, weight)| Share { node: NodeId(node), weight, way: Way::HandOver });
            let spread = Spread {
                counter: port.into(),
                entrance: Entrance::ThisNode,
                shares: shares.collect(),
                affinity: false,
                serves: false,
                relays: true,
                allowed: None,
            };
            (frontend(port), spread)
        };
        Steering { frontends: services.into_iter().map(spread).collect(), ..Steering::default() }
    }

    #[test]
    fn services_with_proportional_weights_share_one_table() {
        let services = (1..=5000).map(|port| (port, vec![u32::from(port), 2 * u32::from(port)]));
        let image = Image::new(&steering(services), &BTreeMap::new(), ROOMY);
        assert_eq!((image.frontends.len(), image.tables.len()), (5000, 1));
    }

    #[test]
    fn when_tables_are_short_history_goes_first_and_then_newcomers() {
        let bounds = Bounds { tables: 2, ..ROOMY };
        let first = Image::new(&steering([(9, vec![1, 1])]), &BTreeMap::new(), bounds);
        let second = Image::new(&steering([(9, vec![1, 2])]), &first.frontends, bounds);
        let earlier = |image: &Image| image.frontends[&FrontendKey::from(&frontend(9))].choices[1];
        assert!(first.tables.contains_key(&earlier(&second)));

        let crowd = steering([(1, vec![1, 3]), (2, vec![1, 4]), (9, vec![1, 2])]);
        let third = Image::new(&crowd, &second.frontends, bounds);
        assert_eq!((third.tables.len(), earlier(&third)), (2, 0));
        assert_eq!(third.shortfalls, BTreeMap::from([(frontend(2), Shortfall::Full)]));
        assert_eq!(third.frontends[&FrontendKey::from(&frontend(2))].choices[0], u64::from(RELAY));
    }

    #[test]
    fn each_bound_is_reported() {
        let shortfall = |steering: &Steering, bounds| {
            Image::new(steering, &BTreeMap::new(), bounds).shortfalls.into_values().next()
        };
        let mut one = steering([(1, vec![1; MEMBERS])]);
        assert_eq!(shortfall(&one, ROOMY), None);
        assert_eq!(shortfall(&one, Bounds { frontends: 0, ..ROOMY }), Some(Shortfall::Full));
        assert_eq!(shortfall(&one, Bounds { egress_hook: false, ..ROOMY }), Some(Shortfall::NoEgressHook));
        assert_eq!(shortfall(&steering([(1, vec![1; MEMBERS + 1])]), ROOMY), Some(Shortfall::TooManyNodes));
        one.frontends.get_mut(&frontend(1)).unwrap().allowed = Some(["10.0.0.0/8".parse().unwrap()].into());
        assert_eq!(shortfall(&one, Bounds { ranges: 0, ..ROOMY }), Some(Shortfall::Full));
    }
}
