//! The NodeReport and the Lease.

use moorlb_plan::model::Changes;

use crate::simulation::{Simulation, ms};

fn delete_report(simulation: &mut Simulation) {
    simulation.change(|snapshot| {
        snapshot.reports.remove("a");
        Changes { nodes: ["a".to_owned()].into(), ..Changes::default() }
    });
}

#[test]
fn the_first_lease_follows_the_rules_and_a_report_with_the_verdicts() {
    let mut simulation = Simulation::new(false, |_| {});
    simulation.sync();
    simulation.run(ms(5000));
    let (reports, leases) = (simulation.times("report"), simulation.times("lease"));
    assert!(simulation.times("nft load")[0] < reports[0] && reports.last() < leases.first(), "{:?}", simulation.log);
    assert!(leases[0] < ms(1000));
    assert_eq!(
        simulation.report().steer.as_ref().unwrap().links[0].ipv4.direct,
        ["b".to_owned()].into_iter().collect()
    );
}

#[test]
fn at_rest_only_the_lease_is_written() {
    let mut simulation = Simulation::settled();
    simulation.run(ms(85_000));
    assert_eq!(["report", "save", "in sync"].map(|name| simulation.count(name)), [0; 3]);
    assert_eq!(simulation.story(), "");
    assert!(simulation.times("lease").windows(2).all(|pair| (ms(8000)..=ms(8600)).contains(&(pair[1] - pair[0]))));
    assert!(simulation.count("lease") >= 10);
}

#[test]
fn a_deleted_report_is_written_again_each_time() {
    let mut simulation = Simulation::settled();
    for count in 1..=3 {
        delete_report(&mut simulation);
        simulation.run(ms(10));
        assert_eq!((simulation.count("report"), simulation.story()), (count, String::new()));
    }
}

#[test]
fn the_lease_stops_while_the_report_cannot_be_written() {
    let mut simulation = Simulation::settled();
    simulation.world.api_refuses_reports = true;
    delete_report(&mut simulation);
    simulation.run(ms(30_000));
    assert_eq!(simulation.count("lease"), 0);
    assert!((20..=30).contains(&simulation.count("report")));
    simulation.world.api_refuses_reports = false;
    simulation.run(ms(2000));
    assert_eq!(simulation.count("lease"), 1);
}
