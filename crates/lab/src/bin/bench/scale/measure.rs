//! The measurements at one size of cluster.

use std::net::{IpAddr, SocketAddr, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use moorlb_lab::stats::Samples;
use moorlb_lab::{Daemon, Host, equal, moment, status_kib, within};
use socket2::{Domain, Socket, Type};

use super::cluster::{Cluster, PORT};
use crate::Options;
use crate::footprint::{Footprint, mib};
use crate::services::{DEADLINE, SETUP_DEADLINE};

pub(super) struct Figures {
    pub(super) addressing: Addressing,
    pub(super) idle: Idle,
    pub(super) change: Samples,
    pub(super) proxy_change: Samples,
    pub(super) cold: Footprint,
    pub(super) proxy_cold: Footprint,
    pub(super) agent_mib: f64,
    pub(super) agent_files_mib: f64,
    pub(super) controller_mib: f64,
    pub(super) controller_peak_mib: f64,
    pub(super) proxy_mib: f64,
}

/// From starting the controller on Services that have no address, until all have one.
pub(super) struct Addressing {
    pub(super) services: f64,
    pub(super) seconds: f64,
    /// Processor seconds of the controller and of one agent, with its `nft`.
    pub(super) own: f64,
    /// Those of the API server and etcd.
    pub(super) api: f64,
    pub(super) writes: f64,
}

pub(super) struct Idle {
    pub(super) agent_percent: f64,
    pub(super) writes: f64,
}

/// Grows the cluster to `services`. Each contender is measured while the other is stopped: they share two cores.
pub(super) fn at(cluster: &Cluster, services: usize, options: &Options) -> Figures {
    let lab = &cluster.lab;
    let (node, agent) = (lab.node(0), lab.agent(lab.node(0)));
    cluster.proxy.kill();
    let addressing = grow(cluster, services);
    eprintln!("{services} Services have addresses");

    let idle = idle(cluster, options);
    let rounds = if options.quick { 20 } else { 100 };
    let change = cluster.services.changes(lab, node, cluster.frontend(0), rounds, Duration::from_millis(200));
    let memory = |daemon: &Daemon, field| mib(status_kib(daemon.pid(), field).expect("it runs"));
    let [agent_mib, agent_files_mib] = ["VmRSS", "RssFile"].map(|field| memory(&agent, field));
    let [controller_mib, controller_peak_mib] = ["VmRSS", "VmHWM"].map(|field| memory(&lab.controller(), field));

    let dial = |from: &Host, target| from.dial(target).timeout(Duration::from_millis(20));
    agent.stop();
    assert!(lab.cleanup(node).success());
    let cold = Footprint::of_cold_start(&agent, &dial(node, cluster.frontend(services - 1)));

    let agents: Vec<_> = lab.nodes()[..3].iter().map(|node| lab.agent(node)).collect();
    lab.node(3).sh("iptables-legacy -t nat -F && iptables-legacy -t nat -X");
    let proxy_cold = Footprint::of_cold_start(&cluster.proxy, &dial(lab.node(3), cluster.cluster_ip(services - 1)));
    agents.iter().for_each(Daemon::pause);
    // Longer than its least time between two syncs.
    let proxy_change =
        cluster.services.changes(lab, lab.node(3), cluster.cluster_ip(0), 5, Duration::from_millis(1200));
    agents.iter().for_each(Daemon::resume);
    let proxy_mib = memory(&cluster.proxy, "VmRSS");
    cluster.proxy.kill();
    Figures {
        addressing,
        idle,
        change,
        proxy_change,
        cold,
        proxy_cold,
        agent_mib,
        agent_files_mib,
        controller_mib,
        controller_peak_mib,
        proxy_mib,
    }
}

/// The controller is stopped while the Services are created, because the API server alone sets that pace.
fn grow(cluster: &Cluster, up_to: usize) -> Addressing {
    let (lab, services) = (&cluster.lab, (up_to - cluster.services.count()) as f64);
    lab.controller().stop();
    cluster.services.create_slices(lab, up_to);
    cluster.services.create_services(lab, up_to);
    let writes = || lab.writes().iter().filter(|write| write.resource == "services").count();
    let api = || ["kube-apiserver", "etcd"].map(|name| lab.control().daemon(name).cpu_time()).iter().sum::<Duration>();
    let agent = lab.agent(lab.node(0));
    let (writes_before, api_before, agent_before, start) = (writes(), api(), agent.cpu_time(), Instant::now());
    lab.controller().start();
    let seconds = all_addressed(cluster, start);
    let own = lab.controller().cpu_time() + agent.cpu_time() - agent_before;
    let api = (api() - api_before).as_secs_f64();
    Addressing { services, seconds, own: own.as_secs_f64(), api, writes: (writes() - writes_before) as f64 }
}

/// The controller's RSS in MiB, once it has planned with every node's report.
pub(super) fn controller_mib(cluster: &Cluster) -> f64 {
    cluster.lab.wait_until_writes_stop_within(SETUP_DEADLINE);
    mib(cluster.lab.controller().rss_kib())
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
