//! Attaches the program to links as a tc filter.
//!
//! Unlike a BPF link, a filter outlives its process without a mounted file system, and can be found again by looking
//! at the links of this network namespace.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkMessage,
    NlasIterator,
};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;
use rtnetlink::packet_route::RouteNetlinkMessage as Request;
use rtnetlink::packet_route::tc::{TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHeader, TcMessage, TcOption};

use super::object::Program;

const QDISC: u32 = 0xffff_fff1;
const OUR_HANDLE: u32 = 0x4d4c;
/// Ends the name of a filter whose qdisc MoorLB added, and so has to remove.
const WITH_QDISC: &str = "+clsact";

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

pub(super) struct Tc(Socket);

impl Hooks {
    pub(super) fn programs(&self) -> impl Iterator<Item = u32> {
        self.ours.iter().map(|filter| filter.program)
    }
}

impl Tc {
    pub(super) fn open() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        Ok(Self(socket))
    }

    /// The links that can have filters on incoming packets.
    pub(super) fn survey(&self) -> io::Result<BTreeMap<u32, Hooks>> {
        let mut links = BTreeMap::new();
        for (qdisc, attributes) in self.ask(Request::GetQueueDiscipline(TcMessage::default()), NLM_F_DUMP)? {
            if u32::from(qdisc.parent) != QDISC {
                continue;
            }
            let link = qdisc.index.cast_unsigned();
            let ingress_only = attribute(&attributes, ATTRIBUTE_KIND).is_some_and(|kind| kind.starts_with(b"ingress"));
            let mut hooks = Hooks { ingress_only, ..Hooks::default() };
            for hook in [Hook::Ingress, Hook::Egress].into_iter().take(if ingress_only { 1 } else { 2 }) {
                let filters = self.ask(Request::GetTrafficFilter(message(link, hook as u32, 0, 0)), NLM_F_DUMP)?;
                // An entry without a handle only heads the filters of one priority.
                for (header, attributes) in filters.iter().filter(|(header, _)| u32::from(header.handle) != 0) {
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
    pub(super) fn attach(&self, link: u32, hook: Hook, program: &Program, present: Option<&Hooks>) -> io::Result<()> {
        let set = |info, name: String, flags| {
            let mut filter = message(link, hook as u32, OUR_HANDLE, info);
            let options = [
                TcFilterBpfOption::ProgFd(program.fd.as_raw_fd().cast_unsigned()),
                TcFilterBpfOption::ProgName(name),
                TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
            ];
            filter.attributes =
                vec![TcAttribute::Kind("bpf".into()), TcAttribute::Options(options.map(TcOption::Bpf).into())];
            self.ask(Request::NewTrafficFilter(filter), flags).map(drop)
        };
        match present.and_then(|hooks| hooks.ours.iter().find(|filter| filter.hook == hook)) {
            Some(filter) if filter.program == program.id => return Ok(()),
            Some(filter) => return set(filter.info, filter.name.clone(), 0),
            None => {}
        }
        let added = present.is_none() && self.add_qdisc(link)?;
        let name = format!("{}{}", program.name, if added { WITH_QDISC } else { "" });
        // As early as possible, since another filter can end the search. A priority holds filters of one kind only.
        let mut result = Ok(());
        for priority in 1..=16 {
            let info = priority << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
            result = set(info, name.clone(), NLM_F_CREATE);
            if !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput) {
                break;
            }
        }
        result
    }

    /// Removes MoorLB's filters, and the qdisc too if MoorLB added it and nobody else uses it.
    pub(super) fn detach(&self, link: u32, hooks: &Hooks) -> io::Result<()> {
        if !hooks.shared && hooks.ours.iter().any(|filter| filter.name.ends_with(WITH_QDISC)) {
            return self.ask(Request::DelQueueDiscipline(clsact(link)), 0).map(drop);
        }
        for filter in &hooks.ours {
            self.ask(Request::DelTrafficFilter(message(link, filter.hook as u32, OUR_HANDLE, filter.info)), 0)?;
        }
        Ok(())
    }

    fn add_qdisc(&self, link: u32) -> io::Result<bool> {
        match self.ask(Request::NewQueueDiscipline(clsact(link)), NLM_F_CREATE | NLM_F_EXCL) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            result => result.map(|_| true),
        }
    }

    /// Leaves the replies' attributes unparsed: one foreign filter that cannot be read must not hide ours.
    fn ask(&self, request: Request, flags: u16) -> io::Result<Vec<(TcHeader, Vec<u8>)>> {
        let mut request = NetlinkMessage::from(request);
        request.header.flags = NLM_F_REQUEST | flags | if flags == NLM_F_DUMP { 0 } else { NLM_F_ACK };
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.0.send(&bytes, 0)?;
        let mut replies = Vec::new();
        loop {
            let (datagram, _) = self.0.recv_from_full()?;
            let mut rest = &datagram[..];
            while let Some(&[a, b, c, d, e, f, ..]) = rest.first_chunk::<16>() {
                let length = u32::from_ne_bytes([a, b, c, d]) as usize;
                let payload = rest.get(16..length).ok_or(io::ErrorKind::InvalidData)?;
                if [NLMSG_DONE, NLMSG_ERROR].contains(&u16::from_ne_bytes([e, f])) {
                    let code = payload.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code));
                    // A link that has just gone needs nothing attached or removed.
                    let failed = code < 0 && code != -libc::ENODEV;
                    return if failed { Err(io::Error::from_raw_os_error(-code)) } else { Ok(replies) };
                }
                let header = TcHeader::parse(payload).map_err(io::Error::other)?;
                replies.push((header, payload.get(20..).unwrap_or_default().to_vec()));
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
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
    (message.header.parent, message.header.handle, message.header.info) = (parent.into(), handle.into(), info);
    message
}
