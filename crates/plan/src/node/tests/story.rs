//! One Service on three nodes.

use std::collections::BTreeSet;

use moorlb_api::report::NodeReportStatus;
use moorlb_net::health::{PathId, Verdict};
use moorlb_net::rules::Backend;
use moorlb_net::tunnel::{DEFAULT_PORT, Secret};
use moorlb_net::{Family, Link, Links, Mac, NodeId};

use super::planned;
use crate::bgp::Routing;
use crate::entry::Entries;
use crate::l2::Lan;
use crate::mode::{Mode, Summary};
use crate::model::{Assignment, Endpoint, Key, Node, NodeShare, Service, ServicePort, Slice, Snapshot};
use crate::node::{NodePlan, Observations, TunnelFacts};
use crate::view::Derived;

/// Nodes `a` and `b` share a subnet and `c` is on another. All probes of a kind give one verdict.
pub(super) struct Story {
    pub(super) snapshot: Snapshot,
    pub(super) probes_show: Verdict,
    /// `None` turns the tunnel off.
    pub(super) tunnel_shows: Option<Verdict>,
    pub(super) secret: Secret,
    pub(super) unreachable: BTreeSet<String>,
    pub(super) without_egress_hook: BTreeSet<u32>,
}

const NODES: [(&str, &str); 3] = [("a", "192.0.2.1/24"), ("b", "192.0.2.2/24"), ("c", "198.51.100.3/24")];

pub(super) fn links(node: &str) -> Links {
    let (_, address) = NODES.iter().find(|(name, _)| *name == node).unwrap();
    let (mac, addresses) = (Some(Mac([2, 0, 0, 0, 0, node.as_bytes()[0]])), vec![address.parse().unwrap()]);
    Links(vec![Link { index: 2, name: "eth0".into(), mac, up: true, addresses, ..Link::default() }])
}

impl Story {
    /// One letter for each pod, naming its node. A capital is draining.
    pub(super) fn new(port: &str, pods: &str) -> Self {
        Self::judged(port, pods, Verdict::Direct)
    }

    pub(super) fn judged(port: &str, pods: &str, probes_show: Verdict) -> Self {
        Self::with_verdicts(port, pods, probes_show, None)
    }

    pub(super) fn with_verdicts(port: &str, pods: &str, probes_show: Verdict, tunnel_shows: Option<Verdict>) -> Self {
        let (key, port) = (Key::new("default", "web"), port.parse().unwrap());
        let mut story = Self {
            snapshot: Snapshot::default(),
            probes_show,
            tunnel_shows,
            secret: Secret::new(b"the cluster's secret"),
            unreachable: BTreeSet::new(),
            without_egress_hook: BTreeSet::new(),
        };
        for (name, _) in NODES {
            let internal = vec![links(name).0[0].addresses[0].addr()];
            story.snapshot.nodes.insert(name.into(), Node { name: name.into(), internal, ..Node::default() });
        }
        let endpoint = |(number, node): (u8, char)| Endpoint {
            address: [10, 0, 0, number].into(),
            node: Some(node.to_lowercase().to_string().into()),
            pod: None,
            ready: node.is_lowercase(),
            draining: node.is_uppercase(),
        };
        let endpoints = (0..).zip(pods.chars()).map(endpoint).collect();
        let slice = Slice { service: key.clone(), ports: vec![(String::new(), port)], endpoints };
        story.snapshot.slices.insert(key.clone(), slice);
        let mut service = Service { key: key.clone(), wants_load_balancer: true, ..Service::default() };
        service.families = vec![Family::V4];
        service.ports = vec![ServicePort { name: String::new(), port, target: String::new(), node_port: None }];
        let shares = vec![NodeShare { nodes: vec!["a".into()], ports: [port].into_iter().collect() }];
        service.status.assignment = Some(Assignment { pool: "nodes".into(), shares, ..Assignment::default() });
        story.snapshot.services.insert(key, service);
        story.with(|_| {})
    }

    pub(super) fn with(mut self, change: impl FnOnce(&mut Service)) -> Self {
        change(self.snapshot.services.values_mut().next().unwrap());
        for (name, _) in NODES.iter().chain(&NODES) {
            let steer = Some(self.plan(name, &links(name)).steering().clone());
            self.snapshot.reports.insert((*name).into(), NodeReportStatus { steer, ..NodeReportStatus::default() });
        }
        self
    }

    pub(super) fn plan(&self, node: &str, links: &Links) -> NodePlan {
        let mut observations = Observations {
            links: links.clone(),
            unreachable: self.unreachable.clone(),
            without_egress_hook: self.without_egress_hook.clone(),
            tunnel: TunnelFacts {
                port: self.tunnel_shows.map_or(0, |_| DEFAULT_PORT),
                secret: Some(self.secret.clone()),
                ..TunnelFacts::default()
            },
            ..Observations::default()
        };
        let verdict = |path: &PathId| self.tunnel_shows.filter(|_| path.is_tunnel()).unwrap_or(self.probes_show);
        // First the direct paths, then the tunnels that their verdicts call for.
        for _ in 0..2 {
            let plan = planned(&self.snapshot, node, &observations);
            observations.verdicts = plan.probes().keys().map(|path| (path.clone(), verdict(path))).collect();
        }
        planned(&self.snapshot, node, &observations)
    }

    /// What `a` does: each node's weight and path, then the pods for nat flows and for flows kept here.
    pub(super) fn division(&self) -> String {
        let plan = self.plan("a", &links("a"));
        let rules = plan.rules().values().next().unwrap();
        let route = &rules.groups[rules.routes[0].group];
        let shares = route.spread.as_ref().map(|spread| &spread.shares[..]).unwrap_or_default();
        let share = |name: &str| {
            let share = shares.iter().find(|share| share.node == NodeId::of(name))?;
            Some(format!("{} {name}{}, ", share.path, share.weight))
        };
        let pods =
            |list: &[Backend]| list.iter().map(|pod| pod.address.to_string()[7..].to_owned()).collect::<String>();
        let shares: String = ["", "a", "b", "c"].into_iter().filter_map(share).collect();
        format!("{shares}outside [{}], local [{}]", pods(&route.outside), pods(&route.local))
    }

    pub(super) fn verdict(&self) -> (Mode, bool, String) {
        let (snapshot, service) = (&self.snapshot, self.snapshot.services.values().next().unwrap());
        let derived = Derived::of(snapshot);
        let view = derived.view(snapshot);
        let entries = Entries { view: &view, lan: &Lan::of(snapshot), routing: &Routing::of(&view) };
        let summary = Summary::of(&entries, service, service.assignment().unwrap()).unwrap();
        (summary.mode, summary.falls_short().is_some(), summary.message())
    }
}
