//! Conntrack sends a repeated SYN wherever the first went, so one that led nowhere must be forgotten.

use std::io::Read;
use std::net::{SocketAddr, TcpListener, TcpStream};

use moorlb_kernel::deliver::Deliver;
use moorlb_net::Family;
use socket2::{Domain, Socket, Type};

use crate::network::{Network, TIMEOUT};
use crate::support::{TARGET_PORT, backends, client, eventually, group, load, pod, service, sh, update, vip};

/// Returns once the node has seen the SYN.
fn begin_to_connect(network: &Network, family: Family, port: u16) -> TcpStream {
    let target = SocketAddr::new(vip(family), port);
    let socket = network.clients.run(|| Socket::new(Domain::for_address(target), Type::STREAM, None).unwrap());
    socket.bind(&SocketAddr::new(client(family, 1), 0).into()).unwrap();
    socket.set_nonblocking(true).unwrap();
    let _in_progress = socket.connect(&target.into());
    let source = socket.local_addr().unwrap().as_socket().unwrap().port();
    let list = format!("conntrack -L -f {} -p tcp --sport {source}", family.to_string().to_lowercase());
    eventually("the SYN is tracked", || !sh(&list).is_empty());
    socket.into()
}

fn finish(stream: &TcpStream, stage: &mut Deliver) {
    eventually("the connection opens", || {
        stage.flush();
        assert!(stream.take_error().unwrap().is_none());
        stream.peer_addr().is_ok()
    });
    stream.set_nonblocking(false).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
}

fn greeting(mut stream: &TcpStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

#[test]
fn a_connection_that_began_before_its_service_opens() {
    let (network, mut stage) = Network::start();
    for family in Family::BOTH {
        load(&mut stage, []);
        let stream = begin_to_connect(&network, family, 80);
        update(&mut stage, 0, service(family, [80], group(backends(family, [1]))));
        finish(&stream, &mut stage);
        assert!(greeting(&stream).contains(&pod(family, 1).to_string()));
    }
}

#[test]
fn a_connection_that_a_removed_pod_never_answered_opens_and_answered_ones_stay() {
    let (network, mut stage) = Network::start();
    network.pods.run(|| sh("nft 'table inet dead { chain c { type filter hook input priority 0; }; }'"));
    for family in Family::BOTH {
        let rules = |host| {
            let mut rules = service(family, [80, 81], group(backends(family, [host])));
            rules.routes[1].target_port = TARGET_PORT + 2;
            rules
        };
        let listener = network.pods.run(|| TcpListener::bind((pod(family, 1), TARGET_PORT + 2)).unwrap());
        let ip = if family == Family::V4 { "ip" } else { "ip6" };
        let silence = format!("nft add rule inet dead c {ip} daddr {} tcp dport {TARGET_PORT} drop", pod(family, 1));
        network.pods.run(|| sh(&silence));
        load(&mut stage, [rules(1)]);
        let answered = begin_to_connect(&network, family, 81);
        finish(&answered, &mut stage);
        let unanswered = begin_to_connect(&network, family, 80);

        update(&mut stage, 0, rules(2));
        finish(&unanswered, &mut stage);
        assert!(greeting(&unanswered).contains(&pod(family, 2).to_string()));
        drop(listener.accept().unwrap());
        assert_eq!(greeting(&answered), "", "the first pod's FIN arrives");
    }
}
