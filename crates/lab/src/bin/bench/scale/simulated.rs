//! Nodes that exist only in the API: a Node, a NodeReport, and a Lease that is renewed as an agent would.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use moorlb_lab::{Lab, Value, json};

const RENEW: Duration = Duration::from_secs(8);
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/moorlb-system/leases";
const RENEWERS: usize = 4;

pub(super) struct Simulated(Vec<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Simulated {
    pub(super) fn start(lab: &Lab, count: usize) -> Self {
        let version = moorlb_lab::eventually("an agent reports", || {
            lab.api().get("NodeReport", "node1")["status"]["version"].as_str().map(str::to_owned)
        });
        let names: Vec<_> = (0..count).map(|number| format!("simulated-{number}")).collect();
        for (number, name) in names.iter().enumerate() {
            objects(name, number, &names, &version).iter().for_each(|object| drop(lab.api().create(object)));
        }
        let renewers = names.chunks(count.div_ceil(RENEWERS)).map(|names| {
            let (api, names, (stop, stopped)) = (lab.api().clone(), names.to_vec(), mpsc::channel());
            let renew = move || {
                let start = Instant::now();
                let interval = RENEW / names.len() as u32;
                for (turn, name) in (1..).zip(names.iter().cycle()) {
                    let name = format!("moorlb-agent-{name}");
                    let lease = json!({"metadata": {"name": name}, "spec": {"leaseTransitions": turn}});
                    if api.request("PATCH", &format!("{LEASES}/{name}"), Some(&lease)).is_err() {
                        api.request("POST", LEASES, Some(&lease)).ok();
                    }
                    if stopped.recv_timeout((interval * turn).saturating_sub(start.elapsed()))
                        != Err(RecvTimeoutError::Timeout)
                    {
                        return;
                    }
                }
            };
            (stop, thread::spawn(renew))
        });
        Self(renewers.collect())
    }
}

impl Drop for Simulated {
    fn drop(&mut self) {
        for (stop, renewer) in self.0.drain(..) {
            drop(stop);
            renewer.join().ok();
        }
    }
}

/// They share a subnet of their own, which the lab's router does not have, and each has probed all the others.
fn objects(name: &str, number: usize, all: &[String], version: &str) -> [Value; 2] {
    let (high, low) = (number / 250, number % 250 + 1);
    let link = json!({"name": "eth0", "mac": format!("02:00:00:09:{high:02x}:{low:02x}"), "up": true, "primary": true, "subnets": ["10.100.0.0/16"]});
    let others: Vec<_> = all.iter().filter(|other| *other != name).collect();
    let addresses = [format!("10.100.{high}.{low}/16")];
    let uplink = json!({"name": "eth0", "mac": link["mac"], "addresses": addresses, "ipv4": {"direct": others}});
    let listeners = [22, 10250, 10256].map(|port| json!({"protocol": "TCP", "port": port, "address": "0.0.0.0"}));
    [
        json!({
            "apiVersion": "v1", "kind": "Node",
            "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}},
            "status": {"addresses": [{"type": "InternalIP", "address": format!("10.100.{high}.{low}")}]},
        }),
        json!({
            "apiVersion": "moorlb.io/v1beta1", "kind": "NodeReport", "metadata": {"name": name}, "spec": {},
            "status": {"version": version, "listeners": listeners, "l2": {"links": [link]}, "steer": {"links": [uplink]}},
        }),
    ]
}
