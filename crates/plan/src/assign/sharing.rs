//! Tells Services with one sharing key that they have different addresses.

use std::collections::{BTreeMap, HashMap};

use moorlb_api::names::annotation;
use moorlb_net::Family;

use super::{Context, Decision};
use crate::model::Key;

pub(super) fn review(context: &Context<'_>, decisions: &mut BTreeMap<Key, Decision>) {
    let mut groups: HashMap<_, Vec<_>> = HashMap::new();
    for (key, Decision { assignment, .. }) in decisions.iter().filter(|(_, one)| !one.assignment.addresses.is_empty()) {
        let Some((key, service)) = context.inputs.snapshot.services.get_key_value(key) else { continue };
        let Some(sharing_key) = &service.request.sharing_key else { continue };
        let crosses = context.pools.home(assignment).is_some_and(|pool| pool.spec.share_across_namespaces);
        let namespace = (!crosses).then(|| key.namespace());
        groups.entry((sharing_key, namespace)).or_default().push((key, assignment.addresses.clone()));
    }
    for group in groups.values() {
        for (key, own) in group {
            let comparable = |address: &&_| own.iter().any(|own| Family::of(*own) == Family::of(**address));
            let apart = group.iter().find_map(|(other, theirs)| {
                let first = theirs.iter().find(comparable).filter(|_| !theirs.iter().any(|one| own.contains(one)))?;
                Some((other, first))
            });
            if let Some(((other, address), decision)) = apart.zip(decisions.get_mut(key)) {
                decision.note(&format!(
                    "Warning: it shares no address with Service {other}, which has the same sharing key and is on \
                     {address}. To join them, give both the same {} and different ports.",
                    annotation::ADDRESSES
                ));
            }
        }
    }
}
