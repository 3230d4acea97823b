//! The lab itself: its cluster works without MoorLB, and it leaves nothing behind.

use std::io::{BufRead, BufReader};
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use moorlb_lab::{Failure, KubeProxy, Lab, PodNetwork, Signal, equal, eventually};
use rustix::process::{Pid, kill_process_group};

const NO_BINARY: &str = "moorlb-is-not-needed";
/// Makes `an_interrupted_or_killed_owner_leaves_nothing` play the owner.
const OWNER: &str = "LAB_TEST_OWNER";

#[test]
fn kube_proxy_carries_traffic_over_the_overlay_and_across_subnets() {
    let lab = Lab::builder(NO_BINARY).nodes(1).remote_nodes(1);
    let lab = lab.pod_network(PodNetwork::Overlay).kube_proxy(KubeProxy::Iptables).start();
    let web = lab.pod("web-1", "web", lab.node(0)).port(9011).start();
    let caller = lab.pod("caller", "caller", lab.node(1)).start();
    let service = lab.service("web").tcp(80, 9011).udp(80, 9011).apply().get();

    let node_port = service["spec"]["ports"][0]["nodePort"].as_u64().unwrap() as u16;
    let cluster_ips: Vec<IpAddr> = serde_json::from_value(service["spec"]["clusterIPs"].clone()).unwrap();
    assert_eq!(cluster_ips.len(), 2);
    for &ip in &cluster_ips {
        let connection = eventually("the ClusterIP answers", || caller.dial((ip, 80)).tcp());
        assert_eq!(
            (connection.answer.server.as_str(), connection.answer.client),
            ("web-1", caller.addresses().like(ip))
        );
        assert_eq!(connection.echo(200_000), Ok(()));
        eventually("UDP answers", || caller.fetch_udp((ip, 80)));
        eventually("the NodePort answers", || lab.outside().fetch_tcp((lab.node(1).addresses().like(ip), node_port)));
    }

    web.delete();
    eventually("it is refused", || equal(caller.fetch_tcp((cluster_ips[0], 80)), Err(Failure::Refused)));
}

#[test]
fn cables_can_be_cut_silenced_and_restored() {
    let lab = Lab::builder(NO_BINARY).nodes(1).without_kubernetes().start();
    let (node, link) = (lab.node(0), lab.node(0).link());
    let _server = node.serve("host", 7);
    for ip in node.addresses().both() {
        assert_eq!(lab.outside().fetch_udp((ip, 7)).unwrap().client, lab.outside_addresses().like(ip));
        assert_eq!(lab.client().fetch_tcp((ip, 8)), Err(Failure::Refused));
        for (break_it, carrier) in [(moorlb_lab::Link::cut as fn(&_), false), (moorlb_lab::Link::silence, true)] {
            break_it(link);
            assert_eq!(node.ip("link show eth0").contains("LOWER_UP"), carrier);
            assert!(lab.client().dial((ip, 7)).timeout(Duration::from_millis(100)).fetch_tcp().is_err());
            link.restore();
            eventually("the node answers again", || lab.client().fetch_tcp((ip, 7)));
        }
    }
}

#[test]
fn dropping_a_lab_leaves_nothing_and_spares_its_neighbour() {
    let (lab, neighbour) = (Traces::start_lab(), Traces::start_lab());
    drop(lab.0);
    eventually("the lab is gone", || equal(lab.1.remaining(), [""; 0]));
    assert_eq!(neighbour.1.remaining(), ["directory", "namespace", "mount", "process"]);
}

#[test]
fn an_interrupted_or_killed_owner_leaves_nothing() {
    if env::var_os(OWNER).is_some() {
        let (_lab, traces) = Traces::start_lab();
        println!("\nlab {} {}", traces.dir.display(), traces.pid);
        return drop(std::io::stdin().read_line(&mut String::new()));
    }
    for signal in [Signal::INT, Signal::KILL] {
        let (mut owner, traces) = start_owner();
        assert_eq!(traces.remaining(), ["directory", "namespace", "mount", "process"]);
        kill_process_group(Pid::from_child(&owner), signal).unwrap();
        owner.wait().unwrap();
        eventually("the lab is gone", || equal(traces.remaining(), [""; 0]));
    }
}

#[test]
fn the_next_lab_removes_one_whose_guardian_was_killed_too() {
    let (mut owner, traces) = start_owner();
    kill_process_group(guardian_of(&owner), Signal::KILL).unwrap();
    owner.kill().unwrap();
    owner.wait().unwrap();

    eventually("the lab is gone", || {
        Lab::builder(NO_BINARY).nodes(0).without_kubernetes().start();
        equal(traces.remaining(), [""; 0])
    });
}

/// The guardian is its owner's only child.
fn guardian_of(owner: &Child) -> Pid {
    let parent = format!("\nPPid:\t{}\n", owner.id());
    let mut processes = fs::read_dir("/proc").expect("a list of processes").flatten();
    let child = processes.find(|p| fs::read_to_string(p.path().join("status")).is_ok_and(|s| s.contains(&parent)));
    child.and_then(|child| Pid::from_raw(child.file_name().to_str()?.parse().ok()?)).expect("a guardian")
}

fn start_owner() -> (Child, Traces) {
    let mut command = Command::new(env::current_exe().expect("the test's path"));
    command.args(["an_interrupted_or_killed_owner_leaves_nothing", "--nocapture"]).env(OWNER, "1");
    let mut owner = command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).spawn().expect("an owner");
    let mut lines = BufReader::new(owner.stdout.as_mut().expect("a pipe")).lines().map_while(Result::ok);
    let traces = lines.find_map(|line| {
        let (dir, pid) = line.strip_prefix("lab ")?.split_once(' ')?;
        Some(Traces { dir: dir.into(), pid: pid.parse().ok()? })
    });
    (owner, traces.expect("the owner starts a lab"))
}

/// One of each thing that a lab could leave behind.
struct Traces {
    dir: PathBuf,
    pid: u32,
}

impl Traces {
    fn start_lab() -> (Lab, Self) {
        let lab = Lab::builder(NO_BINARY).nodes(1).without_kubernetes().start();
        let state = lab.node(0).state_dir().display();
        // The process detaches itself, so only its namespace ties it to the lab.
        let script = format!("mkdir {state}; mount -t tmpfs lab {state}; setsid sleep 600 >/dev/null 2>&1 & echo $!");
        let pid = lab.node(0).sh(&script).trim().parse().expect("a process id");
        let traces = Self { dir: lab.dir().to_owned(), pid };
        (lab, traces)
    }

    fn remaining(&self) -> Vec<&'static str> {
        let id = self.dir.file_name().expect("a name").to_string_lossy();
        let mut namespaces = fs::read_dir("/run/netns").expect("a list of namespaces").flatten();
        let checks = [
            ("directory", self.dir.exists()),
            ("namespace", namespaces.any(|entry| entry.file_name().to_string_lossy().starts_with(&*id))),
            ("mount", fs::read_to_string("/proc/mounts").expect("mounts").contains(&*self.dir.to_string_lossy())),
            // A zombie has no namespace.
            ("process", Path::new(&format!("/proc/{}/ns/net", self.pid)).exists()),
        ];
        checks.into_iter().filter_map(|(what, remains)| remains.then_some(what)).collect()
    }
}
