//! Applies the rules to every address, and carries out what follows from them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use super::heartbeat::Health;
use super::rules::{AddressState, AddressView, PeerClaim, Role, priority};
use super::{Election, conflict_detection};
use crate::l2::frame::{Claim, State};
use crate::l2::neighbor::Body;
use crate::{Time, millis};

/// Several heartbeats, any of which leads to the claim of a node that was heard announcing.
const WAIT_FOR_CLAIM: Duration = millis(350);
/// Hosts repeat a request after a second anyway.
const REQUEST_VALID_FOR: Duration = Duration::from_secs(1);

impl Election {
    pub(super) fn holds(&self, address: IpAddr) -> bool {
        self.addresses.get(&address).is_some_and(|state| state.holding().is_some())
    }

    pub(super) fn is_probing(&self, address: IpAddr) -> bool {
        self.addresses.get(&address).is_some_and(AddressState::is_probing)
    }

    pub(super) fn is_waiting(&self, address: IpAddr) -> bool {
        self.addresses.get(&address).is_some_and(|state| matches!(state.role, Role::Waiting(_)))
    }

    /// Puts off this node's turn to take `address`. Returns whether it was waiting for one.
    pub(super) fn extend_backoff(&mut self, address: IpAddr, now: Time) -> bool {
        let Some(AddressState { role: Role::Waiting(turn), .. }) = self.addresses.get_mut(&address) else {
            return false;
        };
        *turn = (*turn).max(now + WAIT_FOR_CLAIM);
        true
    }

    pub(super) fn evaluate(&mut self, now: Time) {
        let peer_claims = self.peer_claims();
        let candidacies = std::mem::take(&mut self.candidacies);
        let mut former = std::mem::take(&mut self.addresses);
        let mut standbys = BTreeMap::new();
        let us = self.out.mac;
        let has_gateway = !self.out.link.gateways.is_empty();
        self.standbys.clear();
        self.proxied.clear();
        for (&address, candidates) in &candidacies {
            let peer_claims = peer_claims.get(&address).map_or(&[][..], Vec::as_slice);
            let (fitness, is_open) = (&self.fitness, self.is_open);
            let view = AddressView { address, candidates, peer_claims, us, fitness, has_gateway, is_open, now };
            let mut state = former.remove(&address).unwrap_or_default();
            let was_holding = state.holding().is_some();
            let was_probing = state.is_probing();
            view.advance(&mut state, !self.detector.is_checking(address));
            if state.holding().is_some() {
                let fitness = |mac| self.fitness.rate_standby(self.peers.get(&mac).and_then(|peer| peer.fitness));
                let choose = || self.standbys.choose(us, candidates, fitness);
                let chosen = standbys.entry(candidates.as_ptr()).or_insert_with(choose);
                view.name_standbys(&mut state, chosen);
            } else {
                self.proxied.extend(view.holder_to_proxy().map(|holder| (address, holder)));
            }
            if state.holding().is_some() && !was_holding {
                let predecessor = peer_claims.iter().find(|other| other.claim.state.holds());
                match predecessor {
                    Some(predecessor) => self.announcer.take_over(address, predecessor.rank),
                    None => self.announcer.start(address, usize::MAX),
                }
            }
            self.follow_role(address, &state, was_holding, was_probing, now);
            self.addresses.insert(address, state);
        }
        for address in former.into_keys() {
            self.announcer.stop(address);
            self.detector.stop(address);
        }
        self.candidacies = candidacies;
        self.forget_superseded(&peer_claims);
        self.publish(now);
        self.answer_pending_requests(now);
        self.evaluate_at = self.addresses.values().filter_map(AddressState::deadline).min();
        self.changes += 1;
    }

    fn peer_claims(&self) -> BTreeMap<IpAddr, Vec<PeerClaim>> {
        let mut peer_claims = BTreeMap::<_, Vec<_>>::new();
        for (&mac, peer) in &self.peers {
            let health = peer.monitor.health();
            for (rank, claim) in peer.claims.iter().enumerate().filter(|(_, claim)| claim.state != State::Yielded) {
                let is_current = peer.current && health == Health::Present;
                let entry = PeerClaim { mac, claim: claim.clone(), rank, health, is_current, fitness: peer.fitness };
                peer_claims.entry(claim.address).or_default().push(entry);
            }
        }
        peer_claims.values_mut().for_each(|list| list.sort_by_key(|other| Reverse(other.priority())));
        peer_claims
    }

    /// Stops announcing, and starts and stops probing, given whether this node held or probed before.
    fn follow_role(&mut self, address: IpAddr, state: &AddressState, was_holding: bool, was_probing: bool, now: Time) {
        if was_holding && state.holding().is_none() {
            self.announcer.stop(address);
        }
        let spacing = if state.term == 0 { conflict_detection::SLOW_SPACING } else { conflict_detection::FAST_SPACING };
        match (was_probing, state.is_probing()) {
            (false, true) => self.detector.start(address, spacing, now.max(self.probe_from)),
            (true, false) => self.detector.stop(address),
            _ => {}
        }
    }

    /// A silent peer cannot withdraw a claim. Left standing, it would count again once its node had rebooted.
    fn forget_superseded(&mut self, peer_claims: &BTreeMap<IpAddr, Vec<PeerClaim>>) {
        let us = self.out.mac;
        for (&mac, peer) in &mut self.peers {
            let health = peer.monitor.health();
            let stands = |claim: &Claim| {
                let own = self.addresses.get(&claim.address).and_then(AddressState::holding);
                let own = own.map(|holding| priority(claim.address, holding.term, us));
                let best = peer_claims.get(&claim.address).and_then(|list| list.first()).map(PeerClaim::priority);
                let wanted =
                    self.addresses.contains_key(&claim.address) || matches!(health, Health::Late | Health::Stalled);
                claim.state.holds() && wanted && own.max(best) <= Some(priority(claim.address, claim.term, mac))
            };
            if health != Health::Present && !peer.claims.iter().all(stands) {
                peer.claims.retain(stands);
                peer.current = false;
            }
            let names_us = peer.claims.iter().any(|claim| claim.standbys.contains(&us));
            // A standby cannot wait for the survey to learn whether its holder answers ping.
            if let Some(address) = peer.kernel.filter(|_| names_us && !peer.names_us_standby) {
                self.out.ping(address);
            }
            peer.names_us_standby = names_us;
        }
    }

    fn publish(&mut self, now: Time) {
        self.claimants = self.peers.iter().filter(|(_, peer)| !peer.claims.is_empty()).map(|(mac, _)| *mac).collect();
        let kernels = self.claimants.iter().filter_map(|mac| self.peers.get(mac)?.kernel);
        self.pings.follow(kernels.collect(), self.nodes.len().saturating_sub(1));
        // Long enough to keep the link's beacons under 30 a second.
        self.out.beacon_millis = 100 * (self.claimants.len() + 1).div_ceil(3).clamp(3, 600) as u16;
        let mut claims: Vec<_> = self.addresses.iter().filter_map(|(address, state)| state.claim(*address)).collect();
        self.ranking.sort(&mut claims);
        if self.out.publish(claims) {
            // Whoever missed the list learns of it from the next beacon.
            self.beacon_at = now;
            self.heartbeat_at = self.heartbeat_at.clamp(now, now + millis(30));
        }
    }

    fn answer_pending_requests(&mut self, now: Time) {
        for (at, request) in std::mem::take(&mut self.pending_requests) {
            let Body::Request { target, .. } = request.body else { continue };
            if now >= at + REQUEST_VALID_FOR {
                continue;
            }
            match self.proxied.get(&target) {
                Some(holder) => self.out.send_messages(request.answer(self.out.mac, *holder)),
                None => self.pending_requests.push_back((at, request)),
            }
        }
    }
}
