//! Large Services, and many.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ipnet::{IpNet, Ipv4Subnets};
use moorlb_kernel::nft;
use moorlb_net::rules::{BackendGroup, Route, ServiceRules};
use moorlb_net::{Family, Protocol};

use crate::network::Network;
use crate::support::{
    address, backends, client, element_count, group, isolated, load, local, route, service, update, vip,
};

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

fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

#[test]
#[ignore = "prints timings"]
fn measure_an_endpoint_change() {
    let family = Family::V4;
    let rules = |index: u16, pods: u16| ServiceRules {
        affinity: AFFINITY.filter(|_| index % 50 == 1),
        allowed: (index % 10 == 1).then(|| hosts(family, 5).into()),
        ..service(family, [index + 1], group(backends(family, index * 4..index * 4 + pods)))
    };
    for count in [50, 5000, 50, 5000] {
        let mut stage = isolated();
        let loading = timed(|| load(&mut stage, (0..count).map(|index| rules(index, 3))));
        let mut times: Vec<_> = (0..101).map(|step| timed(|| update(&mut stage, 0, rules(0, 4 - step % 2)))).collect();
        times.sort_unstable();
        println!("{count} Services: load {loading:?}, endpoint change {:?}", times[50]);
    }
}

#[test]
#[ignore = "prints timings"]
fn measure_large_services() {
    let family = Family::V6;
    let one = || group(backends(family, [1]));
    let ports = |shift: u16| service(family, shift + 1..shift + 16_384, one());
    let ranges = |ports, count, shift: u16| ServiceRules {
        allowed: Some(hosts(family, count + shift.min(1)).into()),
        ..service(family, 1..=ports, one())
    };
    let groups = |count: u16, size: u16, affinity, shift: u16| {
        let lists = |index| {
            let inside = local(&backends(family, shift + index * size..shift + (index + 1) * size));
            let shorter = |by: usize| inside[by.min(inside.len() - 1)..].into();
            BackendGroup { outside: shorter(1), local: shorter(2), inside, ..BackendGroup::default() }
        };
        let routes = (0..count).map(|index| Route { group: index.into(), ..route(vip(family), Protocol::Tcp, index) });
        let groups = (0..count).map(lists).collect();
        ServiceRules { routes: routes.collect(), groups, affinity, ..ServiceRules::default() }
    };
    let cases: [(&str, &dyn Fn(u16) -> ServiceRules); 8] = [
        ("40 ports, 1,000 ranges", &|shift| ranges(40, 1000, shift)),
        ("16,383 ranges", &|shift| ranges(1, 16_381, shift)),
        ("16,383 ports", &ports),
        ("8,191 ports", &|shift| service(family, shift + 1..shift + 8192, one())),
        ("16 groups of 1,023 in three lists", &|shift| groups(16, 1023, None, shift)),
        ("the same with affinity", &|shift| groups(16, 1023, AFFINITY, shift)),
        ("4 groups of 1,023 with affinity", &|shift| groups(4, 1023, AFFINITY, shift)),
        ("21 groups of 4 with affinity", &|shift| groups(21, 4, AFFINITY, shift)),
    ];
    for (name, rules) in cases {
        let mut stage = isolated();
        load(&mut stage, []);
        let steps = [Some(rules(0)), Some(rules(20_000)), None];
        let [add, replace, remove] = steps.map(|rules| timed(|| update(&mut stage, 0, rules)));
        println!("{name}: add {add:?}, replace {replace:?}, remove {remove:?}");
    }
}
