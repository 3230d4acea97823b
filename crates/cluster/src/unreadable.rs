//! The objects that this process has met and cannot read.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::decode::{Decoded, Name};

/// The cause for each kind and name.
type Causes = BTreeMap<(String, Name), String>;

#[derive(Clone, Default)]
pub struct Unreadables(Arc<Mutex<Causes>>);

impl Unreadables {
    /// Logs an object once, however often it is listed or written. `decoded` is `None` if it has been deleted.
    pub(crate) fn note<K>(&self, kind: &str, name: &Name, decoded: Option<&Decoded<K>>) {
        let mut causes = self.causes();
        let key = || (kind.to_owned(), name.clone());
        match decoded {
            Some(Err(unreadable)) => {
                let cause = &unreadable.cause;
                let noted = causes.insert(key(), cause.clone());
                if noted.as_ref() != Some(cause) {
                    tracing::warn!(%cause, "cannot read {kind} {name}; correct it, or upgrade MoorLB");
                }
            }
            _ if causes.is_empty() => {}
            _ => drop(causes.remove(&key())),
        }
    }

    /// Each as `Kind namespace/name`, with its cause.
    pub fn all(&self) -> Vec<(String, String)> {
        self.causes().iter().map(|((kind, name), cause)| (format!("{kind} {name}"), cause.clone())).collect()
    }

    fn causes(&self) -> MutexGuard<'_, Causes> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
