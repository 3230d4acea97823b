//! Pools and layer 2, with real packets. Every case covers both families.

mod allocation;
mod answering;
mod failover;
mod links;
mod outages;
mod wire;

use std::net::IpAddr;
use std::time::Duration;

use moorlb_lab::{Host, KubeProxy, Lab, Node, Service, ServiceBuilder, Value, cases, equal, eventually, json};

const PORT: u16 = 9012;
const TARGET: u16 = 9011;
/// Generous for a busy machine, yet well short of any mechanism that waits for the API server or for a stalled agent.
const PROMPTLY: Duration = Duration::from_secs(10);

#[test]
fn allocating_and_answering() {
    let lab = Lab::builder(env!("CARGO_BIN_EXE_moorlb")).nodes(2).kube_proxy(KubeProxy::Iptables).start();
    lab.start_moorlb();
    lab.run_cases(cases![
        allocation::one_apply_works_the_first_time_and_a_bad_pool_is_reported_on_itself,
        allocation::restarts_and_pool_edits_renumber_nothing,
        allocation::an_address_that_another_host_answers_for_is_not_taken,
        allocation::one_key_and_disjoint_ports_share,
        allocation::excluded_nodes_each_give_their_cause_and_the_override,
        answering::only_declared_ports_and_ping_answer,
        answering::a_floating_address_is_never_a_nodes_own,
        answering::neighbours_can_confirm_the_address_and_cannot_take_it,
        allocation::idle_writes_are_the_same_with_1_and_with_200_services,
    ]);
}

#[test]
fn failing_over() {
    let lab = Lab::builder(env!("CARGO_BIN_EXE_moorlb")).start();
    lab.start_moorlb();
    lab.run_cases(cases![
        failover::a_dead_holder_loses_its_addresses_and_its_pods_and_takes_nothing_back,
        failover::a_partition_heals_to_one_holder_that_the_neighbours_know,
        failover::cordoning_hands_over_if_another_node_can_take_it,
        failover::stalled_and_restarted_agents_move_nothing,
        failover::under_local_the_pod_sees_the_client_wherever_it_moves,
        failover::forged_replayed_and_damaged_frames_change_nothing,
        failover::a_new_key_moves_nothing_and_is_used,
        outages::a_holder_that_alone_loses_the_api_is_replaced,
        failover::with_the_api_away_restarts_and_failover_still_work,
    ]);
}

#[test]
fn across_several_links() {
    let lab = Lab::builder(env!("CARGO_BIN_EXE_moorlb")).remote_nodes(1).start();
    lab.start_moorlb();
    lab.run_cases(cases![
        links::a_dead_node_beyond_a_router_is_left_out,
        links::a_snooping_switch_delivers_solicitations,
        links::a_new_mac_is_announced,
        links::a_pool_on_a_second_link_stays_on_it,
        outages::nothing_moves_when_all_nodes_lose_the_api_and_regain_it,
        outages::a_holder_that_cannot_load_its_rules_hands_over_without_the_api,
    ]);
}

/// A pool of `count` addresses of each family on the nodes' LAN, from host number `first`. Cases use different ones.
fn pool_object(name: &str, first: u8, count: u8) -> Value {
    let last = first + (count - 1);
    let addresses = [format!("192.0.2.{first}-192.0.2.{last}"), format!("2001:db8::{first:x}-2001:db8::{last:x}")];
    json!({"apiVersion": "moorlb.io/v1beta1", "kind": "AddressPool", "metadata": {"name": name}, "spec": {"addresses": addresses}})
}

/// The two addresses of a pool that have this host number.
fn pair(number: u8) -> Vec<IpAddr> {
    vec![[192, 0, 2, number].into(), [0x2001, 0xdb8, 0, 0, 0, 0, 0, number.into()].into()]
}

fn web(lab: &Lab, name: &str) -> ServiceBuilder {
    lab.service(name).app("web").annotate("moorlb.io/pool", "lan").tcp(PORT, TARGET)
}

/// The Service `web` on the addresses of `number`, both held by `holder`. Its pods are the caller's to start.
fn web_held_by(lab: &Lab, number: u8, holder: &Node) -> (Service, Vec<IpAddr>) {
    let mut pool = pool_object("lan", number, 1);
    pool["spec"]["announce"] = json!([{"l2": preferring(holder)}]);
    lab.api().apply_value(&pool);
    let service = web(lab, "web").udp(PORT, TARGET).apply();
    let addresses = service.wait_for_addresses(2);
    bring_to(lab, &addresses, holder);
    served(lab.client(), &addresses);
    (service, addresses)
}

/// A preference decides only if the node's agent is quick enough. Cordoning the others makes sure.
fn bring_to(lab: &Lab, addresses: &[IpAddr], holder: &Node) {
    if addresses.iter().any(|address| lab.holder(*address).name() != holder.name()) {
        let others = || lab.nodes().iter().filter(|node| node.name() != holder.name());
        others().for_each(|node| lab.cordon(node, true));
        wait_for_holder(lab, addresses, holder);
        others().for_each(|node| lab.cordon(node, false));
    }
}

fn preferring(node: &Node) -> Value {
    json!({"preferredNodeSelectors": [{"weight": 1, "preference": {"matchLabels": {"kubernetes.io/hostname": node.name()}}}]})
}

#[track_caller]
fn wait_for_holder(lab: &Lab, addresses: &[IpAddr], node: &Node) {
    for address in addresses {
        eventually(&format!("{address} is held by {}", node.name()), || {
            equal(lab.holder(*address).name(), node.name())
        });
    }
}

/// What changes when an address moves, even if it moves back.
fn tenure(lab: &Lab, addresses: &[IpAddr]) -> Vec<(String, Value, Value)> {
    let holdings = addresses.iter().flat_map(|address| lab.holdings(*address));
    holdings.map(|(node, held)| (node.name().to_owned(), held["term"].clone(), held["since"].clone())).collect()
}

/// Waits until each address answers a new connection.
#[track_caller]
fn served(client: &Host, addresses: &[IpAddr]) {
    for address in addresses {
        let fetch = || client.dial((*address, PORT)).timeout(Duration::from_millis(300)).fetch_tcp();
        moorlb_lab::within(PROMPTLY, &format!("{address} answers {client:?}"), fetch);
    }
}

/// The MAC that the host's kernel has for `address`.
fn cached_mac(host: &Host, address: IpAddr) -> Option<String> {
    let entry = host.ip(&format!("neighbour show to {address}"));
    entry.split_whitespace().skip_while(|word| *word != "lladdr").nth(1).map(str::to_owned)
}
