//! MetalLB's pools and peers in the snapshot, beside MoorLB's own.

use moorlb_api::metallb::{PASSWORD_KEY, Password, Translation};

use crate::bgp::{Keeper, Peer, SecretKey};
use crate::model::{Assignment, Pool, Snapshot};

/// A translation, without its passwords.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Borrowed {
    pools: Vec<Pool>,
    peers: Vec<Peer>,
}

impl Borrowed {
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
        Self { pools: pools.collect(), peers: peers.collect() }
    }

    /// Replaces what the snapshot has borrowed. Of two objects with one name, MoorLB's own wins.
    pub fn lend_to(&self, snapshot: &mut Snapshot) {
        snapshot.pools.retain(|_, pool| pool.metallb.is_none());
        snapshot.peers.retain(|_, peer| !peer.from_metallb);
        for pool in &self.pools {
            snapshot.pools.entry(pool.name.clone()).or_insert_with(|| pool.clone());
        }
        for peer in &self.peers {
            snapshot.peers.entry(peer.name.clone()).or_insert_with(|| peer.clone());
        }
    }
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
