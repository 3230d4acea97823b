//! Active health checks.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use moorlb_net::Protocol;
use socket2::{Domain, Socket, Type};
use tokio::net::TcpSocket;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::backend::Backend;
use crate::limits::{CHECKS_AT_ONCE, is_local_shortage};

/// At most 200 checks a second, however many ports are mapped.
const SPACING: Duration = Duration::from_millis(5);
/// Backends that have never answered take turns, so that thousands of them delay no check of one in use.
const UNANSWERED_PER_ROUND: usize = 100;

/// Checks every backend in rounds, until the sender is dropped.
pub(crate) async fn run(backends: watch::Receiver<Arc<[Arc<Backend>]>>, interval: Duration, check_timeout: Duration) {
    let mut running = JoinSet::new();
    let mut turn = 0;
    while backends.has_changed().is_ok() {
        let next_round = Instant::now() + interval;
        let all = backends.borrow().clone();
        for backend in round(&all, &mut turn) {
            if running.len() >= CHECKS_AT_ONCE {
                running.join_next().await;
            }
            running.spawn(check(backend.clone(), check_timeout));
            sleep(SPACING).await;
        }
        sleep_until(next_round).await;
    }
}

fn round<'a>(all: &'a [Arc<Backend>], turn: &mut usize) -> Vec<&'a Arc<Backend>> {
    let (mut due, unanswered): (Vec<_>, Vec<_>) = all.iter().partition(|backend| backend.has_answered());
    let start = turn.checked_rem(unanswered.len()).unwrap_or(0);
    due.extend(unanswered.iter().cycle().skip(start).take(UNANSWERED_PER_ROUND.min(unanswered.len())));
    *turn = start + UNANSWERED_PER_ROUND;
    due
}

async fn check(backend: Arc<Backend>, check_timeout: Duration) {
    let outcome = timeout(check_timeout, probe(backend.address)).await.unwrap_or(Err(io::ErrorKind::TimedOut.into()));
    match (backend.protocol, outcome) {
        (Protocol::Tcp, Ok(())) => backend.answered(),
        // No datagram is safe to send to an unknown UDP service, but any answer over TCP shows that its host lives.
        (_, Ok(())) => backend.host_answered(),
        (Protocol::Udp, Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => backend.host_answered(),
        (_, Err(error)) if is_local_shortage(&error) => {}
        (_, Err(error)) => backend.failed_check(error),
    }
}

/// Resets the connection in place of the handshake's last step, so the server has nothing to accept or log.
async fn probe(address: SocketAddr) -> io::Result<()> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_tcp_quickack(false)?;
    socket.set_linger(Some(Duration::ZERO))?;
    TcpSocket::from_std_stream(socket.into()).connect(address).await.map(drop)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_backend_in_use_is_in_every_round_and_the_others_all_get_a_turn() {
        let backend = |port| Arc::new(Backend::new(Protocol::Tcp, ([192, 0, 2, 1], port).into()));
        let all: Vec<_> = (0..250).map(backend).collect();
        all[200].answered();
        let (mut turn, mut seen) = (0, BTreeSet::new());
        for _ in 0..3 {
            let ports: Vec<_> = round(&all, &mut turn).iter().map(|backend| backend.address.port()).collect();
            assert_eq!((ports[0], ports.len()), (200, 101));
            seen.extend(ports);
        }
        assert_eq!(seen.len(), 250);
    }
}
