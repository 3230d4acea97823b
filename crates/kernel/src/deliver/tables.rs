//! What the tables hold, and the script for each change. A change reads only the Services that it names.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use moorlb_net::Family;
use moorlb_net::rules::{NodeRules, RuleChanges, ServiceId, ServiceRules};

use super::elements::Elements;
use super::numbers::{Numbering, Numbers, Taken};
use super::{ruleset, service};

#[derive(Default)]
pub(super) struct Tables {
    node: NodeRules,
    services: BTreeMap<ServiceId, (Arc<ServiceRules>, Numbers)>,
    taken: Taken,
    vips: Shared<IpAddr>,
    /// The addresses with ranges of ports.
    ranged: Shared<IpAddr>,
    timeouts: Shared<u32>,
}

impl Tables {
    pub(super) fn service(&self, id: ServiceId) -> Option<&Arc<ServiceRules>> {
        self.services.get(&id).map(|(rules, _)| rules)
    }

    pub(super) fn services(&self) -> impl Iterator<Item = &Arc<ServiceRules>> {
        self.services.values().map(|(rules, _)| rules)
    }

    /// Returns the script that makes the same change in the kernel. Empty if nothing differs there.
    pub(super) fn change(&mut self, node: &NodeRules, changes: &RuleChanges, families: &[Family]) -> String {
        let mut old = Elements::default();
        let mut new = Elements::default();
        let before: Vec<_> = changes.keys().filter_map(|id| self.service(*id)).cloned().collect();
        let after: Vec<_> = changes.values().flatten().cloned().collect();

        let mut unused = Vec::new();
        for (id, rules) in changes {
            unused.extend(self.change_service(*id, rules.as_ref(), &mut old, &mut new));
        }
        // Only now, or a packet that meets this transaction could follow a number into another Service.
        for number in unused {
            self.taken.release(number);
        }

        let mut vips = self.vips.change(vips_of(&before), vips_of(&after));
        if node.node_addresses != self.node.node_addresses {
            vips.removed.extend(self.vips.0.keys().filter(|vip| !vips.added.contains(vip)));
            vips.added.extend(self.vips.0.keys());
        }
        add_node(&mut old, &self.node, &vips.removed);
        add_node(&mut new, node, &vips.added);
        let ranged = self.ranged.change(ranged_of(&before), ranged_of(&after));
        for (elements, addresses) in [(&mut old, ranged.removed), (&mut new, ranged.added)] {
            addresses.into_iter().for_each(|address| elements.set(Family::of(address), "ranged", address));
        }

        let mut script = new.script_from(&old, families);
        let [lent, to_lend] = [&self.node, node].map(|node| lent_to_localhost(node, families));
        script.extend(lent.difference(&to_lend).map(|own| ruleset::delete_localhost(*own)));
        script.extend(to_lend.difference(&lent).map(|own| ruleset::add_localhost(*own)));
        for family in families.iter().filter(|_| node.mark != self.node.mark) {
            script.extend(self.node.mark.map(|_| ruleset::delete_marking(*family)));
            script.extend(node.mark.map(|mark| ruleset::add_marking(*family, mark)));
        }
        self.node.clone_from(node);
        let timeouts = self.timeouts.change(timeouts_of(&before), timeouts_of(&after));
        for family in families {
            script.extend(timeouts.removed.iter().map(|seconds| ruleset::delete_timeout(*family, *seconds)));
            script.extend(timeouts.added.iter().map(|seconds| ruleset::add_timeout(*family, *seconds)));
        }
        script
    }

    /// Adds the Service's elements as they were and as they will be. Returns the numbers that it gives up.
    fn change_service(
        &mut self,
        id: ServiceId,
        rules: Option<&Arc<ServiceRules>>,
        old: &mut Elements,
        new: &mut Elements,
    ) -> Vec<u32> {
        let (old_rules, mut earlier) = self.services.remove(&id).unwrap_or_default();
        service::add(old, &old_rules, &mut Numbering::new(id, &earlier, &mut self.taken));
        if let Some(rules) = rules {
            let mut numbering = Numbering::new(id, &earlier, &mut self.taken);
            service::add(new, rules, &mut numbering);
            let numbers = numbering.finish();
            earlier.retain(|part, _| !numbers.contains_key(part));
            self.services.insert(id, (Arc::clone(rules), numbers));
        }
        earlier.into_values().collect()
    }
}

fn vips_of(services: &[Arc<ServiceRules>]) -> impl Iterator<Item = IpAddr> {
    services.iter().flat_map(|rules| rules.vips.iter().copied())
}

fn ranged_of(services: &[Arc<ServiceRules>]) -> impl Iterator<Item = IpAddr> {
    let routes = services.iter().flat_map(|rules| &rules.routes);
    routes.filter(|route| route.is_range()).map(|route| route.frontend.address)
}

fn lent_to_localhost(node: &NodeRules, families: &[Family]) -> BTreeSet<IpAddr> {
    let own = node.node_addresses.iter().copied();
    own.filter(|own| node.serves_localhost && families.contains(&Family::of(*own))).collect()
}

fn timeouts_of(services: &[Arc<ServiceRules>]) -> impl Iterator<Item = u32> {
    services.iter().filter_map(|rules| service::timeout(rules))
}

fn add_node(elements: &mut Elements, node: &NodeRules, vips: &BTreeSet<IpAddr>) {
    for network in IpNet::aggregate(&node.pod_networks) {
        elements.set(Family::of(network.addr()), "pods", network);
    }
    for address in &node.muted {
        elements.set(Family::of(*address), "muted", address);
    }
    for prefix in &node.aggregates {
        elements.set(Family::of(prefix.addr()), "aggregates", prefix);
    }
    for (family, (link, mac)) in
        Family::BOTH.into_iter().flat_map(|family| node.bridges.iter().map(move |one| (family, one)))
    {
        elements.set(family, "bridges", link);
        elements.set(family, "bridge_macs", format!("{link} . {mac}"));
    }
    for vip in vips {
        let family = Family::of(*vip);
        elements.set(family, "floating", vip);
        if let Some(own) = node.node_addresses.iter().find(|own| Family::of(**own) == family) {
            elements.map(family, "ping", vip, own);
        }
    }
}

/// Things that several Services can have, each with how many do.
struct Shared<T>(BTreeMap<T, usize>);

/// What got its first user, and what lost its last.
struct Turnover<T> {
    added: BTreeSet<T>,
    removed: BTreeSet<T>,
}

impl<T> Default for Shared<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Copy + Ord> Shared<T> {
    fn change(&mut self, before: impl Iterator<Item = T>, after: impl Iterator<Item = T>) -> Turnover<T> {
        let mut turnover = Turnover { added: BTreeSet::new(), removed: BTreeSet::new() };
        for item in after {
            let users = self.0.entry(item).or_default();
            *users += 1;
            if *users == 1 {
                turnover.added.insert(item);
            }
        }
        for item in before {
            let Some(users) = self.0.get_mut(&item) else { continue };
            *users -= 1;
            if *users == 0 {
                self.0.remove(&item);
                turnover.removed.insert(item);
            }
        }
        turnover
    }
}

#[cfg(test)]
mod tests {
    use moorlb_net::rules::{Backend, BackendGroup, Route};
    use moorlb_net::{Entrance, Frontend, Port, Protocol};

    use super::*;

    fn service(port: u16, pods: u8) -> ServiceRules {
        let backend = |host| Backend { address: [10, 0, 0, host].into(), port: None, local: host == 1 };
        let list: Arc<[_]> = (1..=pods).map(backend).collect();
        let address = [192, 0, 2, 1].into();
        let frontend = Frontend { address, port: Port { protocol: Protocol::Tcp, number: port } };
        ServiceRules {
            routes: vec![Route {
                frontend,
                further_ports: 0,
                entrance: Entrance::Floating,
                group: 0,
                target_port: 8080,
            }],
            groups: vec![BackendGroup { inside: Arc::clone(&list), outside: list, ..BackendGroup::default() }],
            vips: vec![address],
            ..ServiceRules::default()
        }
    }

    /// Each changed element's verb and set.
    fn change(tables: &mut Tables, id: u64, rules: Option<ServiceRules>) -> Vec<String> {
        let changes = [(ServiceId(id), rules.map(Arc::new))].into();
        let script = tables.change(&NodeRules::default(), &changes, &Family::BOTH);
        let mut elements = Vec::new();
        for (head, body) in script.split("}\n").filter_map(|command| command.split_once(" {\n")) {
            elements.extend(body.lines().map(|_| head.replace(" element ip moorlb", "")));
        }
        elements
    }

    #[test]
    fn one_more_endpoint_is_its_address_and_its_slot() {
        let mut tables = Tables::default();
        change(&mut tables, 1, Some(service(80, 3)));
        change(&mut tables, 2, Some(service(81, 9)));
        assert_eq!(change(&mut tables, 1, Some(service(80, 4))), ["add backends", "add slots"]);
    }

    #[test]
    fn no_change_is_no_script() {
        let mut tables = Tables::default();
        let changes = [(ServiceId(1), Some(Arc::new(service(80, 3)))), (ServiceId(2), None)].into();
        tables.change(&NodeRules::default(), &changes, &Family::BOTH);
        assert_eq!(tables.change(&NodeRules::default(), &changes, &Family::BOTH), "");
    }

    #[test]
    fn a_vip_is_listed_for_as_long_as_any_service_has_it() {
        let mut tables = Tables::default();
        let steps = [(1, Some(service(80, 1))), (2, Some(service(81, 1))), (1, None), (2, None)];
        let floating = steps.map(|(id, rules)| {
            change(&mut tables, id, rules).into_iter().filter(|line| line.ends_with("floating")).collect::<String>()
        });
        assert_eq!(floating, ["add floating", "", "", "delete floating"]);
    }
}
