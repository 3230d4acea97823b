//! Services, pools and pods that come, change and go.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::faults::NODES;
use super::{POD_PORT, Scene};
use crate::{Lab, Pod, Service, Value, json};

const SERVICES: u16 = 8;
/// The lab never reuses a pod's address, and a node has 253.
const MOST_PODS: usize = 200;

/// By number, each with its port.
type Services = BTreeMap<u16, (Service, u16)>;

pub(super) struct Churn<'a> {
    lab: &'a Lab,
    services: Services,
    pods: Vec<Pod>,
    pods_started: usize,
    pool: &'static str,
    /// `None` in an upgrade: the last release refuses connections while a pod changes its readiness.
    wavering: Option<&'a Pod>,
    /// The Services and the pool that etcd is going to return to. Pods do not change meanwhile.
    backup: Option<(Services, &'static str)>,
}

/// The higher `cut`, the more of its first addresses the pool lacks.
pub(super) fn pool(name: &str, cut: u8) -> Value {
    let addresses = [format!("192.0.2.{}-192.0.2.100", 64 + cut), format!("2001:db8::{:x}-2001:db8::ff", 1 + cut)];
    json!({"apiVersion": "moorlb.io/v1beta1", "kind": "AddressPool", "metadata": {"name": name}, "spec": {"addresses": addresses}})
}

impl<'a> Churn<'a> {
    pub(super) fn new(Scene { lab, wavering, .. }: &'a Scene, is_upgrade: bool) -> Self {
        let wavering = (!is_upgrade).then_some(wavering);
        Self { lab, services: Services::new(), pods: Vec::new(), pods_started: 0, pool: "lan", wavering, backup: None }
    }

    pub(super) fn note_backup(&mut self) {
        self.backup = Some((self.services.clone(), self.pool));
    }

    pub(super) fn rewind(&mut self) {
        if let Some(backup) = self.backup.take() {
            (self.services, self.pool) = backup;
        }
    }

    /// Leaves the cluster as it found it.
    pub(super) fn clear(&mut self) {
        self.services.values().for_each(|(service, _)| service.delete());
        self.pods.iter().for_each(Pod::delete);
        self.replace_pool("lan", 0);
    }

    /// Makes one change and says which.
    pub(super) fn step(&mut self, seed: u64) -> String {
        let random = &mut StdRng::seed_from_u64(seed);
        let number = random.random_range(0..SERVICES);
        match random.random_range(0..10) {
            0..=3 => self.apply_service(number, random),
            4 | 5 => {
                self.services.remove(&number).inspect(|(service, _)| service.delete());
                format!("delete churn-{number}")
            }
            6 => self.edit_pool(random),
            _ if self.backup.is_some() => self.apply_service(number, random),
            7 => match self.wavering {
                Some(pod) => {
                    let ready = random.random();
                    pod.set_ready(ready);
                    format!("pod wavering ready: {ready}")
                }
                None => self.change_pod(random),
            },
            _ => self.change_pod(random),
        }
    }

    /// The even ones fight over two ports on the nodes; the odd ones take pool addresses.
    fn apply_service(&mut self, number: u16, random: &mut StdRng) -> String {
        let port = random.random_range(9100..9102);
        let mut service =
            self.lab.service(&format!("churn-{number}")).app("web").tcp(port, POD_PORT).udp(port, POD_PORT);
        service = service.annotate("moorlb.io/forwarding", if random.random() { "auto" } else { "nat" });
        if number.is_multiple_of(2) {
            service = service.annotate("moorlb.io/pool", "nodes");
        }
        self.services.insert(number, (service.apply(), port));
        format!("apply churn-{number} on port {port}")
    }

    fn edit_pool(&mut self, random: &mut StdRng) -> String {
        let (name, cut) = (if random.random() { "lan" } else { "renamed" }, random.random_range(0..8));
        self.replace_pool(name, cut);
        format!("pool {name} without its first {cut} addresses")
    }

    /// A renamed pool is created before the old one goes, so the two overlap for a moment.
    fn replace_pool(&mut self, name: &'static str, cut: u8) {
        self.lab.api().apply_value(&pool(name, cut));
        if name != self.pool {
            self.lab.api().delete("AddressPool", std::mem::replace(&mut self.pool, name));
        }
    }

    fn change_pod(&mut self, random: &mut StdRng) -> String {
        if self.pods.len() < 3 && self.pods_started < MOST_PODS {
            self.pods_started += 1;
            let name = format!("web-{:08x}", random.random::<u32>());
            let node = self.lab.node(random.random_range(0..NODES));
            self.pods.push(self.lab.pod(&name, "web", node).port(POD_PORT).start());
            return format!("start pod {name} on {}", node.name());
        }
        let index = random.random_range(0..self.pods.len());
        let name = self.pods[index].name().to_owned();
        if self.pods_started < MOST_PODS && random.random() {
            self.pods.swap_remove(index).delete();
            return format!("delete pod {name}");
        }
        let ready = random.random();
        self.pods[index].set_ready(ready);
        format!("pod {name} ready: {ready}")
    }

    /// The Services that remain, each with its port.
    pub(super) fn services(&self) -> Vec<(Service, u16)> {
        self.services.values().cloned().collect()
    }
}
