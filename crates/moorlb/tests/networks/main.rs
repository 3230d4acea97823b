//! The table of hosts and networks, under the default installation.
//!
//! The rule for each row: wherever a NodePort works, the Service works. Where it does not, the Service's condition
//! names the cause and the remedy. `make test` runs the commonest rows, and `make test-networks` all.

// Helpers that are not `#[test]` functions are test code all the same.
#![allow(clippy::unwrap_used)]

mod bgp;
mod bridges;
mod endpoints;
mod firewalls;
mod marks;
mod paths;
mod pod_network;
mod rulesets;
mod scene;
mod switches;
mod tunnels;
mod vpn;

use moorlb_lab::{Builder, KubeProxy, Lab, cases};

/// As in the manifests.
const METRICS: &str = "--metrics-address=:7474";

/// Three labs, so that they run side by side.
mod commonest {
    use super::*;

    #[test]
    fn networks() {
        start(builder().pod_network(moorlb_lab::PodNetwork::Overlay)).run_cases(cases![
            paths::a_plain_lan,
            pod_network::ufw_closes_the_pod_networks_tunnel,
            paths::guests_behind_their_hypervisors_firewalls,
            paths::the_pods_node_routes_to_the_client_by_another_link,
        ]);
    }

    #[test]
    fn pods_and_vpns() {
        start(builder()).run_cases(cases![
            endpoints::a_wrong_target_port_or_a_listener_on_loopback,
            endpoints::a_failing_pod_is_taken_out_by_every_path_and_put_back,
            endpoints::a_network_policy_is_no_dead_pod,
            vpn::a_vpn_client_under_policy_local,
        ]);
    }

    #[test]
    fn firewalls_and_switches() {
        start(builder()).run_cases(cases![
            firewalls::a_forward_chain_that_ends_in_reject,
            firewalls::a_drop_ahead_of_kube_proxy,
            switches::dynamic_arp_inspection,
            switches::a_switch_that_answers_arp,
        ]);
    }
}

/// A lab for each group of rows that needs its own.
mod matrix {
    use super::*;

    #[test]
    fn the_tunnel() {
        start(builder()).run_cases(cases![
            tunnels::ufw_closes_its_port,
            tunnels::dockers_policy_lets_it_pass,
            tunnels::a_forward_chain_that_names_the_links,
            vpn::a_vpn_client_needs_no_route_back,
        ]);
    }

    #[test]
    fn a_vpn_beside_an_overlay_and_no_tunnel() {
        let lab = builder().pod_network(moorlb_lab::PodNetwork::Overlay).start();
        serve(lab, &["--tunnel-port=0"]).run_cases(cases![
            vpn::a_vpn_client_under_policy_local,
            vpn::a_vpn_clients_connections_outlast_a_pod_on_the_gateway,
        ]);
    }

    #[test]
    fn a_broken_pod_network() {
        start(builder().pod_network(moorlb_lab::PodNetwork::Overlay)).run_cases(cases![
            pod_network::the_network_drops_the_pod_networks_tunnel,
            pod_network::a_network_policy_that_admits_no_other_node,
            pod_network::a_filter_on_the_entry_nodes_own_packets_proves_nothing,
        ]);
    }

    #[test]
    fn failing_endpoints() {
        start(builder()).run_cases(cases![
            endpoints::a_policy_that_silences_every_pod_takes_none_out,
            endpoints::a_policy_from_the_start_takes_no_pod_out,
            endpoints::silence_takes_out_half_at_most,
            endpoints::one_wrong_port_costs_only_that_port,
            endpoints::a_pod_on_the_hosts_network_is_checked_too,
            endpoints::a_service_can_turn_the_check_off,
            endpoints::under_policy_local_the_addresses_leave_a_failing_pods_node,
            endpoints::without_the_api_the_direct_path_still_avoids_a_failing_pod,
            endpoints::verdicts_outlast_a_restart_but_not_a_dead_agent,
        ]);
    }

    #[test]
    fn host_firewalls() {
        start(builder()).run_cases(cases![
            firewalls::dockers_chains_and_policy,
            firewalls::ufw,
            firewalls::a_host_network_pod_behind_ufw,
            firewalls::the_nat_path_needs_the_pod_network_to_pass,
            firewalls::the_rule_is_turned_off,
            firewalls::the_rule_is_inert_without_moorlb_and_cleanup_removes_it,
            rulesets::the_rule_goes_after_the_specific_ones,
            marks::another_program_uses_the_low_bits,
            marks::another_program_uses_moorlbs_own_value,
            marks::lxc_guests_are_no_pods,
        ]);
    }

    #[test]
    fn host_firewalls_in_legacy_mode() {
        let lab = start(builder().kube_proxy(KubeProxy::None));
        lab.nodes().iter().for_each(|node| drop(lab.start_legacy_kube_proxy(node)));
        lab.run_cases(cases![firewalls::legacy_iptables]);
    }

    #[test]
    fn host_firewalls_beside_kube_proxy_in_nftables_mode() {
        let builder = builder().kube_proxy(KubeProxy::Nftables).pod_network(moorlb_lab::PodNetwork::Overlay);
        start(builder).run_cases(cases![rulesets::each_verdict_is_what_the_packets_do]);
    }

    #[test]
    fn switches_and_links() {
        start(builder()).run_cases(cases![
            switches::a_switch_that_admits_no_pool_address,
            switches::a_gateway_that_answers_no_ping,
            switches::nodes_that_drop_ping,
            switches::a_node_150_ms_away,
            switches::a_pool_on_a_link_without_an_address,
            switches::heartbeats_are_filtered,
            switches::storm_control,
            switches::two_nodes_share_a_mac,
        ]);
    }

    #[test]
    fn a_bridged_uplink() {
        start(builder()).run_cases(cases![switches::the_holders_address_is_on_a_bridge]);
    }

    #[test]
    fn hosts_with_guests() {
        let lab = builder().start();
        lab.nodes()[..2].iter().for_each(|node| lab.bridge_uplink(node));
        serve(lab, &[]).run_cases(cases![
            bridges::routed_pods_are_reached_by_every_path,
            bridges::a_guests_frames_for_other_machines_pass_untouched,
        ]);
    }

    #[test]
    fn routers() {
        start(builder()).run_cases(cases![bgp::a_lan_client_behind_a_stateful_router]);
    }

    #[test]
    fn networks_between_the_nodes() {
        start(builder()).run_cases(cases![
            paths::no_probe_is_sent_unless_a_service_needs_the_path,
            paths::a_plain_lan,
            paths::guests_behind_their_hypervisors_firewalls,
            paths::guests_behind_a_nat_host,
            paths::a_switch_that_drops_handed_over_syns,
            paths::a_switch_that_checks_source_addresses,
            paths::the_pods_node_has_its_default_route_on_another_link,
            paths::two_links_in_one_subnet,
            paths::frames_with_priority_tags,
            paths::a_tcx_program_that_runs_first,
            paths::a_link_that_changes_its_mac,
            paths::a_syn_flood_changes_nothing,
            paths::a_setting_forbids_probes,
        ]);
    }
}

fn builder() -> Builder {
    Lab::builder(env!("CARGO_BIN_EXE_moorlb")).nodes(3).kube_proxy(KubeProxy::Iptables)
}

fn start(builder: Builder) -> Lab {
    serve(builder.start(), &[])
}

/// With the pool `lan`, which node2 prefers to hold.
fn serve(lab: Lab, agent_args: &[&str]) -> Lab {
    lab.start_moorlb_with(&[], &[&[METRICS], agent_args].concat());
    lab.api().apply(
        "apiVersion: moorlb.io/v1beta1
kind: AddressPool
metadata: {name: lan}
spec:
  addresses: [192.0.2.64/27, '2001:db8::100/120']
  announce:
    - l2:
        preferredNodeSelectors: [{weight: 1, preference: {matchLabels: {kubernetes.io/hostname: node2}}}]",
    );
    lab
}
