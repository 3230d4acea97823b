//! Which flows the flow table keeps, and for how long.

use aya::maps::{Array, Map, MapData};

use super::*;
use crate::steer::layout::{ROWS, Row, TICK_SHIFT, WAYS};

const SERVICE: &str = BOTH_FAMILIES[0];

impl Cluster {
    /// Makes every flow that a node remembers older.
    fn age(&self, node: usize, seconds: u64) {
        let flows = MapData::from_id(self.nodes[node].maps.flows.info().unwrap().id()).unwrap();
        let mut rows: Array<_, Row> = Map::Array(flows).try_into().unwrap();
        let ticks = (Duration::from_secs(seconds).as_nanos() >> TICK_SHIFT) as u32;
        for index in 0..ROWS as u32 {
            let mut row = rows.get(&index, 0).unwrap();
            row.until = row.until.map(|until| until.saturating_sub(ticks));
            rows.set(index, row, 0).unwrap();
        }
    }

    /// Sends node 0 the same segments from each of many addresses.
    fn flood(&self, sources: std::ops::Range<u32>, segments: &[(&str, u32)]) {
        let frames: Vec<_> =
            segments.iter().map(|(flags, ack)| segment(self.client(0), self.service, flags, 1, *ack)).collect();
        for source in sources {
            for frame in &frames {
                let mut frame = frame.clone();
                frame[26..30].copy_from_slice(&source.to_be_bytes());
                assert_eq!(self.nodes[0].programs.ingress.test(&mut frame).0, REDIRECT);
            }
        }
    }

    fn acknowledge(&self, client: u32, flags: &str, acknowledged: u32) -> usize {
        self.send(0, segment(self.client(client), self.service, flags, 1, acknowledged)).end()
    }
}

#[test]
fn abandoned_connections_do_not_push_out_live_ones() {
    let cluster = Cluster::new(SERVICE, Some(0), &[0, 1]);
    let flows = || cluster.nodes[0].maps.count_flows(ROWS).unwrap();
    assert_eq!(flows(), 0);
    cluster.connect(0, 0..100);
    assert_eq!(flows(), 100);
    cluster.age(0, 10);
    cluster.flood(0..400_000, &[("S", 0), (".", 1)]);
    assert!(flows() > 250_000, "{}", flows());
    let (estimate, exact) = (cluster.nodes[0].flow_table_fill(), flows() as f64 / (ROWS * WAYS) as f64);
    assert!((estimate - exact).abs() < 0.02, "{estimate} for {exact}");
    assert_eq!(cluster.ends(0, 100), [1; 100]);

    // Those that begin in a full table are safe too, once they have sent something.
    cluster.connect(0, 100..200);
    assert_eq!(cluster.ends(0, 200), [1; 200]);
    cluster.age(0, 10);
    cluster.flood(400_000..600_000, &[("S", 0), (".", 1)]);
    assert_eq!(cluster.ends(0, 200), [1; 200]);

    cluster.age(0, 1810);
    assert_eq!(flows(), 200);
}

#[test]
fn nor_do_those_that_have_sent_data() {
    let cluster = Cluster::new(SERVICE, Some(0), &[0, 1]);
    cluster.connect(0, 0..100);
    cluster.age(0, 10);
    cluster.flood(0..400_000, &[("S", 0), (".", 1), (".", 500)]);
    assert_eq!(cluster.ends(0, 100), [1; 100]);
    assert_eq!(cluster.connect(0, 100..200), [1; 100]);
}

#[test]
fn a_half_closed_connection_waits_for_its_reply_and_a_closed_one_does_not() {
    let cluster = Cluster::new(SERVICE, Some(0), &[0, 1]);
    cluster.connect(0, 0..4);
    for client in 0..3 {
        cluster.acknowledge(client, "F.", 1000);
    }
    // The first gets nothing, the second a part of its reply, and the third the server's FIN.
    cluster.acknowledge(1, ".", 2000);
    cluster.acknowledge(2, ".", 1001);
    cluster.acknowledge(3, "R", 0);
    assert_eq!(cluster.nodes[0].maps.count_flows(ROWS).unwrap(), 2);
    cluster.age(0, 125);
    assert_eq!([0, 1, 2, 3].map(|client| cluster.acknowledge(client, ".", 3000)), [1, 1, 0, 0]);
}

#[test]
fn closed_connections_push_out_neither_idle_nor_half_closed_ones() {
    let cluster = Cluster::new(SERVICE, Some(0), &[0, 1]);
    cluster.connect(0, 0..200);
    for client in 100..200 {
        cluster.acknowledge(client, "F.", 1000);
    }
    cluster.age(0, 125);
    cluster.flood(0..400_000, &[("S", 0), ("F.", 1000), (".", 1001)]);
    assert_eq!(cluster.ends(0, 200), [1; 200]);
}
