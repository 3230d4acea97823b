//! Finds out which Services still have connections on an address that they are leaving.

use std::collections::BTreeSet;
use std::time::Duration;

use moorlb_announce::Time;
use moorlb_net::Frontend;
use moorlb_net::rules::Route;
use moorlb_plan::node::NodePlan;

use crate::message::Command;
use crate::timer::Timer;

/// Each look reads all of the node's tracked connections.
const PAUSE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Draining {
    in_use: BTreeSet<Frontend>,
    is_looking: bool,
    pause: Timer,
}

impl Draining {
    pub(crate) fn keep_up(&mut self, plan: &NodePlan, now: Time, commands: &mut Vec<Command>) {
        if plan.draining().is_empty() {
            self.in_use.clear();
        } else if !self.is_looking && self.pause.is_due(now) {
            commands.push(Command::FindConnections(plan.draining().values().flatten().copied().collect()));
            self.is_looking = true;
        }
    }

    pub(crate) fn finish(&mut self, in_use: &[Route], now: Time) {
        self.in_use = in_use.iter().map(|route| route.frontend).collect();
        self.is_looking = false;
        self.pause = Timer::at(now + PAUSE);
    }

    /// As namespace/name.
    pub(crate) fn busy_services(&self, plan: &NodePlan) -> Vec<String> {
        let is_busy = |routes: &[Route]| routes.iter().any(|route| self.in_use.contains(&route.frontend));
        plan.draining().iter().filter(|(_, routes)| is_busy(routes)).map(|(key, _)| key.to_string()).collect()
    }
}
