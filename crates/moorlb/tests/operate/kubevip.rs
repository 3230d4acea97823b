//! From a kube-vip that has one address for the API server and an ingress, by the steps of docs/migrating.md.

use std::net::{IpAddr, TcpStream};
use std::time::Duration;

use moorlb_announce::l2::neighbor::Body;
use moorlb_lab::{API_ADDRESSES, Lab, Node, Service, equal, eventually, json, load};

use crate::control_plane::assert_answers;
use crate::support::{POD_PORT, PORT, addresses, assert_addresses_never_changed, publish, succeeded};

const SHARED: IpAddr = API_ADDRESSES.v4;
/// `make bench` has the figure. A cluster that is cut off stays so.
const LONGEST_GAP: Duration = Duration::from_secs(5);

/// Every node has an API server.
pub(crate) fn migration(lab: &Lab) {
    let (api, nodes): (_, Vec<_>) = (lab.api(), lab.nodes().iter().collect());
    let own = addresses(&["192.0.2.85"]);
    let held = [SHARED, own[0]];
    let kube_vip = nodes[1].imitate_kube_vip(&held);
    api.apply(include_str!("files/kube-vip.yaml"));
    let excluded = json!({"metadata": {"labels": {"node.kubernetes.io/exclude-from-external-load-balancers": ""}}});
    nodes.iter().for_each(|node| drop(api.patch("Node", node.name(), excluded.clone())));
    lab.pod("web-1", "web", nodes[0]).port(POD_PORT).start();
    let service = |name: &str, port| lab.service(name).app("web").family("IPv4").tcp(port, POD_PORT);
    let ingress = service("ingress", PORT).annotate("kube-vip.io/loadbalancerIPs", &SHARED.to_string()).apply();
    // kube-vip's own addresses have no reserved ports.
    let git = service("git", 22).apply();
    publish(lab, "ingress", &[SHARED]);
    publish(lab, "git", &own);
    for target in [(SHARED, PORT), (own[0], 22)] {
        eventually("kube-proxy forwards", || lab.outside().fetch_tcp(target));
    }

    let gap = longest_refusal_on(&nodes, || {
        load::during(lab.outside(), &[(SHARED, PORT).into(), (own[0], 22).into()], || {
            let report = succeeded(lab.moorlb(&["migrate", "--apply", "-o", "json"])).json();
            assert!(report["steps"].to_string().contains("moorlb control-plane --address 192.0.2.60 "), "{report:#}");
            let captures = nodes.iter().map(|node| lab.capture_neighbors(node)).collect::<Vec<_>>();
            lab.start_moorlb();
            wait_for_moorlb_to_forward(&ingress);
            git.wait_for_condition("names the holder", |ready| ready.message.contains("has its address on node2"));
            let mut sent = captures.iter().flat_map(|capture| capture.take().0).map(|(_, message)| message.body);
            let is_ours = |body: &Body| match *body {
                Body::Request { target, requester, .. } => target == SHARED && requester.is_none(),
                Body::Announce { address, .. } => address == SHARED,
                Body::Reply { .. } => false,
            };
            assert_eq!(sent.find(is_ours), None);
        });
        for node in &nodes {
            lab.start_control_plane(node, &[]).wait_for_log("taking part");
        }
        drop(kube_vip);
        ingress.wait_for_condition("names the holder", |ready| ready.message.contains("moorlb control-plane holds"));
        assert_eq!(lab.holder(own[0]).name(), "node2");
        wait_for_moorlb_to_forward(&git);
    });
    eprintln!("the longest gap on any node was {gap:?}");
    assert!(gap < LONGEST_GAP, "{gap:?}");
    assert!(lab.holdings(SHARED).is_empty());
    assert_addresses_never_changed(lab, &["ingress", "git"]);
    assert!(succeeded(lab.moorlb(&["explain", "ingress"])).stdout.contains("control-plane holds"));
    the_agents_give_way_to_a_program_that_comes_back(lab, &nodes, own[0]);
    the_api_port_is_no_services(lab, &nodes);
    the_ingress_follows_without_the_api(lab, &nodes, &ingress);
}

fn wait_for_moorlb_to_forward(service: &Service) {
    eventually("kube-proxy is told to stop", || equal(service.ingress()[0]["ipMode"].clone(), "Proxy"));
    service.wait_until_ready();
}

fn longest_refusal_on(nodes: &[&Node], event: impl FnOnce() + Send) -> Duration {
    let Some((node, others)) = nodes.split_first() else {
        event();
        return Duration::ZERO;
    };
    let mut of_others = Duration::ZERO;
    let event = Box::new(event) as Box<dyn FnOnce() + Send>;
    let own = node.longest_refusal((SHARED, 6443).into(), || of_others = longest_refusal_on(others, event));
    own.max(of_others)
}

/// As if it were an API server's address that no pool lists as foreign.
fn the_agents_give_way_to_a_program_that_comes_back(lab: &Lab, nodes: &[&Node], address: IpAddr) {
    let (agent, held) = (lab.agent(nodes[0]), [address]);
    agent.pause();
    let kube_vip = nodes[2].imitate_kube_vip(&held);
    eventually("no agent holds it", || lab.holdings(address).is_empty());
    nodes[0].ip(&format!("neighbour flush to {address}"));
    let reaches_the_server =
        || nodes[0].enter(|| TcpStream::connect_timeout(&(address, 6443).into(), LONGEST_GAP).is_ok());
    eventually("an agent that knows nothing of that can reach the API server", reaches_the_server);
    agent.resume();
    // Until then it would take the address as soon as that is free.
    eventually("it has caught up", || !nodes[0].nft("list set ip moorlb floating").contains(&address.to_string()));
    drop(kube_vip);
    assert_eq!(lab.holder(address).name(), nodes[2].name());
    eventually("it answers", || lab.outside().fetch_tcp((address, 22)));
}

fn the_api_port_is_no_services(lab: &Lab, nodes: &[&Node]) {
    let greedy = lab.service("greedy").app("web").family("IPv4").tcp(6443, POD_PORT).tcp(9013, POD_PORT);
    let greedy =
        greedy.annotate("moorlb.io/addresses", &SHARED.to_string()).annotate("moorlb.io/forwarding", "delegate");
    let greedy = greedy.apply();
    greedy
        .wait_for_condition("names the port", |ready| ready.reason == "PortConflict" && ready.message.contains("6443"));
    eventually("its other port answers", || lab.outside().fetch_tcp((SHARED, 9013)));
    let pod = lab.pod("client", "client", nodes[2]).port(POD_PORT).start();
    for host in nodes.iter().map(|node| &***node).chain([lab.outside(), &pod]) {
        assert_answers(lab, host, SHARED);
        assert_eq!(eventually("the ingress answers", || host.fetch_tcp((SHARED, PORT))).server, "web-1");
    }
    greedy.delete();
}

fn the_ingress_follows_without_the_api(lab: &Lab, nodes: &[&Node], ingress: &Service) {
    let sees_the_client = || {
        let seen = lab.outside().fetch_tcp((SHARED, PORT)).map(|answer| answer.client);
        equal(seen, Ok(lab.outside_addresses().v4))
    };
    // The pod's node stops last, so that the address is on another each time.
    nodes[0].daemon("control-plane").stop();
    for forwarding in ["tunnel", "direct"] {
        ingress.patch(json!({"metadata": {"annotations": {"moorlb.io/forwarding": forwarding}}}));
        let wanted = format!("Forwarding is {forwarding}:");
        ingress.wait_for_condition("takes the path", |ready| ready.message.contains(&wanted));
        eventually("the pod sees the client", sees_the_client);
    }
    let _cut = lab.cut_off_from_api(nodes);
    let (holder, open) = (lab.only_one_has(nodes, SHARED), lab.outside().dial((SHARED, PORT)).tcp().unwrap());
    holder.daemon("control-plane").stop();
    lab.only_one_has(nodes, SHARED);
    eventually("the pod sees the client", sees_the_client);
    open.echo(2000).unwrap();
}
