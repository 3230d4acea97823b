//! Where packets go.

use std::collections::BTreeMap;
use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ipnet::IpNet;
use moorlb_kernel::deliver::Deliver;
use moorlb_kernel::nft;
use moorlb_net::rules::{Backend, BackendGroup, NodeRules, ServiceRules};
use moorlb_net::{Family, LOCAL_PRIORITY, Protocol, UNREAD_PRIORITY, affinity};

use crate::network::{Network, TIMEOUT, ask, class, node_address};
use crate::support::{
    TARGET_PORT, backends, client, eventually, group, load, local, numbered, open, pod, route, service, sh, update, vip,
};

const AFFINITIES: [Option<Duration>; 2] = [None, Some(Duration::from_secs(600))];

#[test]
fn every_backend_gets_its_share_on_its_port() {
    let (network, mut stage) = Network::start();
    for family in Family::BOTH {
        let mut list = backends(family, 1..=5).to_vec();
        list[4] = Backend { port: Some(TARGET_PORT + 1), ..list[4] };
        let rules = service(family, [80, TARGET_PORT], group(list.as_slice().into()));
        load(&mut stage, [rules, service(family, [81], BackendGroup::default())]);
        for port in [80, TARGET_PORT] {
            let mut shares = BTreeMap::<_, u32>::new();
            for _ in 0..250 {
                *shares.entry(network.clients.ask(client(family, 1), (vip(family), port)).backend).or_default() += 1;
            }
            let expected = list.iter().map(|one| SocketAddr::new(one.address, one.port.unwrap_or(TARGET_PORT)));
            assert!(shares.keys().copied().eq(expected), "{shares:?}");
            assert!(shares.values().all(|share| (15..=95).contains(share)), "{shares:?}");
        }
        assert!(network.clients.is_refused(client(family, 1), (vip(family), 81)), "no backend");
        assert!(network.clients.is_refused(client(family, 1), (vip(family), 82)), "no such port");
    }
}

#[test]
fn the_client_and_the_priority_choose_the_list() {
    let (network, mut stage) = Network::start();
    for (family, affinity) in Family::BOTH.into_iter().flat_map(|family| AFFINITIES.map(|one| (family, one))) {
        let [inside, outside, local] = [1, 2, 3].map(|host| backends(family, [host]));
        let lists = BackendGroup { inside, outside, local, ..BackendGroup::default() };
        let without_local = BackendGroup { local: [].into(), ..lists.clone() };
        let services = [(80, lists), (81, without_local)]
            .map(|(port, lists)| ServiceRules { affinity, ..service(family, [port], lists) });
        let node = NodeRules { pod_networks: vec![client(family, 9).into()], ..NodeRules::default() };
        stage.load(&node, &numbered(services)).unwrap();
        let pod_of = |host, port| network.clients.ask(client(family, host), (vip(family), port)).backend.ip();
        for priority in [0, LOCAL_PRIORITY, UNREAD_PRIORITY, affinity::priority(pod(family, 3))] {
            network.stamp(priority, 0);
            assert_eq!(pod_of(9, 80), pod(family, 1), "a pod, with {priority:#x}");
            let own = network.node.ask(node_address(family, 3), (vip(family), 80));
            assert_eq!(own.backend.ip(), pod(family, 1), "the node, with {priority:#x}");
        }
        network.stamp(0, 0);
        assert_eq!(pod_of(1, 80), pod(family, 2));
        network.stamp(LOCAL_PRIORITY, 0);
        assert_eq!([pod_of(1, 80), pod_of(1, 81)], [pod(family, 3), pod(family, 2)]);
        network.stamp(UNREAD_PRIORITY, 0);
        assert!(network.clients.is_dropped(client(family, 1), (vip(family), 80)));
    }
}

#[test]
fn source_ranges_hold_whatever_the_priority() {
    let (network, mut stage) = Network::start();
    for family in Family::BOTH {
        let list = backends(family, [1]);
        let lists = BackendGroup { local: list.clone(), ..group(list) };
        let unrestricted = ServiceRules { affinity: AFFINITIES[1], ..service(family, [80], lists) };
        let only = |allowed: Vec<IpNet>| ServiceRules { allowed: Some(allowed.into()), ..unrestricted.clone() };
        let to = (vip(family), 80);
        let host = IpNet::from(client(family, 2));
        let all_but_host = std::iter::successors(Some(host), IpNet::supernet)
            .filter_map(|range| range.supernet()?.subnets(range.prefix_len()).ok()?.find(|half| *half != range));

        load(&mut stage, [only(vec![IpNet::from(client(family, 1)).supernet().unwrap()])]);
        for priority in [0, 1, LOCAL_PRIORITY, affinity::priority(pod(family, 1))] {
            network.stamp(priority, 0);
            network.clients.ask(client(family, 1), to);
            assert!(network.clients.is_dropped(client(family, 2), to), "{priority:#x}");
            assert!(network.node.is_dropped(node_address(family, 3), to), "{priority:#x}");
        }
        network.stamp(0, 0);
        update(&mut stage, 0, only(all_but_host.collect()));
        network.clients.ask(client(family, 3), to);
        assert!(network.clients.is_dropped(client(family, 2), to));
        update(&mut stage, 0, only(Vec::new()));
        assert!(network.clients.is_dropped(client(family, 3), to));
        update(&mut stage, 0, unrestricted.clone());
        network.clients.ask(client(family, 2), to);

        // The pod's own address stands in for one that kube-proxy forwards.
        let to = (pod(family, 1), TARGET_PORT);
        let routes = vec![route(to.0, Protocol::Tcp, to.1)];
        update(&mut stage, 0, ServiceRules { routes, delegated: true, ..only(vec![host]) });
        assert_eq!(network.clients.ask(client(family, 2), to).source, client(family, 2));
        assert!(network.clients.is_dropped(client(family, 1), to));
    }
}

#[test]
fn one_services_word_that_a_pod_is_local_binds_no_other() {
    let (network, mut stage) = Network::start();
    for family in Family::BOTH {
        let remote = backends(family, [1]);
        let masqueraded = ServiceRules { masqueraded: true, ..service(family, [82], group(local(&remote))) };
        let claiming = service(family, [81], group(local(&remote)));
        load(&mut stage, [service(family, [80], group(remote)), claiming, masqueraded]);
        let source = |port| network.clients.ask(client(family, 1), (vip(family), port)).source;
        let node = node_address(family, 2);
        assert_eq!([80, 81, 82].map(source), [node, client(family, 1), node]);
        assert_eq!(network.pods.ask(pod(family, 1), (vip(family), 81)).source, node, "a hairpin");
    }
}

#[test]
fn priorities_and_marks_are_put_back() {
    let (network, mut stage) = Network::start();
    sh("echo 0 > /proc/sys/net/ipv4/ip_forward_update_priority");
    for (family, affinity) in Family::BOTH.into_iter().flat_map(|family| AFFINITIES.map(|one| (family, one))) {
        let allowed = Some([IpNet::new(vip(family), 8).unwrap().trunc()].into());
        let lists = [(80, backends(family, 1..=3)), (81, local(&backends(family, 1..=3)))];
        let rules =
            |(port, list)| ServiceRules { affinity, allowed: allowed.clone(), ..service(family, [port], group(list)) };
        load(&mut stage, lists.map(rules));
        for (priority, mark) in [(0, 0), (6, 0), (0, 0x4000), (0x0001_0010, 0xdead_beef)] {
            network.stamp(priority, mark);
            let intact = format!("meta priority {} meta mark {mark} ct mark 0", class(priority));
            let rules = format!("tcp flags != syn return\n{intact} counter return\ncounter");
            let chain = format!(
                "chain c {{\ntype filter hook postrouting priority 200\nmeta l4proto != tcp return\n{rules}\n}}"
            );
            nft::commit(&format!("table inet seen {{\n{chain}\n}}")).unwrap();
            for port in [80, 81] {
                network.clients.ask(client(family, 1), (vip(family), port));
                network.node.ask(node_address(family, 3), (vip(family), port));
            }
            let seen = sh("nft list table inet seen; nft delete table inet seen");
            let untouched = seen.split("counter ").skip(1).map(|counter| counter.starts_with("packets 0 "));
            assert!(untouched.eq([false, true]), "{family} {affinity:?}: {seen}");
        }
    }
}

#[test]
fn no_connection_is_refused_while_backends_change() {
    let (network, mut stage) = Network::start();
    let family = Family::V4;
    let rules = |step: u16| {
        let hosts = [1..=1, 2..=10, 11..=12, 13..=45][usize::from(step % 4)].clone();
        let allowed = Some([IpNet::new(client(family, 0), 16 + step as u8 % 3).unwrap()].into());
        let affinity = AFFINITIES[usize::from(step / 8 % 2)];
        ServiceRules { affinity, allowed, ..service(family, [80], group(backends(family, hosts))) }
    };
    load(&mut stage, [rules(0)]);
    let is_done = AtomicBool::new(false);
    let connect = || {
        let mut answered = 0_u32;
        while answered < 1_000_000 && !is_done.load(Ordering::Relaxed) {
            ask(client(family, answered as u16 % 999 + 1), (vip(family), 80), TIMEOUT).unwrap();
            answered += 1;
        }
        answered
    };
    std::thread::scope(|scope| {
        let connections = scope.spawn(|| network.clients.run(connect));
        for step in 1..=100 {
            update(&mut stage, 0, rules(step));
            if step % 10 == 0 {
                load(&mut stage, [rules(step)]);
            }
        }
        is_done.store(true, Ordering::Relaxed);
        assert!(connections.join().unwrap() > 0);
    });
}

#[test]
fn a_udp_flow_moves_only_when_its_pod_is_gone() {
    let (network, mut stage) = Network::start();
    for family in Family::BOTH {
        let routes = vec![route(vip(family), Protocol::Udp, 53)];
        let rules = |lists| ServiceRules { routes: routes.clone(), ..service(family, [], lists) };
        let pods = network.pods.run(|| [1, 2].map(|host| UdpSocket::bind((pod(family, host), TARGET_PORT)).unwrap()));
        let socket = network.clients.run(|| UdpSocket::bind((client(family, 1), 0)).unwrap());
        let reaches = |pod: &UdpSocket| {
            socket.send_to(b"?", (vip(family), 53)).unwrap();
            pod.set_read_timeout(Some(TIMEOUT)).unwrap();
            pod.recv(&mut [0]).is_ok()
        };
        load(&mut stage, [rules(group(backends(family, [1])))]);
        assert!(reaches(&pods[0]));
        update(&mut stage, 0, rules(BackendGroup { draining: backends(family, [1]), ..group(backends(family, [2])) }));
        assert!(reaches(&pods[0]));
        update(&mut stage, 0, rules(group(backends(family, [2]))));
        assert!(reaches(&pods[1]));

        let flows = || sh(&format!("conntrack -L -f {} -p udp", family.to_string().to_lowercase())).lines().count();
        assert_eq!(flows(), 1);
        load(&mut open(), []);
        assert_eq!(flows(), 0, "a new agent finds the frontend in the tables");
    }
}

#[test]
fn tables_that_nobody_renews_stop_acting() {
    let (network, _) = Network::start();
    let family = Family::V4;
    let own = node_address(family, 3);
    let routes = vec![route(own, Protocol::Tcp, 80)];
    let rules = ServiceRules { routes, ..service(family, [], group(backends(family, [1]))) };
    load(&mut Deliver::open(Duration::from_secs(1), Default::default()).unwrap(), [rules]);
    eventually("the port is the host's", || network.clients.is_refused(client(family, 1), (own, 80)));
    open().renew().unwrap();
    network.clients.ask(client(family, 1), (own, 80));
}

#[test]
fn an_earlier_releases_tables_are_replaced_under_open_flows() {
    let (network, mut stage) = Network::start();
    let family = Family::V4;
    // Two of these names have other types in today's tables.
    nft::commit(
        "table ip moorlb {
            set alive { typeof numgen random mod 1; flags timeout; }
            set frontends { type ipv4_addr . inet_proto . inet_service; }
            set local { type ipv4_addr; }
            map backends { typeof ip daddr . meta l4proto . th dport . numgen random mod 2 : ip daddr . th dport; }
            chain prerouting {
                type nat hook prerouting priority -110
                dnat ip addr . port to ip daddr . meta l4proto . th dport . numgen random mod 1 map @backends
            }
        }
        add element ip moorlb frontends { 10.1.0.1 . udp . 53, 10.1.0.1 . udp . 54 }
        add element ip moorlb backends { 10.1.0.1 . udp . 53 . 0 : 10.2.0.1 . 8080 }
        add element ip moorlb backends { 10.1.0.1 . udp . 54 . 0 : 10.2.0.1 . 8080 }",
    )
    .unwrap();
    let server = network.pods.run(|| UdpSocket::bind((pod(family, 1), TARGET_PORT)).unwrap());
    server.set_read_timeout(Some(TIMEOUT)).unwrap();
    let socket = network.clients.run(|| UdpSocket::bind((client(family, 1), 0)).unwrap());
    for port in [53, 54] {
        socket.send_to(b"?", (vip(family), port)).unwrap();
        server.recv(&mut [0]).unwrap();
    }

    let mut rules = service(family, [80], group(local(&backends(family, [1]))));
    rules.routes.push(route(vip(family), Protocol::Udp, 53));
    load(&mut stage, [rules]);
    let flows = sh("conntrack -L -p udp");
    assert!(flows.contains("dport=53 ") && !flows.contains("dport=54 "), "{flows}");
    network.clients.ask(client(family, 1), (vip(family), 80));
}
