//! Nodes with more than one link, and networks of more than one segment.

use std::collections::BTreeSet;
use std::time::Duration;

use moorlb_lab::{Lab, equal, eventually, json, within};

use crate::{
    PORT, PROMPTLY, TARGET, bring_to, cached_mac, pool_object, preferring, served, wait_for_holder, web, web_held_by,
    wire,
};

pub(crate) fn a_dead_node_beyond_a_router_is_left_out(lab: &Lab) {
    let remote = lab.node(3);
    let _pods =
        [("near", lab.node(0)), ("far", remote)].map(|(name, node)| lab.pod(name, "web", node).port(TARGET).start());
    let (_service, addresses) = web_held_by(lab, 120, lab.node(0));
    let fetch = |address| lab.client().dial((address, PORT)).timeout(Duration::from_millis(500)).fetch_tcp();
    let far_is_used =
        || addresses.iter().for_each(|a| eventually("far answers", || fetch(*a).is_ok_and(|got| got.server == "far")));
    far_is_used();
    // A node must have answered a probe once before its silence counts.
    std::thread::sleep(Duration::from_secs(1));
    remote.link().cut();
    for address in &addresses {
        within(PROMPTLY, "30 connections in a row avoid it", || (0..30).try_for_each(|_| fetch(*address).map(drop)));
    }
    remote.link().restore();
    far_is_used();
}

pub(crate) fn a_snooping_switch_delivers_solicitations(lab: &Lab) {
    let (switch, holder) = (lab.lan().switch(), lab.node(0));
    lab.pod("web-1", "web", holder).port(TARGET).start();
    switch.ip("link set dev lan type bridge mcast_snooping 1");
    let (service, _) = web_held_by(lab, 121, holder);
    let members = || {
        let table = switch.sh("bridge mdb show");
        let entries = table.lines().filter(|line| line.contains("ff02::1:ff00:79"));
        entries.filter_map(|line| Some(line.split_whitespace().nth(3)?.to_owned())).collect::<BTreeSet<_>>()
    };
    let candidates = BTreeSet::from(["node1", "node2", "node3"].map(str::to_owned));
    eventually("the holder and its standbys have joined the group", || equal(members(), candidates.clone()));
    service.delete();
    eventually("they have left it", || !holder.ip("maddress show dev eth0").contains("ff02::1:ff00:79"));
    switch.ip("link set dev lan type bridge mcast_snooping 0");
}

pub(crate) fn a_new_mac_is_announced(lab: &Lab) {
    let (holder, mac) = (lab.node(2), "02:00:00:00:77:77");
    lab.pod("web-1", "web", holder).port(TARGET).start();
    let (_service, addresses) = web_held_by(lab, 122, holder);
    holder.ip(&format!("link set dev eth0 address {mac}"));
    for address in &addresses {
        // To the standbys the old MAC has died, so on a slow machine one of them may be first.
        let is_current = |cached: String| cached != holder.link().mac_text();
        within(PROMPTLY, "the client learns a new MAC", || cached_mac(lab.client(), *address).is_some_and(is_current));
        within(PROMPTLY, "one node answers", || equal(wire::answers(lab.client(), *address).len(), 1));
    }
    served(lab.client(), &addresses);
    assert!(addresses.iter().all(|address| lab.holdings(*address)[0].1["reason"] != "HolderIneligible"));
    holder.ip(&format!("link set dev eth0 address {}", holder.link().mac_text()));
    lab.control().ip("neighbour flush dev eth0");
}

/// node1 and node2 get a second link while their agents run; node3 has none. Only node1 has a default route through it.
pub(crate) fn a_pool_on_a_second_link_stays_on_it(lab: &Lab) {
    let (first, second, router) = (lab.node(0), lab.node(1), lab.router());
    let dmz = lab.add_lan("dmz", "203.0.113.0/24", "2001:db8:9::/64");
    let gateway = dmz.plug(router, "eth9", 1).addresses;
    let cables = [dmz.plug(first, "eth1", 11), dmz.plug(second, "eth1", 12)];
    let neighbour = lab.add_host(&dmz, "neighbour", 3);
    first.ip(&format!(
        "route add default via {} metric 2000\nroute add default via {} metric 2000",
        gateway.v4, gateway.v6
    ));
    router.nft(
        "table inet strict {\nchain in {\ntype filter hook forward priority 0\nfib saddr . iif oif missing drop\n}\n}",
    );
    let routing =
        || first.sh("ip rule; ip -6 rule; ip route show table all; grep . /proc/sys/net/ipv4/conf/eth*/src_valid_mark");
    let without_pods = |text: String| {
        text.lines().filter(|line| !line.contains("cni0") && !line.contains("dev pod")).collect::<Vec<_>>().join("\n")
    };
    let with_the_tunnel = without_pods(routing());
    let is_the_tunnels = |line: &&str| line.contains("moorlb0") || line.contains("proto 109");
    let untouched = with_the_tunnel.lines().filter(|line| !is_the_tunnels(line)).collect::<Vec<_>>().join("\n");

    lab.pod("web-1", "web", first).port(TARGET).start();
    lab.pod("web-2", "web", second).port(TARGET).start();
    lab.pod("web-3", "web", lab.node(2)).port(TARGET).start();
    let mut pool = pool_object("lan", 1, 1);
    pool["spec"] = json!({"addresses": ["203.0.113.100", "2001:db8:9::100"], "announce": [{"l2": preferring(first)}]});
    lab.api().apply_value(&pool);
    let service = web(lab, "web").annotate("moorlb.io/forwarding", "nat").apply();
    let addresses = service.wait_for_addresses(2);
    bring_to(lab, &addresses, first);
    let every_pod_answers = || {
        for (client, address) in
            [lab.outside(), &neighbour, lab.client()].iter().flat_map(|c| addresses.iter().map(move |a| (c, *a)))
        {
            let mut pods = BTreeSet::new();
            within(PROMPTLY * 2, &format!("every pod answers {client:?} at {address}"), || {
                let fetch = || {
                    client.dial((address, PORT)).timeout(Duration::from_millis(300)).fetch_tcp().map(|got| got.server)
                };
                pods.extend(
                    (0..10).map(|_| fetch()).collect::<Result<Vec<_>, _>>().map_err(|error| error.to_string())?,
                );
                equal(pods.len(), 3)
            });
            eventually("ping answers", || client.ping(address));
        }
    };
    every_pod_answers();
    for address in &addresses {
        assert_eq!(wire::answers(lab.client(), *address), BTreeSet::new(), "{address} on the main link");
        eventually("eth1 answers", || {
            equal(wire::answers(&neighbour, *address), BTreeSet::from([cables[0].mac_text()]))
        });
        eventually("node3 is no standby", || equal(lab.standbys(*address), json!(["node2"])));
    }
    let explanation = lab.moorlb(&["explain", "web"]).stdout;
    assert!(explanation.contains("has no link in 203.0.113.0/24"), "{explanation}");

    service.patch(json!({"metadata": {"annotations": {"moorlb.io/forwarding": "tunnel"}}}));
    service.wait_for_condition("takes the tunnel", |condition| condition.message.contains("Forwarding is tunnel:"));
    every_pod_answers();

    // node2 needs to be told the gateways. Direct return uses the same paths.
    let mut l2 = preferring(first);
    l2["gateways"] = json!(gateway.both());
    lab.api().patch("AddressPool", "lan", json!({"spec": {"announce": [{"l2": l2}]}}));
    service.patch(json!({"metadata": {"annotations": {"moorlb.io/forwarding": null}}}));
    every_pod_answers();

    cables[0].cut();
    wait_for_holder(lab, &addresses, second);
    every_pod_answers();
    cables[1].cut();
    let message = service.wait_for_reason("NoEligibleNodes").message;
    assert!(message.contains("node1, node2: its link eth1 is down"), "{message}");
    cables[0].restore();
    wait_for_holder(lab, &addresses, first);
    served(lab.outside(), &addresses);

    assert_ne!(without_pods(routing()), with_the_tunnel);
    lab.agent(first).stop();
    let cleanup = lab.cleanup(first);
    assert!(cleanup.success(), "{}", cleanup.stderr);
    assert_eq!(without_pods(routing()), untouched);
    assert!(!first.sh("nft list tables").contains("moorlb") && !first.state_dir().exists());
    lab.agent(first).start();
}
