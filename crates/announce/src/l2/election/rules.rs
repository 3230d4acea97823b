//! The rules by which this node claims, keeps, offers and yields each address.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::time::Duration;

use moorlb_net::{Candidate, Mac, mix, stable_hash};

use super::pulse::Health;
use super::{Cause, Holding};
use crate::l2::frame::{Claim, State};
use crate::{Time, millis};

/// How long each node in line leaves to the one before it.
const TURN: Duration = millis(80);
/// For a new address, how long a preferred node gets to hear of it from the API server.
const HEAD_START: Duration = Duration::from_secs(2);
/// How long a yielded claim stays listed, for the winner to see.
const YIELD_NOTICE: Duration = Duration::from_secs(3);
/// How long a node that may no longer hold an address waits for a successor.
const NOTICE_TO_QUIT: Duration = Duration::from_secs(2);

/// This node's part in one address.
#[derive(Debug, Default)]
pub(super) struct Stake {
    pub role: Role,
    /// The highest term seen, and the last other node to have held the address.
    pub term: u32,
    last_holder: Option<Mac>,
}

#[derive(Debug, Default)]
pub(super) enum Role {
    #[default]
    Watching,
    /// The address is to be had, and nodes ahead in line get until then to take it.
    Waiting(Time),
    Probing,
    Holding {
        holding: Holding,
        offering: bool,
        quit_at: Option<Time>,
    },
    Yielded(Time),
}

/// Another node's claim.
pub(super) struct Rival {
    pub mac: Mac,
    pub claim: Claim,
    pub health: Health,
    /// Heard lately, and the claim is from its latest list.
    pub speaking: bool,
}

/// All that bears on one address.
pub(super) struct Contest<'a> {
    pub address: IpAddr,
    pub candidates: &'a [Candidate],
    /// Strongest first.
    pub rivals: &'a [Rival],
    pub us: Mac,
    pub has_gateway: bool,
    pub now: Time,
}

impl Stake {
    pub(super) fn resuming(holding: Holding) -> Self {
        let (term, last_holder) = (holding.term, holding.predecessor);
        Self { role: Role::Holding { holding, offering: false, quit_at: None }, term, last_holder }
    }

    pub(super) fn holding(&self) -> Option<&Holding> {
        if let Role::Holding { holding, .. } = &self.role { Some(holding) } else { None }
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        match self.role {
            Role::Waiting(at) | Role::Yielded(at) => Some(at),
            Role::Holding { quit_at, .. } => quit_at,
            Role::Watching | Role::Probing => None,
        }
    }

    pub(super) fn claim(&self, address: IpAddr) -> Option<Claim> {
        let (state, term, standbys) = match &self.role {
            Role::Watching | Role::Waiting(_) => return None,
            Role::Probing => (State::Probing, 0, Vec::new()),
            Role::Yielded(_) => (State::Yielded, 0, Vec::new()),
            Role::Holding { holding, offering, .. } => {
                (if *offering { State::Offering } else { State::Holding }, holding.term, holding.standbys.clone())
            }
        };
        Some(Claim { address, term, state, standbys })
    }
}

impl Contest<'_> {
    pub(super) fn advance(&self, stake: &mut Stake, probed: bool) {
        if let Some(holder) = self.holders().next() {
            (stake.term, stake.last_holder) = (stake.term.max(holder.claim.term), Some(holder.mac));
        }
        stake.role = match std::mem::take(&mut stake.role) {
            Role::Holding { holding, offering, quit_at } => match self.keep(holding) {
                Some(holding) => {
                    stake.term = stake.term.max(holding.term);
                    Role::Holding { holding, offering, quit_at }
                }
                None => Role::Yielded(self.now + YIELD_NOTICE),
            },
            role => self.seek(role, stake, probed),
        };
    }

    fn keep(&self, mut holding: Holding) -> Option<Holding> {
        for rival in self.holders() {
            if rival.strength() > strength(self.address, holding.term, self.us) {
                if rival.speaking {
                    return None;
                } else if matches!(rival.health, Health::Dead | Health::Abandoned) {
                    // Outbid it, so that it takes nothing back when it returns.
                    holding.term = rival.claim.term.saturating_add(1);
                }
            }
        }
        Some(holding)
    }

    /// The next role of a node that does not hold the address.
    fn seek(&self, role: Role, stake: &Stake, probed: bool) -> Role {
        let idle = match role {
            Role::Yielded(until) if self.now < until => Role::Yielded(until),
            _ => Role::Watching,
        };
        let Some(us) = self.candidate(self.us) else { return idle };
        let living = self.holders().find(|holder| !self.is_gone(holder));
        let predecessor = living.or(self.holders().next());
        let place = predecessor.and_then(|holder| holder.claim.standbys.iter().position(|mac| *mac == self.us));
        let after = |delay: &dyn Fn() -> Duration, next: Role| {
            let turn = if let Role::Waiting(turn) = role { turn } else { self.now + delay() };
            if self.now >= turn { next } else { Role::Waiting(turn) }
        };
        // Both must agree to a handover: one node's stale view of the cluster cannot make an address bounce.
        let offered =
            |holder: &Rival| holder.claim.state == State::Offering && holder.speaking && self.outranks(holder);
        match place {
            Some(place) if living.is_none_or(offered) => after(&|| TURN * place as u32, self.take(stake, predecessor)),
            _ if living.is_some() => idle,
            _ => {
                let probing = |rival: &&Rival| rival.claim.state == State::Probing && rival.health == Health::Present;
                let prober = self.rivals.iter().find(probing);
                match (&role, prober) {
                    (Role::Probing, Some(rival)) if rival.strength() > strength(self.address, 0, self.us) => idle,
                    (Role::Probing, _) if probed => self.take(stake, predecessor),
                    (Role::Probing, _) => Role::Probing,
                    (_, Some(_)) => idle,
                    (_, None) => after(&|| self.delay_in_line(us, stake), Role::Probing),
                }
            }
        }
    }

    fn take(&self, stake: &Stake, predecessor: Option<&Rival>) -> Role {
        let cause = match predecessor.map(|holder| holder.health) {
            None => Cause::Unheld,
            Some(Health::Present | Health::Late) => Cause::HandedOver,
            Some(Health::Stalled | Health::Abandoned) => Cause::HolderStalled,
            Some(Health::Unreachable | Health::Dead) => Cause::HolderLost,
        };
        let term = match predecessor {
            // This node may be the one cut off, so it bids low until some other host bears it out.
            Some(holder) if holder.health == Health::Unreachable => holder.claim.term.saturating_sub(1),
            _ => stake.term.saturating_add(1),
        };
        let predecessor = predecessor.map(|holder| holder.mac).or(stake.last_holder);
        let holding = Holding { address: self.address, term, standbys: Vec::new(), cause, predecessor };
        Role::Holding { holding, offering: false, quit_at: None }
    }

    /// Names the standbys, and offers them the address if they suit it better.
    pub(super) fn appoint(&self, stake: &mut Stake, standbys: &[Candidate]) {
        let Role::Holding { holding, offering, quit_at } = &mut stake.role else { return };
        let mut standbys = standbys.to_vec();
        standbys.sort_by_key(|standby| self.line_order(standby));
        holding.standbys = standbys.iter().map(|standby| standby.mac).collect();
        let us = self.candidate(self.us);
        *offering = standbys.first().is_some_and(|first| us.is_none_or(|us| first.tier < us.tier));
        *quit_at = us.is_none().then(|| quit_at.unwrap_or(self.now + NOTICE_TO_QUIT));
        if quit_at.is_some_and(|at| self.now >= at || standbys.is_empty()) {
            stake.role = Role::Watching;
        }
    }

    pub(super) fn holder_to_cover(&self) -> Option<Mac> {
        let holder = self.holders().find(|holder| matches!(holder.health, Health::Late | Health::Stalled))?;
        let ours = holder.claim.standbys.is_empty() || holder.claim.standbys.contains(&self.us);
        (ours && self.holders().all(|holder| holder.health != Health::Present)).then_some(holder.mac)
    }

    /// Grows slowly, so that a long line of dead nodes costs little. Nodes that start together settle it by strength.
    fn delay_in_line(&self, us: &Candidate, stake: &Stake) -> Duration {
        let suits_better = |other: &Candidate| (other.tier, us.preference) < (us.tier, other.preference);
        let grace =
            if stake.term == 0 && self.candidates.iter().any(suits_better) { HEAD_START } else { Duration::ZERO };
        let own = self.line_order(us);
        match self.candidates.iter().filter(|other| self.line_order(other) < own).count() {
            0 => Duration::ZERO,
            ahead => grace + TURN + millis(20) * ahead.ilog2(),
        }
    }

    fn line_order(&self, candidate: &Candidate) -> impl Ord + use<> {
        (candidate.tier, Reverse(candidate.preference), Reverse(strength(self.address, 0, candidate.mac)))
    }

    fn is_gone(&self, holder: &Rival) -> bool {
        match holder.health {
            Health::Present | Health::Late => false,
            // It would hand over if it could.
            Health::Stalled => self.outranks(holder),
            Health::Unreachable => !self.has_gateway,
            Health::Abandoned | Health::Dead => true,
        }
    }

    fn outranks(&self, rival: &Rival) -> bool {
        let tier = |mac| self.candidate(mac).map_or(u16::MAX, |candidate| candidate.tier.into());
        tier(self.us) < tier(rival.mac)
    }

    fn holders(&self) -> impl Iterator<Item = &Rival> {
        self.rivals.iter().filter(|rival| rival.claim.state.holds())
    }

    fn candidate(&self, mac: Mac) -> Option<&Candidate> {
        self.candidates.get(self.candidates.binary_search_by_key(&mac, |candidate| candidate.mac).ok()?)
    }
}

impl Rival {
    pub(super) fn strength(&self) -> (u32, u64) {
        strength(self.claim.address, self.claim.term, self.mac)
    }
}

/// Orders claims alike on every node and release. The hash also spreads new addresses over the nodes.
pub(super) fn strength(address: IpAddr, term: u32, mac: Mac) -> (u32, u64) {
    let bits = match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
        IpAddr::V6(address) => address.to_bits(),
    };
    (term, mix(mix(mix((bits >> 64) as u64) ^ bits as u64) ^ stable_hash(&[&mac.0])))
}
