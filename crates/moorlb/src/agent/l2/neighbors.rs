//! Finds the MACs of gateways and other neighbours where the kernel would not, or only late.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use futures::future::join_all;
use moorlb_agent::L2Facts;
use moorlb_announce::l2::neighbor::{ETHER_TYPE_ARP, ETHER_TYPE_IPV6, Message};
use moorlb_kernel::neighbors;
use moorlb_kernel::packet::PacketSocket;
use moorlb_net::{Link, Mac, ReturnPath};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

/// The kernel trusts an entry for 15 s at least.
const REFRESH: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// Switches limit ARP.
const MOST_AT_ONCE: usize = 6;

type Gateways = BTreeMap<(u32, IpAddr), Link>;

/// For the links where this node has no address in the gateway's subnet. The kernel would ask from another link's
/// address, which routers ignore, or for IPv6 perhaps not at all.
pub(super) async fn keep_gateways_resolved(mut paths: watch::Receiver<Option<Vec<ReturnPath>>>) {
    let mut failing = false;
    loop {
        let gateways = off_subnet(paths.borrow_and_update().as_deref());
        let resolve = async |((_, gateway), link): (&(u32, IpAddr), &Link)| {
            let error = resolve(link, *gateway).await.err()?;
            Some(format!("{gateway} on {}: {error}", link.name))
        };
        let errors: Vec<_> = join_all(gateways.iter().map(resolve)).await.into_iter().flatten().collect();
        if !errors.is_empty() && !failing {
            tracing::warn!(?errors, "cannot find a pool's gateway; check the AddressPool's l2.gateways");
        }
        failing = !errors.is_empty();
        tokio::select! {
            changed = paths.wait_for(|paths| off_subnet(paths.as_deref()) != gateways) => if changed.is_err() { return },
            () = sleep(if failing { RETRY } else { REFRESH }), if !gateways.is_empty() => {}
        }
    }
}

/// Connections go to a node as soon as it answers again. The kernel, which has asked for its neighbours in vain
/// meanwhile, would hold their packets until its next try, for up to a second.
pub(super) async fn resolve_after_outages(mut facts: watch::Receiver<L2Facts>) {
    let mut before = facts.borrow().clone();
    while facts.changed().await.is_ok() {
        let now = facts.borrow_and_update().clone();
        let was_down = |link: &Link| before.links.named(&link.name).is_some_and(|link| !link.up);
        if now.links.iter().any(|link| link.up && was_down(link)) || !before.unreachable.is_subset(&now.unreachable) {
            let on_link = |(index, address)| Some((now.links.iter().find(|link| link.index == index)?, address));
            let mut awaited = Vec::from_iter(neighbors::awaited().await.into_iter().flatten().filter_map(on_link));
            awaited.sort_by_key(|(link, address)| (!link.gateways.contains(address), link.gateways.is_empty()));
            join_all(awaited.into_iter().take(MOST_AT_ONCE).map(|(link, address)| resolve(link, address))).await;
        }
        before = now;
    }
}

fn off_subnet(paths: Option<&[ReturnPath]>) -> Gateways {
    let paths = paths.into_iter().flatten().filter(|path| path.link.up && path.link.subnet_of(path.gateway).is_none());
    paths.map(|path| ((path.link.index, path.gateway), path.link.clone())).collect()
}

async fn resolve(link: &Link, neighbor: IpAddr) -> io::Result<()> {
    let Some(request) = Message::resolve(link, neighbor) else { return Ok(()) };
    let socket = PacketSocket::open(link.index, if neighbor.is_ipv4() { ETHER_TYPE_ARP } else { ETHER_TYPE_IPV6 })?;
    socket.send(&request.encode())?;
    let mac = timeout(ANSWER_TIMEOUT, answer(&socket, neighbor)).await.map_err(|_| io::Error::other("no answer"))?;
    neighbors::confirm(link.index, neighbor, mac).await
}

async fn answer(socket: &PacketSocket, neighbor: IpAddr) -> Mac {
    let mut buffer = [0; 1514];
    loop {
        poll_fn(|context| socket.poll_arrival(context)).await;
        while let Some(length) = socket.receive(&mut buffer) {
            let binding = Message::decode(&buffer[..length]).and_then(|message| message.binding());
            if let Some((_, mac)) = binding.filter(|(address, _)| *address == neighbor) {
                return mac;
            }
            // A flood must not hold up the agent's loop.
            tokio::task::consume_budget().await;
        }
    }
}
