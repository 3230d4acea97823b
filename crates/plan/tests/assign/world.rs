//! A cluster in memory: objects go in as the API would give them, and plans are written back as the controller would.

use k8s_openapi::api::core::v1 as core;
use moorlb_api::l2::{Conflict, L2Report};
use moorlb_api::report::{HostListener, NodeReportStatus};
use moorlb_plan::assign::{self, Decision, Inputs, Plan};
use moorlb_plan::model::{Assignment, Endpoint, Memory, Node, Pool, Service, Slice};
use moorlb_plan::{Key, Settings, Snapshot, text};
use serde_json::{Value, json};

#[derive(Clone, Debug, Default)]
pub(crate) struct World {
    pub(crate) snapshot: Snapshot,
    pub(crate) settings: Settings,
    pub(crate) memory: Memory,
    pub(crate) now: i64,
}

/// `name` is in the namespace `default`, unless it is `namespace/name`.
pub(crate) fn key(name: &str) -> Key {
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    Key::new(namespace, name)
}

impl World {
    /// Nodes `n1`, `n2`... at 192.0.2.1 and 2001:db8::1:1 onwards, with their agents running.
    pub(crate) fn with_nodes(count: u8) -> Self {
        let mut world = Self::default();
        (1..=count).for_each(|number| world.add_node(number));
        world
    }

    pub(crate) fn add_node(&mut self, number: u8) {
        let name = format!("n{number}");
        let internal = vec![[192, 0, 2, number].into(), format!("2001:db8::1:{number}").parse().unwrap()];
        self.snapshot.nodes.insert(name.clone(), Node { name: name.clone(), internal, ..Node::default() });
        self.snapshot.reports.insert(name.clone(), NodeReportStatus::default());
        self.snapshot.agents.insert(name, String::new());
    }

    pub(crate) fn node(&mut self, name: &str) -> &mut Node {
        self.snapshot.nodes.get_mut(name).unwrap()
    }

    pub(crate) fn listen(&mut self, node: &str, address: &str, port: u16) {
        let listener = HostListener { protocol: "TCP".into(), port, address: address.parse().unwrap() };
        self.snapshot.reports.entry(node.into()).or_default().listeners.push(listener);
    }

    pub(crate) fn l2(&mut self, node: &str) -> &mut L2Report {
        self.snapshot.reports.get_mut(node).unwrap().l2.get_or_insert_default()
    }

    /// Gives every node a link in these subnets. Of IPv6 the first is preferred.
    pub(crate) fn links(&mut self, subnets: &[&str]) {
        for (number, report) in (1..).zip(self.snapshot.reports.values_mut()) {
            let prefixes: Vec<_> = subnets.iter().filter(|subnet| subnet.contains(':')).take(1).collect();
            let mac = format!("02:00:00:00:00:{number:02x}");
            let link = json!({"name": "eth0", "mac": mac, "up": true, "primary": true, "subnets": subnets, "prefixes": prefixes});
            report.l2.get_or_insert_default().links = vec![serde_json::from_value(link).unwrap()];
        }
    }

    /// Settles, with the agents' answers to each new address.
    pub(crate) fn announce(&mut self) {
        for _ in 0..3 {
            self.settle();
            self.hold_all();
        }
    }

    /// Has n1 hold every layer-2 address that no other host answers for.
    pub(crate) fn hold_all(&mut self) {
        let conflicts: Vec<_> = self.l2("n1").conflicts.iter().map(|conflict| conflict.address).collect();
        let parts = self.snapshot.services.values().filter_map(Service::assignment).flat_map(|one| one.parts());
        let addresses = parts.filter(|part| part.l2).flat_map(|part| &part.addresses);
        let holding = |address| serde_json::from_value(json!({"address": address})).unwrap();
        let holdings = addresses.filter(|address| !conflicts.contains(address)).map(holding).collect();
        self.l2("n1").holdings = std::sync::Arc::new(holdings);
    }

    pub(crate) fn conflict(&mut self, address: &str) {
        self.l2("n1").conflicts.push(Conflict { address: address.parse().unwrap(), mac: "02:00:00:00:00:99".into() });
    }

    /// Creates or edits a Service on TCP/80 with these annotations, whose names lack `moorlb.io/`.
    pub(crate) fn ask(&mut self, name: &str, annotations: &[(&str, &str)]) {
        let annotations = annotations.iter().map(|(name, value)| (format!("moorlb.io/{name}"), json!(value)));
        self.apply(name, &["TCP/80"], json!({"annotations": serde_json::Map::from_iter(annotations)}));
    }

    /// Settles, and returns the Service's record.
    pub(crate) fn record(&mut self, name: &str) -> Assignment {
        self.settle().services.remove(&key(name)).unwrap().assignment
    }

    /// Creates or edits an IPv4 Service with a ready endpoint. `extra` has `annotations`, `labels` and spec fields.
    pub(crate) fn apply(&mut self, name: &str, ports: &[&str], mut extra: Value) {
        let key = key(name);
        let extra = extra.as_object_mut().unwrap();
        let (annotations, labels) = (extra.remove("annotations"), extra.remove("labels"));
        let entry = |port: &&str| {
            let (protocol, number) = port.split_once('/').unwrap();
            json!({"name": port, "protocol": protocol, "port": number.parse::<u16>().unwrap()})
        };
        let mut spec =
            json!({"type": "LoadBalancer", "ipFamilies": ["IPv4"], "ports": Value::from_iter(ports.iter().map(entry))});
        spec.as_object_mut().unwrap().append(extra);
        let metadata =
            json!({"namespace": key.namespace(), "name": key.name(), "annotations": annotations, "labels": labels});
        let mut service: Service =
            serde_json::from_value::<core::Service>(json!({"metadata": metadata, "spec": spec})).unwrap().into();
        self.now += 1;
        (service.created, service.status) = match self.snapshot.services.remove(&key) {
            Some(old) => (old.created, old.status),
            None => (self.now, Default::default()),
        };
        self.snapshot.services.insert(key, service);
        self.endpoints(name, &[("10.0.0.1", "n1", "ready")]);
    }

    /// Each is an address, a node, and `ready`, `draining` or `unready`. They listen on the Service's own ports.
    pub(crate) fn endpoints(&mut self, name: &str, endpoints: &[(&str, &str, &str)]) {
        let endpoint = |(address, node, state): &(&str, &str, &str)| Endpoint {
            address: address.parse().unwrap(),
            node: Some((*node).into()),
            pod: None,
            ready: *state == "ready",
            draining: *state == "draining",
        };
        let ports = self.service(name).ports.iter().map(|port| (port.name.clone(), port.port)).collect();
        let slice = Slice { service: key(name), ports, endpoints: endpoints.iter().map(endpoint).collect() };
        self.snapshot.slices.insert(key(name), slice);
    }

    pub(crate) fn service(&mut self, name: &str) -> &mut Service {
        self.snapshot.services.get_mut(&key(name)).unwrap()
    }

    pub(crate) fn delete(&mut self, name: &str) {
        self.snapshot.services.remove(&key(name));
    }

    /// Creates or edits a pool. Unless it says otherwise it only allocates, so that no agent has to confirm anything.
    pub(crate) fn pool(&mut self, name: &str, mut spec: Value) {
        spec.as_object_mut().unwrap().entry("announce").or_insert(json!([{"none": {}}]));
        self.now += 1;
        let new = Pool { name: name.into(), created: self.now, ..Pool::default() };
        self.snapshot.pools.entry(name.into()).or_insert(new).spec = serde_json::from_value(spec).unwrap();
    }

    pub(crate) fn plan(&self) -> Plan {
        assign::plan(Inputs { memory: &self.memory, ..Inputs::new(&self.snapshot, &self.settings, self.now) })
    }

    /// Returns whether anything changed.
    pub(crate) fn write(&mut self, key: &Key, decision: &Decision) -> bool {
        let status = &mut self.snapshot.services.get_mut(key).unwrap().status;
        let before = status.clone();
        (status.ingress, status.assignment) = (decision.ingress.clone(), Some(decision.assignment.clone()));
        *status != before
    }

    /// Plans and writes until nothing changes.
    pub(crate) fn settle(&mut self) -> Plan {
        for _ in 0..8 {
            let plan = self.plan();
            self.memory = plan.memory.clone();
            let mut changes = plan.services.iter().filter(|(key, decision)| self.write(key, decision)).count();
            for (name, verdict) in &plan.pools {
                let prefix = verdict.prefix.map(|prefix| prefix.to_string());
                let stored = &mut self.snapshot.pools.get_mut(name).unwrap().status.prefix;
                changes += usize::from(std::mem::replace(stored, prefix.clone()) != prefix);
            }
            if changes == 0 {
                return plan;
            }
        }
        panic!("the plan never settles");
    }

    /// Settles, then checks a Service's published addresses and reason, and that its message has `words` in it.
    #[track_caller]
    pub(crate) fn expect(&mut self, name: &str, addresses: &str, reason: &str, words: &str) {
        let decision = self.settle().services.remove(&key(name)).unwrap();
        let found = (text::join(&decision.ingress.addresses), decision.reason.to_string());
        assert_eq!(found, (addresses.to_owned(), reason.to_owned()), "{}", decision.message);
        assert!(decision.message.contains(words), "{:?} lacks {words:?}", decision.message);
    }
}
