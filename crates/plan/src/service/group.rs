//! How a frontend's endpoints are divided between eBPF, which picks a node, and nftables, which picks a pod.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use moorlb_net::rules::{Backend, BackendGroup, Path, Pod, Share, Spread};
use moorlb_net::{NodeId, Protocol, stable_hash};

use crate::endpoints::{Target, usable};
use crate::model::Service;
use crate::obstacle::Obstacle;
use crate::path::{Arrival, Policy};
use crate::topology::Host;

/// A backend that gets new outside connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Destination {
    pub address: IpAddr,
    /// `None` stands for the route's target port.
    pub port: Option<u16>,
    pub node: NodeId,
    pub path: Path,
}

/// Collects one Service's distinct groups of backends.
pub(super) struct Grouping<'a> {
    host: &'a Host,
    service: &'a Service,
    delegated: bool,
    groups: Vec<(BackendGroup, Vec<Destination>)>,
}

impl<'a> Grouping<'a> {
    pub(super) fn new(host: &'a Host, service: &'a Service, delegated: bool) -> Self {
        Self { host, service, delegated, groups: Vec::with_capacity(1) }
    }

    /// Returns the position of the group for these endpoints, which are all of one family. `out` is sorted.
    pub(super) fn add(
        &mut self,
        targets: &[Target<'a>],
        out: &[IpAddr],
        arrival: &Arrival<'a>,
        protocol: Protocol,
    ) -> usize {
        let group =
            if self.delegated { Default::default() } else { self.divide_without(out, targets, arrival, protocol) };
        self.groups.iter().position(|known| *known == group).unwrap_or_else(|| {
            self.groups.push(group);
            self.groups.len() - 1
        })
    }

    pub(super) fn finish(self) -> (Vec<BackendGroup>, Vec<Vec<Destination>>) {
        let count = self.groups.len();
        let mut parts = (Vec::with_capacity(count), Vec::with_capacity(count));
        parts.extend(self.groups);
        parts
    }

    /// The health check never leaves a client without a pod that it would have had.
    fn divide_without(
        &self,
        out: &[IpAddr],
        targets: &[Target<'a>],
        arrival: &Arrival<'a>,
        protocol: Protocol,
    ) -> (BackendGroup, Vec<Destination>) {
        if out.is_empty() {
            return self.divide(targets, arrival, protocol);
        }
        let kept = select(targets, |target| out.binary_search(&target.address.ip()).is_err());
        let alive =
            select(&kept, |target| target.endpoint.serves() && !self.host.unreachable.contains(&node_of(target)));
        if alive.iter().any(|target| arrival.choose(target.endpoint.node.as_deref()).path.is_some()) {
            return self.divide(&kept, arrival, protocol);
        }
        let (mut group, destinations) = self.divide(targets, arrival, protocol);
        if !alive.is_empty() {
            group.inside = self.backends(&self.choose_from(&alive));
        }
        (group, destinations)
    }

    fn divide(
        &self,
        targets: &[Target<'a>],
        arrival: &Arrival<'a>,
        protocol: Protocol,
    ) -> (BackendGroup, Vec<Destination>) {
        let Policy { hands_over, forbids_nat, .. } = arrival.policy;
        let healthy = select(targets, |target| !self.host.unreachable.contains(&node_of(target)));
        let mut inside = self.choose_from(&healthy);
        if inside.is_empty() {
            // If every node with a pod fails the health check, the fault is more likely ours.
            inside = self.choose_from(targets);
        }
        let own = self.choose_from(&select(targets, |target| target.is_on(self.host.name())));
        let [local, direct, tunnel, nat] = by_path(&healthy, arrival);

        let keeps_flows = arrival.is_steered() && (hands_over || forbids_nat);
        let has_only_own_pods = keeps_flows && nat.is_empty() && !local.is_empty();
        // With nothing to hand over, nftables picks among all the pods by itself.
        let leaves_all_to_nftables = !forbids_nat && direct.is_empty() && tunnel.is_empty() && !has_only_own_pods;
        let some_by_nat = !leaves_all_to_nftables && !nat.is_empty();
        let outside = match (forbids_nat, some_by_nat) {
            (true, _) => own.clone(),
            (false, true) => self.choose_from(&nat),
            (false, false) => inside.clone(),
        };

        let mut destinations = Vec::new();
        let mut shares = BTreeMap::new();
        if leaves_all_to_nftables {
            let path = |target: &Target<'_>| if target.is_on(self.host.name()) { Path::Local } else { Path::Nat };
            destinations.extend(outside.iter().map(|target| destination(target, path(target))));
            shares.extend((!outside.is_empty()).then_some((NodeId::of(""), (1, Path::Nat))));
        } else {
            // A node's weight counts all its pods, though nftables may have room for fewer.
            for (path, all, listed) in [
                (Path::Local, &local, &own),
                (Path::Direct, &direct, &direct),
                (Path::Tunnel, &tunnel, &tunnel),
                (Path::Nat, &nat, &outside),
            ] {
                all.iter().for_each(|target| shares.entry(node_of(target)).or_insert((0, path)).0 += 1);
                destinations.extend(listed.iter().filter(|_| !all.is_empty()).map(|target| destination(target, path)));
            }
            destinations.sort();
        }
        destinations.shrink_to_fit();
        if protocol != Protocol::Tcp && (hands_over || !forbids_nat) {
            // A flow that was handed to a node stays there for as long as the node has a pod.
            let serving = healthy.iter().filter(|target| target.endpoint.ready || target.endpoint.draining);
            // Under `nat` the path is not probed.
            for target in serving {
                let node = target.endpoint.node.as_deref();
                let may_work = |path: &Path| matches!(arrival.reaches(*path, node), Ok(()) | Err(Obstacle::Probing));
                let path = [Path::Direct, Path::Tunnel].into_iter().find(may_work);
                if let Some(path) = path.filter(|_| !target.is_on(self.host.name())) {
                    shares.entry(node_of(target)).or_insert((0, path));
                }
            }
        }

        let serves = keeps_flows && !own.is_empty();
        let is_steered = !self.host.uplinks().is_empty();
        let spread = is_steered.then(|| Spread {
            shares: shares.into_iter().map(|(node, (weight, path))| Share { node, weight, path }).collect(),
            pods: self.sticky_pods(&destinations),
            serves,
            relays: !forbids_nat,
            tunnels: arrival.policy.allows(Path::Tunnel),
        });
        let [inside, outside, own] = [&inside, &outside, &own].map(|targets| self.backends(targets));
        let group = BackendGroup {
            local: if serves && own != outside { own } else { Arc::default() },
            outside: if outside == inside { Arc::clone(&inside) } else { outside },
            inside,
            draining: self.backends(&select(targets, |target| target.endpoint.draining)),
            spread,
        };
        (group, destinations)
    }

    /// Those that get new flows. Beyond the limit each node keeps its own pods and a share of the others, so that all
    /// get traffic.
    fn choose_from(&self, targets: &[Target<'a>]) -> Vec<Target<'a>> {
        let name = self.host.name();
        let mut chosen = usable(targets, |target| target.endpoint);
        if chosen.len() > BackendGroup::MAX_BACKENDS {
            let draw = |target: &Target<'_>| stable_hash(&[name.as_bytes(), target.address.to_string().as_bytes()]);
            chosen.sort_by_cached_key(|target| (!target.is_on(name), draw(target)));
            chosen.truncate(BackendGroup::MAX_BACKENDS);
            chosen.sort_by_key(|target| target.address);
        }
        chosen
    }

    fn backends(&self, targets: &[Target<'_>]) -> Arc<[Backend]> {
        let backend = |target: &Target<'_>| Backend {
            address: target.address.ip(),
            port: own_port(target),
            local: target.is_on(self.host.name()),
        };
        if targets.is_empty() { Arc::default() } else { targets.iter().map(backend).collect() }
    }

    /// Beyond the limit every node leaves out the same pods.
    fn sticky_pods(&self, destinations: &[Destination]) -> Arc<[Pod]> {
        if !self.service.affinity {
            return Arc::default();
        }
        let pod = |&Destination { address, node, path, .. }| Pod { address, node, path };
        let mut pods: Vec<_> = destinations.iter().map(pod).collect();
        pods.dedup_by_key(|pod| pod.address);
        if pods.len() > BackendGroup::MAX_BACKENDS {
            pods.sort_by_cached_key(|pod| moorlb_net::affinity::priority(pod.address));
            pods.truncate(BackendGroup::MAX_BACKENDS);
            pods.sort_by_key(|pod| pod.address);
        }
        pods.into()
    }
}

/// The endpoints that get new outside connections by the local path, the direct one, the tunnel and nat.
fn by_path<'a>(targets: &[Target<'a>], arrival: &Arrival<'a>) -> [Vec<Target<'a>>; 4] {
    let with_path = |target: &Target<'a>| Some((*target, arrival.choose(target.endpoint.node.as_deref()).path?));
    let reachable: Vec<_> = targets.iter().filter_map(with_path).collect();
    let chosen = usable(&reachable, |(target, _)| target.endpoint);
    let going = |wanted| chosen.iter().filter(|(_, path)| *path == wanted).map(|(target, _)| *target).collect();
    [Path::Local, Path::Direct, Path::Tunnel, Path::Nat].map(going)
}

fn select<'a>(targets: &[Target<'a>], is_wanted: impl Fn(&Target<'a>) -> bool) -> Vec<Target<'a>> {
    targets.iter().copied().filter(is_wanted).collect()
}

fn node_of(target: &Target<'_>) -> NodeId {
    NodeId::of(target.endpoint.node.as_deref().unwrap_or_default())
}

fn own_port(target: &Target<'_>) -> Option<u16> {
    Some(target.address.port()).filter(|number| *number != 0)
}

fn destination(target: &Target<'_>, path: Path) -> Destination {
    Destination { address: target.address.ip(), port: own_port(target), node: node_of(target), path }
}
