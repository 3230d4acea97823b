//! IPv6 multicast memberships on one link.
//!
//! Joining through the IP stack opens the interface's filter and has the kernel speak MLD, without which a snooping
//! switch delivers no neighbour solicitations.

use std::collections::BTreeSet;
use std::io;
use std::net::Ipv6Addr;

use socket2::{Domain, Socket, Type};

/// A socket's memberships count against `net.core.optmem_max`, which can be as low as 20 kB.
const PER_SOCKET: usize = 128;

/// Dropping it leaves every group.
pub struct Groups {
    link: u32,
    sockets: Vec<(Socket, BTreeSet<Ipv6Addr>)>,
}

impl Groups {
    pub fn new(link: u32) -> Self {
        Self { link, sockets: Vec::new() }
    }

    /// Joins exactly these groups.
    pub fn set(&mut self, mut wanted: BTreeSet<Ipv6Addr>) -> io::Result<()> {
        for (socket, joined) in &mut self.sockets {
            for group in joined.extract_if(.., |group| !wanted.remove(group)) {
                socket.leave_multicast_v6(&group, self.link)?;
            }
        }
        self.sockets.retain(|(_, joined)| !joined.is_empty());
        for group in wanted {
            let roomy = self.sockets.iter().position(|(_, joined)| joined.len() < PER_SOCKET);
            let (socket, joined) = match roomy {
                Some(index) => &mut self.sockets[index],
                None => self.sockets.push_mut((Socket::new(Domain::IPV6, Type::DGRAM, None)?, BTreeSet::new())),
            };
            socket.join_multicast_v6(&group, self.link)?;
            joined.insert(group);
        }
        Ok(())
    }
}
