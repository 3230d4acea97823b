//! Packet sockets on a switch's ports.

use std::io::{IoSliceMut, Read};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use moorlb_kernel::packet::link_address;
use nix::libc;
use nix::net::if_::if_nametoindex;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};
use nix::sys::time::TimeVal;
use socket2::{Domain, Protocol, SockFilter, Socket, Type};

use crate::{Finally, Host, Must};

/// Receives the frames that arrive at one interface, and sends frames out of it.
pub(super) struct Wire(Socket);

impl Wire {
    pub(super) fn open(host: &Host, interface: &str) -> Self {
        Self::with_filter(host, interface, Vec::new())
    }

    /// Receives only ARP and ICMPv6.
    pub(super) fn for_neighbors(host: &Host, interface: &str) -> Self {
        let filter = vec![
            SockFilter::new(LOAD_HALF_WORD, 0, 0, 12),
            SockFilter::new(IF_EQUAL, 4, 0, libc::ETH_P_ARP as u32),
            SockFilter::new(IF_EQUAL, 0, 2, libc::ETH_P_IPV6 as u32),
            SockFilter::new(LOAD_BYTE, 0, 0, 20),
            SockFilter::new(IF_EQUAL, 1, 0, libc::IPPROTO_ICMPV6 as u32),
            SockFilter::new(KEEP_BYTES, 0, 0, 0),
        ];
        Self::with_filter(host, interface, filter)
    }

    /// `filter` drops a frame or falls through.
    fn with_filter(host: &Host, interface: &str, mut filter: Vec<SockFilter>) -> Self {
        filter.extend([
            SockFilter::new(LOAD_BYTE, 0, 0, (libc::SKF_AD_OFF + libc::SKF_AD_PKTTYPE).cast_unsigned()),
            SockFilter::new(IF_EQUAL, 0, 1, libc::PACKET_OUTGOING.into()),
            SockFilter::new(KEEP_BYTES, 0, 0, 0),
            SockFilter::new(KEEP_BYTES, 0, 0, u32::MAX),
        ]);
        let open = || -> std::io::Result<Socket> {
            let address = link_address(if_nametoindex(interface)?, libc::ETH_P_ALL as u16);
            let every_type = Protocol::from(i32::from((libc::ETH_P_ALL as u16).to_be()));
            let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(every_type))?;
            socket.bind(&address)?;
            socket.attach_filter(&filter)?;
            // What came before was not filtered.
            while (&socket).read(&mut [0]).is_ok() {}
            setsockopt(&socket, sockopt::RcvBufForce, &(16 << 20))?;
            setsockopt(&socket, sockopt::ReceiveTimestamp, &true)?;
            socket.set_nonblocking(false)?;
            socket.set_read_timeout(Some(Duration::from_millis(50)))?;
            Ok(socket)
        };
        Self(host.enter(open).must(format_args!("listen on {interface} of {host:?}")))
    }

    /// The next frame, and when the kernel received it. With `wait`, it waits for a moment.
    pub(super) fn receive(&self, wait: bool) -> Option<(Duration, Vec<u8>)> {
        let (mut frame, mut control) = (vec![0; 2048], nix::cmsg_space!(TimeVal));
        let mut buffers = [IoSliceMut::new(&mut frame)];
        let flags = if wait { MsgFlags::empty() } else { MsgFlags::MSG_DONTWAIT };
        let message = recvmsg::<()>(self.0.as_raw_fd(), &mut buffers, Some(&mut control), flags).ok()?;
        let Some(ControlMessageOwned::ScmTimestamp(at)) = message.cmsgs().ok()?.next() else { return None };
        let length = message.bytes;
        frame.truncate(length);
        Some((Duration::new(at.tv_sec().cast_unsigned(), at.tv_usec() as u32 * 1000), frame))
    }

    /// A frame for a port that is down is lost.
    pub(super) fn send(&self, frame: &[u8]) {
        self.0.send(frame).ok();
    }
}

const LOAD_BYTE: u16 = (libc::BPF_LD | libc::BPF_B | libc::BPF_ABS) as u16;
const LOAD_HALF_WORD: u16 = (libc::BPF_LD | libc::BPF_H | libc::BPF_ABS) as u16;
const IF_EQUAL: u16 = (libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K) as u16;
const KEEP_BYTES: u16 = (libc::BPF_RET | libc::BPF_K) as u16;

/// Runs `step` again and again on a thread, until the guard is dropped.
pub(super) fn repeat<F: FnMut() + Send + 'static>(mut step: F) -> Finally<impl FnMut() + use<F>> {
    let stop = Arc::new(AtomicBool::new(false));
    let stopped = Arc::clone(&stop);
    let mut thread = Some(thread::spawn(move || {
        while !stopped.load(Ordering::Relaxed) {
            step();
        }
    }));
    Finally(move || {
        stop.store(true, Ordering::Relaxed);
        thread.take().map(thread::JoinHandle::join);
    })
}
