//! The TCP and UDP proxy in front of a cluster.
//!
//! Internal to MoorLB: this crate has no stable interface.
