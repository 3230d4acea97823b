//! Attaching, upgrading and removing, in a network namespace of the test's own.

use std::process::Command;

use super::*;
use crate::isolation::in_namespace;

fn tc(arguments: &str) -> String {
    let output = Command::new("tc").args(arguments.split(' ')).output().expect("this test needs iproute2");
    assert!(output.status.success(), "tc {arguments}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn state() -> String {
    ["qdisc show dev lo", "filter show dev lo ingress", "filter show dev lo egress"].map(tc).concat()
}

fn attached() -> Cluster {
    let mut cluster = Cluster::new(BOTH_FAMILIES[0], Some(0), &[0, 1, 1]);
    cluster.plans[0].links.insert(LOOPBACK);
    cluster.nodes[0].apply(&cluster.plans[0]).unwrap();
    cluster
}

#[test]
fn the_next_agent_takes_over_flows_and_counters_and_cleanup_leaves_nothing() {
    in_namespace(|| {
        let before = state();
        let mut cluster = attached();
        let nodes = cluster.connect(0, 0..100);
        drop(cluster.nodes.remove(0));
        cluster.nodes.insert(0, Steer::open(LAPSE).unwrap());
        cluster.nodes[0].apply(&cluster.plans[0]).unwrap();
        assert_eq!(cluster.ends(0, 100), nodes);
        assert_eq!(cluster.nodes[0].traffic()[&1].connections, 100);
        let programs: Vec<_> = Tc::open().unwrap().survey().unwrap()[&LOOPBACK].programs().collect();
        assert_eq!(programs, [cluster.nodes[0].ingress.id, cluster.nodes[0].egress.id]);

        tc("qdisc del dev lo clsact");
        cluster.nodes[0].repair().unwrap();
        assert!(state().contains("moorlb_steer") && state().contains("moorlb_own"));

        assert_eq!((remove().unwrap(), remove().unwrap()), (1, 0));
        assert_eq!(state(), before);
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
            let shortfalls = cluster.nodes[0].apply(&cluster.plans[0]).unwrap();
            assert_eq!(shortfalls.into_values().next(), (qdisc == "ingress").then_some(Shortfall::NoEgressHook));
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
