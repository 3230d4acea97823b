//! The 32-bit numbers by which one lookup leads to the next.
//!
//! | number | bits |
//! |---|---|
//! | a group | its id, then six zeros |
//! | a list of backends | its group, with a [`Side`] and a picker in those six |
//! | a backend, a Service, a range list | a tag byte, then its id |
//! | a pod | its id |
//!
//! An id is a 24-bit hash of what it stands for, so a new agent finds the same ones, except where two collided.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::net::IpAddr;

use moorlb_net::rules::ServiceId;
use moorlb_net::{mix, stable_hash};

pub(super) const TAG_BITS: u32 = 0xff00_0000;
pub(super) const BACKEND_TAG: u32 = 0x4f00_0000;
pub(super) const SERVICE_TAG: u32 = 0x5000_0000;
const RANGES_TAG: u32 = 0x5100_0000;

pub(super) const SIDE_BITS: u32 = 0x30;
/// A list is drawn from by a power of two, whose exponent is here, or [`BY_CLIENT`].
pub(super) const PICKER_BITS: u32 = 0x0f;
pub(super) const BY_CLIENT: u32 = 0x0f;

pub(super) const ADMITTED: u32 = 1;
pub(super) const DENIED: u32 = 2;

/// One of a group's three lists of backends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Inside,
    Outside,
    Steered,
}

impl Side {
    pub(super) const ALL: [Self; 3] = [Self::Inside, Self::Outside, Self::Steered];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Inside => "inside",
            Self::Outside => "outside",
            Self::Steered => "steered",
        }
    }

    pub(super) fn bits(self) -> u32 {
        (self as u32) << SIDE_BITS.trailing_zeros()
    }
}

/// A number as nft writes a packet's priority.
#[derive(Clone, Copy)]
pub(super) struct Class(pub(super) u32);

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}:{:x}", self.0 >> 16, self.0 & 0xffff)
    }
}

/// A part of one Service that has a number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Part {
    Service,
    Group(usize),
    /// By a hash of the ranges. A packet that meets their change then finds no answer, and never half of each.
    Ranges(u64),
    Backend(IpAddr, Option<u16>),
    Pod(IpAddr),
}

impl Part {
    fn stable_hash(self, service: ServiceId) -> u64 {
        let name = match self {
            Self::Service => "service".to_owned(),
            Self::Group(index) => format!("group {index}"),
            Self::Ranges(hash) => format!("ranges {hash}"),
            Self::Backend(address, port) => format!("backend {address} {}", port.unwrap_or(0)),
            Self::Pod(address) => format!("pod {address}"),
        };
        stable_hash(&[&service.0.to_be_bytes(), name.as_bytes()])
    }

    fn number(self, id: u32) -> u32 {
        match self {
            Self::Service => SERVICE_TAG | id,
            Self::Group(_) => id << (SIDE_BITS | PICKER_BITS).count_ones(),
            Self::Ranges(_) => RANGES_TAG | id,
            Self::Backend(..) => BACKEND_TAG | id,
            Self::Pod(_) => id,
        }
    }
}

/// One Service's numbers.
pub(super) type Numbers = HashMap<Part, u32>;

/// The numbers of all Services.
#[derive(Default)]
pub(super) struct Taken(HashSet<u32>);

impl Taken {
    pub(super) fn release(&mut self, number: u32) {
        self.0.remove(&number);
    }

    fn take(&mut self, service: ServiceId, part: Part) -> u32 {
        let mut hash = part.stable_hash(service);
        loop {
            let id = hash as u32 & !TAG_BITS;
            if id != 0 && self.0.insert(part.number(id)) {
                return part.number(id);
            }
            hash = mix(hash.wrapping_add(1));
        }
    }
}

/// Numbers one Service's parts. Those that it had before keep theirs.
pub(super) struct Numbering<'a> {
    service: ServiceId,
    earlier: &'a Numbers,
    taken: &'a mut Taken,
    given: Numbers,
}

impl<'a> Numbering<'a> {
    pub(super) fn new(service: ServiceId, earlier: &'a Numbers, taken: &'a mut Taken) -> Self {
        Self { service, earlier, taken, given: Numbers::new() }
    }

    pub(super) fn of(&mut self, part: Part) -> u32 {
        let find = || self.earlier.get(&part).copied().unwrap_or_else(|| self.taken.take(self.service, part));
        *self.given.entry(part).or_insert_with(find)
    }

    pub(super) fn finish(self) -> Numbers {
        self.given
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_whose_hashes_collide_get_numbers_of_their_own() {
        let services = || (0..20_000).map(ServiceId);
        let hashes: HashSet<_> = services().map(|id| Part::Group(0).stable_hash(id) as u32 & !TAG_BITS).collect();
        assert!(hashes.len() < 20_000);
        let mut taken = Taken::default();
        let numbers: HashSet<_> = services().map(|id| taken.take(id, Part::Group(0))).collect();
        assert_eq!(numbers.len(), 20_000);
    }
}
