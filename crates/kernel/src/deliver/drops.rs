//! Counts what the rules drop or refuse. The kernel's counters go with their table, so the sums are kept here.

use std::collections::BTreeMap;

use moorlb_net::Family;

use crate::nft::{self, TABLE};

/// The names of the ruleset's counters.
pub(super) const REASONS: [&str; 8] = [
    "SourceRange",
    "NoBackend",
    "UndeclaredPort",
    "UnreadableHeaders",
    "UnknownConnection",
    "InvalidState",
    "RulesChanging",
    "TunnelUntranslated",
];

#[derive(Default)]
pub(super) struct Drops {
    sums: BTreeMap<&'static str, u64>,
    /// What each of the kernel's counters last showed.
    seen: BTreeMap<(Family, &'static str), u64>,
}

impl Drops {
    /// What an earlier agent's tables have counted is left out.
    pub(super) fn starting_now() -> Self {
        let mut drops = Self::default();
        drops.read();
        drops.sums.clear();
        drops
    }

    pub(super) fn read(&mut self) -> &BTreeMap<&'static str, u64> {
        for family in Family::BOTH {
            let counters = nft::counters(family, TABLE).unwrap_or_default();
            for reason in REASONS {
                let sum = self.sums.entry(reason).or_default();
                let Some(&packets) = counters.get(reason) else { continue };
                let before = self.seen.insert((family, reason), packets).unwrap_or(0);
                // Less than before means that someone has reset it.
                *sum += packets.checked_sub(before).unwrap_or(packets);
            }
        }
        &self.sums
    }

    pub(super) fn note_new_tables(&mut self) {
        self.seen.clear();
    }
}
