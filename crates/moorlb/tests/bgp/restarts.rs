//! Nodes and agents that go and come back.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use moorlb_lab::bgp::{Software, documented};
use moorlb_lab::{Finally, Lab, consistently, equal, eventually, json, within};

use crate::support::*;

/// Far less than the hold time, so only BFD or a NOTIFICATION can be the cause.
const PROMPTLY: Duration = Duration::from_secs(10);

pub(crate) fn a_stopped_or_unplugged_node_is_withdrawn(lab: &Lab, software: Software) {
    let router = basic(lab, software);
    lab.pod("web-1", "web", lab.node(0)).port(POD_PORT).start();
    let (_, addresses) = service(lab, "web", false);
    wait_for_routes(lab, &router, &addresses, &[0, 1, 2]);
    eventually("BFD is up", || equal(router.bfd_up(), 3));

    assert!(lab.agent(lab.node(1)).stop().success());
    lab.node(2).link().silence();
    within(PROMPTLY, "both are withdrawn", || routed_via(lab, &router, &addresses, &[0]));
    lab.agent(lab.node(2)).wait_for_log("BFD lost the path to the router");

    lab.node(2).link().restore();
    lab.agent(lab.node(1)).start();
    wait_for_routes(lab, &router, &addresses, &[0, 1, 2]);

    lab.api().delete("BGPPeer", "router");
    within(PROMPTLY, "a deleted peer is told", || routed_via(lab, &router, &addresses, &[]));
    eventually("its report goes", || peering(lab, lab.node(0), "router").is_null());
    // BFD repeats its last word first.
    eventually("its sockets close", || equal(lab.node(0).sh("ss -Hun dport = :3784"), ""));
}

pub(crate) fn a_graceful_restart_loses_no_packet(lab: &Lab, software: Software) {
    // BIRD 2.0 takes AdminDown for a failure, as the manual says.
    let router = software.start(lab, lab.router(), &software.example("basic").replace("bfd on", "bfd graceful"));
    lab.api().apply(&documented("moorlb: basic"));
    lab.api().patch("BGPPeer", "router", json!({"spec": {"gracefulRestart": {}}}));
    // With one announcer, a lost route is a lost packet.
    let (node, agent) = (lab.node(0), lab.agent(lab.node(0)));
    lab.pod("web-1", "web", node).port(POD_PORT).start();
    let (_, addresses) = service(lab, "web", true);
    let (doomed, doomed_addresses) = service(lab, "doomed", true);
    let settled = || {
        let report = peering(lab, node, "router");
        (report["gracefulRestart"] == true && report["bfd"] == "Up").then_some(()).ok_or(report)
    };
    eventually("graceful restart is agreed", settled);
    wait_for_routes(lab, &router, &[&addresses[..], &doomed_addresses].concat(), &[0]);

    without_loss(lab, &addresses, || {
        agent.stop();
        doomed.delete();
        consistently(Duration::from_secs(1), "the router keeps the routes", || {
            routed_via(lab, &router, &addresses, &[0])
        });
        agent.start();
        wait_for_routes(lab, &router, &doomed_addresses, &[]);
        eventually("BFD is back", || equal(router.bfd_up(), 3));
    });

    if software == Software::Frr {
        node.link().silence();
        within(PROMPTLY, "a dead node is still withdrawn", || routed_via(lab, &router, &addresses, &[]));
        node.link().restore();
        wait_for_routes(lab, &router, &addresses, &[0]);
    }

    lab.api().patch("Node", node.name(), json!({"spec": {"unschedulable": true}}));
    agent.restart();
    let (_, marker) = service(lab, "marker", true);
    wait_for_routes(lab, &router, &marker, &[0]);
    agent.stop();
    lab.api().patch("Node", node.name(), json!({"spec": {"unschedulable": null}}));
    within(PROMPTLY, "a drained node withdraws", || routed_via(lab, &router, &addresses, &[]));
    agent.start();
}

pub(crate) fn a_crash_loses_no_packet_even_with_the_api_server_away(lab: &Lab) {
    let router = Software::Bird.start(lab, lab.router(), &Software::Bird.example("basic").replace("bfd on;", ""));
    pool(lab, json!([{"bgp": {}}]));
    peer(lab, "router", json!({"peerAddress": "192.0.2.1", "peerASN": 64501, "myASN": 64500, "gracefulRestart": {}}));
    lab.pod("web-1", "web", lab.node(0)).port(POD_PORT).start();
    let (_, addresses) = service(lab, "web", false);
    wait_for_routes(lab, &router, &addresses, &[0]);
    let agent = lab.agent(lab.node(0));
    // Only a stop is sure to write the cache.
    agent.restart();
    eventually("the peering is back", || router.ask("show protocols node1").contains("Established"));

    lab.stop_api();
    let _restart = Finally(|| lab.start_api());
    without_loss(lab, &addresses, || {
        agent.kill();
        eventually("the router waits", || router.ask("show protocols all node1").contains("graceful restart active"));
        agent.start();
        eventually("the router has every route afresh", || {
            let state = router.ask("show protocols all node1");
            state.contains("Established") && !state.contains("graceful restart active")
        });
        consistently(Duration::from_millis(300), "they stay", || routed_via(lab, &router, &addresses, &[0]));
    });
}

/// Runs `disturbance` while the outside client sends datagrams, none of which may go unanswered.
pub(crate) fn without_loss(lab: &Lab, addresses: &[IpAddr], disturbance: impl FnOnce()) {
    let done = AtomicBool::new(false);
    let probe = |address: IpAddr| {
        let flow = lab.outside().dial((address, PORT)).udp().unwrap();
        let mut answers = 0;
        while !done.load(Relaxed) {
            flow.ask().expect("an old flow is answered");
            lab.outside().fetch_udp((address, PORT)).expect("a new flow is answered");
            answers += 1;
            thread::sleep(Duration::from_millis(2));
        }
        assert!(answers > 10, "only {answers} rounds were sent");
    };
    thread::scope(|scope| {
        let _done = Finally(|| done.store(true, Relaxed));
        addresses.iter().for_each(|address| drop(scope.spawn(|| probe(*address))));
        disturbance();
    });
}
