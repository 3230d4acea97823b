//! How much of a plan a change of the snapshot puts out of date.

use std::collections::BTreeSet;

use moorlb_plan::{Key, Snapshot};

#[derive(Debug, PartialEq)]
pub(crate) enum Change {
    Nothing,
    /// Only what an agent has found: nobody forwards by it.
    Remarks,
    /// The endpoints of these Services, by far the most frequent change, and perhaps remarks.
    Endpoints(BTreeSet<Key>),
    Anything,
}

impl Change {
    pub(crate) fn when(changed: bool) -> Self {
        if changed { Self::Anything } else { Self::Nothing }
    }

    /// `essence` leaves the remarks out.
    pub(super) fn between<T: PartialEq, E: PartialEq>(old: Option<&T>, new: Option<&T>, essence: fn(&T) -> E) -> Self {
        match old == new {
            true => Self::Nothing,
            false if old.map(essence) == new.map(essence) => Self::Remarks,
            false => Self::Anything,
        }
    }

    pub(super) fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Nothing, change) | (change, Self::Nothing) => change,
            (Self::Remarks, change) | (change, Self::Remarks) => change,
            (Self::Endpoints(mut services), Self::Endpoints(more)) => {
                services.extend(more);
                Self::Endpoints(services)
            }
            _ => Self::Anything,
        }
    }

    /// Most slices belong to Services that are not in the snapshot, and decide nothing.
    pub(super) fn among(self, snapshot: &Snapshot) -> Self {
        match &self {
            Self::Endpoints(services) if !services.iter().any(|key| snapshot.services.contains_key(key)) => {
                Self::Nothing
            }
            _ => self,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn endpoints(names: &[&str]) -> Change {
        Change::Endpoints(names.iter().map(|name| Key::new("default", name)).collect())
    }

    #[test]
    fn changes_add_up() {
        assert_eq!(Change::Nothing.and(endpoints(&["a"])).and(endpoints(&["b"])), endpoints(&["a", "b"]));
        assert_eq!(Change::Remarks.and(Change::Nothing), Change::Remarks);
        assert_eq!(Change::Remarks.and(endpoints(&["a"])), endpoints(&["a"]));
        assert_eq!(endpoints(&["a"]).and(Change::Anything).and(Change::Nothing), Change::Anything);
    }

    #[test]
    fn the_endpoints_of_an_unknown_service_change_nothing() {
        let mut snapshot = Snapshot::default();
        snapshot.services.entry(Key::new("default", "a")).or_default();
        assert_eq!(endpoints(&["a"]).among(&snapshot), endpoints(&["a"]));
        assert_eq!(endpoints(&["b"]).among(&snapshot), Change::Nothing);
    }
}
