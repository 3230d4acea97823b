//! Pods that hold ports on their node.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use k8s_openapi::api::core::v1 as core;
use moorlb_compat::{self as compat, servicelb};
use moorlb_net::Listener;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostPortPod {
    pub node: String,
    pub ports: Vec<Listener>,
}

impl HostPortPod {
    /// `None` for a pod that holds no port: it has none, is on no node, has finished, or is ServiceLB's leftover.
    pub fn of(pod: core::Pod) -> Option<Self> {
        let phase = pod.status.and_then(|status| status.phase);
        let leftover = pod.metadata.labels.is_some_and(|labels| compat::first(&labels, servicelb::OWNER).is_some());
        if leftover || matches!(phase.as_deref(), Some("Succeeded" | "Failed")) {
            return None;
        }
        let spec = pod.spec?;
        let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
        let ports: Vec<_> =
            containers.flat_map(|container| container.ports.iter().flatten()).flat_map(listeners).collect();
        (!ports.is_empty()).then_some(Self { node: spec.node_name?, ports })
    }
}

fn listeners(declared: &core::ContainerPort) -> Vec<Listener> {
    let Some(port) = super::port(declared.protocol.as_deref(), declared.host_port.unwrap_or(0)) else {
        return Vec::new();
    };
    let addresses = match declared.host_ip.as_ref().and_then(|address| address.parse::<IpAddr>().ok()) {
        Some(address) => vec![address],
        None => vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()],
    };
    addresses.into_iter().map(|address| Listener { port, address }).collect()
}
