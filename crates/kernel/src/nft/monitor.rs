//! Notices when anyone else changes MoorLB's tables, without ever listing them.

use std::io;

use netlink_packet_core::{NetlinkBuffer, NlasIterator};
use netlink_packet_netfilter::nftables::{GenAttribute, GenMessage, NfTablesMessage};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::{Error, TABLE};
use crate::netlink::{self, DATAGRAM, Netlink};

/// Ends every transaction's notifications.
const NFT_MSG_NEWGEN: u16 = 15;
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

    /// Whether someone else may have changed the tables since this last returned true.
    pub(crate) fn take_tampered(&mut self) -> bool {
        let seen = self.transactions();
        std::mem::take(&mut self.tampered) || seen != Some(0)
    }

    /// Commits a script of our own, which does not count as tampering.
    pub(crate) fn commit(&mut self, script: &str) -> Result<(), Error> {
        let before = generation()?;
        self.tampered |= self.transactions() != Some(0);
        super::commit(script)?;
        let seen = self.transactions();
        self.tampered |= seen != Some(1) && generation()? != before.wrapping_add(1);
        Ok(())
    }

    /// How many transactions have touched the tables since the last call. `None` if notifications were lost.
    fn transactions(&mut self) -> Option<usize> {
        let (mut count, mut touching, mut lost) = (0, false, false);
        let mut datagram = Vec::with_capacity(DATAGRAM);
        loop {
            datagram.clear();
            match self.socket.recv(&mut datagram, 0) {
                Ok(_) => {}
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => lost = true,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(_) => return (!lost).then_some(count + usize::from(touching)),
            }
            for message in netlink::messages(&datagram).map(NetlinkBuffer::new) {
                if message.message_type() & 0xff == NFT_MSG_NEWGEN {
                    count += usize::from(std::mem::take(&mut touching));
                } else {
                    touching = touching || self.is_ours(message.payload());
                }
            }
        }
    }

    fn is_ours(&self, payload: &[u8]) -> bool {
        let mut attributes =
            NlasIterator::new(payload.get(NFGENMSG_LENGTH..).unwrap_or_default()).map_while(Result::ok);
        payload.first().is_some_and(|family| self.families.contains(family))
            && attributes.any(|a| a.kind() == NFTA_TABLE && a.value().strip_suffix(b"\0") == Some(TABLE.as_bytes()))
    }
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
