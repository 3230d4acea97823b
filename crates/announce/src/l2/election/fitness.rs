//! This node's fitness, and the hold-down that keeps a change of it from moving addresses too soon.
//!
//! Nodes notice up to about 10 s apart that the API server has gone or come back. So `Fit` and `OutOfTouch` are
//! advertised only once they have lasted for [`HOLD_DOWN`], and an address moves between the two only when both are.

use std::time::Duration;

use moorlb_net::health::Fitness;

use crate::Time;

/// Twice that spread: in a short outage one node may be out of touch for so long while another notices nothing.
const HOLD_DOWN: Duration = Duration::from_secs(20);

#[derive(Debug, Default)]
pub(super) struct OwnFitness {
    current: Fitness,
    hold_down: HoldDown,
    /// It could not forward, and no hold-down has run out since.
    recovering: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum HoldDown {
    /// Starts at the next tick.
    #[default]
    Pending,
    Until(Time),
    Over,
}

impl OwnFitness {
    pub(super) fn current(&self) -> Fitness {
        self.current
    }

    pub(super) fn set(&mut self, fitness: Fitness) {
        if fitness != self.current {
            self.recovering |= self.current == Fitness::CannotForward;
            self.current = fitness;
            self.hold_down = HoldDown::Pending;
        }
    }

    /// Returns whether a hold-down has begun or ended.
    pub(super) fn tick(&mut self, now: Time) -> bool {
        match self.hold_down {
            HoldDown::Pending => self.hold_down = HoldDown::Until(now + HOLD_DOWN),
            HoldDown::Until(end) if now >= end => {
                self.hold_down = HoldDown::Over;
                self.recovering = false;
            }
            HoldDown::Until(_) | HoldDown::Over => return false,
        }
        true
    }

    pub(super) fn next_deadline(&self) -> Option<Time> {
        if let HoldDown::Until(end) = self.hold_down { Some(end) } else { None }
    }

    /// What frames say. With `None` this node neither gives nor takes an address for being out of touch.
    pub(super) fn advertised(&self) -> Option<Fitness> {
        (self.hold_down == HoldDown::Over || self.current == Fitness::CannotForward).then_some(self.current)
    }

    /// Whether to take an address for having a better tier. Out of touch, this node's tiers may be out of date.
    pub(super) fn accepts_offers(&self) -> bool {
        self.current == Fitness::Fit && !self.recovering
    }

    /// Whether this node is clearly fitter than one that advertises `other`.
    pub(super) fn is_fitter_than(&self, other: Option<Fitness>) -> bool {
        match other {
            Some(Fitness::CannotForward) => self.current != Fitness::CannotForward,
            Some(Fitness::OutOfTouch) => self.advertised() == Some(Fitness::Fit),
            Some(Fitness::Fit) | None => false,
        }
    }

    /// How a peer that advertises `other` counts as a standby. Being out of touch is not held against it while this
    /// node may be too, or an outage of the API server would have every holder try every candidate in turn.
    pub(super) fn rate_standby(&self, other: Option<Fitness>) -> Fitness {
        let may_be_out_of_touch = matches!(self.advertised(), None | Some(Fitness::OutOfTouch));
        match other {
            Some(Fitness::OutOfTouch) if may_be_out_of_touch => Fitness::Fit,
            other => other.unwrap_or(Fitness::Fit),
        }
    }
}
