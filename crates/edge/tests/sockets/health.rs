//! The choice of a backend, and what happens when one fails.

use std::collections::BTreeSet;
use std::net::TcpStream;
use std::time::Duration;

use moorlb_edge::Settings;
use moorlb_net::Balance;
use moorlb_net::Protocol::Tcp;
use socket2::{Domain, Socket, Type};

use crate::rig::*;

#[test]
fn killing_a_backend_fails_no_new_connection() {
    let [a, b, c] = b"abc".map(Server::named);
    let (rig, front) = Rig::tcp(&[a.address, b.address, c.address, a.address]);
    assert_eq!(names(front, 6), "abcabc");
    let dead = b.address.to_string();
    drop(b);
    assert_eq!(names(front, 100).chars().collect::<BTreeSet<_>>(), ['a', 'c'].into());
    assert_eq!((rig.metric("backend_up", &dead), rig.metric("backend_failures_total", &dead)), (0, 1));
}

#[test]
fn a_silent_backend_is_given_up_on() {
    // With its queue full, a listener drops every further SYN.
    let (silent, hole) = (fresh_address(), Socket::new(Domain::IPV4, Type::STREAM, None).unwrap());
    hole.bind(&silent.into()).and_then(|()| hole.listen(0)).unwrap();
    let _filler = TcpStream::connect(silent).unwrap();
    let server = Server::named(b'a');
    let mut rig = Rig::new(Settings { connect_timeout: Duration::from_millis(500), ..settings() });
    let front = rig.serve(&mapping(Tcp, &[silent, server.address]));
    assert_eq!(names(front, 5), "aaaaa");
    assert_eq!(rig.metric("backend_failures_total", &silent.to_string()), 1);
}

#[test]
fn with_every_backend_down_clients_are_reset_and_the_first_one_back_is_used_at_once() {
    let addresses = [fresh_address(), fresh_address()];
    let (rig, front) = Rig::tcp(&addresses);
    assert_reset(greeted(front));
    assert_eq!(rig.metric("refused_total", "no_backend"), 1);
    let _server = Server::named_at(b'b', addresses[1]);
    assert_eq!(names(front, 3), "bbb");
}

#[test]
fn active_checks_follow_a_backend_without_any_client() {
    let server = Server::named(b'a');
    let address = server.address;
    let mut rig = Rig::new(Settings { check_interval: Some(Duration::from_millis(50)), ..settings() });
    rig.serve(&mapping(Tcp, &[address]));
    drop(server);
    eventually("it is down", || rig.metric("backend_up", "") == 0);
    let _server = Server::named_at(b'a', address);
    eventually("it is up", || rig.metric("backend_up", "") == 1);
    assert_eq!(rig.metric("connections_total", ""), 0);
}

#[test]
fn least_connections_fills_the_emptier_backend_across_a_reload() {
    let [a, b] = b"ab".map(Server::named);
    let (mut rig, mut mapping) = (Rig::new(settings()), mapping(Tcp, &[a.address]));
    mapping.options.balance = Balance::LeastConnections;
    let front = rig.serve(&mapping);
    let _held: Vec<_> = (0..4).map(|_| greeted(front).unwrap()).collect();
    mapping.targets.push(b.address.into());
    rig.serve(&mapping);
    let next: Vec<_> = (0..4).map(|_| greeted(front).unwrap()).collect();
    assert!(next.iter().all(|(name, _)| *name == b'b'));
}

#[test]
fn affinity_keeps_each_client_on_one_backend_and_uses_them_all() {
    let servers = b"ab".map(Server::named);
    let (mut rig, mut mapping) = (Rig::new(settings()), mapping(Tcp, &servers.each_ref().map(|s| s.address)));
    mapping.options.balance = Balance::ClientAddress;
    let front = rig.serve(&mapping);
    let mut used = BTreeSet::new();
    for client in (0..40).map(|_| fresh_address()) {
        let met: BTreeSet<_> = (0..3).map(|_| read_byte(&connect_from(client, front).unwrap()).unwrap()).collect();
        assert_eq!(met.len(), 1);
        used.extend(met);
    }
    assert_eq!(used.len(), 2);
}

#[test]
fn the_edge_is_never_its_own_backend() {
    let (mut rig, mut mapping) = (Rig::new(settings()), mapping(Tcp, &[]));
    mapping.targets.push(mapping.frontend.socket_address().into());
    assert_reset(greeted(rig.serve(&mapping)));
    assert_eq!(rig.metric("connections_total", ""), 0);
}
