//! MoorLB's custom resources, annotation names and reasons.
//!
//! Internal to MoorLB: this crate has no stable interface. The schemas that it generates do, and can only grow.

pub mod bgp;
pub mod endpoint;
pub mod firewall;
pub mod host;
pub mod l2;
pub mod names;
pub mod node_set;
pub mod pool;
pub mod reason;
pub mod report;
mod schema;
pub mod selector;
pub mod steer;
pub mod traffic;

pub use bgp::BgpPeer;
pub use pool::AddressPool;
pub use reason::Reason;
pub use report::NodeReport;
pub use selector::{Labels, Selector};
pub use traffic::{TrafficQuery, TrafficReport};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray, JSONSchemaPropsOrBool,
};
use kube::CustomResourceExt;

/// The definitions of all of MoorLB's kinds.
pub fn crds() -> Vec<CustomResourceDefinition> {
    let mut crds = vec![AddressPool::crd(), BgpPeer::crd(), report::crd(), TrafficQuery::crd(), TrafficReport::crd()];
    let versions = crds.iter_mut().flat_map(|crd| &mut crd.spec.versions);
    versions.filter_map(|version| version.schema.as_mut()?.open_api_v3_schema.as_mut()).for_each(drop_unknown_formats);
    crds
}

/// Rust's types bring formats such as `ip` and `uint16`, and kubectl would print a warning for each.
fn drop_unknown_formats(schema: &mut JSONSchemaProps) {
    schema.format.take_if(|format| format == "ip" || format.starts_with("uint"));
    schema.properties.iter_mut().flat_map(|fields| fields.values_mut()).for_each(drop_unknown_formats);
    if let Some(JSONSchemaPropsOrArray::Schema(item)) = &mut schema.items {
        drop_unknown_formats(item);
    }
    if let Some(JSONSchemaPropsOrBool::Schema(value)) = &mut schema.additional_properties {
        drop_unknown_formats(value);
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
