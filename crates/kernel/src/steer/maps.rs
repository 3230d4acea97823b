//! The maps that belong to no Service: the settings, the peers, what has been heard and seen of them, and the flows.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use aya::Pod;
use aya::maps::{Array, HashMap, Map, MapData, MapError};
use moorlb_net::health::{Clients, Hop, Seen};
use moorlb_net::rules::Neighbors;
use moorlb_net::tunnel::{self, TunnelPeer};
use moorlb_net::{Family, Mac, NodeId, Peer};
use rustix::time::{ClockId, clock_gettime};

use super::layout::{
    ALIVE, AnswerKey, BROKEN, CLOSED, HopKey, MARKED, NO_EGRESS_HOOK, POSITION, PeerKey, PeerValue, SYMMETRIC,
    SeenValue, SenderKey, Settings, TICK_SHIFT, TUNNELLED,
};
use super::object;

pub(super) type ByName = std::collections::HashMap<String, MapData>;

pub(super) struct Maps {
    settings: Array<MapData, Settings>,
    peers: Mirror<PeerKey, PeerValue>,
    senders: Mirror<SenderKey, u32>,
    answers: HashMap<MapData, AnswerKey, u8>,
    seen: HashMap<MapData, HopKey, SeenValue>,
    pub(super) flows: MapData,
    /// The index of the tunnel's link, and by each id that stands for a tunnel, the node that it leads to.
    tunnel: (u32, BTreeMap<u32, NodeId>),
    expiry: Duration,
}

/// A map with a copy of its contents, so that only differences are written.
pub(super) struct Mirror<K: Pod, V: Pod> {
    map: HashMap<MapData, K, V>,
    pub(super) known: BTreeMap<K, V>,
    pub(super) capacity: usize,
}

impl Maps {
    pub(super) fn new(maps: &mut ByName, expiry: Duration) -> Result<Self, MapError> {
        let mut maps = Self {
            settings: Map::Array(take(maps, "moorlb_state_1")?).try_into()?,
            peers: Mirror::new(take(maps, "moorlb_peers_1")?)?,
            senders: Mirror::new(take(maps, "moorlb_macs_1")?)?,
            answers: Map::HashMap(take(maps, "moorlb_heard_1")?).try_into()?,
            seen: Map::HashMap(take(maps, "moorlb_seen_1")?).try_into()?,
            flows: take(maps, "moorlb_flows_1")?,
            tunnel: Default::default(),
            expiry,
        };
        maps.reread()?;
        Ok(maps)
    }

    pub(super) fn reread(&mut self) -> Result<(), MapError> {
        self.peers.reread()?;
        self.senders.reread()
    }

    pub(super) fn write_peers(
        &mut self,
        Neighbors { peers, aliases, broken, symmetric, marked, links, tunnel, .. }: &Neighbors,
        tunnel_link: u32,
        without_egress_hook: &BTreeSet<u32>,
    ) -> Result<(), MapError> {
        let peers = &peers[..peers.len().min(self.peers.capacity)];
        let macs = peers.iter().map(|peer| (&peer.mac, &peer.node)).chain(aliases).take(self.senders.capacity);
        let sender = |(mac, node): (&Mac, &NodeId)| (SenderKey { mac: mac.0, zero: [0; 2] }, node.0);
        let entry = |peer: &Peer| {
            let by_family = |hops: &BTreeSet<Hop>, flag: u32| {
                let has = |family| u32::from(hops.contains(&Hop { link: peer.link, family, node: peer.node }));
                flag * (has(Family::V4) | has(Family::V6) << 1)
            };
            let hook = NO_EGRESS_HOOK * u32::from(without_egress_hook.contains(&peer.link));
            let flags = ALIVE | hook | by_family(broken, BROKEN) | by_family(symmetric, SYMMETRIC);
            let flags = flags | by_family(marked, MARKED);
            let flags = if peer.alive { flags } else { 0 };
            let value = PeerValue { mac: peer.mac.0, own_mac: peer.own_mac.0, flags };
            (PeerKey { link: peer.link, node: peer.node.0 }, value)
        };
        self.senders.replace(&macs.map(sender).collect())?;
        let mut entries: BTreeMap<_, _> = peers.iter().map(entry).collect();
        let ends = tunnel.iter().filter(|_| tunnel_link != 0).flat_map(|tunnel| &tunnel.peers);
        self.tunnel = (tunnel_link, ends.clone().map(|peer| (peer.node.by_tunnel().0, peer.node)).collect());
        for (link, peer) in ends.flat_map(|peer| links.keys().chain([&tunnel_link]).map(move |link| (*link, peer))) {
            if entries.len() + 2 <= self.peers.capacity {
                for (node, value) in by_tunnel(peer, without_egress_hook.contains(&link)) {
                    entries.entry(PeerKey { link, node: node.0 }).or_insert(value);
                }
            }
        }
        self.peers.replace(&entries)
    }

    /// Tells the program that its agent was alive `seconds_ago`.
    pub(super) fn renew(&mut self, seconds_ago: i64) -> Result<(), MapError> {
        let renewed = ticks(seconds_ago);
        let seed = match self.settings.get(&0, 0)?.seed {
            0 => RandomState::new().hash_one(renewed) | 1,
            seed => seed,
        };
        let expiry = (self.expiry.as_nanos() >> TICK_SHIFT) as i64;
        self.settings.set(0, Settings { seed, renewed, expiry }, 0)
    }

    pub(super) fn take_answers(&mut self) -> Result<BTreeSet<AnswerKey>, MapError> {
        let named = |key: AnswerKey| AnswerKey {
            link: if key.link == self.tunnel.0 { tunnel::INDEX } else { key.link },
            ..key
        };
        Ok(drain(&mut self.answers)?.into_iter().map(|(key, _)| named(key)).collect())
    }

    pub(super) fn take_seen(&mut self) -> Result<BTreeMap<Hop, Seen>, MapError> {
        let mut traffic = BTreeMap::<_, Seen>::new();
        for (key, value) in drain(&mut self.seen)? {
            let family = if key.is_ipv6 == 0 { Family::V4 } else { Family::V6 };
            let hop = match self.tunnel.1.get(&key.node) {
                Some(node) => Hop::by_tunnel(*node),
                None if key.link == self.tunnel.0 => Hop::by_tunnel(NodeId(key.node)),
                None => Hop { link: key.link, family, node: NodeId(key.node) },
            };
            let [opened, completed, udp_flows, taken, strayed, replied] = value.counts;
            let clients = |count, last| Clients { count, last: (count > 0).then(|| IpAddr::from(last).to_canonical()) };
            // A tunnel has one count for each link and family.
            let seen = traffic.entry(hop).or_default();
            seen.opened += opened;
            seen.completed += completed;
            seen.udp_flows += udp_flows;
            seen.replied |= replied > 0;
            (seen.taken, seen.strayed) = (clients(taken, value.taken), clients(strayed, value.strayed));
        }
        Ok(traffic)
    }

    /// Those in the first `rows` rows that are neither closed nor past their time.
    pub(super) fn count_flows(&self, rows: usize) -> io::Result<usize> {
        let now = ticks(0);
        let mut count = 0;
        object::read_rows(&self.flows, rows, |row| {
            let flows = row.until.iter().zip(&row.flows);
            count +=
                flows.filter(|(until, flow)| i64::from(**until) >= now && flow.state & !POSITION != CLOSED).count();
        })?;
        Ok(count)
    }
}

impl<K: Pod + Ord, V: Pod + PartialEq> Mirror<K, V> {
    /// It knows of no entry until [`Self::reread`].
    pub(super) fn new(data: MapData) -> Result<Self, MapError> {
        let capacity = capacity(&data)?;
        Ok(Self { map: Map::HashMap(data).try_into()?, known: BTreeMap::new(), capacity })
    }

    pub(super) fn reread(&mut self) -> Result<(), MapError> {
        self.known = self.map.iter().collect::<Result<_, _>>()?;
        Ok(())
    }

    pub(super) fn insert(&mut self, key: K, value: V) -> Result<(), MapError> {
        if self.known.get(&key) != Some(&value) {
            self.map.insert(key, value, 0)?;
            self.known.insert(key, value);
        }
        Ok(())
    }

    pub(super) fn remove(&mut self, key: &K) -> Result<(), MapError> {
        self.map.remove(key)?;
        self.known.remove(key);
        Ok(())
    }

    pub(super) fn replace(&mut self, wanted: &BTreeMap<K, V>) -> Result<(), MapError> {
        let unwanted: Vec<_> = self.known.keys().copied().filter(|key| !wanted.contains_key(key)).collect();
        unwanted.iter().try_for_each(|key| self.remove(key))?;
        wanted.iter().try_for_each(|(key, value)| self.insert(*key, *value))
    }
}

/// A peer's entries for one link. The one under its own id is for a link without a direct path to it: that takes no new
/// flow, but lets this node ask the peer about an older one.
fn by_tunnel(peer: &TunnelPeer, lacks_egress_hook: bool) -> [(NodeId, PeerValue); 2] {
    let value = |is_open: bool| {
        let broken = if is_open { 0 } else { BROKEN | BROKEN << 1 };
        let flags = ALIVE | broken | if lacks_egress_hook { NO_EGRESS_HOOK } else { 0 };
        PeerValue { mac: [0; 6], own_mac: [0; 6], flags: TUNNELLED | if peer.alive { flags } else { 0 } }
    };
    [(peer.node.by_tunnel(), value(peer.proven)), (peer.node, value(false))]
}

/// Each entry is read just before it goes, so that hardly a count is lost.
fn drain<K: Pod + Ord, V: Pod>(map: &mut HashMap<MapData, K, V>) -> Result<Vec<(K, V)>, MapError> {
    let keys: BTreeSet<_> = map.keys().collect::<Result<_, _>>()?;
    let take = |key| {
        let value = map.get(&key, 0)?;
        map.remove(&key).map(|()| (key, value))
    };
    keys.into_iter().map(take).collect()
}

pub(super) fn take(maps: &mut ByName, name: &str) -> Result<MapData, MapError> {
    maps.remove(name).ok_or_else(|| MapError::InvalidName { name: name.into() })
}

pub(super) fn capacity(map: &MapData) -> Result<usize, MapError> {
    Ok(map.info()?.max_entries() as usize)
}

/// The program's clock, as it was `seconds_ago`.
pub(super) fn ticks(seconds_ago: i64) -> i64 {
    let now = clock_gettime(ClockId::Monotonic);
    let nanoseconds = (now.tv_sec - seconds_ago) * 1_000_000_000 + i64::from(now.tv_nsec as i32);
    nanoseconds >> TICK_SHIFT
}
