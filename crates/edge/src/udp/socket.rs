//! Datagrams with their local address, so that a wildcard listener replies from the address that was asked.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;

use nix::libc::{in_addr, in_pktinfo, in6_addr, in6_pktinfo};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt, sockopt,
};
use socket2::Socket;

/// The two ends of a client's datagrams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Ends {
    pub(super) client: SocketAddr,
    /// Known only on a wildcard listener.
    local: Option<IpAddr>,
}

/// Room for a burst while the thread is busy. The kernel lowers it to `net.core.rmem_max`.
const RECEIVE_BUFFER: usize = 2 * 1024 * 1024;

pub(crate) fn prepare(socket: &Socket, address: SocketAddr) -> io::Result<()> {
    match address.ip() {
        IpAddr::V4(address) if address.is_unspecified() => setsockopt(socket, sockopt::Ipv4PacketInfo, &true)?,
        IpAddr::V6(address) if address.is_unspecified() => setsockopt(socket, sockopt::Ipv6RecvPacketInfo, &true)?,
        _ => {}
    }
    socket.set_recv_buffer_size(RECEIVE_BUFFER)
}

pub(super) fn receive(socket: &Socket, buffer: &mut [u8]) -> io::Result<(usize, Ends)> {
    let mut control = nix::cmsg_space!(in6_pktinfo);
    let mut buffers = [IoSliceMut::new(buffer)];
    let message = recvmsg::<SockaddrStorage>(socket.as_raw_fd(), &mut buffers, Some(&mut control), MsgFlags::empty())?;
    let local = message.cmsgs()?.find_map(|control| match control {
        ControlMessageOwned::Ipv4PacketInfo(info) => {
            Some(Ipv4Addr::from(info.ipi_spec_dst.s_addr.to_ne_bytes()).into())
        }
        ControlMessageOwned::Ipv6PacketInfo(info) => Some(info.ipi6_addr.s6_addr.into()),
        _ => None,
    });
    let client = message.address.as_ref().and_then(socket_address);
    Ok((message.bytes, Ends { client: client.ok_or(io::ErrorKind::InvalidData)?, local }))
}

pub(super) fn reply(socket: &Socket, ends: Ends, datagram: &[u8]) -> io::Result<usize> {
    let client = SockaddrStorage::from(ends.client);
    let send = |control: &[ControlMessage]| {
        sendmsg(socket.as_raw_fd(), &[IoSlice::new(datagram)], control, MsgFlags::empty(), Some(&client))
    };
    Ok(match ends.local {
        None => send(&[]),
        Some(IpAddr::V4(local)) => {
            let source = in_addr { s_addr: u32::from_ne_bytes(local.octets()) };
            let info = in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: source, ipi_addr: in_addr { s_addr: 0 } };
            send(&[ControlMessage::Ipv4PacketInfo(&info)])
        }
        Some(IpAddr::V6(local)) => {
            let info = in6_pktinfo { ipi6_ifindex: 0, ipi6_addr: in6_addr { s6_addr: local.octets() } };
            send(&[ControlMessage::Ipv6PacketInfo(&info)])
        }
    }?)
}

fn socket_address(address: &SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|address| SocketAddr::from(*address));
    v4.or_else(|| address.as_sockaddr_in6().map(|address| SocketAddr::from(*address)))
}
