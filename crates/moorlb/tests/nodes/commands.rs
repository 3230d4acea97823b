//! `moorlb status` and `moorlb explain`: what they say is what the packets do.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use moorlb_lab::{Account, Failure, Lab, Output, Value, cases, equal, eventually, json};

use crate::support::*;

#[test]
fn answers_for_operators() {
    start(builder()).run_cases(cases![
        status_is_one_table_and_the_same_as_json,
        explain_says_why_these_addresses_and_how_the_node_port_differs,
        explain_names_each_silent_nodes_cause_and_the_ports_holder,
        the_paths_that_explain_predicts_are_those_that_packets_take,
        explain_names_the_cause_of_a_missing_endpoint,
        explain_names_a_source_range,
        the_probe_says_where_it_fails,
        a_forward_policy_of_drop_is_named_with_a_remedy_that_works,
        explain_says_what_it_cannot_explain,
        colour_reaches_only_a_terminal,
        help_has_examples_and_completions_load,
        logs_can_be_json,
    ]);
}

fn explain(lab: &Lab, args: &[&str]) -> Output {
    lab.moorlb(&[&["explain"], args].concat())
}

/// Waits until `explain` names the problem, and returns its entry.
#[track_caller]
fn problem(lab: &Lab, args: &[&str], reason: &str) -> Value {
    eventually(&format!("explain {args:?} finds {reason}"), || {
        let problems = explain(lab, &[args, &["-o", "json"]].concat()).json()["problems"].take();
        problems.as_array().unwrap().iter().find(|problem| problem["reason"] == reason).cloned().ok_or(problems)
    })
}

fn status_is_one_table_and_the_same_as_json(lab: &Lab) {
    assert_mentions(&lab.moorlb(&["status"]).stdout, &["No Service"]);
    lab.api().apply("{apiVersion: v1, kind: Namespace, metadata: {name: shop}}");
    serving(lab, "site", 9101);
    lab.service("shop/till").tcp(9101, TARGET).apply().wait_for_reason("PortConflict");
    lab.service("inner").tcp(9101, TARGET).spec(json!({"type": "ClusterIP"})).apply();

    let text = lab.moorlb(&["status"]).stdout;
    let lines: Vec<_> = text.lines().collect();
    assert_mentions(lines[0], &["NAMESPACE", "NAME", "ADDRESSES", "PORTS"]);
    assert_mentions(lines[1], &["default site", "192.0.2.11", "9101", "1/1", "Serving"]);
    assert_mentions(lines[2], &["shop till", "<pending>", "PortConflict"]);
    assert_mentions(&text, &["moorlb explain till -n shop"]);
    assert!(!text.contains("inner"), "{text}");

    let rows = lab.moorlb(&["status", "-o", "json"]).json()["services"].take();
    assert_eq!(rows[0]["addresses"], json!(addresses_of(lab.nodes())));
    assert_eq!([&rows[0]["ready"], &rows[1]["ready"], &rows[2]], [&json!(true), &json!(false), &Value::Null]);
    assert_eq!(lab.moorlb(&["status", "-n", "shop", "-o", "json"]).json()["services"], json!([rows[1]]));

    let conflict = explain(lab, &["till", "-n", "shop"]);
    assert_eq!(conflict.code, Some(1));
    assert_mentions(&conflict.stdout, &["shop/till is not ready", "held by Service default/site"]);
}

fn explain_says_why_these_addresses_and_how_the_node_port_differs(lab: &Lab) {
    let (service, _) = serving(lab, "why", 9102);
    let node_port = service.get()["spec"]["ports"][0]["nodePort"].to_string();
    let output = explain(lab, &["why"]);
    assert!(output.success(), "{output:?}");
    let words = ["default/why is ready", "nodes' own addresses", "no AddressPool", "kube-proxy", &node_port];
    assert_mentions(&output.stdout, &words);
}

fn explain_names_each_silent_nodes_cause_and_the_ports_holder(lab: &Lab) {
    let exclude = "node.kubernetes.io/exclude-from-external-load-balancers";
    let (service, _) = serving(lab, "partial", 9103);
    let _excluded = Labelled::new(lab, lab.node(1), exclude, "");
    let _listener = lab.node(2).serve("host", 9103);
    wait_for_nodes(&service, [lab.node(0)]);

    let nodes = explain(lab, &["partial", "-o", "json"]).json()["nodes"].take();
    assert_eq!(nodes[0], json!({"node": "node1", "whyNot": null}));
    assert_mentions(&nodes[1].to_string(), &["node2", exclude]);
    assert_mentions(&nodes[2].to_string(), &["node3", "9103", "process"]);
    assert_mentions(&explain(lab, &["partial"]).stdout, &["answering: node1", "not answering: node2", exclude]);
}

fn the_paths_that_explain_predicts_are_those_that_packets_take(lab: &Lab) {
    let pods = [backend(lab, "traced-1", 0), backend(lab, "traced-2", 1)];
    let services = [
        ("traced", 9104, lab.service("traced").annotate("moorlb.io/forwarding", "nat")),
        ("traced-local", 9105, lab.service("traced-local").annotate("moorlb.io/forwarding", "nat").local()),
        ("traced-auto", 9106, lab.service("traced-auto")),
    ];
    for (name, port, service) in services {
        service.app("traced").tcp(port, TARGET).apply().wait_until_ready();
        for target in everywhere(lab, port) {
            let entry = lab.nodes().iter().find(|node| node.addresses().both().contains(&target.ip())).unwrap();
            eventually(&format!("{name} at {target} does as explain says"), || {
                let paths = explain(lab, &[name, "--node", entry.name(), "-o", "json"]).json()["paths"].take();
                let reaches = paths.as_array().unwrap().iter().flat_map(|path| path["endpoints"].as_array().unwrap());
                let mut predicted = BTreeSet::new();
                for reach in reaches {
                    let pod = pods.iter().find(|pod| reach["pod"] == pod.name()).unwrap();
                    assert_eq!(reach["hops"], u8::from(pod.node().name() != entry.name()), "{reach}");
                    predicted.insert((pod.name().to_owned(), reach["source"] == "client"));
                }
                equal(observe(lab, target), predicted)
            });
        }
    }
}

/// The pods that answer, each with whether it saw the client.
fn observe(lab: &Lab, target: SocketAddr) -> BTreeSet<(String, bool)> {
    let answers = (0..40).map_while(|_| briefly(lab.outside(), target).fetch_tcp().ok());
    answers.map(|answer| (answer.server, answer.client == lab.outside_addresses().like(target.ip()))).collect()
}

fn explain_names_the_cause_of_a_missing_endpoint(lab: &Lab) {
    let service = lab.service("hollow").app("typo").tcp(9107, "http").apply();
    service.wait_for_reason("NoEndpoints");
    assert_mentions(&problem(lab, &["hollow"], "SelectorMatchesNothing").to_string(), &["app=typo"]);
    assert_eq!(explain(lab, &["hollow"]).code, Some(1));

    let pod = lab.pod("hollow-1", "typo", lab.node(0)).named_port("web", TARGET).unready().start();
    assert_mentions(&problem(lab, &["hollow"], "PodsNotReady").to_string(), &["hollow-1"]);
    pod.set_ready(true);
    assert_mentions(&problem(lab, &["hollow"], "UnknownTargetPort").to_string(), &["http", "hollow-1", "web"]);
    assert_eq!(explain(lab, &["hollow"]).code, Some(1));

    lab.service("hollow").app("typo").tcp(9107, "web").apply().wait_until_ready();
    let mended = explain(lab, &["hollow", "-o", "json"]);
    assert_eq!((mended.code, mended.json()["problems"].take()), (Some(0), json!([])));
}

fn explain_names_a_source_range(lab: &Lab) {
    let (service, _) = serving(lab, "gated", 9108);
    service.patch(json!({"spec": {"loadBalancerSourceRanges": ["198.51.100.0/24"]}}));
    assert_mentions(&problem(lab, &["gated"], "SourceRanges").to_string(), &["198.51.100.0/24", "IPv6 is closed"]);
    assert_mentions(&problem(lab, &["gated", "--client", "192.0.2.3"], "ClientBarred").to_string(), &["192.0.2.3"]);
    let admitted = explain(lab, &["gated", "--client", "198.51.100.3", "-o", "json"]);
    assert_eq!(admitted.json()["problems"], json!([]));

    fails(lab.client(), everywhere(lab, 9108)[0], Failure::TimedOut);
    let probed = explain(lab, &["gated", "--probe"]);
    assert_eq!(probed.code, Some(1));
    assert_mentions(&probed.stdout, &["timed out", "fails at the source ranges", "192.0.2.3"]);
}

fn the_probe_says_where_it_fails(lab: &Lab) {
    let (_, pod) = serving(lab, "probed", 9109);
    answers(lab.node(1), everywhere(lab, 9109)[0], "probed-1");
    let probe = || lab.moorlb_on(lab.node(1), &["explain", "probed", "--probe", "-o", "json"]);
    let healthy = probe();
    let outcomes = |kind: &str| -> Vec<Value> {
        healthy.json()["probe"][kind].as_array().unwrap().iter().map(|attempt| attempt["outcome"].clone()).collect()
    };
    assert!(healthy.success(), "{healthy:?}");
    assert_eq!(
        (outcomes("addresses"), outcomes("endpoints")),
        (vec![json!("answered"); 12], vec![json!("answered"); 4])
    );

    // Ready in the API, but its program has died.
    pod.server().stop();
    let broken = probe();
    assert_eq!(broken.code, Some(1));
    let endpoint = format!("{}:{TARGET}", pod.addresses().v4);
    assert_mentions(&broken.json()["probe"]["conclusion"].to_string(), &["fails at the pod", &endpoint]);
}

/// As Docker and ufw leave a machine.
fn a_forward_policy_of_drop_is_named_with_a_remedy_that_works(lab: &Lab) {
    serving(lab, "walled", 9110);
    let (node, target) = (lab.node(0), everywhere(lab, 9110)[0]);
    node.sh("iptables -P FORWARD DROP");
    let theirs = node.sh("iptables -S");
    fails(lab.client(), target, Failure::TimedOut);

    let found = problem(lab, &["walled"], "ForwardPolicyDrop");
    assert_mentions(&found["message"].to_string(), &["node1", "FORWARD"]);
    assert_eq!(node.sh("iptables -S"), theirs, "nobody else's rules are changed");
    let (_, command) = found["remedy"].as_str().unwrap().split_once(": ").unwrap();
    node.sh(command);
    answers(lab.client(), target, "walled-1");

    node.sh("iptables -P FORWARD ACCEPT; iptables -F FORWARD");
    eventually("the finding goes", || {
        equal(explain(lab, &["walled", "-o", "json"]).json()["problems"].take(), json!([]))
    });
}

fn explain_says_what_it_cannot_explain(lab: &Lab) {
    let absent = explain(lab, &["absent"]);
    assert_eq!((absent.code, absent.stderr.lines().count()), (Some(1), 1), "{absent:?}");
    assert_mentions(&absent.stderr, &["absent", "default"]);

    lab.service("internal").tcp(9111, TARGET).spec(json!({"type": "ClusterIP"})).apply();
    lab.service("foreign").tcp(9111, TARGET).spec(json!({"loadBalancerClass": "example.com/other"})).apply();
    for (name, cause) in [("internal", "type is not LoadBalancer"), ("foreign", "example.com/other")] {
        let output = explain(lab, &[name]);
        assert_eq!(output.code, Some(1));
        assert_mentions(&output.stdout, &[cause]);
    }

    lab.controller().stop();
    lab.service("unattended").tcp(9111, TARGET).apply();
    let output = explain(lab, &["unattended"]);
    lab.controller().start();
    assert_eq!(output.code, Some(1));
    assert_mentions(&output.stdout, &["No MoorLB controller"]);
}

fn colour_reaches_only_a_terminal(lab: &Lab) {
    serving(lab, "colourful", 9112);
    let on_a_terminal = |args: &str, no_color: &str| {
        let mut script = lab.client().command("script");
        script.args(["--quiet", "--return", "--command", &format!("\"$MOORLB\" {args}"), "/dev/null"]);
        script.env("MOORLB", lab.binary()).env("KUBECONFIG", lab.admin_kubeconfig());
        let output = lab.client().run(script.env("TERM", "xterm").env("NO_COLOR", no_color));
        assert_mentions(&output.stdout, &["colourful"]);
        output.stdout
    };
    for args in ["status", "explain colourful"] {
        assert!(on_a_terminal(args, "").contains('\x1b'));
        assert!(!on_a_terminal(args, "1").contains('\x1b'));
        assert!(!lab.moorlb(&args.split(' ').collect::<Vec<_>>()).stdout.contains('\x1b'));
    }
}

fn help_has_examples_and_completions_load(lab: &Lab) {
    assert_mentions(&lab.moorlb(&["--help"]).stdout, &["Examples:"]);
    for command in ["status", "explain", "controller", "agent", "run", "cleanup"] {
        assert_mentions(&lab.moorlb(&[command, "--help"]).stdout, &["Examples:", &format!("moorlb {command}")]);
    }
    let script = lab.write("completions.bash", lab.moorlb(&["completions", "bash"]).stdout);
    let complete = r#". "$0"; COMP_WORDS=(moorlb expl); COMP_CWORD=1; _moorlb moorlb expl moorlb; echo "$COMPREPLY""#;
    let output = lab.client().run(lab.client().command("bash").args(["-c", complete]).arg(script));
    assert_eq!(output.stdout, "explain\n", "{output:?}");
}

fn logs_can_be_json(lab: &Lab) {
    lab.controller().stop();
    let mut command = lab.moorlb_command(lab.control(), Account::Controller);
    command.args(["controller", "--log-format", "json"]);
    let controller = lab.control().spawn("json-controller", command);
    serving(lab, "logged", 9113);
    controller.wait_for_log("logged");
    controller.stop();
    lab.controller().start();

    let records: Vec<Value> = controller.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(records.iter().all(|record| record["level"].is_string() && record["timestamp"].is_string()));
    assert!(records.iter().any(|record| record["service"] == "default/logged"), "{records:?}");
}
