//! What forwarding costs: MoorLB's paths beside real kube-proxy and a klipper-style hop.

mod chart;
mod cluster;
mod load;

use std::time::Instant;

use moorlb_lab::PodNetwork;
use moorlb_lab::stats::{Samples, Table, verdict};

use self::cluster::{Cluster, Path, Route};
use self::load::{Load, Meter};
use crate::Options;

const TARGET_OF_LIMIT: f64 = 1.07;
const TARGET_PACKET_RATE: f64 = 0.92;
const TARGET_NAT: f64 = 1.0;
const TARGET_HOOKS: f64 = 1.02;
const TARGET_GROWTH: f64 = 1.05;
/// Of kube-proxy's, on a VXLAN pod network.
const TUNNEL_TARGET_COST: f64 = 1.0;
const TUNNEL_TARGET_THROUGHPUT: f64 = 0.9;

/// Seconds for one unit of each load on each path.
struct Costs {
    services: usize,
    /// By load, then path, then round.
    rounds: Vec<Vec<Vec<f64>>>,
}

pub(crate) fn run(options: &Options) {
    let (rounds, crowd) = if options.quick { (60, 200) } else { (200, 5000) };
    let cluster = Cluster::start(options, PodNetwork::Routed, Path::WITHOUT_TUNNEL);
    let few = Costs::measure(&cluster, 1, rounds);
    let start = Instant::now();
    cluster.crowd(crowd);
    println!("Creating {crowd} Services and waiting for every proxy took {:.0?}.\n", start.elapsed());
    let many = Costs::measure(&cluster, crowd, rounds);

    [&few, &many].into_iter().for_each(|costs| println!("{}", costs.targets()));
    // The machine's speed drifts between the two measurements; the path that knows no Service shows by how much.
    let growth = many.ratio(Path::Direct, Path::Bare) / few.ratio(Path::Direct, Path::Bare);
    let outcome = verdict(growth <= TARGET_GROWTH);
    println!(
        "From 1 to {crowd} Services its cost changes by a factor of {growth:.3} (target {TARGET_GROWTH}: {outcome})."
    );

    let file = moorlb_lab::binary_beside_this_one().with_file_name("direct-return.svg");
    std::fs::write(&file, chart::draw([&few, &many])).expect("the build directory is writable");
    println!("The chart is in {}.", file.display());
}

pub(crate) fn run_tunnel(options: &Options) {
    for (network, name) in [(PodNetwork::Overlay, "VXLAN"), (PodNetwork::Routed, "routed")] {
        println!("On a {name} pod network:\n");
        let costs =
            Costs::measure(&Cluster::start(options, network, &Path::ALL), 1, if options.quick { 60 } else { 200 });
        let cost = costs.of_kube_proxy(Load::Connections, Path::Tunnel);
        let [down, up] = [Load::Download, Load::Upload].map(|load| 1.0 / costs.of_kube_proxy(load, Path::Tunnel));
        println!(
            "Beside kube-proxy's best mode, a connection by the tunnel costs {cost:.3}. Its throughput is {down:.3} \
             down and {up:.3} up."
        );
        if network == PodNetwork::Overlay {
            println!(
                "Cost (target {TUNNEL_TARGET_COST}): {}. Throughput (target {TUNNEL_TARGET_THROUGHPUT}): {}.\n",
                verdict(cost <= TUNNEL_TARGET_COST),
                verdict(down.min(up) >= TUNNEL_TARGET_THROUGHPUT)
            );
        }
    }
}

impl Costs {
    /// Many short rounds, each over every path, so that whatever else the machine does falls on all alike.
    fn measure(cluster: &Cluster, services: usize, count: usize) -> Self {
        let rounds = cluster.quietly(|routes: &[Route<'_>]| {
            let meters: Vec<_> = routes.iter().map(Meter::open).collect();
            let measure = |load| {
                let mut rounds = vec![Vec::new(); meters.len()];
                for round in 0..count {
                    for path in (0..meters.len()).map(|path| (path + round) % meters.len()) {
                        rounds[path].push(meters[path].time(load));
                    }
                }
                rounds
            };
            Load::ALL.map(measure).into()
        });
        let costs = Self { services, rounds };
        println!("{}", costs.table());
        costs
    }

    fn seconds(&self, load: Load, path: Path) -> f64 {
        self.rounds[load as usize][path as usize].iter().copied().collect::<Samples>().median()
    }

    /// The cost of a connection on one path relative to another.
    fn ratio(&self, path: Path, base: Path) -> f64 {
        self.ratio_of(Load::Connections, path, base)
    }

    /// Relative to the cheaper of kube-proxy's modes.
    fn of_kube_proxy(&self, load: Load, path: Path) -> f64 {
        self.ratio_of(load, path, Path::Iptables).max(self.ratio_of(load, path, Path::Nftables))
    }

    /// The median over the rounds.
    fn ratio_of(&self, load: Load, path: Path, base: Path) -> f64 {
        self.ratios(load, path, base).median()
    }

    fn ratios(&self, load: Load, path: Path, base: Path) -> Samples {
        let [path, base] = [path, base].map(|path| &self.rounds[load as usize][path as usize]);
        path.iter().zip(base).map(|(path, base)| path / base).collect()
    }

    /// Each figure is the worse of a node address's and a pool address's.
    fn targets(&self) -> Table {
        let worst = |ratios: &[f64]| ratios.iter().copied().fold(0.0, f64::max);
        let direct = |load| worst(&[Path::Direct, Path::PoolDirect].map(|path| self.ratio_of(load, path, Path::Limit)));
        let nat = worst(&[Path::Nat, Path::PoolNat].map(|path| self.of_kube_proxy(Load::Connections, path)));
        let (connection, rate) = (direct(Load::Connections), 1.0 / direct(Load::Packets));
        let mut table = Table::new(&[&format!("Services: {}", self.services), "measured", "target", ""]);
        let mut row = |what: &str, figure: f64, target: f64, met| {
            table.row(&[&what, &format!("{figure:.3}"), &target, &verdict(met)]);
        };
        row("a direct connection, of the limit", connection, TARGET_OF_LIMIT, connection <= TARGET_OF_LIMIT);
        row("direct packets/s, of the limit", rate, TARGET_PACKET_RATE, rate >= TARGET_PACKET_RATE);
        row("a nat connection, of kube-proxy's best", nat, TARGET_NAT, nat <= TARGET_NAT);
        for load in Load::ALL {
            let hooks = self.ratio_of(load, Path::Passing, Path::Bare);
            row(&format!("no Service's, with and without MoorLB: {load:?}"), hooks, TARGET_HOOKS, hooks < TARGET_HOOKS);
        }
        table
    }

    fn table(&self) -> Table {
        let title = format!("Services: {}", self.services);
        let headings = [
            &title,
            "cost of a connection",
            "90th percentile",
            "connections/s",
            "round trip µs",
            "download Gbit/s",
            "upload Gbit/s",
            "packets/s",
            "of the limit's",
        ];
        let mut table = Table::new(&headings);
        for path in Path::ALL.into_iter().take(self.rounds[0].len()) {
            let rate = |load| 1.0 / self.seconds(load, path);
            table.row(&[
                &path.name(),
                &format!("{:.2}", self.ratio(path, Path::Limit)),
                &format!("{:.2}", self.ratios(Load::Connections, path, Path::Limit).percentile(90.0)),
                &format!("{:.0}", rate(Load::Connections)),
                &format!("{:.1}", 1e6 / rate(Load::RoundTrips)),
                &format!("{:.1}", rate(Load::Download) * 8e-9),
                &format!("{:.1}", rate(Load::Upload) * 8e-9),
                &format!("{:.0}", rate(Load::Packets)),
                &format!("{:.2}", self.ratio_of(Load::Packets, Path::Limit, path)),
            ]);
        }
        table
    }
}
