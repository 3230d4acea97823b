//! Lists of nodes that take little memory although every node reports one.
//!
//! On one network each node lists nearly all the others, so plain lists would grow with the square of the cluster.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, Weak};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A list that differs from a known one in more names than this is kept whole.
const MOST_DIFFERENCES: usize = 16;

type Names = BTreeSet<String>;

/// The names of nodes. It is written as a sorted list.
#[derive(Clone, Default)]
pub struct NodeSet {
    /// Other sets may have it too.
    base: Option<Arc<Names>>,
    /// The names for which the base is wrong, one way or the other.
    flipped: Names,
}

impl NodeSet {
    pub fn contains(&self, name: &str) -> bool {
        self.base().contains(name) != self.flipped.contains(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.base().symmetric_difference(&self.flipped).map(String::as_str)
    }

    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    fn base(&self) -> &Names {
        static NONE: Names = Names::new();
        self.base.as_deref().unwrap_or(&NONE)
    }
}

/// The bases of the sets that are alive.
#[derive(Default)]
pub struct SharedSets(Vec<Weak<Names>>);

impl SharedSets {
    /// Has `set` use an earlier one's memory, if the two are nearly equal.
    pub fn share(&mut self, set: &mut NodeSet) {
        let Some(own) = set.base.as_ref().filter(|own| own.len() > MOST_DIFFERENCES && set.flipped.is_empty()) else {
            return;
        };
        self.0.retain(|base| base.strong_count() > 0);
        let relative_to = |base: Arc<Names>| {
            let flipped: Names = base.symmetric_difference(own).take(MOST_DIFFERENCES + 1).cloned().collect();
            (flipped.len() <= MOST_DIFFERENCES).then_some(NodeSet { base: Some(base), flipped })
        };
        match self.0.iter().rev().filter_map(Weak::upgrade).find_map(relative_to) {
            Some(shared) => *set = shared,
            None => self.0.push(Arc::downgrade(own)),
        }
    }
}

impl FromIterator<String> for NodeSet {
    fn from_iter<I: IntoIterator<Item = String>>(names: I) -> Self {
        let names = Names::from_iter(names);
        Self { base: (!names.is_empty()).then(|| Arc::new(names)), flipped: Names::new() }
    }
}

impl PartialEq for NodeSet {
    fn eq(&self, other: &Self) -> bool {
        if std::ptr::eq(self.base(), other.base()) {
            self.flipped == other.flipped
        } else {
            self.iter().eq(other.iter())
        }
    }
}

impl fmt::Debug for NodeSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_set().entries(self.iter()).finish()
    }
}

impl Serialize for NodeSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl<'de> Deserialize<'de> for NodeSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::deserialize(deserializer).map(Self::from_iter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(number: usize) -> String {
        format!("node{number}")
    }

    /// What each node reports, if it reaches the others of its rack.
    fn reported(nodes: usize, rack: usize) -> Vec<NodeSet> {
        let neighbors = |own: usize| (0..nodes).filter(move |other| *other != own && other / rack == own / rack);
        (0..nodes).map(|own| neighbors(own).map(name).collect()).collect()
    }

    #[test]
    fn shared_sets_keep_their_names_in_memory_that_grows_as_the_nodes_do() {
        for (nodes, rack) in [(100, 100), (400, 400), (400, 40)] {
            let (plain, mut sets, mut known) = (reported(nodes, rack), reported(nodes, rack), SharedSets::default());
            sets.iter_mut().for_each(|set| known.share(set));
            assert_eq!(sets, plain);
            assert_eq!(serde_json::to_string(&sets[7]).unwrap(), serde_json::to_string(&plain[7]).unwrap());
            assert!((0..nodes).all(|other| sets[7].contains(&name(other)) == (other != 7 && other < rack)));
            assert_ne!(sets[7], sets[8]);

            let in_bases: usize = known.0.iter().filter_map(Weak::upgrade).map(|base| base.len()).sum();
            let flipped: usize = sets.iter().map(|set| set.flipped.len()).sum();
            assert!(in_bases + flipped <= 3 * nodes, "{in_bases} and {flipped} names for {nodes} nodes");
        }
    }

    #[test]
    fn a_base_goes_with_the_last_set_that_has_it() {
        let mut known = SharedSets::default();
        reported(100, 20).into_iter().for_each(|mut set| known.share(&mut set));
        assert_eq!(known.0.len(), 1);
    }
}
