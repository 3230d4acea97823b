//! The BFD control packet (RFC 5880 section 4.1).

use std::time::Duration;

pub(super) const LENGTH: usize = 24;

const POLL: u8 = 0x20;
const FINAL: u8 = 0x10;
const AUTHENTICATED: u8 = 0x04;
const DEMAND: u8 = 0x02;
const MULTIPOINT: u8 = 0x01;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    AdminDown = 0,
    Down = 1,
    Init = 2,
    Up = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Packet {
    pub diagnostic: u8,
    pub state: State,
    pub poll: bool,
    pub last: bool,
    pub demand: bool,
    pub multiplier: u8,
    pub mine: u32,
    pub yours: u32,
    pub transmit: Duration,
    pub receive: Duration,
}

impl Packet {
    /// `None` for what section 6.8.6 says to discard.
    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let ([[first, flags, multiplier, length], mine, yours, transmit, receive, _echo, ..], _) =
            bytes.as_chunks::<4>()
        else {
            return None;
        };
        let microseconds = |word: &[u8; 4]| Duration::from_micros(u32::from_be_bytes(*word).into());
        let packet = Self {
            diagnostic: first & 0x1f,
            state: [State::AdminDown, State::Down, State::Init, State::Up][usize::from(flags >> 6)],
            poll: flags & POLL != 0,
            last: flags & FINAL != 0,
            demand: flags & DEMAND != 0,
            multiplier: *multiplier,
            mine: u32::from_be_bytes(*mine),
            yours: u32::from_be_bytes(*yours),
            transmit: microseconds(transmit),
            receive: microseconds(receive),
        };
        let valid = first >> 5 == 1
            && (LENGTH..=bytes.len()).contains(&usize::from(*length))
            && flags & (AUTHENTICATED | MULTIPOINT) == 0
            && packet.multiplier != 0
            && packet.mine != 0
            && (packet.yours != 0 || matches!(packet.state, State::AdminDown | State::Down));
        valid.then_some(packet)
    }

    pub(super) fn encode(&self) -> [u8; LENGTH] {
        let flag = |set: bool, bit: u8| if set { bit } else { 0 };
        let flags =
            (self.state as u8) << 6 | flag(self.poll, POLL) | flag(self.last, FINAL) | flag(self.demand, DEMAND);
        let microseconds = |interval: Duration| u32::try_from(interval.as_micros()).unwrap_or(u32::MAX);
        let head = u32::from_be_bytes([1 << 5 | self.diagnostic, flags, self.multiplier, LENGTH as u8]);
        // The last word asks for no echo packets.
        let words = [head, self.mine, self.yours, microseconds(self.transmit), microseconds(self.receive), 0];
        std::array::from_fn(|index| words[index / 4].to_be_bytes()[index % 4])
    }
}
