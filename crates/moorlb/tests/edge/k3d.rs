//! The contract of k3d's proxy container, and what the proxy does on a real network.

use std::fs;
use std::io::Read;
use std::net::{TcpStream, UdpSocket};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use moorlb_lab::{Failure, Lab, Signal, consistently, equal, eventually, tool, within};

use crate::support::*;

pub(crate) fn is_ready_on_start_and_after_every_rewrite_and_leaves_the_file_alone(lab: &Lab) {
    let _servers = [lab.node(0).serve("node1", 6443), lab.node(1).serve("node2", 6443)];
    let (first, second) = (values(&["6443.tcp"], &[NODE1]), values(&["6443.tcp"], &[NODE2]));
    let edge = Edge::with_file(lab, &first, &[], &[]);
    let shell = lab.outside().dial(front(lab, 6443)).tcp().unwrap();
    assert_eq!((&*shell.answer.server, shell.answer.client), ("node1", lab.client_addresses().v4));

    let path = lab.dir().join("values.yaml");
    edge.reloads_after(|| fs::write(&path, &first).unwrap());
    // Docker's archive API removes the file and makes a new one.
    edge.reloads_after(|| fs::remove_file(&path).and_then(|()| fs::write(&path, &second)).unwrap());
    assert_eq!(fetch(lab, 6443).unwrap().server, "node2");
    edge.reloads_after(|| fs::rename(lab.write("next.yaml", &first), &path).unwrap());
    assert_eq!(fetch(lab, 6443).unwrap().server, "node1");
    shell.echo(100_000).unwrap();

    let stamp = || path.symlink_metadata().map(|file| (file.ino(), file.ctime(), file.ctime_nsec())).unwrap();
    let (before, times_ready) = (stamp(), edge.times_ready());
    for signal in [Signal::TERM, Signal::INT, Signal::QUIT] {
        let _open = lab.outside().dial(front(lab, 6443)).tcp().unwrap();
        edge.signal(signal);
        assert!(within(Duration::from_secs(2), "it exits", || edge.exit_status()).success());
        edge.reloads_after(|| edge.start());
    }
    assert_eq!((stamp(), edge.times_ready()), (before, times_ready + 3));
}

pub(crate) fn a_bad_or_half_written_file_keeps_the_last_good_one(lab: &Lab) {
    let _server = lab.node(0).serve("node1", 90);
    let good = values(&["80.tcp", "90.tcp"], &[NODE1]);
    let edge = Edge::with_file(lab, &good, &[], &[]);
    let cut = good[..good.find("  90.tcp").unwrap()].to_owned();
    let bad = [(good.replace("90.tcp", "http"), "line 4: \"http\""), (cut, "line 3: the file seems cut")];
    for (text, complaint) in bad.into_iter().chain([(String::new(), "line 1: there is no `ports`")]) {
        lab.write("values.yaml", text);
        edge.wait_for_log(complaint);
        assert_eq!((fetch(lab, 90).unwrap().server, edge.times_ready()), ("node1".into(), 1));
    }
    edge.reloads_after(|| drop(lab.write("values.yaml", values(&["80.tcp"], &[NODE1]))));
    assert_eq!(fetch(lab, 90), Err(Failure::Refused));
}

pub(crate) fn a_bad_file_at_start_ends_it_with_the_line(lab: &Lab) {
    let run =
        |text: &str, args| lab.client().run(Edge::command(lab, &[], args).arg("--config").arg(lab.write("v", text)));
    for args in [&[][..], &["--check"]] {
        let output = run("ports:\n  80.tcp: [a]\n  0.tcp: [a]\n", args);
        assert!(!output.success() && output.stderr.contains("line 3: \"0.tcp\""), "{output:?}");
    }
    let output = run("\u{feff}ports: # mine\r\n  53.UDP: [a, b]\r\n", &["--check"]);
    assert!(output.success() && output.stdout.contains("UDP/53: a, b"), "{output:?}");
}

/// Gives the edge a hosts file of its own, and a name server on its namespace's loopback.
fn with_hosts(lab: &Lab, hosts: &str, values: &str) -> Edge {
    let files = [lab.write("hosts", hosts), lab.write("resolv.conf", "nameserver 127.0.0.1\noptions timeout:30\n")];
    let [hosts, resolver] = files.each_ref().map(|path| path.to_str().unwrap());
    let script = r#"mount --bind "$1" /etc/hosts; mount --bind "$2" /etc/resolv.conf; shift 2; exec "$@""#;
    Edge::with_file(lab, values, &["unshare", "--mount", "sh", "-ec", script, "sh", hosts, resolver], &[])
}

pub(crate) fn names_are_followed_and_fail_alone(lab: &Lab) {
    let _servers = [lab.node(0).serve("node1", 80), lab.node(1).serve("node2", 80)];
    let edge = with_hosts(lab, &format!("{NODE1} server-0\n"), &values(&["80.tcp"], &["server-1", "server-0"]));
    edge.wait_for_log("host not found in upstream \"server-1\"");
    let servers = || [(); 2].map(|()| fetch(lab, 80).map(|answer| answer.server).unwrap_or_default());
    assert_eq!(servers(), ["node1", "node1"]);
    lab.write("hosts", format!("{NODE2} server-0\n"));
    eventually("the name's new address is used", || equal(servers(), ["node2", "node2"]));
    lab.write("hosts", format!("{NODE1} server-1\n"));
    eventually("one name has come and the other gone", || equal(servers(), ["node1", "node1"]));
    assert_eq!(edge.times_ready(), 1);
}

pub(crate) fn a_silent_resolver_delays_neither_readiness_nor_exit(lab: &Lab) {
    let _silent = lab.client().enter(|| UdpSocket::bind("127.0.0.1:53")).unwrap();
    let _server = lab.node(0).serve("node1", 80);
    let edge = with_hosts(lab, &format!("{NODE1} server-0\n"), &values(&["80.tcp"], &["server-0"]));
    edge.reloads_after(|| drop(lab.write("values.yaml", values(&["80.tcp"], &["slow", "server-0"]))));
    assert_eq!(fetch(lab, 80).unwrap().server, "node1");
    edge.signal(Signal::TERM);
    within(Duration::from_secs(2), "it exits", || edge.exit_status());
}

pub(crate) fn serves_the_whole_node_port_range_and_both_protocols_on_one_port(lab: &Lab) {
    let probed = [30_000, 31_234, 32_767];
    let _servers = probed.map(|port| lab.node(1).serve("node2", port));
    let ports: Vec<_> = (30_000..=32_767).flat_map(|port| [format!("{port}.tcp"), format!("{port}.udp")]).collect();
    let ports: Vec<_> = ports.iter().map(String::as_str).collect();
    // The usual soft limit, which the edge must raise by itself.
    let edge = Edge::with_file(lab, &values(&ports, &[NODE1, NODE2]), &["prlimit", "--nofile=1024:8192"], &[]);
    for port in probed {
        assert_eq!(fetch(lab, port).unwrap().server, "node2");
        assert_eq!(lab.outside().fetch_udp(front(lab, port)).unwrap().server, "node2");
    }
    assert!(edge.log().contains("0.0.0.0:30000-32767") && edge.log().lines().count() < 30, "{}", edge.log_tail(40));
}

pub(crate) fn settings_limit_connections_and_idleness(lab: &Lab) {
    let _server = lab.node(0).serve("node1", 22);
    let edge = Edge::with_file(lab, &values(&["22.tcp"], &[NODE1]).replace("1024", "2"), &[], &[]);
    let shells = [(); 4].map(|()| lab.outside().dial(front(lab, 22)).timeout(Duration::from_secs(30)).tcp().unwrap());
    assert_eq!(fetch(lab, 22), Err(Failure::Reset));
    edge.wait_for_log("the connection limit is reached");
    let timers = || lab.client().sh("ss -Htno state established").matches("keepalive").count();
    eventually("both sides of each have a keepalive timer", || equal(timers(), 8));

    let limited = values(&["22.tcp"], &[NODE1]) + "  defaultProxyTimeout: 1\n";
    edge.reloads_after(|| drop(lab.write("values.yaml", limited)));
    let mut doomed = lab.outside().dial(front(lab, 22)).timeout(Duration::from_secs(30)).tcp().unwrap();
    assert_eq!(doomed.stream.read_to_end(&mut Vec::new()).unwrap(), 0);
    shells.iter().for_each(|shell| shell.echo(10).unwrap());
}

pub(crate) fn wildcard_listeners_answer_from_the_address_asked_in_both_families(lab: &Lab) {
    let _server = lab.node(0).serve("node1", 53);
    lab.client().ip("address add 192.0.2.9/24 dev eth0\naddress add 2001:db8::1:9/64 dev eth0 nodad");
    // The edge's own address among the backends must not make a loop.
    let file = values(&["53.tcp", "53.udp"], &["192.0.2.9", "2001:db8::1:9", "2001:db8::1:11"]);
    let edge = Edge::with_file(lab, &file, &[], &["--listen", "0.0.0.0,::"]);
    edge.wait_for_log("192.0.2.9:53 is the edge itself");
    let added = ["192.0.2.9", "2001:db8::1:9"].map(|address| address.parse().unwrap());
    for address in lab.client_addresses().both().into_iter().chain(added) {
        let dial = lab.outside().dial((address, 53)).timeout(Duration::from_secs(10));
        let flow = dial.udp().unwrap();
        for answer in [dial.fetch_tcp(), dial.fetch_tcp(), flow.ask(), flow.echo(5000)] {
            assert_eq!(answer.unwrap().server, "node1", "at {address}");
        }
    }
    lab.client().ip("address del 192.0.2.9/24 dev eth0\naddress del 2001:db8::1:9/64 dev eth0");
}

pub(crate) fn nginx_accepts_the_proxy_header_and_logs_the_client(lab: &Lab) {
    let config = "daemon off; master_process off; pid nginx.pid; events {}
        http {
            log_format client 'client $proxy_protocol_addr $proxy_protocol_port asked $proxy_protocol_server_addr';
            access_log /dev/stdout client;
            server { listen 80 proxy_protocol; return 204; }
        }";
    let mut command = lab.node(0).command(tool("nginx"));
    command.args(["-e", "stderr", "-p"]).arg(lab.dir()).arg("-c").arg(lab.write("nginx.conf", config));
    let nginx = lab.node(0).spawn("nginx", command);
    nginx.wait_until("listens", || lab.node(0).enter(|| TcpStream::connect("127.0.0.1:80")).is_ok());
    for version in ["v1", "v2"] {
        let args = ["--proxy-protocol", version, "--listen", "0.0.0.0", "--listen", "::"];
        let _edge = Edge::with_file(lab, &values(&["80.tcp"], &[NODE1]), &[], &args);
        for address in lab.client_addresses().both() {
            let mut stream = lab.outside().enter(|| TcpStream::connect((address, 80))).unwrap();
            assert!(http_get(&mut stream, "/").starts_with("HTTP/1.1 204"));
            let client = stream.local_addr().unwrap();
            nginx.wait_for_log(&format!("client {} {} asked {address}\n", client.ip(), client.port()));
        }
    }
    nginx.kill();
}

pub(crate) fn a_stop_can_wait_for_connections(lab: &Lab) {
    let _server = lab.node(0).serve("node1", 80);
    let edge =
        Edge::with_file(lab, &values(&["80.tcp"], &[NODE1]), &[], &["--drain", "600", "--metrics-address", METRICS]);
    assert!(page(lab, "/readyz").contains(" 200 "));
    let open = lab.outside().dial(front(lab, 80)).tcp().unwrap();
    edge.signal(Signal::TERM);
    eventually("the port closes", || equal(fetch(lab, 80), Err(Failure::Refused)));
    consistently(Duration::from_millis(300), "the connection goes on", || open.echo(1000));
    assert!(page(lab, "/readyz").contains(" 503 "));
    drop(open);
    assert!(edge.wait().success());
}
