//! The DHCP clients of one node: one for each lease whose address it holds, or that it has been told to ask for.
//!
//! A lease is in its Service's record, so a node that takes the address over goes on where the last one left off.

mod client;
mod packet;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::Ipv4Addr;

use moorlb_net::lease::{Granted, Leases, Trouble};
use moorlb_net::{Links, Mac, mix};

use self::client::Client;
use self::packet::{Reply, Request};
use crate::rate::RateLimit;
use crate::{Time, millis};

#[derive(Clone, Copy)]
pub struct Clock {
    pub now: Time,
    /// The same moment in Unix seconds.
    pub unix: i64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Status {
    pub mac: Mac,
    pub granted: Option<Granted>,
    pub trouble: Option<Trouble>,
    /// The server's reason for a refusal.
    pub message: String,
}

/// A link's index and MAC.
type Port = (u32, Mac);

pub struct Clients {
    clients: BTreeMap<Mac, (Port, Client)>,
    /// Releases and declines, which get no answer.
    notices: VecDeque<(Port, Request)>,
    pace: RateLimit,
    seed: u64,
}

impl Clients {
    pub fn new(seed: u64) -> Self {
        // Switches with DHCP snooping commonly shut a port that sends more than 15 a second.
        Self { clients: BTreeMap::new(), notices: VecDeque::new(), pace: RateLimit::new(millis(100), 4), seed }
    }

    /// A lease that nobody wants any more is released. One that has only passed to another node is not.
    pub fn follow(&mut self, leases: &Leases, links: &Links, holds: impl Fn(Ipv4Addr) -> bool, clock: Clock) {
        let mut known = std::mem::take(&mut self.clients);
        for (mac, wanted) in leases {
            let running = known.remove(mac);
            let is_ours = wanted.is_assigned_here || wanted.granted.is_some_and(|granted| holds(granted.address));
            let link = wanted.link.as_ref().and_then(|name| links.named(name)).filter(|link| is_ours && link.up);
            let Some(port) = link.and_then(|link| Some((link.index, link.mac?))) else { continue };
            self.seed = mix(self.seed.wrapping_add(1));
            let mut client =
                running.map_or_else(|| Client::new(*mac, wanted, self.seed, clock.now), |(_, client)| client);
            self.notices.extend(client.follow(wanted, clock).map(|request| (port, request)));
            self.clients.insert(*mac, (port, client));
        }
        self.notices.extend(known.into_values().filter_map(|(port, client)| Some((port, client.release(clock.now)?))));
    }

    pub fn receive(&mut self, link: u32, frame: &[u8], clock: Clock) {
        let Some(reply) = Reply::decode(frame) else { return };
        if let Some((_, client)) = self.clients.get_mut(&reply.mac).filter(|((index, _), _)| *index == link) {
            client.receive(&reply, clock);
        }
    }

    /// Returns the frames to send, each with its link.
    pub fn tick(&mut self, now: Time) -> Vec<(u32, Vec<u8>)> {
        self.clients.values_mut().for_each(|(_, client)| client.expire(now));
        let mut frames = Vec::new();
        while self.next_send().is_some_and(|due| due <= now) && self.pace.take(now) {
            let next = self.notices.pop_front().or_else(|| {
                let (port, client) = self.clients.values_mut().min_by_key(|(_, client)| client.due())?;
                Some((*port, client.send(now)))
            });
            frames.extend(next.and_then(|((link, mac), request)| Some((link, request.frame(mac)?))));
        }
        frames
    }

    pub fn deadline(&self) -> Option<Time> {
        let ends = self.clients.values().filter_map(|(_, client)| client.ends());
        ends.chain(self.next_send().map(|due| due.max(self.pace.next()))).min()
    }

    /// The links on which an answer may arrive.
    pub fn listening(&self) -> BTreeSet<u32> {
        self.clients.values().filter(|(_, client)| client.awaits_an_answer()).map(|((link, _), _)| *link).collect()
    }

    pub fn status(&self) -> impl Iterator<Item = Status> {
        self.clients.values().map(|(_, client)| client.status())
    }

    fn next_send(&self) -> Option<Time> {
        let notice = self.notices.front().map(|_| Time::ZERO);
        notice.or_else(|| self.clients.values().map(|(_, client)| client.due()).min())
    }
}
