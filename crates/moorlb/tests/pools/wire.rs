//! Raw frames on a lab host's link.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use moorlb_announce::l2::neighbor::{Body, ETHER_TYPE_ARP, ETHER_TYPE_IPV6, Message};
use moorlb_kernel::links;
use moorlb_kernel::packet::PacketSocket;
use moorlb_lab::Host;
use moorlb_net::{Link, Mac};

/// Runs `work` with a socket for one EtherType on the host's `eth0`.
pub(crate) fn tap<T: Send>(host: &Host, ether_type: u16, work: impl FnOnce(&PacketSocket, &Link) -> T + Send) -> T {
    host.enter(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
        let links = runtime.block_on(links::read()).expect("the host's links");
        let (link, _context) = (links.named("eth0").expect("the host has eth0"), runtime.enter());
        work(&PacketSocket::open(link.index, ether_type).expect("a packet socket"), link)
    })
}

pub(crate) fn drain(socket: &PacketSocket) -> Vec<Vec<u8>> {
    let mut buffer = [0; 1514];
    std::iter::from_fn(|| socket.receive(&mut buffer).map(|length| buffer[..length].to_vec())).collect()
}

/// Every MAC that `host` is given when it asks for `address`: a neighbour cache would show only one.
pub(crate) fn answers(host: &Host, address: IpAddr) -> BTreeSet<String> {
    tap(host, if address.is_ipv4() { ETHER_TYPE_ARP } else { ETHER_TYPE_IPV6 }, |socket, link| {
        let own = link.addresses.iter().map(|own| own.addr()).find(|own| own.is_ipv4() == address.is_ipv4());
        let from = link.mac.expect("an Ethernet link");
        let ask = Message {
            from,
            to: Mac::BROADCAST,
            body: Body::Request { target: address, requester: own, requester_mac: from },
        };
        socket.send(&ask.encode()).expect("the link is up");
        std::thread::sleep(Duration::from_millis(250));
        let bindings = drain(socket).into_iter().filter_map(|frame| Message::decode(&frame)?.binding());
        bindings.filter(|(bound, _)| *bound == address).map(|(_, mac)| mac.to_string()).collect()
    })
}
