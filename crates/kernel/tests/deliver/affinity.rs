//! ClientIP affinity.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use moorlb_kernel::nft;
use moorlb_net::Family;
use moorlb_net::affinity::{self, BUCKET_SEED, BUCKETS, POD_PRIORITY};
use moorlb_net::rules::{Backend, BackendGroup, ServiceRules};

use crate::network::Network;
use crate::support::{TARGET_PORT, backends, client, eventually, group, load, open, pod, service, sh, update, vip};

const CLIENTS: std::ops::RangeInclusive<u16> = 1..=40;

/// Ports 80 and 81 share a group. Port 82 has the same pods, each with a port of its own.
fn sticky(family: Family, pods: impl IntoIterator<Item = u16>) -> ServiceRules {
    let list = backends(family, pods);
    let named = list.iter().map(|backend| Backend { port: Some(TARGET_PORT + 1), ..*backend }).collect();
    let mut rules = service(family, [80, 81, 82], group(list));
    rules.groups.push(group(named));
    rules.routes[2].group = 1;
    ServiceRules { affinity: Some(Duration::from_secs(10_800)), ..rules }
}

fn pods_of_clients(network: &Network, family: Family, port: u16) -> Vec<IpAddr> {
    CLIENTS.map(|host| network.clients.ask(client(family, host), (vip(family), port)).backend.ip()).collect()
}

/// Each client's pod by [`affinity::buckets`]. The kernel says which bucket it is in.
fn hashed(network: &Network, family: Family, pods: std::ops::RangeInclusive<u16>) -> Vec<IpAddr> {
    let ip = if family == Family::V4 { "ip" } else { "ip6" };
    let bucket = format!("jhash {ip} saddr mod {BUCKETS} seed {BUCKET_SEED}");
    nft::commit(&format!(
        "table {ip} buckets {{\nset seen {{ typeof {ip} saddr . meta mark; flags dynamic; size 99; }}
         chain c {{\ntype filter hook prerouting priority raw
         tcp dport 9 meta mark set {bucket} add @seen {{ {ip} saddr . meta mark }}\n}}\n}}"
    ))
    .unwrap();
    for host in CLIENTS {
        assert!(network.clients.is_refused(client(family, host), (vip(family), 9)));
    }
    let seen = sh(&format!("nft list set {ip} buckets seen; nft delete table {ip} buckets"));
    let pods: Vec<_> = pods.map(|host| pod(family, host)).collect();
    let buckets = affinity::buckets(pods.iter().copied());
    let pod_of = |host| {
        let (_, rest) = seen.split_once(&format!("{} . 0x", client(family, host))).unwrap();
        pods[buckets[usize::from_str_radix(&rest[..8], 16).unwrap()]]
    };
    CLIENTS.map(pod_of).collect()
}

#[test]
fn a_client_keeps_its_pod_on_every_port_until_the_pod_leaves() {
    let (network, mut stage) = Network::start();
    for (family, mark) in [(Family::V4, 0), (Family::V6, 0x4000)] {
        network.stamp(0, mark);
        load(&mut stage, [sticky(family, 1..=2)]);
        let first = pods_of_clients(&network, family, 80);
        assert_eq!(first, hashed(&network, family, 1..=2));
        assert_ne!(first, hashed(&network, family, 1..=4));

        update(&mut stage, 0, sticky(family, 1..=4));
        for port in [82, 81, 80] {
            assert_eq!(pods_of_clients(&network, family, port), first, "port {port}");
        }
        assert_eq!(network.clients.ask(client(family, 1), (vip(family), 82)).backend.port(), TARGET_PORT + 1);
        stage = open();
        load(&mut stage, [sticky(family, 1..=4)]);
        assert_eq!(pods_of_clients(&network, family, 80), first, "under a new agent");

        update(&mut stage, 0, sticky(family, 2..=4));
        let moved = |(old, new): (&IpAddr, IpAddr)| if *old == pod(family, 1) { new } else { *old };
        let second: Vec<_> = first.iter().zip(hashed(&network, family, 2..=4)).map(moved).collect();
        assert_eq!(pods_of_clients(&network, family, 80), second);
        update(&mut stage, 0, sticky(family, 1..=9));
        assert_eq!(pods_of_clients(&network, family, 81), second, "the new pod is remembered");
    }
}

#[test]
fn a_client_is_forgotten_once_it_has_stayed_away_for_the_timeout() {
    let (network, mut stage) = Network::start();
    let family = Family::V4;
    let timeout = Duration::from_secs(3);
    let brief = |pods| ServiceRules { affinity: Some(timeout), ..sticky(family, pods) };
    load(&mut stage, [brief(1..=1)]);
    let by_hash = hashed(&network, family, 1..=4);
    let (host, later) = CLIENTS.zip(by_hash).find(|(_, hashed)| *hashed != pod(family, 1)).unwrap();
    let connect = || network.clients.ask(client(family, host), (vip(family), 80)).backend.ip();

    let start = Instant::now();
    let mut last = start;
    connect();
    update(&mut stage, 0, brief(1..=4));
    while start.elapsed() < timeout + Duration::from_secs(1) {
        let now = Instant::now();
        if connect() != pod(family, 1) {
            assert!(last.elapsed() >= timeout, "only a stalled machine excuses a move");
            break;
        }
        last = now;
        std::thread::sleep(Duration::from_millis(200));
    }
    eventually("the client is forgotten", || !sh("nft list map ip moorlb clients").contains("elements"));
    assert_eq!(connect(), later);
}

#[test]
fn the_steer_stages_choice_is_used_and_remembered() {
    let (network, mut stage) = Network::start();
    for family in Family::BOTH {
        let mut rules = sticky(family, 1..=4);
        rules.groups[0] = BackendGroup {
            outside: backends(family, 2..=3),
            local: backends(family, [5]),
            ..group(backends(family, 1..=3))
        };
        load(&mut stage, [rules]);
        let with = |priority, port| {
            network.stamp(priority, 7);
            network.clients.ask(client(family, 1), (vip(family), port)).backend.ip()
        };
        for chosen in [1, 5, 2, 3, 2].map(|host| pod(family, host)) {
            assert_eq!(with(affinity::priority(chosen), 80), chosen);
            let next = with(0, 81);
            let is_outside = |address| [2, 3].map(|host| pod(family, host)).contains(&address);
            assert!(next == chosen || !is_outside(chosen) && is_outside(next), "{chosen}, then {next}");
        }
        assert_eq!(with(POD_PRIORITY | 1, 80), pod(family, 2), "no pod has this priority");
        assert_eq!(with(affinity::priority(pod(family, 4)), 80), pod(family, 2), "only another group has this pod");
    }
}

#[test]
fn the_hash_serves_when_the_memory_is_full() {
    let (network, mut stage) = Network::start();
    let family = Family::V4;
    load(&mut stage, [sticky(family, 1..=2)]);
    let others: Vec<_> = (0..=u16::MAX).map(|host| format!("1:1 . {} timeout 1h : 1", client(family, host))).collect();
    nft::commit(&format!("add element ip moorlb clients {{ {} }}", others.join(","))).unwrap();
    assert_eq!(pods_of_clients(&network, family, 80), hashed(&network, family, 1..=2));
    update(&mut stage, 0, sticky(family, 1..=4));
    assert_eq!(pods_of_clients(&network, family, 80), hashed(&network, family, 1..=4), "nobody was remembered");
    load(&mut stage, [sticky(family, 1..=4)]);
}
