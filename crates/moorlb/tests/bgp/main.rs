//! BGP and BFD against real BIRD and FRR, configured as `docs/bgp.md` shows.

#![cfg(test)]

mod faults;
mod peerings;
mod rehash;
mod restarts;
mod routes;
mod support;

use moorlb_lab::bgp::Software;
use moorlb_lab::{Lab, cases};

fn lab(nodes: u8) -> Lab {
    let lab = Lab::builder(env!("CARGO_BIN_EXE_moorlb")).nodes(nodes).start();
    lab.start_moorlb();
    lab
}

fn against(software: Software) {
    macro_rules! with_software {
        ($($case:path),* $(,)?) => { &[$((stringify!($case), &|lab: &Lab| $case(lab, software))),*] };
    }
    lab(3).run_cases(with_software![
        routes::the_minimal_objects_carry_both_families_over_ecmp,
        routes::the_router_gets_each_attribute_without_a_reset,
        routes::under_policy_local_only_nodes_with_endpoints_announce,
        peerings::ibgp_over_ipv6_with_a_password,
        peerings::multihop_with_four_byte_as_numbers,
        peerings::unnumbered,
        restarts::a_stopped_or_unplugged_node_is_withdrawn,
        restarts::a_graceful_restart_loses_no_packet,
    ]);
}

#[test]
fn bird() {
    against(Software::Bird);
}

#[test]
fn frr() {
    against(Software::Frr);
}

#[test]
fn faults() {
    lab(1).run_cases(cases![
        faults::each_fault_is_named_and_leaves_the_good_peering_alone,
        faults::a_password_follows_its_secret_and_is_written_nowhere,
        faults::another_speakers_peering_is_reported_and_left_alone,
        faults::an_invalid_edit_keeps_the_peering,
        restarts::a_crash_loses_no_packet_even_with_the_api_server_away,
    ]);
}

#[test]
fn with_other_features() {
    lab(3).run_cases(cases![
        rehash::a_nodes_loss_and_return_reset_no_connection_to_a_surviving_pod,
        rehash::a_nodes_first_pod_resets_no_connection_under_policy_local,
        rehash::an_upgrade_without_graceful_restart_resets_no_connection,
        routes::a_pool_can_use_layer_2_and_bgp_together,
    ]);
}
