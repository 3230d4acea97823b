//! EndpointSlices for Services without a selector.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::ServiceBuilder;
use crate::api::items;

impl ServiceBuilder {
    /// An EndpointSlice with the Service's ports, named `SERVICE-SUFFIX`. Each endpoint is an address and the name of
    /// a node, and all are of one family.
    pub fn slice(&self, suffix: &str, endpoints: &[(IpAddr, &str)]) -> Value {
        let metadata = &self.object()["metadata"];
        let service = crate::api::text(&metadata["name"]);
        let is_ipv6 = endpoints.iter().any(|(address, _)| address.is_ipv6());
        let port =
            |port: &Value| json!({"name": port["name"], "protocol": port["protocol"], "port": port["targetPort"]});
        let endpoint = |(address, node): &(IpAddr, &str)| json!({"addresses": [address], "nodeName": node});
        json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "name": format!("{service}-{suffix}"),
                "namespace": metadata["namespace"],
                "labels": {"kubernetes.io/service-name": service},
            },
            "addressType": if is_ipv6 { "IPv6" } else { "IPv4" },
            "ports": Value::from_iter(items(&self.object()["spec"]["ports"]).iter().map(port)),
            "endpoints": Value::from_iter(endpoints.iter().map(endpoint)),
        })
    }
}
