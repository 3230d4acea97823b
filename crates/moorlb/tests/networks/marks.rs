//! Rows in which other programs on the nodes look like MoorLB, or their guests like pods.

use moorlb_lab::{Finally, Lab, eventually, json};

use crate::scene::{PORT, Scene, Sees, TARGET};

pub(crate) fn another_program_uses_moorlbs_own_value(lab: &Lab) {
    let scene = Scene::with(lab, |service| service.tcp(PORT, TARGET).annotate("moorlb.io/forwarding", "tunnel"));
    let node = lab.node(0);
    let _server = lab.outside().serve("peer", TARGET);
    eventually("the node routes by the tunnel's mark", || node.sh("ip rule").contains("lookup 1089999"));
    // As multi-WAN scripts and wg-quick do, it also gives each packet that comes in the mark of its connection.
    let marking = "iifname != moorlb0 ct state new ct mark set 0x1000\nmeta mark set ct mark";
    node.nft(&format!(
        "table inet other {{
             chain own {{\ntype route hook output priority mangle\n{marking}\n}}
             chain passing {{\ntype filter hook prerouting priority mangle\n{marking}\n}}
         }}"
    ));
    let _undo = Finally(|| drop(node.nft("delete table inet other")));
    for address in lab.outside_addresses().both() {
        eventually("the node and its pod get out", || {
            node.fetch_tcp((address, TARGET)).and(scene.pod.fetch_tcp((address, TARGET)))
        });
    }
    scene.works(lab.outside(), Sees::Client);
}

/// As Cilium with a `cluster.id` of 1, it marks what pods send each other, and has a routing rule for its mark.
pub(crate) fn another_program_uses_the_low_bits(lab: &Lab) {
    let (node, router) = (lab.node(0), lab.router());
    let dmz = lab.add_lan("dmz", "203.0.113.0/24", "2001:db8:9::/64");
    let gateway = dmz.plug(router, "eth9", 1).addresses;
    dmz.plug(node, "eth1", 11);
    let marking = "ip saddr 10.42.1.0/24 ip daddr 10.42.2.0/24 meta mark set 0x12340f01
                   ip6 saddr fd00:42:0:1::/64 ip6 daddr fd00:42:0:2::/64 meta mark set 0x12340f01";
    node.nft(&format!("table inet other {{\nchain c {{\ntype filter hook prerouting priority raw\n{marking}\n}}\n}}"));
    let rules = |verb| {
        format!(
            "ip rule {verb} priority 9 fwmark 1/0xfff blackhole; ip -6 rule {verb} priority 9 fwmark 1/0xfff blackhole"
        )
    };
    node.sh(&rules("add"));
    router.nft(
        "table inet strict {\nchain c {\ntype filter hook forward priority 0\nfib saddr . iif oif missing drop\n}\n}",
    );
    let _undo = Finally(|| {
        node.sh(&format!("{}; nft delete table inet other; ip link delete eth1", rules("delete")));
        router.sh("nft delete table inet strict; ip link delete eth9");
    });

    let pod = lab.pod("web-1", "web", node).port(TARGET).start();
    let neighbour = lab.pod("db-1", "db", lab.node(1)).port(TARGET).start();
    lab.api().apply_value(&json!({
        "apiVersion": "moorlb.io/v1beta1", "kind": "AddressPool", "metadata": {"name": "dmz"},
        "spec": {"addresses": ["203.0.113.100", "2001:db8:9::100"], "announce": [{"l2": {"gateways": gateway.both()}}]},
    }));
    let service = lab.service("web").tcp(PORT, TARGET).annotate("moorlb.io/pool", "dmz").apply();
    for (address, other) in service.wait_for_addresses(2).into_iter().zip(neighbour.addresses().both()) {
        eventually("the Service answers", || lab.outside().fetch_tcp((address, PORT)));
        eventually("pods reach each other", || pod.fetch_tcp((other, TARGET)));
    }
}

/// Taken for a pod, a guest would keep its address towards a pod on another node, which has no route back to it.
pub(crate) fn lxc_guests_are_no_pods(lab: &Lab) {
    let (scene, node) = (Scene::new(lab), lab.node(1));
    let lan = lab.add_lan("lxc", "10.0.3.0/24", "fc11:4514:1919:810::/64");
    let own = lan.plug(node, "guests", 1).addresses;
    let guest = lab.add_host(&lan, "guest", 7);
    node.ip(&format!(
        "address flush dev guests
         link add lxcbr0 up type bridge mcast_snooping 0
         link set guests master lxcbr0
         address add {}/24 dev lxcbr0
         address add {}/64 dev lxcbr0 nodad",
        own.v4, own.v6
    ));
    let _undo = Finally(|| drop(node.ip("link delete lxcbr0\nlink delete guests")));
    for target in scene.node_ports().into_iter().chain(scene.targets()) {
        eventually(&format!("{target} answers the guest"), || guest.fetch_tcp(target));
    }
}
