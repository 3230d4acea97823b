//! The tunnel's links, and the routing that leads replies into it.
//!
//! A reply is routed before its source is translated back, so nftables marks it, and the mark selects a table whose one
//! route is the tunnel. Requests bear the mark too, for the reverse path filter, and skip that table.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr};

use moorlb_net::Family;
use moorlb_net::mark::Mark;
use moorlb_net::tunnel::{LINK, SPLITTER, Tunnel};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_sys::protocols::NETLINK_ROUTE;
use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_route::RouteNetlinkMessage as Request;
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage, AddressScope};
use rtnetlink::packet_route::link::{
    AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoData, InfoKind, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo,
    LinkMessage,
};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};

use crate::links::{OWN_PROTOCOL, tunnel_port};
use crate::netlink::Netlink;
use crate::return_path::{kernel_family, source_validation};

/// Just below those of the return paths.
const TABLE: u32 = 1_089_999;
const SKIP_PRIORITY: u32 = 1087;
const LOOKUP_PRIORITY: u32 = 1088;
const END_PRIORITY: u32 = 1089;

/// Enough to spread flows over a card's queues. Each port costs every connection tracker on the way an entry.
const SOURCE_PORTS: (u16, u16) = (61_000, 61_064);

/// As in `bpf/tunnel.h`.
const SPLITTER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 0];
const SPLITTER_ENDS: [Ipv4Addr; 2] = [Ipv4Addr::new(169, 254, 109, 1), Ipv4Addr::new(169, 254, 109, 2)];
/// A piece of this size, once wrapped, fits any IPv6 link.
const SPLITTER_MTU: u32 = 1200;

/// The indexes of the tunnel's links; 0 for one that is missing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Indexes {
    pub(super) link: u32,
    pub(super) splitter: u32,
}

pub(super) struct Devices(Netlink);

impl Devices {
    pub(super) fn open() -> io::Result<Self> {
        Netlink::open(NETLINK_ROUTE).map(Self)
    }

    /// Makes the links that are missing. They stay down, since the program is not on them yet.
    pub(super) fn create(&mut self, tunnel: &Tunnel) -> io::Result<Indexes> {
        if self.find(LINK)?.is_some_and(|link| port_of(&link) != Some(tunnel.port)) {
            self.delete(LINK)?;
        }
        let vxlan = vec![
            InfoVxlan::CollectMetadata(true),
            InfoVxlan::Learning(false),
            InfoVxlan::Port(tunnel.port),
            InfoVxlan::PortRange(SOURCE_PORTS),
        ];
        let kind = vec![LinkInfo::Kind(InfoKind::Vxlan), LinkInfo::Data(InfoData::Vxlan(vxlan))];
        let link = self.add(LINK, vec![LinkAttribute::LinkInfo(kind)])?;
        if tunnel.peers.iter().all(|peer| peer.address.is_ipv4()) {
            return self.delete(SPLITTER).map(|()| Indexes { link, splitter: 0 });
        }
        // A bridge without ports, because every kernel that runs pods can make one.
        let kind = LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Bridge)]);
        Ok(Indexes { link, splitter: self.add(SPLITTER, vec![kind, LinkAttribute::Address(SPLITTER_MAC.into())])? })
    }

    /// Brings the links up, where that is not so.
    pub(super) fn activate(&mut self, tunnel: &Tunnel, indexes: Indexes) -> io::Result<()> {
        self.bring_up(LINK, tunnel.mtu)?;
        if indexes.splitter != 0 {
            self.bring_up(SPLITTER, SPLITTER_MTU)?;
            self.create_unless_there(Request::NewAddress(splitter_address(indexes.splitter)))?;
        }
        Ok(())
    }

    /// Routes replies into the link, where that is not so. Returns why a family cannot be routed.
    pub(super) fn route_replies(&mut self, mark: Mark, link: u32) -> BTreeMap<Family, io::Error> {
        Family::BOTH.into_iter().filter_map(|family| Some((family, self.route(family, mark, link).err()?))).collect()
    }

    /// The routes go with their link.
    pub(super) fn remove(&mut self) -> io::Result<()> {
        [LINK, SPLITTER].into_iter().try_for_each(|name| self.delete(name))?;
        Family::BOTH.into_iter().try_for_each(|family| self.set_rules(family, &[]))
    }

    fn find(&mut self, name: &str) -> io::Result<Option<LinkMessage>> {
        let mut found = None;
        let take = |reply| found = if let Request::NewLink(link) = reply { Some(link) } else { None };
        match self.0.call(Request::GetLink(named(name, Vec::new())), take) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
            outcome => outcome.map(|()| found),
        }
    }

    fn add(&mut self, name: &str, attributes: Vec<LinkAttribute>) -> io::Result<u32> {
        if let Some(link) = self.find(name)? {
            return Ok(link.header.index);
        }
        self.0.change(Request::NewLink(named(name, attributes)), NLM_F_CREATE | NLM_F_EXCL)?;
        Ok(self.find(name)?.ok_or(io::ErrorKind::NotFound)?.header.index)
    }

    fn delete(&mut self, name: &str) -> io::Result<()> {
        match self.0.change(Request::DelLink(named(name, Vec::new())), 0) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(()),
            outcome => outcome,
        }
    }

    fn bring_up(&mut self, name: &str, mtu: u32) -> io::Result<()> {
        let flags = LinkFlags::Up | LinkFlags::Noarp;
        let is_ready =
            |link: LinkMessage| link.header.flags.contains(flags) && link.attributes.contains(&LinkAttribute::Mtu(mtu));
        if self.find(name)?.is_some_and(is_ready) {
            return Ok(());
        }
        let settings = |family| Request::SetLink(named(name, vec![LinkAttribute::AfSpecUnspec(vec![family])]));
        self.0.change(settings(AfSpecUnspec::Inet(vec![source_validation(1)])), 0)?;
        // It needs no address of its own. A kernel without IPv6 refuses this.
        self.0.change(settings(AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)])), 0).ok();
        let mut link = named(name, vec![LinkAttribute::Mtu(mtu)]);
        (link.header.flags, link.header.change_mask) = (flags, flags);
        self.0.change(Request::SetLink(link), 0)
    }

    fn route(&mut self, family: Family, mark: Mark, link: u32) -> io::Result<()> {
        let mut route = RouteMessageBuilder::<IpAddr>::new().table_id(TABLE);
        route.get_mut().header.address_family = kernel_family(family);
        let route = route.protocol(OWN_PROTOCOL.into()).output_interface(link).build();
        // First, because a kernel without policy routing would put the route into its main table.
        self.set_rules(family, &rules(family, mark))?;
        self.create_unless_there(Request::NewRoute(route))
    }

    /// A network manager may delete rules that it does not know.
    fn set_rules(&mut self, family: Family, wanted: &[RuleMessage]) -> io::Result<()> {
        let mut present = Vec::new();
        let take = |reply| present.extend(if let Request::NewRule(rule) = reply { Some(rule) } else { None });
        match self.0.dump(Request::GetRule(rule(family, RuleAction::Unspec, Vec::new())), take) {
            // The kernel has no policy routing for the family.
            Err(_) if wanted.is_empty() => return Ok(()),
            outcome => outcome?,
        }
        present.retain(|rule| {
            let is_ours = |one: &_| matches!(one, RuleAttribute::Priority(SKIP_PRIORITY..=END_PRIORITY));
            rule.header.family == kernel_family(family)
                && rule.attributes.contains(&RuleAttribute::Protocol(OWN_PROTOCOL.into()))
                && rule.attributes.iter().any(is_ours)
        });
        let is =
            |known: &RuleMessage, rule: &RuleMessage| rule.attributes.iter().all(|one| known.attributes.contains(one));
        for rule in wanted.iter().filter(|rule| !present.iter().any(|known| is(known, rule))) {
            self.create_unless_there(Request::NewRule(rule.clone()))?;
        }
        for stale in present.iter().filter(|known| !wanted.iter().any(|rule| is(known, rule))) {
            self.0.change(Request::DelRule(stale.clone()), 0)?;
        }
        Ok(())
    }

    fn create_unless_there(&mut self, request: Request) -> io::Result<()> {
        match self.0.change(request, NLM_F_CREATE | NLM_F_EXCL) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            outcome => outcome,
        }
    }
}

fn named(name: &str, attributes: Vec<LinkAttribute>) -> LinkMessage {
    let mut link = LinkMessage::default();
    link.attributes = [vec![LinkAttribute::IfName(name.to_owned())], attributes].concat();
    link
}

fn port_of(link: &LinkMessage) -> Option<u16> {
    let port = |one: &_| if let LinkAttribute::LinkInfo(info) = one { info.iter().find_map(tunnel_port) } else { None };
    link.attributes.iter().find_map(port)
}

fn splitter_address(link: u32) -> AddressMessage {
    let [own, far] = SPLITTER_ENDS.map(IpAddr::V4);
    let mut address = AddressMessage::default();
    address.header.family = kernel_family(Family::V4);
    (address.header.index, address.header.prefix_len, address.header.scope) = (link, 32, AddressScope::Link);
    address.attributes = vec![AddressAttribute::Local(own), AddressAttribute::Address(far)];
    address
}

fn rule(family: Family, action: RuleAction, attributes: Vec<RuleAttribute>) -> RuleMessage {
    let mut rule = RuleMessage::default();
    (rule.header.family, rule.header.action) = (kernel_family(family), action);
    rule.attributes = attributes;
    rule
}

/// In an order in which no request is ever routed back into the tunnel.
fn rules(family: Family, Mark { value, mask }: Mark) -> [RuleMessage; 3] {
    use RuleAttribute::{FwMark, FwMask, Goto, Iifname, Priority, Protocol, Table};
    let own = |action, priority, more: &[RuleAttribute]| {
        rule(family, action, [&[Priority(priority), Protocol(OWN_PROTOCOL.into())], more].concat())
    };
    [
        own(RuleAction::Nop, END_PRIORITY, &[]),
        own(RuleAction::Goto, SKIP_PRIORITY, &[Iifname(LINK.to_owned()), Goto(END_PRIORITY)]),
        own(RuleAction::ToTable, LOOKUP_PRIORITY, &[FwMark(value), FwMask(mask), Table(TABLE)]),
    ]
}
