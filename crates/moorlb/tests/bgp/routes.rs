//! What the router is told, and the traffic that follows.

use std::collections::BTreeSet;

use moorlb_lab::bgp::{Path, Software, documented};
use moorlb_lab::{Failure, Lab, equal, eventually, json};

use crate::support::*;

pub(crate) fn the_minimal_objects_carry_both_families_over_ecmp(lab: &Lab, software: Software) {
    lab.api().apply(&documented("moorlb: basic"));
    lab.pod("web-1", "web", lab.node(0)).port(POD_PORT).start();
    let (web, addresses) = service(lab, "web", false);
    web.wait_for_condition("it says why it has no route", |ready| {
        ready.reason == "NotAnnounced"
            && ready.message.contains("BGPPeer router: nothing listens on the router's port 179")
    });

    let router = basic(lab, software);
    wait_for_routes(lab, &router, &addresses, &[0, 1, 2]);
    web.wait_until_ready();
    assert_eq!(wait_for_reason(lab, "BGPPeer", "router", "Established"), "Established on 3 of 3 nodes.");
    eventually("the router has BFD with every node", || equal(router.bfd_up(), 3));

    for address in &addresses {
        // Records the next hops that the router really uses.
        let family = if address.is_ipv4() { "ip" } else { "ip6" };
        lab.router().nft(&format!(
            "table inet spread {{
                set hops {{ typeof {family} daddr; flags dynamic; }}
                chain out {{ type filter hook postrouting priority 0; {family} daddr {address} add @hops {{ rt {family} nexthop }}; }}
            }}"
        ));
        for _ in 0..60 {
            assert_eq!(lab.outside().fetch_tcp((*address, PORT)).unwrap().server, "web-1");
            assert_eq!(lab.outside().fetch_udp((*address, PORT)).unwrap().server, "web-1");
        }
        let used = lab.router().nft("list set inet spread hops");
        lab.router().nft("delete table inet spread");
        assert!(router.next_hops(&host_route(*address)).keys().all(|hop| used.contains(&hop.to_string())), "{used}");
    }

    let status = lab.moorlb(&["status"]).stdout;
    assert!(status.lines().any(|line| line.contains("router") && line.contains("Established")), "{status}");
    let explanation = lab.moorlb(&["explain", "web"]).stdout;
    assert!(explanation.contains(&format!("{} to router", host_route(addresses[0]))), "{explanation}");

    web.delete();
    wait_for_routes(lab, &router, &addresses, &[]);
}

pub(crate) fn the_router_gets_each_attribute_without_a_reset(lab: &Lab, software: Software) {
    // This router also has a route to offer.
    let config = match software {
        Software::Bird => {
            software.example("basic").replace("export none", "export all")
                + "protocol static { ipv4; route 198.18.0.0/24 blackhole; }\n"
        }
        Software::Frr => {
            software.example("basic") + " address-family ipv4 unicast\n  neighbor moorlb default-originate\n"
        }
    };
    // The pods' bridge is down whenever it has no pod.
    let routes = || lab.node(0).sh("ip route show table main").replace(" linkdown", "");
    let routes_before = routes();
    let router = software.start(lab, lab.router(), &config);
    lab.api().apply(&documented("moorlb: basic"));
    lab.pod("web-1", "web", lab.node(1)).port(POD_PORT).start();
    let (_, addresses) = service(lab, "web", false);
    wait_for_routes(lab, &router, &addresses, &[0, 1, 2]);
    let peerings = establishments(lab, "router");
    let (_, later) = service(lab, "later", false);
    wait_for_routes(lab, &router, &later, &[0, 1, 2]);

    let node1 = json!([{"matchLabels": {"kubernetes.io/hostname": "node1"}}]);
    let entries = json!([
        {"bgp": {"nodeSelectors": node1, "communities": ["64500:1", "no-export", "4200000000:1:2"], "med": 50, "asPathPrepend": 2}},
        {"bgp": {"nodeSelectors": node1, "aggregationLength": 26, "aggregationLengthV6": 112, "peers": ["router"]}},
        {"bgp": {"peers": ["another"], "communities": ["9:9"]}},
    ]);
    pool(lab, entries);
    // BIRD shows its own default; FRR shows only what was sent.
    let local_preference = (software == Software::Bird).then_some(100);
    for (address, aggregate) in addresses.iter().zip(["203.0.113.0/26", "2001:db8:f::/112"]) {
        let next_hop = lab.node(0).addresses().like(*address).to_string();
        let plain = Path { next_hop, as_path: "64500".into(), local_preference, ..Path::default() };
        let rich = Path {
            as_path: "64500 64500 64500".into(),
            communities: "64500:1 65535:65281 4200000000:1:2".into(),
            med: Some(50),
            ..plain.clone()
        };
        eventually("the host route has its attributes", || equal(router.paths(&host_route(*address)), [rich.clone()]));
        eventually("the aggregate is there", || equal(router.paths(aggregate), [plain.clone()]));
        assert_eq!(lab.outside().fetch_tcp((*address, PORT)).unwrap().server, "web-1");
    }
    for unused in ["203.0.113.60", "2001:db8:f::60"] {
        let target = (unused.parse::<std::net::IpAddr>().unwrap(), PORT);
        eventually("an unused address is refused, not bounced", || {
            equal(lab.outside().fetch_tcp(target), Err(Failure::Refused))
        });
    }

    // Only a route refresh can bring back what a filter has dropped.
    let prefix = host_route(addresses[0]);
    let set_filter = |open: bool| match software {
        Software::Bird => {
            let text = if open { config.clone() } else { config.replace("import all", "import none") };
            router.ask(&format!("configure \"{}\"", lab.write("refiltered.conf", text).display()));
        }
        Software::Frr => {
            let change = if open { "no " } else { "" };
            router.ask(&format!(
                "configure\nrouter bgp 64501\naddress-family ipv4\n{change}neighbor moorlb route-map NOTHING in"
            ));
        }
    };
    for (open, paths) in [(false, 0), (true, 1)] {
        set_filter(open);
        eventually("the router has applied its filter", || equal(router.paths(&prefix).len(), paths));
    }

    assert_eq!(establishments(lab, "router"), peerings);
    assert_eq!(routes(), routes_before);
}

pub(crate) fn under_policy_local_only_nodes_with_endpoints_announce(lab: &Lab, software: Software) {
    let router = basic(lab, software);
    pool(lab, json!([{"bgp": {"weightByEndpoints": true}}]));
    let pods = [("web-1", 0), ("web-2", 0), ("web-3", 0), ("web-4", 1)];
    let pods = pods.map(|(name, node)| lab.pod(name, "web", lab.node(node)).port(POD_PORT).start());
    let (web, addresses) = service(lab, "web", true);
    wait_for_routes(lab, &router, &addresses, &[0, 1]);

    for address in &addresses {
        let prefix = host_route(*address);
        let weights = || router.paths(&prefix).iter().map(|path| path.megabits).collect::<Vec<_>>();
        eventually("each route has its weight", || equal(weights(), [Some(3), Some(1)]));
        if software == Software::Frr {
            eventually("the kernel has them", || {
                equal(router.next_hops(&prefix).into_values().collect::<Vec<_>>(), [75, 25])
            });
        }
        let mut servers = BTreeSet::new();
        eventually("every pod gets traffic", || {
            for _ in 0..20 {
                let answer = lab.outside().fetch_tcp((*address, PORT)).unwrap();
                assert_eq!(answer.client, lab.outside_addresses().like(*address));
                servers.insert(answer.server);
            }
            equal(servers.len(), 4)
        });
    }

    pods[3].terminate();
    wait_for_routes(lab, &router, &addresses, &[0]);
    pods.iter().for_each(|pod| pod.delete());
    wait_for_routes(lab, &router, &addresses, &[]);
    web.wait_for_reason("NoEndpoints");
}

pub(crate) fn a_pool_can_use_layer_2_and_bgp_together(lab: &Lab) {
    let router = basic(lab, Software::Bird);
    let spec = json!({"addresses": ["192.0.2.64/28", "2001:db8::100/120"], "announce": [{"l2": {}}, {"bgp": {}}]});
    lab.api().patch("AddressPool", "routed", json!({"spec": spec}));
    lab.pod("web-1", "web", lab.node(0)).port(POD_PORT).start();
    let (web, addresses) = service(lab, "web", false);
    wait_for_routes(lab, &router, &addresses, &[0, 1, 2]);
    for client in [lab.client(), lab.outside()] {
        addresses.iter().for_each(|address| drop(eventually("it answers", || client.fetch_tcp((*address, PORT)))));
    }
    drop(router);
    web.wait_for_condition("layer 2 keeps it ready", |ready| {
        ready.ready && ready.message.contains("No node announces")
    });
}
