//! The router moves flows between nodes whenever its next hops change. None may be reset by that.

use std::net::IpAddr;
use std::time::Duration;

use moorlb_lab::bgp::Software;
use moorlb_lab::{Connection, Finally, Lab, Service, equal, eventually};

use crate::support::*;

/// For a connection that has to retransmit its way through a rehash on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(30);

fn wait_for_direct_return(service: &Service) {
    service.wait_for_condition("it forwards directly", |ready| {
        ready.ready && ready.message.contains("Forwarding is direct:")
    });
}

/// Enough for every pair of entry node and pod.
fn connect(lab: &Lab, addresses: &[IpAddr]) -> Vec<Connection> {
    let open = |address: &IpAddr| {
        let connection = lab.outside().dial((*address, PORT)).timeout(TIMEOUT).tcp().unwrap();
        assert_eq!(connection.answer.client, lab.outside_addresses().like(*address));
        connection
    };
    addresses.iter().cycle().take(80).map(open).collect()
}

#[track_caller]
fn assert_alive(connections: &[Connection]) {
    for connection in connections {
        assert_eq!(connection.echo(100), Ok(()), "{:?}", connection.answer);
    }
}

pub(crate) fn a_nodes_loss_and_return_reset_no_connection_to_a_surviving_pod(lab: &Lab) {
    let router = basic(lab, Software::Bird);
    for index in 0..3 {
        lab.pod(&format!("web-{}", index + 1), "web", lab.node(index)).port(POD_PORT).start();
    }
    let (web, addresses) = service(lab, "web", false);
    wait_for_routes(lab, &router, &addresses, &[0, 1, 2]);
    wait_for_direct_return(&web);
    eventually("BFD is up", || equal(router.bfd_up(), 3));
    let mut connections = connect(lab, &addresses);
    connections.retain(|connection| connection.answer.server != "web-3");
    assert!(connections.len() > 20);

    let _restore = Finally(|| lab.node(2).link().restore());
    lab.node(2).link().cut();
    wait_for_routes(lab, &router, &addresses, &[0, 1]);
    assert_alive(&connections);
    connections.extend(connect(lab, &addresses));

    lab.node(2).link().restore();
    wait_for_routes(lab, &router, &addresses, &[0, 1, 2]);
    assert_alive(&connections);
}

pub(crate) fn a_nodes_first_pod_resets_no_connection_under_policy_local(lab: &Lab) {
    let router = basic(lab, Software::Bird);
    let pod = |index: usize| lab.pod(&format!("web-{}", index + 1), "web", lab.node(index)).port(POD_PORT).start();
    let first = pod(0);
    pod(1);
    let (web, addresses) = service(lab, "web", true);
    wait_for_routes(lab, &router, &addresses, &[0, 1]);
    wait_for_direct_return(&web);
    let mut connections = connect(lab, &addresses);

    pod(2);
    wait_for_routes(lab, &router, &addresses, &[0, 1, 2]);
    assert_alive(&connections);
    connections.extend(connect(lab, &addresses));

    first.terminate();
    wait_for_routes(lab, &router, &addresses, &[1, 2]);
    assert_alive(&connections);
}

pub(crate) fn an_upgrade_without_graceful_restart_resets_no_connection(lab: &Lab) {
    let router = basic(lab, Software::Bird);
    lab.pod("web-1", "web", lab.node(0)).port(POD_PORT).start();
    lab.pod("web-2", "web", lab.node(1)).port(POD_PORT).start();
    let (web, addresses) = service(lab, "web", false);
    wait_for_routes(lab, &router, &addresses, &[0, 1, 2]);
    wait_for_direct_return(&web);
    let connections = connect(lab, &addresses);
    for (index, others) in [[1, 2], [0, 2], [0, 1]].into_iter().enumerate() {
        let agent = lab.agent(lab.node(index));
        let restart = Finally(|| agent.start());
        agent.stop();
        wait_for_routes(lab, &router, &addresses, &others);
        assert_alive(&connections);
        drop(restart);
        wait_for_routes(lab, &router, &addresses, &[0, 1, 2]);
        assert_alive(&connections);
    }
}
