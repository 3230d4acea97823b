//! MoorLB's benchmarks: one module and one subcommand per feature. `docs/performance.md` holds the figures.

mod bgp;
mod changes;
mod control_plane;
mod direct;
mod edge;
mod entries;
mod footprint;
mod health;
mod hostile;
mod keepalived;
mod kube_proxy;
mod lan;
mod nodes;
mod pools;
mod scale;
mod services;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};

/// Measures MoorLB beside its peers, in the lab. Needs root.
#[derive(Parser)]
struct Options {
    /// Which benchmarks to run [default: all].
    #[arg(value_enum)]
    benchmarks: Vec<Benchmark>,
    /// Fewer and shorter rounds, for a first look.
    #[arg(long)]
    quick: bool,
    /// The binary to measure.
    #[arg(long, default_value_os_t = moorlb_lab::binary_beside_this_one())]
    moorlb: PathBuf,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Benchmark {
    /// Service creation to first answer, and idle memory beside kube-proxy.
    Nodes,
    /// The silence when a floating address moves, beside keepalived.
    Failover,
    /// The same for the API server's address, when a server or its machine is lost.
    ControlPlane,
    /// A new Service among 2 and 20 of the largest pools.
    Entries,
    /// False failovers in five minutes with every core busy, beside keepalived.
    Saturation,
    /// What an idle node sends on the LAN, among 3 and 50.
    Lan,
    /// The cost of forwarding in each mode, beside kube-proxy and a klipper-style hop.
    Direct,
    /// The same for the tunnel, on a VXLAN pod network and on a routed one.
    Tunnel,
    /// For how long new connections fail when the network turns against direct return, beside a NodePort.
    Hostile,
    /// How soon a router learns of a change, beside BIRD as the speaker.
    Bgp,
    /// How soon a failing pod is taken out, and what the health check costs.
    Health,
    /// The edge beside nginx and HAProxy.
    Edge,
    /// One endpoint change among 50 and 5,000 Services, and beside the largest Service.
    Changes,
    /// 500 nodes and 5,000 Services, beside kube-proxy.
    Scale,
}

fn main() {
    let options = Options::parse();
    if cfg!(debug_assertions) {
        eprintln!("warning: this is a debug build; `make bench` gives figures worth keeping");
    }
    let chosen = if options.benchmarks.is_empty() { Benchmark::value_variants() } else { &options.benchmarks };
    for benchmark in chosen {
        println!("\n## {benchmark:?}\n");
        match benchmark {
            Benchmark::Edge => edge::run(&options),
            Benchmark::Nodes => nodes::run(&options),
            Benchmark::Failover => pools::failover(&options),
            Benchmark::ControlPlane => control_plane::run(&options),
            Benchmark::Entries => entries::run(&options),
            Benchmark::Saturation => pools::saturation(&options),
            Benchmark::Lan => lan::run(&options),
            Benchmark::Direct => direct::run(&options),
            Benchmark::Tunnel => direct::run_tunnel(&options),
            Benchmark::Hostile => hostile::run(&options),
            Benchmark::Bgp => bgp::run(&options),
            Benchmark::Health => health::run(&options),
            Benchmark::Changes => changes::run(&options),
            Benchmark::Scale => scale::run(&options),
        }
    }
}
