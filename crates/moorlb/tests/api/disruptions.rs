//! What a running agent and controller must ride out.

use std::time::Duration;

use moorlb_lab::{Lab, Value, equal, eventually, json, within};

use crate::support::TARGET;

/// Far more than it takes, and far less than the minute after which a watch on a dead connection times out.
const BEFORE_WATCHES_TIME_OUT: Duration = Duration::from_secs(35);

/// The controller runs on that node, so it loses its connections too.
pub(crate) fn a_node_that_changes_its_address_answers_on_the_new_one(lab: &Lab) {
    const PORT: u16 = 9131;
    let node = lab.node(0);
    let daemon = lab.agent(node);
    let old = node.addresses();
    let new = lab.lan().addresses(77).v4;
    lab.pod("moved-1", "moved", node).port(TARGET).start();
    let service = lab.service("moved").tcp(PORT, TARGET).family("IPv4").apply();
    // So that every watch has most of its time before it.
    daemon.restart();
    service.patch(json!({"spec": {"ports": [{"name": "moved", "port": PORT + 1, "targetPort": TARGET}]}}));
    eventually("it answers on the old address", || lab.client().fetch_tcp((old.v4, PORT + 1)));

    node.sysctl("ipv4/conf/eth0/promote_secondaries", "1");
    node.ip(&format!("address add {new}/24 dev eth0\naddress delete {}/24 dev eth0", old.v4));
    let addresses = [new, old.v6].map(|address| json!({"type": "InternalIP", "address": address}));
    lab.api().patch_status("Node", node.name(), json!({"addresses": addresses}));
    within(BEFORE_WATCHES_TIME_OUT, "it lists the new address, and answers there", || {
        equal(service.addresses(), [new])?;
        lab.client().fetch_tcp((new, PORT + 1)).map_err(|failure| format!("{failure:?}"))
    });
    assert!(daemon.is_running());
}

pub(crate) fn the_crd_of_the_reports_may_go_and_come_back(lab: &Lab) {
    const PORT: u16 = 9133;
    const CRD: &str = "nodereports.moorlb.io";
    let node = lab.node(0);
    let daemon = lab.agent(node);
    lab.pod("lasting-1", "lasting", node).port(TARGET).start();
    let service = lab.service("lasting").tcp(PORT, TARGET).family("IPv4").apply();
    service.wait_until_ready();

    let spec = lab.api().get("CustomResourceDefinition", CRD)["spec"].take();
    lab.api().delete("CustomResourceDefinition", CRD);
    eventually("the CRD has gone", || lab.api().get("CustomResourceDefinition", CRD).is_null());
    daemon.wait_for_log("the cluster has no NodeReport CRD");
    // The controller's next term begins without the CRD.
    let holder = json!({"spec": {"holderIdentity": "another"}});
    lab.api().patch("Lease", "moorlb-system/moorlb-controller", holder);
    daemon.wait_for_log("lost the lead");
    lab.api().patch("Lease", "moorlb-system/moorlb-controller", json!({"spec": {"holderIdentity": Value::Null}}));
    daemon.wait_for_log("cannot plan yet");

    let crd = json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": CRD}, "spec": spec,
    });
    lab.api().apply_value(&crd);
    let later = lab.service("later").app("lasting").tcp(PORT + 1, TARGET).family("IPv4").apply();
    for (service, port) in [(service, PORT), (later, PORT + 1)] {
        service.wait_until_ready();
        let address = service.wait_for_addresses(1)[0];
        eventually("it answers", || lab.client().fetch_tcp((address, port)));
    }
    assert!(!lab.api().get("NodeReport", node.name()).is_null() && daemon.is_running());
}
