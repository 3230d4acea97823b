//! A simulated link: nodes with a kernel and an agent each, a gateway, and a clock that jumps to the next event.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use moorlb_announce::Time;
use moorlb_announce::l2::Packet;
use moorlb_announce::l2::election::{Election, Holding, SavedState};
use moorlb_announce::l2::neighbor::{Body, Message};
use moorlb_net::health::Fitness;
use moorlb_net::{Candidacies, Candidate, Link, Mac, mix};

pub(crate) const GATEWAY: Mac = Mac([2, 0, 0, 0, 0xff, 0xfe]);
const GATEWAY_ADDRESS: [u8; 4] = [10, 0, 255, 254];

/// From a holder's last heartbeat until its successor's announcement has arrived: 190 ms, and two frames' jitter.
pub(crate) const FAILOVER: Duration = Duration::from_micros(190_500);

pub(crate) fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub(crate) fn mac(node: usize) -> Mac {
    Mac([2, 0, 0, 0, (node >> 8) as u8, node as u8])
}

pub(crate) fn node_of(mac: Mac) -> usize {
    usize::from(mac.0[4]) << 8 | usize::from(mac.0[5])
}

pub(crate) fn own_address(node: usize) -> IpAddr {
    [10, 0, (node >> 8) as u8, node as u8].into()
}

/// The floating addresses, of alternating families.
pub(crate) fn floating(number: usize) -> IpAddr {
    match number % 2 {
        0 => [10, 1, (number >> 8) as u8, number as u8].into(),
        _ => [0x2001, 0xdb8, 0, 0, 0, 0, 0, number as u16].into(),
    }
}

fn without_fitness(mut packet: Packet) -> Packet {
    if let Packet::Agent(frame) = &mut packet {
        frame.fitness = None;
    }
    packet
}

pub(crate) struct Dice(pub u64);

impl Dice {
    pub(crate) fn roll(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        mix(self.0)
    }

    pub(crate) fn below(&mut self, limit: usize) -> usize {
        (self.roll() % limit as u64) as usize
    }
}

#[derive(Default)]
pub(crate) struct Node {
    pub agent: Option<Election>,
    pub powered: bool,
    /// Nodes hear only those on their side. The gateway is on side 0.
    pub side: usize,
    pub received: usize,
    pub fitness: Fitness,
    /// What its cable adds to each frame, either way.
    pub distance: Duration,
    /// Stands for a release that neither tells nor reads fitness.
    pub is_old: bool,
    /// While the agent is paused, what waits in its sockets.
    backlog: Option<Vec<Rc<Packet>>>,
    saved: SavedState,
    wake_at: Option<Time>,
    changes: u64,
    held: Vec<IpAddr>,
}

/// What happens to a node.
enum Event {
    Timer,
    Packet(Rc<Packet>),
    /// From that address, after that round trip.
    PingReply(IpAddr, Duration),
}

pub(crate) struct Lan {
    pub now: Time,
    pub dice: Dice,
    pub nodes: Vec<Node>,
    pub candidacies: Candidacies,
    pub has_gateway: bool,
    /// The nodes are told of the first address, and of no candidates.
    pub is_open: bool,
    /// No host answers ping.
    pub drops_ping: bool,
    /// The switch passes no frames between agents.
    pub drops_frames: bool,
    /// The switch answers ARP and NDP for nodes that are off, and for what they held.
    pub answers_arp: bool,
    pub loss_percent: usize,
    /// Each packet takes up to this long, so they overtake one another.
    pub jitter: Duration,
    /// The gateway's neighbour cache.
    pub cache: BTreeMap<IpAddr, Mac>,
    /// Addresses that the gateway itself answers for.
    pub squatted: Vec<IpAddr>,
    /// Each time that a node began to hold an address.
    pub takeovers: Vec<(Time, IpAddr, usize)>,
    /// If set, every packet sent.
    pub recording: Option<Vec<Packet>>,
    /// All ARP and NDP sent.
    pub messages: Vec<(Time, Message)>,
    queue: BinaryHeap<Reverse<(u64, usize)>>,
    events: Vec<Option<(usize, Event)>>,
}

impl Lan {
    /// Every node is a candidate for every address. No agent runs yet.
    pub(crate) fn new(seed: u64, nodes: usize, addresses: usize) -> Self {
        let all: Arc<[_]> = (0..nodes).map(|node| Candidate { mac: mac(node), tier: 0, preference: 0 }).collect();
        Self {
            now: Time::ZERO,
            dice: Dice(mix(seed)),
            nodes: (0..nodes).map(|_| Node { powered: true, ..Node::default() }).collect(),
            candidacies: (0..addresses).map(|number| (floating(number), all.clone())).collect(),
            has_gateway: true,
            is_open: false,
            drops_ping: false,
            drops_frames: false,
            answers_arp: false,
            loss_percent: 0,
            jitter: Duration::from_micros(200),
            cache: BTreeMap::new(),
            squatted: Vec::new(),
            takeovers: Vec::new(),
            recording: None,
            messages: Vec::new(),
            queue: BinaryHeap::new(),
            events: Vec::new(),
        }
    }

    /// Starts every agent and lets them settle.
    pub(crate) fn settled(mut self) -> Self {
        (0..self.nodes.len()).for_each(|node| self.start(node));
        self.run(ms(900));
        self.takeovers.clear();
        self
    }

    /// Brings the node to full health, from whatever state it is in.
    pub(crate) fn start(&mut self, node: usize) {
        let link = Link {
            mac: Some(mac(node)),
            addresses: IpNet::new(own_address(node), 16).into_iter().collect(),
            gateways: self.has_gateway.then_some(GATEWAY_ADDRESS.into()).into_iter().collect(),
            ..Link::default()
        };
        let seed = self.dice.roll();
        let state = &mut self.nodes[node];
        let start = || match self.is_open {
            true => Election::open(link, floating(0), state.saved.clone(), seed, self.now),
            false => Election::new(link, self.candidacies.clone(), state.saved.clone(), seed, self.now),
        };
        let agent = state.agent.get_or_insert_with(start);
        agent.set_fitness(state.fitness);
        state.backlog.take().into_iter().flatten().for_each(|packet| agent.receive(&packet, self.now));
        state.powered = true;
        self.step(node);
    }

    pub(crate) fn pause(&mut self, node: usize) {
        self.nodes[node].backlog.get_or_insert_default();
    }

    /// Ends the agent. Its node and its state directory stay.
    pub(crate) fn kill(&mut self, node: usize) {
        let node = &mut self.nodes[node];
        if let Some(agent) = node.agent.take() {
            node.saved = agent.saved_state();
            node.backlog = None;
            node.changes = 0;
        }
    }

    pub(crate) fn power_off(&mut self, node: usize) {
        self.nodes[node] = Node { side: self.nodes[node].side, ..Node::default() };
    }

    /// Changes the node's tier, or with `None` takes it off the list, in the view of `viewers`.
    pub(crate) fn rank(&mut self, node: usize, tier: Option<u8>, viewers: impl IntoIterator<Item = usize>) {
        let old = self.candidacies.values().next().cloned().unwrap_or_default();
        let others = old.iter().copied().filter(|candidate| candidate.mac != mac(node));
        let mut new: Vec<_> =
            others.chain(tier.map(|tier| Candidate { mac: mac(node), tier, preference: 0 })).collect();
        new.sort();
        let new: Arc<[_]> = new.into();
        self.candidacies.values_mut().for_each(|list| *list = new.clone());
        viewers.into_iter().for_each(|viewer| self.inform(viewer));
    }

    pub(crate) fn set_fitness(&mut self, node: usize, fitness: Fitness) {
        self.nodes[node].fitness = fitness;
        if let Some(agent) = &mut self.nodes[node].agent {
            agent.set_fitness(fitness);
            self.step(node);
        }
    }

    pub(crate) fn inform(&mut self, node: usize) {
        if let Some(agent) = &mut self.nodes[node].agent {
            agent.set_candidacies(self.candidacies.clone());
            self.step(node);
        }
    }

    /// The nodes that hold `address`, whether or not their agent is running.
    pub(crate) fn holders(&self, address: IpAddr) -> Vec<usize> {
        (0..self.nodes.len()).filter(|node| self.nodes[*node].held.contains(&address)).collect()
    }

    /// The one holder of `address`.
    #[track_caller]
    pub(crate) fn holding(&self, address: IpAddr) -> (usize, Holding) {
        let [node] = self.holders(address)[..] else { panic!("{address} is held by {:?}", self.holders(address)) };
        let holding = self.nodes[node].agent.iter().flat_map(Election::holdings).find(|held| held.address == address);
        (node, holding.expect("the holder's agent runs").clone())
    }

    /// Has the gateway ask for `address` afresh.
    pub(crate) fn ask(&mut self, address: IpAddr) {
        self.cache.remove(&address);
        let body = Body::Request { target: address, requester: Some(GATEWAY_ADDRESS.into()), requester_mac: GATEWAY };
        self.send(0, Packet::Neighbor(Message { from: GATEWAY, to: Mac::BROADCAST, body }));
    }

    pub(crate) fn run(&mut self, span: Duration) {
        let end = self.now + span;
        while let Some(&Reverse((at, id))) = self.queue.peek().filter(|next| next.0.0 <= end.as_micros() as u64) {
            self.queue.pop();
            self.now = Duration::from_micros(at);
            match self.events[id].take() {
                Some((node, Event::Packet(packet))) => self.deliver(node, packet),
                Some((node, Event::PingReply(address, round_trip))) => {
                    let state = &mut self.nodes[node];
                    if let Some(agent) = state.agent.as_mut().filter(|_| state.backlog.is_none()) {
                        agent.receive_ping_reply(address, round_trip, self.now);
                        self.step(node);
                    }
                }
                Some((node, Event::Timer)) if self.nodes[node].wake_at == Some(self.now) => {
                    self.nodes[node].wake_at = None;
                    self.step(node);
                }
                _ => {}
            }
        }
        self.now = end;
    }

    pub(crate) fn send(&mut self, side: usize, packet: Packet) {
        self.recording.iter_mut().for_each(|recording| recording.push(packet.clone()));
        let (from, to) = match &packet {
            Packet::Neighbor(message) => {
                self.messages.push((self.now, *message));
                self.answer_in_the_switch(message);
                (message.from, message.to)
            }
            Packet::Agent(_) if self.drops_frames => return,
            Packet::Agent(frame) => (frame.from, frame.to),
        };
        let (packet, gateway) = (Rc::new(packet), self.nodes.len());
        let one = node_of(to).min(gateway);
        for node in if to == Mac::BROADCAST { 0..=gateway } else { one..=one } {
            let reached =
                self.nodes.get(node).map_or(0, |node| node.side) == side && node != node_of(from).min(gateway);
            if reached && let Some(delay) = self.crossing(node_of(from), node) {
                self.schedule(self.now + delay, node, Event::Packet(packet.clone()));
            }
        }
    }

    /// How long a frame takes between two hosts, unless it is lost.
    fn crossing(&mut self, from: usize, to: usize) -> Option<Duration> {
        let distance: Duration = [from, to].iter().filter_map(|end| self.nodes.get(*end)).map(|end| end.distance).sum();
        let arrives = self.dice.below(100) >= self.loss_percent;
        arrives.then(|| distance + Duration::from_micros(50 + self.dice.below(self.jitter.as_micros() as usize) as u64))
    }

    fn answer_in_the_switch(&mut self, request: &Message) {
        let Some(owner) =
            self.cache.get(&request.subject()).copied().or_else(|| self.owner(request.subject()).map(mac))
        else {
            return;
        };
        let is_off = self.nodes.get(node_of(owner)).is_some_and(|node| !node.powered);
        if let Some(answer) = request.answer(owner, owner).filter(|_| self.answers_arp && is_off) {
            let node = node_of(request.from).min(self.nodes.len());
            self.schedule(self.now + Duration::from_micros(50), node, Event::Packet(Rc::new(Packet::Neighbor(answer))));
        }
    }

    /// The node that has this address as its own.
    fn owner(&self, address: IpAddr) -> Option<usize> {
        (0..self.nodes.len()).find(|node| own_address(*node) == address)
    }

    fn ping(&mut self, node: usize, address: IpAddr) {
        let target = self.owner(address).unwrap_or(self.nodes.len());
        let (side, powered) = self.nodes.get(target).map_or((0, true), |target| (target.side, target.powered));
        if powered
            && !self.drops_ping
            && side == self.nodes[node].side
            && let Some((out, back)) = self.crossing(node, target).zip(self.crossing(target, node))
        {
            self.schedule(self.now + out + back, node, Event::PingReply(address, out + back));
        }
    }

    fn schedule(&mut self, at: Time, node: usize, event: Event) {
        self.queue.push(Reverse((at.as_micros() as u64, self.events.len())));
        self.events.push(Some((node, event)));
    }

    fn deliver(&mut self, node: usize, packet: Rc<Packet>) {
        let message = if let Packet::Neighbor(message) = &*packet { Some(*message) } else { None };
        let asked =
            message.and_then(|m| if let Body::Request { target, .. } = m.body { Some((m, target)) } else { None });
        let Some(state) = self.nodes.get_mut(node) else {
            self.cache.extend(message.and_then(|message| message.binding()));
            let own = |target: &IpAddr| *target == IpAddr::from(GATEWAY_ADDRESS) || self.squatted.contains(target);
            let answer = asked.filter(|(_, target)| own(target)).and_then(|(ask, _)| ask.answer(GATEWAY, GATEWAY));
            return answer.into_iter().for_each(|answer| self.send(0, Packet::Neighbor(answer)));
        };
        state.received += 1;
        let packet = if state.is_old { Rc::new(without_fitness((*packet).clone())) } else { packet };
        match (&mut state.backlog, &mut state.agent) {
            (Some(backlog), _) => backlog.push(packet),
            (None, Some(agent)) => agent.receive(&packet, self.now),
            (None, None) => {}
        }
        let (side, powered) = (state.side, state.powered);
        let asked = asked.filter(|(_, target)| powered && *target == own_address(node));
        if let Some(answer) = asked.and_then(|(ask, _)| ask.answer(mac(node), mac(node))) {
            self.send(side, Packet::Neighbor(answer));
        }
        self.step(node);
    }

    fn step(&mut self, node: usize) {
        let state = &mut self.nodes[node];
        let Some(agent) = state.agent.as_mut().filter(|_| state.backlog.is_none()) else { return };
        let deadline = agent.tick(self.now).map(|at| at.max(self.now + Duration::from_micros(1)));
        let deadline = deadline.map(|at| Duration::from_micros(at.as_nanos().div_ceil(1000) as u64));
        let mut packets = agent.take_packets();
        let pings = agent.take_pings();
        if state.is_old {
            packets = packets.into_iter().map(without_fitness).collect();
        }
        let side = state.side;
        if state.changes != agent.changes() {
            state.changes = agent.changes();
            let held: Vec<_> = agent.holdings().map(|holding| holding.address).collect();
            let new = held.iter().filter(|address| state.held.binary_search(address).is_err());
            self.takeovers.extend(new.map(|address| (self.now, *address, node)));
            state.held = held;
        }
        if let Some(at) = deadline.filter(|at| state.wake_at.is_none_or(|wake| *at < wake || wake <= self.now)) {
            state.wake_at = Some(at);
            self.schedule(at, node, Event::Timer);
        }
        packets.into_iter().for_each(|packet| self.send(side, packet));
        pings.into_iter().for_each(|address| self.ping(node, address));
    }
}
