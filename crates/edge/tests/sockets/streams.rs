//! What one TCP connection carries, and how it ends.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use moorlb_net::Protocol::Tcp;
use moorlb_net::{ProxyProtocol, mix};
use socket2::SockRef;

use crate::rig::*;

fn noise(length: usize) -> Vec<u8> {
    (0..length as u64 / 8 + 1).flat_map(|index| mix(index).to_le_bytes()).take(length).collect()
}

fn read_all(mut stream: &TcpStream) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).map(|_| bytes)
}

fn assert_round_trip(stream: &TcpStream, sent: &[u8]) {
    thread::scope(|scope| {
        scope.spawn(|| {
            (&*stream).write_all(sent).unwrap();
            stream.shutdown(Shutdown::Write).unwrap();
        });
        assert!(read_all(stream).unwrap() == sent, "{} bytes came back changed", sent.len());
    });
}

/// Writes until every buffer on the way is full.
fn clog(mut stream: &TcpStream) {
    stream.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
    let blocked = (0..1024).any(|_| stream.write_all(&[0; 256 * 1024]).is_err());
    assert!(blocked, "the proxy swallowed 256 MiB");
}

#[test]
fn bytes_arrive_intact_at_every_size_and_are_counted() {
    let server = Server::named(b'a');
    let (rig, front) = Rig::tcp(&[server.address]);
    let sizes = [0, 1, 16_383, 16_384, 16_385, 32_768, 1_048_577, 12_000_000];
    for size in sizes {
        assert_round_trip(&greeted(front).unwrap().1, &noise(size));
    }
    eventually("all are closed", || rig.proxy.open_connections() == 0);
    let total = sizes.iter().sum::<usize>() as u64;
    assert_eq!([rig.metric("bytes_total", "from_client"), rig.metric("bytes_total", "to_client")], [total, total + 8]);
    assert_eq!([rig.metric("connections_total", ""), rig.metric("open_connections", "")], [8, 0]);
}

#[test]
fn more_slow_readers_than_pipes_each_get_their_own_bytes() {
    let server = Server::at(fresh_address(), |mut stream| stream.write_all(&vec![read_byte(&stream)?; 6 << 20]));
    let (_rig, front) = Rig::tcp(&[server.address]);
    let open = |tag: u8| {
        let mut stream = connect(front).unwrap();
        stream.write_all(&[tag]).unwrap();
        assert_eq!(read_byte(&stream).unwrap(), tag);
        (tag, stream)
    };
    let mut readers: Vec<_> = (0..40).map(open).collect();
    // These leave with data in their pipes, which must reach nobody else.
    readers.drain(..10).for_each(|(_, stream)| reset(stream));
    readers.extend((40..45).map(open));
    for (tag, stream) in readers {
        assert!(read_all(&stream).unwrap() == vec![tag; (6 << 20) - 1], "reader {tag}");
    }
}

#[test]
fn either_side_can_go_on_sending_after_the_other_has_finished() {
    let counter = Server::at(fresh_address(), |mut stream| {
        let length = read_all(&stream)?.len();
        write!(stream, "{length}")
    });
    let (_rig, front) = Rig::tcp(&[counter.address]);
    let mut client = connect(front).unwrap();
    client.write_all(b"hello").and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
    assert_eq!(read_all(&client).unwrap(), b"5");

    let (heard, hearing) = mpsc::channel();
    let listener = Server::at(fresh_address(), move |stream| {
        stream.shutdown(Shutdown::Write)?;
        heard.send(read_all(&stream)?).map_err(io::Error::other)
    });
    let (_rig, front) = Rig::tcp(&[listener.address]);
    let mut client = connect(front).unwrap();
    assert_eq!(read_all(&client).unwrap(), b"");
    client.write_all(b"late").unwrap();
    drop(client);
    assert_eq!(hearing.recv_timeout(TIMEOUT).unwrap(), b"late");
}

#[test]
fn a_reset_stays_a_reset_and_last_words_come_first() {
    let server = Server::at(fresh_address(), |mut stream| {
        read_byte(&stream)?;
        stream.write_all(b"!").map(|()| reset(stream))
    });
    let (_rig, front) = Rig::tcp(&[server.address]);
    for _ in 0..50 {
        let mut client = connect(front).unwrap();
        client.write_all(b"?").unwrap();
        assert_eq!(read_byte(&client).unwrap(), b'!');
        assert_reset(read_byte(&client));
    }
}

#[test]
fn a_client_that_dies_with_both_directions_clogged_is_released() {
    let server = Server::named(b'a');
    let (rig, front) = Rig::tcp(&[server.address]);
    let client = connect(front).unwrap();
    clog(&client);
    assert_echoes(&greeted(front).unwrap().1);
    reset(client);
    eventually("the connection is gone", || rig.proxy.open_connections() == 0);
}

#[test]
fn urgent_data_neither_stalls_nor_truncates_a_stream() {
    let server = Server::named(b'a');
    let (_rig, front) = Rig::tcp(&[server.address]);
    for size in [10, 40_000] {
        let (part, mut client) = (noise(size), greeted(front).unwrap().1);
        client.write_all(&part).unwrap();
        SockRef::from(&client).send_out_of_band(b"!").unwrap();
        client.write_all(&part).and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
        assert!(read_all(&client).unwrap() == part.repeat(2), "{size}");
    }
}

#[test]
fn the_proxy_header_comes_first_even_if_the_client_is_silent_and_a_backend_refuses() {
    let server = Server::named(b'a');
    let (mut rig, mut mapping) = (Rig::new(settings()), mapping(Tcp, &[fresh_address(), server.address]));
    mapping.options.proxy_protocol = ProxyProtocol::V1;
    let front = rig.serve(&mapping);
    let mut client = greeted(front).unwrap().1;
    let expected = format!("PROXY TCP4 127.0.0.1 {} {} 19080\r\n", front.ip(), client.local_addr().unwrap().port());
    let mut header = vec![0; expected.len()];
    client.read_exact(&mut header).unwrap();
    assert_eq!(String::from_utf8_lossy(&header), expected);
    assert_echoes(&client);
}

#[test]
fn an_idle_connection_ends_only_where_a_limit_is_set() {
    let server = Server::named(b'a');
    let (unlimited, mut limited) = (mapping(Tcp, &[server.address]), mapping(Tcp, &[server.address]));
    limited.options.idle_timeout = Some(Duration::from_secs(1));
    let mut rig = Rig::new(settings());
    rig.proxy.apply(&[unlimited.clone(), limited.clone()]);
    let start = Instant::now();
    let [shell, doomed] = [unlimited, limited].map(|mapping| greeted(mapping.frontend.socket_address()).unwrap().1);
    assert_eq!(read_all(&doomed).unwrap(), b"");
    assert!(start.elapsed() >= Duration::from_millis(990));
    assert_echoes(&shell);
}

#[test]
fn clients_over_the_limit_are_reset_until_one_leaves() {
    let server = Server::named(b'a');
    let (mut rig, front) = Rig::tcp(&[server.address]);
    rig.proxy.limit_connections(Some(3));
    let mut admitted: Vec<_> = (0..3).map(|_| greeted(front).unwrap().1).collect();
    assert_reset(greeted(front));
    assert_eq!((rig.metric("refused_total", "\"limit\""), rig.metric("connection_limit", "TCP")), (1, 3));
    admitted.iter().for_each(assert_echoes);
    admitted.pop();
    eventually("there is room again", || greeted(front).is_ok());
}

#[test]
fn a_barred_client_never_reaches_the_backend() {
    let (server, friend) = (Server::named(b'a'), fresh_address());
    let (mut rig, mut mapping) = (Rig::new(settings()), mapping(Tcp, &[server.address]));
    mapping.allowed = Some([friend.ip().into()].into());
    let front = rig.serve(&mapping);
    assert_reset(greeted(front));
    assert_eq!(read_byte(&connect_from(friend, front).unwrap()).unwrap(), b'a');
    assert_eq!((server.accepted(), rig.metric("refused_total", "source_range")), (1, 1));
}
