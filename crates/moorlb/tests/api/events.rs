//! Events, as people read them.

use moorlb_lab::{Lab, equal, eventually, json};

use crate::support::{TARGET, assert_mentions, succeeded};

pub(crate) fn kubectl_shows_each_event_with_its_own_message(lab: &Lab) {
    lab.pod("told-1", "told", lab.node(0)).port(TARGET).start();
    let service = lab.service("told").tcp(9141, TARGET).family("IPv4").apply();
    service.wait_until_ready();
    service.wait_for_addresses(2);
    let mut messages = Vec::new();
    for node in lab.nodes() {
        let selector = format!("kubernetes.io/hostname={}", node.name());
        service.patch(json!({"metadata": {"annotations": {"moorlb.io/node-selector": selector}}}));
        eventually("it is on that node", || equal(service.addresses(), [node.addresses().v4]));
        messages.push(format!("Addresses: {} (before", node.addresses().v4));
    }
    for command in [&["describe", "service", "told"][..], &["get", "events"]] {
        let shown = eventually("the last Event is shown", || {
            Some(succeeded(lab.kubectl(command)).stdout).filter(|shown| shown.contains(&messages[1]))
        });
        assert_mentions(&shown, &[&messages[0], "Serving"]);
    }
}
