//! Managed switches, distance, and links without an address.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::thread::sleep;
use std::time::Duration;

use moorlb_announce::l2::neighbor::Body;
use moorlb_lab::{Finally, Host, Lab, NeighborCapture, Node, Value, consistently, equal, eventually, json, within};
use moorlb_net::Mac;

use crate::firewalls::MOMENT;
use crate::scene::{PORT, Scene, Sees, TARGET};

/// Generous for a busy machine, yet well short of the minute for which a silent agent keeps its addresses.
const PROMPTLY: Duration = Duration::from_secs(15);
/// Several times what a verdict takes.
const LONG_ENOUGH: Duration = Duration::from_secs(3);

pub(crate) fn dynamic_arp_inspection(lab: &Lab) {
    let _inspection = lab.inspect_arp();
    let captures: Vec<_> = lab.nodes().iter().map(|node| lab.capture_neighbors(node)).collect();
    let scene = Scene::new(lab);
    let addresses = bring_to(lab, scene.vip.wait_for_addresses(2), lab.node(1));
    scene.works(lab.client(), Sees::Client);
    let _pods = [1, 2].map(|index| lab.pod(&format!("web-on-{index}"), "web", lab.node(index)).port(TARGET).start());
    assert_peaks_below(15, &captures);
    assert_idle(&captures, Duration::from_secs(4));
    eventually("both agents answer", || equal(metric(lab.node(0), "checked_nodes", "agent"), 2.0));
    assert!(metric(lab.node(1), "l2_sent_packets_total", "arp") > 0.0);

    let _agent = stop_agent(lab, lab.node(1));
    stays_alive(lab, lab.node(1), &addresses);
    eventually("one kernel answers instead", || equal(metric(lab.node(0), "checked_nodes", "ping"), 1.0));
    fails_over(lab, lab.node(1), &addresses);
    assert_peaks_below(15, &captures);
}

pub(crate) fn a_switch_that_answers_arp(lab: &Lab) {
    let _proxy = lab.answer_arp_in_the_switch();
    let scene = Scene::new(lab);
    let addresses = bring_to(lab, scene.vip.wait_for_addresses(2), lab.node(1));
    scene.works(lab.client(), Sees::Client);
    let _pod = lab.pod("doomed", "web", lab.node(1)).port(TARGET).start();
    reaches(lab.client(), addresses[0], "doomed");
    {
        let _agent = stop_agent(lab, lab.node(1));
        stays_alive(lab, lab.node(1), &addresses);
    }
    // It must be known to answer ping, which the time with a stopped agent has shown.
    fails_over(lab, lab.node(1), &addresses);
}

pub(crate) fn nodes_that_drop_ping(lab: &Lab) {
    let _firewalls: Vec<_> = lab.nodes().iter().map(Node::drop_pings).collect();
    let _inspection = lab.inspect_arp();
    let captures: Vec<_> = lab.nodes().iter().map(|node| lab.capture_neighbors(node)).collect();
    let scene = Scene::new(lab);
    let addresses = bring_to(lab, scene.vip.wait_for_addresses(2), lab.node(1));
    scene.works(lab.client(), Sees::Client);
    let _pod = lab.pod("doomed", "web", lab.node(1)).port(TARGET).start();
    reaches(lab.client(), addresses[0], "doomed");
    assert_idle(&captures, Duration::from_secs(4));

    let _agent = stop_agent(lab, lab.node(1));
    stays_alive(lab, lab.node(1), &addresses);
    fails_over(lab, lab.node(1), &addresses);
    assert_peaks_below(15, &captures);
}

pub(crate) fn a_node_150_ms_away(lab: &Lab) {
    let far = lab.node(1);
    let _cable = lab.move_away(far, Duration::from_millis(150));
    let scene = Scene::new(lab);
    let addresses = bring_to(lab, scene.vip.wait_for_addresses(2), far);
    let _pod = lab.pod("far", "web", far).port(TARGET).start();
    let fetch = |target| lab.client().dial(target).timeout(Duration::from_secs(5)).fetch_tcp();
    for target in scene.node_ports().into_iter().chain(scene.targets()) {
        eventually(&format!("{target} answers"), || fetch(target));
    }
    reaches(lab.client(), lab.node(0).addresses().v4, "far");
    scene.services().iter().for_each(|service| drop(service.wait_until_ready()));
    stays_alive(lab, far, &addresses);
    assert!(metric(lab.node(0), "node_round_trip_max_seconds", "") >= 0.3);
    assert!(metric(lab.node(0), "node_probe_timeout_max_seconds", "") >= 0.45);
    let _agent = stop_agent(lab, far);
    stays_alive(lab, far, &addresses);
    fails_over(lab, far, &addresses);
}

pub(crate) fn storm_control(lab: &Lab) {
    const SERVICES: usize = 100;
    let (holder, successor, client) = (lab.node(1), lab.node(2), lab.client());
    let only = |nodes: &[&Node]| {
        let names: Vec<_> = nodes.iter().map(|node| node.name()).collect();
        let selector =
            json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": names}]});
        json!({"apiVersion": "moorlb.io/v1beta1", "kind": "AddressPool", "metadata": {"name": "many"}, "spec": {
            "addresses": ["192.0.2.128-192.0.2.254", "2001:db8::200/120"], "announce": [{"l2": {"nodeSelectors": [selector]}}]}})
    };
    lab.api().apply_value(&only(&[holder]));
    lab.pod("web-1", "web", lab.node(0)).port(TARGET).start();
    let apply =
        |number| lab.service(&format!("web-{number}")).app("web").annotate("moorlb.io/pool", "many").tcp(PORT, TARGET);
    let services: Vec<_> = (0..SERVICES).map(|number| apply(number).apply()).collect();
    let addresses: Vec<_> = services.iter().flat_map(|service| service.wait_for_addresses(2)).collect();
    lab.api().apply_value(&only(&[holder, successor]));
    eventually("there is a standby", || equal(&lab.standbys(addresses[0]), &json!([successor.name()])));

    // Long enough for the counters to be read and the order to be published.
    let busiest = services[SERVICES / 2].addresses();
    eventually("the Service answers", || client.fetch_tcp((busiest[0], PORT)));
    consistently(Duration::from_secs(12), "it goes on answering", || client.fetch_tcp((busiest[0], PORT)));
    let entry =
        |address| format!("neighbour replace {address} dev eth0 lladdr {} nud stale\n", holder.link().mac_text());
    client.ip(&addresses.iter().map(entry).collect::<String>());

    // The router is told by unicast, which it must heed in both families.
    lab.router().ip(&addresses.iter().map(entry).collect::<String>());
    successor.ip("neighbour flush dev eth0");
    eventually("the successor has heard the router", || successor.ping(lab.router_addresses().v4));
    lab.router().nft(
        "table netdev unicast_only {
             chain c { type filter hook ingress device eth0 priority 0; @ll,7,1 1 drop; }
         }",
    );
    let _router = Finally(|| drop(lab.router().nft("delete table netdev unicast_only")));

    let _limit = lab.control_storms(100);
    let capture = lab.capture_neighbors(successor);
    holder.link().cut();
    let _cable = Finally(|| holder.link().restore());
    for host in [lab.router(), client] {
        within(2 * PROMPTLY, &format!("{host:?} is told of every address without asking"), || {
            let cache = host.ip("neighbour show dev eth0");
            let told = cache.lines().filter(|line| line.contains(&successor.link().mac_text()));
            let told: BTreeSet<IpAddr> = told.filter_map(|line| line.split(' ').next()?.parse().ok()).collect();
            equal(addresses.iter().filter(|address| !told.contains(address)).count(), 0)
        });
    }
    let mut sent = capture.take();
    within(2 * PROMPTLY, "each announcement is repeated", || {
        sent.0.extend(capture.take().0);
        sent.0.retain(|(_, message)| message.to == Mac::BROADCAST && addresses.contains(&message.subject()));
        let mut counts = BTreeMap::<_, usize>::new();
        for (_, message) in sent.0.iter().filter(|(_, message)| matches!(message.body, Body::Announce { .. })) {
            *counts.entry(message.subject()).or_default() += 1;
        }
        equal(addresses.iter().filter(|address| counts.get(address) < Some(&2)).count(), 0)
    });
    let first: BTreeSet<_> = sent.0[..2].iter().map(|(_, message)| message.subject()).collect();
    assert_eq!(first, busiest.into_iter().collect());
    assert!(sent.most_in_a_second() < 120, "{} in a second", sent.most_in_a_second());
}

pub(crate) fn heartbeats_are_filtered(lab: &Lab) {
    {
        let _filter = lab.filter_ether_types();
        let scene = Scene::new(lab);
        scene.works(lab.client(), Sees::Client);
        eventually("doctor names the filter", || doctor_says(lab, "HeartbeatsFiltered", "EtherType 0x88b5"));
        assert_eq!(unreachable(lab), BTreeSet::new());
    }
    within(Duration::from_secs(120), "the finding goes", || doctor_says(lab, "HeartbeatsFiltered", "").is_err());
}

pub(crate) fn two_nodes_share_a_mac(lab: &Lab) {
    let scene = Scene::new(lab);
    scene.works(lab.client(), Sees::Client);
    {
        let _clone = lab.node(2).clone_mac_of(lab.node(0));
        let mac = lab.node(0).link().mac_text();
        within(Duration::from_secs(120), "doctor names the MAC", || doctor_says(lab, "DuplicateMAC", &mac));
    }
    within(Duration::from_secs(120), "the finding goes", || doctor_says(lab, "DuplicateMAC", "").is_err());
    scene.works(lab.client(), Sees::Client);
}

/// node2 has a link-local address there and a strict reverse path filter, node3 none and a loose one. The router
/// takes neither packets nor ARP from the wrong side.
pub(crate) fn a_pool_on_a_link_without_an_address(lab: &Lab) {
    let (router, nodes) = (lab.router(), [lab.node(1), lab.node(2)]);
    let dmz = lab.add_lan("dmz", "203.0.113.0/24", "2001:db8:9::/64");
    let gateways = dmz.plug(router, "eth9", 1).addresses;
    router.sysctl("ipv4/conf/eth9/rp_filter", "1");
    router.nft(
        "table inet strict {\nchain in {\ntype filter hook forward priority 0\nfib saddr . iif oif missing drop\n}\n}",
    );
    let _router = Finally(|| drop(router.sh("nft delete table inet strict; ip link delete eth9")));
    let cables = [dmz.plug(nodes[0], "eth1", 12), dmz.plug(nodes[1], "eth1", 13)];
    let _links = Finally(|| nodes.iter().for_each(|node| drop(node.ip("link delete eth1"))));
    nodes[0].ip("address flush dev eth1 scope global");
    nodes[1].ip("address flush dev eth1");
    nodes[1].sysctl("ipv4/conf/eth1/rp_filter", "2");
    let neighbour = lab.add_host(&dmz, "neighbour", 3);
    lab.api().apply_value(&json!({
        "apiVersion": "moorlb.io/v1beta1", "kind": "AddressPool", "metadata": {"name": "dmz"},
        "spec": {"addresses": ["203.0.113.100", "2001:db8:9::100"],
                 "announce": [{"l2": {"interfaces": ["eth1"], "gateways": gateways.both()}}]},
    }));
    let scene = Scene::new(lab);
    scene.works(lab.outside(), Sees::Client);
    let service = lab.service("dmz").app("web").annotate("moorlb.io/pool", "dmz").tcp(PORT, TARGET).apply();
    let addresses = bring_to(lab, service.wait_for_addresses(2), nodes[0]);
    let is_served = || {
        for (client, address) in
            [lab.outside(), &neighbour].iter().flat_map(|one| addresses.iter().map(move |a| (one, *a)))
        {
            let fetch = || client.dial((address, PORT)).timeout(Duration::from_millis(500)).fetch_tcp().map(drop);
            eventually(&format!("{address} answers {client:?}"), || (0..10).try_for_each(|_| fetch()));
            eventually(&format!("{address} answers a ping from {client:?}"), || client.ping(address));
        }
        service.wait_until_ready();
    };
    is_served();
    let _pod = lab.pod("local", "web", nodes[1]).port(TARGET).start();
    cables[0].cut();
    reaches(lab.outside(), addresses[0], "local");
    is_served();
}

/// A preference decides only if the node's agent is quick enough. Cordoning the others makes sure.
fn bring_to(lab: &Lab, addresses: Vec<IpAddr>, holder: &Node) -> Vec<IpAddr> {
    let is_there = || addresses.iter().all(|address| lab.holder(*address).name() == holder.name());
    if !is_there() {
        let others = || lab.nodes().iter().filter(|node| node.name() != holder.name());
        others().for_each(|node| lab.cordon(node, true));
        eventually("the addresses are handed over", is_there);
        others().for_each(|node| lab.cordon(node, false));
    }
    eventually("they have standbys", || addresses.iter().all(|one| lab.standbys(*one)[0].is_string()));
    addresses
}

fn stop_agent<'a>(lab: &'a Lab, node: &'a Node) -> Finally<impl FnMut() + 'a> {
    lab.agent(node).pause();
    Finally(move || lab.agent(node).resume())
}

#[track_caller]
fn reaches(client: &Host, address: IpAddr, pod: &str) {
    let fetch = || client.dial((address, PORT)).timeout(Duration::from_secs(2)).fetch_tcp();
    eventually(&format!("{pod} answers at {address}"), || fetch().is_ok_and(|answer| answer.server == pod));
}

/// The nodes that any agent has last reported as dead.
fn unreachable(lab: &Lab) -> BTreeSet<String> {
    let reports = lab.api().list("NodeReport");
    let names = reports.iter().filter_map(|report| report["status"]["unreachable"].as_array()).flatten();
    names.filter_map(Value::as_str).map(str::to_owned).collect()
}

/// No agent takes the node for dead, not even for a moment, and it keeps its addresses.
#[track_caller]
fn stays_alive(lab: &Lab, node: &Node, addresses: &[IpAddr]) {
    eventually("no node is taken for dead", || equal(unreachable(lab), BTreeSet::new()));
    let verdicts = || -> Vec<_> {
        lab.nodes().iter().map(|node| lab.agent(node).log().matches("nodes that do not answer").count()).collect()
    };
    let before = verdicts();
    sleep(LONG_ENOUGH);
    assert_eq!(verdicts(), before);
    assert!(addresses.iter().all(|address| lab.holdings(*address)[0].0.name() == node.name()));
}

/// Cuts the node off until another holds its addresses, and no connection goes to its pods.
#[track_caller]
fn fails_over(lab: &Lab, node: &Node, addresses: &[IpAddr]) {
    node.link().cut();
    let _cable = Finally(|| node.link().restore());
    for address in addresses {
        let fetch = || lab.client().dial((*address, PORT)).timeout(Duration::from_millis(500)).fetch_tcp().map(drop);
        within(PROMPTLY, "30 connections in a row avoid the dead node", || (0..30).try_for_each(|_| fetch()));
        eventually("it is reported as lost", || equal(&lab.holdings(*address)[0].1["reason"], &json!("HolderLost")));
    }
    assert!(unreachable(lab).contains(node.name()));
}

#[track_caller]
fn assert_peaks_below(limit: usize, captures: &[NeighborCapture]) {
    let peaks = |capture: &NeighborCapture| capture.take().by_protocol().map(|sent| sent.most_in_a_second());
    let peaks: Vec<_> = captures.iter().map(peaks).collect();
    eprintln!("the most ARP and NDP from each node in a second: {peaks:?}");
    assert!(peaks.as_flattened().iter().all(|peak| *peak < limit));
}

/// No node sends five ARP or NDP packets a second, or 15 in any one second.
#[track_caller]
fn assert_idle(captures: &[NeighborCapture], period: Duration) {
    // The end of the last series of announcements.
    sleep(LONG_ENOUGH);
    captures.iter().for_each(|capture| drop(capture.take()));
    let start = std::time::Instant::now();
    sleep(period);
    let sent: Vec<_> = captures.iter().map(|capture| capture.take().by_protocol()).collect();
    for (protocol, name) in ["ARP", "NDP"].into_iter().enumerate() {
        let most = sent.iter().map(|node| node[protocol].0.len()).max().unwrap();
        let peak = sent.iter().map(|node| node[protocol].most_in_a_second()).max().unwrap();
        let rate = most as f64 / start.elapsed().as_secs_f64();
        eprintln!("the busiest of {} idle nodes: {rate:.1} {name} packets a second, {peak} at most in one", sent.len());
        assert!(rate < 5.0 && peak < 15);
    }
}

/// The value of the first series of that name whose labels contain `label`.
fn metric(node: &Node, name: &str, label: &str) -> f64 {
    let page = node.sh("curl --silent --max-time 10 http://127.0.0.1:7474/metrics");
    let mut series = page.lines().filter_map(|line| line.strip_prefix(&format!("moorlb_{name}{{"))?.split_once("} "));
    series.find(|(labels, _)| labels.contains(label)).unwrap().1.parse().unwrap()
}

fn doctor_says(lab: &Lab, reason: &str, text: &str) -> Result<(), String> {
    let findings = lab.moorlb(&["doctor", "-o", "json"]).json()["findings"].clone();
    let names_it = |finding: &Value| finding["reason"] == reason && finding.to_string().contains(text);
    findings.as_array().unwrap().iter().any(names_it).then_some(()).ok_or_else(|| findings.to_string())
}

/// As OpenStack's port security does, until the pool is among a port's allowed address pairs.
pub(crate) fn a_switch_that_admits_no_pool_address(lab: &Lab) {
    let guard = lab.refuse_pool_addresses();
    let scene = Scene::new(lab);
    let condition = scene.vip.wait_for_reason("AddressFiltered");
    assert!(!condition.ready && condition.message.contains("does not let node2 use"), "{condition:?}");
    eventually("both families fail", || equal(lab.agent_metric(lab.node(1), "moorlb_l2_filtered", ""), 2.0));
    for target in &scene.targets()[2..] {
        assert!(lab.outside().dial(*target).timeout(MOMENT).tcp().is_err(), "{target} answers");
    }
    scene.web.wait_until_ready();

    lab.agent(lab.node(1)).restart();
    consistently(Duration::from_secs(3), "the verdict stays", || equal(scene.vip.condition().ready, false));
    drop(guard);
    scene.works(lab.outside(), Sees::Client);
    assert_eq!(lab.agent_metric(lab.node(1), "moorlb_dropped_packets_total", "InvalidState"), 0.0);
}

pub(crate) fn a_gateway_that_answers_no_ping(lab: &Lab) {
    let rules = "type filter hook input priority 0\nicmp type echo-request counter drop\nicmpv6 type echo-request drop";
    let router = lab.router();
    router.nft(&format!("table inet shy {{\nchain c {{\n{rules}\n}}\n}}"));
    let _rules = Finally(|| drop(router.nft("delete table inet shy")));
    let scene = Scene::new(lab);
    scene.works(lab.outside(), Sees::Client);
    eventually("it has been pinged", || !router.nft("list table inet shy").contains("packets 0 "));
    consistently(Duration::from_secs(6), "the Service stays ready", || equal(scene.vip.condition().ready, true));
}

/// There netfilter drops the gateway's answers before most sockets would get them.
pub(crate) fn the_holders_address_is_on_a_bridge(lab: &Lab) {
    lab.bridge_uplink(lab.node(1));
    let guard = lab.refuse_pool_addresses();
    lab.pod("web-1", "web", lab.node(1)).port(TARGET).start();
    let service = lab.service("web").tcp(PORT, TARGET).apply();
    service.wait_for_condition("blames node2", |condition| condition.message.contains("does not let node2 use"));
    drop(guard);
    service.wait_until_ready();
    for address in service.wait_for_addresses(2) {
        eventually(&format!("{address} answers"), || lab.outside().fetch_tcp((address, PORT)));
    }
}
