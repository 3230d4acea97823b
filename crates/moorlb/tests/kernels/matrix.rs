//! The table in `docs/limits.md`.

use moorlb_lab::{Case, Guest, KubeProxy, Uplink, cases};

use crate::support::Cluster;
use crate::{addresses, arm64, bonds, firewalls, job, proxies, sctp, verdict};

fn main_job(guest: Guest, more: &[Case]) {
    let common: &[Case] = cases![
        verdict::is_acceptance,
        job::either_node_hands_over_and_the_pod_sees_the_client,
        job::the_tunnel_leads_either_way,
        job::a_floating_address_fails_over_to_the_guest_with_its_connections,
    ];
    Cluster::start(guest).run_cases(&[more, common].concat());
}

fn on_virtio(series: &'static str) {
    main_job(
        Guest::kernel(series),
        cases![
            job::offloads_are_on,
            job::the_tunnel_leads_either_way_in_ipv6,
            job::it_fails_over_by_the_tunnel_too,
            job::only_an_unanswered_connection_leaves_a_removed_pod,
            addresses::a_range_answers_either_way,
            addresses::localhost_leads_to_another_nodes_pod,
            sctp::an_association_carries_data_or_is_refused,
            firewalls::the_rule_opens_both_modes_of_iptables,
        ],
    );
}

#[test]
fn virtio_on_5_10() {
    on_virtio("5.10");
}

#[test]
fn virtio_on_6_1() {
    on_virtio("6.1");
}

#[test]
fn virtio_on_6_12() {
    on_virtio("6.12");
}

#[test]
fn virtio_on_the_newest() {
    on_virtio("newest");
}

#[test]
fn e1000_beside_kube_proxy_in_iptables_legacy_mode_on_6_1() {
    let guest = Guest::kernel("6.1").uplink(Uplink::E1000).kube_proxy(KubeProxy::IptablesLegacy);
    main_job(
        guest,
        cases![
            job::offloads_are_on,
            proxies::its_rules_are_legacy_ones,
            proxies::a_node_port_answers_beside_the_load_balancer
        ],
    );
}

#[test]
fn a_vlan_beside_kube_proxy_in_ipvs_mode_on_6_12() {
    let guest = Guest::kernel("6.12").uplink(Uplink::Vlan).kube_proxy(KubeProxy::Ipvs);
    main_job(
        guest,
        cases![proxies::ipvs_never_gets_a_nodes_address, proxies::a_node_port_answers_beside_the_load_balancer],
    );
}

#[test]
fn an_active_backup_bond_on_6_1() {
    let guest = Guest::kernel("6.1").uplink(Uplink::Bond("mode active-backup fail_over_mac active"));
    main_job(guest, cases![bonds::peers_learn_a_new_mac_without_the_api_server]);
}

#[test]
fn a_balance_alb_bond_on_6_12() {
    main_job(
        Guest::kernel("6.12").uplink(Uplink::Bond("mode balance-alb")),
        cases![bonds::its_other_mac_is_not_taken_for_a_rival],
    );
}

#[test]
fn wireguard_on_6_1() {
    Cluster::start(Guest::kernel("6.1").uplink(Uplink::WireGuard))
        .run_cases(cases![job::auto_takes_the_tunnel_either_way]);
}

#[test]
fn without_ipv6_on_6_1() {
    Cluster::start(Guest::kernel("6.1").without_ipv6()).run_cases(cases![job::without_ipv6_it_serves_ipv4_and_says_so]);
}

#[test]
fn the_arm64_image_on_6_1() {
    arm64::start(Guest::kernel("6.1")).run_cases(cases![
        verdict::is_acceptance,
        job::either_node_hands_over_and_the_pod_sees_the_client,
        job::the_tunnel_leads_either_way
    ]);
}
