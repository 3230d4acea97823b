//! The directory and namespace names of one lab, and the guardian process that removes them.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;

use crate::daemon::Daemon;
use crate::{Must, lock, tools};

const LABS: &str = "/var/lib/moorlb-lab";
const KEPT_LOGS: &str = "/var/log/moorlb-lab";

pub(crate) struct Sandbox {
    pub(crate) id: String,
    pub(crate) dir: PathBuf,
    pub(crate) daemons: Mutex<Vec<Daemon>>,
    guardian: Mutex<Child>,
}

impl Sandbox {
    pub(crate) fn create() -> Self {
        assert!(
            rustix::process::geteuid().is_root(),
            "the lab makes network namespaces, which needs root: use `make test`, or run this under sudo"
        );
        fs::create_dir_all(LABS).must(format_args!("create {LABS}"));
        // Held until our own lock exists, so that no other lab takes this one for abandoned.
        let all_labs = File::open(LABS).must(format_args!("open {LABS}"));
        all_labs.lock().must(format_args!("lock {LABS}"));
        remove_abandoned_labs();

        let id = format!("lab{:08x}", rand::random::<u32>());
        let dir = Path::new(LABS).join(&id);
        fs::create_dir_all(dir.join("logs")).must("create its directory");
        let in_use = File::create(dir.join("lock")).must("create its lock");
        in_use.lock().must("take its lock");
        // As the guardian's output, the lock lasts exactly as long as the guardian.
        let guardian = teardown(&dir).stdin(Stdio::piped()).stdout(in_use).spawn().must("start its guardian");
        all_labs.unlock().must(format_args!("unlock {LABS}"));
        Self { id, dir, daemons: Mutex::default(), guardian: Mutex::new(guardian) }
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.dir.join(name);
        if let Some(parent) = path.parent() {
            fs::create_dir_all(parent).must(format_args!("create {}", parent.display()));
        }
        fs::write(&path, content).must(format_args!("write {}", path.display()));
        path
    }

    /// Copies the logs to where they outlive the lab.
    pub(crate) fn keep_logs(&self) -> std::io::Result<PathBuf> {
        let kept = Path::new(KEPT_LOGS).join(&self.id);
        fs::create_dir_all(&kept)?;
        for log in fs::read_dir(self.dir.join("logs"))?.flatten() {
            fs::copy(log.path(), kept.join(log.file_name()))?;
        }
        Ok(kept)
    }

    pub(crate) fn destroy(&self) {
        let daemons = std::mem::take(&mut *lock(&self.daemons));
        daemons.iter().for_each(Daemon::kill);
        // Waiting closes the guardian's input first.
        let _ = lock(&self.guardian).wait();
    }
}

/// A lab is abandoned when even its guardian was killed, or the machine went down.
fn remove_abandoned_labs() {
    for lab in fs::read_dir(LABS).into_iter().flatten().flatten() {
        if File::open(lab.path().join("lock")).is_ok_and(|lock| lock.try_lock().is_ok()) {
            let _ = teardown(&lab.path()).stdin(Stdio::null()).stdout(Stdio::null()).status();
        }
    }
}

fn teardown(dir: &Path) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", include_str!("teardown.sh"), "lab-guardian"]).arg(dir);
    // Its own process group keeps it clear of Ctrl-C and of a test runner's group kill.
    command.env("PATH", tools::search_path()).stderr(Stdio::null()).process_group(0);
    command
}
