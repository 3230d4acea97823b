//! UDP flows.

use std::net::{SocketAddr, UdpSocket};
use std::thread;
use std::time::Duration;

use moorlb_edge::Settings;
use moorlb_net::Protocol::Udp;

use crate::rig::*;

/// Answers each datagram with its name, the sender's port and the datagram, until it has been idle for long.
fn server(name: u8) -> SocketAddr {
    let socket = UdpSocket::bind(fresh_address()).unwrap();
    let address = socket.local_addr().unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    thread::spawn(move || {
        let mut buffer = vec![0; 65_536];
        while let Ok((length, sender)) = socket.recv_from(&mut buffer) {
            socket.send_to(&[&[name][..], &sender.port().to_be_bytes(), &buffer[..length]].concat(), sender).unwrap();
        }
    });
    address
}

fn client(front: SocketAddr) -> UdpSocket {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.connect(front).and_then(|()| socket.set_read_timeout(Some(TIMEOUT))).unwrap();
    socket
}

/// Who answered, and from which port they were asked.
#[track_caller]
fn ask(client: &UdpSocket, length: usize) -> (u8, u16) {
    let (datagram, mut reply) = (vec![7; length], vec![0; 65_536]);
    client.send(&datagram).unwrap();
    let length = client.recv(&mut reply).unwrap();
    assert!(reply[3..length] == datagram);
    (reply[0], u16::from_be_bytes([reply[1], reply[2]]))
}

#[test]
fn a_flow_keeps_its_backend_and_port_at_every_datagram_size() {
    let mut rig = Rig::new(settings());
    let front = rig.serve(&mapping(Udp, &[server(b'a'), server(b'b')]));
    for (name, client) in [(b'a', client(front)), (b'b', client(front))] {
        let first = ask(&client, 1);
        assert_eq!(first.0, name);
        assert_eq!([0, 1472, 65_000].map(|length| ask(&client, length)), [first; 3]);
    }
}

#[test]
fn a_refused_first_datagram_goes_to_the_next_backend() {
    let mut rig = Rig::new(settings());
    let front = rig.serve(&mapping(Udp, &[fresh_address(), fresh_address(), server(b'c')]));
    assert_eq!([(); 4].map(|()| ask(&client(front), 10).0), [b'c'; 4]);
}

#[test]
fn a_reload_moves_only_the_flows_of_a_removed_backend() {
    let (mut rig, mut mapping) = (Rig::new(settings()), mapping(Udp, &[server(b'a'), server(b'b')]));
    let front = rig.serve(&mapping);
    let [moved, kept] = [client(front), client(front)];
    let before = [ask(&moved, 1), ask(&kept, 1)];
    mapping.targets.remove(0);
    rig.serve(&mapping);
    assert_eq!((before[0].0, ask(&moved, 1).0, ask(&kept, 1)), (b'a', b'b', before[1]));
}

#[test]
fn narrowing_the_source_ranges_ends_a_barred_flow() {
    let (mut rig, mut mapping) = (Rig::new(settings()), mapping(Udp, &[server(b'a')]));
    let client = client(rig.serve(&mapping));
    ask(&client, 1);
    mapping.allowed = Some([fresh_address().ip().into()].into());
    rig.serve(&mapping);
    client.send(b"again").unwrap();
    eventually("it is refused", || rig.metric("refused_total", "source_range") == 1);
    assert_eq!((rig.metric("open_connections", ""), rig.metric("bytes_total", "from_client")), (0, 1));
}

#[test]
fn a_silent_flow_expires() {
    let mut rig = Rig::new(Settings { flow_timeout: Duration::from_secs(1), ..settings() });
    let client = client(rig.serve(&mapping(Udp, &[server(b'a')])));
    ask(&client, 1);
    eventually("the flow is gone", || {
        rig.metric("connections_total", "") == 1 && rig.metric("open_connections", "") == 0
    });
    assert_eq!(ask(&client, 1).0, b'a');
}

#[test]
fn a_flood_of_sources_is_served_and_displaces_no_conversation() {
    let mut rig = Rig::new(Settings { max_flows: 50, ..settings() });
    let front = rig.serve(&mapping(Udp, &[server(b'a')]));
    let regular = client(front);
    let before = (ask(&regular, 1), ask(&regular, 1)).1;
    let _sources: Vec<_> = (0..300).map(|_| client(front)).inspect(|source| _ = ask(source, 1)).collect();
    assert_eq!(ask(&regular, 1), before);
    assert_eq!((rig.metric("open_connections", ""), rig.metric("evicted_flows_total", "")), (50, 251));
}
