//! k3d's `values.yaml`: reading it, noticing when it is rewritten, and keeping its names resolved.

mod file;
mod names;
mod parse;

pub use parse::{Values, ValuesError};

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use moorlb_net::{Frontend, Mapping, ProxyOptions};
use tokio::sync::watch;

use file::WatchedFile;
use names::Names;

/// k3d reads the log for this text after starting the proxy and after each rewrite of the file.
pub const READY_LINE: &str = "start worker processes";
/// The owner of the file's mappings.
pub const OWNER: &str = "config";

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long a load waits for new names. k3d allows five seconds in all; a slower name joins when it resolves.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);

/// The last good file, with its names resolved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loaded {
    pub values: Arc<Values>,
    pub addresses: BTreeMap<String, Vec<IpAddr>>,
    /// Grows with every good rewrite, also one that changes nothing.
    pub generation: u64,
}

/// Loads the file, then follows it on a thread of its own until the receiver is dropped.
pub fn follow(path: &Path) -> Result<watch::Receiver<Loaded>, ValuesError> {
    let mut file = WatchedFile::new(path);
    let values = Arc::new(Values::read(path)?);
    let mut names = Names::default();
    adopt(path, &values, &mut names);
    let (sender, receiver) = watch::channel(Loaded { values, addresses: names.addresses(), generation: 1 });
    let path_for_thread = path.to_owned();
    let follower = move || {
        while !sender.is_closed() {
            let changed = names.wait(POLL_INTERVAL);
            let mut loaded = None;
            if file.was_rewritten(Instant::now()) {
                loaded = reload(&path_for_thread, &sender.borrow().values, &mut file);
            }
            if let Some(values) = &loaded {
                adopt(&path_for_thread, values, &mut names);
            }
            if changed || loaded.is_some() {
                sender.send_modify(|state| {
                    state.addresses = names.addresses();
                    if let Some(values) = loaded {
                        state.values = Arc::new(values);
                        state.generation += 1;
                    }
                });
            }
        }
    };
    let spawned: io::Result<_> = thread::Builder::new().name("edge-config".into()).spawn(follower);
    spawned.map_err(|cause| ValuesError::Unreadable { path: path.into(), cause })?;
    Ok(receiver)
}

fn reload(path: &Path, previous: &Values, file: &mut WatchedFile) -> Option<Values> {
    let outcome = Values::read(path).and_then(|values| values.unless_cut_short(previous, path));
    match &outcome {
        Err(ValuesError::Unreadable { cause, .. }) if crate::limits::is_local_shortage(cause) => file.retry(),
        Err(error) => tracing::error!("{error}; the last good configuration stays in force"),
        Ok(_) => {}
    }
    outcome.ok()
}

fn adopt(path: &Path, values: &Values, names: &mut Names) {
    values.log_warnings(path);
    names.follow(values.ports.values().flatten(), LOOKUP_TIMEOUT);
}

impl Loaded {
    /// One mapping for each port and address to listen on. The backend's port is the listening one.
    pub fn mappings(&self, listen: &[IpAddr], defaults: ProxyOptions) -> Vec<Mapping> {
        let options = ProxyOptions { idle_timeout: self.values.idle_timeout.or(defaults.idle_timeout), ..defaults };
        let mut mappings = Vec::new();
        for (&port, names) in &self.values.ports {
            let addresses = names.iter().filter_map(|name| self.addresses.get(name)).flatten();
            let targets: Vec<_> = addresses.map(|&address| SocketAddr::new(address, port.number).into()).collect();
            mappings.extend(listen.iter().map(|&address| Mapping {
                owner: OWNER.into(),
                frontend: Frontend { address, port },
                targets: targets.clone(),
                allowed: None,
                options,
            }));
        }
        mappings
    }
}
