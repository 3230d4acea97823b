//! Stock kernels under QEMU, each as the second of two nodes. `make test` leaves out the module `matrix`.
//!
//! Emulation is slow and uneven, so every check here is repeated until it holds, and none is timed.

// Helpers that are not `#[test]` functions are test code all the same.
#![allow(clippy::unwrap_used)]

mod addresses;
mod arm64;
mod bonds;
mod firewalls;
mod job;
mod matrix;
mod proxies;
mod sctp;
mod support;
mod verdict;

use moorlb_lab::{Guest, cases};

use support::Cluster;

#[test]
fn linux_6_1_does_the_main_job() {
    Cluster::start(Guest::kernel("6.1")).run_cases(cases![
        verdict::is_acceptance,
        job::either_node_hands_over_and_the_pod_sees_the_client,
        job::the_tunnel_leads_either_way,
        job::a_floating_address_fails_over_to_the_guest_with_its_connections,
    ]);
}

#[test]
fn linux_6_12_accepts_the_program() {
    verdict::without_a_cluster(Guest::kernel("6.12"));
}
