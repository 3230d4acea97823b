//! Direct return: which node each flow is handed to, and where that cannot be done.

mod fabric;
mod mode;
mod probing;
mod spread;
#[cfg(test)]
mod tests;

pub use fabric::{Fabric, Obstacle, uplinks};
pub use mode::{Hop, Mode, Verdict};
pub use probing::{Pair, Prober};
pub use spread::{NodePlan, amendment, counter, plan};
