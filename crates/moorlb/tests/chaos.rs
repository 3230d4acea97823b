//! A short run of `make chaos`.

use std::path::Path;
use std::time::Duration;

#[test]
fn the_promises_hold_through_faults_and_churn() {
    moorlb_lab::chaos::run(Path::new(env!("CARGO_BIN_EXE_moorlb")), 1, Duration::from_secs(30));
}
