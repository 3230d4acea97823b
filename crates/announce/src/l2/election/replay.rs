//! Refuses replayed frames, without clocks.
//!
//! A sender's session counts only once it has echoed a number that was never used before. From then on each of its
//! counters is accepted once.

use moorlb_net::mix;

use crate::l2::frame::Frame;

#[derive(Debug)]
pub(super) struct ReplayGuard {
    challenge: u64,
    session: Option<u64>,
    highest: u64,
    /// Bit n is set if counter `highest - n` is spent.
    spent: u128,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Freshness {
    /// The first frame of a session that has just proven itself.
    NewSession,
    Fresh,
    Unproven,
    Replayed,
}

impl ReplayGuard {
    pub(super) fn new(seed: u64) -> Self {
        Self { challenge: mix(seed) | 1, session: None, highest: 0, spent: 0 }
    }

    pub(super) fn challenge(&self) -> u64 {
        self.challenge
    }

    /// Whether no frame has overtaken this admitted one.
    pub(super) fn is_newest(&self, frame: &Frame) -> bool {
        frame.counter == self.highest
    }

    pub(super) fn admit(&mut self, frame: &Frame) -> Freshness {
        if self.session != Some(frame.session) {
            if frame.echo != self.challenge {
                return Freshness::Unproven;
            }
            let challenge = mix(self.challenge) | 1;
            *self = Self { challenge, session: Some(frame.session), highest: frame.counter, spent: u128::MAX };
            return Freshness::NewSession;
        }
        let distance = u32::try_from(frame.counter.abs_diff(self.highest)).unwrap_or(u32::MAX);
        if frame.counter > self.highest {
            self.highest = frame.counter;
            self.spent = self.spent.unbounded_shl(distance) | 1;
            return Freshness::Fresh;
        }
        let bit = 1u128.unbounded_shl(distance);
        if bit & !self.spent == 0 {
            return Freshness::Replayed;
        }
        self.spent |= bit;
        Freshness::Fresh
    }
}

#[cfg(test)]
mod tests {
    use super::Freshness::{Fresh, NewSession, Replayed, Unproven};
    use super::*;

    fn frame(session: u64, counter: u64, echo: u64) -> Frame {
        Frame { session, counter, echo, ..Frame::default() }
    }

    #[test]
    fn each_counter_passes_once_even_out_of_order() {
        let mut guard = ReplayGuard::new(1);
        assert_eq!(guard.admit(&frame(7, 10, guard.challenge())), NewSession);
        let verdicts = [9, 10, 13, 12, 12, 500, 11].map(|counter| guard.admit(&frame(7, counter, 0)));
        assert_eq!(verdicts, [Replayed, Replayed, Fresh, Fresh, Replayed, Fresh, Replayed]);
    }

    #[test]
    fn an_earlier_session_cannot_come_back() {
        let mut guard = ReplayGuard::new(1);
        let old_proof = frame(7, 1, guard.challenge());
        assert_eq!(guard.admit(&old_proof), NewSession);
        assert_eq!(guard.admit(&frame(8, 1, guard.challenge())), NewSession);
        assert_eq!(guard.admit(&old_proof), Unproven);
    }
}
