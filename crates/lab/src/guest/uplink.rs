//! How a guest is joined to the LAN. Whatever it is made of, the link with the node's addresses is named `eth0`.

use crate::{Addresses, Link};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Uplink {
    Virtio,
    E1000,
    /// The tags are taken off in a namespace of the guest, since the machine's own kernel may know no VLANs.
    Vlan,
    /// Of the cards `nic0` and `nic1`, with these options as `ip link` takes them. The second claims to be much
    /// faster, so a mode that balances sends from it, and not from the bond's own MAC.
    Bond(&'static str),
    /// Its peer is a namespace of the guest, which answers for the node on the LAN and routes to it.
    WireGuard,
}

impl Uplink {
    /// QEMU's name for the kind of card.
    pub(super) fn model(self) -> &'static str {
        if self == Self::E1000 { "e1000" } else { "virtio-net-pci" }
    }

    /// A shell script that makes `eth0` from the cards.
    pub(super) fn script(self, link: &Link) -> String {
        match self {
            Self::Virtio | Self::E1000 => "ip link set nic0 name eth0".to_owned(),
            Self::Vlan => "mac=$(cat /sys/class/net/nic0/address)
                ip netns add switch
                ip link set nic0 address 02:00:00:09:00:01 netns switch
                ip link add trunk address $mac up type veth peer name trunk netns switch
                ip link add eth0 link trunk type vlan id 100
                printf '%s\\n' 'link add lan up type bridge mcast_snooping 0' 'link set nic0 up master lan' \\
                    'link set trunk up' 'link add access link trunk up master lan type vlan id 100' |
                    ip -n switch -batch -
                ip netns exec switch sh -c 'for f in /proc/sys/net/bridge/bridge-nf-call-*; do echo 0 >$f; done'"
                .to_owned(),
            Self::WireGuard => wireguard(link.addresses),
            Self::Bond(options) => format!(
                "ethtool --change nic0 speed 10 duplex full
                 ethtool --change nic1 speed 10000 duplex full
                 ip link add eth0 type bond miimon 100 {options}
                 ip link set nic0 master eth0
                 ip link set nic1 master eth0"
            ),
        }
    }
}

/// The link is made in one namespace and moved to the other, so that the two ends can talk over one loopback.
fn wireguard(Addresses { v4, v6 }: Addresses) -> String {
    format!(
        "cd /run; umask 077
         for end in node peer; do wg genkey >$end; done
         ip netns add peer
         ip link set nic0 netns peer
         ip link add eth0 type wireguard
         ip link add wg0 type wireguard
         wg set eth0 listen-port 51820 private-key node peer $(wg pubkey <peer) endpoint 127.0.0.1:51821 \\
             allowed-ips 0.0.0.0/0,::/0
         wg set wg0 listen-port 51821 private-key peer peer $(wg pubkey <node) endpoint 127.0.0.1:51820 \\
             allowed-ips {v4},{v6}
         ip link set wg0 netns peer
         ip netns exec peer sh -ec 'cd /proc/sys/net
             for key in ipv4/ip_forward ipv6/conf/all/forwarding ipv6/conf/all/proxy_ndp ipv6/conf/nic0/proxy_ndp; do
                 echo 1 >$key
             done
             for family in ipv4 ipv6; do echo 0 >$family/neigh/nic0/proxy_delay; done'
         printf '%s\\n' 'link set nic0 up' 'link set wg0 up' \\
             'address add 192.0.2.9/24 dev nic0' 'address add 2001:db8::1:9/64 dev nic0 nodad' \\
             'route add 0.0.0.0/0 via 192.0.2.1' 'route add ::/0 via 2001:db8::1:1' \\
             'route add {v4} dev wg0' 'route add {v6} dev wg0' \\
             'neighbour add proxy {v4} dev nic0' 'neighbour add proxy {v6} dev nic0' | ip -n peer -batch -"
    )
}
