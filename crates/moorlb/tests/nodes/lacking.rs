//! Kernels that lack something, imitated on this machine's own. Each node has a lack of its own.

use std::ffi::OsString;
use std::time::{Duration, Instant};

use moorlb_lab::{Account, Daemon, Failure, Finally, Lab, Node, cases, consistently, equal, eventually, json};

use crate::support::*;

const SLOW_VERIFIER: usize = 0;
const NO_OPTIONS: usize = 1;
const NO_IPV6: usize = 2;
/// Longer than the agent waits before it tries again what may pass.
const A_RETRY: Duration = Duration::from_secs(33);

#[test]
fn each_lack_costs_only_itself() {
    let lab = builder().start();
    lab.start_controller(&[]);
    let shim = lab.write("verifier.c", include_str!("verifier.c"));
    lab.control().sh(&format!("gcc -Wall -Werror -shared -fPIC -o {0}.so {0}", shim.display()));
    let settings =
        [("LD_PRELOAD", shim.with_extension("c.so").into()), ("VERDICT_AFTER", lab.dir().join("verdict").into())];
    let rejected = start_agent(&lab, lab.node(SLOW_VERIFIER), &settings);
    start_agent(&lab, lab.node(NO_OPTIONS), &[refusing(&lab, "options", "^[^#]*(fib |reject|redirect|jhash)")]);
    start_agent(&lab, lab.node(NO_IPV6), &[refusing(&lab, "ipv6", "table ip6")]);
    lab.run_cases(cases![nothing_waits_for_the_verifier_and_its_complaint_is_quoted]);
    let since = Instant::now();
    lab.run_cases(cases![a_family_fails_alone, optional_features_fail_alone]);
    consistently(A_RETRY.saturating_sub(since.elapsed()), "the verifier is asked once", || {
        equal(rejected.log().matches("the verifier is asked").count(), 1)
    });

    lab.agent(lab.node(NO_IPV6)).stop();
    let mut cleanup = lab.moorlb_command(lab.node(NO_IPV6), Account::Admin);
    cleanup.args(["cleanup", "--state-dir"]).arg(lab.node(NO_IPV6).state_dir()).envs([refusing(
        &lab,
        "ipv6",
        "table ip6",
    )]);
    let output = lab.node(NO_IPV6).run(&mut cleanup);
    assert_eq!((output.code, ruleset(lab.node(NO_IPV6))), (Some(0), String::new()), "{output:?}");
}

fn start_agent(lab: &Lab, node: &Node, settings: &[(&str, OsString)]) -> Daemon {
    let mut command = lab.agent_command(node);
    command.envs(settings.iter().cloned());
    node.spawn("moorlb", command)
}

/// A `PATH` whose nft answers a script that matches `pattern` as a kernel without the module does.
fn refusing(lab: &Lab, name: &str, pattern: &str) -> (&'static str, OsString) {
    ("PATH", lab.path_with_refusing_nft(name, &format!(r#"printf '%s\n' "$input" | grep -Eq '{pattern}'"#)))
}

fn findings(lab: &Lab, node: usize) -> String {
    lab.api().get("NodeReport", lab.node(node).name())["status"]["findings"].to_string()
}

fn nothing_waits_for_the_verifier_and_its_complaint_is_quoted(lab: &Lab) {
    let node = lab.node(SLOW_VERIFIER);
    lab.agent(node).wait_for_log("the verifier is asked");
    backend(lab, "early-1", NO_OPTIONS);
    let service = service(lab, "early", 8701).family("IPv4").apply();
    let verdict = Finally(|| drop(lab.write("verdict", "")));
    answers(lab.client(), (node.addresses().v4, 8701), "early-1");
    drop(verdict);
    let condition = service.wait_for_condition("quotes the verifier", |ready| ready.message.contains("R0 !read_ok"));
    assert_mentions(&condition.message, &["verifier rejects"]);
    answers(lab.client(), (node.addresses().v4, 8701), "early-1");
}

fn a_family_fails_alone(lab: &Lab) {
    let node = lab.node(NO_IPV6);
    eventually("the agent reports it", || findings(lab, NO_IPV6).contains("NoIPv6"));
    backend(lab, "half-1", NO_OPTIONS);
    let dual = service(lab, "half", 8702).apply();
    let mut listed = addresses_of(lab.nodes());
    listed.retain(|address| *address != node.addresses().v6);
    eventually("all but that address are listed", || equal(dual.addresses(), listed.clone()));
    assert_mentions(&dual.wait_until_ready().message, &["node3: The kernel forwards no IPv6", "No such file"]);
    listed.into_iter().for_each(|address| drop(answers(lab.outside(), (address, 8702), "half-1")));
    assert_mentions(&lab.moorlb(&["doctor"]).stdout, &["NoIPv6"]);

    dual.delete();
    assert!(!lab.moorlb(&["doctor"]).stdout.contains("NoIPv6"), "no Service has IPv6");
}

fn optional_features_fail_alone(lab: &Lab) {
    let node = lab.node(NO_OPTIONS);
    eventually("the agent reports them", || {
        equal(findings(lab, NO_OPTIONS).matches("MissingKernelFeature").count(), 8)
    });
    assert_mentions(&lab.moorlb(&["doctor"]).stdout, &["no fib for IPv6", "nft_fib_ipv6"]);
    lab.api().apply_value(&json!({
        "apiVersion": "moorlb.io/v1beta1",
        "kind": "AddressPool",
        "metadata": {"name": "lan"},
        "spec": {
            "addresses": ["192.0.2.64", "2001:db8::100"],
            "nodeSelectors": [{"matchLabels": {"kubernetes.io/hostname": node.name()}}],
        },
    }));
    let _pods = ["plain-1", "plain-2"].map(|name| backend(lab, name, NO_OPTIONS));
    let service = service(lab, "plain", 8703).spec(json!({"sessionAffinity": "ClientIP"})).apply();
    for address in service.wait_for_addresses(2) {
        eventually("a client keeps to one pod", || {
            equal(servers(lab.outside(), (address, 8703).into()).map(|all| all.len()), Ok(1))
        });
        eventually("the address answers a ping", || lab.outside().ping(address));
        // Unguarded, the node would look for the address on the LAN, and report it unreachable after three seconds.
        let closed = lab.outside().dial((address, 8704)).timeout(Duration::from_secs(4));
        assert_eq!(closed.fetch_tcp(), Err(Failure::TimedOut));
    }
}
