//! Switches and the cables that join hosts to them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex};

use ipnet::{Ipv4Net, Ipv6Net};

use crate::sandbox::Sandbox;
use crate::{Host, Must, lock};

/// One address of each family.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Addresses {
    pub v4: IpAddr,
    pub v6: IpAddr,
}

/// A dual-stack Ethernet segment: a namespace that holds only a bridge named `lan`.
#[derive(Clone)]
pub struct Lan {
    switch: Host,
    index: u8,
    v4: Ipv4Net,
    v6: Ipv6Net,
    links: Arc<Mutex<Vec<Link>>>,
}

/// The cable between a host and a switch.
#[derive(Debug, Clone)]
pub struct Link {
    switch: Host,
    /// The switch's end, named after the host.
    pub port: String,
    /// The host's end.
    pub interface: String,
    pub mac: [u8; 6],
    pub addresses: Addresses,
    pub link_local: Ipv6Addr,
    prefix_lengths: [u8; 2],
}

impl Addresses {
    pub fn both(self) -> [IpAddr; 2] {
        [self.v4, self.v6]
    }

    /// The one of the same family as `other`.
    pub fn like(self, other: IpAddr) -> IpAddr {
        if other.is_ipv4() { self.v4 } else { self.v6 }
    }

    pub(crate) fn default_routes(self) -> String {
        format!("route add 0.0.0.0/0 via {}\nroute add ::/0 via {}", self.v4, self.v6)
    }
}

impl Lan {
    pub(crate) fn create(sandbox: &Arc<Sandbox>, name: &str, index: u8, v4: &str, v6: &str) -> Self {
        let switch = Host::create(sandbox, name);
        switch.sysctls(&[
            ("ipv6/conf/default/disable_ipv6", "1"),
            ("bridge/bridge-nf-call-iptables", "0"),
            ("bridge/bridge-nf-call-ip6tables", "0"),
        ]);
        switch.ip("link add lan up type bridge mcast_snooping 0");
        let (v4, v6) = (v4.parse().must("read an IPv4 prefix"), v6.parse().must("read an IPv6 prefix"));
        Self { switch, index, v4, v6, links: Arc::default() }
    }

    /// The switch's namespace, for captures and bridge-family filters.
    pub fn switch(&self) -> &Host {
        &self.switch
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        [ipnet::IpNet::V4(self.v4), self.v6.into()].iter().any(|prefix| prefix.contains(&address))
    }

    /// The addresses of host `number`: `a.b.c.NUMBER` and `prefix::1:NUMBER`, with the same digits in both.
    pub fn addresses(&self, number: u8) -> Addresses {
        Addresses {
            v4: Ipv4Addr::from_bits(self.v4.network().to_bits() + u32::from(number)).into(),
            v6: numbered(self.v6.network(), number).into(),
        }
    }

    /// Gives `host` an interface on this LAN with the addresses of `number`. It adds no default route.
    pub fn plug(&self, host: &Host, interface: &str, number: u8) -> Link {
        let link = Link {
            switch: self.switch.clone(),
            port: host.name().to_owned(),
            interface: interface.to_owned(),
            mac: [2, 0, 0, 0, self.index, number],
            addresses: self.addresses(number),
            link_local: numbered(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0), number),
            prefix_lengths: [self.v4.prefix_len(), self.v6.prefix_len()],
        };
        self.switch.ip(&format!(
            "link add name {} up master lan type veth peer name {interface} address {} netns {}",
            link.port,
            link.mac_text(),
            host.namespace()
        ));
        host.ip(&link.configuration());
        link.restore();
        lock(&self.links).push(link.clone());
        link
    }

    /// The cable by which `host` is plugged in here.
    #[track_caller]
    pub fn link(&self, host: &Host) -> Link {
        let found = lock(&self.links).iter().find(|link| link.port == host.name()).cloned();
        found.ok_or("it is not plugged in there").must(format_args!("find {host:?} on {:?}", self.switch))
    }
}

impl Link {
    /// `ip` commands that bring the host's end up. Its addresses skip DAD, which stays on for any added later.
    pub(crate) fn configuration(&self) -> String {
        let Self { interface, addresses: Addresses { v4, v6 }, link_local, prefix_lengths: [v4_bits, v6_bits], .. } =
            self;
        format!(
            "link set dev {interface} addrgenmode none
             address add {v4}/{v4_bits} dev {interface}
             address add {v6}/{v6_bits} dev {interface} nodad
             address add {link_local}/64 dev {interface} nodad
             link set dev {interface} up
             link show dev {interface}"
        )
    }

    /// Pulls the cable: the host sees its carrier drop.
    pub fn cut(&self) {
        self.switch.ip(&format!("link set dev {} down", self.port));
    }

    /// Stops frames in both directions while the host still sees a carrier.
    pub fn silence(&self) {
        self.switch.ip(&format!("link set dev {} nomaster", self.port));
    }

    /// Undoes [`Link::cut`] and [`Link::silence`].
    pub fn restore(&self) {
        // Reading a link makes the kernel act on its carrier now instead of within a second.
        self.switch.ip(&format!("link set dev {0} up master lan\nlink show dev {0}\nlink show dev lan", self.port));
    }

    /// The MAC as `ip` prints it.
    pub fn mac_text(&self) -> String {
        self.mac.map(|byte| format!("{byte:02x}")).join(":")
    }
}

fn numbered(network: Ipv6Addr, number: u8) -> Ipv6Addr {
    let number = u128::from(number);
    let same_digits = ((number / 100) << 8) | ((number / 10 % 10) << 4) | (number % 10);
    Ipv6Addr::from_bits(network.to_bits() | 0x1_0000 | same_digits)
}
