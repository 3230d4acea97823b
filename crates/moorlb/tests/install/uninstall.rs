//! `moorlb uninstall`, against processes that no kubelet restarts, as under systemd.

use moorlb_lab::{Lab, Output, Service, Value, eventually, json};

use crate::{succeeded, traces};

/// It stays with the pools, so that the next install gives the same addresses.
pub(crate) const MEMORY: &str = "ConfigMap/moorlb-addresses";
const POOL: &str = "
apiVersion: moorlb.io/v1beta1
kind: AddressPool
metadata: {name: lan}
spec: {addresses: [192.0.2.64/30, '2001:db8::40/126']}
";

/// One story, since each step leaves the state that the next begins in.
pub(crate) fn from_refusal_to_purge(lab: &Lab, untouched: &[String]) {
    lab.api().apply(POOL);
    let pod = lab.pod("web-1", "web", lab.node(0)).port(9011).start();
    let service = lab.service("web").tcp(80, 9011).annotate("moorlb.io/pool", "lan").apply();
    let foreign = lab.service("foreign").tcp(81, 9011).spec(json!({"loadBalancerClass": "example.org/lb"})).apply();
    lab.api().patch_status("Service", "foreign", json!({"loadBalancer": {"ingress": [{"ip": "203.0.113.7"}]}}));
    let addresses = service.wait_for_addresses(2);
    let is_served = || {
        assert_eq!(service.addresses(), addresses);
        eventually("the Service answers", || lab.client().fetch_tcp((addresses[0], 80)));
    };
    is_served();

    let preview = succeeded(lab.moorlb(&["uninstall"]));
    assert!(preview.contains("default/web") && preview.contains("node2") && !preview.contains("foreign"), "{preview}");
    failed(lab.moorlb(&["uninstall", "--yes", "--system-namespace", "elsewhere"]), "nothing was changed");
    is_served();

    // Helm can keep its record in a ConfigMap too. Without --yes, the hook's command only says what it would do.
    for (release, status, goes_on) in
        [("other", "uninstalling", false), ("lb", "deployed", false), ("lb", "uninstalling", true)]
    {
        let labels = json!({"owner": "helm", "name": release, "status": status});
        let metadata = json!({"name": "record", "namespace": "moorlb-system", "labels": labels});
        lab.api().apply_value(&json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}));
        let said = succeeded(lab.moorlb(&["uninstall", "--helm-release", "lb"]));
        assert_eq!(said.contains("default/web"), goes_on, "{release} is {status}: {said}");
    }

    // A node that does not answer stops it at a point from which there is a way back.
    let (first, second) = (lab.agent(lab.node(0)), lab.agent(lab.node(1)));
    second.pause();
    failed(lab.moorlb(&["uninstall", "--yes", "--timeout", "1"]), "node2 did not report clean");
    assert!(first.wait().success() && lab.controller().wait().success());
    assert!(!lab.node(0).state_dir().exists());
    second.kill();
    lab.api().delete("ConfigMap", "moorlb-system/moorlb-uninstall");
    for daemon in [&first, &second, &lab.controller()] {
        daemon.start();
    }
    is_served();

    // This agent finds the order standing when it starts.
    second.stop();
    let uninstall = std::thread::scope(|scope| {
        let uninstall = scope.spawn(|| lab.moorlb(&["uninstall", "--yes", "--force"]));
        assert!(first.wait().success());
        second.start();
        succeeded(uninstall.join().expect("the command runs"))
    });
    assert!(uninstall.contains("Nodes cleaned: node1, node2"), "{uninstall}");
    assert!(second.wait().success() && lab.controller().wait().success());
    is_released(&service);
    assert_eq!(foreign.ingress()[0]["ip"], "203.0.113.7");
    pod.delete();
    assert_eq!(traces::same(untouched, &traces::on_nodes(lab)), Ok(()));
    assert!(lab.nodes().iter().all(|node| !node.state_dir().exists()));
    assert_eq!(traces::in_the_api(lab), [MEMORY]);
    pool_is_kept(lab, "lan");
    let memory = lab.api().get("ConfigMap", "moorlb-system/moorlb-addresses");
    assert!(memory["data"][addresses[0].to_string()].to_string().contains("default/web"), "{memory}");

    // The report of a node that has died since.
    lab.api().apply("{apiVersion: moorlb.io/v1beta1, kind: NodeReport, metadata: {name: node9}, spec: {}}");
    failed(lab.moorlb(&["uninstall", "--yes"]), "node9");
    assert!(succeeded(lab.moorlb(&["uninstall", "--yes", "--force", "--purge"])).contains("Not cleaned: node9"));
    eventually("the CRDs go", || lab.api().list("CustomResourceDefinition").is_empty());
    assert!(lab.api().get("ConfigMap", "moorlb-system/moorlb-addresses").is_null());
    let namespace = lab.api().get("Namespace", "moorlb-system");
    assert!(namespace.is_null() || namespace["status"]["phase"] == "Terminating", "{namespace}");
    succeeded(lab.moorlb(&["uninstall", "--yes", "--purge"]));
}

#[track_caller]
pub(crate) fn is_released(service: &Service) {
    assert_eq!(service.get()["status"], json!({"loadBalancer": {}}));
}

#[track_caller]
pub(crate) fn pool_is_kept(lab: &Lab, name: &str) {
    let pool = lab.api().get("AddressPool", name);
    assert!(pool["spec"]["addresses"].is_array(), "{pool}");
    assert_eq!(pool["status"], Value::Null);
}

#[track_caller]
fn failed(output: Output, saying: &str) {
    assert!(output.code == Some(1) && output.stderr.contains(saying), "{output:?}");
}
