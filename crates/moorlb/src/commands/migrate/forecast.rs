//! Each Service's addresses after the migration, by the controller's own plan, and what it takes to keep them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use kube::ResourceExt;
use moorlb_api::names::{self, NODES_POOL, annotation};
use moorlb_api::pool::AddressPoolSpec;
use moorlb_api::{AddressPool, Reason};
use moorlb_compat::{Conversion, Product, product};
use moorlb_plan::assign::{self, Decision, Inputs};
use moorlb_plan::model::{Node, Service};
use moorlb_plan::pools::{Catalog, Pools};
use moorlb_plan::{Key, Settings, Snapshot, text};

use super::{Migration, Move};

/// All but `::1`, which a hostPort never answers on.
const EVERY_ADDRESS: [&str; 3] = ["0.0.0.0/0", "2000::/3", "fc00::/7"];

/// `snapshot` has none of the migration's objects yet.
pub(super) fn complete(migration: &mut Migration, mut snapshot: Snapshot, settings: &Settings, now: i64) {
    if snapshot.agents.is_empty() {
        for node in snapshot.nodes.keys() {
            snapshot.agents.insert(node.clone(), String::new());
            snapshot.reports.entry(node.clone()).or_default();
        }
    }
    let concerns = |service: &&Service| service.is_served(settings.default_class) || is_of_a_rival_class(service);
    let before: BTreeMap<_, _> = snapshot.services.values().filter(concerns).map(|s| (s.key.clone(), had(s))).collect();
    add_pools(&mut snapshot, &migration.converted.pools, now);
    let more = [pool_of_strays(&snapshot, &before), pool_of_nodes(&snapshot, &before, &mut migration.converted)];
    if let Some(strays) = &more[0] {
        let message = "It keeps addresses that are in no pool, and announces them by ARP/NDP. If they were announced \
                       by BGP, set its spec.announce and add a BGPPeer.";
        migration.converted.note(format!("AddressPool {}", strays.name_any()), message);
    }
    migration.converted.pools.extend(more.into_iter().flatten());
    add_pools(&mut snapshot, &migration.converted.pools, now);
    note_faults(&mut migration.converted, &snapshot);

    let plan = |snapshot: &Snapshot| assign::plan(Inputs::new(snapshot, settings, now)).services;
    let pinned = pin_the_displaced(&plan(&snapshot), &mut snapshot);
    let decisions = plan(&snapshot);
    for (key, before) in before {
        let decision = decisions.get(&key);
        let after = decision.map(addresses).unwrap_or_default();
        // Beside nodes' addresses, any other is that of a node that has gone.
        let on_nodes = before.iter().any(|address| owner(&snapshot, *address).is_some());
        let counts = |address: &IpAddr| !on_nodes || owner(&snapshot, *address).is_some();
        let lost: Vec<_> = before.iter().copied().filter(|one| !after.contains(one) && counts(one)).collect();
        let remarks = remarks(&snapshot.services[&key]).into_iter().chain(decision.and_then(|d| trouble(d, &lost)));
        remarks
            .collect::<BTreeSet<_>>()
            .into_iter()
            .for_each(|text| migration.converted.note(format!("Service {key}"), text));
        let pool = decision.filter(|_| !after.is_empty()).map(|decision| decision.assignment.pool.clone());
        migration.services.push(Move { pinned: pinned.contains(&key), service: key, before, after, lost, pool });
    }
}

/// What can be said of a Service without the cluster around it.
pub(super) fn remarks(service: &Service) -> Vec<String> {
    let mut remarks = Vec::new();
    if let Some(class) = service.class.as_ref().filter(|_| is_of_a_rival_class(service)) {
        remarks.push(format!(
            "MoorLB does not serve its loadBalancerClass, {class}, which cannot be edited. Recreate it with the class \
             {} or none, and with its address in the annotation {}.",
            names::CLASS,
            annotation::ADDRESSES
        ));
    }
    remarks.extend(service.request.problem.as_ref().map(|(_, message)| message.clone()));
    if !service.request.unhonoured.is_empty() {
        remarks
            .push(format!("These annotations have no effect in MoorLB: {}.", text::join(&service.request.unhonoured)));
    }
    remarks
}

pub(super) fn add_pools(snapshot: &mut Snapshot, pools: &[AddressPool], created: i64) {
    for pool in pools {
        snapshot.pools.insert(pool.name_any(), moorlb_plan::model::Pool { created, ..pool.clone().into() });
    }
}

pub(super) fn note_faults(converted: &mut Conversion, snapshot: &Snapshot) {
    for pool in Pools::of(snapshot, &Catalog::of(snapshot)).all() {
        let object = format!("AddressPool {}", pool.name);
        if let Some(fault) = &pool.fault {
            converted.note(&object, format!("It hands out no address until this is mended. {}", fault.message));
        }
    }
}

fn is_of_a_rival_class(service: &Service) -> bool {
    let class = service.class.as_deref().unwrap_or_default();
    service.wants_load_balancer && product::is_replaced_class(class)
}

/// What the earlier load balancer gave it, even if MoorLB has meanwhile had to put it on the nodes.
fn had(service: &Service) -> Vec<IpAddr> {
    displaced_from(service).unwrap_or(&service.status.ingress.addresses).clone()
}

fn displaced_from(service: &Service) -> Option<&Vec<IpAddr>> {
    let former = &service.status.assignment.as_ref()?.former;
    (!former.is_empty() && service.request.pool.as_deref() != Some(NODES_POOL)).then_some(former)
}

fn owner(snapshot: &Snapshot, address: IpAddr) -> Option<&Node> {
    snapshot.nodes.values().find(|node| node.addresses().any(|own| own == address))
}

fn addresses(decision: &Decision) -> Vec<IpAddr> {
    // Status shows a pool's address only once an agent has probed it.
    let Decision { assignment, ingress, .. } = decision;
    if assignment.is_on_nodes() { ingress.addresses.clone() } else { assignment.addresses.clone() }
}

/// kube-vip needs no pool for an address that a Service names.
fn pool_of_strays(snapshot: &Snapshot, before: &BTreeMap<Key, Vec<IpAddr>>) -> Option<AddressPool> {
    let catalog = Catalog::of(snapshot);
    let pools = Pools::of(snapshot, &catalog);
    let is_stray = |address: &&IpAddr| {
        !address.is_loopback() && !pools.all().any(|pool| pool.name != NODES_POOL && pool.contains(**address))
    };
    let floating = before.values().filter(|addresses| addresses.iter().all(|one| owner(snapshot, *one).is_none()));
    let strays: BTreeSet<_> = floating.flatten().filter(is_stray).collect();
    let mut names = std::iter::once("migrated".to_owned()).chain((2_u32..).map(|number| format!("migrated-{number}")));
    let name = names.find(|name| !snapshot.pools.contains_key(name)).filter(|_| !strays.is_empty())?;
    let addresses = strays.iter().map(ToString::to_string).collect();
    let spec = AddressPoolSpec { addresses, auto_assign: false, share_across_namespaces: true, ..Default::default() };
    Some(AddressPool::new(&name, spec))
}

/// ServiceLB takes no notice of the exclude label, and answers on every address of a node.
fn pool_of_nodes(
    snapshot: &Snapshot,
    before: &BTreeMap<Key, Vec<IpAddr>>,
    converted: &mut Conversion,
) -> Option<AddressPool> {
    let nodes: Vec<_> = before.values().flatten().filter_map(|address| owner(snapshot, *address)).collect();
    let answers_on_all = !nodes.is_empty() && converted.found.contains(&Product::ServiceLb);
    let spec = AddressPoolSpec {
        ignore_exclude_label: nodes.iter().any(|node| node.is_excluded()),
        host_addresses: EVERY_ADDRESS.into_iter().filter(|_| answers_on_all).map(str::to_owned).collect(),
        ..AddressPoolSpec::default()
    };
    let Some(existing) = snapshot.pools.get(NODES_POOL) else {
        return (spec != AddressPoolSpec::default()).then(|| AddressPool::new(NODES_POOL, spec));
    };
    if answers_on_all && existing.spec.host_addresses.is_empty() && existing.spec.interfaces.is_empty() {
        let message = format!(
            "ServiceLB also answers on localhost and on each node's other addresses. To keep that, set \
             spec.hostAddresses to {EVERY_ADDRESS:?}."
        );
        converted.note(format!("AddressPool {NODES_POOL}"), message);
    }
    None
}

/// A Service that has settled on node addresses leaves them only if it asks to.
fn pin_the_displaced(decisions: &BTreeMap<Key, Decision>, snapshot: &mut Snapshot) -> BTreeSet<Key> {
    let mut pinned = BTreeSet::new();
    for service in snapshot.services.values_mut().filter(|service| service.request.addresses.is_empty()) {
        let (Some(former), Some(decision)) = (displaced_from(service), decisions.get(&service.key)) else { continue };
        if decision.assignment.addresses != *former {
            service.request.addresses = former.clone();
            pinned.insert(service.key.clone());
        }
    }
    pinned
}

/// Leaves out what depends on running agents, or on the Service's pods.
fn trouble(decision: &Decision, lost: &[IpAddr]) -> Option<String> {
    use Reason::{AddressUnavailable, PoolExhausted, PoolUnavailable, PortConflict};
    if !lost.is_empty() {
        return Some(format!("It would lose {}. {}", text::join(lost), decision.message));
    }
    matches!(decision.reason, AddressUnavailable | PoolExhausted | PoolUnavailable | PortConflict)
        .then(|| decision.message.clone())
}

#[cfg(test)]
mod tests {
    use moorlb_plan::model::{Assignment, NodeShare};
    use serde_json::{Value, from_value, json};

    use super::*;

    fn service(name: &str, port: u16, addresses: &[&str], more: Value) -> Service {
        let ingress: Vec<_> = addresses.iter().map(|address| json!({"ip": address})).collect();
        let mut spec = json!({"type": "LoadBalancer", "ipFamilies": ["IPv4"], "ports": [{"port": port}]});
        more.as_object().into_iter().flatten().for_each(|(field, value)| spec[field] = value.clone());
        let object = json!({
            "metadata": {"namespace": "a", "name": name}, "spec": spec, "status": {"loadBalancer": {"ingress": ingress}},
        });
        from_value::<k8s_openapi::api::core::v1::Service>(object).unwrap().into()
    }

    fn migrate(services: Vec<Service>) -> Migration {
        let labels = [(names::EXCLUDE_LABEL.to_owned(), String::new())].into();
        let node = Node { name: "n".into(), labels, internal: vec![[192, 0, 2, 11].into()], ..Node::default() };
        let services = services.into_iter().map(|service| (service.key.clone(), service)).collect();
        let snapshot = Snapshot { nodes: [("n".into(), node)].into(), services, ..Snapshot::default() };
        let mut migration = Migration::default();
        complete(&mut migration, snapshot, &Settings::default(), 1000);
        migration
    }

    #[test]
    fn an_excluded_node_stays_in_use_and_a_departed_one_is_no_loss() {
        let migration = migrate(vec![service("web", 80, &["192.0.2.11", "192.0.2.12"], Value::Null)]);
        assert!(
            migration.converted.pools[0].name_any() == NODES_POOL
                && migration.converted.pools[0].spec.ignore_exclude_label
        );
        assert_eq!((text::join(&migration.services[0].after).as_str(), migration.losses()), ("192.0.2.11", None));
    }

    #[test]
    fn a_reserved_port_or_a_rivals_class_is_a_loss_with_its_cause() {
        let classed = service("vip", 80, &["192.0.2.70"], json!({"loadBalancerClass": "kube-vip.io/kube-vip-class"}));
        let unrelated = service("vpn", 80, &["100.64.0.1"], json!({"loadBalancerClass": "tailscale"}));
        let migration = migrate(vec![service("git", 22, &["192.0.2.11"], Value::Null), classed, unrelated]);
        assert!(migration.losses().unwrap().starts_with("a/git, a/vip would lose"));
        let notes = text::join(&migration.converted.notes);
        assert!(notes.contains("reserved") && notes.contains("Recreate it") && !notes.contains("a/vpn"), "{notes}");
    }

    #[test]
    fn a_service_that_was_put_on_the_nodes_gets_its_address_back() {
        let mut web = service("web", 80, &["192.0.2.11"], Value::Null);
        let shares = vec![NodeShare { nodes: vec!["n".into()], ports: web.wanted_ports() }];
        let former = vec![[192, 0, 2, 70].into()];
        web.status.assignment = Some(Assignment { pool: NODES_POOL.into(), shares, former, ..Assignment::default() });
        let migration = migrate(vec![web]);
        let Move { after, pinned, pool, .. } = &migration.services[0];
        assert_eq!((text::join(after).as_str(), *pinned, pool.as_deref()), ("192.0.2.70", true, Some("migrated")));
    }
}
