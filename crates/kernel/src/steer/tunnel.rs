//! The tunnel's maps: its two keys, the other nodes' ends, and what it has dropped.

use std::collections::BTreeMap;
use std::net::IpAddr;

use aya::maps::{Array, Map, MapData, MapError};
use moorlb_net::rules::{Framing, Neighbors};
use moorlb_net::tunnel::{Tunnel, TunnelPeer};

use super::device::Indexes;
use super::layout::{End, Exit, LinkValue, TICK_SHIFT, TunnelSettings, mapped};
use super::maps::{ByName, Mirror, take, ticks};

/// How long the key from before a change of the secret is still taken. A peer has this long to learn of the change.
const FORMER_KEY_SECONDS: u64 = 120;

/// In the order of the program's counters.
const DROPS: [&str; 4] = ["TunnelWrongKey", "TunnelMalformed", "TunnelNotServed", "TunnelNoRoute"];

/// Of replies into the tunnel.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Routing {
    Unasked,
    Awaited,
    InPlace,
}

pub(super) struct TunnelMaps {
    pub(super) settings: Array<MapData, TunnelSettings>,
    ends: Mirror<u32, End>,
    exits: Mirror<[u8; 16], Exit>,
    links: Mirror<u32, LinkValue>,
    drops: Array<MapData, u64>,
}

impl TunnelMaps {
    pub(super) fn new(maps: &mut ByName) -> Result<Self, MapError> {
        let mut maps = Self {
            settings: Map::Array(take(maps, "moorlb_tunnel_1")?).try_into()?,
            ends: Mirror::new(take(maps, "moorlb_ends_1")?)?,
            exits: Mirror::new(take(maps, "moorlb_exits_1")?)?,
            links: Mirror::new(take(maps, "moorlb_links_1")?)?,
            drops: Map::Array(take(maps, "moorlb_drops_1")?).try_into()?,
        };
        maps.reread()?;
        Ok(maps)
    }

    pub(super) fn reread(&mut self) -> Result<(), MapError> {
        self.ends.reread()?;
        self.exits.reread()?;
        self.links.reread()
    }

    pub(super) fn write(&mut self, neighbors: &Neighbors, indexes: Indexes) -> Result<(), MapError> {
        let tunnel = neighbors.tunnel.as_ref();
        let peers = tunnel.iter().flat_map(|tunnel| &tunnel.peers).take(self.ends.capacity);
        self.ends.replace(&peers.map(|peer| (peer.node.0 | 1, end(peer))).collect())?;
        let exits = tunnel.iter().flat_map(|tunnel| &tunnel.exits).take(self.exits.capacity);
        self.exits.replace(&exits.map(|(vip, (link, gateway))| (mapped(*vip), exit(*link, *gateway))).collect())?;
        let links = neighbors.links.iter().flat_map(|(index, framing)| match framing {
            Framing::Ethernet => Vec::new(),
            Framing::Raw => vec![(*index, LinkValue { bridge: 0, mac: [0; 6], zero: [0; 2] })],
            Framing::Bridge(mac, ports) => {
                ports.iter().map(|port| (*port, LinkValue { bridge: *index, mac: mac.0, zero: [0; 2] })).collect()
            }
        });
        self.links.replace(&links.take(self.links.capacity).collect())?;

        let old = self.settings.get(&0, 0)?;
        let mut new = TunnelSettings {
            link: indexes.link,
            splitter: indexes.splitter,
            node: neighbors.node.0,
            port: [0; 2],
            has_raw_links: neighbors.links.values().any(|framing| *framing == Framing::Raw).into(),
            has_exits: (!self.exits.known.is_empty()).into(),
            addresses: [[0; 16]; 2],
            ..old
        };
        match tunnel {
            Some(tunnel) => open(&mut new, tunnel),
            None => (new.is_asked, new.is_routed) = (0, 0),
        }
        if new == old { Ok(()) } else { self.settings.set(0, new, 0) }
    }

    pub(super) fn routing(&self) -> Result<Routing, MapError> {
        Ok(match self.settings.get(&0, 0)? {
            TunnelSettings { is_routed: 1.., .. } => Routing::InPlace,
            TunnelSettings { is_asked: 1.., .. } => Routing::Awaited,
            _ => Routing::Unasked,
        })
    }

    /// From now on the program answers probes and takes clients' packets.
    pub(super) fn confirm_routing(&mut self) -> Result<(), MapError> {
        self.settings.set(0, TunnelSettings { is_routed: 1, ..self.settings.get(&0, 0)? }, 0)
    }

    pub(super) fn dropped(&self) -> BTreeMap<&'static str, u64> {
        DROPS.into_iter().zip(self.drops.iter().map(Result::unwrap_or_default)).collect()
    }
}

/// The former key stays in the map, so a restart in the middle of a rotation loses nothing.
fn open(settings: &mut TunnelSettings, tunnel: &Tunnel) {
    if settings.key != tunnel.key.0 && settings.key != [0; 8] {
        let until = ticks(0) + ((FORMER_KEY_SECONDS * 1_000_000_000) >> TICK_SHIFT) as i64;
        (settings.former_key, settings.former_until) = (settings.key, until as u32);
    }
    (settings.key, settings.mark, settings.port) = (tunnel.key.0, tunnel.mark.value, tunnel.port.to_be_bytes());
    settings.addresses.iter_mut().zip(&tunnel.addresses).for_each(|(slot, address)| *slot = mapped(*address));
}

fn end(&TunnelPeer { address, key, room, replies_via, .. }: &TunnelPeer) -> End {
    let replies_via = replies_via.map_or(0, |node| node.0);
    End { address: mapped(address), key: key.0, room, replies_via, replied: 0, zero: 0 }
}

fn exit(link: u32, gateway: IpAddr) -> Exit {
    match gateway {
        IpAddr::V4(v4) => {
            let address = (u128::from(v4.to_bits()) << 96).to_be_bytes();
            Exit { link, family: libc::AF_INET as u32, address }
        }
        IpAddr::V6(v6) => Exit { link, family: libc::AF_INET6 as u32, address: v6.octets() },
    }
}
