//! Deleting tracked flows. A flow keeps its first translation for as long as packets keep coming.

use std::io;
use std::net::{IpAddr, SocketAddr};

use moorlb_net::{Family, Frontend, Port, Protocol};
use netlink_packet_core::Nla;
use netlink_packet_netfilter::conntrack::{ConntrackAttribute, ConntrackMessage, IPTuple, ProtoTuple, Tuple};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily};
use netlink_sys::protocols::NETLINK_NETFILTER;

use crate::netlink::Netlink;

const CTA_ID: u16 = 12;
const CTA_ZONE: u16 = 18;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Flow {
    pub(crate) client: IpAddr,
    /// What the client addressed.
    pub(crate) frontend: Frontend,
    /// Where its packets go. The frontend's own address if they are not translated.
    pub(crate) backend: SocketAddr,
}

impl Flow {
    pub(crate) fn is_translated(&self) -> bool {
        self.backend != self.frontend.socket_address()
    }
}

pub(crate) fn delete(family: Family, protocol: Protocol, is_stale: impl Fn(&Flow) -> bool) -> io::Result<()> {
    let family = if family == Family::V4 { NetfilterProtoFamily::IPv4 } else { NetfilterProtoFamily::IPv6 };
    let message = |inner: ConntrackMessage| NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), inner);
    let mut netlink = Netlink::open(NETLINK_NETFILTER)?;
    let mut stale = Vec::new();
    netlink.dump(message(ConntrackMessage::Get(Vec::new())), |entry| {
        if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(mut attributes)) = entry.inner
            && flow(&attributes, protocol).is_some_and(|flow| is_stale(&flow))
        {
            // These name one entry. A request without the tuple would empty the table.
            attributes.retain(|attribute| {
                matches!(attribute, ConntrackAttribute::CtaTupleOrig(_))
                    || [CTA_ZONE, CTA_ID].contains(&attribute.kind())
            });
            stale.push(attributes);
        }
    })?;
    for attributes in stale {
        match netlink.call(message(ConntrackMessage::Delete(attributes)), drop) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

fn flow(attributes: &[ConntrackAttribute], protocol: Protocol) -> Option<Flow> {
    let (mut original, mut reply) = (None, None);
    for attribute in attributes {
        match attribute {
            ConntrackAttribute::CtaTupleOrig(tuple) => original = ends(tuple, protocol),
            ConntrackAttribute::CtaTupleReply(tuple) => reply = ends(tuple, protocol),
            _ => {}
        }
    }
    let ((client, addressed), (backend, _)) = (original?, reply?);
    let frontend = Frontend { address: addressed.ip(), port: Port { protocol, number: addressed.port() } };
    Some(Flow { client: client.ip(), frontend, backend })
}

/// The source and the destination of a tuple of this protocol.
fn ends(tuple: &[Tuple], protocol: Protocol) -> Option<(SocketAddr, SocketAddr)> {
    let (mut addresses, mut ports) = ((None, None), (None, None));
    for part in tuple {
        match part {
            Tuple::Ip(fields) => fields.iter().for_each(|field| match field {
                IPTuple::SourceAddress(address) => addresses.0 = Some(*address),
                IPTuple::DestinationAddress(address) => addresses.1 = Some(*address),
                _ => {}
            }),
            Tuple::Proto(fields) if fields.contains(&ProtoTuple::Protocol(protocol.number().into())) => {
                fields.iter().for_each(|field| match field {
                    ProtoTuple::SourcePort(port) => ports.0 = Some(*port),
                    ProtoTuple::DestinationPort(port) => ports.1 = Some(*port),
                    _ => {}
                });
            }
            _ => {}
        }
    }
    Some((SocketAddr::new(addresses.0?, ports.0?), SocketAddr::new(addresses.1?, ports.1?)))
}
