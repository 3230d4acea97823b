//! MoorLB's custom resources, annotation names and reasons.
//!
//! Internal to MoorLB: this crate has no stable interface. The schemas that it generates do, and can only grow.

pub mod bgp;
pub mod compat;
pub mod host;
pub mod l2;
pub mod metallb;
pub mod names;
pub mod pool;
pub mod reason;
pub mod report;
pub mod selector;
pub mod steer;

pub use bgp::BgpPeer;
pub use pool::AddressPool;
pub use reason::Reason;
pub use report::NodeReport;
pub use selector::{Labels, Selector};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;

/// The definitions of all of MoorLB's kinds.
pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![AddressPool::crd(), BgpPeer::crd(), report::crd()]
}
