//! A client uses the same port again, and only some nodes see the new connection begin.

use super::*;

const MIB: u32 = 1 << 20;
/// The sequence and acknowledgement numbers at which two connections begin.
const OLD: (u32, u32) = (0x1234_5678, 0xfe00_0000);
const NEW: (u32, u32) = (0x9abc_def0, 0x4000_0000);

/// Each segment's flags, and how far its acknowledgement number is past the handshake's.
type Segments<'a> = &'a [(&'a str, u32)];

const HANDSHAKE: Segments = &[("S", 0), (".", 0)];
const ENDINGS: [Segments; 3] = [&[("F.", 0), (".", 1)], &[("F.", 1)], &[("R.", 0)]];

impl Cluster {
    /// The nodes at which the segments end up.
    fn talk(&self, entry: usize, client: u32, start: (u32, u32), segments: Segments) -> BTreeSet<usize> {
        let send = |(flags, acknowledged): &(&str, u32)| {
            let frame = segment(self.client(client), self.service, flags, start.0, start.1.wrapping_add(*acknowledged));
            self.send(entry, frame).end()
        };
        segments.iter().map(send).collect()
    }
}

#[test]
fn after_a_failover_an_ended_connection_does_not_capture_the_next_on_its_ports() {
    for (service, ending) in BOTH_FAMILIES.into_iter().flat_map(|service| ENDINGS.map(|ending| (service, ending))) {
        // Node 1 knows the old connection as its pod's node, and node 2 as its entry node.
        let mut cluster = Cluster::new(service, None, &[0, 1, 0, 0, 0]);
        assert_eq!(cluster.talk(2, 0, OLD, &[HANDSHAKE, ending].concat()), [1].into());
        cluster.place(&[0, 0, 0, 1, 0]);
        assert_eq!(cluster.talk(0, 0, NEW, HANDSHAKE), [3].into());
        // Node 4 asks node 1 first.
        cluster.place(&[0, 1, 0, 0, 0]);
        for entry in [1, 2, 4] {
            assert_eq!(cluster.talk(entry, 0, NEW, &[(".", 10), (".", 20)]), [3].into(), "at {entry}, {ending:?}");
        }
    }
}

#[test]
fn a_long_reply_to_a_half_closed_connection_keeps_its_node() {
    let mut cluster = Cluster::new(BOTH_FAMILIES[0], None, &[0, 1, 0]);
    cluster.talk(0, 0, OLD, &[HANDSHAKE, &[("F.", 0)]].concat());
    (1..10).for_each(|weight| cluster.place(&[weight, 0, 11]));
    let reply: Vec<_> = (1..200).map(|step: u32| (".", step.wrapping_mul(60 * MIB))).collect();
    assert_eq!(cluster.talk(0, 0, OLD, &reply), [1].into());
}

#[test]
fn stray_segments_do_not_take_a_connection_from_its_node() {
    for (own, stray) in [".", "F."].into_iter().flat_map(|own| [".", "F.", "R", "R."].map(|stray| (own, stray))) {
        let mut cluster = Cluster::new(BOTH_FAMILIES[0], None, &[0, 1, 0]);
        cluster.talk(0, 0, OLD, &[HANDSHAKE, &[(own, 0)]].concat());
        (1..10).for_each(|weight| cluster.place(&[weight, 0, 11]));
        cluster.talk(0, 0, NEW, &[(stray, 0), (".", 1)]);
        assert_eq!(cluster.talk(0, 0, OLD, &[(".", 10)]), [1].into(), "{own} and a stray {stray}");
    }
}
