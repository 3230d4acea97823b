//! What the controller writes, and what it leaves alone.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use moorlb_lab::{Failure, Lab, Value, Write, cases, consistently, equal, eventually, json};

use crate::support::*;

#[test]
fn writes() {
    start(builder().nodes(2)).run_cases(cases![
        status_has_addresses_ports_a_condition_and_an_event,
        only_our_class_and_none_are_served,
        a_malformed_annotation_gets_a_reason_and_disturbs_no_other,
        a_status_cleared_once_is_restored_and_traffic_never_stops,
        against_a_rival_it_backs_off_and_names_it,
        nothing_is_written_while_nothing_changes,
        the_default_class_can_be_left_to_another,
        its_roles_allow_all_that_it_does,
    ]);
}

fn writes_to(lab: &Lab, service: &str) -> Vec<Write> {
    lab.writes().into_iter().filter(|write| write.resource == "services" && write.name == service).collect()
}

fn status_has_addresses_ports_a_condition_and_an_event(lab: &Lab) {
    let (service, _) = serving(lab, "plain", 8801);
    assert_eq!(service.wait_until_ready().reason, "Serving");
    let ports = json!([{"port": 8801, "protocol": "TCP"}, {"port": 8801, "protocol": "UDP"}]);
    let entry = |ip| json!({"ip": ip, "ipMode": "Proxy", "ports": ports});
    assert_eq!(service.ingress(), addresses_of(lab.nodes()).into_iter().map(entry).collect::<Vec<_>>());

    let metadata = &service.get()["metadata"];
    assert_eq!([&metadata["finalizers"], &metadata["annotations"], &metadata["labels"]], [&Value::Null; 3]);
    eventually("an Event is recorded", || {
        lab.api().events("Service", "plain").iter().any(|event| event["type"] == "Normal")
    });
}

fn only_our_class_and_none_are_served(lab: &Lab) {
    backend(lab, "class-1", 0);
    let classed = |name, class: &str| service(lab, name, 8802).app("class").spec(json!({"loadBalancerClass": class}));
    let theirs = classed("theirs", "example.com/other").apply();
    let status = json!({"loadBalancer": {"ingress": [{"ip": "203.0.113.9"}]}});
    let untouched = lab.api().patch_status("Service", "theirs", status);
    classed("the-edges", "moorlb.io/edge").apply();
    refused_everywhere(lab, 8802);

    wait_for_nodes(&classed("ours", "moorlb.io/lb").apply(), lab.nodes());
    answers_everywhere(lab, 8802, "class-1");
    assert_eq!(theirs.get(), untouched);
    assert_eq!([writes_to(lab, "theirs"), writes_to(lab, "the-edges")], [[], []]);
}

fn a_malformed_annotation_gets_a_reason_and_disturbs_no_other(lab: &Lab) {
    let (good, _) = serving(lab, "good", 8803);
    let undisturbed = good.get();
    let mistakes = [
        ("moorlb.io/forwarding", "fast"),
        ("moorlb.io/addresses", "192.0.2.300"),
        ("moorlb.io/pool", "a pool\n}"),
        ("moorlb.io/node-selector", "zone: a"),
    ];
    loses_no_request(lab, &everywhere(lab, 8803), || {
        for (index, (annotation, value)) in mistakes.into_iter().enumerate() {
            let bad = service(lab, &format!("bad-{index}"), 8804).app("good").annotate(annotation, value).apply();
            let condition = bad.wait_for_reason("InvalidRequest");
            assert_mentions(&condition.message, &[annotation]);
            assert!(!condition.ready && bad.addresses().is_empty());
        }
        refused_everywhere(lab, 8804);
        // They hold no port, and later Services are still served.
        serving(lab, "after", 8804);
    });
    assert_eq!(good.get(), undisturbed);

    // A typo on a live Service costs it nothing that it has.
    loses_no_request(lab, &everywhere(lab, 8803), || {
        good.patch(json!({"metadata": {"annotations": {"moorlb.io/forwarding": "fast"}}}));
        good.wait_for_reason("InvalidRequest");
        assert_eq!(good.addresses(), addresses_of(lab.nodes()));
        good.patch(json!({"metadata": {"annotations": {"moorlb.io/forwarding": null}}}));
        good.wait_until_ready();
    });
}

/// k3s does this to Services that are not its own.
fn a_status_cleared_once_is_restored_and_traffic_never_stops(lab: &Lab) {
    let (holder, _) = serving(lab, "cleared", 8805);
    let waiting = service(lab, "waiting", 8805).apply();
    waiting.wait_for_reason("PortConflict");
    loses_no_request(lab, &everywhere(lab, 8805), || {
        lab.api().patch_status("Service", "cleared", json!({"loadBalancer": {"ingress": null}}));
        wait_for_nodes(&holder, lab.nodes());
    });
    assert_eq!(waiting.condition().reason, "PortConflict");
}

fn against_a_rival_it_backs_off_and_names_it(lab: &Lab) {
    let (service, _) = serving(lab, "contested", 8806);
    let path = format!("{}/status?fieldManager=rival-lb", lab.api().path("Service", "contested"));
    let theirs = IpAddr::from([203, 0, 113, 7]);
    let overwrite = || {
        if service.addresses() != [theirs] {
            let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": theirs}]}}});
            lab.api().request("PATCH", &path, Some(&status)).unwrap();
        }
        service.condition()
    };
    let condition = eventually("the rival is noticed", || Some(overwrite()).filter(|c| c.reason == "RivalController"));
    assert_mentions(&condition.message, &["rival-lb"]);

    let (before, start) = (writes_to(lab, "contested").len(), Instant::now());
    while start.elapsed() < Duration::from_secs(3) {
        overwrite();
        std::thread::sleep(Duration::from_millis(20));
    }
    let written = writes_to(lab, "contested").len() - before;
    assert!(written <= 2, "{written} writes in {:?}", start.elapsed());
    answers_everywhere(lab, 8806, "contested-1");
}

fn nothing_is_written_while_nothing_changes(lab: &Lab) {
    let (service, _) = serving(lab, "idle", 8807);
    lab.service("idle-conflict").tcp(8807, TARGET).apply().wait_for_reason("PortConflict");
    lab.service("idle-empty").tcp(8808, TARGET).apply().wait_for_reason("NoEndpoints");
    let settled = lab.wait_until_writes_stop();

    // Neither a change that does not matter nor a new leader is a reason to write.
    service.patch(json!({"metadata": {"labels": {"team": "blue"}}}));
    let _label = Labelled::new(lab, lab.node(0), "rack", "7");
    lab.controller().restart();
    consistently(Duration::from_secs(6), "no write", || {
        let mut new = lab.writes_without_leases().split_off(settled);
        // A new leader makes sure that its key exists.
        new.retain(|write| write.resource != "secrets");
        equal(new, [])
    });
    lab.service("idle-marker").tcp(8809, TARGET).apply().wait_for_reason("NoEndpoints");
}

fn the_default_class_can_be_left_to_another(lab: &Lab) {
    let usual = lab.controller();
    usual.stop();
    let choosy = lab.start_controller(&["--default-class=false"]);
    backend(lab, "classless-1", 0);
    let classless = service(lab, "classless", 8810).apply();
    let ours = service(lab, "chosen", 8811).app("classless").spec(json!({"loadBalancerClass": "moorlb.io/lb"})).apply();
    wait_for_nodes(&ours, lab.nodes());
    answers_everywhere(lab, 8811, "classless-1");
    assert_eq!(classless.get()["status"], json!({"loadBalancer": {}}));
    assert_eq!(writes_to(lab, "classless"), []);
    fails(lab.client(), everywhere(lab, 8810)[0], Failure::Refused);
    choosy.stop();
    usual.start();
}

/// Looks back over the cases before it.
fn its_roles_allow_all_that_it_does(lab: &Lab) {
    serving(lab, "allowed", 8812);
    assert_eq!(lab.writes().into_iter().filter(|write| write.code == 403).collect::<Vec<_>>(), []);
}
