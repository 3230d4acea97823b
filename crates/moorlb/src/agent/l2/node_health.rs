//! Health checks of the nodes that this one forwards to: sends what the prober asks for, and tells it what came.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::task::{Context, Poll};
use std::time::Duration;

use moorlb_announce::Time;
use moorlb_announce::health::{NodeCheck, NodeProbe, NodeProber, Reach, Sign};
use moorlb_announce::l2::echo::Echo;
use moorlb_announce::l2::neighbor::{Body, Message};
use moorlb_net::{Links, Mac};
use moorlb_plan::node::L2Plan;

use crate::segment::{Heard, Pingers, Segment, Sent};

pub(super) struct NodeHealth {
    prober: NodeProber,
    nodes: BTreeMap<IpAddr, Target>,
    others: usize,
    /// The link on which the other nodes check this one.
    own_link: Option<String>,
    /// Where each node last answered. Without the API server, its report may not say.
    macs: BTreeMap<IpAddr, Mac>,
    pingers: Pingers,
    answering: BTreeMap<String, Mac>,
    bonded: BTreeSet<String>,
}

struct Target {
    name: String,
    /// The link that it is a neighbour on.
    link: Option<String>,
    reported_mac: Option<Mac>,
}

impl NodeHealth {
    pub(super) fn new() -> Self {
        Self {
            prober: NodeProber::new(rand::random()),
            nodes: BTreeMap::new(),
            others: 0,
            own_link: None,
            macs: BTreeMap::new(),
            pingers: Pingers::default(),
            answering: BTreeMap::new(),
            bonded: BTreeSet::new(),
        }
    }

    pub(super) fn set_nodes(&mut self, plan: &L2Plan, links: &Links) {
        self.bonded.clone_from(&plan.bonded);
        self.answering.retain(|name, _| plan.bonded.contains(name));
        let target = |(address, name): (&IpAddr, &String)| {
            let link = links.facing(*address).map(|link| link.name.clone());
            (*address, Target { name: name.clone(), link, reported_mac: plan.watched_macs.get(address).copied() })
        };
        self.nodes = plan.watched.iter().map(target).collect();
        self.others = plan.others;
        let own_link = plan.own_address.filter(|_| plan.others > 0).and_then(|address| links.owning(address));
        self.own_link = own_link.map(|link| link.name.clone());
        self.macs.retain(|address, _| plan.watched.contains_key(address));
        self.pingers.follow(self.nodes.keys().copied(), None);
    }

    /// The names of the links that need a segment.
    pub(super) fn links(&self) -> impl Iterator<Item = &String> {
        self.nodes.values().flat_map(|node| &node.link).chain(&self.own_link)
    }

    /// Starts probing, leaving out the neighbours on `unusable` links, whose silence would be our own fault.
    pub(super) fn start_probing(&mut self, unusable: &BTreeSet<String>) {
        let reach = |(address, node): (&IpAddr, &Target)| match &node.link {
            Some(link) => (!unusable.contains(link)).then_some((*address, Reach::Neighbor)),
            None => Some((*address, Reach::Routed)),
        };
        self.prober.follow(&self.nodes.iter().filter_map(reach).collect(), self.others);
    }

    pub(super) fn presume_unreachable(&mut self, names: &BTreeSet<String>) {
        for (address, _) in self.nodes.iter().filter(|(_, node)| names.contains(&node.name)) {
            self.prober.presume_silent(*address);
        }
    }

    pub(super) fn observe(&mut self, heard: Heard<'_>, now: Time) {
        let (address, mac, sign) = match heard {
            Heard::Echo(echo) => {
                let Some(round_trip) = now.checked_sub(Duration::from_micros(echo.token)) else { return };
                (echo.address, echo.from, Sign::Echo(round_trip))
            }
            Heard::Neighbor(message) => {
                let Some((address, mac)) = message.binding() else { return };
                let is_reply = matches!(message.body, Body::Reply { .. });
                (address, mac, if is_reply { Sign::NeighborReply } else { Sign::NeighborRequest })
            }
        };
        let Some(Target { name, .. }) = self.nodes.get(&address) else { return };
        // Whatever teaches the kernel a new MAC must teach the echoes too, or pings would hide that they go astray.
        self.macs.insert(address, mac);
        // A balance-alb bond asks from one port and answers from another, so its agent's word goes first.
        let is_agents = matches!(heard, Heard::Echo(_));
        if self.bonded.contains(name) && (is_agents || !self.prober.agent_answers(address)) {
            self.answering.insert(name.clone(), mac);
        }
        self.prober.heard(address, sign, now);
    }

    /// Probes the node out of turn.
    pub(super) fn suspect(&mut self, name: &str, now: Time) {
        if let Some((address, _)) = self.nodes.iter().find(|(_, node)| node.name == name) {
            self.prober.suspect(*address, now);
        }
    }

    pub(super) fn poll_arrival(&self, context: &mut Context<'_>) -> Poll<()> {
        self.pingers.poll_arrival(context)
    }

    /// Sends the probes that are due, and returns the next deadline.
    pub(super) fn tick(&mut self, segments: &BTreeMap<String, Segment>, sent: &Sent, now: Time) -> Option<Time> {
        for (address, round_trip) in self.pingers.replies() {
            self.prober.heard(address, Sign::Ping(round_trip), now);
        }
        for (address, probe) in self.prober.tick(now) {
            let Some(node) = self.nodes.get(&address) else { continue };
            let segment = node.link.as_ref().and_then(|link| segments.get(link));
            let last_mac = self.macs.get(&address).copied();
            match (probe, segment) {
                // With its link down, a neighbour must not be reached by another way.
                (NodeProbe::Ping, _) if segment.is_some() || node.link.is_none() => self.pingers.send(address, sent),
                (NodeProbe::Ping, _) | (_, None) => {}
                // The last may be a switch's own, and the reported one out of date.
                (NodeProbe::Echo, Some(segment)) => {
                    let (from, token) = (segment.link.mac.unwrap_or_default(), now.as_micros() as u64);
                    for to in last_mac.into_iter().chain(node.reported_mac.filter(|mac| Some(*mac) != last_mac)) {
                        segment.send_echo(&Echo { from, to, is_reply: false, address, token }, sent);
                    }
                }
                (NodeProbe::Poll | NodeProbe::Resolve, Some(segment)) => {
                    let to = last_mac.filter(|_| probe == NodeProbe::Poll).unwrap_or(Mac::BROADCAST);
                    Message::poll(&segment.link, to, address).iter().for_each(|request| segment.send(request, sent));
                }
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

    pub(super) fn checks(&self) -> impl Iterator<Item = NodeCheck> {
        self.prober.checks()
    }
}
