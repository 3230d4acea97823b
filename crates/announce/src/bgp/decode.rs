//! Reads the few fields that an announce-only speaker acts on.
//!
//! The codec crate's parser is not used: it refuses extended OPEN parameters (RFC 9072), loses its place after a
//! capability for an address family that it does not know, and would parse every route only for us to drop it.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use moorlb_net::Family;

use super::notification::{self, Notification};

pub(super) const HEADER: usize = 19;
pub(super) const MAX_MESSAGE: usize = 4096;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Message {
    Open(Open),
    Update,
    Notification(Notification),
    Keepalive,
    /// `None` for a request that is to be ignored (RFC 2918 section 4, RFC 7313 section 5).
    RouteRefresh(Option<Family>),
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Open {
    pub asn: u32,
    pub hold_seconds: u16,
    pub router_id: Ipv4Addr,
    pub four_byte_asn: bool,
    pub families: BTreeSet<Family>,
    /// Takes IPv4 routes with an IPv6 next hop (RFC 8950).
    pub extended_next_hop: bool,
    /// Keeps a restarting neighbour's routes (RFC 4724).
    pub graceful_restart: bool,
}

/// The first message in `bytes` and its length, `None` if it is incomplete, or the answer to a malformed one.
pub(super) fn message(bytes: &[u8]) -> Result<Option<(Message, usize)>, Notification> {
    // RFC 4271 section 6.1. The marker is checked as it arrives, so that a short banner is not mistaken for silence.
    if bytes.iter().take(16).any(|byte| *byte != 0xff) {
        return Err(Notification::new(notification::NOT_SYNCHRONIZED, &[]));
    }
    let Some(&[.., high, low, kind]) = bytes.first_chunk::<HEADER>() else { return Ok(None) };
    let lengths = match kind {
        1 => 29..=MAX_MESSAGE,
        2 | 5 => 23..=MAX_MESSAGE,
        3 => 21..=MAX_MESSAGE,
        4 => HEADER..=HEADER,
        _ => return Err(Notification::new(notification::BAD_TYPE, &[kind])),
    };
    let length = usize::from(u16::from_be_bytes([high, low]));
    if !lengths.contains(&length) {
        return Err(Notification::new(notification::BAD_LENGTH, &[high, low]));
    }
    let Some(body) = bytes.get(HEADER..length) else { return Ok(None) };
    let message = match (kind, body) {
        (1, _) => Message::Open(open(body)?),
        (2, _) => update(Reader(body)).ok_or(Notification::new(notification::MALFORMED_ATTRIBUTES, &[]))?,
        (3, [code, subcode, data @ ..]) => Message::Notification(Notification::new((*code, *subcode), data)),
        (5, _) => Message::RouteRefresh(family(body)),
        _ => Message::Keepalive,
    };
    Ok(Some((message, length)))
}

/// Only lengths that contradict the message's own are worth a reset (RFC 7606 section 3).
fn update(mut body: Reader<'_>) -> Option<Message> {
    let _withdrawn = body.counted(true)?;
    let _attributes = body.counted(true)?;
    Some(Message::Update)
}

/// RFC 4271 section 6.2.
fn open(body: &[u8]) -> Result<Open, Notification> {
    let malformed = || Notification::new(notification::MALFORMED_OPEN, &[]);
    let (&[version, as0, as1, hold0, hold1, a, b, c, d], rest) = body.split_first_chunk().ok_or_else(malformed)?;
    let mut open = Open {
        asn: u16::from_be_bytes([as0, as1]).into(),
        hold_seconds: u16::from_be_bytes([hold0, hold1]),
        router_id: Ipv4Addr::new(a, b, c, d),
        four_byte_asn: false,
        families: BTreeSet::new(),
        extended_next_hop: false,
        graceful_restart: false,
    };
    if version != 4 {
        return Err(Notification::new(notification::BAD_VERSION, &[0, 4]));
    } else if matches!(open.hold_seconds, 1 | 2) {
        return Err(Notification::new(notification::BAD_HOLD_TIME, &[]));
    } else if open.router_id.is_unspecified() {
        return Err(Notification::new(notification::BAD_IDENTIFIER, &[]));
    }

    let (mut rest, wide) = match rest {
        [1..=255, 255, extended @ ..] => (Reader(extended), true),
        _ => (Reader(rest), false),
    };
    let mut parameters = Reader(rest.counted(wide).filter(|_| rest.0.is_empty()).ok_or_else(malformed)?);
    let mut multiprotocol = false;
    while let Some(kind) = parameters.byte() {
        if kind != 2 {
            return Err(Notification::new(notification::BAD_PARAMETER, &[]));
        }
        let mut capabilities = Reader(parameters.counted(wide).ok_or_else(malformed)?);
        while let Some(code) = capabilities.byte() {
            match (code, capabilities.counted(false).ok_or_else(malformed)?) {
                (1, &[afi0, afi1, _reserved, safi]) => {
                    multiprotocol = true;
                    open.families.extend(family(&[afi0, afi1, 0, safi]));
                }
                (5, triples) => open.extended_next_hop |= triples.chunks(6).any(|one| one == [0, 1, 0, 1, 0, 2]),
                (64, _) => open.graceful_restart = true,
                (65, &[a, b, c, d]) => {
                    open.asn = u32::from_be_bytes([a, b, c, d]);
                    open.four_byte_asn = true;
                }
                (1 | 65, _) => return Err(malformed()),
                // RFC 5492 section 3.
                _ => {}
            }
        }
    }
    if !multiprotocol {
        open.families.insert(Family::V4);
    }
    Ok(open)
}

/// An AFI, a zero and the unicast SAFI.
fn family(bytes: &[u8]) -> Option<Family> {
    match bytes {
        [0, 1, 0, 1, ..] => Some(Family::V4),
        [0, 2, 0, 1, ..] => Some(Family::V6),
        _ => None,
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    /// A length of one byte, or two if `wide`, and then so many bytes.
    fn counted(&mut self, wide: bool) -> Option<&'a [u8]> {
        let high = if wide { self.byte()? } else { 0 };
        let length = u16::from_be_bytes([high, self.byte()?]);
        self.0.split_off(..usize::from(length))
    }
}
