//! ARP, NDP, holder election, health checks, DHCP, BGP and BFD as state machines without I/O.
//!
//! Internal to MoorLB: this crate has no stable interface.

#![cfg_attr(test, allow(clippy::disallowed_methods, reason = "an Instant can only be made from the clock"))]

pub mod bfd;
pub mod bgp;
pub mod dhcp;
pub mod health;
pub mod l2;
mod rate;
mod timers;

use std::time::Duration;

/// A moment, as the time since any fixed start on a monotonic clock.
pub type Time = Duration;

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}
