//! Reachability evidence: packets from other hosts on the link, which show that this node is not the one cut off.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use moorlb_net::Mac;

use super::outbox::Outbox;
use crate::{Time, millis};

const REMEMBERED: usize = 3;
const GATEWAYS_ASKED: usize = 2;
const SOLICIT_INTERVAL: Duration = millis(15);

#[derive(Debug, Default)]
pub(super) struct Reachability {
    pub heard_at: Option<Time>,
    /// The latest senders, the last one first.
    hosts: VecDeque<(Mac, IpAddr)>,
    next_solicitation: Time,
}

impl Reachability {
    pub(super) fn heard(&mut self, mac: Mac, address: Option<IpAddr>, now: Time) {
        self.heard_at = Some(now);
        if let Some(address) = address {
            self.hosts.retain(|(known, _)| *known != mac);
            self.hosts.push_front((mac, address));
            self.hosts.truncate(REMEMBERED);
        }
    }

    /// Asks the gateways and the latest senders for a sign of life, unless one was just given.
    pub(super) fn solicit(&mut self, out: &mut Outbox, now: Time) {
        if now < self.next_solicitation || self.heard_at.is_some_and(|at| now < at + SOLICIT_INTERVAL) {
            return;
        }
        self.next_solicitation = now + SOLICIT_INTERVAL;
        let gateways = out.link.gateways.iter().take(GATEWAYS_ASKED).map(|gateway| (Mac::BROADCAST, *gateway));
        let hosts: Vec<_> = gateways.chain(self.hosts.iter().copied()).collect();
        hosts.into_iter().for_each(|(mac, address)| out.poll(mac, address));
    }
}
