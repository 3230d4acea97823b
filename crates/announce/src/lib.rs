//! ARP, NDP, holder election, BGP and BFD as state machines without I/O.
//!
//! Internal to MoorLB: this crate has no stable interface.

#![cfg_attr(test, allow(clippy::disallowed_methods, reason = "an Instant can only be made from the clock"))]

pub mod bfd;
pub mod bgp;
pub mod l2;
