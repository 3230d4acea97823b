//! MetalLB's pools and peers in the snapshot, beside MoorLB's own.

use std::collections::BTreeMap;

use moorlb_compat::metallb::{PASSWORD_KEY, Password, Translation};

use crate::model::{Assignment, Keeper, Peer, Pool, SecretKey, Snapshot};

/// A translation, without its passwords.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Translated {
    pub pools: BTreeMap<String, Pool>,
    pub peers: BTreeMap<String, Peer>,
}

impl Translated {
    /// `namespace` is MetalLB's.
    pub fn new(translation: Translation, namespace: &str) -> Self {
        let pools =
            translation.pools.into_iter().map(|theirs| Pool { metallb: Some(theirs.notes), ..theirs.pool.into() });
        let peers = translation.peers.into_iter().map(|theirs| {
            let peer = Peer::from(theirs.peer);
            let password = theirs.password.map(|password| {
                let (secret, keeper) = match password {
                    Password::Inline(_) => (peer.name.clone(), Keeper::MetalLbPeer(namespace.to_owned())),
                    Password::Secret(name) => (name, Keeper::MetalLbSecret(namespace.to_owned())),
                };
                SecretKey { secret, key: PASSWORD_KEY.to_owned(), keeper }
            });
            Peer { from_metallb: true, metallb_password: password, ..peer }
        });
        let pools = pools.map(|pool| (pool.name.clone(), pool)).collect();
        let peers = peers.map(|peer| (peer.name.clone(), peer)).collect();
        Self { pools, peers }
    }

    /// Replaces what the snapshot has from MetalLB, and returns whether that changed it. Of two objects with one name,
    /// MoorLB's own wins.
    pub fn merge_into(&self, snapshot: &mut Snapshot) -> bool {
        let pools_differ = merge(&self.pools, &mut snapshot.pools, |pool| pool.metallb.is_some());
        let peers_differ = merge(&self.peers, &mut snapshot.peers, |peer| peer.from_metallb);
        pools_differ || peers_differ
    }
}

fn merge<T: Clone + PartialEq>(
    translated: &BTreeMap<String, T>,
    table: &mut BTreeMap<String, T>,
    is_translated: fn(&T) -> bool,
) -> bool {
    let old: BTreeMap<_, _> = table.extract_if(.., |_, value| is_translated(value)).collect();
    let mut new = translated.clone();
    new.retain(|name, _| !table.contains_key(name));
    let differs = new != old;
    table.extend(new);
    differs
}

/// What the Service's message should add about its pool, if that is MetalLB's.
pub(crate) fn remark(snapshot: &Snapshot, assignment: &Assignment) -> Option<String> {
    const MOST_NOTES: usize = 4;
    let notes = snapshot.pools.get(&assignment.pool)?.metallb.as_ref()?;
    let mut sentences = vec!["The pool is read from MetalLB's IPAddressPool.".to_owned()];
    sentences.extend(notes.iter().take(MOST_NOTES).map(|note| format!("MetalLB's {note}")));
    if notes.len() > MOST_NOTES {
        sentences.push("moorlb doctor lists the rest.".to_owned());
    }
    Some(sentences.join(" "))
}
