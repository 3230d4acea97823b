//! The nodes, and the ports on them that are not a Service's to take.

use std::collections::HashMap;

use moorlb_compat::{self as compat, servicelb};
use moorlb_net::{Listener, PortRange, stable_hash};

use crate::eligibility::{NotServing, not_serving};
use crate::model::{Key, Node, Snapshot};
use crate::topology::{Host, Topology};

pub(in crate::assign) struct Hosts<'a> {
    /// Sorted by name.
    pub(super) all: Vec<Candidate<'a>>,
    /// ServiceLB's allow-list mode.
    pub(super) allow_list: bool,
    pub(in crate::assign) bypassing_cni: Option<&'a str>,
    /// A node whose agent runs beside that CNI, and is too old to forward there.
    pub(in crate::assign) cannot_masquerade: Option<&'a str>,
    /// A node whose kube-proxy is in IPVS mode.
    pub(in crate::assign) ipvs: Option<&'a str>,
}

/// A node, with what only the controller knows of it.
pub(super) struct Candidate<'a> {
    pub(super) host: &'a Host,
    pub(super) hash: u64,
    pub(super) not_serving: Option<NotServing<'a>>,
    /// The port of its agent's metrics.
    pub(super) agent_port: Option<u16>,
    pods: Vec<(Listener, &'a Key)>,
}

impl<'a> Hosts<'a> {
    pub(in crate::assign) fn of(snapshot: &'a Snapshot, topology: &'a Topology) -> Self {
        let mut pods: HashMap<&str, Vec<_>> = HashMap::new();
        for (key, pod) in &snapshot.host_port_pods {
            pods.entry(&pod.node).or_default().extend(pod.ports.iter().map(|port| (*port, key)));
        }
        let nodes = || snapshot.nodes.values();
        let facts = |node: &Node| snapshot.reports.get(&node.name)?.host.as_ref();
        let candidate = |host: &'a Host| Candidate {
            host,
            hash: stable_hash(&[host.name().as_bytes()]),
            not_serving: not_serving(&host.node, snapshot),
            agent_port: facts(&host.node).and_then(|facts| facts.metrics_port),
            pods: pods.remove(host.name()).unwrap_or_default(),
        };
        Self {
            all: topology.hosts().map(candidate).collect(),
            allow_list: nodes().any(|node| compat::first(&node.labels, servicelb::ENABLE).is_some()),
            bypassing_cni: nodes().find_map(|node| snapshot.reports.get(&node.name)?.bypassing_cni.as_deref()),
            cannot_masquerade: snapshot.agents.keys().map(String::as_str).find(|node| {
                snapshot
                    .reports
                    .get(*node)
                    .is_some_and(|report| report.bypassing_cni.is_some() && !report.can_masquerade)
            }),
            ipvs: nodes().find(|node| facts(node).is_some_and(|facts| facts.ipvs)).map(|node| node.name.as_str()),
        }
    }

    pub(super) fn named(&self, name: &str) -> Option<&Candidate<'a>> {
        self.all.get(self.all.binary_search_by_key(&name, |candidate| candidate.host.name()).ok()?)
    }
}

impl<'a> Candidate<'a> {
    /// The hostPorts among these, each with its pod.
    pub(super) fn pods_in(&self, ports: PortRange) -> impl Iterator<Item = (Listener, &'a Key)> {
        self.pods.iter().copied().filter(move |(listener, _)| ports.contains(listener.port))
    }
}
