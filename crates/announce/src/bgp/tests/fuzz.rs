use std::collections::BTreeMap;

use ipnet::IpNet;
use moorlb_net::bgp::Community;
use netgauze_bgp_pkt::BgpMessage;
use netgauze_bgp_pkt::path_attribute::{MpReach, MpUnreach, PathAttributeValue as Value};
use netgauze_bgp_pkt::wire::deserializer::BgpParsingContext;
use netgauze_parse_utils::reader::SliceReader;
use netgauze_parse_utils::traits::ParseFromWithOneInput;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::super::decode;
use super::*;

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(4271), failure_persistence: None, ..ProptestConfig::default() }
}

/// Plays our UPDATEs into a table of prefixes and their community counts, with the codec crate's strict parser.
fn learn(table: &mut BTreeMap<IpNet, usize>, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        let (_, length) = decode::message(bytes).unwrap().unwrap();
        let mut reader = SliceReader::new(bytes.split_off(..length).unwrap());
        let BgpMessage::Update(update) = BgpMessage::parse(&mut reader, &mut BgpParsingContext::default()).unwrap()
        else {
            panic!("not an UPDATE");
        };
        let mut added: Vec<IpNet> = update.nlri().iter().map(|one| one.network().address().into()).collect();
        let mut removed: Vec<IpNet> =
            update.withdraw_routes().iter().map(|one| one.network().address().into()).collect();
        let mut communities = 0;
        for attribute in update.path_attributes() {
            match attribute.value() {
                Value::MpReach(MpReach::Ipv6Unicast { nlri, .. }) => {
                    added.extend(nlri.iter().map(|one| IpNet::V6(one.network().address())));
                }
                Value::MpUnreach(MpUnreach::Ipv6Unicast { nlri }) => {
                    removed.extend(nlri.iter().map(|one| IpNet::V6(one.network().address())));
                }
                Value::Communities(list) => communities += list.communities().len(),
                Value::LargeCommunities(list) => communities += list.communities().len(),
                _ => {}
            }
        }
        removed.iter().for_each(|prefix| assert!(table.remove(prefix).is_some(), "{prefix} was not announced"));
        table.extend(added.into_iter().map(|prefix| (prefix, communities)));
    }
}

fn host_routes(numbers: std::ops::Range<u16>, standard: u16, large: u32) -> Routes {
    let communities =
        (0..standard).map(|n| Community::Standard(1, n)).chain((0..large).map(|n| Community::Large(1, 2, n)));
    let attributes = Arc::new(Attributes { communities: communities.collect(), prepend: 32, ..Attributes::default() });
    let hosts = |n: u16| -> [std::net::IpAddr; 2] {
        [[198, 18, (n >> 8) as u8, n as u8].into(), [0x2001, 0xdb8, 0, 0, 0, 0, 0, n].into()]
    };
    numbers.flat_map(hosts).map(|address| (address.into(), attributes.clone())).collect()
}

#[test]
fn attributes_of_every_length_are_framed_rightly() {
    let (mut script, mut table) = (Script::established(), BTreeMap::new());
    for count in 1..=Attributes::MAX_COMMUNITIES as u16 {
        for (standard, large) in [(count, 0), (0, count.into())] {
            script.speaker.set_routes(Arc::new(host_routes(0..count, standard, large)));
            learn(&mut table, &script.sent());
            assert_eq!(table.values().filter(|found| **found == usize::from(count)).count(), 2 * usize::from(count));
        }
    }
}

proptest! {
    #![proptest_config(config(16))]

    #[test]
    fn the_routers_table_follows_any_series_of_changes(steps in vec((0..900u16, 0..900u16, 0..64u16, 0..64u32), 1..4)) {
        let (mut script, mut table) = (Script::established(), BTreeMap::new());
        for (first, count, standard, large) in steps {
            let routes = host_routes(first..first + count, standard, large);
            let expected: BTreeMap<_, _> = routes.iter().map(|(prefix, one)| (*prefix, one.communities.len())).collect();
            script.speaker.set_routes(Arc::new(routes));
            learn(&mut table, &script.sent());
            prop_assert_eq!(&table, &expected);
        }
    }
}

proptest! {
    #![proptest_config(config(4000))]

    #[test]
    fn a_damaged_conversation_ends_cleanly_however_it_is_cut_up(
        edits in vec((any::<prop::sample::Index>(), any::<u8>()), 0..4),
        piece in 1..80usize,
    ) {
        let mut input = [
            open(&[BOTH_FAMILIES, AS_64501, "0506 000100010002", "4002 0078"]),
            keepalive(),
            message(2, "0000 0014  400101 00  400206 0201 0000fbf5  400304 c0000201  00"),
            message(5, "0001 00 01"),
            message(3, "0602 02 6869"),
        ]
        .concat();
        for (index, value) in edits {
            *index.get_mut(&mut input) = value;
        }
        let [whole, pieces] = [input.len(), piece].map(|size| {
            let mut script = Script::new(settings(), local());
            let output: Vec<u8> = input.chunks(size).flat_map(|chunk| script.answer(chunk)).collect();
            let mut rest = &output[..];
            while let Some((_, length)) = decode::message(rest).unwrap() {
                rest = &rest[length..];
            }
            assert!(rest.is_empty());
            script.speaker.handle_disconnect();
            script.failure()
        });
        prop_assert_eq!(whole, pieces);
    }

    #[test]
    fn any_body_is_read_whole_or_refused(kind in 1..=5u8, open_prefix: bool, tail in vec(prop_oneof![0..8u8, any::<u8>()], 0..40)) {
        let head = if open_prefix { [hex("04 fbf5 001e c0000201"), vec![tail.len() as u8]].concat() } else { Vec::new() };
        let length = 19 + head.len() + tail.len();
        let bytes = [&[0xff; 16][..], &[0, length as u8, kind], &head, &tail].concat();
        match decode::message(&bytes) {
            Ok(read) => prop_assert_eq!(read.map(|(_, used)| used), Some(length)),
            Err(answer) => prop_assert!((1..=3).contains(&answer.code.0)),
        }
    }
}
