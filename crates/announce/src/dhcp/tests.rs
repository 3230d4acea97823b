//! One lease against a scripted server, in simulated time.

use std::time::Duration;

use moorlb_net::Link;
use moorlb_net::lease::{Server, WantedLease};
use smoltcp::wire::{DHCP_CLIENT_PORT, DHCP_SERVER_PORT, DhcpOption, DhcpPacket, DhcpRepr};

use super::packet::{self, Kind};
use super::*;

const LEASE: Mac = Mac([2, 1, 2, 3, 4, 5]);
const NODE: Mac = Mac([2, 0, 0, 0, 0, 11]);
const ROUTER: Mac = Mac([2, 0, 0, 0, 0, 1]);
const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const FIRST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 100);
const SECOND: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 101);
const EPOCH: i64 = 1_800_000_000;

struct Scene {
    clients: Clients,
    now: Time,
    transaction: u32,
}

fn asking() -> WantedLease {
    WantedLease {
        host_name: "web-shop".into(),
        link: Some("eth0".into()),
        is_assigned_here: true,
        ..Default::default()
    }
}

fn granted(seconds_left: i64) -> Option<Granted> {
    Some(Granted { address: FIRST, expires: EPOCH + seconds_left, server: Server { address: SERVER, via: ROUTER } })
}

fn holding(seconds_left: i64) -> WantedLease {
    WantedLease { is_assigned_here: false, granted: granted(seconds_left), ..asking() }
}

impl Scene {
    fn new(wanted: WantedLease) -> Self {
        let mut scene = Self { clients: Clients::new(1), now: Time::ZERO, transaction: 0 };
        scene.follow(&[(LEASE, wanted)].into(), true);
        scene
    }

    /// With a lease of 1,000 s on the first address.
    fn bound() -> Self {
        let mut scene = Self::new(asking());
        assert_eq!(scene.next(), "0 Discover to all");
        scene.reply(Kind::Offer, FIRST);
        assert_eq!(scene.next(), "0 Request to all for 192.0.2.100 of 192.0.2.1");
        scene.reply(Kind::Ack, FIRST);
        scene
    }

    fn clock(&self) -> Clock {
        Clock { now: self.now, unix: EPOCH + self.now.as_secs().cast_signed() }
    }

    fn follow(&mut self, leases: &Leases, holds: bool) {
        let link = Link { index: 2, name: "eth0".into(), mac: Some(NODE), up: true, ..Link::default() };
        self.clients.follow(leases, &Links(vec![link]), |_| holds, self.clock());
    }

    /// Waits for the next message, and describes it after the second in which it was sent.
    fn next(&mut self) -> String {
        let frame = loop {
            self.now = self.clients.deadline().unwrap().max(self.now);
            if let Some((_, frame)) = self.clients.tick(self.now).pop() {
                break frame;
            }
        };
        let (source, payload) = packet::payload_for(DHCP_SERVER_PORT, &frame).unwrap();
        let packet = DhcpPacket::new_checked(payload).unwrap();
        let message = DhcpRepr::parse(&packet).unwrap();
        assert_eq!((source, message.client_identifier.unwrap().0), (NODE, LEASE.0));
        self.transaction = message.transaction_id;
        let own = Some(message.client_ip).filter(|own| !own.is_unspecified());
        let parts = [("from", own), ("for", message.requested_ip), ("of", message.server_identifier)];
        let parts: String =
            parts.iter().filter_map(|(word, address)| Some(format!(" {word} {}", (*address)?))).collect();
        let to = if frame[..6] == ROUTER.0 { "the server" } else { "all" };
        format!("{} {:?} to {to}{parts}", self.now.as_secs(), message.message_type)
    }

    /// The same without the time, which has jitter.
    fn next_untimed(&mut self) -> String {
        self.next().split_once(' ').unwrap().1.to_owned()
    }

    fn frame(&self, kind: Kind, address: Ipv4Addr) -> Vec<u8> {
        let message = DhcpRepr {
            your_ip: address,
            server_identifier: Some(SERVER),
            lease_duration: Some(1000),
            additional_options: &[DhcpOption { kind: 56, data: b"why" }],
            ..packet::blank(kind, self.transaction, LEASE)
        };
        packet::frame(&message, (ROUTER, SERVER, DHCP_SERVER_PORT), (NODE, address, DHCP_CLIENT_PORT)).unwrap()
    }

    fn reply(&mut self, kind: Kind, address: Ipv4Addr) {
        self.clients.receive(2, &self.frame(kind, address), self.clock());
    }

    fn status(&self) -> (Option<Ipv4Addr>, Option<Trouble>) {
        let status = self.clients.status().next().unwrap();
        (status.granted.map(|granted| granted.address), status.trouble)
    }
}

#[test]
fn a_lease_is_renewed_at_half_time_and_released_with_its_service() {
    let mut scene = Scene::bound();
    assert_eq!(scene.clients.status().next().unwrap().granted, granted(1000));
    assert!(scene.clients.listening().is_empty());
    assert_eq!(scene.next(), "500 Request to the server from 192.0.2.100");
    scene.reply(Kind::Ack, FIRST);
    assert_eq!(scene.clients.status().next().unwrap().granted, granted(1500));
    scene.follow(&Leases::new(), true);
    assert_eq!(scene.next(), "500 Release to the server from 192.0.2.100 of 192.0.2.1");
    assert_eq!(scene.clients.deadline(), None);
}

#[test]
fn a_lease_that_passes_to_another_node_is_not_released() {
    let mut scene = Scene::bound();
    scene.follow(&[(LEASE, holding(1000))].into(), false);
    assert_eq!((scene.clients.deadline(), scene.clients.status().count()), (None, 0));
}

#[test]
fn without_a_server_the_address_lasts_to_the_end_of_its_lease_and_is_asked_for_again() {
    let mut scene = Scene::bound();
    let mut last = String::new();
    while scene.status().0.is_some() {
        last = scene.next_untimed();
        let expected = match scene.now.as_secs() {
            ..875 => "Request to the server from 192.0.2.100",
            875..1000 => "Request to all from 192.0.2.100",
            _ => break,
        };
        assert_eq!(last, expected, "at {:?}", scene.now);
    }
    assert_eq!((&*last, scene.now.as_secs()), ("Discover to all for 192.0.2.100", 1002));
    assert_eq!(scene.status(), (None, Some(Trouble::Expired)));
    // The record is behind, and must not bring the address back.
    scene.follow(&[(LEASE, holding(1000))].into(), true);
    assert_eq!(scene.status(), (None, Some(Trouble::Expired)));
}

#[test]
fn a_new_holder_has_the_address_at_once_and_confirms_it() {
    let mut scene = Scene::new(holding(600));
    assert_eq!(scene.status(), (Some(FIRST), None));
    assert_eq!(scene.next(), "0 Request to all for 192.0.2.100");
    assert_eq!(scene.next_untimed(), "Request to the server from 192.0.2.100");
    assert_eq!(scene.status(), (Some(FIRST), Some(Trouble::Unanswered)));
    scene.reply(Kind::Ack, FIRST);
    assert_eq!(scene.status(), (Some(FIRST), None));

    // By a clock that is a day ahead.
    let mut scene = Scene::new(holding(-86_400));
    scene.next();
    scene.reply(Kind::Ack, FIRST);
    assert_eq!(scene.status(), (Some(FIRST), None));
}

#[test]
fn a_refused_address_serves_until_another_is_granted() {
    let mut scene = Scene::bound();
    scene.next();
    scene.reply(Kind::Nak, Ipv4Addr::UNSPECIFIED);
    assert_eq!(scene.clients.status().next().unwrap().message, "why");
    assert_eq!(scene.next(), "502 Discover to all for 192.0.2.100");
    scene.reply(Kind::Offer, SECOND);
    assert_eq!(scene.next(), "502 Request to all for 192.0.2.101 of 192.0.2.1");
    assert_eq!(scene.status(), (Some(FIRST), Some(Trouble::Refused)));
    scene.reply(Kind::Ack, SECOND);
    assert_eq!(scene.status(), (Some(SECOND), None));

    scene.next();
    scene.reply(Kind::Nak, Ipv4Addr::UNSPECIFIED);
    let refused_at = scene.now;
    while scene.status().0.is_some() {
        scene.next();
    }
    assert!(scene.now - refused_at < Duration::from_secs(40));
    assert_eq!(scene.status(), (None, Some(Trouble::Refused)));
}

#[test]
fn a_taken_address_is_declined() {
    let mut scene = Scene::bound();
    scene.follow(&[(LEASE, WantedLease { taken: Some(FIRST), ..holding(1000) })].into(), true);
    assert_eq!(scene.next(), "0 Decline to all for 192.0.2.100 of 192.0.2.1");
    assert_eq!(scene.status(), (None, Some(Trouble::Declined)));
    assert_eq!(scene.next(), "10 Discover to all");
}

#[test]
fn many_leases_stay_below_a_switchs_limit() {
    let mut scene = Scene::new(asking());
    scene.follow(&(0..200).map(|number| (Mac([2, 0, 0, 0, 1, number]), asking())).collect(), true);
    let sent: usize = (0..1000).map(|now| scene.clients.tick(millis(now)).len()).sum();
    assert!((10..15).contains(&sent), "{sent}");
}

#[test]
fn damaged_and_foreign_replies_cause_no_panic_and_no_unusable_address() {
    let scale = option_env!("FUZZ_SCALE").map_or(1, |scale| scale.parse().unwrap());
    for round in 0..20_000 * scale {
        let mut scene = Scene::new(holding(600));
        scene.clients.tick(Time::ZERO).iter().for_each(|(_, frame)| {
            scene.transaction = DhcpPacket::new_unchecked(&frame[42..]).transaction_id();
        });
        let mut frame = scene.frame(Kind::Ack, SECOND);
        for draw in (0..4).map(|step| mix(round * 4 + step)) {
            let position = draw as usize % frame.len();
            frame[position] = (draw >> 32) as u8;
        }
        frame.truncate(frame.len() - if round % 8 == 0 { round as usize % frame.len() } else { 0 });
        scene.clients.receive(2, &frame, scene.clock());
        assert!(scene.status().0.is_some_and(|address| !address.is_loopback() && !address.is_multicast()));
    }
    let mut scene = Scene::new(holding(600));
    scene.next();
    scene.clients.receive(3, &scene.frame(Kind::Ack, SECOND), scene.clock());
    scene.transaction ^= 1;
    scene.reply(Kind::Ack, SECOND);
    assert_eq!(scene.status().0, Some(FIRST));
}
