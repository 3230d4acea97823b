//! DHCP messages in Ethernet frames.

use std::net::Ipv4Addr;
use std::time::Duration;

use etherparse::{LinkSlice, PacketBuilder, SlicedPacket, TransportSlice};
use moorlb_net::Mac;
use moorlb_net::lease::Server;
pub(super) use smoltcp::wire::DhcpMessageType as Kind;
use smoltcp::wire::{DHCP_CLIENT_PORT, DHCP_SERVER_PORT, DhcpOption, DhcpPacket, DhcpRepr, EthernetAddress};

const HOST_NAME: u8 = 12;
const MESSAGE: u8 = 56;
/// The subnet mask, the router, and the three times. Some servers ignore a client that asks for nothing.
const PARAMETERS: [u8; 5] = [1, 3, 51, 58, 59];
/// RFC 1542: relay agents may drop a shorter message.
const LEAST_LENGTH: usize = 300;

/// What a client sends.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Request {
    pub(super) kind: Kind,
    pub(super) transaction: u32,
    pub(super) elapsed: Duration,
    pub(super) mac: Mac,
    pub(super) host_name: Option<String>,
    /// The address that it has a lease on, which is also the packet's source.
    pub(super) own: Option<Ipv4Addr>,
    pub(super) requested: Option<Ipv4Addr>,
    /// For the server identifier.
    pub(super) chosen: Option<Ipv4Addr>,
    /// `None` broadcasts.
    pub(super) to: Option<Server>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Reply {
    pub(super) kind: Kind,
    pub(super) transaction: u32,
    pub(super) mac: Mac,
    pub(super) address: Ipv4Addr,
    pub(super) server: Server,
    pub(super) lease: Option<Duration>,
    pub(super) renewal: Option<Duration>,
    pub(super) rebinding: Option<Duration>,
    pub(super) message: String,
}

impl Request {
    /// The frame is from the link's own MAC, so that no switch has to learn another.
    pub(super) fn frame(&self, link: Mac) -> Option<Vec<u8>> {
        let name = self.host_name.as_ref().map(|name| DhcpOption { kind: HOST_NAME, data: name.as_bytes() });
        let source = self.own.unwrap_or(Ipv4Addr::UNSPECIFIED);
        let wants_an_answer = matches!(self.kind, Kind::Discover | Kind::Request);
        let message = DhcpRepr {
            secs: self.elapsed.as_secs().try_into().unwrap_or(u16::MAX),
            client_ip: source,
            // No link has that MAC, so an answer to it would not arrive.
            broadcast: wants_an_answer && self.own.is_none(),
            requested_ip: self.requested,
            client_identifier: Some(EthernetAddress(self.mac.0)),
            server_identifier: self.chosen,
            parameter_request_list: wants_an_answer.then_some(&PARAMETERS),
            additional_options: name.as_slice(),
            ..blank(self.kind, self.transaction, self.mac)
        };
        let to = self.to.unwrap_or(Server { address: Ipv4Addr::BROADCAST, via: Mac::BROADCAST });
        frame(&message, (link, source, DHCP_CLIENT_PORT), (to.via, to.address, DHCP_SERVER_PORT))
    }
}

impl Reply {
    pub(super) fn decode(frame: &[u8]) -> Option<Self> {
        let (via, payload) = payload_for(DHCP_CLIENT_PORT, frame)?;
        let packet = DhcpPacket::new_checked(payload).ok()?;
        let message = DhcpRepr::parse(&packet).ok()?;
        let seconds = |seconds: Option<u32>| seconds.map(|seconds| Duration::from_secs(seconds.into()));
        let text = packet.options().find(|option| option.kind == MESSAGE).map(|option| option.data).unwrap_or_default();
        Some(Self {
            kind: message.message_type,
            transaction: message.transaction_id,
            mac: Mac(message.client_hardware_address.0),
            address: message.your_ip,
            server: Server { address: message.server_identifier?, via },
            lease: seconds(message.lease_duration),
            renewal: seconds(message.renew_duration),
            rebinding: seconds(message.rebind_duration),
            message: String::from_utf8_lossy(text).trim_end_matches('\0').to_owned(),
        })
    }
}

/// With the frame's source.
pub(super) fn payload_for(port: u16, frame: &[u8]) -> Option<(Mac, &[u8])> {
    let sliced = SlicedPacket::from_ethernet(frame).ok()?;
    let (LinkSlice::Ethernet2(link), TransportSlice::Udp(udp)) = (sliced.link?, sliced.transport?) else { return None };
    (udp.destination_port() == port).then(|| (Mac(link.source()), udp.payload()))
}

pub(super) fn blank(kind: Kind, transaction: u32, mac: Mac) -> DhcpRepr<'static> {
    DhcpRepr {
        message_type: kind,
        transaction_id: transaction,
        secs: 0,
        client_hardware_address: EthernetAddress(mac.0),
        client_ip: Ipv4Addr::UNSPECIFIED,
        your_ip: Ipv4Addr::UNSPECIFIED,
        server_ip: Ipv4Addr::UNSPECIFIED,
        router: None,
        subnet_mask: None,
        relay_agent_ip: Ipv4Addr::UNSPECIFIED,
        broadcast: false,
        requested_ip: None,
        client_identifier: None,
        server_identifier: None,
        parameter_request_list: None,
        dns_servers: None,
        max_size: None,
        lease_duration: None,
        renew_duration: None,
        rebind_duration: None,
        additional_options: &[],
    }
}

type End = (Mac, Ipv4Addr, u16);

pub(super) fn frame(message: &DhcpRepr<'_>, from: End, to: End) -> Option<Vec<u8>> {
    let mut payload = vec![0; message.buffer_len().max(LEAST_LENGTH)];
    message.emit(&mut DhcpPacket::new_unchecked(&mut payload)).ok()?;
    let headers = PacketBuilder::ethernet2(from.0.0, to.0.0).ipv4(from.1.octets(), to.1.octets(), 64).udp(from.2, to.2);
    let mut frame = Vec::new();
    headers.write_to_vec(&mut frame, &payload).ok()?;
    Some(frame)
}
