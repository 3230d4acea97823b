//! MoorLB and the API server: logging in, and what the server may send or forget.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod credentials;
mod disruptions;
mod escapes;
mod events;
mod proxies;
mod relay;
mod restore;
mod support;
mod unreadable;

use std::path::PathBuf;

use moorlb_lab::{KubeProxy, Lab, cases};

/// `MOORLB_BINARY` names another build to test.
fn binary() -> PathBuf {
    std::env::var_os("MOORLB_BINARY").unwrap_or_else(|| env!("CARGO_BIN_EXE_moorlb").into()).into()
}

#[test]
fn logging_in() {
    let lab = Lab::builder(binary()).nodes(1).kube_proxy(KubeProxy::None).start();
    lab.install();
    lab.run_cases(cases![
        proxies::a_proxy_is_used_as_kubectl_uses_it,
        proxies::a_proxy_that_fails_is_named,
        credentials::a_version_1_certificate_works,
        credentials::a_token_file_may_end_with_a_line_break,
        credentials::a_credential_plugin_works,
        credentials::renewed_credentials_are_taken,
    ]);
}

#[test]
fn reading() {
    let lab = Lab::builder(binary()).nodes(2).kube_proxy(KubeProxy::None).start();
    lab.start_moorlb();
    lab.run_cases(cases![
        escapes::no_text_from_the_cluster_reaches_a_terminal_raw,
        events::kubectl_shows_each_event_with_its_own_message,
        restore::everyone_follows_a_restore_of_etcd,
        unreadable::an_unreadable_pool_costs_only_itself_and_is_named,
        unreadable::an_unreadable_nodes_pool_admits_no_newcomer,
        unreadable::flaws_that_change_no_decision_cost_nothing,
    ]);
}

#[test]
fn riding_out() {
    let lab = Lab::builder(binary()).nodes(1).kube_proxy(KubeProxy::None).start();
    lab.start_run(lab.node(0), &[]);
    lab.run_cases(cases![
        disruptions::the_crd_of_the_reports_may_go_and_come_back,
        // Last, since the node keeps its new address.
        disruptions::a_node_that_changes_its_address_answers_on_the_new_one,
    ]);
}
