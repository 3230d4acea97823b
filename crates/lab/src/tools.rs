//! Finds the programs that the lab runs.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use crate::Must;

/// Where `scripts/setup.sh` puts what Debian does not package.
const CACHE: &str = "/var/cache/moorlb-lab/bin";

/// The path of a program: from the set-up cache, else `PATH`, else the system's directories.
#[track_caller]
pub fn tool(name: &str) -> PathBuf {
    let found = env::split_paths(&search_path()).map(|dir| dir.join(name)).find(|path| path.is_file());
    found.ok_or("run scripts/setup.sh, which installs it").must(format_args!("find `{name}`"))
}

pub(crate) fn search_path() -> OsString {
    let mut path = OsString::from(CACHE);
    if let Some(inherited) = env::var_os("PATH") {
        path.push(":");
        path.push(inherited);
    }
    path.push(":/usr/sbin:/usr/bin:/sbin:/bin");
    path
}
