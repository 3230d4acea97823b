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

/// Checks every backend in rounds, until the sender is dropped.
pub(crate) async fn run(backends: watch::Receiver<Arc<[Arc<Backend>]>>, interval: Duration, patience: Duration) {
    let mut running = JoinSet::new();
    while backends.has_changed().is_ok() {
        let next_round = Instant::now() + interval;
        let round = backends.borrow().clone();
        for backend in round.iter() {
            if running.len() >= CHECKS_AT_ONCE {
                running.join_next().await;
            }
            running.spawn(check(backend.clone(), patience));
            sleep(SPACING).await;
        }
        sleep_until(next_round).await;
    }
}

async fn check(backend: Arc<Backend>, patience: Duration) {
    let outcome = timeout(patience, knock(backend.address)).await.unwrap_or(Err(io::ErrorKind::TimedOut.into()));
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
async fn knock(address: SocketAddr) -> io::Result<()> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_tcp_quickack(false)?;
    socket.set_linger(Some(Duration::ZERO))?;
    TcpSocket::from_std_stream(socket.into()).connect(address).await.map(drop)
}
