//! The order in which the kernel and the announcements change, and who waits for whom.

use std::collections::BTreeSet;

use moorlb_agent::{Event, L2Facts};
use moorlb_net::mix;
use moorlb_net::rules::Path;
use moorlb_plan::model::{Changes, Forwarding};
use moorlb_plan::service::id_of;

use crate::cluster::{self, key, set_pods, set_service};
use crate::simulation::{Simulation, World, ms};

#[test]
fn an_address_is_announced_after_it_is_forwarded_and_withdrawn_before_it_is_not() {
    let mut simulation = Simulation::settled();
    simulation.change(|snapshot| {
        let mut changes = set_service(snapshot, 2, 1, |_| {});
        changes.extend(set_pods(snapshot, 2, "a"));
        changes
    });
    simulation.run(ms(100));
    assert_eq!(simulation.story(), "ebpf update, nft update, l2, bgp");
    assert_eq!((simulation.world.vips, simulation.world.prefixes), (2, 2));

    simulation.log.clear();
    simulation.change(|snapshot| set_pods(snapshot, 2, ""));
    simulation.run(ms(100));
    assert_eq!(simulation.story(), "bgp, ebpf update, nft update");
    assert_eq!(simulation.world.prefixes, 1);
}

#[test]
fn a_backend_is_added_before_it_is_chosen_and_unchosen_before_it_is_removed() {
    for (pods, story) in [("aab", "nft update, ebpf update"), ("-b", "ebpf update, nft update")] {
        let mut simulation = Simulation::settled();
        simulation.change(|snapshot| set_service(snapshot, 1, 1, |one| one.request.forwarding = Forwarding::Direct));
        simulation.run(ms(100));
        simulation.log.clear();
        simulation.change(|snapshot| set_pods(snapshot, 1, pods));
        simulation.run(ms(100));
        assert_eq!(simulation.story(), story);
    }
}

/// Whatever eBPF can ask of nftables, nftables has.
fn refuses_nothing(world: &World) {
    let mut frontends = BTreeSet::new();
    for (id, delivered) in world.nft.iter().flatten() {
        for route in &delivered.routes {
            assert!(frontends.insert(route.frontend), "two Services have {}", route.frontend);
            let Some(steered) = world.ebpf.get(id) else { continue };
            let Some(spread) =
                steered.route(&route.frontend).and_then(|route| steered.groups[route.group].spread.as_ref())
            else {
                continue;
            };
            let group = &delivered.groups[route.group];
            let kept = if group.local.is_empty() { &group.outside } else { &group.local };
            if spread.shares.iter().any(|share| share.path == Path::Local) {
                assert!(!kept.is_empty() && kept.iter().all(|backend| backend.local), "{spread:?} {group:?}");
            }
            for pod in spread.pods.iter().filter(|pod| pod.path != Path::Direct) {
                assert!(group.backends().any(|backend| backend.address == pod.address), "{spread:?} {group:?}");
            }
        }
    }
}

#[test]
fn no_sequence_of_readiness_changes_leaves_ebpf_asking_for_what_nftables_lacks() {
    for seed in 0..12u64 {
        let mut simulation = Simulation::settled();
        simulation.change(|snapshot| {
            set_service(snapshot, 1, 1, |service| {
                service.request.forwarding = [Forwarding::Auto, Forwarding::Direct][seed as usize % 2];
                service.local_policy = seed % 3 == 0;
                service.affinity = seed >= 6;
            })
        });
        simulation.run(ms(100));
        simulation.invariant = refuses_nothing;
        for step in 0..200 {
            let bits = mix(seed << 32 | step);
            let pod = |(index, node): (usize, char)| if bits >> index & 1 == 1 { node } else { '-' };
            let pods: String = "aabb".chars().enumerate().map(pod).collect();
            simulation.change(|snapshot| set_pods(snapshot, 1, &pods));
            simulation.run(ms(bits >> 59));
        }
        simulation.run(ms(100));
        simulation.assert_in_sync();
    }
}

#[test]
fn nor_does_a_restart_after_which_the_node_has_its_first_pod_or_has_lost_its_last() {
    for (before, after) in [("-b", "ab"), ("-b", "a-"), ("ab", "-b")] {
        let configure = |simulation: &mut Simulation, pods| {
            simulation.change(|snapshot| {
                let mut changes = set_service(snapshot, 1, 1, |one| one.request.forwarding = Forwarding::Direct);
                changes.extend(set_pods(snapshot, 1, pods));
                changes
            });
            simulation.run(ms(1000));
        };
        let mut earlier = Simulation::settled();
        configure(&mut earlier, before);
        let World { nft, ebpf, .. } = earlier.world;
        let mut simulation = Simulation::new(false, |world| (world.nft, world.ebpf) = (nft, ebpf));
        simulation.invariant = refuses_nothing;
        simulation.sync();
        configure(&mut simulation, after);
        simulation.assert_in_sync();
    }
}

#[test]
fn a_frontend_leaves_a_large_service_no_later_than_it_comes_to_a_small_one() {
    let mut simulation = Simulation::settled();
    simulation.invariant = refuses_nothing;
    simulation.change(|snapshot| set_service(snapshot, 2, 1024, |_| {}));
    simulation.run(ms(100));
    simulation.change(|snapshot| {
        let address = snapshot.services.remove(&key(2)).unwrap().status.assignment.unwrap().addresses;
        let mut changes =
            set_service(snapshot, 3, 1, |one| one.status.assignment.as_mut().unwrap().addresses = address);
        changes.services.insert(key(2));
        changes
    });
    simulation.run(ms(100));
    simulation.assert_in_sync();
}

#[test]
fn a_small_change_waits_for_one_large_service_at_most() {
    let mut simulation = Simulation::settled();
    simulation.world.nft_takes = ms(500);
    (2..12).for_each(|number| simulation.change(|snapshot| set_service(snapshot, number, 1024, |_| {})));
    simulation.run(ms(100));
    simulation.change(|snapshot| set_pods(snapshot, 1, "aaab"));
    simulation.run(ms(1000));
    let (id, nft) = (id_of(&simulation.snapshot.services[&key(1)]), simulation.world.nft.as_ref().unwrap());
    assert_eq!((nft[&id].groups[0].inside.len(), nft.len()), (4, 2));
    simulation.run(ms(6000));
    simulation.assert_in_sync();
    assert_eq!(simulation.world.vips, 11);
}

#[test]
fn a_slow_nft_holds_up_neither_the_lease_nor_news_of_a_dead_node() {
    let mut simulation = Simulation::settled();
    simulation.world.nft_takes = ms(40_000);
    simulation.change(|snapshot| set_pods(snapshot, 1, "aab"));
    simulation.run(ms(1000));
    let unreachable = ["b".to_owned()].into();
    simulation.send(Event::L2(L2Facts { links: cluster::links(), unreachable, ..L2Facts::default() }));
    simulation.run(ms(5));
    assert!(!simulation.world.neighbors.peers[0].alive);
    simulation.run(ms(34_000));
    assert_eq!((simulation.count("nft update"), simulation.count("lease")), (1, 4));
    assert!(simulation.count("ebpf renew") > 60);
    assert_eq!(simulation.report().unreachable, ["b".to_owned()].into());
}

#[test]
fn planning_many_services_throttles_the_next_plan_but_not_what_the_node_observes() {
    let mut simulation = Simulation::settled();
    simulation.change(|snapshot| {
        let mut changes = Changes::default();
        (2..=2500).for_each(|number| changes.extend(set_service(snapshot, number, 1, |_| {})));
        changes
    });
    let backends = |simulation: &Simulation| {
        simulation.agent.plan().unwrap().service(&key(1)).unwrap().rules.groups[0].inside.len()
    };
    simulation.change(|snapshot| set_pods(snapshot, 1, "aab"));
    simulation.run(ms(95));
    assert_eq!(backends(&simulation), 2);
    simulation.run(ms(10));
    assert_eq!(backends(&simulation), 3);

    simulation.run(ms(10));
    simulation.change(|_| Changes { pools: true, ..Changes::default() });
    let unreachable = ["b".to_owned()].into();
    simulation.send(Event::L2(L2Facts { links: cluster::links(), unreachable, ..L2Facts::default() }));
    assert_eq!(backends(&simulation), 2);
}

#[test]
fn a_cordoned_node_withdraws_after_ten_seconds_and_is_back_at_once_if_it_is_needed() {
    let mut simulation = Simulation::settled();
    let mut set = |cordoned: bool, others_peering: &str, span| {
        simulation.change(|snapshot| {
            snapshot.nodes.get_mut("a").unwrap().cordoned = cordoned;
            let report = snapshot.reports.get_mut("b").unwrap();
            let peering =
                serde_json::json!({"peerings": [{"peer": "router", "state": others_peering, "families": ["IPv4"]}]});
            (report.bgp, report.endpoints) = (serde_json::from_value(peering).unwrap(), Some(Default::default()));
            Changes { nodes: ["a".to_owned(), "b".to_owned()].into(), ..Changes::default() }
        });
        simulation.run(ms(span));
        simulation.world.prefixes
    };
    assert_eq!([set(true, "Established", 9900), set(true, "Established", 300)], [1, 0]);
    assert_eq!([set(true, "Down", 100), set(true, "Down", 60_000), set(true, "Established", 100)], [1, 1, 0]);
    assert_eq!([set(false, "Established", 100), set(true, "Established", 9000)], [1, 1]);
}
