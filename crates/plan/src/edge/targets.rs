//! Where the edge sends a Service port's clients.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use moorlb_api::Reason;
use moorlb_api::names::{EXCLUDE_LABEL, annotation};
use moorlb_api::pool::AddressPoolSpec;
use moorlb_net::{Family, PortRange, Ports, Target};

use super::{Context, Problem, Reach, Via};
use crate::eligibility::ineligible;
use crate::endpoints::usable;
use crate::model::{Node, Service};

/// One Service port, in one family.
struct Demand<'a> {
    family: Family,
    service: &'a Service,
    port: PortRange,
    node_port: Result<u16, String>,
    weights: Weights<'a>,
}

/// Under policy Local, how many usable endpoints each node has. Under Cluster every node will do.
struct Weights<'a>(Option<BTreeMap<&'a str, u32>>);

impl Context<'_, '_> {
    /// Targets of the `preferred` family if there are any, else of the other: a proxy can cross between them.
    pub(super) fn targets(
        &self,
        service: &Service,
        reach: Reach<'_>,
        via: Via,
        preferred: Family,
    ) -> Result<Vec<Target>, Problem> {
        let port = reach.ports();
        let (all, node_port) = match reach {
            Reach::Port(own) => {
                let remedy = || format!("{port} has no NodePort. Set spec.allocateLoadBalancerNodePorts to true.");
                (self.endpoints.targets(service, own), own.node_port.ok_or_else(remedy))
            }
            Reach::Range(_) => {
                let remedy = "A range is reached at the address that MoorLB gives a Service of its own class";
                (self.endpoints.without_ports(service), Err(format!("{port} has no NodePorts. {remedy}.")))
            }
        };
        let other = if preferred == Family::V4 { Family::V6 } else { Family::V4 };
        let mut problem = None;
        for family in [preferred, other].into_iter().filter(|family| service.families.contains(family)) {
            let of_family: Vec<_> = all.iter().copied().filter(|target| target.family() == family).collect();
            let endpoints = usable(&of_family, |target| target.endpoint);
            if endpoints.is_empty() {
                continue;
            }
            let mut counts = BTreeMap::new();
            for node in endpoints.iter().filter_map(|target| target.endpoint.node.as_deref()) {
                *counts.entry(node).or_default() += 1;
            }
            let weights = Weights(service.local_policy.then_some(counts));
            match self.targets_for(&Demand { family, service, port, node_port: node_port.clone(), weights }, via) {
                Ok(targets) => return Ok(targets),
                Err(cause) => problem = problem.or(Some(cause)),
            }
        }
        Err(problem.unwrap_or_else(|| {
            let message = format!("{} has no ready endpoint. Check spec.selector and the pods' readiness.", port);
            (Reason::NoEndpoints, message)
        }))
    }

    fn targets_for(&self, demand: &Demand<'_>, via: Via) -> Result<Vec<Target>, Problem> {
        let published = || self.published(demand);
        let node_ports = || self.node_ports(demand);
        match via {
            Via::Addresses => published(),
            Via::NodePorts => node_ports(),
            // A published address would hold the edge's own address against the source ranges. NodePorts have none.
            Via::Auto if demand.service.request.allowed.is_some() => {
                node_ports().or_else(|cause| published().or(Err(cause)))
            }
            Via::Auto => published().or_else(|_| node_ports()),
        }
    }

    fn published(
        &self,
        &Demand { family, service, port, ref weights, .. }: &Demand<'_>,
    ) -> Result<Vec<Target>, Problem> {
        let ingress = &service.status.ingress;
        // A port in error at those addresses is answered by someone else.
        let held = service.assignment().filter(|_| port.first < port.last);
        let holds = |ports: &Ports| port.without(ports.within(port)).is_empty();
        let works = !ingress.ports.contains(&(port.start(), false))
            && held.is_none_or(|held| holds(&held.ports) || held.shares.iter().any(|share| holds(&share.ports)));
        let addresses: BTreeSet<_> = ingress.addresses.iter().filter(|a| works && Family::of(**a) == family).collect();
        let target = |&address: &IpAddr| {
            let has_it = |node: &&Node| node.addresses().any(|own| own == address);
            let node = weights.0.as_ref().and_then(|_| self.snapshot.nodes.values().find(has_it));
            let weight = node.map_or(Some(1), |node| weights.of(node))?;
            Some(Target { address: (address, port.first).into(), weight })
        };
        or_problem(addresses.into_iter().filter_map(target).collect(), || {
            format!("{} has no published address that leads to an endpoint. Wait for one, or change --via.", port)
        })
    }

    fn node_ports(&self, demand: &Demand<'_>) -> Result<Vec<Target>, Problem> {
        let &Demand { family, service, port, ref weights, .. } = demand;
        let node_port = demand.node_port.clone().map_err(|message| (Reason::InvalidRequest, message))?;
        let no_pool = AddressPoolSpec::default();
        let nodes = self.snapshot.nodes.values().filter(|node| ineligible(node, service, &no_pool).is_none());
        let target = |node: &Node| {
            let internal = node.internal.iter().copied().find(|address| Family::of(*address) == family);
            let address = internal.filter(|_| !self.settings.external_addresses).or(node.published(family))?;
            Some(Target { address: (address, node_port).into(), weight: weights.of(node)? })
        };
        or_problem(nodes.filter_map(target).collect(), || {
            let nodes = if service.local_policy { "node with an endpoint" } else { "node" };
            format!(
                "No {nodes} can take {}: each is being deleted, has no {family} address, has the label \
                 {EXCLUDE_LABEL} or does not match {}. Change that for one of them.",
                port,
                annotation::NODE_SELECTOR
            )
        })
    }
}

impl Weights<'_> {
    fn of(&self, node: &Node) -> Option<u32> {
        self.0.as_ref().map_or(Some(1), |counts| counts.get(node.name.as_str()).copied())
    }
}

fn or_problem(targets: Vec<Target>, message: impl FnOnce() -> String) -> Result<Vec<Target>, Problem> {
    if targets.is_empty() { Err((Reason::NoEligibleNodes, message())) } else { Ok(targets) }
}
