//! The `NodeReport` kind: what only a node knows.

use std::collections::BTreeSet;
use std::net::IpAddr;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{CustomResource, CustomResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bgp::BgpReport;
use crate::endpoint::EndpointReport;
use crate::firewall::FirewallReport;
use crate::host::{AddressReport, HostReport};
use crate::l2::L2Report;
use crate::steer::SteerReport;

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "moorlb.io",
    version = "v1beta1",
    kind = "NodeReport",
    category = "moorlb",
    status = "NodeReportStatus",
    doc = "What the MoorLB agent on the node of this name has found. The agent writes it when something changes.",
    printcolumn = r#"{"name":"Version","type":"string","jsonPath":".status.version"}"#,
    printcolumn = r#"{"name":"Problem","type":"string","jsonPath":".status.problem"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
pub struct NodeReportSpec {}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeReportStatus {
    /// The agent's version.
    #[serde(default)]
    pub version: String,
    /// Why the agent cannot forward. While this is set the node is listed for no Service.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// Ports that processes on the host listen on, other than on loopback.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub listeners: Vec<HostListener>,
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub addresses: AddressReport,
    /// The Services, as namespace/name, that have open connections here on an address that they are leaving.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub draining: Vec<String>,
    /// The nodes with endpoints that fail this node's health check. Their pods get no new connections from here.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub unreachable: BTreeSet<String>,
    /// The endpoints that fail this node's health check, 1,024 at most. Absent while no agent checks them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endpoints: Option<EndpointReport>,
    /// Links without Ethernet that clients may arrive by. While any node has one, the layer-2 addresses of Services
    /// under policy Local stay on nodes with endpoints.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub vpn_links: Vec<String>,
    /// The name of the CNI on this node, if its eBPF routing can bypass netfilter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bypassing_cni: Option<String>,
    /// Set beside such a CNI: the agent masquerades a Service whose record asks for that.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub can_masquerade: bool,
    /// Things about the host that can stop traffic.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub findings: Vec<Finding>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<HostReport>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub firewall: Option<FirewallReport>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub l2: Option<L2Report>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bgp: Option<BgpReport>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub steer: Option<SteerReport>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HostListener {
    pub protocol: String,
    pub port: u16,
    /// 0.0.0.0 or :: for every address of that family.
    pub address: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    /// The kind of finding, in CamelCase.
    pub reason: String,
    pub message: String,
    pub remedy: String,
}

impl Finding {
    /// The reason of a finding that the node forwards nothing of this family.
    pub const NO_IPV4: &str = "NoIPv4";
    pub const NO_IPV6: &str = "NoIPv6";
    /// The reason of a finding that the node forwards without one optional part of the kernel.
    pub const MISSING_FEATURE: &str = "MissingKernelFeature";
}

/// Without the status subresource: the agent owns the whole object, so one write creates or updates it.
pub(crate) fn crd() -> CustomResourceDefinition {
    let mut crd = NodeReport::crd();
    for version in &mut crd.spec.versions {
        version.subresources = None;
    }
    crd
}
