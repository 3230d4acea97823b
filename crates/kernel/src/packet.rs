//! A packet socket for ARP, neighbour discovery, DHCP and MoorLB's own frames on one link.

use std::io::{self, Read};
use std::task::{Context, Poll, ready};

use socket2::{Domain, SockAddr, SockAddrStorage, SockFilter, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Enough for the answers to a few thousand probes sent at once. The kernel caps it at `rmem_max`.
const BUFFER_BYTES: usize = 4 << 20;

// Classic BPF instructions.
pub(crate) const LOAD_BYTE: u16 = (libc::BPF_LD | libc::BPF_B | libc::BPF_ABS) as u16;
pub(crate) const IF_EQUAL: u16 = (libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K) as u16;
pub(crate) const KEEP_BYTES: u16 = (libc::BPF_RET | libc::BPF_K) as u16;

/// Sends and receives whole Ethernet frames. The kernel drops all other traffic before it is copied.
pub struct PacketSocket {
    socket: Polled,
}

impl PacketSocket {
    /// Opens a socket for one EtherType on one link. Of IPv6, only neighbour discovery is received.
    ///
    /// A socket for every EtherType would make the kernel clone each packet that the link sends or receives.
    pub fn open(link: u32, ether_type: u16) -> io::Result<Self> {
        Self::filtered(link, ether_type, &filter(ether_type))
    }

    /// Opens one for what is sent to DHCP clients. All of the link's IPv4 meets its filter, so keep it open briefly.
    pub fn open_for_dhcp(link: u32) -> io::Result<Self> {
        const LOAD_HEADER_LENGTH: u16 = (libc::BPF_LDX | libc::BPF_B | libc::BPF_MSH) as u16;
        const LOAD_AFTER_HEADER: u16 = (libc::BPF_LD | libc::BPF_H | libc::BPF_IND) as u16;
        const ETHERNET: u32 = 14;
        const PROTOCOL: u32 = 23;
        let mut program = vec![
            SockFilter::new(LOAD_BYTE, 0, 0, PROTOCOL),
            SockFilter::new(IF_EQUAL, 0, 3, libc::IPPROTO_UDP as u32),
            SockFilter::new(LOAD_HEADER_LENGTH, 0, 0, ETHERNET),
            SockFilter::new(LOAD_AFTER_HEADER, 0, 0, ETHERNET + 2),
            SockFilter::new(IF_EQUAL, 1, 0, 68),
            SockFilter::new(KEEP_BYTES, 0, 0, 0),
        ];
        program.extend(filter(libc::ETH_P_IP as u16));
        Self::filtered(link, libc::ETH_P_IP as u16, &program)
    }

    fn filtered(link: u32, ether_type: u16, program: &[SockFilter]) -> io::Result<Self> {
        // Protocol 0 receives nothing, so no frame gets in before the filter is attached.
        let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?;
        socket.attach_filter(program)?;
        socket.set_recv_buffer_size(BUFFER_BYTES)?;
        socket.set_send_buffer_size(BUFFER_BYTES)?;
        // Network control: ahead of bulk traffic in the link's queue. Needs CAP_NET_ADMIN, and works without.
        let _ = socket.set_priority(7);
        socket.bind(&link_address(link, ether_type))?;
        Ok(Self { socket: Polled::new(socket)? })
    }

    /// Never waits: a frame that does not fit the queue is an error, as good as lost on the wire.
    pub fn send(&self, frame: &[u8]) -> io::Result<()> {
        self.socket.get_ref().send(frame).map(drop)
    }

    /// The length of the next frame, which is cut to fit `buffer`; `None` when there is none.
    pub fn receive(&self, buffer: &mut [u8]) -> Option<usize> {
        // The only errors are one-off notices that the link went down, and frames may be queued behind one.
        (0..2).find_map(|_| match self.socket.get_ref().read(buffer) {
            Ok(length) => Some(Some(length)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Some(None),
            Err(_) => None,
        })?
    }

    /// Ready once for each batch of frames: call [`Self::receive`] until it has no more.
    pub fn poll_arrival(&self, context: &mut Context<'_>) -> Poll<()> {
        self.socket.poll_arrival(context)
    }
}

/// A non-blocking socket that the runtime watches for arrivals.
pub(crate) struct Polled(AsyncFd<Socket>);

impl Polled {
    #[expect(unsafe_code, reason = "tokio has no safe way to poll a raw socket")]
    pub(crate) fn new(socket: Socket) -> io::Result<Self> {
        // SAFETY: `Socket` owns its descriptor, and nothing here closes or replaces it.
        Ok(Self(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?))
    }

    pub(crate) fn get_ref(&self) -> &Socket {
        self.0.get_ref()
    }

    pub(crate) fn poll_arrival(&self, context: &mut Context<'_>) -> Poll<()> {
        if let Ok(mut guard) = ready!(self.0.poll_read_ready(context)) {
            guard.clear_ready();
        }
        Poll::Ready(())
    }
}

#[expect(unsafe_code, reason = "socket2 has no constructor for link-layer addresses")]
pub fn link_address(link: u32, ether_type: u16) -> SockAddr {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_ll` is one of the platform's socket address types, and all zeroes is a valid one.
    let address = unsafe { storage.view_as::<libc::sockaddr_ll>() };
    address.sll_family = libc::AF_PACKET as u16;
    address.sll_protocol = ether_type.to_be();
    address.sll_ifindex = link.cast_signed();
    // SAFETY: the storage holds a `sockaddr_ll`, and the family and length say so.
    unsafe { SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as libc::socklen_t) }
}

/// Frames for other hosts are dropped, which includes those of VLANs that this link is not in.
fn filter(ether_type: u16) -> Vec<SockFilter> {
    const IF_AT_LEAST: u16 = (libc::BPF_JMP | libc::BPF_JGE | libc::BPF_K) as u16;
    const PACKET_TYPE: u32 = (libc::SKF_AD_OFF + libc::SKF_AD_PKTTYPE).cast_unsigned();
    const NEXT_HEADER: u32 = 20;
    const ICMP_TYPE: u32 = 54;
    let drop = || SockFilter::new(KEEP_BYTES, 0, 0, 0);

    let mut program = Vec::new();
    if ether_type == libc::ETH_P_IPV6 as u16 {
        program.extend([
            SockFilter::new(LOAD_BYTE, 0, 0, NEXT_HEADER),
            SockFilter::new(IF_EQUAL, 0, 3, libc::IPPROTO_ICMPV6 as u32),
            SockFilter::new(LOAD_BYTE, 0, 0, ICMP_TYPE),
            SockFilter::new(IF_EQUAL, 2, 0, 135),
            SockFilter::new(IF_EQUAL, 1, 0, 136),
            drop(),
        ]);
    }
    program.extend([
        SockFilter::new(LOAD_BYTE, 0, 0, PACKET_TYPE),
        SockFilter::new(IF_AT_LEAST, 0, 1, libc::PACKET_OTHERHOST.into()),
        drop(),
        SockFilter::new(KEEP_BYTES, 0, 0, u32::MAX),
    ]);
    program
}
