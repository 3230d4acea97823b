//! MoorLB's custom resources, annotation names and reasons.
//!
//! Internal to MoorLB: this crate has no stable interface.
