//! BGP: how soon the router learns of a change. node1 runs MoorLB; node2 runs BIRD as the speaker to compare with.

use std::net::{IpAddr, UdpSocket};
use std::thread::sleep;
use std::time::{Duration, Instant};

use moorlb_lab::bgp::{Router, Software};
use moorlb_lab::stats::{Samples, Table, verdict};
use moorlb_lab::{Lab, Value, equal, eventually, json, within};

use crate::Options;

const OBJECTS: &str = "
apiVersion: moorlb.io/v1beta1
kind: AddressPool
metadata: {name: routed}
spec: {addresses: [198.19.64.0/18, '2001:db8:f::/112'], announce: [{bgp: {}}]}
---
apiVersion: moorlb.io/v1beta1
kind: BGPPeer
metadata: {name: router}
spec: {peerAddress: 192.0.2.1, peerASN: 64501, myASN: 64500, bfd: {}, connectRetrySeconds: 1}
---
apiVersion: moorlb.io/v1beta1
kind: BGPPeer
metadata: {name: spare}
spec: {peerAddress: '2001:db8::1:1', peerASN: 64501, myASN: 64500}
";

/// A second peering, whose routes are dropped. It keeps the Services ready while the first is down, so that the API
/// server does not spend the machine on rewriting every status.
const SPARE: &str = "protocol bgp spare {
  local as 64501; neighbor 2001:db8::1:11 as 64500; passive;
  ipv4 { import none; export none; }; ipv6 { import none; export none; };
}";

/// What BIRD announces in the first two measurements.
const BIRDS_ADDRESS: [u8; 4] = [198, 19, 255, 1];

pub(crate) fn run(options: &Options) {
    let (rounds, prefixes) = if options.quick { (3, 500) } else { (15, 5000) };
    let lab = Lab::builder(&options.moorlb).nodes(2).start();
    lab.start_controller(&[]);
    lab.start_agent(lab.node(0), &[]);
    lab.api().apply(OBJECTS);
    let router = Software::Bird.start(&lab, lab.router(), &(Software::Bird.example("basic") + SPARE));
    let bird = Software::Bird.start(&lab, lab.node(1), &speaker(prefixes));

    create_service(&lab, "web");
    let addresses = [lab.service("web").existing().wait_for_addresses(2)[0], BIRDS_ADDRESS.into()];
    let settle = || {
        for address in addresses {
            until_routed(&lab, address, true);
        }
        eventually("BFD is up", || equal(router.bfd_up(), 2));
        // BFD starts slowly, and reaches its interval within a second.
        sleep(Duration::from_millis(1100 + rand::random_range(0..100)));
    };
    let mut table = Table::new(&["", "MoorLB, median ms", "worst ms", "BIRD, median ms", "ratio", "target"]);
    let mut row = |name: &str, [ours, birds]: [Samples; 2], target: f64| {
        let [median, worst, peer] = [ours.median(), ours.max(), birds.median()].map(|ms| format!("{ms:.1}"));
        let outcome = format!("{target} ms: {}", verdict(ours.median() <= target));
        table.row(&[&name, &median, &worst, &peer, &format!("{:.2}", ours.median() / birds.median()), &outcome]);
    };

    settle();
    let mut samples = <[Samples; 2]>::default();
    for ready in [false, true].repeat(rounds) {
        let toggle = if ready { "enable one" } else { "disable one" };
        let patch = json!({"endpoints": endpoints(&lab, 0, ready)});
        samples[0].push_ms(time(&lab, addresses[0], ready, || drop(lab.api().patch("EndpointSlice", "web-0", patch))));
        samples[1].push_ms(time(&lab, addresses[1], ready, || drop(bird.ask(toggle))));
        sleep(Duration::from_millis(200));
    }
    row("endpoint change to route change", samples, 100.0);

    let mut samples = <[Samples; 2]>::default();
    for _ in 0..rounds.min(7) {
        for (index, node) in lab.nodes().iter().enumerate() {
            samples[index].push_ms(time(&lab, addresses[index], false, || node.link().cut()));
        }
        lab.nodes().iter().for_each(|node| node.link().restore());
        settle();
    }
    row("pulled cable to route withdrawn", samples, 500.0);

    // Each Service has two addresses, and `web` is there already.
    std::thread::scope(|scope| {
        for lane in 1..=4 {
            let lab = &lab;
            scope.spawn(move || (lane..prefixes / 2).step_by(4).for_each(|n| create_service(lab, &format!("web{n}"))));
        }
    });
    bird.ask("disable one");
    bird.ask("enable \"many*\"");
    within(Duration::from_secs(600), "all are announced", || equal(imported(&router, "node1"), Some(prefixes)));
    within(Duration::from_secs(600), "the controller is idle", || {
        let before = lab.controller().cpu_time();
        sleep(Duration::from_secs(1));
        lab.controller().cpu_time() - before < Duration::from_millis(50)
    });
    let mut samples = <[Samples; 2]>::default();
    for _ in 0..rounds.min(5) {
        for (samples, neighbour) in samples.iter_mut().zip(["node1", "node2"]) {
            samples.push_ms(full_table(&router, neighbour, prefixes));
        }
    }
    row(&format!("peering up to {prefixes} prefixes in the router"), samples, 1000.0);
    println!("{table}");
}

fn speaker(prefixes: usize) -> String {
    let routes = |prefix: fn(usize) -> String| {
        (0..prefixes / 2).map(|n| format!("route {} blackhole;", prefix(n))).collect::<String>()
    };
    let v4 = routes(|n| format!("198.19.{}.{}/32", n / 256, n % 256));
    let v6 = routes(|n| format!("2001:db8:e::{n:x}/128"));
    format!(
        "router id 192.0.2.12;
         protocol device {{}}
         protocol bfd {{ interface \"*\" {{ interval 100 ms; }}; }}
         protocol static one {{ ipv4; route {}/32 blackhole; }}
         protocol static many4 {{ disabled; ipv4; {v4} }}
         protocol static many6 {{ disabled; ipv6; {v6} }}
         protocol bgp {{
           local as 64500; neighbor 192.0.2.1 as 64501; bfd on;
           connect delay time 1; connect retry time 1; error wait time 1, 1;
           ipv4 {{ import none; export all; }}; ipv6 {{ import none; export all; }};
         }}",
        IpAddr::from(BIRDS_ADDRESS)
    )
}

/// With EndpointSlices of its own, so that Kubernetes' rate-limited controller is not what gets measured.
fn create_service(lab: &Lab, name: &str) {
    let spec = json!({"selector": null, "allocateLoadBalancerNodePorts": false});
    lab.api().create(lab.service(name).tcp(9012, 9011).spec(spec).object());
    for (index, family) in ["IPv4", "IPv6"].into_iter().enumerate() {
        lab.api().create(&json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": family,
            "metadata": {"name": format!("{name}-{index}"), "namespace": "default", "labels": {"kubernetes.io/service-name": name}},
            "ports": [{"name": "tcp-9012", "port": 9011}], "endpoints": endpoints(lab, index, true),
        }));
    }
}

fn endpoints(lab: &Lab, family: usize, ready: bool) -> Value {
    let node = lab.node(0);
    json!([{"addresses": [node.pod_addresses(2).both()[family]], "nodeName": node.name(), "conditions": {"ready": ready}}])
}

/// From the start of `change` until the router's kernel has, or has not, a route to `address`.
fn time(lab: &Lab, address: IpAddr, routed: bool, change: impl FnOnce()) -> Duration {
    std::thread::scope(|scope| {
        let end = scope.spawn(|| until_routed(lab, address, routed));
        let start = Instant::now();
        change();
        end.join().expect("the route changes") - start
    })
}

fn until_routed(lab: &Lab, address: IpAddr, routed: bool) -> Instant {
    let deadline = Instant::now() + Duration::from_secs(60);
    lab.router().enter(|| {
        // The router has no default route, and connecting a UDP socket sends nothing.
        while UdpSocket::bind("0.0.0.0:0").and_then(|socket| socket.connect((address, 9))).is_ok() != routed {
            assert!(Instant::now() < deadline, "the route to {address} did not change");
            sleep(Duration::from_micros(500));
        }
        Instant::now()
    })
}

/// An upper bound: from the last look that found the peering down, to the first that found every prefix.
fn full_table(router: &Router, neighbour: &str, prefixes: usize) -> Duration {
    router.ask(&format!("disable {neighbour}"));
    eventually("the peering is down", || router.ask(&format!("show protocols {neighbour}")).contains("down"));
    sleep(Duration::from_millis(300));
    let (mut down, deadline) = (Instant::now(), Instant::now() + Duration::from_secs(60));
    router.ask(&format!("enable {neighbour}"));
    loop {
        let asked = Instant::now();
        match imported(router, neighbour) {
            None => down = asked,
            Some(count) if count == prefixes => return down.elapsed(),
            Some(_) => {}
        }
        assert!(asked < deadline, "{neighbour} did not announce {prefixes} prefixes");
    }
}

/// `None` unless the peering is established.
fn imported(router: &Router, neighbour: &str) -> Option<usize> {
    let state = router.ask(&format!("show protocols all {neighbour}"));
    let counts = state
        .lines()
        .filter_map(|line| line.trim().strip_prefix("Routes:")?.split_whitespace().next()?.parse::<usize>().ok());
    state.contains("Established").then(|| counts.sum())
}
