//! Starting on a machine or cluster that lacks something, and `moorlb run`.

use std::process::Command;
use std::time::Duration;

use moorlb_lab::{Account, Lab, cases, consistently, eventually, tool};

use crate::support::*;

#[test]
fn a_first_start() {
    let lab = builder().nodes(1).start();
    // In this order: the first cases need a cluster on which MoorLB is not yet installed.
    lab.run_cases(cases![
        a_missing_kubeconfig_is_one_line,
        missing_crds_are_one_line,
        a_missing_nft_is_one_line,
        a_missing_capability_is_one_line,
        a_missing_node_is_one_line,
        run_is_controller_and_agent_in_one_process,
        a_running_agent_keeps_out_a_second_one_and_cleanup,
        the_rules_expire_when_no_agent_renews_them,
    ]);
}

/// Runs a command that must fail by itself, having printed one line with these words and changed nothing.
#[track_caller]
fn fails_with_one_line(lab: &Lab, command: Command, words: &[&str]) {
    assert_mentions(&one_line_failure(lab, command), words);
    assert_eq!(ruleset(lab.node(0)), "");
}

#[track_caller]
fn one_line_failure(lab: &Lab, command: Command) -> String {
    let process = lab.node(0).spawn("doomed", command);
    let (exit, output) = (process.wait(), process.log());
    assert_eq!(exit.code(), Some(1), "{output}");
    assert_eq!(output.lines().count(), 1, "{output}");
    output
}

fn agent_arguments(lab: &Lab, node_name: &str) -> [String; 5] {
    let state_dir = lab.node(0).state_dir().to_str().unwrap();
    ["agent", "--node-name", node_name, "--state-dir", state_dir].map(str::to_owned)
}

fn moorlb<S: AsRef<std::ffi::OsStr>>(lab: &Lab, account: Account, args: impl IntoIterator<Item = S>) -> Command {
    let mut command = lab.moorlb_command(lab.node(0), account);
    command.args(args);
    command
}

fn each_subcommand(lab: &Lab) -> [Command; 4] {
    let admin = |args: &[&str]| moorlb(lab, Account::Admin, args);
    let agent = moorlb(lab, Account::Admin, agent_arguments(lab, "node1"));
    [agent, admin(&["controller"]), admin(&["status"]), admin(&["explain", "web"])]
}

fn a_missing_kubeconfig_is_one_line(lab: &Lab) {
    for mut command in each_subcommand(lab) {
        command.env_remove("KUBECONFIG");
        fails_with_one_line(lab, command, &["--kubeconfig", "KUBECONFIG"]);
    }
    let mistyped = lab.dir().join("no-such.kubeconfig");
    for mut command in each_subcommand(lab) {
        command.arg("--kubeconfig").arg(&mistyped);
        fails_with_one_line(lab, command, &["no-such.kubeconfig"]);
    }
}

fn missing_crds_are_one_line(lab: &Lab) {
    lab.api().apply("{apiVersion: v1, kind: Namespace, metadata: {name: moorlb-system}}");
    lab.service("web").tcp(80, TARGET).apply();
    // `status` needs none.
    let [agent, controller, _, explain] = each_subcommand(lab);
    for command in [agent, controller, explain] {
        fails_with_one_line(lab, command, &["CRD", "moorlb manifests"]);
    }
}

fn a_missing_nft_is_one_line(lab: &Lab) {
    let mut command = moorlb(lab, Account::Agent, agent_arguments(lab, "node1"));
    command.env("PATH", lab.dir());
    fails_with_one_line(lab, command, &["nft", "install", "nftables"]);
}

fn a_missing_capability_is_one_line(lab: &Lab) {
    for capability in ["NET_ADMIN", "NET_RAW"] {
        let mut command = lab.node(0).command(tool("setpriv"));
        command.env("KUBECONFIG", lab.kubeconfig(Account::Agent));
        command.args(["--inh-caps=-all", &format!("--bounding-set=-{}", capability.to_lowercase())]);
        command.arg(lab.binary()).args(agent_arguments(lab, "node1"));
        fails_with_one_line(lab, command, &[capability, "root"]);
    }
}

fn a_missing_node_is_one_line(lab: &Lab) {
    let command = moorlb(lab, Account::Agent, agent_arguments(lab, "nodeX"));
    fails_with_one_line(lab, command, &["nodeX", "--node-name"]);
}

fn run_is_controller_and_agent_in_one_process(lab: &Lab) {
    let process = lab.start_run(lab.node(0), &[]);
    let (service, pod) = serving(lab, "alone", 9001);
    for target in everywhere(lab, 9001) {
        assert_eq!(answers(lab.outside(), target, "alone-1").client, lab.outside_addresses().like(target.ip()));
        answers(&pod, target, "alone-1");
    }

    loses_no_request(lab, &everywhere(lab, 9001), || {
        assert!(process.stop().success());
        process.start();
        serving(lab, "later", 9002);
    });
    eventually("it is ready again", || service.condition().ready);
}

fn a_running_agent_keeps_out_a_second_one_and_cleanup(lab: &Lab) {
    serving(lab, "guarded", 9003);
    let state_dir = lab.node(0).state_dir().to_str().unwrap();
    loses_no_request(lab, &everywhere(lab, 9003), || {
        let cleanup = moorlb(lab, Account::Admin, ["cleanup", "--state-dir", state_dir]);
        for command in [moorlb(lab, Account::Agent, agent_arguments(lab, "node1")), cleanup] {
            assert_mentions(&one_line_failure(lab, command), &["agent", state_dir]);
        }
    });
}

/// A MoorLB that has vanished must not hold ports, or forward to reused pod addresses, until the next reboot.
fn the_rules_expire_when_no_agent_renews_them(lab: &Lab) {
    lab.agent(lab.node(0)).stop();
    let process = lab.start_run(lab.node(0), &["--lapse-after", "6"]);
    serving(lab, "fleeting", 9004);
    let target = everywhere(lab, 9004)[0];
    consistently(Duration::from_secs(7), "an agent keeps them in force", || lab.client().fetch_tcp(target));

    process.kill();
    let _host = lab.node(0).serve("host", 9004);
    answers_everywhere(lab, 9004, "host");
}
