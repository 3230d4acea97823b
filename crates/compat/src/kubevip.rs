//! The pools in the ConfigMap of kube-vip's cloud provider.

use std::collections::BTreeMap;

use ipnet::Ipv4Net;
use moorlb_api::AddressPool;
use moorlb_api::l2::L2Announcement;
use moorlb_api::names::annotation;
use moorlb_api::pool::{AddressPoolSpec, Announcement};

use crate::{Conversion, Product};

pub const NAMESPACE: &str = "kube-system";
pub const CONFIG_MAP: &str = "kubevip";
/// The scope of keys that hold for every namespace without its own.
const GLOBAL: &str = "global";

pub fn translate(data: &BTreeMap<String, String>, conversion: &mut Conversion) {
    conversion.found.insert(Product::KubeVip);
    let mut note = |message: String| conversion.note(format!("ConfigMap {CONFIG_MAP}"), message);
    let skips_ends = data.get("skip-end-ips-in-cidr").is_some_and(|value| value.trim() == "true");
    let mut scopes = BTreeMap::<&str, Vec<String>>::new();
    for (key, value) in data {
        if let Some(scope) = key.strip_prefix("cidr-").or_else(|| key.strip_prefix("range-")) {
            for entry in value.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
                if entry.starts_with("0.0.0.0") {
                    note(format!(
                        "{key} asks for addresses by DHCP, which takes an AddressPool with dhcp: {{}}. Create one."
                    ));
                } else {
                    let inner = without_ends(entry).filter(|_| skips_ends);
                    scopes.entry(scope).or_default().push(inner.unwrap_or(entry.to_owned()));
                }
            }
        } else if key.starts_with("allow-share-") && value.trim() == "true" {
            let name = annotation::SHARING_KEY;
            note(format!(
                "{key}: Services keep the addresses that they share; new ones share by the annotation {name}."
            ));
        } else if !["allow-share-", "interface-", "skip-end-ips-in-cidr"].iter().any(|known| key.starts_with(known)) {
            note(format!("{} has no counterpart, and no effect.", key.escape_debug()));
        }
    }
    for (scope, addresses) in scopes {
        let interface = [scope, GLOBAL].iter().find_map(|scope| data.get(&format!("interface-{scope}")));
        let l2 =
            interface.map(|name| L2Announcement { interfaces: vec![name.trim().to_owned()], ..Default::default() });
        let spec = AddressPoolSpec {
            addresses,
            // kube-vip never hands out .0 or .255.
            skip_end_addresses: true,
            namespaces: (scope != GLOBAL).then(|| scope.to_owned()).into_iter().collect(),
            share_across_namespaces: true,
            announce: l2.into_iter().map(|l2| Announcement { l2: Some(l2), ..Announcement::default() }).collect(),
            ..AddressPoolSpec::default()
        };
        conversion.pools.push(AddressPool::new(&format!("kube-vip-{scope}"), spec));
    }
}

fn without_ends(cidr: &str) -> Option<String> {
    let mut hosts = cidr.parse::<Ipv4Net>().ok()?.hosts();
    Some(format!("{}-{}", hosts.next()?, hosts.next_back()?))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_scope_becomes_a_pool_and_the_rest_is_named() {
        let data = json!({
            "cidr-global": "192.0.2.64/29, 2001:db8::/120", "skip-end-ips-in-cidr": "true", "search-order": "desc",
            "range-dev": "192.0.2.80-192.0.2.89", "interface-dev": "eth1", "cidr-home": "0.0.0.0/32",
        });
        let mut conversion = Conversion::default();
        translate(&serde_json::from_value(data).unwrap(), &mut conversion);
        let [dev, global] = &conversion.pools[..] else { panic!("{:?}", conversion.pools) };
        assert_eq!(global.spec.addresses, ["192.0.2.65-192.0.2.70", "2001:db8::/120"]);
        assert!(global.spec.namespaces.is_empty() && dev.spec.namespaces == ["dev"]);
        assert_eq!(json!(dev.spec.announce), json!([{"l2": {"interfaces": ["eth1"]}}]));
        let notes: Vec<_> = conversion.notes.iter().filter_map(|note| note.message.split(' ').next()).collect();
        assert_eq!(notes, ["cidr-home", "search-order"]);
    }
}
