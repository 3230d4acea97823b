//! A seeded run of faults and churn under steady traffic. It panics at the first broken promise.
//!
//! The seed fixes what is done and in which order, not how the processes interleave.

mod churn;
mod faults;
mod fresh;
mod settled;
mod watchers;

use std::net::Ipv6Addr;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::{Daemon, Lab, Server, Service, json};
use churn::Churn;
use faults::{Fault, Undo};

/// A process on every node listens here, and a Service wants the port.
const HOST_PORT: u16 = 9020;
const POD_PORT: u16 = 8080;
const MOST_FAULTS_AT_ONCE: usize = 2;

/// What stays for the whole run.
struct Scene {
    _host_processes: Vec<Server>,
    lab: Lab,
    controllers: [Daemon; 2],
    /// Each with its port, for TCP and UDP.
    open: Vec<(Service, u16)>,
    /// These admit only the LAN client.
    guarded: Vec<(Service, u16)>,
}

pub fn run(moorlb: &Path, seed: u64, duration: Duration) {
    let scene = Scene::set(moorlb);
    let mut random = StdRng::seed_from_u64(seed);
    let mut churn = Churn::new(&scene.lab);
    let running = AtomicBool::new(true);
    thread::scope(|scope| {
        let _stop = Stop(&running);
        let watchers = watchers::start(scope, &scene, &running);
        let (start, mut lasting) = (Instant::now(), Vec::<(Instant, Fault, Undo<'_>)>::new());
        let mut tenths = 0;
        while start.elapsed() < duration && !watchers.iter().any(|watcher| watcher.is_finished()) {
            let say = |what: &str| println!("{:7.1} s  {what}", start.elapsed().as_secs_f64());
            for (_, fault, undo) in lasting.extract_if(.., |(until, ..)| *until <= Instant::now()) {
                say(&format!("ends: {fault:?}"));
                undo();
            }
            // Every step draws the same amount, so timing does not shift the sequence.
            let (fault, length, change) =
                (Fault::draw(&mut random), faults::length(&mut random, duration), random.random());
            if lasting.len() < MOST_FAULTS_AT_ONCE && !lasting.iter().any(|(_, other, _)| fault.clashes_with(*other)) {
                say(&format!("fault: {fault:?} for {length:.1?}"));
                lasting.push((Instant::now() + length, fault, fault.inflict(&scene)));
            }
            if !lasting.iter().any(|(_, fault, _)| fault.stops_the_api()) {
                say(&churn.step(change));
            }
            if start.elapsed() >= duration * tenths / 10 {
                tenths += 1;
                say(&scene.footprint());
            }
            thread::sleep(Duration::from_millis(700));
        }
        lasting.into_iter().for_each(|(_, _, undo)| undo());
        if !watchers.iter().any(|watcher| watcher.is_finished()) {
            settled::check(&scene, &churn.finish());
            println!("settled   {}", scene.footprint());
        }
    });
    fresh::compare(&scene.lab);
}

/// Ends the watchers also when the run panics.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(false, Relaxed);
    }
}

impl Scene {
    fn set(moorlb: &Path) -> Self {
        let lab = Lab::builder(moorlb).nodes(faults::NODES as u8).start();
        let host_processes: Vec<_> = lab.nodes().iter().map(|node| Server::new(node, "host")).collect();
        host_processes.iter().for_each(|server| server.listen_tcp((Ipv6Addr::UNSPECIFIED, HOST_PORT)));
        lab.start_moorlb();
        let controllers = [lab.controller(), lab.start_controller(&[])];
        lab.api().apply_value(&churn::pool("lan", 0));
        for index in 0..2 {
            lab.pod(&format!("fixed-{index}"), "web", lab.node(index)).port(POD_PORT).start();
        }
        let service = |name, port| lab.service(name).app("web").tcp(port, POD_PORT).udp(port, POD_PORT);
        let on_nodes = |name, port| service(name, port).annotate("moorlb.io/pool", "nodes");
        let lan_client = lab.client_addresses().both().map(ipnet::IpNet::from);
        let ranges = || json!({"loadBalancerSourceRanges": lan_client});
        on_nodes("greedy", HOST_PORT).apply();
        let open = vec![
            (service("floating", 80).apply(), 80),
            (service("local", 80).local().apply(), 80),
            (service("translated", 80).annotate("moorlb.io/forwarding", "nat").apply(), 80),
            (on_nodes("on-nodes", 9012).apply(), 9012),
        ];
        let guarded = vec![
            (service("guarded", 80).spec(ranges()).apply(), 80),
            (on_nodes("guarded-on-nodes", 9013).spec(ranges()).apply(), 9013),
        ];
        open.iter().chain(&guarded).for_each(|(service, _)| drop(service.wait_until_ready()));
        Self { _host_processes: host_processes, lab, controllers, open, guarded }
    }

    /// Of the agent and the controller that are never killed, so that a leak would show.
    fn footprint(&self) -> String {
        let of = |daemon: &Daemon| {
            assert!(daemon.is_running(), "{} has exited:\n{}", daemon.name(), daemon.log_tail(20));
            let descriptors = std::fs::read_dir(format!("/proc/{}/fd", daemon.pid())).map_or(0, Iterator::count);
            format!("{} KiB, {descriptors} descriptors", daemon.rss_kib())
        };
        format!("footprint: agent {}; controller {}", of(&self.lab.agent(self.lab.node(0))), of(&self.controllers[0]))
    }
}
