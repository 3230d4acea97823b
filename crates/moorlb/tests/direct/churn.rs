//! Changes beside a Service that its clients must not notice.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{scope, sleep};

use moorlb_lab::consistently;
use moorlb_net::mix;

use super::*;

pub(super) fn no_connection_is_refused_while_pods_change_readiness(lab: &Lab) {
    const CHANGES: u64 = 60;
    let pods = pods(lab, "web", &[0, 0, 1, 2].map(|node| lab.node(node)));
    let strict = service(lab, "web", "nodes").annotate("moorlb.io/forwarding", "direct").apply();
    let local = service(lab, "local", "lan").app("web").local().apply();
    let targets = [direct(&strict, 6), direct(&local, 2)].concat();
    reaches(lab, &targets, &pods);

    let done = AtomicBool::new(false);
    let load = |target: SocketAddr| {
        let dial = lab.client().dial(target).timeout(TIMEOUT);
        let mut outcomes = Vec::new();
        while !done.load(Relaxed) && outcomes.len() < 10_000 {
            outcomes.push(dial.fetch_tcp().map(drop).map_err(|failure| (target, failure)));
            sleep(Duration::from_millis(3));
        }
        outcomes
    };
    let outcomes: Vec<_> = scope(|scope| {
        let clients: Vec<_> = targets.iter().map(|target| scope.spawn(|| load(*target))).collect();
        let finish = Finally(|| done.store(true, Relaxed));
        let mut ready = [true; 4];
        for change in 0..CHANGES {
            // The first pod stays ready.
            let pod = 1 + (mix(change) % 3) as usize;
            ready[pod] = !ready[pod];
            pods[pod].set_ready(ready[pod]);
            sleep(Duration::from_millis(80));
        }
        pods[1..].iter().for_each(|pod| pod.set_ready(false));
        for target in &targets {
            eventually("one pod is left", || survey(lab.client(), *target, 30).is_ok_and(|pods| pods.len() == 1));
        }
        drop(finish);
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    });

    let failures: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
    assert!(failures.is_empty(), "{} of {} failed, such as {:?}", failures.len(), outcomes.len(), failures[0]);
    assert!(outcomes.len() > 100, "only {} connections were tried", outcomes.len());
}

pub(super) fn a_link_that_cilium_left_behind_changes_no_service(lab: &Lab) {
    let node = lab.node(0);
    let pods = pods(lab, "web", &[lab.node(1)]);
    let services = [service(lab, "web", "nodes").apply(), service(lab, "vip", "lan").app("web").apply()];
    let targets = [direct(&services[0], 6), direct(&services[1], 2)].concat();
    reaches(lab, &targets, &pods);
    let published = services.each_ref().map(Service::ingress);

    node.ip("link add cilium_host type bridge");
    let _remove = Finally(|| drop(node.ip("link delete cilium_host")));
    // An agent that reports this later change has inspected the host with the link on it.
    node.sysctl("ipv4/conf/all/arp_ignore", "1");
    let _reset = Finally(|| node.sysctl("ipv4/conf/all/arp_ignore", "0"));
    eventually("the agent has inspected the host", || {
        lab.api().get("NodeReport", node.name())["status"]["host"]["strictARP"] == true
    });

    consistently(Duration::from_secs(2), "both Services stay as they are", || {
        for service in &services {
            let condition = service.condition();
            if !condition.ready || !condition.message.contains("Forwarding is direct:") {
                return Err(condition.message);
            }
        }
        equal(&services.each_ref().map(Service::ingress), &published)
    });
    reaches(lab, &targets, &pods);
}
