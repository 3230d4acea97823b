//! Floating addresses: the planner's output, and the input of the election and the kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use crate::{Link, Mac};

/// The addresses of one link, each with its candidates sorted by MAC. Equal lists should be shared.
pub type Candidacies = BTreeMap<IpAddr, Arc<[Candidate]>>;

/// A node that may hold an address, known by its interface on the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Candidate {
    pub mac: Mac,
    /// Lower is better. A holder hands the address to a candidate of a better tier.
    pub tier: u8,
    /// Higher is better. It orders the candidates of one tier, and never moves an address.
    pub preference: i32,
}

/// Replies to connections that came in by `link` for `addresses` leave by it, whatever the default route says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReturnPath {
    pub link: Link,
    pub gateway: IpAddr,
    /// Of the gateway's family.
    pub addresses: BTreeSet<IpAddr>,
}
