//! UDP flows, which conntrack would keep on a pod that has gone.

use std::net::SocketAddr;
use std::time::Duration;

use moorlb_lab::{Flow, Lab, consistently, equal, eventually, within};

use crate::support::*;

/// Upstream 10 and 11.
pub(super) fn a_flow_follows_a_replaced_pod(lab: &Lab) {
    let (_, mut pod) = serving(lab, "follow", 8401);
    let flows = flows(lab, &everywhere(lab, 8401));
    reach(&flows, "follow-1");
    for (name, node) in [("follow-2", 1), ("follow-3", 1)] {
        let replacement = backend(lab, name, node);
        std::mem::replace(&mut pod, replacement).delete();
        reach(&flows, name);
    }
}

pub(super) fn a_flow_older_than_the_service_reaches_it(lab: &Lab) {
    let flows = flows(lab, &everywhere(lab, 8402));
    for flow in &flows {
        assert!(flow.ask().is_err());
    }
    backend(lab, "late-1", 0);
    service(lab, "late", 8402).apply();
    reach(&flows, "late-1");
}

pub(super) fn a_removed_pod_gets_nothing_and_other_flows_stay(lab: &Lab) {
    let pods = [0, 1, 2].map(|node| backend(lab, &format!("game-{node}"), node));
    nat_service(lab, "game", 8403).apply();
    let targets = everywhere(lab, 8403);
    spreads_over(lab, &targets, &["game-0", "game-1", "game-2"]);
    let flows = flows(lab, &targets.repeat(8));
    let ask_all = || flows.iter().map(|flow| eventually("an answer", || flow.ask())).collect::<Vec<_>>();
    let before = ask_all();
    assert!(before.iter().any(|answer| answer.server == "game-0"));

    // The pod goes on listening, so anything still sent to it is counted.
    pods[0].set_ready(false);
    within(PROMPTLY, "every flow leaves the pod", || ask_all().iter().all(|answer| answer.server != "game-0"));
    for (before, after) in before.iter().zip(ask_all()).filter(|(before, _)| before.server != "game-0") {
        assert_eq!(*before, after, "a flow to another pod is left alone");
    }

    pods[1..].iter().for_each(|pod| pod.set_ready(false));
    let received = || pods.each_ref().map(|pod| pod.server().datagrams());
    let send_all = || {
        let before = received();
        // The second send goes out even if the first only collects an ICMP error.
        flows.iter().for_each(|flow| drop(flow.socket.send(b"x").or_else(|_| flow.socket.send(b"x"))));
        std::thread::sleep(Duration::from_millis(100));
        equal(received(), before)
    };
    refused_everywhere(lab, 8403);
    within(PROMPTLY, "nothing reaches a pod once the Service has scaled to zero", send_all);
    consistently(Duration::from_millis(300), "nothing reaches a pod", send_all);
}

fn flows(lab: &Lab, targets: &[SocketAddr]) -> Vec<Flow> {
    targets.iter().map(|&target| briefly(lab.outside(), target).udp().unwrap()).collect()
}

/// The flows never fall silent for long enough to expire.
#[track_caller]
fn reach(flows: &[Flow], server: &str) {
    for flow in flows {
        within(PROMPTLY, &format!("{flow:?} reaches {server}"), || from(server, flow.ask()));
    }
}
