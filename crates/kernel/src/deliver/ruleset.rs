//! The rules. They are the same whatever the Services are; only the sets' elements change.

use std::fmt::Write;
use std::time::Duration;

use moorlb_net::{Family, LOCAL_PRIORITY, Route};

use crate::nft::TABLE;

/// Under affinity a client's address is hashed into this many buckets.
pub(super) const BUCKETS: u32 = 256;
/// Fixed, so that every node and release puts a client in the same bucket.
const BUCKET_SEED: u32 = 0x6d6f_6f72;
/// Each draw hits with a chance above one half, so fewer than 1 in 64 connections get the uneven last resort.
const DRAWS: usize = 6;

/// One of a route's three lists of backends. Each has its own slots in the `backends` map.
#[derive(Clone, Copy)]
pub(super) enum Side {
    Inside,
    Outside,
    Steered,
}

impl Side {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Inside => "inside",
            Self::Outside => "outside",
            Self::Steered => "steered",
        }
    }

    pub(super) fn first_slot(self) -> usize {
        self as usize * Route::MAX_BACKENDS
    }

    /// The chain that draws one of this many backends at random.
    pub(super) fn random_picker(self, backends: usize) -> String {
        format!("{}_{}", self.name(), backends.next_power_of_two())
    }

    pub(super) fn affinity_picker(self) -> String {
        format!("{}_by_client", self.name())
    }
}

pub(super) fn keyword(family: Family) -> &'static str {
    if family == Family::V4 { "ip" } else { "ip6" }
}

/// Deletes the table, whether or not it exists.
pub(super) fn delete(family: Family) -> String {
    format!("add table {0} {TABLE}\ndelete table {0} {TABLE}\n", keyword(family))
}

pub(super) fn create(family: Family) -> String {
    let (address_type, icmp) = if family == Family::V4 { ("ipv4_addr", "icmp") } else { ("ipv6_addr", "icmpv6") };
    include_str!("ruleset.nft")
        .replace("$pickers", &[Side::Inside, Side::Outside, Side::Steered].map(pickers).concat())
        .replace("$steered", &format!("{:x}:{:x}", LOCAL_PRIORITY >> 16, LOCAL_PRIORITY & 0xffff))
        .replace("$frontend", "$ip daddr . meta l4proto . th dport")
        .replace("$zero", "numgen random mod 1")
        .replace("$addr", address_type)
        .replace("$icmp", icmp)
        .replace("$ip", keyword(family))
}

pub(super) fn renew(family: Family, lapse: Duration) -> String {
    let (ip, seconds) = (keyword(family), lapse.as_secs());
    format!("flush set {ip} {TABLE} alive\nadd element {ip} {TABLE} alive {{ 0 timeout {seconds}s }}\n")
}

/// A rule's modulus is a constant, so there is a chain for each power of two. With fewer backends than that, a draw
/// can find its slot empty; the rule then does nothing and the next one draws again.
fn pickers(side: Side) -> String {
    let mut text = String::new();
    let mut chain = |name: String, draws: Vec<String>| {
        let first = side.first_slot();
        let rule = |draw| format!("\t\tdnat $ip addr . port to $frontend . {draw} offset {first} map @backends\n");
        writeln!(text, "\tchain {name} {{\n{}\t}}", draws.into_iter().map(rule).collect::<String>()).ok();
    };
    for size in (0..=Route::MAX_BACKENDS.ilog2()).map(|exponent| 1 << exponent) {
        let moduli = if size <= 2 { vec![size] } else { [vec![size; DRAWS], vec![size / 2]].concat() };
        chain(side.random_picker(size), moduli.iter().map(|modulus| format!("numgen random mod {modulus}")).collect());
    }
    chain(side.affinity_picker(), vec![format!("jhash $ip saddr mod {BUCKETS} seed {BUCKET_SEED:#x}")]);
    text
}
