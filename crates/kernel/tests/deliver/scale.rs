//! Large Services, and many.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ipnet::{IpNet, Ipv4Subnets};
use moorlb_kernel::nft;
use moorlb_net::rules::ServiceRules;
use moorlb_net::{Family, Protocol};

use crate::network::Network;
use crate::support::{address, backends, client, element_count, group, isolated, load, route, service, update, vip};

const AFFINITY: Option<Duration> = Some(Duration::from_secs(10_800));

/// Every second address, so that none merge.
fn hosts(family: Family, count: u16) -> Vec<IpNet> {
    (0..count).map(|host| client(family, host * 2).into()).collect()
}

#[test]
fn ports_addresses_and_buckets_do_not_multiply() {
    let mut stage = isolated();
    let on = |host| (1..=100).map(move |port| route(address(Family::V4, 1, host), Protocol::Udp, port));
    let routes = (1..=3).flat_map(on).collect();
    let groups = vec![group(backends(Family::V4, 1..=3))];
    load(&mut stage, [ServiceRules { routes, groups, affinity: AFFINITY, ..ServiceRules::default() }]);
    assert!(element_count() < 3 * 300 + 256 + 50, "{}", element_count());
}

#[test]
fn a_range_list_is_stored_once_and_a_deny_list_as_what_it_denies() {
    let (network, mut stage) = Network::start();
    let family = Family::V4;
    let of = |ports, allowed: Vec<_>| ServiceRules {
        allowed: Some(allowed.into()),
        ..service(family, ports, group(backends(family, [1])))
    };
    load(&mut stage, [of(1..=40, hosts(family, 1000))]);
    assert!(element_count() < 3 * 40 + 1000 + 20, "{}", element_count());
    network.clients.ask(client(family, 1998), (vip(family), 40));
    assert!(network.clients.is_dropped(client(family, 1997), (vip(family), 40)));

    let IpAddr::V4(barred) = client(family, 1998) else { unreachable!() };
    let mut denied: Vec<u32> = (1..1000).map(|index| index * 4_000_037).chain([barred.into()]).collect();
    denied.sort_unstable();
    let firsts = [0].into_iter().chain(denied.iter().map(|host| host + 1));
    let lasts = denied.iter().map(|host| host - 1).chain([u32::MAX]);
    let between = |(first, last)| Ipv4Subnets::new(Ipv4Addr::from_bits(first), Ipv4Addr::from_bits(last), 0);
    let allowed: Vec<_> = firsts.zip(lasts).flat_map(between).map(IpNet::from).collect();
    assert!(allowed.len() > 20_000);
    update(&mut stage, 0, of(1..=2, allowed));
    assert!(element_count() < 3 * 2 + 1000 + 20, "{}", element_count());
    network.clients.ask(client(family, 1997), (vip(family), 2));
    assert!(network.clients.is_dropped(client(family, 1998), (vip(family), 2)));
}

#[test]
fn a_large_load_beside_a_busy_neighbour_is_no_damage() {
    let mut stage = isolated();
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in (0..3000).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                nft::commit("add table ip neighbour\ndelete table ip neighbour").unwrap();
                std::thread::sleep(Duration::from_millis(50));
            }
        });
        load(&mut stage, [service(Family::V6, 1..=50_000, group(backends(Family::V6, 1..=3)))]);
        is_done.store(true, Ordering::Relaxed);
    });
    assert!(!stage.is_damaged());
    nft::commit("delete element ip6 moorlb frontends { fd00:1::1 . tcp . 7 }").unwrap();
    assert!(stage.is_damaged());
}
