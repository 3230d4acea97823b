//! What a large Service costs the kernel, and that it costs other Services nothing.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use moorlb_lab::{Failure, Lab, ServiceBuilder, consistently, equal, eventually, json};

use crate::support::*;

const RANGES_POLICY: &str = "service.cilium.io/src-ranges-policy";
const LISTED: u16 = 1000;
/// How far apart the listed clients are, so that their ranges cannot be merged.
const SPACING: u16 = 64;

fn with_ports(service: ServiceBuilder, ports: std::ops::Range<u16>) -> ServiceBuilder {
    let service = service.spec(json!({"allocateLoadBalancerNodePorts": false}));
    ports.fold(service, |service, port| service.tcp(port, TARGET))
}

/// It waits, since an earlier case's elements may not have gone yet.
#[track_caller]
fn has_fewer_elements_than(lab: &Lab, limit: usize) {
    for node in lab.nodes() {
        eventually(&format!("{} has fewer than {limit} elements", node.name()), || {
            let count = node.nft_elements();
            if (1..limit).contains(&count) { Ok(()) } else { Err(count) }
        });
    }
}

pub(super) fn affinity_on_100_ports_needs_few_elements(lab: &Lab) {
    let ports = 9200..9300;
    backend(lab, "media-1", 0);
    backend(lab, "media-2", 1);
    let spec = json!({"sessionAffinity": "ClientIP", "allocateLoadBalancerNodePorts": false});
    let media = ports.clone().fold(lab.service("media").spec(spec), |service, port| service.udp(port, TARGET));
    wait_for_nodes(&media.apply(), lab.nodes());

    for target in ports.flat_map(|port| everywhere(lab, port)) {
        eventually(&format!("a pod answers at {target}"), || briefly(lab.client(), target).fetch_udp());
    }
    has_fewer_elements_than(lab, 4000);
}

/// Single IPv4 addresses within one /16.
fn listed_clients(lab: &Lab) -> Vec<String> {
    (1..=LISTED).map(|place| format!("{}/32", lab.numbered_client(place * SPACING).v4)).collect()
}

/// Tries the first, middle and last of the listed clients, and the neighbours of each.
fn admits(lab: &Lab, ports: [u16; 2], pod: &str, the_listed: bool) {
    let listed = [1, LISTED / 2, LISTED].map(|place| place * SPACING).to_vec();
    let unlisted: Vec<u16> = listed.iter().flat_map(|client| [client - 1, client + 1]).collect();
    let (admitted, barred) = if the_listed { (listed, unlisted) } else { (unlisted, listed) };
    let targets = ports.into_iter().flat_map(|port| everywhere(lab, port)).filter(SocketAddr::is_ipv4);
    for target in targets {
        let fetch = |client| lab.dial_as(client, target).timeout(Duration::from_millis(300)).fetch_tcp();
        for &client in &admitted {
            eventually(&format!("client {client} is admitted at {target}"), || from(pod, fetch(client)));
        }
        // Side by side, since each has to time out.
        std::thread::scope(|scope| {
            for &client in &barred {
                scope.spawn(move || {
                    // Until the node has all its rules, the host may refuse the client instead.
                    eventually(&format!("client {client} is dropped at {target}"), || {
                        equal(fetch(client).expect_err("a barred client is admitted"), Failure::TimedOut)
                    });
                });
            }
        });
    }
}

pub(super) fn source_ranges_are_stored_once_for_40_ports(lab: &Lab) {
    backend(lab, "allowing-1", 0);
    let spec = json!({"loadBalancerSourceRanges": listed_clients(lab)});
    with_ports(lab.service("allowing"), 9300..9340).family("IPv4").spec(spec).apply().wait_until_ready();
    admits(lab, [9300, 9339], "allowing-1", true);
    // 1,000 ranges, and a few elements for each of 120 pairs of address and port.
    has_fewer_elements_than(lab, 2000);
}

pub(super) fn a_deny_list_is_stored_once_for_2_ports(lab: &Lab) {
    backend(lab, "denying-1", 0);
    let spec = json!({"loadBalancerSourceRanges": listed_clients(lab)});
    let denying = with_ports(lab.service("denying"), 9340..9342).family("IPv4").annotate(RANGES_POLICY, "deny");
    denying.spec(spec).apply().wait_until_ready();
    admits(lab, [9340, 9341], "denying-1", false);
    // Each gap of 63 addresses is six CIDRs.
    has_fewer_elements_than(lab, 7000);
}

pub(super) fn a_service_over_its_budget_admits_nobody_and_disturbs_no_other(lab: &Lab) {
    serving(lab, "bystander", 9350);
    let (costly, pod) = serving(lab, "costly", 9351);
    // Inverted, each of these leaves some 80 CIDRs.
    let scattered: Vec<_> = (0..LISTED).map(|number| format!("2001:db8:{:x}::1/128", 0x1000 + number)).collect();
    let is_closed = |target: SocketAddr| {
        let dial = lab.outside().dial(target).timeout(Duration::from_millis(100));
        dial.fetch_tcp().is_err() && dial.fetch_udp().is_err()
    };

    loses_no_request(lab, &everywhere(lab, 9350), || {
        costly.patch(json!({
            "metadata": {"annotations": {RANGES_POLICY: "deny"}},
            "spec": {"loadBalancerSourceRanges": scattered},
        }));
        assert!(!costly.wait_for_reason("LimitExceeded").ready);
        serving(lab, "latecomer", 9352);
        for target in everywhere(lab, 9351) {
            eventually(&format!("{target} admits nobody"), || is_closed(target));
        }
        let arrived = || pod.server().connections() + pod.server().datagrams();
        let before = arrived();
        assert!(everywhere(lab, 9351).into_iter().all(is_closed));
        assert_eq!(arrived(), before, "the pod was reached");
        has_fewer_elements_than(lab, 1000);
    });

    costly.patch(json!({"spec": {"loadBalancerSourceRanges": scattered[..1]}}));
    costly.wait_until_ready();
    answers_everywhere(lab, 9351, "costly-1");
}

pub(super) fn a_service_that_grows_to_12000_ports_says_that_it_is_too_large(lab: &Lab) {
    let growing = |ports| with_ports(lab.service("growing"), ports).spec(json!({"selector": null}));
    let service = growing(11_000..11_001).apply();
    wait_for_nodes(&service, lab.nodes());
    service.patch(json!({"spec": {"ports": growing(11_000..23_000).object()["spec"]["ports"]}}));
    let condition = service.wait_for_reason("LimitExceeded");
    assert!(!condition.ready);
    assert_mentions(&condition.message, &["ports"]);
}

pub(super) fn a_false_node_name_in_another_namespace_changes_no_packet(lab: &Lab) {
    let pod = backend(lab, "victim-1", 0);
    let victim = nat_service(lab, "victim", 9360).apply();
    wait_for_nodes(&victim, lab.nodes());
    answers_everywhere(lab, 9360, "victim-1");
    let sources_seen = || -> Result<Vec<IpAddr>, Failure> {
        let source = |target| lab.outside().fetch_tcp(target).map(|answer| answer.client);
        everywhere(lab, 9360).into_iter().map(source).collect()
    };
    let before = sources_seen().unwrap();

    // One namespace sorts before the victim's, and the other after it.
    for (namespace, port, false_node) in [("a-tenant", 9361, "node2"), ("z-tenant", 9362, "node3")] {
        lab.api().apply_value(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}));
        let other = nat_service(lab, &format!("{namespace}/other"), port).spec(json!({"selector": null}));
        for (suffix, address) in ["v4", "v6"].into_iter().zip(pod.addresses().both()) {
            lab.api().create(&other.slice(suffix, &[(address, false_node)]));
        }
        wait_for_nodes(&other.apply(), lab.nodes());
    }
    // An agent that serves a later Service has seen those.
    serving(lab, "later", 9363);
    consistently(Duration::from_secs(1), "the victim's pod answers, and sees the same sources", || {
        equal(sources_seen(), Ok(before.clone()))
    });
}
