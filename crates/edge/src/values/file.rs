//! Noticing that a file was rewritten, whether in place, by renaming, or behind a symbolic link.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

/// A change counts once the file has been left alone for this long.
const SETTLE: Duration = Duration::from_millis(80);
/// The same while its writer still has it open.
const SETTLE_WHILE_OPEN: Duration = Duration::from_secs(3);

/// Polling the metadata finds every change; inotify, where it works, adds whether the writer has finished.
pub(super) struct WatchedFile {
    path: PathBuf,
    directory_events: Option<OwnedFd>,
    stamp: Option<Stamp>,
    changed_at: Option<Instant>,
    being_written: bool,
}

/// Inode, size and change time. The modification time is of no use: an archive can set it to anything.
type Stamp = (u64, u64, i64, i64);

impl WatchedFile {
    pub(super) fn new(path: &Path) -> Self {
        let directory = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
        let interest = WatchFlags::CREATE | WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO;
        let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        let directory_events = events.filter(|events| inotify::add_watch(events, directory, interest).is_ok());
        Self { path: path.into(), directory_events, stamp: stamp(path), changed_at: None, being_written: false }
    }

    /// True once after each change, when it seems complete.
    pub(super) fn was_rewritten(&mut self, now: Instant) -> bool {
        let stamp = stamp(&self.path);
        if self.read_events() || stamp != self.stamp {
            self.stamp = stamp;
            self.changed_at = Some(now);
        }
        let settle = if self.being_written { SETTLE_WHILE_OPEN } else { SETTLE };
        self.changed_at.take_if(|at| now - *at >= settle).is_some()
    }

    pub(super) fn retry(&mut self) {
        self.changed_at = Some(Instant::now());
    }

    fn read_events(&mut self) -> bool {
        let (Some(events), Some(name)) = (&self.directory_events, self.path.file_name()) else { return false };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(events, &mut buffer);
        let mut touched = false;
        while let Ok(event) = reader.next() {
            if event.file_name().is_some_and(|file| file.to_bytes() == name.as_bytes()) {
                touched = true;
                self.being_written = event.events().contains(ReadFlags::MODIFY);
            }
        }
        touched
    }
}

fn stamp(path: &Path) -> Option<Stamp> {
    path.metadata().ok().map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use super::*;

    /// Whether a poll now or one `later` reports a rewrite.
    fn reports(file: &mut WatchedFile, later: Duration) -> bool {
        let now = Instant::now();
        file.was_rewritten(now) || file.was_rewritten(now + later)
    }

    #[test]
    fn a_rewrite_counts_once_and_only_when_its_writer_is_done() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("values.yaml");
        fs::write(&path, "same").unwrap();
        let mut file = WatchedFile::new(&path);
        assert!(!reports(&mut file, SETTLE));

        let mut writer = fs::File::create(&path).unwrap();
        writer.write_all(b"sa").unwrap();
        assert!(!reports(&mut file, Duration::from_secs(1)));
        writer.write_all(b"me").unwrap();
        drop(writer);
        assert!(reports(&mut file, SETTLE));
        assert!(!reports(&mut file, SETTLE));
    }

    #[test]
    fn a_new_target_behind_a_link_is_a_rewrite() {
        let directory = tempfile::tempdir().unwrap();
        let [link, target] = ["values.yaml", "target"].map(|name| directory.path().join(name));
        fs::write(&target, "old").unwrap();
        std::os::unix::fs::symlink(&target, &link).unwrap();
        let mut file = WatchedFile::new(&link);
        fs::write(&target, "newer").unwrap();
        assert!(reports(&mut file, SETTLE));
    }
}
