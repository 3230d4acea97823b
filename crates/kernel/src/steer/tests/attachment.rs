//! Attaching, upgrading and removing, in a network namespace of the test's own.

use std::process::Command;

use super::*;
use crate::isolation::in_namespace;

pub(super) fn tc(arguments: &str) -> String {
    let output = Command::new("tc").args(arguments.split(' ')).output().expect("this test needs iproute2");
    assert!(output.status.success(), "tc {arguments}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn state() -> String {
    ["qdisc show dev lo", "filter show dev lo ingress", "filter show dev lo egress"].map(tc).concat()
}

fn attached() -> Cluster {
    let mut cluster = Cluster::new(BOTH_FAMILIES[0], Some(0), &[0, 1, 1]);
    cluster.plans[0].neighbors.links.insert(LOOPBACK, Framing::Ethernet);
    cluster.load(0);
    cluster
}

#[test]
fn the_next_agent_takes_over_flows_and_counters_and_cleanup_leaves_nothing() {
    in_namespace(|| {
        let before = state();
        let mut cluster = attached();
        let nodes = cluster.connect(0, 0..100);
        drop(cluster.nodes.remove(0));
        cluster.nodes.insert(0, Steer::open(EXPIRY).unwrap());
        assert!(cluster.nodes[0].is_inherited());
        cluster.load(0);
        assert!(!cluster.nodes[0].is_inherited());
        assert_eq!(cluster.ends(0, 100), nodes);
        assert_eq!(cluster.nodes[0].traffic()[&ID].connections, 100);
        let programs: Vec<_> = Tc::open().unwrap().survey(|_| true).unwrap()[&LOOPBACK].programs().collect();
        assert_eq!(programs, [cluster.nodes[0].programs.ingress.id, cluster.nodes[0].programs.egress.id]);

        tc("qdisc del dev lo clsact");
        cluster.nodes[0].repair().unwrap();
        assert!(state().contains("moorlb_steer") && state().contains("moorlb_own"));

        assert_eq!((remove().unwrap(), remove().unwrap()), (1, 0));
        assert_eq!(state(), before);

        cluster.load(0);
        assert!(state().contains("moorlb_steer") && state().contains("moorlb_own"));
    });
}

#[test]
fn other_filters_and_their_qdisc_are_left_alone() {
    for qdisc in ["clsact", "ingress"] {
        in_namespace(move || {
            tc(&format!("qdisc add dev lo {qdisc}"));
            tc("filter add dev lo ingress prio 1 protocol ip u32 match ip dst 203.0.113.1 flowid 1:1");
            let before = state();
            let mut cluster = attached();
            assert!(state().contains("moorlb_steer") && state().contains("cb007101"));
            let lacks_hook = qdisc == "ingress";
            assert_eq!(cluster.load(0).without_egress_hook, BTreeSet::from_iter(lacks_hook.then_some(LOOPBACK)));
            assert_eq!(cluster.udp(0, 1).end() == 0, lacks_hook, "it may be an answer to the node's own datagram");
            assert_ne!(cluster.tcp(0, 1, "S").end(), 0);
            remove().unwrap();
            assert_eq!(state(), before);
        });
    }
}

#[test]
fn a_filter_added_after_ours_keeps_the_qdisc() {
    in_namespace(|| {
        attached();
        tc("filter add dev lo egress prio 5 protocol ip u32 match ip dst 203.0.113.1 flowid 1:1");
        remove().unwrap();
        assert!(state().contains("cb007101") && !state().contains("moorlb"));
    });
}

#[test]
fn a_link_that_refuses_the_filter_affects_no_other_and_is_retried() {
    in_namespace(|| {
        wire::run("ip link add busy index 7 type veth peer name free index 8");
        tc("qdisc add dev busy clsact");
        for priority in 1..=16 {
            tc(&format!(
                "filter add dev busy ingress prio {priority} protocol ip u32 match ip dst 203.0.113.1 flowid 1:1"
            ));
        }
        let has_program = |link| tc(&format!("filter show dev {link} ingress")).contains("moorlb_steer");
        let mut cluster = attached();
        let nodes = cluster.connect(0, 0..30);
        cluster.plans[0].neighbors.links.extend([7, 8].map(|link| (link, Framing::Ethernet)));
        let outcome = cluster.nodes[0].update(&cluster.plans[0].neighbors, &RuleChanges::new()).unwrap();
        assert_eq!(Vec::from_iter(outcome.failed_links.keys()), [&7]);
        assert!(outcome.failed_links[&7].contains("other filters"), "{outcome:?}");
        assert_eq!(cluster.nodes[0].repair().unwrap(), outcome);
        assert_eq!(["lo", "busy", "free"].map(has_program), [true, false, true]);
        assert_eq!(cluster.ends(0, 30), nodes);

        tc("filter del dev busy ingress prio 9");
        assert_eq!(cluster.nodes[0].repair().unwrap(), Outcome::default());
        assert_eq!(["lo", "busy", "free"].map(has_program), [true; 3]);

        cluster.change(0, |plan| plan.neighbors.links = [(7, Framing::Ethernet)].into());
        assert_eq!(["lo", "busy", "free"].map(has_program), [false, true, false]);
    });
}

#[test]
fn only_a_change_on_its_own_links_makes_repair_look() {
    in_namespace(|| {
        let mut cluster = attached();
        let steer = &mut cluster.nodes[0];
        steer.repair().unwrap();
        wire::run("ip link add pod type veth peer name other");
        tc("qdisc add dev pod clsact");
        assert!(steer.attachment.survey().unwrap().is_none());
        tc("filter del dev lo ingress");
        assert!(steer.attachment.survey().unwrap().is_some());
    });
}
