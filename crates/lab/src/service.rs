//! Making LoadBalancer Services and reading what MoorLB says of them.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::api::{items, merge, text};
use crate::{Api, Lab, eventually};

/// A dual-stack Service of type LoadBalancer that selects the pods whose `app` label is its own name.
#[must_use = "nothing happens until `apply`"]
#[derive(Clone)]
pub struct ServiceBuilder {
    service: Service,
    object: Value,
}

/// A handle to a Service in the API.
#[derive(Clone)]
pub struct Service {
    api: Api,
    /// `namespace/name`.
    key: String,
}

/// The `moorlb.io/Ready` condition. All empty while the Service has none.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Condition {
    pub ready: bool,
    pub reason: String,
    pub message: String,
}

impl Lab {
    /// A Service called `name` or `namespace/name`.
    pub fn service(&self, name: &str) -> ServiceBuilder {
        let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
        let object = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": name, "namespace": namespace},
            "spec": {"type": "LoadBalancer", "ipFamilyPolicy": "RequireDualStack", "selector": {"app": name}, "ports": []},
        });
        ServiceBuilder { service: Service { api: self.api().clone(), key: format!("{namespace}/{name}") }, object }
    }
}

impl ServiceBuilder {
    /// Adds a port; `target` is a number or a name.
    pub fn tcp(self, port: u16, target: impl Into<Value>) -> Self {
        self.port("TCP", port, target.into())
    }

    pub fn udp(self, port: u16, target: impl Into<Value>) -> Self {
        self.port("UDP", port, target.into())
    }

    pub fn sctp(self, port: u16, target: impl Into<Value>) -> Self {
        self.port("SCTP", port, target.into())
    }

    /// Selects the pods with this `app` label instead.
    pub fn app(self, app: &str) -> Self {
        self.spec(json!({"selector": {"app": app}}))
    }

    /// Sets `externalTrafficPolicy: Local`.
    pub fn local(self) -> Self {
        self.spec(json!({"externalTrafficPolicy": "Local"}))
    }

    /// Makes it single-stack: `"IPv4"` or `"IPv6"`.
    pub fn family(self, family: &str) -> Self {
        self.spec(json!({"ipFamilyPolicy": "SingleStack", "ipFamilies": [family]}))
    }

    pub fn annotate(mut self, key: &str, value: &str) -> Self {
        self.object["metadata"]["annotations"][key] = value.into();
        self
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.object["metadata"]["labels"][key] = value.into();
        self
    }

    /// Merges `patch` into the spec; `null` removes a field.
    pub fn spec(mut self, patch: Value) -> Self {
        merge(&mut self.object["spec"], patch);
        self
    }

    /// Creates the Service, or replaces what an earlier `apply` set.
    #[track_caller]
    pub fn apply(self) -> Service {
        self.service.api.apply_value(&self.object);
        self.service
    }

    /// A handle to the Service, which something else creates.
    pub fn existing(self) -> Service {
        self.service
    }

    /// The object as it would be applied.
    pub fn object(&self) -> &Value {
        &self.object
    }

    fn port(mut self, protocol: &str, port: u16, target: Value) -> Self {
        let name = format!("{}-{port}", protocol.to_lowercase());
        if let Some(ports) = self.object["spec"]["ports"].as_array_mut() {
            ports.push(json!({"name": name, "protocol": protocol, "port": port, "targetPort": target}));
        }
        self
    }
}

impl Service {
    pub fn get(&self) -> Value {
        self.api.get("Service", &self.key)
    }

    /// Sends a JSON merge patch.
    #[track_caller]
    pub fn patch(&self, patch: Value) -> Value {
        self.api.patch("Service", &self.key, patch)
    }

    pub fn delete(&self) {
        self.api.delete("Service", &self.key);
    }

    /// The entries of `status.loadBalancer.ingress`.
    pub fn ingress(&self) -> Vec<Value> {
        items(&self.get()["status"]["loadBalancer"]["ingress"]).to_vec()
    }

    /// The addresses in its status, sorted: IPv4 first.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let mut addresses: Vec<IpAddr> = self.ingress().iter().filter_map(|e| text(&e["ip"]).parse().ok()).collect();
        addresses.sort();
        addresses
    }

    pub fn condition(&self) -> Condition {
        let service = self.get();
        let found = items(&service["status"]["conditions"]).iter().find(|c| c["type"] == "moorlb.io/Ready");
        found.map_or_else(Condition::default, |condition| Condition {
            ready: condition["status"] == "True",
            reason: text(&condition["reason"]).to_owned(),
            message: text(&condition["message"]).to_owned(),
        })
    }

    /// Waits until its status lists exactly `count` addresses.
    #[track_caller]
    pub fn wait_for_addresses(&self, count: usize) -> Vec<IpAddr> {
        eventually(&format!("{} has {count} addresses", self.key), || {
            let addresses = self.addresses();
            if addresses.len() == count { Ok(addresses) } else { Err((addresses, self.condition())) }
        })
    }

    #[track_caller]
    pub fn wait_until_ready(&self) -> Condition {
        self.wait_for_condition("is ready", |condition| condition.ready)
    }

    #[track_caller]
    pub fn wait_for_reason(&self, reason: &str) -> Condition {
        self.wait_for_condition(&format!("has the reason {reason}"), |condition| condition.reason == reason)
    }

    #[track_caller]
    pub fn wait_for_condition(&self, what: &str, wanted: impl Fn(&Condition) -> bool) -> Condition {
        eventually(&format!("{} {what}", self.key), || {
            let condition = self.condition();
            if wanted(&condition) { Ok(condition) } else { Err(condition) }
        })
    }
}
