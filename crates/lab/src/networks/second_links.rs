//! Nodes with a second link, or a bridge on their first.

use std::net::IpAddr;

use crate::{Addresses, Finally, Host, Lab, Node};

impl Lab {
    /// Gives `node` a link of its own to the router, and routes these prefixes by it. The router takes only the
    /// link's own addresses as sources there.
    pub fn route_by_a_second_link<'a>(
        &'a self,
        node: &'a Node,
        prefixes: [&str; 2],
    ) -> Finally<impl FnMut() + use<'a>> {
        let router = self.router();
        router.ip(&format!(
            "link add side type veth peer name eth1 netns {}
             address add 10.3.0.1/24 dev side
             address add 2001:db8:3::1/64 dev side nodad
             link set side up",
            node.namespace()
        ));
        router.nft(
            "table inet side {\nchain c {\ntype filter hook forward priority 0
             iifname side ip saddr != 10.3.0.0/24 drop
             iifname side ip6 saddr != 2001:db8:3::/64 drop\n}\n}",
        );
        let ([v4, v6], gateway) = (prefixes, self.router_addresses().v4);
        node.ip(&format!(
            "address add 10.3.0.2/24 dev eth1
             address add 2001:db8:3::2/64 dev eth1 nodad
             link set eth1 up
             route add default via {gateway} metric 100
             route delete default via {gateway} metric 0
             route add {v4} via 10.3.0.1
             route add {v6} via 2001:db8:3::1 metric 1"
        ));
        Finally(move || {
            router.ip("link delete side");
            router.nft("delete table inet side");
            node.ip(&format!("route add default via {gateway}\nroute delete default via {gateway} metric 100"));
        })
    }

    /// Moves the node's addresses for good to a bridge on its uplink, as on a Proxmox or libvirt host.
    pub fn bridge_uplink(&self, node: &Node) {
        let (Addresses { v4, v6 }, mac) = (node.addresses(), node.link().mac_text());
        let others = self.nodes().iter().filter(|other| other.name() != node.name());
        node.ip(&format!(
            "link add vmbr0 address {mac} up type bridge mcast_snooping 0
             address flush dev eth0
             link set eth0 master vmbr0
             address add {v4}/24 dev vmbr0
             address add {v6}/64 dev vmbr0 nodad
             route flush dev eth0"
        ));
        node.sh("ip -6 route flush dev eth0");
        node.ip(&self.router_addresses().default_routes());
        others.for_each(|other| drop(node.ip(&other.routes_to_pods())));
    }

    /// A machine on the nodes' LAN, behind the bridge of [`Self::bridge_uplink`].
    pub fn bridged_guest<'a>(&'a self, node: &'a Node, number: u8) -> (Host, Finally<impl FnMut() + use<'a>>) {
        let guest = self.add_host(self.lan(), &format!("guest{number}"), number);
        let port = guest.name().to_owned();
        self.lan().switch().ip(&format!("link set dev {port} netns {}", node.namespace()));
        node.ip(&format!("link set dev {port} up master vmbr0\nlink show dev {port}"));
        (guest, Finally(move || drop(node.ip(&format!("link delete dev {port}")))))
    }

    /// Plugs `node` into its LAN a second time, as `eth1`, with the addresses of `number`. Linux then answers ARP
    /// on both links, and the router's and the client's entries name the second.
    pub fn second_link_in_the_subnet<'a>(&'a self, node: &'a Node, number: u8) -> Finally<impl FnMut() + use<'a>> {
        let (Addresses { v4, v6 }, mac) = (self.lan().addresses(number), format!("02:00:00:00:ee:{number:02x}"));
        let switch = self.lan().switch();
        switch.ip(&format!(
            "link add second up master lan type veth peer name eth1 address {mac} netns {}",
            node.namespace()
        ));
        // Debian's and Ubuntu's default. A strict filter would let only one of the links be used.
        node.sysctl("ipv4/conf/all/rp_filter", "2");
        node.ip(&format!(
            "address add {v4}/24 dev eth1 metric 600
             address add {v6}/64 dev eth1 nodad metric 600
             link set eth1 up"
        ));
        let neighbors = [self.router(), self.client()];
        let for_entries = move |command: &dyn Fn(IpAddr) -> String| {
            neighbors.iter().for_each(|host| drop(host.ip(&node.addresses().both().map(command).join("\n"))));
        };
        for_entries(&|address| format!("neighbour replace {address} lladdr {mac} dev eth0"));
        Finally(move || {
            for_entries(&|address| format!("neighbour delete {address} dev eth0"));
            switch.ip("link delete second");
            node.sysctl("ipv4/conf/all/rp_filter", "1");
        })
    }
}
