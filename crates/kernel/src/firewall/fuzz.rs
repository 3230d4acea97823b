//! Real rules with damaged bytes, as a stand-in for what other kernels and programs may store.

use moorlb_net::firewall::{FILTER, Rule};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{RngSeed, TestRunner, contextualize_config};

use super::expressions::Decoder;
use super::sockopt::Handle;
use super::tests::{RULES, sh};
use super::*;
use crate::isolation::in_namespace;
use crate::nft::message::{Attributes, Message, protocol_family};

fn damage(sample: &[u8], check: impl Fn(Vec<u8>)) {
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..<_>::default() };
    let edits = vec((any::<Index>(), prop_oneof![0..40u8, any::<u8>()]), 1..8);
    let outcome = TestRunner::new(contextualize_config(config)).run(&edits, |edits| {
        let mut bytes = sample.to_vec();
        edits.into_iter().for_each(|(index, value)| *index.get_mut(&mut bytes) = value);
        check(bytes);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn a_damaged_legacy_table_gains_no_rule() {
    for (program, family) in [("iptables-legacy", Family::V4), ("ip6tables-legacy", Family::V6)] {
        in_namespace(move || {
            sh(&format!("{program}-restore <<END\n{RULES}END"));
            let whole = Handle::open(family, FILTER).unwrap().read().unwrap();
            damage(&whole.entries, |entries| {
                let mut blob = whole.clone();
                blob.entries = entries;
                let rules = legacy::decode(family, &blob).chains.into_values().flatten().count();
                assert!(rules < whole.count as usize);
            });
        });
    }
}

#[test]
fn a_damaged_nftables_rule_is_still_one_rule() {
    in_namespace(|| {
        sh(&format!("iptables-nft-restore <<END\n{RULES}END"));
        sh("nft add rule ip filter INPUT ip saddr 192.0.2.0/25 tcp dport 80-90 ct state new meta mark != 1 accept");
        let mut samples = Vec::new();
        let rules = Message::new(libc::NFT_MSG_GETRULE, protocol_family(Family::V4), &[]);
        rules.dump(|rule| samples.push(rule.get(nftables::NFTA_RULE_EXPRESSIONS).0.to_vec())).unwrap();
        assert_eq!(samples.len(), 10);
        for sample in samples {
            damage(&sample, |bytes| {
                let mut decoder = Decoder { family: Family::V4, set: &|_| None, is_native: false };
                assert_eq!(decoder.rules(Rule::default(), Attributes(&bytes)).len(), 1);
            });
        }
    });
}
