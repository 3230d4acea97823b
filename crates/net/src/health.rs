//! What probing can show about the direct path to another node.

use std::collections::BTreeMap;

use crate::{Family, Probe};

/// This node and one other, on one link and in one family.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PathId {
    pub link: String,
    pub family: Family,
    pub node: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Direct server return works.
    Direct,
    /// Only packets with their sender's own source address get through.
    Filtered,
    /// No probe is answered.
    Unanswered,
}

pub type Verdicts = BTreeMap<PathId, Verdict>;

/// The paths to keep a verdict on. One whose node or link is down has no probe, and keeps the verdict that it has.
pub type ProbeTargets = BTreeMap<PathId, Option<Probe>>;

/// How fit a node is to hold a VIP, by its own account. Lower is better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fitness {
    #[default]
    Fit,
    /// Its agent has lost the API server, so its plan may be out of date.
    OutOfTouch,
    /// Its kernel does not take the rules.
    CannotForward,
}
