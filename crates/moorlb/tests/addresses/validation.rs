//! What the API server refuses in a pool.

use moorlb_lab::{Lab, Value, equal, eventually, json};

use crate::pool_object;

fn refusal(lab: &Lab, name: &str, spec: Value) -> Option<String> {
    lab.api().try_apply_value(&pool_object(name, spec)).err().map(|error| format!("{error:?}"))
}

pub(crate) fn apply_refuses_what_cannot_be_read_and_names_it(lab: &Lab) {
    let readable = [
        "203.0.113.1",
        " 203.0.113.10 - 203.0.113.19\n",
        "203.0.113.20–203.0.113.29",
        "\u{a0}203.0.113.255 / 31",
        "2001:DB8:f::/112",
        "2001:db8:e::1-2001:db8:e:0:0:0:0:ffff",
        "64:ff9b::192.0.2.7",
    ];
    assert_eq!(refusal(lab, "typed", json!({"addresses": readable})), None);
    let is_ready = || lab.api().get("AddressPool", "typed")["status"]["conditions"][0]["status"].clone();
    eventually("the controller reads what the API server has accepted", || equal(is_ready(), "True"));
    for entry in ["203.0.113.256", "203.0.113.1-9", "203.0.113.0/33", "203.0.113", "2001:db8::g", "1.2.3.4-::1", "lan"]
    {
        let why = refusal(lab, "typed", json!({"addresses": ["203.0.113.1", entry]})).unwrap_or_default();
        assert!(why.contains("spec.addresses") && why.contains(entry), "{entry}: {why}");
    }
    let many: Vec<_> = (0..1024).map(|number| format!("2001:db8:d::{number:x}:0-2001:db8:d::{number:x}:ff")).collect();
    assert_eq!(refusal(lab, "typed", json!({"addresses": many})), None);

    for (name, spec, words) in [
        ("nodes", json!({"hostAddresses": ["tailscale0"]}), "tailscale0"),
        ("lan", json!({"linkPrefix": {"suffixes": ["100-1ff"]}}), "100-1ff"),
        ("lan", json!({"addresses": ["203.0.113.1"], "hostAddresses": ["10.0.0.0/8"]}), "only the pool named nodes"),
        ("lan", json!({"addresses": ["203.0.113.1"], "dhcp": {}}), "remove spec.addresses"),
        ("lan", json!({"dhcp": {}, "announce": [{"bgp": {}}]}), "only l2"),
        ("lan", json!({}), "needs at least one address"),
    ] {
        let why = refusal(lab, name, spec).unwrap_or_default();
        assert!(why.contains(words), "{words}: {why}");
    }
}

pub(crate) fn a_pool_that_was_stored_unreadable_still_gets_its_status(lab: &Lab) {
    let (kind, name) = ("CustomResourceDefinition", "addresspools.moorlb.io");
    let versions = lab.api().get(kind, name)["spec"]["versions"].take();
    let mut released = versions.clone();
    released[0]["schema"]["openAPIV3Schema"]["x-kubernetes-validations"] = json!([]);
    lab.api().patch(kind, name, json!({"spec": {"versions": released}}));
    let stored = pool_object("stored", json!({"addresses": ["203.0.113.1", "junk"]}));
    lab.controller().stop();
    eventually("it is stored", || lab.api().try_apply_value(&stored));
    lab.api().patch(kind, name, json!({"spec": {"versions": versions}}));
    let another = |number: u32| refusal(lab, &format!("another-{number}"), json!({"addresses": ["junk"]}));
    let mut numbers = 0..;
    eventually("the rules are back", || another(numbers.next().unwrap()));
    lab.controller().start();

    let message = || lab.api().get("AddressPool", "stored")["status"]["conditions"][0]["message"].to_string();
    eventually("its condition names the entry", || message().contains("spec.addresses[1]"));
    lab.api().apply_value(&stored);
    assert_eq!(refusal(lab, "stored", json!({"addresses": ["203.0.113.1"]})), None);
}
