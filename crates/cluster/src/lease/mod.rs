//! Leases: which controller leads, and which agents are alive.

mod agent;
mod election;
mod leader;
mod liveness;

pub use agent::{AGENT_LEASE_DURATION, AGENT_LEASE_RENEWAL, renew_agent_lease};
pub use election::Election;
pub use leader::Leader;
pub use liveness::Liveness;
