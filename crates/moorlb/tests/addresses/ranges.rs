//! Ranges of ports.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use moorlb_lab::{Account, Answer, Failure, Host, Lab, Node, Pod, Server, Service, equal, eventually, json, within};

use crate::{PORT, TARGET, annotate, fetch, pool, try_fetch, wait_for_words};

const RANGES: &str = "moorlb.io/port-ranges";
/// The first, one in between and the last of the range, and its neighbours.
const INSIDE: [u16; 3] = [10_000, 14_321, 20_000];
const OUTSIDE: [u16; 2] = [9999, 20_001];
const BEFORE_A_FLOW_EXPIRES: Duration = Duration::from_secs(20);

fn pod(lab: &Lab, name: &str, node: &Node) -> Pod {
    let ports = INSIDE.into_iter().chain(OUTSIDE).chain([TARGET, 5061, 10_050]);
    ports.fold(lab.pod(name, "sip", node), |pod, port| pod.port(port)).start()
}

fn service(lab: &Lab) -> Service {
    lab.service("sip").tcp(PORT, TARGET).annotate(RANGES, "UDP/10000-20000,TCP/5060-5061").apply()
}

fn ask(client: &Host, address: IpAddr, port: u16) -> Result<Answer, Failure> {
    client.dial((address, port)).timeout(Duration::from_millis(300)).fetch_udp()
}

pub(crate) fn ten_thousand_ports_answer_on_every_path_at_the_cost_of_one(lab: &Lab) {
    let (entry, far) = (lab.node(0), lab.node(1));
    let _pod = pod(lab, "sip-1", far);
    let size = || entry.sh("nft list table ip moorlb; nft list table ip6 moorlb").len();
    let service = lab.service("sip").tcp(PORT, TARGET).apply();
    fetch(lab.outside(), service.wait_for_addresses(4)[0]);
    let before = size();
    self::service(lab);

    let answers_on = |addresses: &[IpAddr], path: &str| {
        annotate(&service, "moorlb.io/forwarding", path);
        wait_for_words(&service, &format!("Forwarding is {path}"));
        for &address in addresses {
            let keeps_client = |answer: Answer| answer.client == lab.outside_addresses().like(address);
            eventually("the entry node has its rules", || ask(entry, address, INSIDE[0]));
            for port in INSIDE {
                let seen = || ask(lab.outside(), address, port).map(keeps_client);
                eventually(&format!("{address} {port} answers by {path}"), || equal(seen(), Ok(path != "nat")));
            }
            assert_eq!(try_fetch(lab.outside(), address, 5061).map(keeps_client), Ok(path != "nat"));
            // These are masqueraded, some of them to a port in the range.
            (0..40).for_each(|_| assert_eq!(ask(entry, address, INSIDE[1]).unwrap().server, "sip-1"));
            OUTSIDE.into_iter().for_each(|port| assert!(ask(lab.outside(), address, port).is_err(), "{port}"));
            assert!(try_fetch(lab.outside(), address, INSIDE[1]).is_err());
        }
    };
    ["direct", "tunnel", "nat"].into_iter().for_each(|path| answers_on(&entry.addresses().both(), path));
    assert_eq!(ask(lab.outside(), far.addresses().v4, INSIDE[2]).unwrap().client, lab.outside_addresses().v4);
    let added = size() - before;
    assert!(added < 2048, "the rules have grown by {added} bytes");

    let on_the_entry = json!([{"l2": {"nodeSelectors": [{"matchLabels": {"kubernetes.io/hostname": entry.name()}}]}}]);
    pool(lab, "lan", json!({"addresses": ["192.0.2.90", "2001:db8::90"], "announce": on_the_entry}));
    annotate(&service, "moorlb.io/pool", "lan");
    let floating = service.wait_for_addresses(2);
    ["direct", "tunnel", "nat"].into_iter().for_each(|path| answers_on(&floating, path));

    service.patch(json!({"spec": {"loadBalancerSourceRanges": ["192.0.2.3/32"]}}));
    eventually("a stranger is barred", || equal(ask(lab.outside(), floating[0], INSIDE[1]), Err(Failure::TimedOut)));
    assert_eq!(ask(lab.client(), floating[0], INSIDE[1]).unwrap().server, "sip-1");
}

pub(crate) fn a_host_process_keeps_its_port_and_edits_keep_the_flows(lab: &Lab) {
    let (entry, address) = (lab.node(0), lab.node(0).addresses().v4);
    let first = pod(lab, "sip-1", lab.node(1));
    let service = service(lab);
    service.wait_for_condition("is direct", |ready| ready.ready && ready.message.contains("Forwarding is direct"));
    eventually("it answers", || ask(lab.outside(), address, INSIDE[1]));
    let call = lab.outside().dial((address, INSIDE[2])).timeout(Duration::from_millis(500)).udp().unwrap();
    assert_eq!(eventually("the call begins", || call.ask()).server, "sip-1");

    // A peer's answer to the node's own datagram is no client's.
    let _resolver = lab.node(1).serve("resolver", 53);
    let lookup = entry.dial((lab.node(1).addresses().v4, 53)).source((address, 12_345)).fetch_udp();
    assert_eq!(lookup.unwrap().server, "resolver");

    let process = Server::new(entry, "process");
    process.listen_udp((Ipv4Addr::UNSPECIFIED, INSIDE[1]));
    let server = |port| ask(lab.outside(), address, port).map(|answer| answer.server);
    eventually("the process has its port", || equal(server(INSIDE[1]), Ok("process".to_owned())));
    wait_for_words(&service, "node1: port UDP/14321 is held by a process");
    assert_eq!([server(INSIDE[0]), server(INSIDE[2])].map(Result::unwrap), ["sip-1"; 2]);
    let rival = lab.service("rival").udp(15_000, TARGET).apply();
    assert!(rival.wait_for_reason("PortConflict").message.contains("UDP/15000 is held by Service default/sip"));

    drop(process);
    annotate(&service, RANGES, "UDP/14000-20001");
    eventually("the range has grown", || equal(server(OUTSIDE[1]), Ok("sip-1".to_owned())));
    eventually("the range has shrunk", || server(INSIDE[0]).is_err());
    assert_eq!(eventually("the call goes on", || call.ask()).client, lab.outside_addresses().v4);
    let _second = pod(lab, "sip-2", entry);
    first.delete();
    eventually("the call leaves a pod that has gone", || {
        equal(call.ask().map(|one| one.server), Ok("sip-2".to_owned()))
    });
    service.delete();
    // In silence: a reply in flight would be masqueraded as the pod's own datagram, which opens the way again.
    let tracked = format!("conntrack -L -p udp --dst-nat --sport {}", call.socket.local_addr().unwrap().port());
    within(BEFORE_A_FLOW_EXPIRES, "its flow is deleted", || {
        lab.nodes().iter().all(|node| node.sh(&tracked).is_empty())
    });
    assert!(call.ask().is_err(), "the call ends with the Service");
}

pub(crate) fn the_edge_opens_them_as_far_as_its_files_allow(lab: &Lab) {
    let _pod = pod(lab, "sip-1", lab.node(0));
    service(lab).wait_until_ready();
    let mut command = lab.client().command("prlimit");
    command.arg("--nofile=1024").arg(lab.binary()).args(["edge", "--listen", "192.0.2.3"]);
    command.env("KUBECONFIG", lab.kubeconfig(Account::Admin));
    let edge = lab.client().spawn("edge", command);
    let _stop = moorlb_lab::Finally(|| edge.kill());
    let address = lab.client_addresses().v4;
    fetch(lab.outside(), address);
    assert_eq!(eventually("TCP answers", || try_fetch(lab.outside(), address, 5061)).server, "sip-1");
    for port in [INSIDE[0], 10_050] {
        assert_eq!(eventually("UDP answers", || ask(lab.outside(), address, port)).server, "sip-1");
    }
    let rest = |line: &str| line.contains("-20000") && line.contains("not open") && line.contains("open files");
    edge.wait_until("names the rest", || edge.log().lines().any(rest));
}
