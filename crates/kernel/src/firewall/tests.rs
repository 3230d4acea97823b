//! Against the real iptables, in both modes and families.

use std::process::Command;

use moorlb_net::firewall::{Action, Field, Match};
use moorlb_net::mark::Marks;

use super::*;
use crate::isolation::in_namespace;

const PROGRAMS: [(&str, Family, Backend); 4] = [
    ("iptables-nft", Family::V4, Backend::IptablesNft),
    ("ip6tables-nft", Family::V6, Backend::IptablesNft),
    ("iptables-legacy", Family::V4, Backend::IptablesLegacy),
    ("ip6tables-legacy", Family::V6, Backend::IptablesLegacy),
];
const OWN: &str =
    r#"-m comment --comment "moorlb: accept forwarded Service traffic" -m mark --mark 0x1000/0x1f00 -j ACCEPT"#;
pub(super) const RULES: &str = "*filter
:INPUT DROP [1:2]
:FORWARD DROP [3:4]
:OUTPUT ACCEPT [5:6]
:early - [0:0]
:empty - [0:0]
:late - [0:0]
[7:8] -A INPUT -j late
[9:10] -A FORWARD -i eth+ -j early
[11:12] -A FORWARD -p tcp -m multiport --dports 22,80:90 -g late
[13:14] -A FORWARD
[15:16] -A FORWARD -m conntrack --ctstate DNAT -j REJECT
[17:18] -A OUTPUT -j empty
[19:20] -A early -j late
[21:22] -A late -m limit --limit 3/min -j LOG
[23:24] -A late -j RETURN
COMMIT
";

pub(super) fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn with_each_program(test: fn(&str, &dyn Fn() -> Table)) {
    for (program, family, backend) in PROGRAMS {
        in_namespace(move || {
            assert_eq!(read().unwrap(), []);
            assert!(!has_legacy_tables(), "reading made a table");
            sh(&format!("{program}-restore --counters <<END\n{RULES}END"));
            let table = || {
                let [table] = read().unwrap().try_into().unwrap();
                assert_eq!((table.family, table.backend), (family, backend));
                table
            };
            test(program, &table);
        });
    }
}

#[test]
fn the_rule_goes_anywhere_and_leaves_all_others_and_their_counters_alone() {
    with_each_program(|program, table| {
        let saved = || sh(&format!("{program}-save --counters | grep -v '^#'"));
        let before = saved();
        for (chain, index) in (0..=4).map(|index| ("FORWARD", index)).chain([("early", 0), ("late", 0), ("late", 1)]) {
            let mark = Marks::default().own;
            let handle = table().rules(chain).get(index).map(|rule| rule.handle);
            apply(&table(), &Edit::Insert { chain: chain.to_owned(), before: handle, mark }).unwrap();
            let line = format!("-A {chain} {OWN}\n");
            assert_eq!(sh(&format!("{program} -S {chain} {}", index + 1)), line, "{program}");
            assert_eq!(saved().replace(&format!("[0:0] {line}"), ""), before, "{program}");

            // As kube-router does with the whole table.
            sh(&format!("{program}-save --counters | {program}-restore --counters"));
            let table = table();
            let own: Vec<_> = table.own_rules().map(|(chain, index, rule)| (chain, index, &rule.matches[..])).collect();
            assert_eq!(own, [(chain, index, &[Match::of_mark(mark)][..])], "{program}");
            remove().unwrap();
            assert_eq!(saved(), before, "{program}");
        }
    });
}

#[test]
fn both_modes_read_alike() {
    with_each_program(|program, table| {
        let table = table();
        let actions: Vec<_> = table.rules("FORWARD").iter().map(|rule| rule.action.clone()).collect();
        let (early, late) = (Action::Jump("early".into()), Action::Goto("late".into()));
        assert_eq!(actions, [early, late, Action::Continue, Action::Reject], "{program}");
        assert!(table.base_chains.iter().all(|chain| chain.drops_by_policy));

        let matches: Vec<_> = table.rules("FORWARD").iter().flat_map(|rule| rule.matches.clone()).collect();
        let expected = [
            Match::equal(Field::InName, 0x65_7468 << 104, 0xff_ffff << 104, false),
            Match::equal(Field::Protocol, 6, 0xff, false),
            Match { field: Field::DestinationPort, mask: u128::MAX, ranges: vec![22..=22, 80..=90], negated: false },
            Match::equal(Field::StateAndNat, 0, 0x80, true),
        ];
        assert_eq!(matches, expected, "{program}");
        assert_eq!(table.rules("late")[0].matches, [Match::UNKNOWN], "{program}");
    });
}

#[test]
fn neighbouring_fields_are_read_apart() {
    in_namespace(|| {
        sh("iptables-nft -A INPUT -p udp --sport 67 --dport 68 -j ACCEPT
            nft add rule ip filter INPUT ip saddr 0.0.0.1 ip daddr 0.0.0.2 accept
            nft add rule ip filter INPUT ip saddr 0.0.0.1 ip daddr 0.0.2.0/24 accept");
        let [table] = read().unwrap().try_into().unwrap();
        let value = |one: &Match| (one.field, one.ranges.first().map(|range| *range.start()));
        let rules: Vec<Vec<_>> =
            table.rules("INPUT").iter().map(|rule| rule.matches.iter().map(value).collect()).collect();
        assert_eq!(rules[0][1..], [(Field::SourcePort, Some(67)), (Field::DestinationPort, Some(68))]);
        assert_eq!(rules[1], [(Field::Source, Some(1)), (Field::Destination, Some(2))]);
        assert_eq!(rules[2], [(Field::Source, Some(1)), (Field::Destination, Some(512))]);
    });
}

#[test]
fn an_edit_for_a_legacy_table_that_has_changed_since_is_not_made() {
    in_namespace(|| {
        sh("iptables-legacy -A FORWARD -j DROP");
        let [stale] = read().unwrap().try_into().unwrap();
        sh("iptables-legacy -I FORWARD -s 192.0.2.9 -j DROP");
        let before = sh("iptables-legacy -S");
        apply(&stale, &Edit::Delete { chain: "FORWARD".into(), handle: stale.rules("FORWARD")[0].handle }).unwrap();
        assert_eq!(sh("iptables-legacy -S"), before);
    });
}
