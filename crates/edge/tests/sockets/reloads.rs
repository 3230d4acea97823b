//! Changing the mappings of a running proxy.

use std::io::ErrorKind;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;

use moorlb_net::Protocol::{Sctp, Tcp};
use moorlb_net::{Binding, Mapping};

use crate::rig::*;

#[test]
fn a_hundred_reloads_under_load_cut_no_connection() {
    let servers = b"abc".map(Server::named);
    let (mut rig, mut main) = (Rig::new(settings()), mapping(Tcp, &[servers[0].address]));
    let front = rig.serve(&main);
    let (done, exchanges) = (AtomicBool::new(false), AtomicUsize::new(0));
    thread::scope(|scope| {
        let client = || {
            let lasting = greeted(front).unwrap().1;
            while !done.load(Relaxed) {
                assert_echoes(&lasting);
                assert_echoes(&greeted(front).unwrap().1);
                exchanges.fetch_add(1, Relaxed);
            }
        };
        let clients = [(); 4].map(|()| scope.spawn(client));
        for round in 0..100 {
            main.targets = vec![servers[round % 3].address.into()];
            rig.proxy.apply(&[mapping(Tcp, &[]), main.clone()]);
            let before = exchanges.load(Relaxed);
            eventually("traffic flows", || exchanges.load(Relaxed) > before || clients.iter().all(|c| c.is_finished()));
        }
        done.store(true, Relaxed);
    });
    assert!(servers.iter().all(|server| server.accepted() > 0));
    assert_eq!(rig.metric("refused_total", ""), 0);
}

#[test]
fn a_removed_port_closes_at_once_and_its_connections_drain() {
    let server = Server::named(b'a');
    let (mut rig, front) = Rig::tcp(&[server.address]);
    let open = greeted(front).unwrap().1;
    rig.proxy.apply(&[]);
    assert_eq!(connect(front).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    assert_echoes(&open);
}

#[test]
fn the_holder_of_a_port_keeps_it_until_it_goes() {
    let [a, b] = b"ab".map(Server::named);
    let (mut rig, holder) = (Rig::new(settings()), mapping(Tcp, &[a.address]));
    let rival = Mapping { owner: "rival".into(), targets: vec![b.address.into()], ..holder.clone() };
    let front = rig.serve(&holder);
    assert_eq!(rig.proxy.apply(&[rival.clone(), holder]), [Binding::HeldBy("test".into()), Binding::Open]);
    assert_eq!(names(front, 1), "a");
    rig.serve(&rival);
    assert_eq!(names(front, 1), "b");
}

#[test]
fn a_port_that_cannot_be_bound_fails_alone_and_is_retried() {
    let server = Server::named(b'a');
    let mappings = [mapping(Tcp, &[server.address]), mapping(Sctp, &[]), mapping(Tcp, &[server.address])];
    let (mut other_edge, mut rig) = (Rig::new(settings()), Rig::new(settings()));
    let front = other_edge.serve(&mappings[0]);
    let bindings = rig.proxy.apply(&mappings);
    let says = |index: usize, words| matches!(&bindings[index], Binding::Failed(cause) if cause.contains(words));
    assert!(says(0, "another program") && says(1, "only TCP and UDP") && bindings[2] == Binding::Open, "{bindings:?}");
    drop(other_edge);
    assert_eq!(rig.proxy.apply(&mappings)[0], Binding::Open);
    assert_eq!(names(front, 1), "a");
}
