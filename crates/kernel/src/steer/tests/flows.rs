//! Which node a flow goes to, and that it stays there.

use super::*;

const SERVICE: &str = BOTH_FAMILIES[0];

#[test]
fn every_entry_node_picks_the_same_node_by_weight() {
    for service in BOTH_FAMILIES {
        let cluster = Cluster::new(service, None, &[0, 1, 3]);
        let nodes = cluster.connect(0, 0..4000);
        assert_eq!(cluster.connect(1, 0..4000), nodes);
        let lighter = nodes.iter().filter(|node| **node == 1).count();
        assert!((900..1100).contains(&lighter) && !nodes.contains(&0), "{lighter}");
        assert_eq!(cluster.tcp(0, 0, "."), Journey { path: vec![0, nodes[0]], local: true });
    }
}

#[test]
fn the_hash_is_the_same_in_every_release() {
    let nodes = BOTH_FAMILIES.map(|service| Cluster::new(service, None, &[1, 1, 1]).connect(0, 0..12));
    assert_eq!(format!("{nodes:?}"), "[[0, 2, 2, 1, 1, 1, 0, 0, 0, 0, 0, 2], [0, 1, 2, 2, 1, 2, 1, 1, 2, 2, 1, 1]]");
}

#[test]
fn connections_stay_put_through_scaling_draining_and_a_change_of_mode() {
    for home in [None, Some(0)] {
        let mut cluster = Cluster::new(SERVICE, home, &[1, 1, 0]);
        let mut nodes = cluster.connect(0, 0..500);
        for pods in [[1, 1, 4], [0, 1, 4], [1, 0, 0]] {
            cluster.place(&pods);
            assert_eq!(cluster.ends(0, 500), nodes);
        }
        cluster.change_spreads(0, |spread| spread.shares = [Share { node: id(1), weight: 1, path: Path::Nat }].into());
        assert_eq!(cluster.tcp(0, 600, "S"), Journey { path: vec![0], local: false });
        nodes.extend(cluster.connect(0, 500..600));
        cluster.place(&[0, 0, 1]);
        assert_eq!(cluster.ends(0, 600), nodes);
    }
}

#[test]
fn a_new_entry_node_finds_connections_at_their_earlier_owners() {
    let mut cluster = Cluster::new(SERVICE, None, &[0, 1, 0, 0, 0]);
    let mut nodes = Vec::new();
    for pods in [[0, 1, 1, 0, 0], [0, 1, 1, 1, 0], [0, 1, 1, 1, 1], [0, 3, 1, 1, 2], [0, 0, 1, 1, 2]] {
        nodes.extend(cluster.connect(0, nodes.len() as u32..nodes.len() as u32 + 400));
        cluster.place(&pods);
    }
    assert_eq!(cluster.ends(2, 2000), nodes);
    // What was found is remembered, even when the tables that led there are long gone.
    (1..20).for_each(|weight| cluster.place(&[0, 0, weight, 0, 23]));
    assert_eq!(cluster.ends(2, 2000), nodes);
}

#[test]
fn a_returning_node_finds_the_connections_that_began_without_it() {
    let mut cluster = Cluster::new(SERVICE, None, &[1, 2, 1, 0]);
    [0, 1, 3].into_iter().for_each(|node| cluster.tell(node, &[1, 2, 0, 0]));
    let nodes = cluster.connect(0, 0..1000);
    cluster.place(&[1, 2, 1, 0]);
    assert_eq!(cluster.ends(2, 1000), nodes);
    assert_eq!(cluster.ends(3, 1000), nodes);
}

#[test]
fn nodes_that_disagree_do_not_loop_a_packet() {
    for (views, longest) in [([[0, 1, 0], [1, 0, 0], [1, 0, 0]], 3), ([[0, 1, 0], [0, 0, 1], [1, 0, 0]], 5)] {
        let mut cluster = Cluster::new(SERVICE, None, &[0, 0, 0]);
        (0..3).for_each(|node| cluster.tell(node, &views[node]));
        for client in 0..50 {
            assert_eq!(cluster.udp(0, client).path.len(), longest);
            assert_eq!(cluster.tcp(0, client, "S").path.len(), longest);
            for _ in 0..3 {
                assert!(cluster.tcp(0, client + 1000, ".").path.len() <= longest);
            }
        }
    }
}

#[test]
fn a_node_that_has_no_pod_yet_finds_one_that_has() {
    let mut cluster = Cluster::new(SERVICE, None, &[0, 0, 1]);
    cluster.tell(0, &[0, 1, 0]);
    for flags in ["S", "."] {
        assert_eq!(cluster.tcp(0, 1, flags), Journey { path: vec![0, 1, 2], local: true });
    }
}

#[test]
fn whatever_the_nodes_believe_a_new_flow_finds_the_pod_that_stayed() {
    // Three nodes have lost their pods, and each has heard so of any subset of the others.
    for (affinity, count) in [(None, 4), (Some(EXPIRY), 3)] {
        let mut cluster = Cluster::new(SERVICE, None, &vec![0; count]);
        cluster.affinity = affinity;
        let mut client = 0;
        for stayed in 0..count {
            let pairs = (0..count).flat_map(|node| (0..count).map(move |other| (node, other)));
            let beliefs: Vec<_> =
                pairs.filter(|(node, other)| node != other && ![*node, *other].contains(&stayed)).collect();
            for stale in 0..1u32 << beliefs.len() {
                for node in 0..count {
                    let believes = |other| match beliefs.iter().position(|pair| *pair == (node, other)) {
                        Some(bit) => stale >> bit & 1,
                        None => u32::from(other == stayed || node == stayed),
                    };
                    cluster.tell(node, &Vec::from_iter((0..count).map(believes)));
                }
                for entry in (0..count).cycle().take(4 * count) {
                    client += 50_001;
                    client %= 12_000_000;
                    let ends = ["S", "S", "."].map(|flags| cluster.tcp(entry, client, flags).end());
                    assert_eq!(ends, [stayed; 3], "entry {entry}, beliefs {stale:b}, affinity {affinity:?}");
                    assert_eq!(cluster.udp(entry, client).end(), stayed);
                }
            }
        }
    }
}

#[test]
fn a_flood_of_new_connections_does_not_push_out_idle_ones() {
    let mut cluster = Cluster::new(SERVICE, Some(0), &[0, 1]);
    let nodes = cluster.connect(0, 0..1000);
    let mut frame = tcp(cluster.client(0), cluster.service, "S");
    for source in 0..600_000u32 {
        let mut frame = frame.clone();
        frame[26..30].copy_from_slice(&source.to_be_bytes());
        cluster.nodes[0].programs.ingress.test(&mut frame);
    }
    cluster.place(&[1, 0]);
    assert_eq!(cluster.ends(0, 1000), nodes);
    // A new connection on the same ports is not bound to the old one's node.
    frame[41] ^= 1;
    assert_eq!(cluster.send(0, frame).path, [0]);
}

#[test]
fn a_udp_flow_keeps_its_node_only_while_that_has_a_pod() {
    let mut cluster = Cluster::new(SERVICE, None, &[0, 1, 1, 0]);
    let ends = |cluster: &Cluster| (0..200).map(|client| cluster.udp(0, client).end()).collect::<Vec<_>>();
    let before = ends(&cluster);
    cluster.place(&[0, 1, 1, 5]);
    assert_eq!(ends(&cluster), before);
    cluster.place(&[0, 0, 1, 5]);
    for (before, after) in before.into_iter().zip(ends(&cluster)) {
        assert!(if before == 1 { after != 1 } else { after == before }, "{before} to {after}");
    }
}

#[test]
fn a_silent_node_keeps_its_connections_but_gets_no_new_ones() {
    let mut cluster = Cluster::new(SERVICE, None, &[0, 1]);
    cluster.connect(0, 0..1);
    cluster.change(0, |plan| plan.neighbors.peers[0].alive = false);
    assert_eq!((cluster.tcp(0, 0, ".").end(), cluster.tcp(0, 1, "S").end()), (1, 0));
}

#[test]
fn affinity_sends_all_of_a_clients_flows_to_one_node() {
    let mut cluster = Cluster::new(SERVICE, None, &[1, 1, 1]);
    cluster.affinity = Some(EXPIRY);
    cluster.place(&[1, 1, 1]);
    let nodes_of = |host: u32| BTreeSet::from_iter(cluster.connect(0, host * 50_000..host * 50_000 + 20));
    let nodes: Vec<_> = (0..30).map(nodes_of).collect();
    assert!(nodes.iter().all(|nodes| nodes.len() == 1));
    assert_eq!(BTreeSet::from_iter(nodes).len(), 3);
}

#[test]
fn a_barred_client_is_not_handed_over() {
    for (service, range) in BOTH_FAMILIES.into_iter().zip(["198.51.100.2/31", "2001:db8:9::2/127"]) {
        let mut cluster = Cluster::new(service, None, &[0, 1]);
        cluster.change(0, |plan| plan.rules.allowed = Some([range.parse().unwrap()].into()));
        assert_eq!([0, 1, 2, 3].map(|host| cluster.tcp(0, host * 50_000, "S").end()), [0, 1, 1, 0]);
    }
}

#[test]
fn the_nodes_own_connections_are_never_steered() {
    for service in BOTH_FAMILIES {
        let cluster = Cluster::new(service, Some(0), &[0, 1]);
        let untouched = Journey { path: vec![0], local: false };
        assert_eq!(cluster.tcp(0, 1, "S."), untouched);
        assert_eq!(cluster.tcp(0, 1, "."), untouched);
        assert_eq!(cluster.tcp(0, 2, "."), untouched, "one that is older than the Service");
        cluster.nodes[0].programs.egress.test(&mut udp(cluster.service, cluster.client(3), 8));
        assert_eq!(cluster.udp(0, 3), untouched);
        assert_eq!(cluster.udp(0, 4).end(), 1);
    }
}

#[test]
fn a_late_reply_from_the_entry_node_does_not_make_a_clients_flow_the_nodes_own() {
    for service in BOTH_FAMILIES {
        let mut cluster = Cluster::new(service, Some(0), &[1, 0]);
        assert_eq!(cluster.udp(0, 1).end(), 0);
        cluster.place(&[0, 1]);
        assert_eq!(cluster.udp(0, 1).end(), 1);
        cluster.nodes[0].programs.egress.test(&mut udp(cluster.service, cluster.client(1), 8));
        assert_eq!(cluster.udp(0, 1).end(), 1);
    }
}

#[test]
fn traffic_is_counted_once_where_it_enters() {
    let cluster = Cluster::new(SERVICE, None, &[1, 1]);
    cluster.connect(0, 0..10);
    for _ in 0..2 {
        cluster.udp(0, 1);
        cluster.tcp(0, 11, "S");
    }
    let expected = Traffic { packets: 24, bytes: 22 * 40 + 2 * 36, connections: 12 };
    assert_eq!(cluster.nodes[0].traffic(), BTreeMap::from([(ID, expected)]));
    assert_eq!(cluster.nodes[1].traffic(), BTreeMap::new());
}

/// nftables learns of a Service's first pod before the program does, and forgets its last pod later.
#[test]
fn a_connection_that_nftables_took_while_the_program_knew_no_pod_stays() {
    for home in [None, Some(0)] {
        let mut cluster = Cluster::new(SERVICE, home, &[0, 1]);
        // The second client has used its port before.
        cluster.connect(0, 1..2);
        cluster.tcp(0, 1, "R");
        cluster.tell(0, &[0, 0]);
        assert_eq!([0, 1].map(|client| cluster.tcp(0, client, "S").path), [[0], [0]]);
        cluster.tell(0, &[0, 1]);
        assert_eq!(cluster.ends(0, 2), [0, 0], "{home:?}");
    }
}

#[test]
fn a_udp_flow_that_nftables_took_while_the_program_knew_no_pod_is_steered_later() {
    let mut cluster = Cluster::new(SERVICE, Some(0), &[0, 0]);
    assert_eq!(cluster.udp(0, 1).end(), 0);
    cluster.nodes[0].programs.egress.test(&mut udp(cluster.service, cluster.client(1), 8));
    cluster.place(&[0, 1]);
    assert_eq!(cluster.udp(0, 1).end(), 1);
}
