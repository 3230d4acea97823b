//! Whether the time of an endpoint change depends on the other Services: on their number, or on one's size.

mod large;

use std::thread::sleep;
use std::time::Duration;

use moorlb_lab::stats::{Samples, Table, verdict};
use moorlb_lab::{Lab, Value, equal, json, within};

use crate::Options;
use crate::services::{SETUP_DEADLINE, Services};

const TARGET_RATIO: f64 = 1.5;
/// Each Service has a port of its own, from here up.
const FIRST_PORT: u16 = 11_000;

struct Kind {
    name: &'static str,
    pool: &'static str,
    policy: &'static str,
    addresses: usize,
}

/// Services are created as the first kind, and then edited, which is cheaper than creating them again.
const KINDS: [Kind; 3] = [
    Kind { name: "pool addresses", pool: "crowd", policy: "Cluster", addresses: 1 },
    Kind { name: "pool addresses, policy Local", pool: "crowd", policy: "Local", addresses: 1 },
    Kind { name: "node addresses", pool: "nodes", policy: "Cluster", addresses: 3 },
];

pub(crate) fn run(options: &Options) {
    let (few, many, rounds) = if options.quick { (50, 500, 10) } else { (50, 5000, 40) };
    // Under policy Local each Service takes a node port for its health check.
    let lab = Lab::builder(&options.moorlb).node_ports(30_000..=39_999).start();
    lab.start_moorlb();
    let services = Services::start(&lab, |number| FIRST_PORT + number as u16);

    let among_few = measure(&lab, &services, few, rounds);
    let beside_large = large::table(&lab, &services, options);
    become_kind(&lab, &services, &KINDS[0]);
    let among_many = measure(&lab, &services, many, rounds);

    println!("Three nodes. The median of {rounds} endpoint changes, and the worst, in ms.\n");
    let mut table = Table::new(&["", &format!("{few} Services"), &format!("{many} Services"), "ratio", "target", ""]);
    for (kind, (before, after)) in KINDS.iter().zip(among_few.into_iter().zip(among_many)) {
        let ratio = after.median() / before.median();
        let [before, after] = [before, after].map(|times| format!("{:.1} ({:.1})", times.median(), times.max()));
        let shown = format!("{ratio:.2}");
        table.row(&[&kind.name, &before, &after, &shown, &TARGET_RATIO, &verdict(ratio <= TARGET_RATIO)]);
    }
    println!("{table}");
    println!("The slowest endpoint change, in ms, while another Service is created, changed and deleted.\n");
    println!("{beside_large}");
}

/// Grows the Services to `count`, and measures them as each kind.
fn measure(lab: &Lab, services: &Services, count: usize, rounds: usize) -> Vec<Samples> {
    services.create_slices(lab, count);
    services.create_services(lab, count);
    let of_kind = |(index, kind): (usize, &Kind)| {
        if index == 0 {
            wait_until_settled(lab, count, kind);
        } else {
            become_kind(lab, services, kind);
        }
        services.changes(lab, lab.node(0), services.frontend(lab, 0), rounds, Duration::from_millis(200))
    };
    KINDS.iter().enumerate().map(of_kind).collect()
}

fn become_kind(lab: &Lab, services: &Services, kind: &Kind) {
    let patch = json!({
        "metadata": {"annotations": {"moorlb.io/pool": kind.pool}},
        "spec": {"externalTrafficPolicy": kind.policy},
    });
    services.patch_all(lab, &patch);
    wait_until_settled(lab, services.count(), kind);
}

/// Waits until every Service has the addresses of its kind, and MoorLB has nothing left to do.
fn wait_until_settled(lab: &Lab, count: usize, kind: &Kind) {
    let has_addresses = |service: &&Value| {
        service["status"]["loadBalancer"]["ingress"].as_array().is_some_and(|all| all.len() == kind.addresses)
    };
    let mut daemons = vec![lab.controller()];
    daemons.extend(lab.nodes().iter().map(|node| lab.agent(node)));
    let cpu_times = || Vec::from_iter(daemons.iter().map(|daemon| daemon.cpu_time()));
    within(SETUP_DEADLINE, "every Service has its addresses, and MoorLB is idle", || {
        let before = cpu_times();
        sleep(Duration::from_secs(2));
        let busiest = cpu_times().into_iter().zip(before).map(|(after, before)| after - before).max();
        if busiest > Some(Duration::from_millis(200)) {
            return Err(format!("a process used {busiest:?} in 2 s"));
        }
        // Listing is dear, so it comes second.
        equal(lab.api().list("Service").iter().filter(has_addresses).count(), count)
    });
}
