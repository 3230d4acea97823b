//! The edge beside nginx stream and HAProxy, with the same number of threads, on one namespace's loopback.
//!
//! The proxies get half of the processors, and the clients and backends the other half. A machine's speed drifts by
//! more than the proxies differ, so they take short turns and each round's figures are compared with one another.

mod load;
mod proxies;

use std::thread::available_parallelism;
use std::time::Duration;

use moorlb_lab::Lab;
use moorlb_lab::stats::{Samples, Table, verdict};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::Options;
use load::Load;
use proxies::{Product, Proxy, Setup};

const IDLE_CONNECTIONS: u64 = 10_000;
const TARGET_READY_MS: f64 = 100.0;
const TARGET_LEAD: f64 = 1.15;

/// Each measure's samples for each product, in the order first recorded.
#[derive(Default)]
struct Results(Vec<(String, Better, [Vec<f64>; 3])>);

#[derive(Clone, Copy)]
enum Work {
    Connections,
    Requests,
    Bulk,
}

#[derive(Clone, Copy)]
enum Better {
    Higher,
    Lower,
}

pub(crate) fn run(options: &Options) {
    let (rounds, period) = if options.quick { (9, 150) } else { (39, 200) };
    let period = Duration::from_millis(period);
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).expect("the soft limit can be raised");
    // A proxy needs two descriptors for each connection, and a few of its own.
    let idle = IDLE_CONNECTIONS.min(maximum.unwrap_or(u64::MAX).saturating_sub(200) / 2) as usize;
    let processors = available_parallelism().map_or(1, usize::from);
    let threads = (processors / 2).clamp(1, 4);

    let lab = Lab::builder(&options.moorlb).nodes(1).without_kubernetes().start();
    // Otherwise one round's closed connections slow the next one's search for a port.
    lab.client().sysctl("ipv4/tcp_max_tw_buckets", "0");
    let load = Load::start(lab.client(), processors - threads..processors);
    let setup = Setup { lab: &lab, threads, connections: idle + 8 };
    let mut results = Results::default();

    let proxies = Product::ALL.map(|product| setup.start(product));
    for work in [Work::Connections, Work::Requests, Work::Bulk] {
        for round in 0..rounds {
            for proxy in proxies.iter().cycle().skip(round).take(proxies.len()) {
                measure(work, proxy, &load, period, &mut results);
            }
        }
    }
    drop(proxies);
    for product in Product::ALL {
        let proxy = setup.start(product);
        let connections = load.hold_idle(proxy.address, idle);
        results.record(&format!("memory at {idle} idle connections, MiB"), Better::Lower, product, proxy.memory_mib());
        drop(connections);
    }
    let ready = Product::ALL.map(|product| (0..9).map(|_| setup.start(product).ready_ms).collect::<Samples>());

    println!("{threads} thread(s) each, medians of {rounds} rounds of {period:?}.\n\n{}", results.table());
    let [ours, nginx, haproxy] = ready.map(|samples| samples.median());
    println!("Median start to first answer: MoorLB {ours:.0} ms, nginx {nginx:.0} ms, HAProxy {haproxy:.0} ms.");
    println!("Target, {TARGET_READY_MS} ms: {}", verdict(ours <= TARGET_READY_MS));
}

fn measure(work: Work, proxy: &Proxy, load: &Load, period: Duration, results: &mut Results) {
    let mut record = |name: &str, better, value| results.record(name, better, proxy.product, value);
    let before = proxy.cpu_time();
    let outcome = match work {
        Work::Connections => load.connections(proxy.address, period),
        Work::Requests => load.requests(proxy.address, period),
        Work::Bulk => load.bulk(proxy.address, period),
    };
    // The load generator can be the limit, so the proxy's processor time for each unit of work is given as well.
    let cost = (proxy.cpu_time() - before).as_secs_f64() / outcome.count;
    match work {
        Work::Connections => {
            record("thousand connections/s", Better::Higher, outcome.rate() / 1e3);
            record("CPU per connection, us", Better::Lower, cost * 1e6);
        }
        Work::Requests => {
            record("thousand requests/s", Better::Higher, outcome.rate() / 1e3);
            record("CPU per request, us", Better::Lower, cost * 1e6);
            record("p99 latency, us", Better::Lower, outcome.latencies.percentile(99.0) * 1e6);
        }
        Work::Bulk => {
            record("bulk, Gbit/s", Better::Higher, outcome.rate() * 8.0 / 1e9);
            record("CPU per GB, ms", Better::Lower, cost * 1e12);
        }
    }
}

impl Results {
    fn record(&mut self, name: &str, better: Better, product: Product, value: f64) {
        let row = self.0.iter().position(|(known, ..)| known == name).unwrap_or_else(|| {
            self.0.push((name.to_owned(), better, Default::default()));
            self.0.len() - 1
        });
        self.0[row].2[product as usize].push(value);
    }

    fn table(&self) -> Table {
        let mut table = Table::new(&["measure", "MoorLB", "nginx", "HAProxy", "lead over the better", "target"]);
        for (name, better, samples) in &self.0 {
            let lead_over = |peer: Product| {
                let rounds = samples[Product::MoorLb as usize].iter().zip(&samples[peer as usize]);
                let ratios = rounds.map(|(ours, theirs)| match better {
                    Better::Higher => ours / theirs,
                    Better::Lower => theirs / ours,
                });
                ratios.collect::<Samples>().median()
            };
            let lead = lead_over(Product::Nginx).min(lead_over(Product::HaProxy));
            let median = |values: &Vec<f64>| format!("{:.1}", Samples::from_iter(values.clone()).median());
            let [ours, nginx, haproxy] = samples.each_ref().map(median);
            table.row(&[name, &ours, &nginx, &haproxy, &format!("{lead:.2}"), &verdict(lead >= TARGET_LEAD)]);
        }
        table
    }
}

/// Confines this thread, and whatever it starts, to some of the processors that it may use.
fn pin(places: std::ops::Range<usize>) {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
    let allowed = sched_getaffinity(None).expect("a thread can read its affinity");
    let mut chosen = CpuSet::new();
    let processors = (0..CpuSet::MAX_CPU).filter(|&processor| allowed.is_set(processor));
    processors.skip(places.start).take(places.len()).for_each(|processor| chosen.set(processor));
    sched_setaffinity(None, &chosen).expect("a thread can narrow its affinity");
}
