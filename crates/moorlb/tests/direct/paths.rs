//! Where packets go, and what the pod sees.

use std::net::Ipv6Addr;

use moorlb_lab::json;

use super::*;

/// A Service on node addresses and one on floating addresses, with one pod that is on no holder of theirs.
fn both_kinds(lab: &Lab) -> (Vec<SocketAddr>, Vec<Pod>) {
    let (on_nodes, floating) = (service(lab, "web", "nodes").apply(), service(lab, "vip", "lan").app("web").apply());
    let holders: Vec<_> =
        floating.wait_for_addresses(2).into_iter().map(|address| holder(lab, address).name()).collect();
    let pods = pods(lab, "web", &[lab.nodes().iter().find(|node| !holders.contains(&node.name())).unwrap()]);
    let targets = [direct(&on_nodes, 6), direct(&floating, 2)].concat();
    reaches(lab, &targets, &pods);
    (targets, pods)
}

pub(super) fn the_pod_sees_the_client_through_every_node(lab: &Lab) {
    let (targets, pods) = both_kinds(lab);
    let pod_node = pods[0].node().name();
    let entries = || lab.nodes().iter().filter(|node| node.name() != pod_node);
    entries().for_each(|node| drop(node.sh("conntrack -F")));
    for target in targets {
        for (host, own) in [(lab.client(), lab.client_addresses()), (lab.outside(), lab.outside_addresses())] {
            let seen =
                [host.fetch_tcp(target), host.fetch_udp(target)].map(|answer| answer.map(|answer| answer.client));
            assert_eq!(seen, [0; 2].map(|_| Ok(own.like(target.ip()))), "{target} from {}", host.name());
        }
    }
    for node in entries() {
        let tracked = node.sh("conntrack -L -f ipv4; conntrack -L -f ipv6");
        assert!(!tracked.contains(&format!("port={PORT} ")), "{} tracks a flow:\n{tracked}", node.name());
    }
}

pub(super) fn a_host_network_pod_sees_the_client(lab: &Lab) {
    let pod = lab.pod("host", "web", lab.node(1)).host_network().port(TARGET).start();
    reaches(lab, &direct(&service(lab, "web", "nodes").apply(), 6), &[pod]);
}

pub(super) fn policy_local_reaches_pods_on_every_node_behind_one_address(lab: &Lab) {
    let pods = pods(lab, "web", &lab.nodes().iter().collect::<Vec<_>>());
    reaches(lab, &direct(&service(lab, "web", "lan").local().apply(), 2), &pods);

    let on_nodes = service(lab, "own", "nodes").app("web").local().apply();
    says(&on_nodes, 6, "Forwarding is local");
    for pod in &pods {
        reaches(lab, &pod.node().addresses().both().map(|address| (address, PORT).into()), std::slice::from_ref(pod));
    }
}

pub(super) fn load_is_even_per_pod(lab: &Lab) {
    // A tenth is more than five standard deviations of each pod's share.
    const EACH: u64 = 2500;
    let pods = pods(lab, "web", &[0, 1, 1, 1].map(|node| lab.node(node)));
    let targets = direct(&service(lab, "web", "nodes").apply(), 6);
    reaches(lab, &targets, &pods);
    let counts = || pods.iter().map(|pod| pod.server().connections());
    let before: Vec<_> = counts().collect();
    for target in &targets {
        survey(lab.client(), *target, pods.len() * EACH as usize / targets.len()).unwrap();
    }
    let load: Vec<_> = counts().zip(before).map(|(after, before)| after - before).collect();
    assert!(load.iter().all(|count| count.abs_diff(EACH) <= EACH / 10), "{load:?}");
}

pub(super) fn affinity_keeps_a_client_on_one_pod_through_every_node(lab: &Lab) {
    let pods = pods(lab, "web", &[0, 1, 1, 2].map(|node| lab.node(node)));
    let web = service(lab, "web", "nodes").family("IPv4").apply();
    let targets = direct(&web, 3);
    reaches(lab, &targets, &pods);
    web.patch(json!({"spec": {"sessionAffinity": "ClientIP"}}));
    // New clients for each try: one that came while only some nodes had affinity keeps a different pod at each.
    let used = eventually("each client keeps to one pod", || {
        let pod_of = |client| {
            let fetch = |target: &SocketAddr| lab.dial_as(client, *target).timeout(TIMEOUT).fetch_tcp().unwrap().server;
            let pods: BTreeSet<_> = targets.iter().cycle().take(9).map(fetch).collect();
            equal(pods.len(), 1).map(|()| pods)
        };
        affinity::new_clients().map(pod_of).collect::<Result<BTreeSet<_>, _>>()
    });
    assert!(used.len() >= 3, "the clients are not spread: {used:?}");
}

pub(super) fn a_forward_hook_rule_still_blocks(lab: &Lab) {
    let (targets, pods) = both_kinds(lab);
    let (node, pod, barred) = (pods[0].node(), pods[0].addresses(), lab.outside_addresses());
    node.nft(&format!(
        "table inet barrier {{\nchain c {{\ntype filter hook forward priority 0
         ip saddr {} ip daddr {} drop\nip6 saddr {} ip6 daddr {} drop\n}}\n}}",
        barred.v4, pod.v4, barred.v6, pod.v6
    ));
    let _restore = Finally(|| drop(node.nft("delete table inet barrier")));
    for target in targets {
        let barred = lab.outside().dial(target).timeout(Duration::from_millis(200));
        assert_eq!(barred.fetch_tcp(), Err(Failure::TimedOut), "{target}");
        lab.client().fetch_tcp(target).unwrap();
    }
}

/// The router's errors have to find the pod.
pub(super) fn replies_learn_of_a_narrow_way(lab: &Lab, targets: &[SocketAddr], pod: &Pod) {
    let link = lab.outside_lan().link(lab.router()).interface;
    let routes =
        |verb| lab.outside_addresses().both().map(|to| format!("route {verb} {to} dev {link} mtu lock 1300\n"));
    lab.router().ip(&routes("add").concat());
    let _restore = Finally(|| drop(lab.router().ip(&routes("delete").concat())));
    for target in targets {
        // Otherwise only the first reply would need the router's error to find the pod.
        pod.sh("ip -4 route flush cache; ip -6 route flush cache");
        let connection = lab.outside().dial(*target).timeout(TIMEOUT).tcp().unwrap();
        assert_eq!(connection.echo(20_000), Ok(()), "{target}");
    }
}

pub(super) fn large_replies_and_datagrams_get_through(lab: &Lab) {
    let (targets, pods) = both_kinds(lab);
    replies_learn_of_a_narrow_way(lab, &targets, &pods[0]);
    for target in targets {
        // The first datagram may be spent on learning the pod network's MTU.
        let flow = lab.client().dial(target).timeout(Duration::from_millis(300)).udp().unwrap();
        let answer = eventually(&format!("3,000 bytes cross {target}"), || flow.echo(3000));
        assert_eq!(answer.client, lab.client_addresses().like(target.ip()));
    }
}

pub(super) fn the_nodes_own_connections_are_not_captured(lab: &Lab) {
    const PEER_PORT: u16 = 9013;
    let server = lab.outside().serve("peer", PEER_PORT);
    let (node, peers) = (lab.node(0), lab.outside_addresses().both());
    let from_port = |host: &Host, peer: IpAddr, port| {
        let any = if peer.is_ipv4() { IpAddr::from([0; 4]) } else { Ipv6Addr::UNSPECIFIED.into() };
        host.dial((peer, port)).source((any, PORT))
    };
    let older = peers.map(|peer| from_port(node, peer, PEER_PORT).tcp().unwrap());
    let pods = pods(lab, "web", &[lab.node(1)]);
    reaches(lab, &direct(&service(lab, "web", "nodes").apply(), 6), &pods);
    older.iter().for_each(|connection| connection.echo(100).unwrap());

    // Masquerade keeps a pod's source port where it can.
    let caller = lab.pod("caller", "caller", node).start();
    for (host, port) in [(&**node, PEER_PORT + 1), (&*caller, PEER_PORT + 2)] {
        server.listen_tcp((Ipv6Addr::UNSPECIFIED, port));
        server.listen_udp((Ipv6Addr::UNSPECIFIED, port));
        for peer in peers {
            let dial = from_port(host, peer, port);
            for answer in [dial.fetch_tcp().unwrap(), dial.fetch_udp().unwrap()] {
                assert_eq!((answer.client, answer.client_port), (node.addresses().like(peer), PORT));
            }
        }
    }
}
