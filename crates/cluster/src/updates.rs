//! What following a kind yields: whole lists and single changes, with each object trimmed as it arrives.

use std::future::ready;

use futures::StreamExt;
use futures::stream::BoxStream;
use kube::api::ListParams;
use kube::{Api, Resource};
use serde::de::DeserializeOwned;

use crate::ApiError;
use crate::decode::{Decoded, Name, decode};
use crate::follow::{Event, follow};
use crate::read::Collection;
use crate::table::Entry;

pub(crate) enum Update<K, V> {
    /// Replaces all that was known.
    Listed(Vec<Entry<K, V>>),
    Changed(Entry<K, V>),
    /// The server has accepted a watch, so what is known is current.
    Watching,
    /// What is known is out of date until the next list.
    Interrupted(Option<ApiError>),
}

/// Never ends. `entry` is given each object's name, and the object unless it has been deleted.
pub(crate) fn updates<O, K, V>(
    api: &Api<O>,
    selection: ListParams,
    entry: impl Fn(Name, Option<Decoded<O>>) -> Entry<K, V> + Send + 'static,
) -> BoxStream<'static, Update<K, V>>
where
    O: Resource + Clone + DeserializeOwned + 'static,
    K: Send + 'static,
    V: Send + 'static,
{
    let mut list = Vec::new();
    let mut update = move |event| {
        let read = |json: &str| {
            let decoded = decode(json);
            entry(Name::of(&decoded), Some(decoded))
        };
        match event {
            Event::Item(json) => {
                let entry = read(json.get());
                if entry.value.is_some() || !entry.is_readable {
                    list.push(entry);
                }
                None
            }
            Event::Listed => Some(Update::Listed(std::mem::take(&mut list))),
            Event::Watching => Some(Update::Watching),
            Event::Changed(json) => Some(Update::Changed(read(json.get()))),
            Event::Deleted(name) => Some(Update::Changed(entry(name, None))),
            Event::Interrupted(error) => {
                list.clear();
                Some(Update::Interrupted(error))
            }
        }
    };
    follow(Collection::of(api), selection).filter_map(move |event| ready(update(event))).boxed()
}

/// Each version of one object, and `None` when there is no such object. It never ends.
///
/// Of a run of failed requests, only the first is passed on. [`ApiError::Unreadable`] may quote the object.
pub fn watch_one<O>(api: &Api<O>, name: &str) -> BoxStream<'static, Result<Option<O>, ApiError>>
where
    O: Resource + Clone + DeserializeOwned + Send + 'static,
{
    let selection = ListParams::default().fields(&format!("metadata.name={name}"));
    let whole = |_, value| Entry { key: (), value, is_readable: true };
    let mut is_failing = false;
    let mut version = move |update| {
        let found: Option<Decoded<O>> = match update {
            Update::Listed(mut list) => list.pop().and_then(|entry| entry.value),
            Update::Changed(entry) => entry.value,
            Update::Interrupted(Some(error)) if !is_failing => {
                is_failing = true;
                return Some(Err(error));
            }
            Update::Interrupted(_) | Update::Watching => return None,
        };
        is_failing = false;
        Some(found.transpose().map_err(|unreadable| ApiError::Unreadable(unreadable.to_string())))
    };
    updates(api, selection, whole).filter_map(move |update| ready(version(update))).boxed()
}
