//! EndpointSlices.

use std::net::IpAddr;

use k8s_openapi::api::discovery::v1 as discovery;
use moorlb_api::names::SERVICE_NAME_LABEL;
use moorlb_net::Port;
use serde::{Deserialize, Serialize};

use super::Key;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slice {
    pub service: Key,
    /// The name of a Service port, and the number that these endpoints have for it.
    pub ports: Vec<(String, Port)>,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: IpAddr,
    pub node: Option<Box<str>>,
    pub pod: Option<Box<str>>,
    pub ready: bool,
    /// Terminating but still serving: used only when no endpoint is ready.
    pub draining: bool,
}

impl Slice {
    /// `None` for a slice that belongs to no Service, or lists names instead of addresses.
    pub fn of(slice: discovery::EndpointSlice) -> Option<Self> {
        let service = slice.metadata.labels.as_ref()?.get(SERVICE_NAME_LABEL)?;
        let ports = slice.ports.into_iter().flatten().filter_map(|port| {
            Some((port.name.unwrap_or_default(), super::port(port.protocol.as_deref(), port.port?)?))
        });
        (slice.address_type != "FQDN").then_some(Self {
            service: Key::new(slice.metadata.namespace.as_deref()?, service),
            ports: ports.collect(),
            endpoints: slice.endpoints.into_iter().filter_map(Endpoint::of).collect(),
        })
    }
}

impl Endpoint {
    fn of(endpoint: discovery::Endpoint) -> Option<Self> {
        let conditions = endpoint.conditions.unwrap_or_default();
        Some(Self {
            // The API defines no meaning for further addresses.
            address: endpoint.addresses.first()?.parse().ok()?,
            node: endpoint.node_name.map(Into::into),
            pod: endpoint.target_ref.and_then(|target| target.name).map(Into::into),
            ready: conditions.ready.unwrap_or(true),
            draining: conditions.serving.unwrap_or(true) && conditions.terminating.unwrap_or(false),
        })
    }
}
