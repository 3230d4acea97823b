//! Keeping a map of values in step with the objects that they are read from.

use std::collections::BTreeMap;

/// What one object means for a table.
pub(crate) struct Entry<K, V> {
    pub(crate) key: K,
    /// `None` for an object that has gone, or that no decision depends on.
    pub(crate) value: Option<V>,
    /// If not, what the table has stays, and `value` is only a stand-in.
    pub(crate) is_readable: bool,
}

/// Is told of each key whose value differs, with the old and the new one.
pub(crate) type Observer<'a, K, V> = &'a mut dyn FnMut(&K, Option<&V>, Option<&V>);

impl<K: Ord, V: Clone + PartialEq> Entry<K, V> {
    pub(crate) fn apply(self, table: &mut BTreeMap<K, V>, observe: Observer<'_, K, V>) {
        let old = table.get(&self.key);
        if old == self.value.as_ref() || (!self.is_readable && old.is_some()) {
            return;
        }
        observe(&self.key, old, self.value.as_ref());
        match self.value {
            Some(value) => table.insert(self.key, value),
            None => table.remove(&self.key),
        };
    }
}

/// The table that a list makes of `old`.
pub(crate) fn relisted<K: Ord, V: Clone>(old: &BTreeMap<K, V>, list: Vec<Entry<K, V>>) -> BTreeMap<K, V> {
    let entries = list.into_iter().filter_map(|Entry { key, value, is_readable }| {
        let value = if is_readable { value } else { old.get(&key).cloned().or(value) };
        Some((key, value?))
    });
    entries.collect()
}

pub(crate) fn compare<K: Ord, V: PartialEq>(old: &BTreeMap<K, V>, new: &BTreeMap<K, V>, observe: Observer<'_, K, V>) {
    for (key, value) in old.iter().filter(|(key, value)| new.get(key) != Some(value)) {
        observe(key, Some(value), new.get(key));
    }
    for (key, value) in new.iter().filter(|(key, _)| !old.contains_key(key)) {
        observe(key, None, Some(value));
    }
}
