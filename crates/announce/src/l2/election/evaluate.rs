//! Applies the rules to every address, and carries out what follows from them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use super::pulse::Health;
use super::rules::{Contest, Rival, Role, Stake, strength};
use super::{Election, prober};
use crate::l2::frame::{Claim, State};
use crate::l2::neighbor::Body;
use crate::{Time, millis};

/// Several heartbeats, any of which leads to the claim of a node that was heard announcing.
const WAIT_FOR_CLAIM: Duration = millis(350);
/// Hosts repeat a question after a second anyway.
const OVERHEARD_VALID_FOR: Duration = Duration::from_secs(1);

impl Election {
    pub(super) fn holds(&self, address: IpAddr) -> bool {
        self.stakes.get(&address).is_some_and(|stake| stake.holding().is_some())
    }

    pub(super) fn is_probing(&self, address: IpAddr) -> bool {
        self.stakes.get(&address).is_some_and(|stake| matches!(stake.role, Role::Probing))
    }

    /// Puts off this node's turn to take `address`. Returns whether it was waiting for one.
    pub(super) fn defer_turn(&mut self, address: IpAddr, now: Time) -> bool {
        let Some(Stake { role: Role::Waiting(turn), .. }) = self.stakes.get_mut(&address) else { return false };
        *turn = (*turn).max(now + WAIT_FOR_CLAIM);
        true
    }

    pub(super) fn review(&mut self, now: Time) {
        let rivals = self.rivals();
        let candidacies = std::mem::take(&mut self.candidacies);
        let mut former = std::mem::take(&mut self.stakes);
        let mut standbys = BTreeMap::new();
        let (us, has_gateway) = (self.out.mac, !self.out.link.gateways.is_empty());
        self.roster.dismiss();
        self.covered.clear();
        for (&address, candidates) in &candidacies {
            let rivals = rivals.get(&address).map_or(&[][..], Vec::as_slice);
            let contest = Contest { address, candidates, rivals, us, has_gateway, now };
            let mut stake = former.remove(&address).unwrap_or_default();
            let before = (stake.holding().is_some(), matches!(stake.role, Role::Probing));
            contest.advance(&mut stake, !self.prober.is_checking(address));
            if stake.holding().is_some() {
                let chosen = standbys.entry(candidates.as_ptr()).or_insert_with(|| self.roster.choose(us, candidates));
                contest.appoint(&mut stake, chosen);
            } else {
                self.covered.extend(contest.holder_to_cover().map(|holder| (address, holder)));
            }
            self.follow_role(address, &stake, before, now);
            self.stakes.insert(address, stake);
        }
        for address in former.into_keys() {
            self.announcer.stop(address);
            self.prober.stop(address);
        }
        self.candidacies = candidacies;
        self.forget_superseded(&rivals);
        self.publish(now);
        self.answer_overheard(now);
        self.review_at = self.stakes.values().filter_map(Stake::deadline).min();
        self.changes += 1;
    }

    fn rivals(&self) -> BTreeMap<IpAddr, Vec<Rival>> {
        let mut rivals = BTreeMap::<_, Vec<_>>::new();
        for (&mac, peer) in &self.peers {
            let health = peer.pulse.health();
            for claim in peer.claims.iter().filter(|claim| claim.state != State::Yielded) {
                let speaking = peer.current && health == Health::Present;
                rivals.entry(claim.address).or_default().push(Rival { mac, claim: claim.clone(), health, speaking });
            }
        }
        rivals.values_mut().for_each(|list| list.sort_by_key(|rival| Reverse(rival.strength())));
        rivals
    }

    /// Starts and stops announcing and probing, given whether this node held or probed before.
    fn follow_role(&mut self, address: IpAddr, stake: &Stake, (held, probed): (bool, bool), now: Time) {
        match (held, stake.holding().is_some()) {
            (false, true) => self.announcer.start(address, now),
            (true, false) => self.announcer.stop(address),
            _ => {}
        }
        let spacing = if stake.term == 0 { prober::THOROUGH } else { prober::BRISK };
        match (probed, matches!(stake.role, Role::Probing)) {
            (false, true) => self.prober.start(address, spacing, now),
            (true, false) => self.prober.stop(address),
            _ => {}
        }
    }

    /// A silent peer cannot withdraw a claim. Left standing, it would count again once its node had rebooted.
    fn forget_superseded(&mut self, rivals: &BTreeMap<IpAddr, Vec<Rival>>) {
        let us = self.out.mac;
        for (&mac, peer) in &mut self.peers {
            let health = peer.pulse.health();
            let stands = |claim: &Claim| {
                let own = self.stakes.get(&claim.address).and_then(Stake::holding);
                let own = own.map(|holding| strength(claim.address, holding.term, us));
                let best = rivals.get(&claim.address).and_then(|list| list.first()).map(Rival::strength);
                let wanted =
                    self.stakes.contains_key(&claim.address) || matches!(health, Health::Late | Health::Stalled);
                claim.state.holds() && wanted && own.max(best) <= Some(strength(claim.address, claim.term, mac))
            };
            if health != Health::Present && !peer.claims.iter().all(stands) {
                peer.claims.retain(stands);
                peer.current = false;
            }
            peer.relies_on_us = peer.claims.iter().any(|claim| claim.standbys.contains(&us));
        }
    }

    fn publish(&mut self, now: Time) {
        self.claimants = self.peers.iter().filter(|(_, peer)| !peer.claims.is_empty()).map(|(mac, _)| *mac).collect();
        // Whole heartbeats, and enough of them to keep the link's beacons under 50 a second.
        self.out.beacon_millis = 100 * (self.claimants.len() + 1).div_ceil(5).clamp(3, 600) as u16;
        let claims = self.stakes.iter().filter_map(|(address, stake)| stake.claim(*address)).collect();
        if self.out.publish(claims) {
            // Whoever missed the list learns of it from the next beacon.
            self.beacon_at = now;
            self.heartbeat_at = self.heartbeat_at.clamp(now, now + millis(30));
        }
    }

    fn answer_overheard(&mut self, now: Time) {
        self.overheard.retain(|(at, question)| {
            let Body::Ask { target, .. } = question.body else { return false };
            let recent = now < *at + OVERHEARD_VALID_FOR;
            let holder = self.covered.get(&target).filter(|_| recent);
            self.out.tell(holder.and_then(|holder| question.answer(self.out.mac, *holder)));
            recent && holder.is_none()
        });
    }
}
