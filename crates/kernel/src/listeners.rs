//! The ports that the host's own processes listen on.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::{fs, io};

use moorlb_net::{Listener, Port, Protocol};
use netlink_packet_sock_diag::SockDiagMessage;
use netlink_packet_sock_diag::constants::{AF_INET, AF_INET6};
use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, SocketId, StateFlags};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;

use crate::netlink::Netlink;

/// Listening TCP and SCTP sockets and unconnected UDP ones. Sorted.
pub fn read() -> Vec<Listener> {
    let mut sockets = Vec::new();
    for (protocol, table, state) in [(Protocol::Tcp, "tcp", "0A"), (Protocol::Udp, "udp", "07")] {
        // Some kernels are built without socket diagnostics. /proc is slower, since it visits every connection.
        sockets.extend(diagnose(protocol).unwrap_or_else(|_| {
            let tables = [table.to_owned(), format!("{table}6")].map(|table| net_file(&table));
            tables.iter().flat_map(|text| parse_sockets(text, protocol, state)).collect()
        }));
    }
    // Asking the kernel about SCTP would load its module, which breaks SCTP stacks in user space.
    sockets.extend(parse_sctp(&net_file("sctp/eps")));
    let reachable = sockets.into_iter().filter(|listener| listener.port.number != 0);
    reachable.collect::<BTreeSet<_>>().into_iter().collect()
}

/// The ports that the kernel gives to sockets that ask for none.
pub fn ephemeral_ports() -> RangeInclusive<u16> {
    let text = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let mut ends = text.split_whitespace().filter_map(|end| end.parse().ok());
    ends.next().unwrap_or(32768)..=ends.next().unwrap_or(60999)
}

fn net_file(name: &str) -> String {
    fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap_or_default()
}

fn diagnose(protocol: Protocol) -> io::Result<Vec<Listener>> {
    let mut netlink = Netlink::open(NETLINK_SOCK_DIAG)?;
    let mut found = Vec::new();
    for (family, socket_id) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
        let states = if protocol == Protocol::Udp { StateFlags::CLOSE } else { StateFlags::LISTEN };
        let extensions = ExtensionFlags::empty();
        let request = InetRequest { family, protocol: protocol.number(), extensions, states, socket_id };
        netlink.dump(SockDiagMessage::InetRequest(request), |message| {
            if let SockDiagMessage::InetResponse(socket) = message {
                let id = &socket.header.socket_id;
                let port = Port { protocol, number: id.source_port };
                found.extend(bound(port, id.source_address, socket.nlas.contains(&Nla::SkV6Only(true))));
            }
        })?;
    }
    Ok(found)
}

/// A socket on `::` takes IPv4 too, unless it is IPv6 only.
fn bound(port: Port, address: IpAddr, v6_only: bool) -> impl Iterator<Item = Listener> {
    let dual = (address.is_ipv6() && address.is_unspecified() && !v6_only).then_some(Ipv4Addr::UNSPECIFIED.into());
    dual.into_iter().chain([address.to_canonical()]).map(move |address| Listener { port, address })
}

/// Reads a table like /proc/net/tcp, which prints an address as 32-bit words in the host's byte order.
fn parse_sockets(table: &str, protocol: Protocol, state: &str) -> Vec<Listener> {
    let socket = |line: &str| {
        let [_, local, _, found, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
        let (address, port) = local.split_once(':').filter(|_| found == state)?;
        let words = (0..address.len()).step_by(8).map(|at| u32::from_str_radix(address.get(at..at + 8)?, 16).ok());
        let bytes: Vec<_> = words.collect::<Option<Vec<_>>>()?.into_iter().flat_map(u32::to_ne_bytes).collect();
        let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
        let address = v4.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?;
        Some(bound(Port { protocol, number: u16::from_str_radix(port, 16).ok()? }, address, false))
    };
    table.lines().filter_map(socket).flatten().collect()
}

/// Reads /proc/net/sctp/eps: the port is the sixth column, and addresses follow the eighth.
fn parse_sctp(table: &str) -> Vec<Listener> {
    let mut found = Vec::new();
    for columns in table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>()) {
        let Some(number) = columns.get(5).and_then(|port| port.parse().ok()) else { continue };
        for address in columns.iter().skip(8).filter_map(|address| address.parse().ok()) {
            found.extend(bound(Port { protocol: Protocol::Sctp, number }, address, false));
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn show(listeners: Vec<Listener>) -> Vec<String> {
        listeners.iter().map(|listener| format!("{} {}", listener.address, listener.port)).collect()
    }

    #[test]
    fn proc_tables_give_listeners_and_not_connections() {
        let word = u32::from_ne_bytes([192, 0, 2, 1]);
        let table = format!(
            "  sl  local_address rem_address   st\n\
             0: {word:08X}:0016 00000000:0000 0A 0\n\
             1: {word:08X}:0050 {word:08X}:9000 01 0\n\
             2: {:032}:01BB {0:032}:0000 0A 0\n",
            0
        );
        assert_eq!(
            show(parse_sockets(&table, Protocol::Tcp, "0A")),
            ["192.0.2.1 TCP/22", "0.0.0.0 TCP/443", ":: TCP/443"]
        );
    }

    #[test]
    fn an_sctp_endpoint_listens_on_each_of_its_addresses() {
        let table = " ENDPT SOCK STY SST HBKT LPORT UID INODE LADDRS\nff ff 2 10 29 3868 0 2261 192.0.2.1 192.0.2.2\n";
        assert_eq!(show(parse_sctp(table)), ["192.0.2.1 SCTP/3868", "192.0.2.2 SCTP/3868"]);
    }

    #[test]
    fn diagnostics_and_proc_agree_on_a_real_socket() {
        let socket = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = socket.local_addr().unwrap();
        let expected =
            Listener { port: Port { protocol: Protocol::Tcp, number: address.port() }, address: address.ip() };
        assert!(diagnose(Protocol::Tcp).unwrap().contains(&expected));
        assert!(parse_sockets(&net_file("tcp"), Protocol::Tcp, "0A").contains(&expected));
        assert!(read().contains(&expected));
    }
}
