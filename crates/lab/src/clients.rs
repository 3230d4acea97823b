//! Thousands of client addresses, all on the machine behind the router.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::{Addresses, Dial, Host, Lab};

const RANGES: [&str; 2] = ["198.18.0.0/16", "2001:db8:c::/112"];

/// Makes both ranges local to `outside`. As routes, they cost no neighbour entries, whose table all namespaces share.
pub(crate) fn route(router: &Host, outside: &Host, via: Addresses) {
    outside.sysctl("ipv6/ip_nonlocal_bind", "1");
    for (range, via) in RANGES.into_iter().zip(via.both()) {
        outside.ip(&format!("route add local {range} dev lo"));
        router.ip(&format!("route add {range} via {via}"));
    }
}

impl Lab {
    /// Address `number` of `198.18.0.0/16` and of `2001:db8:c::/112`.
    pub fn numbered_client(&self, number: u16) -> Addresses {
        let [high, low] = number.to_be_bytes();
        Addresses {
            v4: Ipv4Addr::new(198, 18, high, low).into(),
            v6: Ipv6Addr::new(0x2001, 0xdb8, 0xc, 0, 0, 0, 0, number).into(),
        }
    }

    /// An attempt by [`Lab::numbered_client`] to reach `target`.
    pub fn dial_as(&self, number: u16, target: SocketAddr) -> Dial {
        let source = self.numbered_client(number).like(target.ip());
        self.outside().dial(target).source((source, 0))
    }
}
