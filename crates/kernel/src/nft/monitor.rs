//! Notices when anyone else changes MoorLB's tables, without ever listing them.

use std::io;

use netlink_packet_core::{NetlinkBuffer, NlasIterator};
use netlink_packet_netfilter::nftables::{GenAttribute, GenMessage, NfTablesMessage};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_NETFILTER;
use socket2::{SockFilter, SockRef};

use super::{Error, TABLE};
use crate::netlink::{self, DATAGRAM, Netlink};

/// Ends every transaction's notifications.
const NEW_GENERATION: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_NEWGEN) as u16;
/// Every kind of object names its table in the attribute with this number.
const NFTA_TABLE: u16 = 1;
const NFGENMSG_LENGTH: usize = 4;
/// Room for a second of kube-proxy's changes. The kernel uses it only while they are unread.
const RECEIVE_BUFFER: usize = 8 << 20;

pub(crate) struct Monitor {
    socket: Socket,
    /// The address families whose table is watched, as in `nfgenmsg`.
    families: [u8; 2],
    tampered: bool,
}

/// What the notifications since the last read say.
#[derive(Default)]
struct Seen {
    /// How many transactions touched the tables.
    touching: usize,
    /// The netlink port of each transaction.
    committers: Vec<u32>,
    lost: bool,
}

impl Monitor {
    pub(crate) fn open() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_NETFILTER)?;
        socket.bind_auto()?;
        socket.add_membership(libc::NFNLGRP_NFTABLES as u32)?;
        socket.set_non_blocking(true)?;
        // Refused in a user namespace. A small buffer only means more reloads to be safe.
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, RECEIVE_BUFFER).ok();
        Ok(Self { socket, families: [libc::NFPROTO_IPV4 as u8, libc::NFPROTO_IPV6 as u8], tampered: false })
    }

    /// Whether someone else may have changed the tables since [`Self::reset`].
    pub(crate) fn is_tampered(&mut self) -> bool {
        let seen = self.read();
        self.tampered |= seen.lost || seen.touching > 0;
        self.tampered
    }

    /// For when the tables are about to be replaced.
    pub(crate) fn reset(&mut self) {
        self.read();
        self.tampered = false;
    }

    /// Commits a script of our own, which does not count as tampering.
    pub(crate) fn commit(&mut self, script: &str) -> Result<(), Error> {
        let before = generation()?;
        self.tampered = self.is_tampered();
        // nft waits for its input, so the filter is in place in time. Its netlink port is its process id.
        let child = super::start(&["-f", "-"])?;
        let port = child.id();
        let is_filtered = SockRef::from(&self.socket).attach_filter(&all_but_changes_by(port)).is_ok();
        let outcome = super::finish(child, script);
        if is_filtered {
            SockRef::from(&self.socket).detach_filter()?;
        }
        outcome?;
        let seen = self.read();
        // Ours shows like any other if nft is behind a wrapper, or its port was taken.
        let own = usize::from(!(is_filtered && seen.committers.contains(&port)));
        let is_only_ours = !seen.lost && seen.touching == own;
        self.tampered |= !is_only_ours && generation()? != before.wrapping_add(1);
        Ok(())
    }

    fn read(&mut self) -> Seen {
        let mut seen = Seen::default();
        let mut is_touching = false;
        let mut datagram = Vec::with_capacity(DATAGRAM);
        loop {
            datagram.clear();
            match self.socket.recv(&mut datagram, 0) {
                Ok(_) => {}
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => seen.lost = true,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(_) => break,
            }
            for message in netlink::messages(&datagram).map(NetlinkBuffer::new) {
                if message.message_type() == NEW_GENERATION {
                    seen.committers.push(message.port_number());
                    is_touching = false;
                } else if !is_touching && self.is_ours(message.payload()) {
                    seen.touching += 1;
                    is_touching = true;
                }
            }
        }
        seen
    }

    fn is_ours(&self, payload: &[u8]) -> bool {
        let mut attributes =
            NlasIterator::new(payload.get(NFGENMSG_LENGTH..).unwrap_or_default()).map_while(Result::ok);
        payload.first().is_some_and(|family| self.families.contains(family))
            && attributes.any(|a| a.kind() == NFTA_TABLE && a.value().strip_suffix(b"\0") == Some(TABLE.as_bytes()))
    }
}

/// A socket filter that drops what `port` changes, and keeps the end of its transaction. A large transaction of our
/// own would overflow the socket, and hide what others do meanwhile. A datagram never mixes transactions.
fn all_but_changes_by(port: u32) -> [SockFilter; 6] {
    const TYPE_OFFSET: u32 = 4;
    const PORT_OFFSET: u32 = 12;
    let load = |size, offset| SockFilter::new((libc::BPF_LD | size | libc::BPF_ABS) as u16, 0, 0, offset);
    let skip = |value, equal, unequal| SockFilter::new((libc::BPF_JMP | libc::BPF_JEQ) as u16, equal, unequal, value);
    let keep = |bytes| SockFilter::new(libc::BPF_RET as u16, 0, 0, bytes);
    // A filter reads in network byte order, and netlink writes in the host's.
    [
        load(libc::BPF_W, PORT_OFFSET),
        skip(port.to_be(), 0, 3),
        load(libc::BPF_H, TYPE_OFFSET),
        skip(NEW_GENERATION.to_be().into(), 1, 0),
        keep(0),
        keep(u32::MAX),
    ]
}

/// A number that every nftables transaction in this network namespace raises by one.
pub fn generation() -> io::Result<u32> {
    let request = NfTablesMessage::GetGen(GenMessage { attributes: Vec::new() });
    let request = NetfilterMessage::new(NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0), request);
    let mut generation = None;
    Netlink::open(NETLINK_NETFILTER)?.call(request, |reply| {
        if let NetfilterMessageInner::NfTables(NfTablesMessage::NewGen(reply)) = reply.inner {
            generation =
                reply.attributes.iter().find_map(|a| if let GenAttribute::Id(id) = a { Some(*id) } else { None });
        }
    })?;
    generation.ok_or_else(|| io::Error::other("the kernel gave no nftables generation"))
}
