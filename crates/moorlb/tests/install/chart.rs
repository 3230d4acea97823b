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
        ("--namespace moorlb-system --set agent.seLinuxType=super_t", "--selinux-type super_t"),
        ("--namespace moorlb-system --set agent.seLinuxType=", "--selinux-type="),
        ("--namespace moorlb-system --set agent.sysResource=true", "--sys-resource"),
        ("--namespace moorlb-system --set agent.tunnelPort=7000", "--agent-arg=--tunnel-port=7000"),
        ("--namespace moorlb-system --set agent.tunnelPort=0", "--agent-arg=--tunnel-port=0"),
        (
            "--namespace moorlb-system --set agent.firewallRule=false,agent.mark=0x20/0x30,agent.linkMarkBits=0xf",
            "--agent-arg=--firewall-rule=false --agent-arg=--mark=0x20/0x30 --agent-arg=--link-mark-bits=0xf",
        ),
        // As after `helm upgrade --reuse-values` from a chart that had none of these.
        (
            "--namespace moorlb-system --set agent.seLinuxType=null,agent.sysResource=null,agent.firewallRule=null,metricsAllow=null",
            "",
        ),
        (
            "--namespace moorlb-system --set metricsAllow={203.0.113.0/24,2001:db8::7}",
            "--controller-arg=--metrics-allow=203.0.113.0/24,2001:db8::7 \
             --agent-arg=--metrics-allow=203.0.113.0/24,2001:db8::7",
        ),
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
    assert_eq!(controller["template"]["spec"]["imagePullSecrets"], json!([{"name": "login"}]));
    assert_eq!(chart["BGPPeer/router"]["spec"]["peerASN"], 4_200_000_001_u32);
}

#[test]
fn rendered_output_has_no_hook() {
    for flags in ["", "--include-crds", "--is-upgrade"] {
        let rendered = succeeded(helm(&format!("template moorlb {flags}")));
        assert!(!rendered.contains("helm.sh/hook") && !rendered.contains("kind: Job"), "a hook with {flags:?}");
    }
}

#[test]
fn only_the_agent_leaves_selinuxs_confinement() {
    let label = |objects: &BTreeMap<String, Value>, workload: &str| {
        objects[workload]["spec"]["template"]["spec"]["containers"][0]["securityContext"].get("seLinuxOptions").cloned()
    };
    let agent = "DaemonSet/moorlb-agent";
    for output in [moorlb("manifests"), helm("template moorlb"), helm("template moorlb --set agent.steering=false")] {
        let objects = objects(output);
        assert_eq!(label(&objects, agent), Some(json!({"type": "spc_t", "level": "s0"})));
        assert_eq!(label(&objects, "Deployment/moorlb-controller"), None);
    }
    let other = label(&objects(moorlb("manifests --selinux-type super_t")), agent);
    assert_eq!(other, Some(json!({"type": "super_t", "level": "s0"})));
    assert_eq!(label(&objects(moorlb("manifests --selinux-type=")), agent), None);
}

#[test]
fn the_agent_can_be_allowed_to_raise_its_limit_on_locked_memory() {
    let capabilities = |flags: &str| {
        let agent = &objects(moorlb(&format!("manifests {flags}")))["DaemonSet/moorlb-agent"];
        let added = &agent["spec"]["template"]["spec"]["containers"][0]["securityContext"]["capabilities"]["add"];
        serde_json::from_value::<Vec<String>>(added.clone()).expect("a list").join(" CAP_")
    };
    assert_eq!(capabilities("--sys-resource"), capabilities("") + " CAP_SYS_RESOURCE");
    let unit = std::fs::read_to_string(format!("{CHART}/../packaging/moorlb.service")).expect("there is a unit");
    assert!(unit.contains(&format!("\nCapabilityBoundingSet=CAP_{}\n", capabilities("--sys-resource"))), "{unit}");
}

#[test]
fn mistakes_are_named() {
    for (output, named) in [
        (helm("template moorlb --set pool.lan.addresses={192.0.2.64}"), "pool"),
        (helm("template moorlb --set agent.replicas=2"), "replicas"),
        (helm("template moorlb --set metricsAllow={everyone}"), "metricsAllow"),
        (moorlb("manifests --system-namespace Bad'name"), "--system-namespace"),
    ] {
        assert!(!output.success() && output.stdout.is_empty() && output.stderr.contains(named), "{output:?}");
    }
}
