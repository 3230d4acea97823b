//! Reads a set's elements over netlink. `nft list` starts again whenever anyone commits, so on a large set it may
//! never end.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use moorlb_net::Family;
use netlink_packet_core::{
    DefaultNla, Emitable, NetlinkDeserializable, NetlinkHeader, NetlinkSerializable, NlasIterator,
};
use netlink_sys::protocols::NETLINK_NETFILTER;

use crate::netlink::Netlink;

const NFGENMSG_LENGTH: usize = 4;
const NFTA_SET_ELEM_LIST_TABLE: u16 = 1;
const NFTA_SET_ELEM_LIST_SET: u16 = 2;
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_LIST_ELEM: u16 = 1;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_SET_ELEM_DATA: u16 = 2;
const NFTA_SET_ELEM_EXPIRATION: u16 = 5;
const NFTA_DATA_VALUE: u16 = 1;

/// As the kernel stores it: each part of a concatenation is padded to four bytes.
pub(crate) struct Element {
    pub(crate) key: Vec<u8>,
    pub(crate) value: Vec<u8>,
    pub(crate) expires_in: Option<Duration>,
}

/// An element can come twice if the set changes meanwhile.
pub(crate) fn elements(family: Family, table: &str, set: &str) -> io::Result<Vec<Element>> {
    let family = if family == Family::V4 { libc::NFPROTO_IPV4 } else { libc::NFPROTO_IPV6 };
    let name = |kind, name: &str| DefaultNla::new(kind, [name.as_bytes(), b"\0"].concat());
    let names = [name(NFTA_SET_ELEM_LIST_TABLE, table), name(NFTA_SET_ELEM_LIST_SET, set)];
    let mut elements = Vec::new();
    let request = Request { family: family as u8, names };
    Netlink::open(NETLINK_NETFILTER)?.dump(request, |reply: Reply| elements.extend(reply.0))?;
    Ok(elements)
}

struct Request {
    family: u8,
    names: [DefaultNla; 2],
}

impl NetlinkSerializable for Request {
    fn message_type(&self) -> u16 {
        (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETSETELEM) as u16
    }

    fn buffer_len(&self) -> usize {
        NFGENMSG_LENGTH + self.names.as_slice().buffer_len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        let (header, attributes) = buffer.split_at_mut(NFGENMSG_LENGTH);
        header.copy_from_slice(&[self.family, 0, 0, 0]);
        self.names.as_slice().emit(attributes);
    }
}

struct Reply(Vec<Element>);

impl NetlinkDeserializable for Reply {
    type Error = Infallible;

    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, Infallible> {
        let lists = attributes(payload.get(NFGENMSG_LENGTH..).unwrap_or_default(), NFTA_SET_ELEM_LIST_ELEMENTS);
        Ok(Self(lists.flat_map(|list| attributes(list, NFTA_LIST_ELEM)).map(element).collect()))
    }
}

fn element(bytes: &[u8]) -> Element {
    let data = |kind| attributes(bytes, kind).flat_map(|data| attributes(data, NFTA_DATA_VALUE)).next();
    let expiration = attributes(bytes, NFTA_SET_ELEM_EXPIRATION).find_map(|value| value.try_into().ok());
    Element {
        key: data(NFTA_SET_ELEM_KEY).unwrap_or_default().to_vec(),
        value: data(NFTA_SET_ELEM_DATA).unwrap_or_default().to_vec(),
        expires_in: expiration.map(u64::from_be_bytes).map(Duration::from_millis),
    }
}

/// The values of the attributes of one kind.
fn attributes(bytes: &[u8], kind: u16) -> impl Iterator<Item = &[u8]> {
    const HEADER_LENGTH: usize = 4;
    let of_kind = NlasIterator::new(bytes).map_while(Result::ok).filter(move |attribute| attribute.kind() == kind);
    of_kind.filter_map(|attribute| {
        let length = usize::from(attribute.length());
        attribute.into_inner().get(HEADER_LENGTH..length)
    })
}
