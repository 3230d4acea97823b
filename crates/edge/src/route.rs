//! A mapping as the traffic threads use it, and the choice of a backend.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use moorlb_net::{Balance, Mapping, stable_hash};

use crate::backend::Backend;
use crate::counters::{Counters, Refusal};
use crate::{Millis, millis};

/// A refusal is logged at most this often for each port and reason.
const LOG_INTERVAL: Millis = 10_000;

#[derive(Debug)]
pub(crate) struct Route {
    pub(crate) mapping: Mapping,
    pub(crate) choices: Vec<Choice>,
    pub(crate) counters: Arc<Counters>,
    turn: AtomicU64,
}

#[derive(Debug)]
pub(crate) struct Choice {
    pub(crate) backend: Arc<Backend>,
    pub(crate) weight: u32,
}

impl Route {
    pub(crate) fn new(mapping: Mapping, choices: Vec<Choice>, counters: Arc<Counters>) -> Self {
        Self { mapping, choices, counters, turn: 0.into() }
    }

    /// The backend for a client. Those that are down are the last resort, since a health verdict can be stale.
    pub(crate) fn pick(&self, client: IpAddr, tried: &[SocketAddr], now: Millis) -> Option<&Arc<Backend>> {
        let untried = self.choices.iter().filter(|choice| !tried.contains(&choice.backend.address));
        let chosen = match self.choices.len() {
            1 => untried.clone().next(),
            _ => self.choose(untried.clone().filter(|choice| choice.backend.is_up(now)), client),
        };
        chosen.or_else(|| self.choose(untried, client)).map(|choice| &choice.backend)
    }

    fn choose<'a>(&self, choices: impl Iterator<Item = &'a Choice> + Clone, client: IpAddr) -> Option<&'a Choice> {
        match self.mapping.options.balance {
            Balance::RoundRobin => {
                let total = choices.clone().map(|choice| u64::from(choice.weight)).sum();
                let mut place = self.turn.fetch_add(1, Relaxed).checked_rem(total)?;
                choices.into_iter().find(|choice| {
                    place.checked_sub(choice.weight.into()).inspect(|further| place = *further).is_none()
                })
            }
            Balance::LeastConnections => {
                // Starting at a moving place spreads the ties.
                let start = self.turn.fetch_add(1, Relaxed).checked_rem(choices.clone().count() as u64)? as usize;
                let rotated = choices.clone().skip(start).chain(choices.take(start));
                rotated.min_by_key(|choice| (u64::from(choice.backend.load()) << 16) / u64::from(choice.weight))
            }
            // Rendezvous hashing: a change of backends moves only the clients that it must. Weights are left out,
            // since they change with every rollout, and so is the port, so that a Service's ports agree.
            Balance::ClientAddress => {
                choices.max_by_key(|choice| stable_hash(&[&octets(client), &octets(choice.backend.address.ip())]))
            }
        }
    }

    pub(crate) fn leads_to(&self, backend: SocketAddr) -> bool {
        self.choices.iter().any(|choice| choice.backend.address == backend)
    }

    pub(crate) fn idle_timeout(&self) -> Option<Millis> {
        self.mapping.options.idle_timeout.map(millis)
    }

    pub(crate) fn refused(&self, reason: Refusal, client: SocketAddr, now: Millis) {
        let tally = &self.counters.refused[reason as usize];
        tally.count.fetch_add(1, Relaxed);
        if tally
            .quiet_until
            .fetch_update(Relaxed, Relaxed, |until| (until <= now).then_some(now + LOG_INTERVAL))
            .is_ok()
        {
            let Mapping { frontend, owner, .. } = &self.mapping;
            tracing::warn!("{frontend} ({owner}) refused {client}: {}", reason.explanation());
        }
    }
}

fn octets(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

#[cfg(test)]
mod tests {
    use moorlb_net::{Frontend, Protocol, ProxyOptions};
    use proptest::prelude::*;

    use super::*;

    const CLIENT: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(198, 51, 100, 1));

    /// Backend `n` listens on port `n`.
    fn route(balance: Balance, weights: &[u32]) -> Route {
        let choice = |(index, &weight): (usize, &u32)| {
            let address = SocketAddr::from(([192, 0, 2, index as u8], index as u16));
            Choice { backend: Arc::new(Backend::new(Protocol::Tcp, address)), weight }
        };
        let mapping = Mapping {
            owner: "web".into(),
            frontend: Frontend { address: CLIENT, port: "TCP/80".parse().unwrap() },
            targets: Vec::new(),
            allowed: None,
            options: ProxyOptions { balance, ..Default::default() },
        };
        Route::new(mapping, weights.iter().enumerate().map(choice).collect(), Arc::default())
    }

    fn picks(route: &Route, count: usize, now: Millis) -> Vec<u16> {
        (0..count).map(|_| route.pick(CLIENT, &[], now).unwrap().address.port()).collect()
    }

    #[test]
    fn round_robin_follows_the_weights() {
        assert_eq!(picks(&route(Balance::RoundRobin, &[1, 2, 1]), 8, 0), [0, 1, 1, 2, 0, 1, 1, 2]);
    }

    #[test]
    fn least_connections_fills_in_proportion_to_weight() {
        let route = route(Balance::LeastConnections, &[1, 3]);
        let _leases: Vec<_> = (0..40).map(|_| route.pick(CLIENT, &[], 0).unwrap().lease()).collect();
        assert_eq!([0, 1].map(|index| route.choices[index].backend.load()), [10, 30]);
    }

    #[test]
    fn a_failed_backend_sits_out_ten_seconds() {
        let route = route(Balance::RoundRobin, &[1, 1]);
        route.choices[0].backend.failed_client(0, "refused");
        assert_eq!(picks(&route, 2, 9_999), [1, 1]);
        assert_eq!(picks(&route, 2, 10_000), [0, 1]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn retries_visit_every_backend_once_and_the_healthy_first(
            balance in prop::sample::select(&[Balance::RoundRobin, Balance::LeastConnections, Balance::ClientAddress][..]),
            backends in prop::collection::vec((1..5u32, any::<bool>()), 0..8),
        ) {
            let route = route(balance, &backends.iter().map(|(weight, _)| *weight).collect::<Vec<_>>());
            for (choice, _) in route.choices.iter().zip(&backends).filter(|(_, (_, down))| *down) {
                choice.backend.failed_check("silent");
            }
            let (mut tried, mut down) = (Vec::new(), Vec::new());
            while let Some(backend) = route.pick(CLIENT, &tried, 0) {
                tried.push(backend.address);
                down.push(!backend.is_up(0));
            }
            prop_assert_eq!(tried.len(), backends.len());
            prop_assert!(down.is_sorted());
        }

        #[test]
        fn losing_a_backend_moves_only_its_own_clients(client in any::<IpAddr>(), lost in 0..5usize) {
            let route = route(Balance::ClientAddress, &[1; 5]);
            let before = route.pick(client, &[], 0).unwrap().address;
            route.choices[lost].backend.failed_check("silent");
            let after = route.pick(client, &[], 0).unwrap().address;
            prop_assert_eq!(before != after, usize::from(before.port()) == lost);
        }
    }
}
