//! The Service semantics, by real packets, beside each kind of kube-proxy.

mod budgets;
mod endpoints;
mod filtering;
mod kube_proxy;
mod paths;
mod sctp;
mod udp;

use moorlb_lab::{Case, KubeProxy, Lab, PodNetwork, cases};

use crate::support::{builder, start};

const BESIDE_KUBE_PROXY: &[Case] = cases![
    kube_proxy::a_service_that_asks_for_it_cannot_take_the_hosts_port,
    kube_proxy::with_permission_delegate_leaves_forwarding_to_it,
    kube_proxy::external_ips_keep_their_port,
];

#[test]
fn beside_kube_proxy_in_iptables_mode_on_an_overlay() {
    run(KubeProxy::Iptables, PodNetwork::Overlay, BESIDE_KUBE_PROXY);
}

#[test]
fn beside_kube_proxy_in_nftables_mode() {
    run(KubeProxy::Nftables, PodNetwork::Routed, BESIDE_KUBE_PROXY);
}

#[test]
fn without_kube_proxy() {
    run(
        KubeProxy::None,
        PodNetwork::Routed,
        cases![
            endpoints::the_rule_count_does_not_grow_with_services,
            kube_proxy::beside_a_cni_that_bypasses_netfilter_every_reply_is_addressed_to_the_host,
            sctp::without_endpoints_it_is_refused,
            budgets::a_false_node_name_in_another_namespace_changes_no_packet,
            budgets::source_ranges_are_stored_once_for_40_ports,
            budgets::a_deny_list_is_stored_once_for_2_ports,
            budgets::a_service_over_its_budget_admits_nobody_and_disturbs_no_other,
            budgets::a_service_that_grows_to_12000_ports_says_that_it_is_too_large,
            budgets::affinity_on_100_ports_needs_few_elements,
        ],
    );
}

fn run(kube_proxy: KubeProxy, pod_network: PodNetwork, extra: &[Case]) {
    let lab: Lab = start(builder().kube_proxy(kube_proxy).pod_network(pod_network));
    let common: &[Case] = cases![
        paths::it_answers_from_everywhere_under_policy_cluster,
        paths::it_answers_from_everywhere_under_policy_local,
        paths::nat_masquerades_only_for_a_remote_pod,
        paths::under_local_every_accepted_connection_shows_the_client,
        paths::under_local_the_listed_nodes_follow_the_pods,
        paths::large_payloads_arrive_whole,
        paths::it_needs_no_node_ports,
        paths::a_service_goes_through_every_type_and_a_port_change,
        endpoints::no_endpoint_means_rejection,
        endpoints::only_ready_pods_get_connections,
        endpoints::terminating_pods_are_the_last_resort,
        endpoints::a_rollout_loses_no_request_under_policy_cluster,
        endpoints::a_rollout_loses_no_request_under_policy_local,
        endpoints::a_named_target_port_can_differ_by_pod,
        endpoints::a_service_without_a_selector_reaches_a_machine_outside_the_cluster,
        endpoints::host_network_pods_are_reached,
        endpoints::a_host_network_pod_may_listen_on_the_services_own_port,
        endpoints::affinity_switches_on_and_off,
        filtering::source_ranges_admit_only_those_listed,
        filtering::the_annotation_sets_source_ranges_and_an_unlisted_family_is_closed,
        filtering::a_nodes_own_connections_from_the_services_port_are_left_alone,
        udp::a_flow_follows_a_replaced_pod,
        udp::a_flow_older_than_the_service_reaches_it,
        udp::a_removed_pod_gets_nothing_and_other_flows_stay,
        sctp::one_port_number_serves_tcp_udp_and_sctp,
    ];
    lab.run_cases(&[common, extra].concat());
}
