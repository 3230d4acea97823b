//! The measurements at one size of cluster.

use std::net::{IpAddr, SocketAddr, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use moorlb_lab::stats::Samples;
use moorlb_lab::{Daemon, Host, equal, moment, within};
use socket2::{Domain, Socket, Type};

use super::cluster::{Cluster, PORT};
use crate::Options;
use crate::services::{DEADLINE, SETUP_DEADLINE};

pub(super) struct Figures {
    pub(super) creating: f64,
    pub(super) addressing: f64,
    pub(super) writes_each: f64,
    pub(super) idle: Idle,
    pub(super) change: Samples,
    pub(super) proxy_change: Samples,
    pub(super) cold: f64,
    pub(super) proxy_cold: f64,
    pub(super) agent_mib: f64,
    pub(super) kernel_mib: f64,
    pub(super) controller_mib: f64,
    pub(super) proxy_mib: f64,
}

pub(super) struct Idle {
    pub(super) agent_percent: f64,
    pub(super) writes: f64,
}

/// Grows the cluster to `services`. Each contender is measured while the other is stopped: they share two cores.
pub(super) fn at(cluster: &Cluster, services: usize, options: &Options) -> Figures {
    let (lab, new) = (&cluster.lab, services - cluster.services.count());
    let (node, agent) = (lab.node(0), lab.agent(lab.node(0)));
    let status_writes = || lab.writes().iter().filter(|write| write.resource == "services").count();
    cluster.proxy.kill();
    cluster.services.create_slices(lab, services);
    let (writes_before, start) = (status_writes(), Instant::now());
    cluster.services.create_services(lab, services);
    let creating = start.elapsed().as_secs_f64();
    let addressing = all_addressed(cluster, start);
    let writes_each = (status_writes() - writes_before) as f64 / new as f64;
    eprintln!("{services} Services have addresses");

    let idle = idle(cluster, options);
    let rounds = if options.quick { 20 } else { 100 };
    let change = cluster.services.changes(lab, node, cluster.frontend(0), rounds, Duration::from_millis(200));
    let (agent_mib, controller_mib) = (mib(&agent), mib(&lab.controller()));

    agent.stop();
    assert!(lab.cleanup(node).success());
    sleep(Duration::from_secs(2));
    let kernel_before = kernel_mib();
    let cold = cold_start(&agent, node, cluster.frontend(services - 1));
    sleep(Duration::from_secs(2));
    let kernel_mib = kernel_mib() - kernel_before;

    let agents: Vec<_> = lab.nodes()[..3].iter().map(|node| lab.agent(node)).collect();
    lab.node(3).sh("iptables-legacy -t nat -F && iptables-legacy -t nat -X");
    let proxy_cold = cold_start(&cluster.proxy, lab.node(3), cluster.cluster_ip(services - 1));
    agents.iter().for_each(Daemon::pause);
    // Longer than its least time between two syncs.
    let proxy_change =
        cluster.services.changes(lab, lab.node(3), cluster.cluster_ip(0), 5, Duration::from_millis(1200));
    agents.iter().for_each(Daemon::resume);
    let proxy_mib = mib(&cluster.proxy);
    cluster.proxy.kill();
    Figures {
        creating,
        addressing,
        writes_each,
        idle,
        change,
        proxy_change,
        cold,
        proxy_cold,
        agent_mib,
        kernel_mib,
        controller_mib,
        proxy_mib,
    }
}

/// Seconds from `start`, to the second. Listing is dear, so it waits for the writes to dry up first.
fn all_addressed(cluster: &Cluster, start: Instant) -> f64 {
    let last = cluster.service(cluster.services.count() - 1);
    within(SETUP_DEADLINE, "the last Service is ready", || last.condition().ready);
    within(SETUP_DEADLINE, "every Service has an address", || {
        let (asked, services) = (start.elapsed(), cluster.lab.api().list("Service"));
        let addressed =
            services.iter().filter(|service| service["status"]["loadBalancer"]["ingress"].is_array()).count();
        equal(addressed, cluster.services.count())
            .inspect_err(|_| sleep(Duration::from_secs(1)))
            .map(|()| asked.as_secs_f64())
    })
}

pub(super) fn idle(cluster: &Cluster, options: &Options) -> Idle {
    let (lab, period) = (&cluster.lab, Duration::from_secs(if options.quick { 5 } else { 30 }));
    let writes = || lab.writes_without_leases().len();
    lab.wait_until_writes_stop_within(SETUP_DEADLINE);
    let agent = lab.agent(lab.node(0));
    let (writes_before, cpu_before) = (writes(), agent.cpu_time());
    sleep(period);
    let agent_percent = (agent.cpu_time() - cpu_before).as_secs_f64() / period.as_secs_f64() * 100.0;
    Idle { agent_percent, writes: (writes() - writes_before) as f64 }
}

/// Seconds from starting the process, on an empty kernel, until the last Service answers.
fn cold_start(daemon: &Daemon, from: &Host, target: SocketAddr) -> f64 {
    let (start, dial) = (Instant::now(), from.dial(target).timeout(Duration::from_millis(20)));
    daemon.start();
    moment(DEADLINE, "the last Service answers", || dial.fetch_tcp().is_ok());
    start.elapsed().as_secs_f64()
}

/// How many addresses node3 held, and the seconds from cutting its cable until 500 of them accept connections again.
pub(super) fn failover(cluster: &Cluster) -> (usize, f64) {
    let lab = &cluster.lab;
    sleep(Duration::from_secs(5));
    let report = lab.api().get("NodeReport", "node3");
    let holdings = report["status"]["l2"]["holdings"].as_array().into_iter().flatten();
    let held: Vec<IpAddr> = holdings.filter_map(|holding| holding["address"].as_str()?.parse().ok()).collect();
    let sample: Vec<SocketAddr> =
        held.iter().step_by((held.len() / 500).max(1)).take(500).map(|ip| (*ip, PORT).into()).collect();
    let all_accept = || {
        let mut waiting = sample.clone();
        moment(DEADLINE, "every address accepts a connection", || {
            let attempts: Vec<_> = waiting.iter().map(|target| connect(*target)).collect();
            sleep(Duration::from_millis(40));
            let mut accepted = attempts.iter().map(|attempt| attempt.peer_addr().is_ok());
            waiting.retain(|_| accepted.next() == Some(false));
            waiting.is_empty()
        });
    };
    lab.client().enter(all_accept);
    lab.node(2).link().cut();
    let start = Instant::now();
    lab.client().enter(all_accept);
    (held.len(), start.elapsed().as_secs_f64())
}

fn connect(target: SocketAddr) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None).expect("500 descriptors are free");
    socket.connect(&target.into()).ok();
    socket.into()
}

fn mib(daemon: &Daemon) -> f64 {
    daemon.rss_kib() as f64 / 1024.0
}

/// The whole machine's, so only a difference means anything, and only on a quiet machine.
fn kernel_mib() -> f64 {
    let meminfo = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let kernels = meminfo
        .lines()
        .filter(|line| ["SUnreclaim:", "VmallocUsed:", "Percpu:"].iter().any(|name| line.starts_with(name)));
    kernels.filter_map(|line| line.split_whitespace().nth(1)?.parse::<f64>().ok()).sum::<f64>() / 1024.0
}
