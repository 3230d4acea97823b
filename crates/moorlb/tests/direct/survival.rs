//! What open connections and steady load come through.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use moorlb_lab::{Connection, json};

use super::*;

const CONNECTIONS: usize = 1000;

pub(super) fn open(lab: &Lab, targets: &[SocketAddr], count: usize) -> Vec<Connection> {
    let clients = [lab.client(), lab.outside()].map(|host| targets.iter().map(move |target| host.dial(*target)));
    let dials: Vec<_> = clients.into_iter().flatten().map(|dial| dial.timeout(TIMEOUT)).collect();
    dials.iter().cycle().take(count).map(|dial| dial.tcp().unwrap()).collect()
}

/// Stops at the first loss, since each can take long to show.
#[track_caller]
pub(super) fn all_survive(connections: &[Connection], event: &str) {
    for (number, connection) in connections.iter().enumerate() {
        assert_eq!(connection.echo(16), Ok(()), "after {event}: connection {number}, {connection:?}");
    }
}

pub(super) fn scaling_draining_restarts_and_changes_of_mode(lab: &Lab) {
    let mut running = pods(lab, "web", &[lab.node(0), lab.node(1)]);
    let services = [service(lab, "web", "nodes").apply(), service(lab, "vip", "lan").app("web").apply()];
    let targets = [direct(&services[0], 8), direct(&services[1], 2)].concat();
    reaches(lab, &targets, &running);
    let mut connections = open(lab, &targets, CONNECTIONS);

    running.extend([2, 3].map(|node| lab.pod(&format!("more-{node}"), "web", lab.node(node)).port(TARGET).start()));
    reaches(lab, &targets, &running);
    all_survive(&connections, "scaling up");

    running.remove(0).terminate();
    reaches(lab, &targets, &running);
    all_survive(&connections, "a pod began to drain");

    let agents: Vec<_> = lab.nodes().iter().map(|node| lab.agent(node)).collect();
    let filters = |node: &Node| node.sh("tc filter show dev eth0 ingress");
    let before: Vec<_> = lab.nodes().iter().map(filters).collect();
    agents.iter().for_each(|agent| agent.kill());
    all_survive(&connections, "the agents died");
    let sees_client = |target: &SocketAddr| {
        assert_eq!(lab.client().fetch_tcp(*target).unwrap().client, lab.client_addresses().like(target.ip()));
    };
    agents.iter().for_each(|agent| agent.start());
    eventually("every program is replaced", || {
        targets[..8].iter().for_each(sees_client);
        all_survive(&connections[..50], "the agents began to restart");
        lab.nodes().iter().zip(&before).all(|(node, before)| filters(node) != *before)
    });
    all_survive(&connections, "the agents restarted");

    let set_mode = |mode: &str| {
        let patch = json!({"metadata": {"annotations": {"moorlb.io/forwarding": mode}}});
        services.iter().for_each(|service| drop(service.patch(patch.clone())));
    };
    set_mode("nat");
    says(&services[0], 8, "Forwarding is nat, as moorlb.io/forwarding asks");
    for target in &targets {
        let client = lab.client_addresses().like(target.ip());
        eventually("new connections are masqueraded", || {
            lab.client().fetch_tcp(*target).is_ok_and(|a| a.client != client)
        });
    }
    connections.extend(open(lab, &targets, 200));
    all_survive(&connections, "a change to nat");
    set_mode("direct");
    reaches(lab, &targets, &running);
    all_survive(&connections, "a change to direct");
}

/// A floating address of one family, its holder, and the other nodes.
fn floating<'a>(lab: &'a Lab, family: &str) -> (Service, &'a Node, Vec<&'a Node>) {
    let web = service(lab, "web", "lan").family(family).apply();
    let holder = holder(lab, web.wait_for_addresses(1)[0]);
    (web, holder, lab.nodes().iter().filter(|node| node.name() != holder.name()).collect())
}

pub(super) fn power_off<'a>(lab: &'a Lab, node: &'a Node) -> Finally<impl FnMut() + 'a> {
    node.link().cut();
    lab.agent(node).kill();
    Finally(|| {
        node.link().restore();
        lab.agent(node).start();
    })
}

pub(super) fn the_holders_death(lab: &Lab) {
    let (web, holder, others) = floating(lab, "IPv4");
    // The holder's own pod dies with it, and that changes the table too.
    let pods = pods(lab, "web", &[holder, others[0], others[1], others[2]]);
    let targets = direct(&web, 1);
    reaches(lab, &targets, &pods);
    let mut connections = open(lab, &targets, CONNECTIONS * 3 / 2);
    connections.retain(|connection| connection.answer.server != pods[0].name());
    assert!(connections.len() >= CONNECTIONS);
    let _off = power_off(lab, holder);
    all_survive(&connections, "the holder's death");
    reaches(lab, &targets, &pods[1..]);
    all_survive(&connections, "the dead node was left out");
}

pub(super) fn a_scale_up_and_then_the_holders_death(lab: &Lab) {
    let (web, holder, others) = floating(lab, "IPv6");
    let mut running = pods(lab, "web", &others[..2]);
    let targets = direct(&web, 1);
    reaches(lab, &targets, &running);
    let connections = open(lab, &targets, CONNECTIONS);
    for (number, node) in [others[2], others[2], others[0]].into_iter().enumerate() {
        running.push(lab.pod(&format!("more-{number}"), "web", node).port(TARGET).start());
        reaches(lab, &targets, &running);
    }
    let _off = power_off(lab, holder);
    all_survive(&connections, "a scale-up and the holder's death");
}

pub(super) fn ten_rolling_updates_fail_no_request(lab: &Lab) {
    let mut running = pods(lab, "web", &[lab.node(0), lab.node(1)]);
    let on_nodes = service(lab, "web", "nodes").family("IPv4").apply();
    let local = service(lab, "local", "lan").app("web").local().apply();
    let targets = [direct(&on_nodes, 3), direct(&local, 2)].concat();
    reaches(lab, &targets, &running);

    let done = AtomicBool::new(false);
    let load = || {
        let (mut requests, mut faults) = (0, Vec::new());
        for target in targets.iter().cycle().take_while(|_| !done.load(Relaxed)) {
            let connection = lab.client().dial(*target).timeout(TIMEOUT).tcp();
            faults.extend(connection.and_then(|open| open.echo(16)).err().map(|failure| (*target, failure)));
            requests += 1;
            std::thread::sleep(Duration::from_millis(2));
        }
        (requests, faults)
    };
    let (requests, faults) = std::thread::scope(|scope| {
        let load = scope.spawn(load);
        let finish = Finally(|| done.store(true, Relaxed));
        // Each update replaces both replicas, one at a time, and always on another node.
        for step in 2..22 {
            running.push(lab.pod(&format!("web-{step}"), "web", lab.node(step % 3)).port(TARGET).start());
            let old = running.remove(0);
            old.terminate();
            reaches(lab, &targets, &running);
            // As a server would finish what it has accepted.
            eventually("the old pod is idle", || old.sh("ss -Htn state established state syn-recv").is_empty());
            old.delete();
        }
        drop(finish);
        load.join().unwrap()
    });
    assert!(faults.is_empty() && requests > 100, "of {requests} requests these failed: {faults:?}");
}
