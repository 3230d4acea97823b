//! The agent as a state machine: events and the time go in, commands and a deadline come out.
//!
//! Internal to MoorLB: this crate has no stable interface.

mod announcer;
mod draining;
mod ebpf;
mod entries;
mod interim;
mod link_findings;
mod machine;
mod message;
mod nftables;
mod planning;
mod reporter;
mod rollout;
mod status;
mod strays;
mod timer;

pub use machine::{Agent, Settings};
pub use message::{
    Command, Counters, Dropped, EbpfError, EbpfJob, EbpfReply, Event, HostFacts, L2Facts, NftJob, NftReply, Owner,
    PathCounters,
};
pub use moorlb_announce::Time;
