//! Node addresses: how soon a new Service answers, and what an idle agent costs.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use moorlb_lab::stats::{Samples, Table, verdict};
use moorlb_lab::{Daemon, KubeProxy, Lab, eventually};

use crate::Options;

const TARGET_MS: f64 = 100.0;
const TARGET_MEMORY_RATIO: f64 = 0.5;

pub(crate) fn run(options: &Options) {
    let lab = Lab::builder(&options.moorlb).kube_proxy(KubeProxy::Nftables).start();
    lab.start_moorlb();
    lab.pod("web-1", "web", lab.node(1)).port(9011).start();
    first_answers(&lab, if options.quick { 5 } else { 30 });
    idle_cost(&lab, Duration::from_secs(if options.quick { 2 } else { 15 }));
}

/// Times both products on the same Services: MoorLB at the node's address, kube-proxy at the NodePort.
fn first_answers(lab: &Lab, rounds: u16) {
    let (mut ours, mut theirs) = (Samples::default(), Samples::default());
    let entry = lab.node(0).addresses().v4;
    for round in 0..rounds {
        // kube-proxy syncs at most once a second; this keeps each round clear of the one before.
        sleep(Duration::from_millis(1200));
        let (port, node_port) = (9100 + round, 30100 + round);
        let mut service = lab.service(&format!("web-{round}")).app("web").tcp(port, 9011).object().clone();
        service["spec"]["ports"][0]["nodePort"] = node_port.into();
        let start = Instant::now();
        std::thread::scope(|scope| {
            scope.spawn(|| ours.push_ms(first_answer(lab, (entry, port).into()) - start));
            scope.spawn(|| theirs.push_ms(first_answer(lab, (entry, node_port).into()) - start));
            lab.api().create(&service);
        });
    }

    let mut table = Table::new(&["Service created to first answer", "median ms", "90% ms", "worst ms"]);
    for (name, samples) in [("MoorLB, node address", &ours), ("kube-proxy (nftables), NodePort", &theirs)] {
        let [median, most, worst] = [50.0, 90.0, 100.0].map(|percent| format!("{:.0}", samples.percentile(percent)));
        table.row(&[&name, &median, &most, &worst]);
    }
    println!("{table}\nTarget, a median of {TARGET_MS} ms: {}\n", verdict(ours.median() <= TARGET_MS));
}

fn first_answer(lab: &Lab, target: SocketAddr) -> Instant {
    let dial = lab.client().dial(target).timeout(Duration::from_millis(20));
    let deadline = Instant::now() + Duration::from_secs(30);
    while let Err(failure) = dial.fetch_tcp() {
        assert!(Instant::now() < deadline, "{target} never answered: {failure}");
        sleep(Duration::from_millis(3));
    }
    Instant::now()
}

fn idle_cost(lab: &Lab, period: Duration) {
    eventually("every Service is ready", || {
        let services = lab.api().list("Service");
        services.iter().all(|s| s["spec"]["type"] != "LoadBalancer" || s["status"]["conditions"][0]["status"] == "True")
    });
    sleep(Duration::from_secs(2));
    let groups: [(&str, Vec<Daemon>); 3] = [
        ("MoorLB agent", lab.nodes().iter().map(|node| lab.agent(node)).collect()),
        ("kube-proxy (nftables)", lab.nodes().iter().map(|node| node.daemon("kube-proxy")).collect()),
        ("MoorLB controller", vec![lab.controller()]),
    ];
    let cpu = |daemons: &[Daemon]| daemons.iter().map(Daemon::cpu_time).sum::<Duration>() / daemons.len() as u32;
    let memory = |daemons: &[Daemon]| daemons.iter().map(|d| d.rss_kib() as f64 / 1024.0).collect::<Samples>().median();
    let before = groups.each_ref().map(|(_, daemons)| cpu(daemons));
    sleep(period);

    let mut table = Table::new(&["idle process", "RSS MiB", "CPU, % of a core"]);
    for ((name, daemons), before) in groups.iter().zip(before) {
        let busy = cpu(daemons).saturating_sub(before).div_duration_f64(period) * 100.0;
        table.row(&[name, &format!("{:.1}", memory(daemons)), &format!("{busy:.2}")]);
    }
    let ratio = memory(&groups[0].1) / memory(&groups[1].1);
    let outcome = verdict(ratio <= TARGET_MEMORY_RATIO);
    println!("{table}\nThe agent's RSS is {ratio:.2} of kube-proxy's. Target, {TARGET_MEMORY_RATIO}: {outcome}");
}
