//! `make chaos`: faults and churn on a real cluster, for as long as you like.

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use moorlb_lab::chaos;

/// Breaks a lab cluster in seeded ways under traffic, and checks MoorLB's promises. Needs root.
#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = rand::random())]
    seed: u64,
    #[arg(long, default_value_t = 30)]
    minutes: u32,
    /// The binary to test.
    #[arg(long, default_value_os_t = moorlb_lab::binary_beside_this_one())]
    moorlb: PathBuf,
    /// An earlier release's binary, from which the cluster is upgraded first.
    #[arg(long)]
    upgrade_from: Option<PathBuf>,
}

fn main() {
    let Options { seed, minutes, moorlb, upgrade_from } = Options::parse();
    println!("seed {seed}");
    let duration = Duration::from_secs(60) * minutes;
    chaos::run(&chaos::Options { moorlb, upgrade_from, seed, duration, api_servers: true, slack: Duration::ZERO });
    println!("every promise held");
}
