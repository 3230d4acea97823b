//! Direct return for addresses that are announced by BGP.

use moorlb_lab::bgp::{Software, documented};
use moorlb_lab::json;

use super::*;

pub(super) fn a_node_that_announces_nothing_is_no_obstacle(lab: &Lab) {
    let near = [lab.node(0), lab.node(1)];
    let router = Software::Bird.start(lab, lab.router(), &Software::Bird.example("basic"));
    lab.api().apply(&documented("moorlb: basic"));
    let selectors = near.map(|node| json!({"matchLabels": {"kubernetes.io/hostname": node.name()}}));
    lab.api().patch("AddressPool", "routed", json!({"spec": {"announce": [{"bgp": {"nodeSelectors": selectors}}]}}));
    let pods = pods(lab, "web", &near);
    let web = service(lab, "web", "routed").annotate("moorlb.io/forwarding", "direct").apply();

    for address in web.wait_for_addresses(2) {
        let route = ipnet::IpNet::from(address).to_string();
        eventually("both near nodes announce it", || equal(router.next_hops(&route).len(), 2));
        let client = BTreeSet::from([lab.outside_addresses().like(address)]);
        let expected: BTreeMap<_, _> = pods.iter().map(|pod| (pod.name().to_owned(), client.clone())).collect();
        eventually("both pods see the client", || {
            equal(survey(lab.outside(), (address, PORT).into(), 40)?, expected.clone())
        });
    }
    web.wait_for_condition("is ready and direct", |ready| {
        ready.ready && ready.message.contains("Forwarding is direct:")
    });
}
