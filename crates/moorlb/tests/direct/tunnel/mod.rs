//! The tunnel, asked for by name on a network where direct return would work too.

pub(super) mod keys;
pub(super) mod sizes;
pub(super) mod survival;

use moorlb_lab::bgp::{Software, documented};
use moorlb_lab::json;

use super::*;

const TUNNEL: &str = "Forwarding is tunnel:";

fn by_tunnel(lab: &Lab, name: &str, pool: &str) -> ServiceBuilder {
    service(lab, name, pool).app("web").annotate("moorlb.io/forwarding", "tunnel")
}

/// A Service on node addresses and one on floating addresses, with one pod that is on no holder of theirs.
fn both_kinds(lab: &Lab) -> (Vec<SocketAddr>, Pod) {
    let services = [by_tunnel(lab, "web", "nodes").apply(), by_tunnel(lab, "vip", "lan").apply()];
    let floating = services[1].wait_for_addresses(2);
    let holders: Vec<_> = floating.into_iter().map(|address| holder(lab, address).name()).collect();
    let mut pods = pods(lab, "web", &[lab.nodes().iter().find(|node| !holders.contains(&node.name())).unwrap()]);
    let targets = [says(&services[0], 2 * lab.nodes().len(), TUNNEL), says(&services[1], 2, TUNNEL)].concat();
    reaches(lab, &targets, &pods);
    (targets, pods.remove(0))
}

#[track_caller]
fn sees_both_clients(lab: &Lab, targets: &[SocketAddr]) {
    for target in targets {
        for (host, own) in [(lab.client(), lab.client_addresses()), (lab.outside(), lab.outside_addresses())] {
            let dial = host.dial(*target).timeout(TIMEOUT);
            let seen = [dial.fetch_tcp(), dial.fetch_udp()].map(|answer| answer.map(|answer| answer.client));
            assert_eq!(seen, [0; 2].map(|_| Ok(own.like(target.ip()))), "{target} from {}", host.name());
        }
    }
}

/// The switch passes nothing of a client's to or from the pod's node, which therefore talks to the other nodes alone.
pub(super) fn the_pod_sees_the_client_which_talks_to_the_entry_node_alone(lab: &Lab) {
    let (mut targets, pod) = both_kinds(lab);
    sees_both_clients(lab, &targets);
    targets.retain(|target| !pod.node().addresses().both().contains(&target.ip()));
    let port = &pod.node().link().port;
    let _filter = lab
        .filter_frames("hidden", &format!("iifname {port} th sport {PORT} drop\noifname {port} th dport {PORT} drop"));
    // Earlier cases have left theirs. It fails if there is nothing to delete.
    lab.nodes()
        .iter()
        .for_each(|node| drop(node.try_sh("conntrack -D -f ipv4 --dst-nat; conntrack -D -f ipv6 --dst-nat")));
    sees_both_clients(lab, &targets);
    for node in lab.nodes() {
        let flows = node.sh("conntrack -L -f ipv4 --dst-nat; conntrack -L -f ipv6 --dst-nat");
        let translates = flows.contains(&format!("dport={PORT} "));
        assert_eq!(translates, node.name() == pod.node().name(), "{}:\n{flows}", node.name());
    }

    let explained = lab.moorlb(&["explain", "vip", "-o", "json"]).json();
    assert_eq!(explained["forwarding"]["mode"], "tunnel");
    let endpoint = &explained["paths"][0]["endpoints"][0];
    assert_eq!((&endpoint["path"], &endpoint["source"]), (&json!("tunnel"), &json!("client")), "{explained}");
}

pub(super) fn a_host_network_pod_sees_the_client(lab: &Lab) {
    let pod = lab.pod("host", "web", lab.node(1)).host_network().port(TARGET).start();
    let targets = says(&by_tunnel(lab, "web", "nodes").apply(), 6, TUNNEL);
    reaches(lab, &targets, &[pod]);
    sees_both_clients(lab, &targets);
}

pub(super) fn policy_local_and_affinity_hold(lab: &Lab) {
    let pods = pods(lab, "web", &[0, 1, 1, 2].map(|node| lab.node(node)));
    let local = by_tunnel(lab, "web", "lan").local().apply();
    reaches(lab, &says(&local, 2, TUNNEL), &pods);

    let sticky = by_tunnel(lab, "sticky", "nodes").family("IPv4").spec(json!({"sessionAffinity": "ClientIP"})).apply();
    let targets = says(&sticky, 3, TUNNEL);
    let used = eventually("each client keeps to one pod", || {
        let pod_of = |client| {
            let fetch = |target: &SocketAddr| lab.dial_as(client, *target).fetch_tcp().map(|answer| answer.server);
            let pods = targets.iter().cycle().take(9).map(fetch).collect::<Result<BTreeSet<_>, _>>();
            let pods = pods.map_err(|failure| failure.to_string())?;
            equal(pods.len(), 1).map(|()| pods)
        };
        affinity::new_clients().map(pod_of).collect::<Result<BTreeSet<_>, _>>()
    });
    assert!(used.len() >= 3, "the clients are not spread: {used:?}");
}

pub(super) fn a_routed_address_takes_it_too(lab: &Lab) {
    let router = Software::Bird.start(lab, lab.router(), &Software::Bird.example("basic"));
    lab.api().apply(&documented("moorlb: basic"));
    let pod = lab.pod("web-0", "web", lab.node(0)).port(TARGET).start();
    let targets = says(&by_tunnel(lab, "web", "routed").apply(), 2, TUNNEL);
    for target in &targets {
        let route = ipnet::IpNet::from(target.ip()).to_string();
        eventually("every node announces it", || equal(router.next_hops(&route).len(), 3));
        let expected = [(pod.name().to_owned(), BTreeSet::from([lab.outside_addresses().like(target.ip())]))].into();
        eventually("the pod sees the client", || {
            equal(&survey(lab.outside(), *target, 40)?, &expected as &BTreeMap<_, _>)
        });
    }
    let dial = |target: &SocketAddr| lab.outside().dial(*target).timeout(TIMEOUT).tcp().unwrap();
    let connections: Vec<_> = targets.iter().cycle().take(100).map(dial).collect();
    for (position, node) in [lab.node(1), lab.node(2)].into_iter().enumerate() {
        lab.cordon(node, true);
        let label = json!({"metadata": {"labels": {EXCLUDED: ""}}});
        lab.api().patch("Node", node.name(), label);
        for target in &targets {
            let route = ipnet::IpNet::from(target.ip()).to_string();
            eventually("the node withdraws", || equal(router.next_hops(&route).len(), 2 - position));
        }
        super::survival::all_survive(&connections, "the router chose other nodes");
    }
    for node in lab.nodes() {
        lab.cordon(node, false);
        lab.api().patch("Node", node.name(), json!({"metadata": {"labels": {EXCLUDED: null}}}));
    }
}

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

pub(super) fn a_closed_port_is_named_and_no_client_is_hidden(lab: &Lab) {
    let pods = pods(lab, "web", &[lab.node(1)]);
    let web = by_tunnel(lab, "web", "nodes").apply();
    let targets = says(&web, 6, TUNNEL);
    reaches(lab, &targets, &pods);
    let firewall = lab.filter_frames("provider", "udp dport 7475 drop");
    let condition = web.wait_for_reason("TunnelUnavailable");
    assert!(!condition.ready && condition.message.contains("open UDP/7475"), "{condition:?}");
    let target = (lab.node(0).addresses().v4, PORT);
    eventually("the connection is refused", || equal(lab.client().fetch_tcp(target), Err(Failure::Refused)));
    drop(firewall);
    reaches(lab, &targets, &pods);
    web.wait_until_ready();
}

pub(super) fn the_port_can_be_set_and_cleanup_leaves_nothing(lab: &Lab) {
    let restart = |node: &Node, args: &[&str]| {
        lab.agent(node).stop();
        lab.start_agent(node, &[&[METRICS], args].concat());
    };
    let _restore = Finally(|| lab.nodes().iter().for_each(|node| restart(node, &[])));
    let pods = pods(lab, "web", &[lab.node(1)]);
    let web = by_tunnel(lab, "web", "nodes").apply();
    restart(lab.node(1), &["--tunnel-port=0"]);
    says(&web, 6, "node2 has no tunnel (its agent runs with --tunnel-port=0)");
    eventually("its link is gone", || !lab.node(1).sh("ip link; ip rule; ip -6 rule").contains("moorlb0"));
    restart(lab.node(1), &["--tunnel-port=7000"]);
    says(&web, 6, "give all the same --tunnel-port");
    [0, 2].into_iter().for_each(|node| restart(lab.node(node), &["--tunnel-port=7000"]));
    let _firewall = lab.filter_frames("provider", "udp dport 7475 drop");
    reaches(lab, &says(&web, 6, TUNNEL), &pods);

    let node = lab.node(1);
    let traces = || node.sh("ip link; ip rule; ip -6 rule; ip route show table all; ip -6 route show table all");
    node.ip("rule delete priority 1088\nlink delete moorlb0");
    eventually("what was deleted is back", || traces().matches("lookup 1089999").count() == 2);
    reaches(lab, &says(&web, 6, TUNNEL), &pods);
    lab.agent(node).stop();
    assert!(lab.cleanup(node).success());
    assert!(!["moorlb", "1089"].iter().any(|word| traces().contains(word)), "{}", traces());
}
