//! Traffic that a Service must not get.

use std::net::{IpAddr, SocketAddr};

use moorlb_lab::{Failure, Host, Lab, eventually, json};

use crate::support::*;

/// Upstream 3.
pub(super) fn source_ranges_admit_only_those_listed(lab: &Lab) {
    let (service, _) = serving(lab, "ranges", 8301);
    let pods = [1, 2].map(|node| lab.pod(&format!("ranges-caller-{node}"), "caller", lab.node(node)).start());
    let clients: [&Host; 6] = [lab.outside(), lab.client(), &pods[0], lab.node(1), &pods[1], lab.node(2)];
    let single = |ip: IpAddr| format!("{ip}/{}", if ip.is_ipv4() { 32 } else { 128 });
    let pod_and_node = [pods[0].addresses(), lab.node(1).addresses()].map(|both| both.both().map(single)).concat();

    let steps = [
        (json!(pod_and_node), [false, false, true, true, false, false]),
        (json!(["0.0.0.0/1", "128.0.0.0/1", "::/1", "8000::/1"]), [true; 6]),
        (json!(["203.0.113.0/32", "2001:db8:dead::/48"]), [false; 6]),
        (json!(["198.51.100.0/24", "2001:db8:100::/64"]), [true, false, false, false, false, false]),
        (json!(null), [true; 6]),
    ];
    for (ranges, admitted) in steps {
        service.patch(json!({"spec": {"loadBalancerSourceRanges": ranges}}));
        // On a busy machine a timeout alone does not show that the ranges are in force.
        if admitted.contains(&false) {
            let first = ranges[0].as_str().and_then(|range| range.split('/').next()).unwrap();
            for node in lab.nodes() {
                eventually("the node has the ranges", || node.nft("list map ip moorlb ranges").contains(first));
            }
        }
        // Side by side, since each barred client costs a timeout.
        std::thread::scope(|scope| {
            for (client, admitted) in clients.into_iter().zip(admitted) {
                for address in addresses_of(&lab.nodes()[..2]) {
                    scope.spawn(move || check(client, (address, 8301).into(), admitted, "ranges-1"));
                }
            }
        });
    }
}

pub(super) fn the_annotation_sets_source_ranges_and_an_unlisted_family_is_closed(lab: &Lab) {
    backend(lab, "annotated-1", 0);
    let annotation = "service.beta.kubernetes.io/load-balancer-source-ranges";
    service(lab, "annotated", 8302).annotate(annotation, " 198.51.100.0/24 , 203.0.113.0/24").apply();
    let entry = lab.node(1).addresses();
    check(lab.outside(), (entry.v4, 8302).into(), true, "annotated-1");
    check(lab.client(), (entry.v4, 8302).into(), false, "annotated-1");
    check(lab.outside(), (entry.v6, 8302).into(), false, "annotated-1");
}

#[track_caller]
fn check(client: &Host, target: SocketAddr, admitted: bool, server: &str) {
    if admitted {
        answers(client, target, server);
        answers_udp(client, target, server);
    } else {
        fails(client, target, Failure::TimedOut);
        // A node's own datagram is dropped before it is sent, and the sender is told.
        assert!(briefly(client, target).fetch_udp().is_err(), "{client:?} reached {target} over UDP");
    }
}

/// The replies are addressed to the node's address and the Service's port.
pub(super) fn a_nodes_own_connections_from_the_services_port_are_left_alone(lab: &Lab) {
    // Above the ports that the kernel picks by itself, so that no other socket has it.
    serving(lab, "ephemeral", 62000);
    let _server = lab.outside().serve("remote", 7303);
    for remote in lab.outside_addresses().both() {
        let dial = lab.node(1).dial((remote, 7303)).source((lab.node(1).addresses().like(remote), 62000));
        assert_eq!(dial.tcp().unwrap().echo(10_000), Ok(()));
        let flow = dial.udp().unwrap();
        eventually("the node gets its reply", || from("remote", flow.ask()));
    }
}
