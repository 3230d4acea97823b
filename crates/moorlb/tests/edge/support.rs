//! Starting an edge, and looking at it.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use moorlb_lab::{Answer, Daemon, Failure, Lab, Value, eventually, json};

pub(crate) const READY: &str = "start worker processes";
pub(crate) const NODE1: &str = "192.0.2.11";
pub(crate) const NODE2: &str = "192.0.2.12";
pub(crate) const METRICS: &str = "127.0.0.1:9400";

/// A running edge, which ends with its case.
pub(crate) struct Edge(Daemon);

impl Edge {
    pub(crate) fn command(lab: &Lab, wrapper: &[&str], args: &[&str]) -> Command {
        let mut words = wrapper.iter().map(Path::new).chain([lab.binary()]);
        let mut command = lab.client().command(words.next().unwrap());
        command.args(words).args(["edge", "--threads", "2"]).args(args);
        command
    }

    pub(crate) fn spawn(lab: &Lab, command: Command) -> Self {
        let edge = Self(lab.client().spawn("edge", command));
        edge.wait_for_log(READY);
        edge
    }

    /// Serves `values.yaml` in the lab's directory.
    pub(crate) fn with_file(lab: &Lab, values: &str, wrapper: &[&str], args: &[&str]) -> Self {
        let mut command = Self::command(lab, wrapper, args);
        command.arg("--config").arg(lab.write("values.yaml", values));
        Self::spawn(lab, command)
    }

    /// Follows the cluster with the edge's own role.
    pub(crate) fn following(lab: &Lab, args: &[&str]) -> Self {
        let mut command = Self::command(lab, &[], args);
        command.arg("--kubeconfig").arg(kubeconfig(lab));
        Self::spawn(lab, command)
    }

    pub(crate) fn times_ready(&self) -> usize {
        self.log().matches(READY).count()
    }

    /// Makes a change, and waits for the ready line for as long as k3d does.
    #[track_caller]
    pub(crate) fn reloads_after(&self, change: impl FnOnce()) {
        let before = self.times_ready();
        change();
        moorlb_lab::within(Duration::from_secs(5), "the ready line comes again", || self.times_ready() > before);
    }
}

impl Deref for Edge {
    type Target = Daemon;

    fn deref(&self) -> &Daemon {
        &self.0
    }
}

impl Drop for Edge {
    fn drop(&mut self) {
        self.0.kill();
    }
}

/// The lab's own accounts would install the CRDs, which the edge must do without.
pub(crate) fn kubeconfig(lab: &Lab) -> PathBuf {
    let path = "/api/v1/namespaces/moorlb-system/serviceaccounts/moorlb-edge/token";
    let reply = lab.api().request("POST", path, Some(&json!({"spec": {}}))).unwrap();
    let mut config: Value = serde_json::from_slice(&std::fs::read(lab.admin_kubeconfig()).unwrap()).unwrap();
    config["users"][0]["user"] = json!({"token": reply["status"]["token"]});
    lab.write("edge.kubeconfig", config.to_string())
}

/// A file as k3d writes it, with every port leading to `backends`.
pub(crate) fn values(ports: &[&str], backends: &[&str]) -> String {
    let list: String = backends.iter().map(|backend| format!("  - {backend}\n")).collect();
    let ports: String = ports.iter().map(|port| format!("  {port}:\n{list}")).collect();
    format!("ports:\n{ports}settings:\n  workerConnections: 1024\n")
}

pub(crate) fn front(lab: &Lab, port: u16) -> SocketAddr {
    (lab.client_addresses().v4, port).into()
}

pub(crate) fn fetch(lab: &Lab, port: u16) -> Result<Answer, Failure> {
    lab.outside().dial(front(lab, port)).timeout(Duration::from_secs(10)).fetch_tcp()
}

#[track_caller]
pub(crate) fn wait_for_server(lab: &Lab, port: u16, name: &str) {
    eventually(&format!("{name} answers on {port}"), || {
        moorlb_lab::equal(fetch(lab, port).map(|answer| answer.server), Ok(name.to_owned()))
    });
}

pub(crate) fn http_get(stream: &mut TcpStream, path: &str) -> String {
    let mut response = String::new();
    stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
    stream.read_to_string(&mut response).unwrap();
    response
}

pub(crate) fn page(lab: &Lab, path: &str) -> String {
    http_get(&mut eventually("metrics are served", || lab.client().enter(|| TcpStream::connect(METRICS))), path)
}

fn samples(lab: &Lab, name: &str) -> Vec<String> {
    let (text, prefix) = (page(lab, "/metrics"), format!("moorlb_edge_{name}{{"));
    text.lines().filter_map(|line| line.strip_prefix(&prefix)).map(str::to_owned).collect()
}

/// The sum of the samples of one metric whose labels contain `label`.
#[track_caller]
pub(crate) fn metric(lab: &Lab, name: &str, label: &str) -> u64 {
    let samples = samples(lab, name).into_iter().filter(|sample| sample.contains(label));
    let values = samples.map(|sample| sample.rsplit(' ').next().unwrap().parse::<u64>().unwrap());
    values.reduce(|a, b| a + b).expect("the metric has such a sample")
}

/// The address of each backend, without its port.
pub(crate) fn backends(lab: &Lab) -> Vec<String> {
    let address = |sample: &String| sample.split('"').nth(1).unwrap().rsplit_once(':').unwrap().0.to_owned();
    samples(lab, "backend_up").iter().map(address).collect()
}
