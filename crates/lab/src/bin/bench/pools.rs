//! Floating addresses beside keepalived: the silence in a failover and in a handover, and false failovers under load.
//!
//! All the contenders' addresses are on the same node and move between node1 and node2, so one cut cable is one trial
//! of each.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{available_parallelism, scope, sleep};
use std::time::Duration;

use moorlb_lab::stats::{Samples, Table, verdict};
use moorlb_lab::{DhcpProgram, DhcpServer, Lab, Node, Server, eventually, json};

use crate::Options;
use crate::keepalived::{self, VRRP};

const PORT: u16 = 9012;
const WORST_MS: f64 = 200.0;
const HANDOVER_MS: f64 = 50.0;
const OURS: usize = 3;
const NAMES: [&str; 5] = ["MoorLB, IPv4", "MoorLB, IPv6", "MoorLB, leased", keepalived::NAMES[0], keepalived::NAMES[1]];

struct Contest<'a> {
    /// In the order of `NAMES`.
    targets: Vec<SocketAddr>,
    _servers: Vec<Server>,
    _dhcp: DhcpServer<'a>,
}

pub(crate) fn failover(options: &Options) {
    let lab = Lab::builder(&options.moorlb).start();
    let Contest { targets, .. } = &Contest::start(&lab);
    let trials = if options.quick { 4 } else { 20 };
    let holder = |trial: usize| lab.node(trial % 2);

    let mut handovers = Samples::default();
    for trial in 0..trials {
        let silences = lab.client().longest_silences(&targets[..OURS], || {
            lab.cordon(holder(trial), true);
            wait_for_holder(&lab, targets, holder(trial + 1));
        });
        silences.into_iter().for_each(|silence| handovers.push_ms(silence));
        lab.cordon(holder(trial), false);
    }

    sleep(Duration::from_secs(1));
    lab.stop_api();
    let mut outages = NAMES.map(|_| Samples::default());
    for trial in 0..trials {
        let silences = lab.client().longest_silences(targets, || holder(trial).link().cut());
        outages.iter_mut().zip(silences).for_each(|(samples, silence)| samples.push_ms(silence));
        holder(trial).link().restore();
        // Time to become a standby again, and a different phase of everyone's timers for each cut.
        sleep(Duration::from_millis(1200 + (trial as u64 * 337) % 1000));
    }

    let mut table = Table::new(&["holder's link cut, API server stopped", "best ms", "median ms", "worst ms"]);
    for (name, samples) in NAMES.iter().zip(&outages).chain([(&"MoorLB, holder cordoned", &handovers)]) {
        let [best, median, worst] = [samples.min(), samples.median(), samples.max()].map(|ms| format!("{ms:.0}"));
        table.row(&[name, &best, &median, &worst]);
    }
    let [ours @ .., _, tuned] = &outages;
    let highest = |figure: fn(&Samples) -> f64| ours.iter().map(figure).fold(0.0, f64::max);
    let ratio = highest(Samples::median) / tuned.median();
    println!("{trials} trials\n\n{table}");
    println!("Worst trial within {WORST_MS} ms: {}", verdict(highest(Samples::max) <= WORST_MS));
    println!("Median {ratio:.2} of tuned keepalived's, at most 1: {}", verdict(ratio <= 1.0));
    println!("Worst handover within {HANDOVER_MS} ms: {}", verdict(handovers.max() <= HANDOVER_MS));
}

pub(crate) fn saturation(options: &Options) {
    let lab = Lab::builder(&options.moorlb).start();
    let _contest = Contest::start(&lab);
    let (span, threads) = (if options.quick { 20 } else { 300 }, 4 * available_parallelism().map_or(2, usize::from));
    let takeovers = || {
        let count = |log: String, line: &str| log.matches(line).count();
        let of = |node: &Node| {
            let vrrp = |index| count(node.daemon("keepalived").log(), &format!("(vrrp{index}) Entering MASTER STATE"));
            [count(lab.agent(node).log(), "holding, because"), vrrp(0), vrrp(1)]
        };
        let (first, second) = (of(lab.node(0)), of(lab.node(1)));
        [0, 1, 2].map(|index| first[index] + second[index])
    };
    let (before, over) = (takeovers(), AtomicBool::new(false));
    assert!(before.iter().all(|count| *count > 0), "the logs do not show the first takeovers: {before:?}");
    scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                while !over.load(Ordering::Relaxed) {
                    std::hint::black_box(());
                }
            });
        }
        sleep(Duration::from_secs(span));
        over.store(true, Ordering::Relaxed);
    });
    let after = takeovers();
    let mut table = Table::new(&[&format!("{threads} busy threads for {span} s"), "false failovers"]);
    for (index, name) in ["MoorLB", NAMES[OURS], NAMES[OURS + 1]].iter().enumerate() {
        table.row(&[name, &(after[index] - before[index])]);
    }
    println!("{table}\nNo false failover: {}", verdict(after[0] == before[0]));
}

impl<'a> Contest<'a> {
    /// Returns when node1 holds every address.
    fn start(lab: &'a Lab) -> Self {
        lab.start_moorlb();
        let mut servers = Vec::new();
        for (node, priority) in lab.nodes().iter().zip([101, 100]) {
            lab.api().patch("Node", node.name(), json!({"metadata": {"labels": {"priority": priority.to_string()}}}));
            servers.push(node.serve(node.name(), PORT + 1));
            keepalived::start(lab, node, priority, None);
            // The first to start must win, since neither preempts.
            node.daemon("keepalived").wait_for_log(if priority > 100 { "(vrrp0) Entering MASTER" } else { "BACKUP" });
        }
        let l2 = json!({"nodeSelectors": [{"matchExpressions": [{"key": "priority", "operator": "Exists"}]}]});
        let fixed = json!({"addresses": ["192.0.2.240", "2001:db8::240"], "announce": [{"l2": l2}]});
        let pools = [("lan", fixed, 2), ("leased", json!({"dhcp": {}, "announce": [{"l2": l2}]}), 1)];
        let dhcp = lab.dhcp_server(DhcpProgram::Dnsmasq, 100, 109);
        lab.cordon(lab.node(1), true);
        lab.pod("echo-1", "echo", lab.node(2)).port(PORT).start();
        let ours = pools.into_iter().flat_map(|(name, spec, addresses)| {
            lab.api().apply_value(&json!({
                "apiVersion": "moorlb.io/v1beta1", "kind": "AddressPool", "metadata": {"name": name}, "spec": spec,
            }));
            let service = lab.service(name).app("echo").spec(json!({"ipFamilyPolicy": "PreferDualStack"}));
            let service = service.annotate("moorlb.io/pool", name).udp(PORT, PORT).apply();
            service.wait_until_ready();
            service.wait_for_addresses(addresses).into_iter().map(|address| SocketAddr::new(address, PORT))
        });
        let targets: Vec<_> = ours.chain(VRRP.map(|(address, _)| (address, PORT + 1).into())).collect();
        wait_for_holder(lab, &targets, lab.node(0));
        lab.cordon(lab.node(1), false);
        Self { targets, _servers: servers, _dhcp: dhcp }
    }
}

fn wait_for_holder(lab: &Lab, targets: &[SocketAddr], node: &Node) {
    for target in &targets[..OURS] {
        eventually("the address has moved", || lab.holder(target.ip()).name() == node.name());
    }
}
