//! The ports that a Service wants or holds.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Port, PortRange, Protocol};

/// No two of them overlap.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Ports {
    /// From `spec.ports`.
    #[serde(rename = "ports", skip_serializing_if = "BTreeSet::is_empty")]
    pub declared: BTreeSet<Port>,
    /// From the annotation. Each port leads to the same number on the pod.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub ranges: BTreeSet<PortRange>,
}

impl Ports {
    /// A declared port has a target port of its own, so it is cut out of the ranges.
    pub fn new(declared: BTreeSet<Port>, ranges: impl IntoIterator<Item = PortRange>) -> Self {
        let mut ports = Self { declared, ranges: BTreeSet::new() };
        for range in ranges {
            let rest = range.without(ports.within(range));
            ports.ranges.extend(rest);
        }
        ports
    }

    pub fn is_empty(&self) -> bool {
        self.declared.is_empty() && self.ranges.is_empty()
    }

    /// The declared ports first.
    pub fn iter(&self) -> impl Iterator<Item = PortRange> {
        self.declared.iter().map(|port| PortRange::from(*port)).chain(self.ranges.iter().copied())
    }

    pub fn count(&self) -> usize {
        self.iter().map(|range| usize::from(range.last - range.first) + 1).sum()
    }

    pub fn protocols(&self) -> BTreeSet<Protocol> {
        self.iter().map(|range| range.protocol).collect()
    }

    /// Its parts that lie in `range`.
    pub fn within(&self, range: PortRange) -> impl Iterator<Item = PortRange> {
        let declared = self.declared.range(range.start()..=range.end()).map(|port| PortRange::from(*port));
        declared.chain(self.ranges.iter().filter_map(move |own| own.overlap(range)))
    }

    pub fn overlaps(&self, range: impl Into<PortRange>) -> bool {
        self.within(range.into()).next().is_some()
    }

    /// Without what `taken` finds in each port or range.
    pub fn without<I: IntoIterator<Item = PortRange>>(&self, mut taken: impl FnMut(PortRange) -> I) -> Self {
        let declared = self.declared.iter().copied().filter(|port| taken((*port).into()).into_iter().next().is_none());
        let declared = declared.collect();
        Self { declared, ranges: self.ranges.iter().flat_map(|range| range.without(taken(*range))).collect() }
    }

    pub fn difference(&self, other: &Self) -> Self {
        self.without(|range| other.within(range))
    }

    pub fn intersection(&self, other: &Self) -> Self {
        if self == other { self.clone() } else { self.difference(&self.difference(other)) }
    }
}

impl FromIterator<Port> for Ports {
    fn from_iter<I: IntoIterator<Item = Port>>(declared: I) -> Self {
        Self { declared: declared.into_iter().collect(), ranges: BTreeSet::new() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ports(declared: &[&str], ranges: &[&str]) -> Ports {
        let declared = declared.iter().map(|port| port.parse().unwrap()).collect();
        Ports::new(declared, ranges.iter().map(|range| range.parse().unwrap()))
    }

    fn text(ports: &Ports) -> String {
        ports.iter().map(|range| range.to_string()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn ranges_are_cut_around_what_is_there_already() {
        let all = ports(&["UDP/1", "UDP/50", "TCP/60"], &["UDP/1-65535", "UDP/7-9"]);
        assert_eq!(text(&all), "TCP/60 UDP/1 UDP/50 UDP/2-49 UDP/51-65535");
        assert_eq!(all.count(), 65_536);
        let other = ports(&["UDP/65535", "TCP/10"], &["UDP/40-55"]);
        assert_eq!(text(&all.difference(&other)), "TCP/60 UDP/1 UDP/2-39 UDP/56-65534");
        assert_eq!(text(&all.intersection(&other)), "UDP/50 UDP/40-49 UDP/51-55 UDP/65535");
    }
}
