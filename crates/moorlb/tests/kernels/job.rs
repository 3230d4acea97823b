//! The main job: direct return and the tunnel in both directions, and failover.

use std::net::SocketAddr;

use moorlb_lab::{Addresses, Failure, Finally, Lab, Node, Value, equal, json};

use crate::support::*;

pub(crate) fn either_node_hands_over_and_the_pod_sees_the_client(lab: &Lab) {
    either_way(lab, "auto", "direct", 8001);
}

pub(crate) fn the_tunnel_leads_either_way(lab: &Lab) {
    either_way(lab, "tunnel", "tunnel", 8011);
}

/// The guest's own end, in the other family, also makes and joins pieces.
pub(crate) fn the_tunnel_leads_either_way_in_ipv6(lab: &Lab) {
    let set =
        |addresses: Value| drop(lab.api().patch_status("Node", guest(lab).name(), json!({"addresses": addresses})));
    let Addresses { v4, v6 } = guest(lab).addresses();
    let with = |kind| json!([{"type": kind, "address": v4}, {"type": "InternalIP", "address": v6}]);
    set(with("ExternalIP"));
    let _restore = Finally(|| set(with("InternalIP")));
    let _filter = lab.filter_frames("only", "meta protocol ip udp dport 7475 drop");
    either_way(lab, "tunnel", "tunnel", 8021);
}

pub(crate) fn auto_takes_the_tunnel_either_way(lab: &Lab) {
    either_way(lab, "auto", "tunnel", 8031);
}

fn either_way(lab: &Lab, asked: &str, taken: &str, first_port: u16) {
    for (port, entry, home) in [(first_port, native(lab), guest(lab)), (first_port + 1, guest(lab), native(lab))] {
        let name = &format!("to-{}-{port}", home.name());
        let (service, pod) = app(lab, name, port, home);
        says(&service.annotate("moorlb.io/forwarding", asked).apply(), &format!("Forwarding is {taken}:"));
        for address in entry.addresses().both() {
            sees_the_client(lab, (address, port), &pod);
            let (dial, client) = (lab.outside().dial((address, port)), lab.outside_addresses().like(address));
            // Large enough for the cards to merge and to cut segments, and to be fragmented.
            assert_eq!(dial.clone().timeout(TIMEOUT).tcp().unwrap().echo(1 << 20), Ok(()), "{name} at {address}");
            in_time("a large datagram arrives", || {
                equal(dial.udp()?.echo(4000)?.client, client).map_err(Failure::Other)
            });
        }
    }
}

pub(crate) fn a_floating_address_fails_over_to_the_guest_with_its_connections(lab: &Lab) {
    fails_over(lab, "auto");
}

pub(crate) fn it_fails_over_by_the_tunnel_too(lab: &Lab) {
    fails_over(lab, "tunnel");
}

fn fails_over(lab: &Lab, forwarding: &str) {
    let (first, second) = (native(lab), guest(lab));
    lab.cordon(second, true);
    let (service, pod) = app(lab, "floating", 8003, second);
    let service = service.annotate("moorlb.io/pool", "lan").annotate("moorlb.io/forwarding", forwarding).apply();
    let addresses = published(&service, 2);
    let holding = |node: &Node, address| {
        lab.holdings(address).into_iter().find(|(holder, _)| holder.name() == node.name()).map(|(_, holding)| holding)
    };
    let mut connections = Vec::new();
    for address in &addresses {
        let target = SocketAddr::from((*address, 8003));
        in_time("the first node holds the address, and the guest stands by", || {
            holding(first, *address).is_some_and(|holding| holding["standbys"][0] == second.name())
        });
        sees_the_client(lab, target, &pod);
        // One that began while the guest seemed silent would be the first node's own, and end with it.
        let client = lab.outside_addresses().like(*address);
        let open = || lab.outside().dial(target).timeout(TIMEOUT).tcp().ok().filter(|one| one.answer.client == client);
        connections.extend((0..10).map(|_| in_time("a connection is handed over", open)));
    }

    first.link().silence();
    let outcome = connections.iter().try_for_each(|connection| connection.echo(1000));
    for address in &addresses {
        in_time("the guest holds the address", || holding(second, *address));
        sees_the_client(lab, (*address, 8003), &pod);
    }
    first.link().restore();
    lab.cordon(second, false);
    assert_eq!(outcome, Ok(()));
}

/// Kernels differ in which of conntrack's flows they list.
pub(crate) fn only_an_unanswered_connection_leaves_a_removed_pod(lab: &Lab) {
    let (service, old) = app(lab, "leaving", 8005, guest(lab));
    says(&service.apply(), "Forwarding is direct:");
    let target = SocketAddr::from((guest(lab).addresses().v4, 8005));
    sees_the_client(lab, target, &old);
    let dial = lab.outside().dial(target).timeout(TIMEOUT);
    let answered = dial.tcp().unwrap();

    let new = lab.pod("successor", "leaving", guest(lab)).port(TARGET).unready().start();
    old.sh("nft 'table ip deaf { chain c { type filter hook input priority 0; tcp flags syn counter drop; }; }'");
    let unanswered = std::thread::scope(|scope| {
        let unanswered = scope.spawn(|| dial.fetch_tcp());
        in_time("the SYN is lost", || !old.sh("nft list table ip deaf").contains("packets 0 "));
        new.set_ready(true);
        old.set_ready(false);
        unanswered.join().unwrap()
    });
    assert_eq!(unanswered.unwrap().server, new.name());
    assert_eq!(answered.echo(1000), Ok(()));
}

pub(crate) fn offloads_are_on(lab: &Lab) {
    let features = guest(lab).sh("ethtool --show-features eth0");
    for feature in ["tx-checksumming", "tcp-segmentation-offload", "generic-receive-offload"] {
        assert!(features.contains(&format!("{feature}: on")), "{feature} is off:\n{features}");
    }
}

pub(crate) fn without_ipv6_it_serves_ipv4_and_says_so(lab: &Lab) {
    let (service, pod) = app(lab, "half", 8004, native(lab));
    let service = service.apply();
    says(&service, "node2: The kernel forwards no IPv6 for Services, because it is turned off");
    let listed = [native(lab).addresses().v4, guest(lab).addresses().v4, native(lab).addresses().v6];
    assert_eq!(service.addresses(), listed);
    listed.into_iter().for_each(|address| sees_the_client(lab, (address, 8004), &pod));

    lab.cordon(native(lab), true);
    let floating = lab.service("half-floating").app("half").tcp(8004, TARGET).udp(8004, TARGET).apply();
    let addresses = published(&floating, 2);
    for (address, node) in addresses.into_iter().zip([guest(lab), native(lab)]) {
        in_time("the best node that can holds it", || equal(lab.holder(address).name(), node.name()));
        sees_the_client(lab, (address, 8004), &pod);
    }
}
