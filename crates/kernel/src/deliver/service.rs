//! One Service as set elements. Their number grows with the sum of its frontends, backends and ranges.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use moorlb_net::rules::{Backend, BackendGroup, Route, ServiceRules};
use moorlb_net::{Family, Frontend, affinity, stable_hash};

use super::elements::Elements;
use super::numbers::{ADMITTED, BY_CLIENT, Class, DENIED, Numbering, Part, Side, TAG_BITS};
use super::ranges;

/// The most that Kubernetes allows.
const MAX_AFFINITY: Duration = Duration::from_secs(86_400);

/// The affinity's timeout in seconds. Each value costs a chain, so it is rounded up to one of 460.
pub(super) fn timeout(rules: &ServiceRules) -> Option<u32> {
    let affinity = rules.affinity.filter(|_| !rules.delegated)?;
    let seconds = affinity.min(MAX_AFFINITY).as_millis().div_ceil(1000).max(1) as u32;
    let step = match seconds {
        ..=120 => 1,
        121..=1200 => 10,
        1201..=7200 => 60,
        _ => 600,
    };
    Some(seconds.next_multiple_of(step))
}

pub(super) fn add(elements: &mut Elements, rules: &ServiceRules, numbers: &mut Numbering<'_>) {
    let mut routes = BTreeMap::<_, Vec<_>>::new();
    for route in &rules.routes {
        routes.entry(Family::of(route.frontend.address)).or_default().push(route);
    }
    for (family, routes) in routes {
        Table { family, rules, elements, numbers }.service(&routes);
    }
}

/// Writes what a Service has in one family's table.
struct Table<'a, 'b> {
    family: Family,
    rules: &'a ServiceRules,
    elements: &'a mut Elements,
    numbers: &'a mut Numbering<'b>,
}

impl Table<'_, '_> {
    fn service(&mut self, routes: &[&Route]) {
        let admission = self.ranges();
        for route in routes {
            self.route(route);
        }
        for index in routes.iter().map(|route| route.group).collect::<BTreeSet<_>>() {
            let number = self.numbers.of(Part::Group(index));
            self.elements.map(self.family, "admission", Class(number), Class(admission));
            if let Some(group) = self.rules.groups.get(index).filter(|_| !self.rules.delegated) {
                self.group(number, group);
            }
        }
    }

    /// Returns the range list's number, or [`ADMITTED`] if there is none.
    fn ranges(&mut self) -> u32 {
        let Some(allowed) = &self.rules.allowed else { return ADMITTED };
        let prefixes = ranges::prefixes(allowed, self.family);
        let text: Vec<_> =
            prefixes.iter().map(|one| format!("{}/{} {}", one.address, one.length, one.admits)).collect();
        let number = self.numbers.of(Part::Ranges(stable_hash(&[text.join(" ").as_bytes()])));
        for prefix in prefixes {
            let key = format_args!("{} . {} . {}", prefix.address, Class(number), prefix.length);
            self.elements.map(self.family, "ranges", key, Class(if prefix.admits { ADMITTED } else { DENIED }));
        }
        number
    }

    fn route(&mut self, route: &Route) {
        let Frontend { address, port } = route.frontend;
        let mut key = format!("{address} . {} . {}", port.protocol.number(), port.number);
        let mut sets = ["groups", "frontends", "onward"];
        if route.is_range() {
            key += &format!("-{}", route.ports().last);
            sets = ["range_groups", "range_frontends", "range_onward"];
        }
        let [groups, frontends, onward] = sets;
        self.elements.map(self.family, groups, &key, Class(self.numbers.of(Part::Group(route.group))));
        if self.rules.delegated {
            return self.elements.set(self.family, "delegated", &key);
        }
        self.elements.set(self.family, frontends, &key);
        if self.rules.onward.binary_search(&route.frontend).is_ok() {
            self.elements.set(self.family, onward, &key);
        }
        if route.target_port != port.number {
            self.elements.map(self.family, "target_ports", &key, route.target_port);
        }
    }

    fn group(&mut self, number: u32, group: &BackendGroup) {
        let lists = [&group.inside, &group.outside, &group.local].map(|list| self.usable(list));
        let mut stored: Vec<(&[Backend], u32)> = Vec::new();
        for (side, backends) in Side::ALL.into_iter().zip(&lists).filter(|(_, backends)| !backends.is_empty()) {
            let equal = stored.iter().find(|(other, _)| other == backends).map(|(_, list)| *list);
            let list = equal.unwrap_or_else(|| self.list(number | side.bits(), backends));
            stored.push((backends, list));
            self.elements.map(self.family, "lists", Class(number | side.bits()), Class(list));
        }
        let backends: BTreeSet<_> = lists.iter().flatten().collect();
        for backend in &backends {
            self.backend(number, backend);
        }
        if let Some(seconds) = timeout(self.rules) {
            self.affinity(number, seconds, &backends);
        }
        if group.spread.is_some() {
            self.elements.set(self.family, "spread", Class(number));
        }
        if self.rules.masqueraded {
            self.elements.set(self.family, "masqueraded", Class(number));
        }
    }

    /// One backend of the wrong family would make nft refuse every Service's rules.
    fn usable(&self, backends: &[Backend]) -> Vec<Backend> {
        let of_family = backends.iter().filter(|backend| Family::of(backend.address) == self.family);
        of_family.take(BackendGroup::MAX_BACKENDS).copied().collect()
    }

    /// Fills a list's slots, and returns its number with the picker.
    fn list(&mut self, list: u32, backends: &[Backend]) -> u32 {
        let numbers: Vec<_> = backends.iter().map(|backend| self.backend_number(backend)).collect();
        let is_sticky = timeout(self.rules).is_some();
        let positions = match backends.len() {
            2.. if is_sticky => affinity::buckets(backends.iter().map(|backend| backend.address)),
            count => (0..count).collect(),
        };
        for (slot, position) in positions.into_iter().enumerate() {
            self.elements.map(self.family, "slots", format_args!("{} . {slot}", Class(list)), numbers[position]);
        }
        if !is_sticky {
            return list | backends.len().next_power_of_two().ilog2();
        }
        for (backend, number) in backends.iter().zip(numbers) {
            let pod = self.numbers.of(Part::Pod(backend.address));
            self.elements.map(self.family, "members", format_args!("{} . {pod}", Class(list | BY_CLIENT)), number);
        }
        list | BY_CLIENT
    }

    fn backend(&mut self, group: u32, backend: &Backend) {
        let number = self.backend_number(backend);
        let address = backend.address;
        match backend.port {
            Some(port) => {
                self.elements.map(self.family, "backends_with_port", number, format_args!("{address} . {port}"));
            }
            None => self.elements.map(self.family, "backends", number, address),
        }
        if backend.local {
            self.elements.set(self.family, "local", format_args!("{} . {address}", Class(group)));
            self.elements.set(self.family, "hairpin", format_args!("{} . {address} . {address}", Class(group)));
        }
    }

    fn affinity(&mut self, group: u32, seconds: u32, backends: &BTreeSet<&Backend>) {
        let service = Class(self.numbers.of(Part::Service));
        self.elements.map(self.family, "sticky", Class(group), service);
        self.elements.map(self.family, "timeouts", service, Class(seconds));
        // Of two pods with the same priority, the one on this node is the likelier choice.
        let (local, remote): (Vec<&Backend>, Vec<_>) = backends.iter().partition(|backend| backend.local);
        for backend in local.iter().chain(&remote) {
            let address = backend.address;
            let number = self.backend_number(backend);
            let priority = affinity::priority(address) & !TAG_BITS;
            self.elements.map(self.family, "priorities", format_args!("{} . {priority}", Class(group)), number);
            let pod = self.numbers.of(Part::Pod(address));
            self.elements.map(self.family, "pod_numbers", format_args!("{service} . {address}"), pod);
            self.elements.set(self.family, "pod_addresses", format_args!("{pod} . {address}"));
        }
    }

    fn backend_number(&mut self, backend: &Backend) -> Class {
        Class(self.numbers.of(Part::Backend(backend.address, backend.port)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_are_few_and_never_early() {
        let mut distinct = BTreeSet::new();
        for seconds in 1..=86_400 {
            let rules = ServiceRules { affinity: Some(Duration::from_secs(seconds)), ..ServiceRules::default() };
            let rounded = u64::from(timeout(&rules).unwrap());
            assert!((seconds..=seconds + seconds / 12).contains(&rounded), "{seconds} s became {rounded} s");
            distinct.insert(rounded);
        }
        assert_eq!(distinct.len(), 460);
        assert!(distinct.contains(&10_800), "Kubernetes' default");
    }
}
