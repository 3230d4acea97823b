//! What shows whether a direct path works: probes, and the handshakes of real traffic.

use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use moorlb_net::Family;
use moorlb_net::health::{DirectEnds, Part};

use super::*;

const DROP: i32 = 2;
const PARTS: [Part; 5] = [Part::Plain, Part::Datagram, Part::Syn, Part::Ack, Part::Fragment];

/// From node 0 to node 1.
fn probe(cluster: &Cluster, part: Part) -> Probe {
    let (own_address, peer_address) = (cluster.client(0).ip(), cluster.client(50_000).ip());
    let path = PathEnds::Direct(DirectEnds { peer: cluster.plans[0].neighbors.peers[0], own_address, peer_address });
    Probe { path, part, serial: 40_000 }
}

fn answers(cluster: &Cluster, part: Part) -> Vec<Vec<u8>> {
    let answer = |mut frame: Vec<u8>| {
        frame[..6].fill(0);
        (cluster.nodes[1].programs.ingress.test(&mut frame).0 == REDIRECT).then_some(frame)
    };
    probe::frames(&probe(cluster, part), id(0)).1.into_iter().filter_map(answer).collect()
}

/// The parts that count as answered once node 0 has these frames.
fn heard(cluster: &mut Cluster, frames: Vec<Vec<u8>>) -> Vec<Part> {
    for mut frame in frames {
        frame[..12].copy_from_slice(&[[0; 6], mac(1).0].concat());
        assert_eq!(cluster.nodes[0].programs.ingress.test(&mut frame).0, DROP);
    }
    let answered = cluster.nodes[0].answered().unwrap();
    PARTS.into_iter().filter(|part| answered(&probe(cluster, *part))).collect()
}

/// A firewall drops a packet whose checksum is wrong, or a SYN-ACK that acknowledges something else.
fn assert_well_formed(frame: &[u8], part: Part) {
    let packet = SlicedPacket::from_ethernet(frame).unwrap();
    let (ip, transport) = (packet.net.unwrap(), packet.transport);
    assert_eq!(ip.ip_payload_ref().unwrap().fragmented, part == Part::Fragment);
    match (ip, transport) {
        (ip, Some(TransportSlice::Tcp(tcp))) => {
            let checksum = match ip {
                NetSlice::Ipv4(ip) => tcp.calc_checksum_ipv4(ip.header().source(), ip.header().destination()),
                NetSlice::Ipv6(ip) => tcp.calc_checksum_ipv6(ip.header().source(), ip.header().destination()),
                NetSlice::Arp(_) => panic!("not IP"),
            };
            assert_eq!(checksum, Ok(tcp.checksum()));
            assert_eq!((tcp.syn(), tcp.ack(), tcp.acknowledgment_number(), tcp.source_port()), (true, true, 1001, 9));
        }
        (ip, Some(TransportSlice::Udp(udp))) => {
            let (header, payload) = (udp.to_header(), udp.payload());
            let checksum = match ip {
                NetSlice::Ipv4(ip) => header.calc_checksum_ipv4(&ip.header().to_header(), payload),
                NetSlice::Ipv6(ip) => header.calc_checksum_ipv6(&ip.header().to_header(), payload),
                NetSlice::Arp(_) => panic!("not IP"),
            };
            assert_eq!(checksum, Ok(udp.checksum()));
        }
        _ => assert_eq!(part, Part::Fragment),
    }
}

#[test]
fn each_part_gets_one_answer_of_its_own_and_only_from_a_known_peer() {
    for service in BOTH_FAMILIES {
        let mut cluster = Cluster::new(service, None, &[0, 1]);
        for part in PARTS {
            let frames = answers(&cluster, part);
            assert_eq!(frames.len(), 1, "{part:?}");
            assert_eq!(frames[0][..6], mac(0).0);
            assert_well_formed(&frames[0], part);
            assert_eq!(heard(&mut cluster, frames), [part]);
        }
        cluster.change(1, |plan| plan.neighbors.peers.clear());
        assert!(PARTS.into_iter().all(|part| answers(&cluster, part).is_empty()));
    }
}

#[test]
fn a_program_of_format_1_is_judged_by_its_datagrams() {
    let mut cluster = Cluster::new(BOTH_FAMILIES[0], None, &[0, 1]);
    let mut frames = probe::frames(&probe(&cluster, Part::Datagram), id(0)).1;
    // It exchanges the addresses, and the two fields after the magic number.
    frames[0][26..34].rotate_left(4);
    frames[0][50..54].rotate_left(2);
    assert_eq!(heard(&mut cluster, frames), [Part::Datagram, Part::Syn, Part::Ack]);
}

#[test]
fn without_an_agent_the_program_stops_answering_probes_and_then_expires() {
    let mut cluster = Cluster::new(BOTH_FAMILIES[0], None, &[1, 0]);
    for (age, is_answered, steers) in [(55, true, true), (65, false, true), (895, false, true), (905, false, false)] {
        cluster.nodes[1].maps.renew(age).unwrap();
        assert_eq!(PARTS.map(|part| !answers(&cluster, part).is_empty()), [is_answered; 5], "{age} s");
        assert_eq!(cluster.tcp(1, age as u32, "S").end() == 0, steers, "{age} s");
    }
}

fn hop(cluster: &Cluster) -> Hop {
    Hop { link: LOOPBACK, family: Family::of(cluster.service.ip()), node: id(1) }
}

#[test]
fn the_entry_node_counts_handshakes_that_begin_and_that_go_on() {
    for service in BOTH_FAMILIES {
        let mut cluster = Cluster::new(service, None, &[0, 1]);
        cluster.connect(0, 0..7);
        cluster.ends(0, 7);
        for client in [10, 11, 11, 12] {
            cluster.tcp(0, client, "S");
            cluster.udp(0, client / 2);
        }
        let seen = Seen { opened: 10, completed: 7, udp_flows: 2, ..Seen::default() };
        assert_eq!(cluster.nodes[0].seen().unwrap(), [(hop(&cluster), seen)].into());
        assert_eq!(cluster.nodes[0].seen().unwrap(), BTreeMap::new());
    }
}

#[test]
fn a_broken_path_keeps_its_connections_and_gets_no_repeated_syn() {
    for service in BOTH_FAMILIES {
        let mut cluster = Cluster::new(service, None, &[0, 1]);
        cluster.connect(0, 0..1);
        cluster.tcp(0, 1, "S");
        let broken = hop(&cluster);
        let other = Hop { family: if broken.family == Family::V4 { Family::V6 } else { Family::V4 }, ..broken };
        for (hop, end) in [(other, 1), (broken, 0)] {
            cluster.change(0, |plan| plan.neighbors.broken = [hop].into());
            assert_eq!([cluster.tcp(0, 0, ".").end(), cluster.tcp(0, 1, "S").end()], [1, end]);
        }
    }
}
