//! Nodes whose news differs, and what operators see and do.

use moorlb_lab::{consistently, json};

use super::*;

fn pause(lab: &Lab, node: &Node) -> Finally<impl FnMut() + use<>> {
    let agent = lab.agent(node);
    agent.pause();
    Finally(move || agent.resume())
}

fn at(node: &Node) -> SocketAddr {
    (node.addresses().v4, PORT).into()
}

pub(super) fn nodes_that_disagree_do_not_loop_a_packet(lab: &Lab) {
    let [first, second] = [0, 1].map(|node| lab.node(node));
    let old = pods(lab, "web", &[second]);
    reaches(lab, &direct(&service(lab, "web", "nodes").apply(), 6), &old);
    // The first node goes on believing that the pod is on the second, which learns that it is on the first.
    let _paused = pause(lab, first);
    old[0].delete();
    lab.pod("moved", "web", first).port(TARGET).start();
    let switch = lab.lan().switch();
    switch.nft(&format!(
        "table bridge count {{\ncounter frames {{}}\ncounter back {{}}\nchain c {{\ntype filter hook forward priority 0
         udp dport {PORT} counter name frames\nudp dport {PORT} iifname {} oifname {} counter name back\n}}\n}}",
        second.link().port,
        first.link().port,
    ));
    let _restore = Finally(|| drop(switch.nft("delete table bridge count")));
    let take = |counter: &str| {
        let listing = switch.sh(&format!("nft reset counter bridge count {counter}"));
        listing.split_once("packets ").unwrap().1.split(' ').next().unwrap().parse::<u64>().unwrap()
    };
    let send = |target| lab.client().dial(target).timeout(Duration::from_millis(200)).fetch_udp().ok();
    eventually("the second node steers to the first", || {
        send(at(second));
        take("back") > 0
    });
    take("frames");
    send(at(first));
    assert_eq!(take("frames"), 3, "in, over, and once back");
}

pub(super) fn a_stale_node_does_not_admit_a_barred_client(lab: &Lab) {
    let pods = pods(lab, "web", &[lab.node(1)]);
    let web = service(lab, "web", "nodes").apply();
    reaches(lab, &direct(&web, 6), &pods);
    let _paused = pause(lab, lab.node(1));
    web.patch(json!({"spec": {"loadBalancerSourceRanges": ["192.0.2.0/24"]}}));
    let barred = lab.outside().dial(at(lab.node(0))).timeout(Duration::from_millis(300));
    eventually("the outside client is barred", || equal(barred.fetch_tcp(), Err(Failure::TimedOut)));
    consistently(Duration::from_millis(600), "it stays barred", || barred.fetch_tcp().is_err());
    reaches(lab, &[at(lab.node(0))], &pods);
}

pub(super) fn a_udp_flow_leaves_a_removed_pod(lab: &Lab) {
    let mut running = pods(lab, "web", &[lab.node(1)]);
    let targets = direct(&service(lab, "web", "nodes").apply(), 6);
    reaches(lab, &targets, &running);
    let open = |target: &SocketAddr| lab.client().dial(*target).timeout(Duration::from_millis(500)).udp().unwrap();
    let flows: Vec<_> = targets.iter().cycle().take(24).map(open).collect();
    let all_reach = |pod: &Pod| {
        flows.iter().try_for_each(|flow| {
            let answer = eventually("an answer", || flow.ask());
            equal((answer.server.as_str(), answer.client), (pod.name(), lab.client_addresses().like(answer.client)))
        })
    };
    all_reach(&running[0]).unwrap();
    running.push(lab.pod("next", "web", lab.node(2)).port(TARGET).start());
    reaches(lab, &targets, &running);
    all_reach(&running[0]).unwrap();
    running[0].set_ready(false);
    eventually("every flow has moved", || all_reach(&running[1]));
}

pub(super) fn explain_shows_the_path_and_the_counters(lab: &Lab) {
    let pods = pods(lab, "counted", &[lab.node(1)]);
    // No earlier case has had this port. A port that changes hands is counted for its last owner a moment longer.
    let counted = lab.service("counted").udp(PORT + 1, TARGET).annotate("moorlb.io/pool", "nodes").apply();
    let addresses: Vec<_> = direct(&counted, 6).iter().map(SocketAddr::ip).collect();
    // A later Service's answers show that every node is ready, and add nothing to the first one's counters.
    let later = lab.service("later").app("counted").tcp(PORT + 2, TARGET).annotate("moorlb.io/pool", "nodes").apply();
    direct(&later, 6);
    reaches(lab, &addresses.iter().map(|address| (*address, PORT + 2).into()).collect::<Vec<_>>(), &pods);
    for address in addresses {
        let flow = lab.client().dial((address, PORT + 1)).udp().unwrap();
        (0..5).for_each(|_| drop(flow.echo(100).unwrap()));
    }
    let expected = json!({"connections": 6, "packets": 30, "bytes": 15 * (128 + 148)});
    let explanation = eventually("the counters are reported", || {
        let explanation = lab.moorlb(&["explain", "counted", "--node", "node1", "-o", "json"]).json();
        equal(&explanation["traffic"], &expected).map(|()| explanation)
    });
    assert_eq!(explanation["forwarding"], json!({"mode": "direct", "obstacles": []}));
    let reach = &explanation["paths"][0]["endpoints"][0];
    assert_eq!([&reach["node"], &reach["hops"], &reach["source"]], [&json!("node2"), &json!(1), &json!("client")]);
    let text = lab.moorlb(&["explain", "counted"]).stdout;
    assert!(text.contains("6 connections, 30 packets"), "{text}");
}

pub(super) fn cleanup_removes_only_moorlbs_filters(lab: &Lab) {
    let (node, agent) = (lab.node(0), lab.agent(lab.node(0)));
    let pods = pods(lab, "web", &[lab.node(1)]);
    let targets = direct(&service(lab, "web", "nodes").apply(), 6);
    // Like another tool's filter, this one ends the search for every packet.
    node.sh("tc filter add dev eth0 ingress prio 49152 protocol all u32 match u32 0 0 flowid 1:1");
    reaches(lab, &targets, &pods);
    let filters = || node.sh("tc -s filter show dev eth0 ingress; tc filter show dev eth0 egress");
    let listing = filters();
    let programs: Vec<_> = listing.split(" id ").skip(1).map(|rest| rest.split(' ').next().unwrap()).collect();
    assert_eq!(programs.len(), 2, "{listing}");

    agent.stop();
    let _restart = Finally(|| agent.start());
    reaches(lab, &[at(node)], &pods);
    let output = lab.cleanup(node);
    assert!(output.success(), "{}", output.stderr);
    assert!(!filters().contains("moorlb") && filters().contains("u32"), "{}", filters());
    for id in programs {
        eventually("the program is freed", || !node.try_sh(&format!("bpftool prog show id {id}")).success());
    }
}
