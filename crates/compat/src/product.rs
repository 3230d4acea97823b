//! The other load balancers, and how to tell their pods, flags and leftovers.

use std::fmt;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Container, Node, Pod};
use kube::ResourceExt;
use serde::Serialize;

use crate::annotations::{first, servicelb};

/// Kubernetes' own, which ServiceLB and kube-vip's cloud provider use, and that of old k3s releases.
pub const FINALIZERS: [&str; 2] =
    ["service.kubernetes.io/load-balancer-cleanup", "svccontroller.k3s.cattle.io/daemonset"];
pub const METALLB_WEBHOOK: &str = "metallb-webhook-configuration";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(into = "String")]
pub enum Product {
    ServiceLb,
    MetalLb,
    KubeVip,
    PureLb,
    LoxiLb,
}

impl Product {
    pub const WITH_PODS: [Self; 4] = [Self::MetalLb, Self::KubeVip, Self::PureLb, Self::LoxiLb];

    pub fn how_to_stop(self) -> &'static str {
        match self {
            Self::ServiceLb => {
                "On every k3s server, add servicelb to disable: in /etc/rancher/k3s/config.yaml, or --disable=servicelb \
                 to its flags, and restart k3s."
            }
            Self::MetalLb => {
                "Delete MetalLB's controller Deployment and speaker DaemonSet. Uninstall the rest only after moorlb \
                 migrate --apply, since that deletes its configuration."
            }
            Self::KubeVip => {
                "Delete kube-vip's cloud provider, and set svc_enable to false in kube-vip. It can go on holding the \
                 API server's address."
            }
            Self::PureLb | Self::LoxiLb => "Uninstall it, or start MoorLB with --default-class=false.",
        }
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ServiceLb => "ServiceLB",
            Self::MetalLb => "MetalLB",
            Self::KubeVip => "kube-vip",
            Self::PureLb => "PureLB",
            Self::LoxiLb => "LoxiLB",
        })
    }
}

impl From<Product> for String {
    fn from(product: Product) -> Self {
        product.to_string()
    }
}

/// Whether a `loadBalancerClass` is that of a load balancer from which MoorLB migrates.
pub fn is_replaced_class(class: &str) -> bool {
    class.contains("metallb") || class.contains("kube-vip")
}

pub fn is_servicelbs(set: &DaemonSet) -> bool {
    set.name_any().starts_with("svclb-") && first(set.labels(), servicelb::MARK).is_some()
}

pub fn of_pod(pod: &Pod) -> Option<Product> {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    let is_over = matches!(phase, Some("Succeeded" | "Failed")) || pod.metadata.deletion_timestamp.is_some();
    pod.spec.as_ref().filter(|_| !is_over)?.containers.iter().find_map(product_in)
}

/// By image, since names and namespaces are the installer's choice.
fn product_in(container: &Container) -> Option<Product> {
    let image = container.image.as_deref()?;
    let has = |parts: &[&str]| parts.iter().any(|part| image.contains(part));
    let is_switch = |name: &str, value: &str| name == "svc_enable" && value.eq_ignore_ascii_case("true");
    let serves_services = container.env.iter().flatten().any(|v| is_switch(&v.name, v.value.as_deref().unwrap_or("")))
        || container.args.iter().flatten().any(|flag| flag == "--services");
    if has(&["metallb/controller", "metallb/speaker", "metallb-controller", "metallb-speaker"]) {
        Some(Product::MetalLb)
    } else if has(&["kube-vip-cloud-provider"]) || (has(&["kube-vip"]) && serves_services) {
        Some(Product::KubeVip)
    } else if has(&["purelb/"]) {
        Some(Product::PureLb)
    } else {
        has(&["kube-loxilb"]).then_some(Product::LoxiLb)
    }
}

/// k3s notes its flags on the Node, those from its configuration file included.
pub fn runs_servicelb(node: &Node) -> bool {
    let flags = node.annotations().get("k3s.io/node-args").and_then(|json| serde_json::from_str(json).ok());
    let flags: Vec<String> = flags.unwrap_or_default();
    let names_it = |flag: &String| flag.split([',', '=']).any(|word| word.trim() == "servicelb");
    flags.first().is_some_and(|command| command == "server") && !flags.iter().any(names_it)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn servicelb_runs_on_servers_that_do_not_disable_it() {
        let runs = |flags: Value| {
            let node = json!({"metadata": {"annotations": {"k3s.io/node-args": flags.to_string()}}});
            runs_servicelb(&from_value(node).unwrap())
        };
        assert!(runs(json!(["server", "--disable", "traefik", "--servicelb-namespace", "lb"])));
        assert!(!runs(json!(["server", "--disable", "traefik,servicelb"])));
        assert!(!runs(json!(["server", "--disable=servicelb"])));
        assert!(!runs(json!(["agent"])) && !runs_servicelb(&Node::default()));
    }

    #[test]
    fn a_kube_vip_that_only_holds_the_api_servers_address_is_no_rival() {
        let product = |switch: &str| {
            let env = [json!({"name": switch, "value": "true"})];
            product_in(&from_value(json!({"name": "a", "image": "ghcr.io/kube-vip/kube-vip:v1", "env": env})).unwrap())
        };
        assert_eq!((product("cp_enable"), product("svc_enable")), (None, Some(Product::KubeVip)));
    }
}
