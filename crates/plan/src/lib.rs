//! Pure decisions: which Service gets which address, and what each node forwards.
//!
//! Everything here is a function of a [`Snapshot`]: no clock, socket or runtime.
//!
//! Internal to MoorLB: this crate has no stable interface.

pub mod assign;
pub mod bgp;
pub mod delivery;
pub mod edge;
pub mod eligibility;
pub mod endpoints;
pub mod essence;
pub mod l2;
pub mod metallb;
pub mod model;
pub mod pools;
pub mod ranges;
pub mod settings;
pub mod steer;
pub mod text;

pub use model::{Key, Snapshot};
pub use settings::Settings;
