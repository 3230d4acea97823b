//! Networks that decide which path `auto` may take.

use std::net::SocketAddr;
use std::time::Duration;

use moorlb_lab::{Connection, Finally, Lab, consistently, equal, eventually, json};

use crate::scene::{PORT, Scene, Sees, TARGET};

const DIRECT: &str = "Forwarding is direct: pods see the client's address.";
const OUTSIDE: [&str; 2] = ["198.51.100.0/24", "2001:db8:100::/64"];

fn is_direct(scene: &Scene) {
    scene.says(DIRECT);
    scene.works(scene.lab.client(), Sees::Client);
    scene.works(scene.lab.outside(), Sees::Client);
}

/// For longer than a path takes to fail, since a verdict from before the row began is believed at first.
fn stays_direct(scene: &Scene) {
    is_direct(scene);
    consistently(Duration::from_secs(3), "the path stays direct", || {
        let answer = scene.lab.outside().fetch_tcp(scene.targets()[0]);
        equal(answer.map(|answer| answer.client), Ok(scene.lab.outside_addresses().v4))
    });
}

/// The warning goes once the client that it names has been taken, so that client has to keep calling.
fn is_direct_again(scene: &Scene) {
    eventually("the warning is gone", || {
        scene.works(scene.lab.outside(), Sees::Client);
        scene.services().iter().all(|service| service.condition().message.contains(DIRECT))
    });
}

fn is_tunnel_because(scene: &Scene, cause: &str) {
    scene.says("The tunnel is taken where direct return does not work.");
    takes_a_detour(scene, cause, Sees::Client);
}

fn takes_a_detour(scene: &Scene, cause: &str, sees: Sees) {
    scene.says("From node2 to node1");
    scene.says(cause);
    scene.works(scene.lab.client(), sees);
    scene.works(scene.lab.outside(), sees);
    let explained = scene.lab.moorlb(&["explain", "web", "--output", "json"]).json();
    assert!(explained["forwarding"]["obstacles"].to_string().contains(cause), "{explained}");
}

fn open(scene: &Scene) -> Vec<Connection> {
    let dial = |target| scene.lab.outside().dial(target).timeout(Duration::from_secs(30)).tcp().unwrap();
    scene.targets().into_iter().map(dial).collect()
}

pub(crate) fn a_plain_lan(lab: &Lab) {
    is_direct(&Scene::new(lab));
    assert!(!lab.node(0).nft("list table ip moorlb").contains("mark_forward"), "no firewall asks for the mark");
    assert!(!lab.node(0).sh("ip rule").contains("moorlb0"), "no peer has asked for the tunnel");
}

pub(crate) fn guests_behind_their_hypervisors_firewalls(lab: &Lab) {
    let hypervisors = lab.hypervisors();
    let scene = Scene::new(lab);
    is_direct(&scene);
    let firewall = hypervisors.firewall();
    is_tunnel_because(&scene, "a firewall between the nodes drops connections of which it sees one direction");
    eventually("the failure is counted", || {
        equal(lab.agent_metric(lab.node(1), "moorlb_direct_paths", "Stateful"), 2.0)?;
        equal(lab.agent_metric(lab.node(1), "moorlb_direct_path_failures_total", "Stateful") >= 2.0, true)
    });

    let by_tunnel = open(&scene);
    drop(firewall);
    is_direct(&scene);
    by_tunnel.iter().for_each(|connection| connection.echo(100).unwrap());
}

pub(crate) fn guests_behind_a_nat_host(lab: &Lab) {
    let scene = Scene::new(lab);
    is_direct(&scene);
    let direct = open(&scene);
    let (public, _host) = lab.nat_host(lab.node(1));
    is_tunnel_because(&scene, "a bridge between the nodes tracks connections");
    for address in public.both() {
        let control = (address, scene.node_ports()[0].port());
        eventually(&format!("the NodePort of {address} answers"), || lab.outside().fetch_tcp(control));
        eventually("the pod sees the client", || scene.try_at(lab.outside(), (address, PORT).into(), Sees::Client));
    }
    direct.iter().for_each(|connection| connection.echo(100).unwrap());

    scene.web.patch(json!({"metadata": {"annotations": {"moorlb.io/forwarding": "direct"}}}));
    let warned = |message: &str| message.contains("Some clients may get no answer") && message.contains("NAT");
    assert!(scene.web.wait_for_condition("warns", |condition| warned(&condition.message)).ready);
    eventually("an untranslated client is seen", || {
        equal(lab.outside().fetch_tcp(scene.targets()[0]).map(|answer| answer.client), Ok(lab.outside_addresses().v4))
    });
}

/// Only new connections need a SYN, so the open ones go on by the path that is left.
pub(crate) fn a_switch_that_drops_handed_over_syns(lab: &Lab) {
    let scene = Scene::new(lab);
    is_direct(&scene);
    let direct = open(&scene);
    let (entry, home) = (&lab.node(1).link().port, &lab.node(0).link().port);
    let handed = format!("iifname {entry} oifname {home} tcp flags syn");
    let rules = format!("{handed} ip daddr != 10.42.0.0/16 drop\n{handed} ip6 daddr != fd00:42::/56 drop");
    let _acl = lab.filter_frames("acl", &rules);
    // Their first SYN is lost, and a repeat takes the next path down.
    assert!(open(&scene).iter().all(|connection| connection.answer.server == scene.pod.name()));
    is_tunnel_because(&scene, "foreign source address");
    direct.iter().for_each(|connection| connection.echo(100).unwrap());
}

pub(crate) fn a_switch_that_checks_source_addresses(lab: &Lab) {
    let _guard = lab.check_source_addresses(&Vec::from_iter(lab.nodes()));
    let scene = Scene::new(lab);
    is_tunnel_because(&scene, "turn off source checks on the nodes' ports");
    let warns =
        scene.services().map(|service| service.condition().message.contains("admit the Service's own addresses"));
    assert_eq!(warns, [false, true]);

    let _provider = lab.filter_frames("provider", "udp dport 7475 drop");
    takes_a_detour(&scene, "open UDP/7475 between the nodes", Sees::Node);
}

pub(crate) fn the_pods_node_routes_to_the_client_by_another_link(lab: &Lab) {
    let scene = Scene::new(lab);
    is_direct(&scene);
    let link = lab.route_by_a_second_link(lab.node(0), OUTSIDE);
    scene.works(lab.outside(), Sees::Client);
    scene.works(lab.client(), Sees::Client);
    scene.says("Forwarding is direct, except that some clients take the tunnel.");
    scene.says(&format!("node1 has no route by eth0 to some clients, such as {}", lab.outside_addresses().v4));
    eventually("they are counted", || lab.agent_metric(lab.node(0), "moorlb_direct_unroutable_flows_total", "") > 0.0);
    drop(link);
    is_direct_again(&scene);
}

/// Replies from a pool address go by that address's link all the same.
pub(crate) fn the_pods_node_has_its_default_route_on_another_link(lab: &Lab) {
    let scene = Scene::new(lab);
    is_direct(&scene);
    let link = lab.route_by_a_second_link(lab.node(0), ["0.0.0.0/0", "::/0"]);
    scene.works(lab.outside(), Sees::Client);
    scene.web.wait_for_condition("says why", |condition| condition.message.contains("node1 has no route by eth0"));
    assert!(scene.vip.condition().message.ends_with(DIRECT), "{:?}", scene.vip.condition());
    drop(link);
    is_direct_again(&scene);
}

pub(crate) fn two_links_in_one_subnet(lab: &Lab) {
    let scene = Scene::new(lab);
    let _link = lab.second_link_in_the_subnet(lab.node(1), 22);
    stays_direct(&scene);

    let _guard = lab.filter_frames("guard", "iifname second ip saddr != { 192.0.2.0/24, 10.42.0.0/16 } drop");
    scene.web.wait_for_condition("names the link", |condition| {
        condition.message.contains("some clients take the tunnel")
            && condition.message.contains("second link in the subnet, eth1")
    });
    eventually("the pod sees the client", || scene.try_at(lab.outside(), scene.targets()[0], Sees::Client));
}

pub(crate) fn frames_with_priority_tags(lab: &Lab) {
    let _tags = lab.priority_tags();
    let scene = Scene::new(lab);
    stays_direct(&scene);
    lab.node(0).sh("timeout 30 tcpdump -c 1 -i eth0 vlan 0");
}

pub(crate) fn a_tcx_program_that_runs_first(lab: &Lab) {
    let scene = Scene::new(lab);
    // It keeps the program from the uplink, and the pod's node needs that only for direct return.
    for (node, sees) in [(lab.node(0), Sees::Client), (lab.node(1), Sees::Node)] {
        let _program = lab.tcx_program(node);
        takes_a_detour(&scene, &format!("on {} the tcx program flow_monitor runs before", node.name()), sees);
    }
}

pub(crate) fn a_link_that_changes_its_mac(lab: &Lab) {
    let scene = Scene::new(lab);
    let node = lab.node(0);
    is_direct(&scene);
    for mac in ["02:00:00:00:dd:01".to_owned(), node.link().mac_text()] {
        node.ip(&format!("link set eth0 address {mac}"));
        // A bond sends gratuitous ARP.
        let others = lab.nodes().iter().map(|node| &**node).chain([lab.router(), lab.client(), lab.control()]);
        others.for_each(|host| drop(host.ip("neighbour flush dev eth0")));
        stays_direct(&scene);
    }
}

pub(crate) fn a_syn_flood_changes_nothing(lab: &Lab) {
    let scene = Scene::new(lab);
    is_direct(&scene);
    let (entry, target) = (lab.node(1), scene.targets()[0]);
    let count = |name| lab.agent_metric(entry, name, "");
    let [triggered, failures] = ["moorlb_direct_path_triggered_checks_total", "moorlb_direct_path_failures_total"];
    let before = [count(triggered), count(failures)];
    let forged = "table ip forged {\nchain c {\ntype filter hook input priority 0\nip daddr 198.18.0.0/16 drop\n}\n}";
    lab.outside().nft(forged);
    let _restore = Finally(|| drop(lab.outside().nft("delete table ip forged")));

    let mut clients = (1..1000).cycle().take(200_000);
    eventually("the flood has triggered checks", || {
        for number in clients.by_ref().take(500) {
            assert!(lab.dial_as(number, target).timeout(Duration::from_micros(1)).tcp().is_err());
        }
        let answer = lab.client().dial(target).timeout(Duration::from_secs(30)).fetch_tcp().unwrap();
        assert_eq!(answer.client, lab.client_addresses().v4);
        assert!(scene.web.condition().message.ends_with(DIRECT));
        count(triggered) >= before[0] + 5.0
    });
    assert_eq!(count(failures), before[1]);
    assert!(count("moorlb_direct_handshakes_begun_total") > count("moorlb_direct_handshakes_completed_total") + 500.0);
}

/// Counts each node's frames from or to the address that probes pretend to come from.
fn count_probes(lab: &Lab) -> Finally<impl FnMut()> {
    let mut rules = String::new();
    for node in lab.nodes() {
        for probe in ["ip saddr 198.19.255.254", "ip6 saddr 2001:2::fffe"] {
            rules += &format!("iifname {} {probe} counter\n", node.link().port);
        }
    }
    lab.filter_frames("probes", &rules)
}

fn probing_nodes(lab: &Lab) -> Vec<&str> {
    let listing = lab.lan().switch().sh("nft list table bridge probes");
    let has_sent = |name: &&str| listing.lines().any(|line| line.contains(name) && !line.contains("packets 0 "));
    lab.nodes().iter().map(|node| node.name()).filter(has_sent).collect()
}

/// Longer than the time between an idle path's checks.
fn stays_silent(lab: &Lab) {
    let _counters = count_probes(lab);
    consistently(Duration::from_secs(6), "no probe is sent", || equal(probing_nodes(lab), [""; 0]));
}

pub(crate) fn no_probe_is_sent_unless_a_service_needs_the_path(lab: &Lab) {
    let scene = Scene::with(lab, |service| service.tcp(PORT, TARGET).annotate("moorlb.io/forwarding", "nat"));
    lab.service("local").app("web").tcp(PORT + 1, TARGET).local().annotate("moorlb.io/pool", "nodes").apply();
    lab.service("podless").tcp(PORT + 2, TARGET).apply();
    scene.works(lab.client(), Sees::Node);
    stays_silent(lab);

    let _counters = count_probes(lab);
    let standing_by = lab.service("standing-by").app("web").tcp(PORT, TARGET).apply();
    let target = SocketAddr::new(standing_by.wait_for_addresses(2)[0], PORT);
    let first = eventually("it answers", || lab.client().fetch_tcp(target));
    assert_eq!(first.server, scene.pod.name());
    eventually("the holder and the standby probe", || equal(probing_nodes(lab), ["node2", "node3"]));
}

pub(crate) fn a_setting_forbids_probes(lab: &Lab) {
    let node = lab.node(0);
    let agent = lab.agent(node);
    agent.stop();
    let quiet = lab.start_agent(node, &["--path-probes=false"]);
    let _restore = Finally(|| {
        quiet.stop();
        lab.start_agent(node, &[crate::METRICS]);
    });
    let scene = Scene::new(lab);
    is_tunnel_because(&scene, "the agent on node1 runs with --path-probes=false");
    stays_silent(lab);
}
