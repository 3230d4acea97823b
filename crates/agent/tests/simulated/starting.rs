//! Starting with and without a cache, and adopting what an earlier agent left.

use moorlb_agent::{Event, L2Facts};
use moorlb_net::health::Fitness;
use moorlb_plan::model::Changes;

use crate::cluster;
use crate::simulation::{EXPIRY, Simulation, World, ms};

/// A kernel as an earlier agent left it, with one Service more than the cache has.
fn inherited(world: &mut World) {
    let mut earlier = Simulation::settled();
    earlier.change(|snapshot| cluster::set_service(snapshot, 2, 1, |_| {}));
    earlier.run(ms(1000));
    world.nft = earlier.world.nft;
    world.ebpf = earlier.world.ebpf;
}

#[test]
fn without_a_cache_the_kernel_is_left_alone_until_the_api_server_answers() {
    let mut simulation = Simulation::new(false, inherited);
    simulation.run(ms(60_000));
    assert_eq!(simulation.story(), "");
    assert_eq!(["nft renew", "ebpf renew", "save"].map(|name| simulation.count(name)), [0; 3]);

    simulation.sync();
    simulation.run(ms(1000));
    assert!(simulation.story().starts_with("ebpf load, nft load"), "{}", simulation.story());
    simulation.assert_in_sync();
}

#[test]
fn a_cached_plan_keeps_an_earlier_agents_rules_alive_and_announces_but_does_not_report() {
    let mut simulation = Simulation::new(true, inherited);
    // The cache has no verdict on the path to b, and a first verdict would change the plan.
    simulation.snapshot.reports.remove("b");
    simulation.run(EXPIRY);
    assert_eq!(simulation.story(), "l2, bgp");
    assert!(simulation.times("bgp")[0] >= ms(2000), "the router may have routes that the cache lacks");
    assert_eq!(simulation.count("nft renew"), 15);
    assert!(simulation.count("ebpf renew") > 1000);
    assert_eq!(["report", "lease", "save"].map(|name| simulation.count(name)), [0; 3]);
    assert_eq!((simulation.world.ebpf.len(), simulation.world.fitness), (2, Fitness::OutOfTouch));

    simulation.snapshot = cluster::snapshot();
    simulation.send(Event::Cluster(Changes { nodes: ["b".to_owned()].into(), ..Changes::default() }));
    simulation.send(Event::Contact(true));
    simulation.run(ms(1000));
    simulation.assert_in_sync();
    assert_eq!(simulation.world.fitness, Fitness::Fit);
}

#[test]
fn a_cached_plan_is_loaded_into_an_empty_kernel() {
    let mut simulation = Simulation::new(true, |_| {});
    simulation.run(ms(3000));
    simulation.assert_in_sync();
    assert_eq!((simulation.world.vips, simulation.world.prefixes), (1, 1));
}

#[test]
fn adoption_ends_when_the_node_itself_has_news() {
    let mut simulation = Simulation::new(true, inherited);
    simulation.snapshot.reports.remove("b");
    simulation.run(ms(5000));
    assert_eq!(simulation.count("nft load"), 0);
    let unreachable = ["b".to_owned()].into();
    simulation.send(Event::L2(L2Facts { links: cluster::links(), unreachable, ..L2Facts::default() }));
    simulation.run(ms(100));
    simulation.assert_in_sync();
}

#[test]
fn a_node_that_the_earlier_agent_could_not_reach_gets_no_connection() {
    let mut simulation = Simulation::new(false, |_| {});
    simulation.sync();
    simulation.snapshot.reports.entry("a".into()).or_default().unreachable = ["b".to_owned()].into();
    simulation.invariant = |world| assert!(world.neighbors.peers.iter().all(|peer| !peer.alive));
    simulation.run(ms(1000));
    assert_eq!(simulation.world.neighbors.peers.len(), 1);
    assert_eq!(simulation.world.presumed_unreachable, ["b".to_owned()].into());
}

#[test]
fn a_slow_verifier_is_not_awaited() {
    let mut simulation = Simulation::new(false, |world| world.verifier_takes = ms(60_000));
    simulation.sync();
    simulation.run(ms(10_000));
    assert_eq!(simulation.times("nft load"), [ms(2000)]);
    assert_eq!(simulation.count("lease"), 1);
    simulation.run(ms(51_000));
    simulation.assert_in_sync();
    assert_eq!(["ebpf open", "nft load"].map(|name| simulation.count(name)), [1, 1]);
}

#[test]
fn a_host_that_never_takes_the_rules_or_has_no_node_ends_the_agent() {
    let mut refusing = Simulation::new(false, |world| world.nft_refuses = true);
    refusing.sync();
    refusing.run(ms(1000));
    assert_eq!(refusing.world.exit.as_deref(), Some("refused"));
    assert_eq!(["report", "lease", "bgp"].map(|name| refusing.count(name)), [0; 3]);

    let mut nameless = Simulation::new(false, |_| {});
    nameless.send(Event::Cluster(Changes::default()));
    nameless.run(ms(1000));
    assert!(nameless.world.exit.unwrap().contains("no Node named \"a\""));
}
