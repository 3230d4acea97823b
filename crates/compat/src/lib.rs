//! Other load balancers' objects and files, translated into MoorLB's.
//!
//! Internal to MoorLB: this crate has no stable interface.

mod annotations;
mod conversion;
pub mod kubevip;
pub mod manifests;
pub mod metallb;
mod note;
pub mod product;

pub use annotations::{
    ADDRESSES, NODE_SELECTOR, POOL, SHARING_KEY, SOURCE_RANGES_POLICY, first, is_unhonoured, servicelb,
};
pub use conversion::Conversion;
pub use note::Note;
pub use product::Product;
