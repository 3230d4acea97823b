//! What the agent does when the kernel refuses something, or someone else changes it.

use moorlb_agent::EbpfError;
use moorlb_net::health::Fitness;
use moorlb_net::rules::Path;
use moorlb_plan::model::Changes;
use moorlb_plan::service::id_of;

use crate::cluster::{key, set_pods};
use crate::simulation::{Simulation, ms};

fn hands_over(simulation: &Simulation) -> bool {
    let destinations = &simulation.agent.plan().unwrap().service(&key(1)).unwrap().destinations;
    destinations.iter().flatten().any(|destination| destination.path == Path::Direct)
}

#[test]
fn damaged_or_missing_tables_are_loaded_once() {
    let mut simulation = Simulation::settled();
    simulation.world.nft_is_damaged = true;
    simulation.run(ms(10_000));
    assert_eq!(simulation.story(), "nft load");

    simulation.world.nft = None;
    simulation.change(|snapshot| set_pods(snapshot, 1, "aab"));
    simulation.run(ms(10_000));
    assert_eq!(simulation.count("nft load"), 2);
    simulation.assert_in_sync();
}

#[test]
fn a_node_that_cannot_load_its_rules_gives_up_its_traffic_after_three_seconds_and_recovers() {
    let mut simulation = Simulation::settled();
    simulation.world.nft_refuses = true;
    simulation.change(|snapshot| set_pods(snapshot, 1, "aab"));
    let state = |simulation: &Simulation| {
        (simulation.world.fitness, simulation.world.prefixes, simulation.report().problem.clone())
    };
    simulation.run(ms(2900));
    assert_eq!(state(&simulation), (Fitness::Fit, 1, None));
    simulation.run(ms(1100));
    assert_eq!(state(&simulation), (Fitness::CannotForward, 0, Some("refused".into())));
    assert!((7..=9).contains(&simulation.count("nft load")), "{}", simulation.story());

    simulation.world.nft_refuses = false;
    simulation.run(ms(1500));
    assert_eq!(state(&simulation), (Fitness::Fit, 1, None));
    simulation.assert_in_sync();
}

#[test]
fn an_nft_that_hangs_is_a_problem_after_a_minute() {
    let mut simulation = Simulation::settled();
    simulation.world.nft_takes = ms(600_000);
    simulation.change(|snapshot| set_pods(snapshot, 1, "aab"));
    simulation.run(ms(61_000));
    assert_eq!(simulation.world.fitness, Fitness::CannotForward);
    assert!(simulation.report().problem.as_ref().unwrap().contains("has not finished"));
}

#[test]
fn a_failure_of_ebpf_costs_only_the_direct_path_and_a_lasting_one_is_not_tried_again() {
    for (is_lasting, openings) in [(true, 0), (false, 3)] {
        let mut simulation = Simulation::settled();
        assert!(hands_over(&simulation));
        simulation.world.ebpf_error = Some(EbpfError { cause: "no".into(), is_lasting });
        simulation.run(ms(100_000));
        assert_eq!(["ebpf remove", "ebpf open"].map(|name| simulation.count(name)), [1, openings]);
        assert_eq!(simulation.report().steer.as_ref().unwrap().problem.as_deref(), Some("no"));
        assert_eq!(simulation.world.nft.as_ref(), Some(simulation.agent.plan().unwrap().rules()));
        assert!(!hands_over(&simulation) && simulation.world.fitness == Fitness::Fit);

        simulation.world.ebpf_error = None;
        simulation.run(ms(31_000));
        assert_eq!(hands_over(&simulation), !is_lasting);
    }
}

#[test]
fn a_link_without_the_program_is_reported_and_planned_around_and_nothing_is_removed() {
    let mut simulation = Simulation::settled();
    simulation.world.ebpf_outcome.failed_links.insert(2, "busy".into());
    simulation.run(ms(1500));
    assert!(!hands_over(&simulation) && simulation.count("ebpf remove") == 0);
    assert_eq!(simulation.report().findings[0].message, "There is no direct return on eth0: busy.");
    assert!(simulation.world.neighbors.links.contains_key(&2), "it must be tried again");

    simulation.world.ebpf_outcome.failed_links.clear();
    simulation.run(ms(1500));
    assert!(hands_over(&simulation) && simulation.report().findings.is_empty());
}

#[test]
fn a_service_that_finds_the_maps_full_takes_nat_and_tries_again_after_a_minute() {
    let mut simulation = Simulation::settled();
    simulation.world.ebpf_outcome.full.insert(id_of(&simulation.snapshot.services[&key(1)]));
    simulation.change(|snapshot| set_pods(snapshot, 1, "aab"));
    simulation.run(ms(1000));
    simulation.world.ebpf_outcome.full.clear();
    simulation.run(ms(58_000));
    assert!(!hands_over(&simulation));
    assert_eq!(simulation.report().steer.as_ref().unwrap().unsteered[0].services, [key(1).to_string()].into());
    simulation.run(ms(2000));
    assert!(hands_over(&simulation));
    simulation.assert_in_sync();
}

#[test]
fn a_deleted_node_stays_a_neighbour_until_a_minute_after_its_last_pod() {
    let mut simulation = Simulation::settled();
    simulation.change(|snapshot| {
        snapshot.nodes.remove("b");
        snapshot.reports.remove("b");
        Changes { nodes: ["b".to_owned()].into(), ..Changes::default() }
    });
    simulation.run(ms(600_000));
    assert!(hands_over(&simulation));
    simulation.change(|snapshot| set_pods(snapshot, 1, "a"));
    simulation.run(ms(59_000));
    assert_eq!(simulation.world.neighbors.peers.len(), 1);
    simulation.run(ms(2000));
    assert_eq!(simulation.world.neighbors.peers, []);
    assert!(simulation.report().steer.as_ref().unwrap().links[0].ipv4.direct.is_empty());
}
