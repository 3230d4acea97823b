//! Runs the DHCP clients, with a socket open on each link only while an answer may arrive.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::future::poll_fn;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::Poll;

use moorlb_agent::L2Facts;
use moorlb_announce::dhcp::{Clients, Clock, Status};
use moorlb_api::l2::LeaseReport;
use moorlb_kernel::packet::PacketSocket;
use moorlb_net::lease::Trouble;
use moorlb_plan::node::L2Plan;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::set;

/// Frames read from one socket before the timers get their turn.
const BATCH: usize = 512;

pub(super) async fn keep_leased(
    mut plans: watch::Receiver<Option<Arc<L2Plan>>>,
    mut facts: watch::Receiver<L2Facts>,
    reports: watch::Sender<Vec<LeaseReport>>,
) {
    let started = Instant::now();
    let mut clients = Clients::new(rand::random());
    let mut sockets = BTreeMap::<u32, PacketSocket>::new();
    let (mut is_wanted, mut has_backlog) = (false, false);
    loop {
        let deadline = clients.deadline().map(|deadline| started + deadline);
        let has_news = tokio::select! {
            changed = plans.changed() => if changed.is_ok() { true } else { return },
            Ok(()) = facts.changed(), if is_wanted => true,
            () = sleep_until(deadline.unwrap_or(started)), if deadline.is_some() => false,
            () = tokio::task::yield_now(), if has_backlog => false,
            () = poll_fn(|context| {
                let arrivals = sockets.values().filter(|socket| socket.poll_arrival(context).is_ready());
                if arrivals.count() > 0 { Poll::Ready(()) } else { Poll::Pending }
            }) => false,
        };
        let clock = Clock { now: started.elapsed(), unix: moorlb_cluster::now() };
        if has_news {
            // The holdings first: they follow the plan, and a lease that has left both is to be released.
            let L2Facts { links, holdings, .. } = facts.borrow_and_update().clone();
            let plan = plans.borrow_and_update().clone().unwrap_or_default();
            let holds = |address| holdings.binary_search_by_key(&IpAddr::V4(address), |held| held.address).is_ok();
            clients.follow(&plan.leases, &links, holds, clock);
            is_wanted = !plan.leases.is_empty();
        }
        has_backlog = false;
        let mut buffer = [0; 1514];
        for (link, socket) in &sockets {
            let mut receive =
                || socket.receive(&mut buffer).map(|length| clients.receive(*link, &buffer[..length], clock));
            has_backlog |= std::iter::from_fn(&mut receive).take(BATCH).count() == BATCH;
        }
        for (link, frame) in clients.tick(clock.now) {
            if let Err(error) = send(&mut sockets, link, &frame) {
                tracing::warn!(%error, "cannot send to the DHCP server");
            }
        }
        set(&reports, clients.status().map(describe).collect());
        let listening = clients.listening();
        for (_, socket) in sockets.extract_if(.., |link, _| !listening.contains(link)) {
            // Closing one takes milliseconds.
            tokio::task::spawn_blocking(|| drop(socket));
        }
    }
}

fn send(sockets: &mut BTreeMap<u32, PacketSocket>, link: u32, frame: &[u8]) -> std::io::Result<()> {
    match sockets.entry(link) {
        Entry::Occupied(open) => open.get().send(frame),
        Entry::Vacant(place) => place.insert(PacketSocket::open_for_dhcp(link)?).send(frame),
    }
}

fn describe(Status { mac, granted, trouble, message }: Status) -> LeaseReport {
    LeaseReport {
        mac: mac.to_string(),
        address: granted.map(|granted| granted.address),
        expires: granted.map(|granted| granted.expires),
        server: granted.map(|granted| granted.server.address),
        via: granted.map(|granted| granted.server.via.to_string()),
        trouble: trouble.map(Trouble::name),
        message,
    }
}
