//! The lab of the scale benchmark. node1 and node2 have agents and the pods, node3 has only an agent, and node4 only
//! kube-proxy.

use std::cell::Cell;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::thread;
use std::time::Duration;

use moorlb_lab::{Daemon, KubeProxy, Lab, Pod, Service, Value, json};

use super::simulated::Simulated;
use crate::{Options, kube_proxy};

pub(super) const PORT: u16 = 80;
const POD_PORT: u16 = 8080;
const POOL: &str = "10.200.0.0/16";
const WRITERS: usize = 8;
/// The loaded API server is slow, and kube-proxy slower.
pub(super) const PATIENCE: Duration = Duration::from_secs(900);

pub(super) struct Cluster {
    _simulated: Simulated,
    pub(super) pods: Vec<Pod>,
    pub(super) proxy: Daemon,
    pub(super) services: Cell<usize>,
    pub(super) lab: Lab,
}

impl Cluster {
    /// It starts with one Service, number 0, whose endpoints the benchmark changes.
    pub(super) fn start(options: &Options, nodes: usize) -> Self {
        let lab = Lab::builder(&options.moorlb).nodes(4).start();
        lab.start_controller(&[]);
        // As installed, with metrics.
        (0..3).for_each(|node| drop(lab.start_agent(lab.node(node), &["--metrics-address", "127.0.0.1:7474"])));
        let real = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": ["node1", "node2", "node3"]});
        lab.api().apply_value(&json!({
            "apiVersion": "moorlb.io/v1beta1", "kind": "AddressPool", "metadata": {"name": "crowd"},
            "spec": {"addresses": [POOL], "nodeSelectors": [{"matchExpressions": [real]}]},
        }));
        lab.client().ip(&format!("route add {POOL} dev eth0"));
        let pod = |index: usize| lab.pod(&format!("pod-{index}"), "any", lab.node(index % 2)).port(POD_PORT).start();
        let pods = (0..4).map(pod).collect();
        let proxy = kube_proxy::start(&lab, 3, KubeProxy::Iptables);
        let cluster = Self { _simulated: Simulated::start(&lab, nodes - 4), pods, proxy, services: 0.into(), lab };
        cluster.create_slices(1);
        cluster.create_services(1);
        cluster.service(0).wait_until_ready();
        cluster
    }

    pub(super) fn service(&self, number: usize) -> Service {
        self.lab.service(&name(number)).existing()
    }

    pub(super) fn frontend(&self, number: usize) -> SocketAddr {
        (self.service(number).addresses()[0], PORT).into()
    }

    /// kube-proxy leaves the load balancer's address alone, so it is measured on the ClusterIP.
    pub(super) fn cluster_ip(&self, number: usize) -> SocketAddr {
        let address = self.service(number).get()["spec"]["clusterIP"].as_str().and_then(|ip| ip.parse::<IpAddr>().ok());
        (address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), PORT).into()
    }

    pub(super) fn create_slices(&self, up_to: usize) {
        let slice = |number| {
            json!({
                "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
                "metadata": {"name": name(number), "namespace": "default", "labels": {"kubernetes.io/service-name": name(number)}},
                "ports": [{"name": "tcp-80", "port": POD_PORT}],
                "endpoints": endpoints(&self.pods),
            })
        };
        self.create((self.services.get()..up_to).map(slice).collect());
    }

    pub(super) fn create_services(&self, up_to: usize) {
        let service = |number| {
            let spec = json!({"selector": null, "allocateLoadBalancerNodePorts": false});
            self.lab.service(&name(number)).family("IPv4").tcp(PORT, POD_PORT).spec(spec).object().clone()
        };
        self.create((self.services.replace(up_to)..up_to).map(service).collect());
    }

    /// Makes `pod` the only endpoint of Service 0.
    pub(super) fn point_at(&self, pod: &Pod) {
        self.lab.api().patch("EndpointSlice", &name(0), json!({"endpoints": endpoints(std::slice::from_ref(pod))}));
    }

    fn create(&self, objects: Vec<Value>) {
        let api = self.lab.api();
        thread::scope(|scope| {
            for share in objects.chunks(objects.len().div_ceil(WRITERS)) {
                scope.spawn(|| share.iter().for_each(|object| drop(api.create(object))));
            }
        });
    }
}

fn name(number: usize) -> String {
    format!("service-{number}")
}

fn endpoints(pods: &[Pod]) -> Value {
    pods.iter().map(|pod| json!({"addresses": [pod.addresses().v4], "nodeName": pod.node().name()})).collect()
}
