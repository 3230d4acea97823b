//! Whether a new Service waits longer among many large pools than among few.

use std::net::Ipv4Addr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use moorlb_lab::stats::{Samples, Table, verdict};
use moorlb_lab::{Lab, json, moment};

use crate::Options;

const PORT: u16 = 9012;
/// The most that a pool may have.
const ENTRIES: u32 = 1024;
const POOLS: [u8; 2] = [2, 20];
const TARGET_RATIO: f64 = 1.2;
const DEADLINE: Duration = Duration::from_secs(60);

pub(crate) fn run(options: &Options) {
    let lab = Lab::builder(&options.moorlb).start();
    lab.start_moorlb();
    lab.client().ip("route add 10.200.0.0/14 dev eth0");
    lab.pod("web-1", "web", lab.node(1)).port(PORT).start();
    let mut table = Table::new(&["pools of 1,024 entries", "to its address, ms", "to its first answer, ms"]);
    let [few, many] = POOLS.map(|count| {
        (0..count).for_each(|number| apply_pool(&lab, number));
        sleep(Duration::from_secs(3));
        let [published, answered] = new_services(&lab, count, if options.quick { 5 } else { 20 });
        table.row(&[&count, &format!("{:.0}", published.median()), &format!("{:.0}", answered.median())]);
        answered.median()
    });
    let ratio = many / few;
    println!("{table}\nRatio {ratio:.2}, at most {TARGET_RATIO}: {}", verdict(ratio <= TARGET_RATIO));
}

/// Every other address, so that no two entries can be joined.
fn apply_pool(lab: &Lab, number: u8) {
    let first = Ipv4Addr::new(10, 200, number * 8, 1).to_bits();
    let addresses: Vec<_> = (0..ENTRIES).map(|index| Ipv4Addr::from_bits(first + 2 * index)).collect();
    lab.api().apply_value(&json!({
        "apiVersion": "moorlb.io/v1beta1", "kind": "AddressPool", "metadata": {"name": format!("pool-{number}")},
        "spec": {"addresses": addresses},
    }));
}

fn new_services(lab: &Lab, pools: u8, rounds: usize) -> [Samples; 2] {
    let (mut published, mut answered) = (Samples::default(), Samples::default());
    for round in 0..rounds {
        sleep(Duration::from_millis(rand::random_range(500..1000)));
        let start = Instant::now();
        let service = lab.service(&format!("web-{pools}-{round}")).app("web").family("IPv4").tcp(PORT, PORT).apply();
        published.push_ms(moment(DEADLINE, "it has an address", || !service.addresses().is_empty()) - start);
        let dial = lab.client().dial((service.addresses()[0], PORT)).timeout(Duration::from_millis(20));
        answered.push_ms(moment(DEADLINE, "it answers", || dial.fetch_tcp().is_ok()) - start);
    }
    [published, answered]
}
