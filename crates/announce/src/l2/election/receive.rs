//! What arriving packets change.

use std::net::IpAddr;
use std::time::Duration;

use moorlb_net::Mac;

use super::Election;
use super::prober::Objector;
use super::session::Freshness;
use crate::Time;
use crate::l2::Packet;
use crate::l2::frame::{Frame, State};
use crate::l2::neighbor::{Body, Message};

/// RFC 5227's DEFEND_INTERVAL.
const DEFEND_AGAINST_STRANGER: Duration = Duration::from_secs(10);
const DEFEND_AGAINST_NODE: Duration = Duration::from_secs(1);
const MOST_OVERHEARD: usize = 64;

impl Election {
    pub fn receive(&mut self, packet: &Packet, now: Time) {
        let (Packet::Neighbor(Message { from, to, .. }) | Packet::Agent(Frame { from, to, .. })) = packet;
        // What a balancing bond broadcasts from one port comes back by another, and clients may know either.
        let is_own = |mac: &Mac| *mac == self.out.mac || self.out.link.port_macs.contains(mac);
        if is_own(from) || !(is_own(to) || *to == Mac::BROADCAST) {
            return;
        }
        match packet {
            Packet::Neighbor(message) => self.receive_message(message, now),
            Packet::Agent(frame) => self.receive_frame(frame, now),
        }
    }

    fn receive_frame(&mut self, frame: &Frame, now: Time) {
        let we_claim = self.out.has_claims();
        let peer = self.peer(frame.from, now);
        let freshness = peer.guard.admit(frame);
        let mut reply = Frame { echo: frame.challenge, ..Frame::default() };
        match freshness {
            Freshness::Replayed => return,
            Freshness::Unproven => {
                reply.challenge = peer.guard.challenge();
                // Two nodes without claims have nothing to say to each other.
                if we_claim || frame.revision > 0 || frame.to != Mac::BROADCAST || !peer.claims.is_empty() {
                    self.out.send(frame.from, reply);
                }
                return;
            }
            Freshness::NewSession | Freshness::Fresh => {}
        }

        let before = (peer.pulse.health(), peer.current);
        let new_claims = peer.absorb(frame, freshness == Freshness::NewSession, now);
        // Any one of several echoes may be the one that opens our session there, and those before it are refused.
        reply.wants_claims = (reply.echo != 0 && !peer.current) || (frame.page.is_none() && peer.request_claims(now));
        if new_claims || (!peer.claims.is_empty() && before != (peer.pulse.health(), peer.current)) {
            self.review_soon();
        }
        if new_claims {
            self.correct_neighbors_after(frame.from, now);
        }
        self.witnesses.heard(frame.from, frame.kernel, now);
        if self.roster.heard(frame.from) {
            // This may be the end of a partition, beyond which another node was believed.
            let held: Vec<_> = self.holdings().map(|holding| holding.address).collect();
            held.into_iter().for_each(|address| self.announcer.defend(address, DEFEND_AGAINST_NODE, now));
            self.review_soon();
        }

        if reply.echo != 0 || reply.wants_claims || (frame.wants_reply && !frame.wants_claims) {
            self.out.send(frame.from, reply);
        }
        if frame.wants_claims {
            self.out.send_claims(frame.from);
        }
    }

    /// Announces again what `rival` also holds or has just given up. If `rival` wins, the review cancels it.
    fn correct_neighbors_after(&mut self, rival: Mac, now: Time) {
        let Some(peer) = self.peers.get(&rival) else { return };
        for claim in peer.claims.iter().filter(|claim| claim.state != State::Probing) {
            if self.holds(claim.address) {
                self.announcer.start(claim.address, now);
            }
        }
    }

    fn receive_message(&mut self, message: &Message, now: Time) {
        let binding = message.binding();
        let own_address = binding.filter(|(_, mac)| *mac == message.from).map(|(address, _)| address);
        let fixed_address = own_address.filter(|address| !self.candidacies.contains_key(address));
        self.witnesses.heard(message.from, fixed_address, now);
        if let Some(peer) = self.peers.get_mut(&message.from).filter(|peer| !peer.claims.is_empty()) {
            let before = peer.pulse.health();
            peer.pulse.kernel_heard(now, peer.patience());
            if peer.pulse.health() != before {
                self.review_soon();
            }
        }
        if let Some((address, mac)) = binding.filter(|(_, mac)| *mac != self.out.mac) {
            self.note_user(address, mac, message.from, now);
        }

        let Body::Ask { target, asker, asker_mac } = message.body else { return };
        if self.holds(target) {
            self.out.tell(message.answer(self.out.mac, self.out.mac));
        } else if let Some(holder) = self.covered.get(&target).filter(|holder| **holder != message.from) {
            self.out.tell(message.answer(self.out.mac, *holder));
        } else if asker.is_none() && self.is_probing(target) && !self.is_node(message.from) {
            // RFC 5227 section 2.1.1: another host is about to take the same address.
            self.note_user(target, asker_mac, message.from, now);
        } else if asker.is_some() && self.candidacies.contains_key(&target) {
            self.overheard.push_front((now, *message));
            self.overheard.truncate(MOST_OVERHEARD);
        }
    }

    /// Takes word from `speaker` that `mac` uses `address`.
    fn note_user(&mut self, address: IpAddr, mac: Mac, speaker: Mac, now: Time) {
        let objector = match (self.is_node(speaker), self.is_node(mac)) {
            (true, _) if speaker != mac => Objector::Standby,
            (_, true) => Objector::Node,
            (_, false) => Objector::Stranger,
        };
        let (holds, stranger) = (self.holds(address), objector == Objector::Stranger);
        if holds {
            self.announcer.defend(address, if stranger { DEFEND_AGAINST_STRANGER } else { DEFEND_AGAINST_NODE }, now);
        }
        let on_record = self.prober.conflicts.get(&address) == Some(&mac);
        let claimed = self.peers.get(&mac).is_some_and(|peer| {
            on_record && peer.claims.iter().any(|claim| claim.address == address && claim.state.holds())
        });
        if self.is_probing(address) || (holds && stranger) || (on_record && !claimed) {
            self.changes += u64::from(self.prober.object(address, mac, objector, now));
        }
        // Its claim has not reached us: ask for it, and give it time to arrive.
        if objector == Objector::Node && (self.defer_turn(address, now) || holds || self.is_probing(address)) {
            self.out.hello(mac, true);
        }
    }

    fn is_node(&self, mac: Mac) -> bool {
        self.nodes.contains(&mac) || self.peers.contains_key(&mac) || self.port_macs.contains(&mac)
    }
}
