//! ICMP echo, for nodes that are beyond a router.

use std::io;
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::task::{Context, Poll};

use moorlb_net::Family;
use socket2::{Domain, Protocol, SockFilter, Socket, Type};

use crate::packet::{IF_EQUAL, KEEP_BYTES, Polled};

/// Constant, so that each node takes one conntrack entry.
const IDENTIFIER: u16 = u16::from_be_bytes(*b"ml");

/// Sends echo requests of one family. The kernel passes on only the replies to them.
pub struct Pinger {
    socket: Polled,
    request: [u8; 8],
}

impl Pinger {
    pub fn open(family: Family) -> io::Result<Self> {
        const SKIP_IPV4_HEADER: u16 = (libc::BPF_LDX | libc::BPF_B | libc::BPF_MSH) as u16;
        const SKIP_NOTHING: u16 = (libc::BPF_LDX | libc::BPF_IMM) as u16;
        const LOAD_HALF_WORD: u16 = (libc::BPF_LD | libc::BPF_H | libc::BPF_IND) as u16;
        // Types are given with their code, 0.
        let (domain, protocol, skip, request, reply) = match family {
            Family::V4 => (Domain::IPV4, Protocol::ICMPV4, SKIP_IPV4_HEADER, 8_u16 << 8, 0),
            Family::V6 => (Domain::IPV6, Protocol::ICMPV6, SKIP_NOTHING, 128 << 8, 129 << 8),
        };
        let socket = Socket::new(domain, Type::RAW.nonblocking(), Some(protocol))?;
        socket.attach_filter(&[
            SockFilter::new(skip, 0, 0, 0),
            SockFilter::new(LOAD_HALF_WORD, 0, 0, 0),
            SockFilter::new(IF_EQUAL, 0, 3, reply),
            SockFilter::new(LOAD_HALF_WORD, 0, 0, 4),
            SockFilter::new(IF_EQUAL, 0, 1, IDENTIFIER.into()),
            SockFilter::new(KEEP_BYTES, 0, 0, u32::MAX),
            SockFilter::new(KEEP_BYTES, 0, 0, 0),
        ])?;
        // The sum has no carry to fold. For IPv6 the kernel writes its own.
        let checksum = !(request + IDENTIFIER);
        let words = [request, checksum, IDENTIFIER, 0];
        let request = words.into_iter().fold(0, |all, word| all << 16 | u64::from(word)).to_be_bytes();
        Ok(Self { socket: Polled::new(socket)?, request })
    }

    pub fn send(&self, target: IpAddr) -> io::Result<()> {
        self.socket.get_ref().send_to(&self.request, &SocketAddr::new(target, 0).into()).map(drop)
    }

    /// The next host that has replied.
    pub fn receive(&self) -> Option<IpAddr> {
        let (_, sender) = self.socket.get_ref().recv_from(&mut [MaybeUninit::uninit()]).ok()?;
        Some(sender.as_socket()?.ip())
    }

    /// Ready once for each batch of replies: call [`Self::receive`] until it has no more.
    pub fn poll_arrival(&self, context: &mut Context<'_>) -> Poll<()> {
        self.socket.poll_arrival(context)
    }
}
