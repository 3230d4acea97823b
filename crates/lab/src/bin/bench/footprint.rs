//! All the memory that a node gives a daemon, and how long it takes from an empty kernel to its first answer.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use moorlb_lab::{Daemon, Dial, Finally, moment, status_kib};

use crate::services::DEADLINE;

/// For the kernel to free what has been deleted, and for a process to finish starting.
const SETTLE: Duration = Duration::from_secs(5);
const SAMPLE_EVERY: Duration = Duration::from_millis(10);

/// Memory is in MiB.
pub(crate) struct Footprint {
    pub(crate) seconds: f64,
    /// The most that the process and its children, such as `nft`, had resident together.
    pub(crate) resident_peak: f64,
    /// Rules and eBPF maps. It is the whole machine's growth, so it needs a quiet machine.
    pub(crate) kernel: f64,
}

impl Footprint {
    /// Starts a daemon that is stopped, and whose rules have been removed.
    pub(crate) fn of_cold_start(daemon: &Daemon, dial: &Dial) -> Self {
        sleep(SETTLE);
        let (kernel_before, start, over) = (kernel_mib(), Instant::now(), AtomicBool::new(false));
        daemon.start();
        let pid = daemon.pid();
        scope(|scope| {
            let sampler = scope.spawn(|| {
                let samples = std::iter::repeat_with(|| family_kib(pid)).inspect(|_| sleep(SAMPLE_EVERY));
                samples.take_while(|_| !over.load(Relaxed)).max().unwrap_or(0)
            });
            let stop = Finally(|| over.store(true, Relaxed));
            let seconds = (moment(DEADLINE, "the Service answers", || dial.fetch_tcp().is_ok()) - start).as_secs_f64();
            sleep(SETTLE);
            drop(stop);
            let peak = sampler.join().expect("the sampler runs").max(status_kib(pid, "VmHWM").unwrap_or(0));
            Self { seconds, resident_peak: mib(peak), kernel: kernel_mib() - kernel_before }
        })
    }

    pub(crate) fn total(&self) -> f64 {
        self.resident_peak + self.kernel
    }
}

pub(crate) fn mib(kib: u64) -> f64 {
    kib as f64 / 1024.0
}

/// A child that has not started its own program yet shares the parent's memory.
fn family_kib(pid: u32) -> u64 {
    let program = |pid: u32| fs::read_link(format!("/proc/{pid}/exe")).ok();
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: String =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    let children = children.split_whitespace().filter_map(|child| child.parse().ok());
    let family = children.filter(|child| program(*child) != program(pid)).chain([pid]);
    family.filter_map(|pid| status_kib(pid, "VmRSS")).sum()
}

fn kernel_mib() -> f64 {
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let is_kernels = |line: &&str| ["SUnreclaim:", "VmallocUsed:", "Percpu:"].iter().any(|name| line.starts_with(name));
    mib(meminfo.lines().filter(is_kernels).filter_map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok()).sum())
}
