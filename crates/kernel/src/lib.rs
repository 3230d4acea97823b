//! Everything that MoorLB asks of the Linux kernel.
//!
//! Internal to MoorLB: this crate has no stable interface.

pub mod links;
pub mod packet;
pub mod peering;
pub mod steer;
