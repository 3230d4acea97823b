//! Which pod a client gets, and that it keeps it.

use std::net::UdpSocket;

use moorlb_net::affinity::{BUCKET_SEED, BUCKETS, buckets, priority};

use super::*;
use crate::isolation::in_namespace;

const CLIENTS: u32 = 60;

fn sticky(service: &str, pods: &[u32]) -> Cluster {
    let mut cluster = Cluster::new(service, None, &vec![0; pods.len()]);
    cluster.affinity = Some(EXPIRY);
    cluster.place(pods);
    cluster
}

impl Cluster {
    /// For each client address, the node at which a new connection ends, and the pod that nftables is asked for.
    fn pods(&self, entry: usize, port: u32) -> Vec<(usize, u32)> {
        let end = |host| {
            let client = self.client(host * 50_000 + port);
            let frames = [tcp(client, self.service, "S"), tcp(client, self.service, "S"), udp(client, self.service, 8)];
            let ends = frames.into_iter().chain([udp(client, self.service, 8)]).map(|frame| self.trace(entry, frame));
            let ends = BTreeSet::from_iter(ends.map(|(path, priority)| (path[path.len() - 1], priority)));
            assert_eq!(ends.len(), 1, "{client} reaches {ends:?}");
            ends.into_iter().next().unwrap()
        };
        (0..CLIENTS).map(end).collect()
    }

    fn use_nat(&mut self, node: usize) {
        self.change_spreads(node, |spread| {
            let path = |path| if path == Path::Direct { Path::Nat } else { path };
            spread.shares = spread.shares.iter().map(|share| Share { path: path(share.path), ..*share }).collect();
            spread.pods = spread.pods.iter().map(|pod| Pod { path: path(pod.path), ..*pod }).collect();
        });
    }
}

fn priorities(ends: &[(usize, u32)]) -> Vec<u32> {
    ends.iter().map(|(_, priority)| *priority).collect()
}

/// The bucket that the kernel's own nftables computes for each address. A rule writes it into a source port.
fn buckets_of_nftables(addresses: &[IpAddr]) -> Vec<usize> {
    let ip = if addresses[0].is_ipv4() { "ip" } else { "ip6" };
    let ports = Vec::from_iter((0..BUCKETS).map(|bucket| format!("{bucket} : {}", 1000 + bucket))).join(", ");
    let hash = format!("jhash {ip} saddr mod {BUCKETS} seed {BUCKET_SEED}");
    let chain = format!("type filter hook output priority 0; udp dport 9 udp sport set {hash} map {{ {ports} }};");
    crate::nft::commit(&format!("table {ip} buckets {{ chain out {{ {chain} }}; }}\n")).unwrap();
    // On the loopback address, because a new IPv6 address gets its route a moment late.
    let receiver = wire::eventually(|| UdpSocket::bind(if ip == "ip" { "127.0.0.1:9" } else { "[::1]:9" }).ok());
    receiver.set_read_timeout(Some(wire::TIMEOUT)).unwrap();
    let bucket = |address: &IpAddr| {
        wire::run(&format!("ip address add {address} dev lo{}", if address.is_ipv6() { " nodad" } else { "" }));
        let socket = wire::eventually(|| UdpSocket::bind((*address, 0)).ok());
        socket.send_to(&[0], receiver.local_addr().unwrap()).unwrap();
        usize::from(receiver.recv_from(&mut [0]).unwrap().1.port() - 1000)
    };
    addresses.iter().map(bucket).collect()
}

#[test]
fn every_path_gives_a_new_client_the_pod_that_nftables_would() {
    in_namespace(|| {
        wire::run("ip link set lo up");
        for service in BOTH_FAMILIES {
            let mut cluster = sticky(service, &[0, 3, 5, 0]);
            let pods = Vec::from_iter(
                [(1, 3), (2, 5)]
                    .into_iter()
                    .flat_map(|(node, count)| (0..count).map(move |number| (node, pod(node, number)))),
            );
            let winners = buckets(pods.iter().map(|(_, address)| *address));
            let addresses = Vec::from_iter((0..CLIENTS).map(|host| cluster.client(host * 50_000).ip()));
            let chosen = buckets_of_nftables(&addresses).into_iter().map(|bucket| pods[winners[bucket]]);
            let expected = Vec::from_iter(chosen.map(|(node, address)| (node, priority(address))));
            assert_eq!(cluster.pods(0, 0), expected);
            assert_eq!(cluster.pods(1, 1), expected);
            cluster.use_nat(3);
            assert_eq!(priorities(&cluster.pods(3, 2)), priorities(&expected));
        }
    });
}

#[test]
fn a_client_keeps_its_pod_when_pods_are_added_or_the_path_changes() {
    let mut cluster = sticky(BOTH_FAMILIES[0], &[1, 1, 0]);
    let before = cluster.pods(0, 0);
    cluster.place(&[2, 2, 2]);
    assert_eq!(cluster.pods(0, 1), before);
    cluster.use_nat(0);
    let by_nat = cluster.pods(0, 2);
    assert!(by_nat.iter().all(|(node, _)| *node == 0));
    assert_eq!(priorities(&by_nat), priorities(&before));
    cluster.place(&[2, 2, 2]);
    assert_eq!(cluster.pods(0, 3), before);

    // Only the clients of a pod that leaves get another, and they do not go back to it.
    cluster.place(&[2, 0, 2]);
    let after = cluster.pods(0, 4);
    assert!(before.iter().zip(&after).all(|(before, after)| after.0 != 1 && (before.0 == 1 || before == after)));
    cluster.place(&[2, 2, 2]);
    assert_eq!(cluster.pods(0, 5), after);
}

#[test]
fn after_the_timeout_a_client_is_new() {
    let fresh = sticky(BOTH_FAMILIES[0], &[2, 2]).pods(0, 0);
    let mut cluster = sticky(BOTH_FAMILIES[0], &[1, 1]);
    assert_ne!(cluster.pods(0, 0), fresh);
    cluster.affinity = Some(Duration::from_secs(1));
    cluster.place(&[2, 2]);
    // Segments of open connections do not count.
    for _ in 0..15 {
        std::thread::sleep(Duration::from_millis(100));
        (0..CLIENTS).for_each(|host| drop(cluster.tcp(0, host * 50_000, ".")));
    }
    assert_eq!(cluster.pods(0, 1), fresh);
}

#[test]
fn a_new_entry_node_finds_the_connections_of_clients_that_kept_their_pod() {
    let mut cluster = sticky(BOTH_FAMILIES[0], &[0, 1, 1, 0, 0]);
    cluster.pods(0, 0);
    cluster.place(&[0, 1, 1, 4, 0]);
    let opened = cluster.pods(0, 1);
    for entry in [3, 4] {
        let found = (0..CLIENTS).map(|host| cluster.tcp(entry, host * 50_000 + 1, ".").end());
        assert!(found.eq(opened.iter().map(|(node, _)| *node)));
    }
}

#[test]
fn it_also_finds_those_that_were_placed_by_the_hash_of_the_address() {
    // Without pods, the maps and the choice are those of the first release.
    let mut cluster = sticky(BOTH_FAMILIES[0], &[0, 0, 0, 0]);
    let pods = [0, 1, 2, 0];
    cluster.place(&pods);
    (0..3).for_each(|node| cluster.change_spreads(node, |spread| spread.pods = [].into()));
    let clients = (0..CLIENTS).map(|host| host * 50_000);
    let opened = Vec::from_iter(clients.clone().map(|client| cluster.connect(0, client..client + 1)[0]));
    cluster.place(&pods);
    assert_ne!(Vec::from_iter(cluster.pods(3, 1).into_iter().map(|(node, _)| node)), opened);
    assert_eq!(Vec::from_iter(clients.map(|client| cluster.tcp(3, client, ".").end())), opened);
}
