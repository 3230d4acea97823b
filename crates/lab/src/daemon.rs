//! A long-running process in a namespace, with its output in a log file.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::{Host, Must, eventually, lock};

/// A handle to a daemon. Dropping it leaves the daemon running; the lab's end kills it.
#[derive(Clone)]
pub struct Daemon(Arc<Inner>);

struct Inner {
    name: String,
    host: Host,
    log: PathBuf,
    command: Mutex<Command>,
    child: Mutex<Child>,
}

impl Daemon {
    pub(crate) fn launch(host: Host, name: String, mut command: Command, log: PathBuf) -> Self {
        let open = || File::options().create(true).append(true).open(&log).must("open a log");
        command.stdin(Stdio::null()).stdout(open()).stderr(open()).process_group(0);
        let child = host.enter(|| command.spawn()).must(format_args!("start {name}"));
        Self(Arc::new(Inner { name, host, log, command: Mutex::new(command), child: Mutex::new(child) }))
    }

    /// `HOST.NAME`, which also names its log.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn pid(&self) -> u32 {
        lock(&self.0.child).id()
    }

    /// `None` while it runs.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        lock(&self.0.child).try_wait().must("check on a process")
    }

    pub fn is_running(&self) -> bool {
        self.exit_status().is_none()
    }

    /// Signals the main process, if it still runs.
    pub fn signal(&self, signal: Signal) {
        let mut child = lock(&self.0.child);
        if matches!(child.try_wait(), Ok(None)) {
            kill_process(Pid::from_child(&child), signal).must(format_args!("signal {}", self.name()));
        }
    }

    pub fn pause(&self) {
        self.signal(Signal::STOP);
    }

    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    /// Sends SIGTERM and waits for the exit.
    #[track_caller]
    pub fn stop(&self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.resume();
        self.wait()
    }

    /// Kills it and its children at once, as a crash would.
    pub fn kill(&self) {
        let mut child = lock(&self.0.child);
        if matches!(child.try_wait(), Ok(None)) {
            let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    /// Waits for it to exit by itself.
    #[track_caller]
    pub fn wait(&self) -> ExitStatus {
        eventually(&format!("{} exits", self.name()), || self.exit_status())
    }

    /// Starts the same command again, unless it still runs. The log continues.
    pub fn start(&self) {
        if !self.is_running() {
            let child = self.0.host.enter(|| lock(&self.0.command).spawn());
            *lock(&self.0.child) = child.must(format_args!("start {} again", self.name()));
        }
    }

    #[track_caller]
    pub fn restart(&self) {
        self.stop();
        self.start();
    }

    /// Everything that it has printed so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.0.log).unwrap_or_default()).into_owned()
    }

    /// The last `lines` lines of its log.
    pub fn log_tail(&self, lines: usize) -> String {
        let log = self.log();
        let all: Vec<&str> = log.lines().collect();
        all[all.len().saturating_sub(lines)..].join("\n")
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        self.wait_until(&format!("logs {text:?}"), || self.log().contains(text));
    }

    /// Like [`eventually`], but fails at once, showing the log, if the daemon exits first.
    #[track_caller]
    pub fn wait_until(&self, what: &str, mut done: impl FnMut() -> bool) {
        let exit = crate::within(Duration::from_secs(120), &format!("{} {what}", self.name()), || {
            let exit = self.exit_status();
            if done() { Some(None) } else { exit.map(Some) }
        });
        if let Some(exit) = exit {
            panic!("{} ended ({exit}) before it {what}:\n{}", self.name(), self.log_tail(20));
        }
    }

    /// Resident memory of the main process, in KiB.
    pub fn rss_kib(&self) -> u64 {
        let value = status_kib(self.pid(), "VmRSS");
        value.ok_or("it has exited").must(format_args!("read the memory of {}", self.name()))
    }

    pub fn cpu_time(&self) -> Duration {
        cpu_time_of(self.pid())
    }
}

/// Processor time used by a process, and by the children that it has waited for.
pub fn cpu_time_of(pid: u32) -> Duration {
    let own = nix::time::ClockId::pid_cpu_clock_id(nix::unistd::Pid::from_raw(pid as i32)).and_then(|id| id.now());
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).must("read a process's times");
    let children = stat.rsplit(')').take(1).flat_map(str::split_whitespace).skip(13).take(2);
    let ticks: u64 = children.filter_map(|ticks| ticks.parse::<u64>().ok()).sum();
    Duration::from(own.must("read a process's clock")) + Duration::from_millis(10 * ticks)
}

/// One of the amounts of memory in /proc/PID/status. `None` once the process has exited.
pub fn status_kib(pid: u32, name: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().nth(1)?.parse().ok())
}
