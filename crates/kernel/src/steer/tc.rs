//! Attaches the program to links as a tc filter.
//!
//! Unlike a BPF link, a filter outlives its process without a mounted file system, and can be found again by looking
//! at the links of this network namespace.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;

use netlink_packet_core::{DecodeError, NLM_F_CREATE, NLM_F_EXCL, NetlinkDeserializable, NetlinkHeader, NlasIterator};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;
use rtnetlink::packet_route::RouteNetlinkMessage as Request;
use rtnetlink::packet_route::tc::{TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHeader, TcMessage, TcOption};

use super::object::Program;
use crate::netlink::{self, DATAGRAM, Netlink};

const QDISC: u32 = 0xffff_fff1;
const OUR_HANDLE: u32 = 0x4d4c;
const LAST_PRIORITY: u32 = 16;
/// Ends the name of a filter whose qdisc MoorLB added, and so has to remove.
const WITH_QDISC: &str = "+clsact";

/// Bounds the time that a flood of notices can take.
const MOST_NOTICES: usize = 1024;

const TC_HEADER: usize = 20;
const ATTRIBUTE_KIND: u16 = 1;
const ATTRIBUTE_OPTIONS: u16 = 2;
const OPTION_NAME: u16 = 7;
const OPTION_ID: u16 = 11;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub(super) enum Hook {
    Ingress = 0xffff_fff2,
    Egress = 0xffff_fff3,
}

/// What is attached to one link.
#[derive(Default)]
pub(super) struct Hooks {
    /// The older `ingress` qdisc, which has no egress hook.
    pub(super) ingress_only: bool,
    ours: Vec<Filter>,
    shared: bool,
}

struct Filter {
    hook: Hook,
    info: u32,
    name: String,
    program: u32,
}

/// A qdisc or filter with its attributes unparsed: one foreign filter that cannot be read must not hide ours.
struct Reply {
    header: TcHeader,
    attributes: Vec<u8>,
}

pub(super) struct Tc(Netlink);

/// The kernel's notices of changes to links, qdiscs and filters.
pub(super) struct Notices {
    socket: Socket,
    buffer: Vec<u8>,
}

impl Hooks {
    pub(super) fn programs(&self) -> impl Iterator<Item = u32> {
        self.ours.iter().map(|filter| filter.program)
    }

    pub(super) fn has(&self, hook: Hook) -> bool {
        self.ours.iter().any(|filter| filter.hook == hook)
    }
}

impl Tc {
    pub(super) fn open() -> io::Result<Self> {
        Netlink::open(NETLINK_ROUTE).map(Self)
    }

    /// Those of the `chosen` links that can have filters on incoming packets.
    pub(super) fn survey(&mut self, chosen: impl Fn(u32) -> bool) -> io::Result<BTreeMap<u32, Hooks>> {
        let mut links = BTreeMap::new();
        for Reply { header, attributes } in self.dump(Request::GetQueueDiscipline(TcMessage::default()))? {
            let link = header.index.cast_unsigned();
            if u32::from(header.parent) != QDISC || !chosen(link) {
                continue;
            }
            let ingress_only = attribute(&attributes, ATTRIBUTE_KIND).is_some_and(|kind| kind.starts_with(b"ingress"));
            let mut hooks = Hooks { ingress_only, ..Hooks::default() };
            for hook in [Hook::Ingress, Hook::Egress].into_iter().take(if ingress_only { 1 } else { 2 }) {
                let filters = self.dump(Request::GetTrafficFilter(message(link, hook as u32, 0, 0)))?;
                // An entry without a handle only heads the filters of one priority.
                for Reply { header, attributes } in filters.iter().filter(|reply| u32::from(reply.header.handle) != 0) {
                    match our_filter(hook, header, attributes) {
                        Some(filter) => hooks.ours.push(filter),
                        None => hooks.shared = true,
                    }
                }
            }
            links.insert(link, hooks);
        }
        Ok(links)
    }

    /// Adds the program, or puts it in the place of its predecessor in one step.
    pub(super) fn attach(
        &mut self,
        link: u32,
        hook: Hook,
        program: &Program,
        present: Option<&Hooks>,
    ) -> io::Result<()> {
        let filter_at = |info, name: String| {
            let mut filter = message(link, hook as u32, OUR_HANDLE, info);
            let options = [
                TcFilterBpfOption::ProgFd(program.fd.as_raw_fd().cast_unsigned()),
                TcFilterBpfOption::ProgName(name),
                TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
            ];
            filter.attributes =
                vec![TcAttribute::Kind("bpf".into()), TcAttribute::Options(options.map(TcOption::Bpf).into())];
            Request::NewTrafficFilter(filter)
        };
        match present.and_then(|hooks| hooks.ours.iter().find(|filter| filter.hook == hook)) {
            Some(filter) if filter.program == program.id => return Ok(()),
            Some(filter) => return self.change(filter_at(filter.info, filter.name.clone()), 0),
            None => {}
        }
        let added = present.is_none() && self.add_qdisc(link)?;
        let name = format!("{}{}", program.name, if added { WITH_QDISC } else { "" });
        // As early as possible, since another filter can end the search. A priority holds filters of one kind only.
        for priority in 1..=LAST_PRIORITY {
            let info = priority << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
            match self.change(filter_at(info, name.clone()), NLM_F_CREATE) {
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
                result => return result,
            }
        }
        Err(io::Error::other(format!(
            "the kernel refuses it at priorities 1 to {LAST_PRIORITY}; other filters may hold them"
        )))
    }

    /// Removes MoorLB's filters, and the qdisc too if MoorLB added it and nobody else uses it.
    pub(super) fn detach(&mut self, link: u32, hooks: &Hooks) -> io::Result<()> {
        if !hooks.shared && hooks.ours.iter().any(|filter| filter.name.ends_with(WITH_QDISC)) {
            return self.change(Request::DelQueueDiscipline(clsact(link)), 0);
        }
        for filter in &hooks.ours {
            self.change(Request::DelTrafficFilter(message(link, filter.hook as u32, OUR_HANDLE, filter.info)), 0)?;
        }
        Ok(())
    }

    fn add_qdisc(&mut self, link: u32) -> io::Result<bool> {
        match self.change(Request::NewQueueDiscipline(clsact(link)), NLM_F_CREATE | NLM_F_EXCL) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            result => result.map(|()| true),
        }
    }

    fn change(&mut self, request: Request, flags: u16) -> io::Result<()> {
        unless_gone(self.0.change(request, flags))
    }

    fn dump(&mut self, request: Request) -> io::Result<Vec<Reply>> {
        let mut replies = Vec::new();
        unless_gone(self.0.dump(request, |reply| replies.push(reply)))?;
        Ok(replies)
    }
}

impl NetlinkDeserializable for Reply {
    type Error = DecodeError;

    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        let attributes = payload.get(TC_HEADER..).unwrap_or_default().to_vec();
        Ok(Self { header: TcHeader::parse(payload)?, attributes })
    }
}

impl Notices {
    pub(super) fn open() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        socket.add_membership(libc::RTNLGRP_TC)?;
        // A link that leaves the namespace loses its qdisc without a notice from tc.
        socket.add_membership(libc::RTNLGRP_LINK)?;
        socket.set_non_blocking(true)?;
        Ok(Self { socket, buffer: Vec::with_capacity(DATAGRAM) })
    }

    /// Whether any of the `chosen` links may have changed since the last call.
    pub(super) fn take(&mut self, chosen: impl Fn(u32) -> bool) -> bool {
        let mut changed = false;
        for _ in 0..MOST_NOTICES {
            self.buffer.clear();
            match self.socket.recv(&mut self.buffer, 0) {
                Ok(_) => changed |= netlink::messages(&self.buffer).filter_map(link_of).any(&chosen),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return changed,
                // Notices were lost.
                Err(_) => changed = true,
            }
        }
        true
    }
}

/// Messages about links and about tc have the index in the same place.
fn link_of(message: &[u8]) -> Option<u32> {
    message.get(20..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

/// A link that has just gone needs nothing attached or removed.
fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(()),
        result => result,
    }
}

fn our_filter(hook: Hook, header: &TcHeader, attributes: &[u8]) -> Option<Filter> {
    let options = attribute(attributes, ATTRIBUTE_OPTIONS)?;
    let name = String::from_utf8(attribute(&options, OPTION_NAME)?).ok()?.trim_end_matches('\0').to_owned();
    let program = u32::from_ne_bytes(attribute(&options, OPTION_ID)?.try_into().ok()?);
    let ours = u32::from(header.handle) == OUR_HANDLE && name.starts_with("moorlb");
    ours.then_some(Filter { hook, info: header.info, name, program })
}

fn attribute(attributes: &[u8], kind: u16) -> Option<Vec<u8>> {
    NlasIterator::new(attributes).map_while(Result::ok).find(|nla| nla.kind() == kind).map(|nla| nla.value().to_vec())
}

fn clsact(link: u32) -> TcMessage {
    let mut qdisc = message(link, QDISC, 0xffff_0000, 0);
    qdisc.attributes.push(TcAttribute::Kind("clsact".into()));
    qdisc
}

fn message(link: u32, parent: u32, handle: u32, info: u32) -> TcMessage {
    let mut message = TcMessage::with_index(link.cast_signed());
    message.header.parent = parent.into();
    message.header.handle = handle.into();
    message.header.info = info;
    message
}
