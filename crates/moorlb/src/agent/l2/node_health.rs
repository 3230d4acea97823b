//! Health checks of the nodes that this one forwards to: by ARP or NDP on a shared link, by ping beyond a router.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::task::{Context, Poll};

use moorlb_announce::Time;
use moorlb_announce::health::{NodeProber, Reach};
use moorlb_announce::l2::neighbor::{Body, Message};
use moorlb_kernel::ping::Pinger;
use moorlb_net::{Family, Links, Mac};
use moorlb_plan::node::L2Plan;

use super::segment::Segment;

#[derive(Default)]
pub(super) struct NodeHealth {
    prober: NodeProber,
    nodes: BTreeMap<IpAddr, Target>,
    /// Where each node answered its last probe. One that did not is asked by broadcast, in case its MAC has changed.
    macs: BTreeMap<IpAddr, Mac>,
    pingers: BTreeMap<Family, Pinger>,
    answering: BTreeMap<String, Mac>,
    bonded: BTreeSet<String>,
}

struct Target {
    name: String,
    /// The link that it is a neighbour on.
    link: Option<String>,
}

impl NodeHealth {
    pub(super) fn set_nodes(&mut self, L2Plan { watched: nodes, bonded, .. }: &L2Plan, links: &Links) {
        self.bonded.clone_from(bonded);
        self.answering.retain(|name, _| bonded.contains(name));
        let target = |(address, name): (&IpAddr, &String)| {
            (*address, Target { name: name.clone(), link: links.facing(*address).map(|link| link.name.clone()) })
        };
        self.nodes = nodes.iter().map(target).collect();
        self.macs.retain(|address, _| nodes.contains_key(address));
        let routed = self.nodes.iter().filter(|(_, node)| node.link.is_none());
        let families: BTreeSet<_> = routed.map(|(address, _)| Family::of(*address)).collect();
        self.pingers.retain(|family, _| families.contains(family));
        for family in families {
            // Without a socket those nodes never answer, and so are never taken for dead.
            if let Entry::Vacant(entry) = self.pingers.entry(family)
                && let Ok(pinger) = Pinger::open(family)
            {
                entry.insert(pinger);
            }
        }
    }

    /// The names of the links that need a segment.
    pub(super) fn links(&self) -> impl Iterator<Item = &String> {
        self.nodes.values().flat_map(|node| &node.link)
    }

    /// Starts probing, leaving out the neighbours on `unusable` links, whose silence would be our own fault.
    pub(super) fn start_probing(&mut self, unusable: &BTreeSet<String>) {
        let reach = |(address, node): (&IpAddr, &Target)| match &node.link {
            Some(link) => (!unusable.contains(link)).then_some((*address, Reach::Neighbor)),
            None => Some((*address, Reach::Routed)),
        };
        self.prober.follow(&self.nodes.iter().filter_map(reach).collect());
    }

    pub(super) fn observe(&mut self, message: &Message, now: Time) {
        let Some((address, mac)) = message.binding() else { return };
        let Some(Target { name, .. }) = self.nodes.get(&address) else { return };
        self.prober.heard(address, now);
        self.macs.insert(address, mac);
        // A balance-alb bond asks from one port and answers from another.
        if self.bonded.contains(name) && !matches!(message.body, Body::Request { .. }) {
            self.answering.insert(name.clone(), mac);
        }
    }

    /// Probes the node out of turn.
    pub(super) fn suspect(&mut self, name: &str, now: Time) {
        if let Some((address, _)) = self.nodes.iter().find(|(_, node)| node.name == name) {
            self.prober.suspect(*address, now);
        }
    }

    pub(super) fn poll_arrival(&self, context: &mut Context<'_>) -> Poll<()> {
        // Each must be polled, to register its waker.
        let mut ready = false;
        for pinger in self.pingers.values() {
            ready |= pinger.poll_arrival(context).is_ready();
        }
        if ready { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Sends the probes that are due, and returns the next deadline.
    pub(super) fn tick(&mut self, segments: &BTreeMap<String, Segment>, now: Time) -> Option<Time> {
        for pinger in self.pingers.values() {
            for address in std::iter::from_fn(|| pinger.receive()).take(1024) {
                self.prober.heard(address, now);
            }
        }
        for address in self.prober.tick(now) {
            if let Some(link) = self.nodes.get(&address).and_then(|node| node.link.as_ref()) {
                let Some(segment) = segments.get(link) else { continue };
                let to = self.macs.remove(&address).unwrap_or(Mac::BROADCAST);
                if let Some(request) = Message::poll(&segment.link, to, address) {
                    segment.send(&request);
                }
            } else if let Some(pinger) = self.pingers.get(&Family::of(address)) {
                pinger.send(address).ok();
            }
        }
        self.prober.next_deadline()
    }

    /// The names of the nodes that fail the check.
    pub(super) fn unreachable(&self) -> BTreeSet<String> {
        let name = |address: &IpAddr| Some(self.nodes.get(address)?.name.clone());
        self.prober.silent().iter().filter_map(name).collect()
    }

    /// Only of bonds, whose MAC can change from one moment to the next.
    pub(super) fn answering(&self) -> &BTreeMap<String, Mac> {
        &self.answering
    }
}
