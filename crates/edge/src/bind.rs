//! Opening the sockets that clients reach.

use std::io;

use moorlb_net::{Frontend, Protocol};
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

use crate::{tcp, udp};

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;
pub(crate) const NO_DESCRIPTOR: &str = "too many open files; raise the limit (ulimit -n), or map fewer ports";

/// Opens a frontend, or says why not and what to do about it.
pub(crate) fn bind(frontend: Frontend) -> Result<Socket, String> {
    try_bind(frontend).map_err(|error| match Errno::from_io_error(&error) {
        Some(Errno::ADDRINUSE) => "another program on this host has the port; stop it or use another port".into(),
        Some(Errno::ACCESS) => "the port is privileged; use --port-offset or grant CAP_NET_BIND_SERVICE".into(),
        Some(Errno::ADDRNOTAVAIL) => format!("this host has no address {}; check --listen", frontend.address),
        Some(Errno::MFILE) => NO_DESCRIPTOR.into(),
        _ => error.to_string(),
    })
}

fn try_bind(frontend: Frontend) -> io::Result<Socket> {
    let address = frontend.socket_address();
    let kind = match frontend.port.protocol {
        Protocol::Tcp => Type::STREAM,
        Protocol::Udp => Type::DGRAM,
        Protocol::Sctp => return Err(io::Error::other("the edge carries only TCP and UDP")),
    };
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    if kind == Type::DGRAM {
        udp::prepare(&socket, address)?;
        socket.bind(&address.into())?;
    } else {
        socket.set_reuse_address(true)?;
        // Accepted sockets inherit these, which saves five system calls a connection.
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_keepalive(&tcp::KEEPALIVE)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
    }
    Ok(socket)
}
