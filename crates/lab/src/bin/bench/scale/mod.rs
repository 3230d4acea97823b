//! 500 nodes and up to 5,000 Services on a real API server, beside real kube-proxy on the same objects.

mod cluster;
mod measure;
mod simulated;

use moorlb_lab::stats::{Table, verdict};

use crate::Options;
use cluster::Cluster;
use measure::Figures;

pub(crate) fn run(options: &Options) {
    let (nodes, most) = if options.quick { (50, 500) } else { (500, 5000) };
    let [no_nodes, half_the_nodes] =
        [8, nodes / 2].map(|nodes| measure::controller_mib(&Cluster::start(options, nodes)));
    let cluster = Cluster::start(options, nodes);
    let all_nodes = measure::controller_mib(&cluster);
    let alone = measure::idle(&cluster, options);
    let [small, large] = [most / 10, most].map(|services| measure::at(&cluster, services, options));
    let failover = measure::failover(&cluster);
    drop(cluster);

    println!(
        "{nodes} nodes, three with real agents and the rest simulated. Every Service has a layer-2 address and four endpoints.\n"
    );
    let mut table = Table::new(&["", &format!("{} Services", most / 10), &format!("{most} Services"), "target", ""]);
    let mut row = |what: &str, figure: fn(&Figures) -> f64, target: Option<f64>| {
        let [before, after] = [&small, &large].map(|figures| format!("{:.2}", figure(figures)));
        let judged = target.map_or("", |target| verdict(figure(&large) <= target));
        table.row(&[&what, &before, &after, &target.map_or(String::new(), |target| format!("{target:.2}")), &judged]);
    };
    row("one endpoint change, median ms", |f| f.change.median(), None);
    row("one endpoint change, p99 ms", |f| f.change.percentile(99.0), Some(100.0));
    row("one endpoint change, worst ms", |f| f.change.max(), None);
    row("  kube-proxy, median ms", |f| f.proxy_change.median(), None);
    row("  kube-proxy, worst ms", |f| f.proxy_change.max(), None);
    row("  our p99 / its median", |f| f.change.percentile(99.0) / f.proxy_change.median(), Some(0.2));
    row("cold agent, s", |f| f.cold.seconds, None);
    row("  cold kube-proxy, s", |f| f.proxy_cold.seconds, None);
    row("agent RSS, MiB", |f| f.agent_mib, Some(30.0));
    row("  of that, mapped files", |f| f.agent_files_mib, None);
    row("  the pod's peak, with nft and the kernel's", |f| f.cold.total(), None);
    row("  of that, the kernel's", |f| f.cold.kernel, None);
    row("kube-proxy RSS, MiB", |f| f.proxy_mib, None);
    row("  the pod's peak", |f| f.proxy_cold.total(), None);
    row("controller RSS, MiB", |f| f.controller_mib, Some(100.0));
    row("  its peak", |f| f.controller_peak_mib, None);
    row("idle agent, % of a core", |f| f.idle.agent_percent, Some(1.0));
    row("idle writes other than Leases", |f| f.idle.writes, Some(alone.writes));
    row("new Services", |f| f.addressing.services, None);
    row("  until all have addresses, s", |f| f.addressing.seconds, None);
    row("  processor s of the API server and etcd", |f| f.addressing.api, None);
    row("  processor s of the controller and an agent", |f| f.addressing.own, None);
    row("  status writes for each", |f| f.addressing.writes / f.addressing.services, Some(1.2));
    println!("{table}");
    let cold = small.cold.seconds / small.proxy_cold.seconds;
    println!("At {} Services a cold agent takes {cold:.2} of kube-proxy's time: {}.", most / 10, verdict(cold < 1.0));
    let growth = (small.addressing.own + large.addressing.own) / small.addressing.own;
    println!("Ten times the Services take MoorLB {growth:.1} times the processor time: {}.", verdict(growth <= 10.0));
    let curve = (all_nodes - no_nodes) / (half_the_nodes - no_nodes);
    println!(
        "The controller's RSS with one Service is {no_nodes:.1} MiB at 8 nodes, {half_the_nodes:.1} at {} and \
         {all_nodes:.1} at {nodes}. Twice the nodes add {curve:.1} times as much (2 is linear, 4 square): {}.",
        nodes / 2,
        verdict(curve < 2.5)
    );
    let (held, seconds) = failover;
    println!(
        "A node that held {held} addresses died: 500 of them answered within {seconds:.2} s (target 1 s: {}).",
        verdict(seconds <= 1.0)
    );
}
