//! A short run of `make chaos`.

use std::time::Duration;

use moorlb_lab::chaos;

#[test]
fn the_promises_hold_through_faults_and_churn() {
    chaos::run(&chaos::Options {
        moorlb: env!("CARGO_BIN_EXE_moorlb").into(),
        upgrade_from: None,
        seed: 1,
        duration: Duration::from_secs(20),
        api_servers: false,
        slack: Duration::from_secs(2),
    });
}
