//! Which addresses Services get, and keep.

use std::collections::BTreeSet;
use std::time::Duration;

use moorlb_lab::{Lab, Value, consistently, equal, eventually, json};

use crate::{PORT, TARGET, pair, pool_object, served, web, wire};

fn pool_condition(lab: &Lab, name: &str) -> Value {
    let ready = || {
        let pool = lab.api().get("AddressPool", name);
        pool["status"]["conditions"].as_array()?.iter().find(|condition| condition["type"] == "Ready").cloned()
    };
    eventually("the pool has a condition", ready)
}

pub(crate) fn one_apply_works_the_first_time_and_a_bad_pool_is_reported_on_itself(lab: &Lab) {
    lab.pod("web-1", "web", lab.node(0)).port(TARGET).start();
    let pool = |name: &str, addresses: &str| {
        format!(
            "---\napiVersion: moorlb.io/v1beta1\nkind: AddressPool\nmetadata: {{name: {name}}}\nspec: {{addresses: {addresses}}}\n"
        )
    };
    let service = lab.service("web").tcp(PORT, TARGET);
    lab.api().apply(&format!(
        "{}\n{}{}{}",
        service.object(),
        pool("backwards", "[192.0.2.69-192.0.2.68]"),
        pool("lan", r#"["192.0.2.64 - 192.0.2.67", "2001:DB8::41/126"]"#),
        pool("overlapping", "[192.0.2.67]"),
    ));
    let service = service.existing();
    eventually("the Service has the pool's first addresses", || equal(service.addresses(), pair(64)));
    served(lab.client(), &pair(64));
    served(lab.outside(), &pair(64));

    for (name, culprit) in [("backwards", "192.0.2.69"), ("overlapping", "lan")] {
        let condition = pool_condition(lab, name);
        assert!(condition["status"] == "False" && condition["message"].to_string().contains(culprit), "{condition}");
    }
    assert_eq!(pool_condition(lab, "lan")["status"], "True");
    let usage = || lab.api().get("AddressPool", "lan")["status"]["ipv6"].clone();
    eventually("the pool counts its use", || equal(usage(), json!({"used": 1, "free": 3})));
}

pub(crate) fn restarts_and_pool_edits_renumber_nothing(lab: &Lab) {
    lab.pod("web-1", "web", lab.node(0)).port(TARGET).start();
    lab.api().apply_value(&pool_object("lan", 70, 4));
    let anywhere = |name| lab.service(name).app("web").tcp(PORT, TARGET);
    let services = ["gone", "first", "second"].map(|name| {
        let service = web(lab, name).apply();
        service.wait_for_addresses(2);
        service
    });
    // A hole at the start of the pool is what tempts an allocator to renumber.
    services[0].delete();
    let unchanged = || equal([services[1].addresses(), services[2].addresses()], [pair(71), pair(72)]);
    lab.controller().restart();
    let third = anywhere("third").apply();
    eventually("a new Service gets addresses that were never used", || equal(third.addresses(), pair(73)));
    unchanged().expect("nothing is renumbered");

    lab.api().apply_value(&pool_object("lan", 72, 2));
    let warning = services[1].wait_for_condition("a warning", |ready| ready.message.contains("no longer in"));
    assert!(warning.message.contains("moorlb.io/release"), "{}", warning.message);
    lab.api().delete("AddressPool", "lan");
    services[2].wait_for_condition("a warning", |ready| ready.message.contains("Warning"));
    consistently(Duration::from_millis(500), "nothing is renumbered", unchanged);
    lab.client().ip("neighbour flush dev eth0");
    served(lab.client(), &[pair(71), pair(72)].concat());

    lab.api().apply_value(&pool_object("lan", 72, 3));
    services[1].patch(json!({"metadata": {"annotations": {"moorlb.io/release": "192.0.2.71, 2001:db8::47"}}}));
    eventually("it is renumbered when asked", || equal(services[1].addresses(), pair(74)));
    assert_eq!(services[2].addresses(), pair(72));
    for address in pair(71) {
        eventually("nobody answers for the old address", || wire::answers(lab.client(), address).is_empty());
    }
}

pub(crate) fn an_address_that_another_host_answers_for_is_not_taken(lab: &Lab) {
    lab.pod("web-1", "web", lab.node(0)).port(TARGET).start();
    let printer = lab.add_host(lab.lan(), "printer", 4);
    let mac = lab.lan().link(&printer).mac_text();
    let configure = |verb: &str, number| {
        let [v4, v6] = pair(number)[..] else { unreachable!() };
        printer.ip(&format!("address {verb} {v4}/32 dev eth0\naddress {verb} {v6}/128 dev eth0 nodad"));
    };
    configure("add", 80);
    configure("add", 83);
    lab.api().apply_value(&pool_object("lan", 80, 4));

    let pinned = web(lab, "pinned").annotate("moorlb.io/addresses", "192.0.2.83,2001:db8::53").apply();
    assert_eq!(web(lab, "any").apply().wait_for_addresses(2), pair(81));
    let refusal = pinned.wait_for_reason("AddressConflict");
    assert!(refusal.message.contains(&mac), "{}", refusal.message);
    assert_eq!(pinned.addresses(), Vec::<std::net::IpAddr>::new());
    for address in [pair(80), pair(83)].concat() {
        assert_eq!(wire::answers(lab.client(), address), BTreeSet::from([mac.clone()]), "{address}");
    }

    configure("del", 83);
    assert_eq!(pinned.wait_for_addresses(2), pair(83));
    served(lab.client(), &pair(83));

    // A host that takes an address in use gives itself away with its first question.
    configure("add", 83);
    for address in pair(83) {
        let router = lab.router_addresses().like(address);
        eventually("the Service warns of it", || {
            printer.ip("neighbour flush dev eth0");
            printer.dial((router, PORT)).source((address, 0)).timeout(Duration::from_millis(200)).fetch_udp().ok();
            pinned.condition().message.contains(&format!("{address} (MAC {mac})"))
        });
    }
    assert_eq!((pinned.addresses(), pinned.condition().reason), (pair(83), "Serving".to_owned()));
}

pub(crate) fn one_key_and_disjoint_ports_share(lab: &Lab) {
    lab.pod("tcp-1", "tcp", lab.node(0)).port(TARGET).start();
    lab.pod("udp-1", "udp", lab.node(1)).port(TARGET).start();
    lab.api().apply_value(&pool_object("lan", 90, 2));
    let keyed = |name| lab.service(name).annotate("moorlb.io/pool", "lan").annotate("moorlb.io/sharing-key", "dns");
    assert_eq!(keyed("tcp").tcp(53, TARGET).apply().wait_for_addresses(2), pair(90));
    assert_eq!(keyed("udp").udp(53, TARGET).apply().wait_for_addresses(2), pair(90));
    for address in pair(90) {
        assert_eq!(eventually("TCP answers", || lab.client().fetch_tcp((address, 53))).server, "tcp-1");
        assert_eq!(eventually("UDP answers", || lab.client().fetch_udp((address, 53))).server, "udp-1");
    }

    let same = ("moorlb.io/addresses", "192.0.2.90,2001:db8::5a");
    let keyless = lab.service("keyless").annotate(same.0, same.1).tcp(54, TARGET).apply();
    keyless.wait_for_condition("the missing key is named", |ready| ready.message.contains("moorlb.io/sharing-key"));
    let clashing = keyed("clashing").annotate(same.0, same.1).tcp(53, TARGET).apply();
    let names_both = |message: &str| message.contains("TCP/53") && message.contains("default/tcp");
    clashing.wait_for_condition("the port and its holder are named", |ready| names_both(&ready.message));
}

pub(crate) fn excluded_nodes_each_give_their_cause_and_the_override(lab: &Lab) {
    let label_all = |value: Value| {
        let labels =
            json!({"metadata": {"labels": {"node.kubernetes.io/exclude-from-external-load-balancers": value}}});
        lab.nodes().iter().for_each(|node| drop(lab.api().patch("Node", node.name(), labels.clone())));
    };
    lab.pod("web-1", "web", lab.node(0)).port(TARGET).start();
    label_all(json!(""));
    lab.api().apply_value(&pool_object("lan", 95, 1));
    let service = web(lab, "web").apply();
    let message = service.wait_for_reason("NoEligibleNodes").message;
    let silent = pair(95).into_iter().all(|address| wire::answers(lab.client(), address).is_empty());
    lab.api().patch("AddressPool", "lan", json!({"spec": {"ignoreExcludeLabel": true}}));
    service.wait_until_ready();
    served(lab.client(), &pair(95));
    label_all(Value::Null);

    assert!(silent, "an excluded node answered");
    for part in ["node1, node2", "exclude-from-external-load-balancers", "ignoreExcludeLabel"] {
        assert!(message.contains(part), "{message}");
    }
}

pub(crate) fn idle_writes_are_the_same_with_1_and_with_200_services(lab: &Lab) {
    // The Leases are one for each process, renewed on a timer. Anything else would grow with the Services.
    let leases_once_quiet = || {
        lab.wait_until_writes_stop();
        let leases = lab.writes().into_iter().filter(|write| write.resource == "leases" && !write.name.is_empty());
        leases.map(|write| write.name).collect::<BTreeSet<_>>()
    };
    let mut pool = pool_object("lan", 0, 1);
    pool["spec"]["addresses"] = json!(["203.0.113.0/24", "2001:db8:f::/64"]);
    lab.api().apply_value(&pool);
    let service = |number| {
        web(lab, &format!("web-{number}")).spec(json!({"selector": null, "allocateLoadBalancerNodePorts": false}))
    };
    service(0).apply().wait_for_addresses(2);
    let leases = leases_once_quiet();

    (1..200).for_each(|number| drop(lab.api().create(service(number).object())));
    let distinct = || {
        let services = lab.api().list("Service");
        let entries = services.iter().flat_map(|service| service["status"]["loadBalancer"]["ingress"].as_array());
        entries.flatten().map(|entry| entry["ip"].to_string()).collect::<BTreeSet<_>>().len()
    };
    moorlb_lab::within(Duration::from_secs(120), "all have addresses of their own", || {
        std::thread::sleep(Duration::from_millis(500));
        equal(distinct(), 400)
    });
    assert_eq!(leases_once_quiet(), leases);
    for node in lab.nodes() {
        let held = lab.api().get("NodeReport", node.name())["status"]["l2"]["holdings"].as_array().map(Vec::len);
        assert!(held > Some(100), "{} holds {held:?} of 400", node.name());
    }
}
