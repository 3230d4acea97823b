//! Who gets a port on a node: the host first, then whoever has it.

use std::time::Duration;

use moorlb_lab::{Failure, Lab, Server, cases, consistently, equal, eventually, json, within};

use crate::support::*;

#[test]
fn conflicts() {
    start(builder()).run_cases(cases![
        the_second_service_is_told_the_holder_and_follows_it,
        an_older_service_does_not_evict_the_incumbent,
        another_protocol_or_node_is_no_conflict,
        the_host_keeps_its_ssh_port,
        a_listener_keeps_its_port_even_if_it_starts_later,
        a_listener_on_loopback_is_no_conflict,
        a_host_port_pod_keeps_its_port_unless_servicelb_left_it,
        a_deleted_service_leaves_nothing_even_if_the_agent_was_away,
    ]);
}

fn the_second_service_is_told_the_holder_and_follows_it(lab: &Lab) {
    let (first, _) = serving(lab, "first", 80);
    backend(lab, "second-1", 1);
    let open = lab.client().dial(everywhere(lab, 80)[0]).tcp().unwrap();
    let undisturbed = first.get();

    let second = lab.service("second").tcp(80, TARGET).tcp(81, TARGET).apply();
    let condition = second.wait_for_reason("PortConflict");
    assert!(!condition.ready);
    assert_mentions(&condition.message, &["80", "default/first"]);
    assert!(second.addresses().is_empty());
    eventually("a warning is recorded", || {
        let events = lab.api().events("Service", "second");
        events.iter().any(|event| event["type"] == "Warning" && event["reason"] == "PortConflict")
    });
    spreads_over(lab, &everywhere(lab, 80), &["first-1"]);
    refused_everywhere(lab, 81);
    assert_eq!(open.echo(10), Ok(()));
    assert_eq!(first.get(), undisturbed);

    first.delete();
    for target in everywhere(lab, 80) {
        within(PROMPTLY, "the second takes over", || from("second-1", briefly(lab.client(), target).fetch_tcp()));
    }
    second.wait_until_ready();
    answers_everywhere(lab, 81, "second-1");
}

fn an_older_service_does_not_evict_the_incumbent(lab: &Lab) {
    serving(lab, "elder", 8601);
    // Creation times are whole seconds.
    std::thread::sleep(Duration::from_millis(1100));
    let (incumbent, _) = serving(lab, "incumbent", 8602);

    let elder = service(lab, "elder", 8601).tcp(8602, TARGET).apply();
    assert_mentions(&elder.wait_for_reason("PortConflict").message, &["8602", "default/incumbent"]);
    spreads_over(lab, &everywhere(lab, 8602), &["incumbent-1"]);
    assert!(incumbent.condition().ready);

    // It keeps the port that it had, and status marks the one that it lacks.
    spreads_over(lab, &everywhere(lab, 8601), &["elder-1"]);
    let ports = elder.ingress()[0]["ports"].as_array().unwrap().clone();
    let failed: Vec<_> = ports.iter().filter(|port| !port["error"].is_null()).collect();
    assert_eq!(failed, [&json!({"port": 8602, "protocol": "TCP", "error": "moorlb.io/PortConflict"})]);
}

fn another_protocol_or_node_is_no_conflict(lab: &Lab) {
    let on = |node: &str| format!("kubernetes.io/hostname={node}");
    for name in ["left", "right", "datagram"] {
        backend(lab, &format!("{name}-1"), 2);
    }
    let left = lab.service("left").tcp(8603, TARGET).annotate("moorlb.io/node-selector", &on("node1")).apply();
    wait_for_nodes(&left, &lab.nodes()[..1]);
    let right = lab.service("right").tcp(8603, TARGET).apply();
    let datagram = lab.service("datagram").udp(8603, TARGET).apply();
    wait_for_nodes(&right, &lab.nodes()[1..]);
    wait_for_nodes(&datagram, lab.nodes());
    right.wait_until_ready();

    for (node, server) in lab.nodes().iter().zip(["left-1", "right-1", "right-1"]) {
        for address in node.addresses().both() {
            answers(lab.client(), (address, 8603), server);
            answers(lab.node(1), (address, 8603), server);
            answers_udp(lab.client(), (address, 8603), "datagram-1");
        }
    }
}

fn the_host_keeps_its_ssh_port(lab: &Lab) {
    let _sshd = lab.node(0).serve("sshd", 22);
    let pod = backend(lab, "git-1", 0);
    let git = lab.service("git").tcp(22, TARGET).apply();
    assert_mentions(&git.wait_for_reason("PortConflict").message, &["22", "reserved", "--reserved-ports"]);
    consistently(Duration::from_millis(500), "sshd answers", || {
        from("sshd", lab.client().fetch_tcp((lab.node(0).addresses().v4, 22)))
    });
    // An sshd that is restarting, or not yet started, has lost nothing either.
    fails(lab.client(), (lab.node(1).addresses().v4, 22), Failure::Refused);
    assert_eq!(pod.server().connections(), 0);
}

fn a_listener_keeps_its_port_even_if_it_starts_later(lab: &Lab) {
    let early = lab.node(1).serve("early", 8604);
    eventually("the agent reports the listener", || lab.reports_listener(lab.node(1), 8604));
    backend(lab, "polite-1", 0);
    let service = service(lab, "polite", 8604).apply();
    wait_for_nodes(&service, [lab.node(0), lab.node(2)]);
    assert_mentions(&service.wait_until_ready().message, &["node2", "8604", "process"]);
    let at = |node: usize| lab.node(node).addresses().both().map(|address| (address, 8604).into());
    spreads_over(lab, &at(1), &["early"]);
    spreads_over(lab, &at(2), &["polite-1"]);

    let late = lab.node(2).serve("late", 8604);
    wait_for_nodes(&service, [lab.node(0)]);
    for target in at(2) {
        for client in [lab.client(), lab.node(0), lab.node(2)] {
            answers(client, target, "late");
            answers_udp(client, target, "late");
        }
    }

    drop((early, late));
    wait_for_nodes(&service, lab.nodes());
    answers_everywhere(lab, 8604, "polite-1");
}

/// systemd-resolved on 127.0.0.53 must not keep a DNS Service off the node.
fn a_listener_on_loopback_is_no_conflict(lab: &Lab) {
    let resolver = Server::new(lab.node(0), "resolver");
    resolver.listen_tcp(([127, 0, 0, 53], 53));
    resolver.listen_udp(([127, 0, 0, 53], 53));
    let (service, _) = serving(lab, "dns", 53);
    answers_udp(lab.node(0), ([127, 0, 0, 53], 53), "resolver");

    // Once a later listener has been reported, the loopback one has been seen too.
    let _marker = lab.node(0).serve("marker", 8605);
    eventually("the marker is reported", || lab.reports_listener(lab.node(0), 8605));
    assert_eq!(service.addresses(), addresses_of(lab.nodes()));
    answers_udp(lab.client(), (lab.node(0).addresses().v4, 53), "dns-1");
}

fn a_host_port_pod_keeps_its_port_unless_servicelb_left_it(lab: &Lab) {
    let host_port = json!({"containerPort": 80, "hostPort": 8606});
    let owner = lab.pod("owner", "other", lab.node(1)).declare(host_port.clone()).start();
    let leftover = json!({"metadata": {"labels": {"svccontroller.k3s.cattle.io/svcname": "traefik"}}});
    lab.pod("svclb-traefik", "other", lab.node(2)).declare(host_port).with(leftover).start();
    backend(lab, "traefik-1", 0);

    let service = service(lab, "traefik", 8606).apply();
    wait_for_nodes(&service, [lab.node(0), lab.node(2)]);
    assert_mentions(&service.wait_until_ready().message, &["node2", "default/owner"]);
    owner.delete();
    wait_for_nodes(&service, lab.nodes());
}

fn a_deleted_service_leaves_nothing_even_if_the_agent_was_away(lab: &Lab) {
    let (deleted, _) = serving(lab, "deleted", 8607);
    let (retyped, _) = serving(lab, "retyped", 8608);
    let flow = briefly(lab.client(), (lab.node(1).addresses().v4, 8607)).udp().unwrap();
    eventually("the flow is answered", || flow.ask());
    let agent = lab.agent(lab.node(1));
    agent.kill();
    deleted.delete();
    retyped.patch(json!({"spec": {"type": "NodePort"}}));
    agent.start();

    for target in [everywhere(lab, 8607), everywhere(lab, 8608)].concat() {
        let what = format!("{target} closes");
        within(PROMPTLY, &what, || equal(briefly(lab.client(), target).fetch_tcp(), Err(Failure::Refused)));
    }
    within(PROMPTLY, "the flow ends", || flow.ask().is_err());
    for node in lab.nodes() {
        let rules = ruleset(node);
        assert!(!rules.contains(" 8607") && !rules.contains(" 8608"), "{rules}");
    }
    eventually("its status empties", || equal(retyped.get()["status"].clone(), json!({"loadBalancer": {}})));
}
