//! Node addresses: how soon a change takes effect, and what an idle agent costs.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use moorlb_lab::stats::{Samples, Table, verdict};
use moorlb_lab::{Daemon, Failure, KubeProxy, Lab, moment, status_kib};

use crate::Options;
use crate::footprint::{Footprint, mib};

const DEADLINE: Duration = Duration::from_secs(30);

const TARGET_MS: f64 = 100.0;
const TARGET_RSS_MIB: f64 = 12.0;
const TARGET_IDLE_PERCENT: f64 = 0.2;
/// How long one attempt waits, and so the most that a dropped packet adds to a figure.
const ATTEMPT: Duration = Duration::from_millis(20);

pub(crate) fn run(options: &Options) {
    let lab = Lab::builder(&options.moorlb).kube_proxy(KubeProxy::Nftables).start();
    lab.start_moorlb();
    lab.pod("web-1", "web", lab.node(1)).port(9011).start();
    first_answers(&lab, if options.quick { 5 } else { 20 });
    idle_cost(&lab, Duration::from_secs(if options.quick { 10 } else { 30 }));
    cold_start(&lab);
    reactions(&lab, if options.quick { 2 } else { 10 });
}

/// Times MoorLB at the node's address and kube-proxy at the NodePort, each while the other is paused: they share cores.
fn first_answers(lab: &Lab, rounds: u16) {
    let proxies: Vec<_> = lab.nodes().iter().map(|node| node.daemon("kube-proxy")).collect();
    let moorlb: Vec<_> = lab.nodes().iter().map(|node| lab.agent(node)).chain([lab.controller()]).collect();
    let (mut ours, mut theirs) = (Samples::default(), Samples::default());
    for round in 0..2 * rounds {
        let (port, node_port) = (9100 + round, 30100 + round);
        let (samples, paused, asked) =
            if round % 2 == 0 { (&mut ours, &proxies, port) } else { (&mut theirs, &moorlb, node_port) };
        // kube-proxy syncs at most once a second; this keeps each round clear of the one before.
        sleep(Duration::from_millis(1200));
        let mut service = lab.service(&format!("web-{round}")).app("web").tcp(port, 9011).object().clone();
        service["spec"]["ports"][0]["nodePort"] = node_port.into();
        paused.iter().for_each(Daemon::pause);
        let start = Instant::now();
        lab.api().create(&service);
        samples.push_ms(first_answer(lab, (lab.node(0).addresses().v4, asked).into()) - start);
        paused.iter().for_each(Daemon::resume);
    }

    let mut table = Table::new(&["Service created to first answer", "median ms", "90% ms", "worst ms"]);
    for (name, samples) in [("MoorLB, node address", &ours), ("kube-proxy (nftables), NodePort", &theirs)] {
        let [median, most, worst] = [50.0, 90.0, 100.0].map(|percent| format!("{:.0}", samples.percentile(percent)));
        table.row(&[&name, &median, &most, &worst]);
    }
    println!("{table}\nTarget, a median of {TARGET_MS} ms: {}\n", verdict(ours.median() <= TARGET_MS));
}

fn first_answer(lab: &Lab, target: SocketAddr) -> Instant {
    let dial = lab.client().dial(target).timeout(ATTEMPT);
    moment(DEADLINE, "it answers", || dial.fetch_tcp().is_ok())
}

/// The times that MoorLB promises, from the change to its effect on packets.
fn reactions(lab: &Lab, rounds: u16) {
    let node = lab.node(0);
    let pods = ["a", "b"].map(|app| lab.pod(app, app, node).port(9011).start());
    let mut rows = [
        ("a pod turns unready; its UDP flow is refused", 2000.0, Samples::default()),
        ("a port's holder is deleted; the waiting Service answers", 2000.0, Samples::default()),
        ("MoorLB's table is deleted; it answers again", 5000.0, Samples::default()),
        ("a host process starts listening; it has its port", 2000.0, Samples::default()),
        ("a Service is deleted; its port is closed", 2000.0, Samples::default()),
    ];
    for port in 9200..9200 + rounds {
        let dial = lab.client().dial((node.addresses().v4, port)).timeout(ATTEMPT);
        let answers = |server: &str| dial.fetch_tcp().is_ok_and(|answer| answer.server == server);
        let service =
            |app: &str| lab.service(&format!("{app}-{port}")).app(app).tcp(port, 9011).udp(port, 9011).apply();
        let mut rows = rows.iter_mut();
        let mut time = |change: &mut dyn FnMut(), done: &dyn Fn() -> bool| {
            let (what, _, samples) = rows.next().expect("a row for each step");
            // At a random point of whatever the agent does periodically.
            sleep(Duration::from_millis(rand::random_range(200..1200)));
            let start = Instant::now();
            change();
            samples.push_ms(moment(DEADLINE, what, done) - start);
        };

        pods[0].set_ready(true);
        let holder = service("a");
        let flow = dial.udp().expect("a UDP socket");
        moment(DEADLINE, "the flow is answered", || flow.ask().is_ok());
        let waiting = service("b");
        waiting.wait_for_reason("PortConflict");
        time(&mut || pods[0].set_ready(false), &|| flow.ask() == Err(Failure::Refused));
        time(&mut || holder.delete(), &|| answers("b"));
        time(&mut || drop(node.nft("delete table ip moorlb")), &|| answers("b"));
        let mut listener = None;
        time(&mut || listener = Some(node.serve("host", port)), &|| answers("host"));
        drop(listener);
        moment(DEADLINE, "the Service has its port again", || answers("b"));
        time(&mut || waiting.delete(), &|| dial.fetch_tcp() == Err(Failure::Refused));
    }

    let mut table = Table::new(&["change and effect", "median ms", "worst ms", "target ms", ""]);
    for (what, target, samples) in rows {
        let [median, worst] = [samples.median(), samples.max()].map(|ms| format!("{ms:.0}"));
        table.row(&[&what, &median, &worst, &target, &verdict(samples.max() <= target)]);
    }
    print!("\n{table}");
}

/// The pod is on one node, so the other two probe their paths to it. Each figure is the worst node's.
fn idle_cost(lab: &Lab, period: Duration) {
    sleep(Duration::from_secs(5));
    let groups: [(&str, Vec<Daemon>); 3] = [
        ("MoorLB agent", lab.nodes().iter().map(|node| lab.agent(node)).collect()),
        ("kube-proxy (nftables)", lab.nodes().iter().map(|node| node.daemon("kube-proxy")).collect()),
        ("MoorLB controller", vec![lab.controller()]),
    ];
    let before = groups.each_ref().map(|(_, daemons)| Vec::from_iter(daemons.iter().map(Daemon::cpu_time)));
    sleep(period);

    let mut table = Table::new(&["idle process", "RSS MiB", "of that, mapped files", "CPU, % of a core"]);
    let mut figures = Vec::new();
    for ((name, daemons), before) in groups.iter().zip(before) {
        let used = daemons.iter().zip(before).map(|(daemon, before)| daemon.cpu_time() - before);
        let busy = used.max().unwrap_or_default().div_duration_f64(period) * 100.0;
        let [rss, files] = ["VmRSS", "RssFile"]
            .map(|field| mib(daemons.iter().filter_map(|daemon| status_kib(daemon.pid(), field)).max().unwrap_or(0)));
        table.row(&[name, &format!("{rss:.1}"), &format!("{files:.1}"), &format!("{busy:.2}")]);
        figures.push((rss, busy));
    }
    let (rss, busy) = figures[0];
    println!("{table}\nThe agent's RSS within {TARGET_RSS_MIB} MiB: {}", verdict(rss <= TARGET_RSS_MIB));
    println!("Its processor time within {TARGET_IDLE_PERCENT}%: {}", verdict(busy <= TARGET_IDLE_PERCENT));
}

fn cold_start(lab: &Lab) {
    let node = lab.node(0);
    lab.agent(node).stop();
    assert!(lab.cleanup(node).success());
    let dial = lab.client().dial((node.addresses().v4, 9100)).timeout(ATTEMPT);
    let cold = Footprint::of_cold_start(&lab.agent(node), &dial);
    println!(
        "A cold agent answers after {:.2} s. Its pod peaks at {:.1} MiB, of which {:.1} are the kernel's.",
        cold.seconds,
        cold.total(),
        cold.kernel
    );
}
