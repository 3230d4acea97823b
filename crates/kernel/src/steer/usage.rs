//! Counts the references to the things that frontends share, and says which to free.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Use {
    /// New flows need it.
    Current,
    /// It only helps to find older connections, so it gives way when room is short.
    History,
}

#[derive(Debug, Default)]
pub(super) struct Usage {
    counts: BTreeMap<u64, Count>,
    /// What is stored but has no current use, by when that began.
    spare: BTreeSet<(u64, u64)>,
    /// What may have lost its last reference.
    released: BTreeSet<u64>,
    clock: u64,
}

#[derive(Debug, Default)]
struct Count {
    current: usize,
    history: usize,
    stored: bool,
    spare_since: u64,
}

impl Usage {
    /// Until it is acquired, it counts as unused.
    pub(super) fn note_stored(&mut self, id: u64) {
        self.change(id, |count| count.stored = true);
        self.released.insert(id);
    }

    pub(super) fn acquire(&mut self, id: u64, kind: Use) {
        self.change(id, |count| *count.of(kind) += 1);
    }

    /// Frees nothing yet, since the same call may acquire it again.
    pub(super) fn release(&mut self, id: u64, kind: Use) {
        self.change(id, |count| *count.of(kind) = count.of(kind).saturating_sub(1));
        self.released.insert(id);
    }

    /// Gives up what has been without a current use for longest.
    pub(super) fn evict(&mut self) -> Option<u64> {
        let (_, id) = *self.spare.first()?;
        self.change(id, |count| count.stored = false);
        Some(id)
    }

    /// Gives up all that nothing refers to.
    pub(super) fn take_unused(&mut self) -> Vec<u64> {
        let is_unused = |id: &u64| self.counts.get(id).is_some_and(|count| count.current + count.history == 0);
        let unused: Vec<_> = self.released.iter().copied().filter(is_unused).collect();
        self.released.clear();
        for id in &unused {
            self.change(*id, |count| count.stored = false);
        }
        unused
    }

    fn change(&mut self, id: u64, change: impl FnOnce(&mut Count)) {
        let count = self.counts.entry(id).or_default();
        let was_spare = count.is_spare();
        change(count);
        if count.is_spare() && !was_spare {
            self.clock += 1;
            count.spare_since = self.clock;
            self.spare.insert((self.clock, id));
        } else if was_spare && !count.is_spare() {
            self.spare.remove(&(count.spare_since, id));
        }
        if !count.stored && count.current + count.history == 0 {
            self.counts.remove(&id);
        }
    }
}

impl Count {
    fn of(&mut self, kind: Use) -> &mut usize {
        match kind {
            Use::Current => &mut self.current,
            Use::History => &mut self.history,
        }
    }

    fn is_spare(&self) -> bool {
        self.stored && self.current == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_history_is_evicted_first_and_nothing_current_ever() {
        let mut usage = Usage::default();
        for id in [1, 2, 3] {
            usage.note_stored(id);
            usage.acquire(id, Use::Current);
        }
        for id in [3, 1] {
            usage.release(id, Use::Current);
            usage.acquire(id, Use::History);
        }
        assert!(usage.take_unused().is_empty());
        assert_eq!([usage.evict(), usage.evict(), usage.evict()], [Some(3), Some(1), None]);
    }

    #[test]
    fn the_last_reference_frees() {
        let mut usage = Usage::default();
        usage.note_stored(1);
        usage.acquire(1, Use::Current);
        usage.acquire(1, Use::History);
        usage.release(1, Use::Current);
        assert!(usage.take_unused().is_empty());
        usage.release(1, Use::History);
        assert_eq!(usage.take_unused(), [1]);
        assert!(usage.counts.is_empty() && usage.spare.is_empty());
    }
}
