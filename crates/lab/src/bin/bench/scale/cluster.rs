//! The lab of the scale benchmark. node1 and node2 have agents and the pods, node3 has only an agent, and node4 only
//! kube-proxy.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use moorlb_lab::{Daemon, KubeProxy, Lab, Service};

use super::simulated::Simulated;
use crate::services::Services;
use crate::{Options, kube_proxy};

pub(super) const PORT: u16 = 80;

pub(super) struct Cluster {
    _simulated: Simulated,
    pub(super) services: Services,
    pub(super) proxy: Daemon,
    pub(super) lab: Lab,
}

impl Cluster {
    /// It starts with one Service, number 0, whose endpoints the benchmark changes.
    pub(super) fn start(options: &Options, nodes: usize) -> Self {
        let lab = Lab::builder(&options.moorlb).nodes(4).start();
        lab.start_controller(&[]);
        // As installed, with metrics.
        (0..3).for_each(|node| drop(lab.start_agent(lab.node(node), &["--metrics-address", "127.0.0.1:7474"])));
        let proxy = kube_proxy::start(&lab, 3, KubeProxy::Iptables);
        let simulated = Simulated::start(&lab, nodes - 4);
        let services = Services::start(&lab, |_| PORT);
        Self { _simulated: simulated, services, proxy, lab }
    }

    pub(super) fn service(&self, number: usize) -> Service {
        self.services.get(&self.lab, number)
    }

    pub(super) fn frontend(&self, number: usize) -> SocketAddr {
        self.services.frontend(&self.lab, number)
    }

    /// kube-proxy leaves the load balancer's address alone, so it is measured on the ClusterIP.
    pub(super) fn cluster_ip(&self, number: usize) -> SocketAddr {
        let address = self.service(number).get()["spec"]["clusterIP"].as_str().and_then(|ip| ip.parse::<IpAddr>().ok());
        (address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), PORT).into()
    }
}
