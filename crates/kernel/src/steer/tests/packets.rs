//! Packets that need more than a look at their ports.

use super::*;

fn header_length(frame: &[u8]) -> usize {
    if frame[14] >> 4 == 4 { 34 } else { 54 }
}

/// Cuts a frame's payload in two.
fn fragments(frame: &[u8], id: u16) -> [Vec<u8>; 2] {
    let (header, payload) = frame.split_at(header_length(frame));
    [(0, &payload[..64], true), (64, &payload[64..], false)].map(|(offset, part, more): (u16, _, _)| {
        let mut header = header.to_vec();
        if let Ok((mut ip, _)) = etherparse::Ipv4Header::from_slice(&header[14..]) {
            (ip.identification, ip.dont_fragment, ip.more_fragments) = (id, false, more);
            ip.set_payload_len(part.len()).unwrap();
            ip.fragment_offset = (offset / 8).try_into().unwrap();
            ip.header_checksum = ip.calc_header_checksum();
            header[14..].copy_from_slice(&ip.to_bytes());
        } else {
            header[18..20].copy_from_slice(&(8 + part.len() as u16).to_be_bytes());
            header[20] = 44;
            header.extend([[17, 0], (offset | u16::from(more)).to_be_bytes(), [0, 0], id.to_be_bytes()].concat());
        }
        [&header, part].concat()
    })
}

/// A router's complaint that `reply` was too big.
fn too_big(cluster: &Cluster, reply: &[u8]) -> Vec<u8> {
    let (builder, mut frame) = (ip(cluster.client(5_000_000).ip(), cluster.service.ip()), Vec::new());
    match cluster.service {
        SocketAddr::V4(_) => builder.icmpv4_raw(3, 4, [0, 0, 5, 20]).write(&mut frame, &reply[14..42]).unwrap(),
        SocketAddr::V6(_) => builder.icmpv6_raw(2, 0, [0, 0, 5, 20]).write(&mut frame, &reply[14..]).unwrap(),
    }
    frame
}

#[test]
fn fragments_travel_together_in_either_order() {
    for service in BOTH_FAMILIES {
        let cluster = Cluster::new(service, None, &[0, 1, 1]);
        for client in 0..20 {
            let datagram = udp(cluster.client(client), cluster.service, 100);
            let node = cluster.udp(0, client).end();
            assert_eq!(fragments(&datagram, client as u16).map(|part| cluster.send(0, part).end()), [node; 2]);
            let [first, second] = fragments(&datagram, 1000 + client as u16);
            assert_eq!(cluster.send(0, second.clone()), Journey { path: vec![0], local: false });
            // The program sends both by itself, and a test run shows only the last.
            let mut frame = first;
            assert_eq!(cluster.nodes[0].programs.ingress.test(&mut frame).0, STOLEN);
            assert_eq!((&frame[..6], &frame[14..]), (&mac(node).0[..], &second[14..]));
        }
    }
}

#[test]
fn no_ttl_keeps_a_flow_from_its_node() {
    for service in BOTH_FAMILIES {
        let cluster = Cluster::new(service, None, &[0, 1]);
        let at = if cluster.service.is_ipv4() { 22 } else { 21 };
        for ttl in 2..=u8::MAX {
            let client = cluster.client(ttl.into());
            for mut frame in [tcp(client, cluster.service, "S"), udp(client, cluster.service, 8)] {
                frame[at] = ttl;
                assert_eq!(cluster.nodes[0].programs.ingress.test(&mut frame).0, REDIRECT, "TTL {ttl}");
                assert!((1..ttl).contains(&frame[at]) && ttl - frame[at] <= 4, "TTL {ttl} became {}", frame[at]);
                frame[..6].fill(0);
                assert_eq!(cluster.nodes[1].programs.ingress.test(&mut frame), (-1, LOCAL_PRIORITY), "TTL {ttl}");
            }
        }
    }
}

#[test]
fn a_packet_that_hides_its_ports_or_flags_is_marked() {
    let cluster = Cluster::new(BOTH_FAMILIES[1], None, &[0, 1]);
    let mut chained = tcp(cluster.client(1), cluster.service, "S");
    chained[20] = 60;
    chained.splice(54..54, [60, 60, 60, 6].into_iter().flat_map(|next| [next, 0, 1, 4, 0, 0, 0, 0]));
    assert_eq!(cluster.nodes[0].programs.ingress.test(&mut chained), (-1, UNREAD_PRIORITY));

    // The rest of the frame stands for Ethernet's padding.
    let cluster = Cluster::new(BOTH_FAMILIES[0], None, &[0, 1]);
    let mut tiny = tcp(cluster.client(1), cluster.service, "");
    tiny[16..22].copy_from_slice(&[0, 28, 0, 1, 0x20, 0]);
    assert_eq!(cluster.nodes[0].programs.ingress.test(&mut tiny), (-1, UNREAD_PRIORITY));
}

#[test]
fn an_icmp_error_follows_the_flow_that_it_is_about() {
    for service in BOTH_FAMILIES {
        let mut cluster = Cluster::new(service, None, &[0, 1, 1, 0]);
        let nodes = cluster.connect(0, 0..40);
        let udp_nodes: Vec<_> = (0..40).map(|client| cluster.udp(0, client).end()).collect();
        cluster.place(&[0, 1, 1, 2]);
        for (client, (node, udp_node)) in (0..).zip(nodes.into_iter().zip(udp_nodes)) {
            let error = too_big(&cluster, &tcp(cluster.service, cluster.client(client), "."));
            assert_eq!([0, 3].map(|entry| cluster.send(entry, error.clone()).end()), [node; 2]);
            let [reply, _] = fragments(&udp(cluster.service, cluster.client(client), 100), 1);
            assert_eq!(cluster.send(0, too_big(&cluster, &reply)).end(), udp_node);
        }
    }
}

#[test]
fn options_and_extension_headers_are_stepped_over() {
    let cluster = Cluster::new(BOTH_FAMILIES[1], None, &[0, 1]);
    let mut frame = tcp(cluster.client(1), cluster.service, "S");
    frame[20] = 60;
    frame.splice(54..54, [6, 0, 1, 4, 0, 0, 0, 0]);
    assert_eq!(cluster.send(0, frame).end(), 1);

    let cluster = Cluster::new(BOTH_FAMILIES[0], None, &[0, 1]);
    let mut frame = tcp(cluster.client(1), cluster.service, "S");
    frame[14] = 0x46;
    frame.splice(34..34, [1; 4]);
    assert_eq!(cluster.nodes[0].programs.ingress.test(&mut frame).0, REDIRECT);
}

#[test]
fn other_packets_are_left_exactly_as_they_are() {
    for service in BOTH_FAMILIES {
        let cluster = Cluster::new(service, None, &[0, 1]);
        let syn = tcp(cluster.client(1), cluster.service, "S");
        let mut frames = vec![tcp(cluster.client(1), SocketAddr::new(cluster.service.ip(), 81), "S")];
        frames.extend((header_length(&syn)..syn.len() - 6).map(|length| syn[..length].to_vec()));
        let ttl = if cluster.service.is_ipv4() { 22 } else { 21 };
        for (offset, byte) in [(0, 2), (ttl, 1)] {
            let mut frame = syn.clone();
            frame[offset] = byte;
            frames.push(frame);
        }
        for frame in frames {
            let mut after = frame.clone();
            assert_eq!(cluster.nodes[0].programs.ingress.test(&mut after), (-1, 0));
            assert_eq!(after, frame);
        }
    }
}
