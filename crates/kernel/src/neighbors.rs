//! The kernel's neighbours, where its own ARP or NDP finds a MAC late or not at all.

use std::io;
use std::net::IpAddr;

use futures::TryStreamExt;
use moorlb_net::Mac;
use rtnetlink::packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState};

use crate::links;

/// The neighbours, each with its link, that the kernel has asked for in vain and holds packets for.
pub async fn awaited() -> io::Result<Vec<(u32, IpAddr)>> {
    let entries = list(&links::connect()?).await?;
    let address = |attribute: &NeighbourAttribute| match attribute {
        NeighbourAttribute::Destination(NeighbourAddress::Inet(address)) => Some(IpAddr::V4(*address)),
        NeighbourAttribute::Destination(NeighbourAddress::Inet6(address)) => Some(IpAddr::V6(*address)),
        _ => None,
    };
    let awaited = entries.iter().filter(|entry| entry.header.state == NeighbourState::Incomplete);
    Ok(awaited.filter_map(|entry| Some((entry.header.ifindex, entry.attributes.iter().find_map(address)?))).collect())
}

/// Acts as an answer would: the entry ages like any other, so nothing needs removing. A static entry is left alone.
pub async fn confirm(link: u32, address: IpAddr, mac: Mac) -> io::Result<()> {
    let handle = links::connect()?;
    let destination = NeighbourAttribute::Destination(match address {
        IpAddr::V4(address) => NeighbourAddress::Inet(address),
        IpAddr::V6(address) => NeighbourAddress::Inet6(address),
    });
    let is_static = |entry: &NeighbourMessage| {
        entry.header.ifindex == link
            && matches!(entry.header.state, NeighbourState::Permanent | NeighbourState::Noarp)
            && entry.attributes.contains(&destination)
    };
    if list(&handle).await?.iter().any(is_static) {
        return Ok(());
    }
    let request = handle.neighbours().add(link, address).link_layer_address(&mac.0);
    request.state(NeighbourState::Reachable).replace().execute().await.map_err(io::Error::other)
}

async fn list(handle: &rtnetlink::Handle) -> io::Result<Vec<NeighbourMessage>> {
    handle.neighbours().get().execute().try_collect().await.map_err(io::Error::other)
}
