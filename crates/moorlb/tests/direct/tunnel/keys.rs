//! What a stranger can send into the tunnel, and a change of the secret.

use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use base64::prelude::{BASE64_STANDARD, Engine};
use etherparse::PacketBuilder;
use moorlb_net::NodeId;
use moorlb_net::tunnel::{DEFAULT_PORT, Key, Secret};

use super::*;

const SECRET: &str = "moorlb-system/moorlb-key";
const VXLAN: [u8; 8] = [8, 0, 0, 0, 0, 0, 1, 0];
/// In the place of the entry node's id.
const REPLY: u32 = 1;
const FORGED: ([u8; 4], u16) = ([198, 51, 100, 99], 4000);

fn secret(lab: &Lab) -> Secret {
    Secret::new(&BASE64_STANDARD.decode(lab.api().get("Secret", SECRET)["data"]["key"].as_str().unwrap()).unwrap())
}

fn wrap(key: Key, from: u32, source: SocketAddr, destination: SocketAddr) -> Vec<u8> {
    let (SocketAddr::V4(source), SocketAddr::V4(destination)) = (source, destination) else { panic!("not IPv4") };
    let mut packet = [&VXLAN[..], &key.0, &from.to_ne_bytes(), &[8, 0]].concat();
    let ip = PacketBuilder::ipv4(source.ip().octets(), destination.ip().octets(), 63);
    ip.udp(source.port(), destination.port()).write(&mut packet, b"forged").unwrap();
    packet
}

fn send(lab: &Lab, node: &Node, packet: &[u8]) {
    let socket = lab.client().enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    socket.send_to(packet, (node.addresses().v4, DEFAULT_PORT)).unwrap();
}

/// Waits until the pod gets a client's datagram that is wrapped with this key.
fn opens(lab: &Lab, pod: &Pod, key: Key) {
    let (entry, before) = (lab.node(0), pod.server().datagrams());
    let packet = wrap(key, NodeId::of(entry.name()).0, FORGED.into(), (entry.addresses().v4, PORT).into());
    eventually("the key opens the tunnel", || {
        send(lab, pod.node(), &packet);
        pod.server().datagrams() > before
    });
}

pub(crate) fn only_a_key_opens_it_and_only_to_a_service(lab: &Lab) {
    let (entry, home) = (lab.node(0), lab.node(1));
    let pods = pods(lab, "web", &[home]);
    reaches(lab, &says(&by_tunnel(lab, "web", "nodes").apply(), 6, TUNNEL), &pods);
    let (key, others_key) = (secret(lab).key_of(home.name()), secret(lab).key_of(entry.name()));
    let (from, client, service) = (NodeId::of(entry.name()).0, FORGED.into(), (entry.addresses().v4, PORT).into());
    let on_the_node = home.serve("host", TARGET);
    let bystander = lab.outside().serve("bystander", TARGET);

    let good = wrap(key, from, client, service);
    let changed = |position: usize, byte| [&good[..position], &[byte], &good[position + 1..]].concat();
    let reply = wrap(key, REPLY, client, (lab.outside_addresses().v4, TARGET).into());
    let refused = [
        ("TunnelWrongKey", wrap(Key::default(), from, client, service)),
        ("TunnelWrongKey", wrap(others_key, from, client, service)),
        ("TunnelWrongKey", changed(15, good[15] ^ 1)),
        ("TunnelMalformed", Vec::new()),
        ("TunnelMalformed", good[..12].to_vec()),
        ("TunnelMalformed", good[..30].to_vec()),
        ("TunnelMalformed", changed(0, 0)),
        ("TunnelMalformed", changed(21, 6)),
        ("TunnelMalformed", changed(22, 0x41)),
        ("TunnelMalformed", wrap(key, 0, client, service)),
        ("TunnelNotServed", wrap(key, from, client, (pods[0].addresses().v4, TARGET).into())),
        ("TunnelNotServed", wrap(key, from, client, (home.addresses().v4, TARGET).into())),
        ("TunnelNotServed", reply),
    ];
    let reasons = BTreeSet::from_iter(refused.iter().map(|(reason, _)| *reason));
    let count = |reason| lab.agent_metric(home, "moorlb_dropped_packets_total", reason) as usize;
    // The metrics lag by seconds. Once they show this packet, they show all that earlier Services left behind.
    let before = count("TunnelMalformed");
    send(lab, home, &[]);
    eventually("the metrics are current", || count("TunnelMalformed") > before);
    let sent = |reason| refused.iter().filter(|(other, _)| *other == reason).count();
    let expected = BTreeMap::from_iter(reasons.iter().map(|reason| (*reason, count(reason) + sent(*reason))));
    refused.iter().for_each(|(_, packet)| send(lab, home, packet));
    eventually("each is counted", || {
        equal(&BTreeMap::from_iter(reasons.iter().map(|reason| (*reason, count(reason)))), &expected)
    });
    assert_eq!([pods[0].server(), &on_the_node, &bystander].map(|server| server.datagrams()), [0; 3]);
    opens(lab, &pods[0], key);

    // Without the program, not even a frame for the link's own MAC or for everyone gets through.
    let agent = lab.agent(home);
    agent.pause();
    let _resume = Finally(|| agent.resume());
    home.sh("tc qdisc delete dev moorlb0 clsact; ip link set moorlb0 address 02:00:00:00:00:01");
    home.sysctl("ipv4/conf/moorlb0/rp_filter", "2");
    let untranslated = || {
        let listing = home.try_sh("nft --json list counter ip moorlb TunnelUntranslated").json();
        listing["nftables"][1]["counter"]["packets"].as_u64().unwrap()
    };
    let (before, counted) = (pods[0].server().datagrams(), untranslated());
    for mac in [[0; 6], [2, 0, 0, 0, 0, 1], [0xff; 6]] {
        let packet = wrap(key, from, (FORGED.0, 4001).into(), service);
        send(lab, home, &[&VXLAN[..], &mac, &[2, 0, 0, 0, 0, 2], &packet[20..]].concat());
    }
    eventually("the last two are counted", || untranslated() >= counted + 2);
    assert_eq!(pods[0].server().datagrams(), before);
}

pub(crate) fn the_secret_changes_under_traffic(lab: &Lab) {
    let pods = pods(lab, "web", &[lab.node(1)]);
    let web = by_tunnel(lab, "web", "nodes").apply();
    let targets = says(&web, 6, TUNNEL);
    reaches(lab, &targets, &pods);
    let old = secret(lab);
    let has = |node: &Node, secret: &Secret| {
        lab.api().get("NodeReport", node.name())["status"]["steer"]["tunnel"]["keyId"] == secret.id()
    };

    let done = AtomicBool::new(false);
    let load = || {
        let flows =
            Vec::from_iter(targets.iter().map(|target| lab.client().dial(*target).timeout(TIMEOUT).udp().unwrap()));
        let asked = flows.iter().cycle().take_while(|_| !done.load(Relaxed)).map(|flow| {
            std::thread::sleep(Duration::from_millis(1));
            flow.ask().map(drop)
        });
        asked.collect::<Result<Vec<_>, _>>().map(|answers| answers.len())
    };
    let answered = std::thread::scope(|scope| {
        let load = scope.spawn(load);
        let finish = Finally(|| done.store(true, Relaxed));
        // One node learns of it well after the others.
        let late = lab.cut_off_from_api(&[lab.node(0)]);
        lab.api().patch("Secret", SECRET, json!({"stringData": {"key": "a secret that is new to all"}}));
        let new = secret(lab);
        eventually("the others have it", || has(lab.node(1), &new) && has(lab.node(2), &new));
        [&old, &new].into_iter().for_each(|secret| opens(lab, &pods[0], secret.key_of(lab.node(1).name())));
        reaches(lab, &targets, &pods);
        drop(late);
        eventually("all have it", || has(lab.node(0), &new));
        reaches(lab, &targets, &pods);
        drop(finish);
        load.join().unwrap()
    });
    assert!(answered.as_ref().is_ok_and(|count| *count > 0), "a datagram was lost: {answered:?}");
    assert!(web.condition().ready);
}
