//! ARP, NDP, holder election, BGP and BFD as state machines without I/O.
//!
//! Internal to MoorLB: this crate has no stable interface.

pub mod bfd;
pub mod bgp;
pub mod l2;
