//! `make chaos`: faults and churn on a real cluster, for as long as you like.

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;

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
}

fn main() {
    let Options { seed, minutes, moorlb } = Options::parse();
    println!("seed {seed}");
    moorlb_lab::chaos::run(&moorlb, seed, Duration::from_secs(60) * minutes);
    println!("every promise held");
}
