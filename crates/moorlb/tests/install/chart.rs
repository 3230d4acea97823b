//! The chart and `moorlb manifests`, with no cluster.

use std::collections::BTreeMap;
use std::process::Command;

use moorlb_lab::{Output, Value, json, tool};

use crate::{CHART, binary, documents, succeeded};

fn helm(args: &str) -> Output {
    Command::new(tool("helm")).args(args.split_whitespace()).arg(CHART).output().expect("helm runs").into()
}

fn moorlb(args: &str) -> Output {
    Command::new(binary()).args(args.split_whitespace()).env_clear().output().expect("moorlb runs").into()
}

/// Keyed by `Kind/name`.
fn objects(output: Output) -> BTreeMap<String, Value> {
    let key = |object: &Value| format!("{}/{}", object["kind"], object["metadata"]["name"]).replace('"', "");
    documents(&succeeded(output)).into_iter().map(|object| (key(&object), object)).collect()
}

#[test]
fn the_chart_passes_lint() {
    succeeded(helm("lint --strict"));
}

#[test]
fn the_charts_crds_are_the_programs() {
    let committed = std::fs::read_to_string(format!("{CHART}/crds/moorlb.yaml")).expect("the chart has CRDs");
    assert!(committed == succeeded(moorlb("manifests --crds")), "deploy/crds is out of date: run `make crds`");
}

#[test]
fn the_chart_and_the_manifests_install_the_same() {
    for (values, flags) in [
        ("--namespace moorlb-system", ""),
        ("--namespace 123", "--system-namespace 123"),
        ("--namespace lb --kube-version 1.29.3+k3s1", "--system-namespace lb --no-admission-policy"),
        (
            "--namespace moorlb-system --set image.repository=registry.example/lb,image.tag=v2 \
             --set controller.extraArgs={--default-class=false},agent.extraArgs={--lapse-after=60}",
            "--image registry.example/lb:v2 --controller-arg --default-class=false --agent-arg=--lapse-after=60",
        ),
    ] {
        let chart = objects(helm(&format!("template moorlb --no-hooks {values}")));
        let mut plain = objects(moorlb(&format!("manifests {flags}")));
        plain.retain(|key, _| !key.starts_with("Namespace/") && !key.starts_with("CustomResourceDefinition/"));
        assert_eq!(Vec::from_iter(chart.keys()), Vec::from_iter(plain.keys()), "with {values}");
        plain.iter().for_each(|(key, object)| assert_eq!(&chart[key], object, "{key} with {values}"));
    }
}

#[test]
fn values_reach_the_objects() {
    let chart = objects(helm(
        "template moorlb --set agent.steering=false,agent.port=9474,agent.nodeSelector.edge=north,agent.podLabels.a=b \
         --set controller.replicas=2,controller.resources.limits.memory=1Gi,image.pullSecrets={login},logFormat=json \
         --set peers.router.peerAddress=192.0.2.1,peers.router.peerASN=4200000001,peers.router.myASN=64500",
    ));
    let agent = &chart["DaemonSet/moorlb-agent"]["spec"]["template"];
    let container = &agent["spec"]["containers"][0];
    assert_eq!(container["securityContext"]["capabilities"]["add"], json!(["NET_ADMIN", "NET_RAW", "SYS_NICE"]));
    assert_eq!(container["args"], json!(["agent", "--metrics-address=:9474"]));
    assert_eq!(container["ports"][0]["containerPort"], 9474);
    assert_eq!(container["env"][2], json!({"name": "MOORLB_LOG_FORMAT", "value": "json"}));
    assert_eq!(agent["spec"]["nodeSelector"], json!({"edge": "north"}));
    assert_eq!(agent["metadata"]["labels"]["a"], "b");
    let controller = &chart["Deployment/moorlb-controller"]["spec"];
    assert_eq!(controller["replicas"], 2);
    assert_eq!(controller["template"]["spec"]["containers"][0]["resources"]["limits"]["memory"], "1Gi");
    assert_eq!(
        chart["Job/moorlb-uninstall"]["spec"]["template"]["spec"]["imagePullSecrets"],
        json!([{"name": "login"}])
    );
    assert_eq!(chart["BGPPeer/router"]["spec"]["peerASN"], 4_200_000_001_u32);
}

#[test]
fn mistakes_are_named() {
    for (output, named) in [
        (helm("template moorlb --set pool.lan.addresses={192.0.2.64}"), "pool"),
        (helm("template moorlb --set agent.replicas=2"), "replicas"),
        (moorlb("manifests --system-namespace Bad'name"), "--system-namespace"),
    ] {
        assert!(!output.success() && output.stdout.is_empty() && output.stderr.contains(named), "{output:?}");
    }
}
