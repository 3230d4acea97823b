//! The paths of nodes whose tunnel is turned off.

use moorlb_net::Links;
use moorlb_net::NodeId;
use moorlb_net::health::Verdict;
use moorlb_net::rules::Neighbors;

use super::planned;
use super::story::{Story, links};
use crate::mode::Mode;
use crate::model::{Assignment, Forwarding};
use crate::node::{NodePlan, Observations};

#[test]
fn nodes_weigh_as_many_as_their_ready_pods() {
    let story = Story::new("TCP/80", "abbB");
    assert_eq!(story.division(), "local a1, direct b2, outside [012], local [0]");
    assert_eq!(story.verdict(), (Mode::Direct, false, "Forwarding is direct: pods see the client's address.".into()));
}

#[test]
fn only_the_unreachable_nodes_share_takes_nat() {
    let story = Story::new("TCP/80", "abcc");
    assert_eq!(story.division(), "local a1, direct b1, nat c2, outside [23], local [0]");
    let (mode, _, message) = story.verdict();
    assert!(mode == Mode::Mixed && message.contains("From a to c: the nodes are on different subnets."), "{message}");
    assert_eq!(Story::new("TCP/80", "ac").division(), "nat 1, outside [01], local [0]");
}

#[test]
fn direct_never_takes_nat_and_says_when_it_falls_short() {
    let direct = |pods| Story::new("TCP/80", pods).with(|service| service.request.forwarding = Forwarding::Direct);
    assert_eq!(direct("abc").division(), "local a1, direct b1, outside [0], local []");
    assert_eq!(direct("c").division(), "outside [], local []");
    assert_eq!([direct("ab"), direct("abc")].map(|story| story.verdict().1), [false, true]);
}

#[test]
fn nat_hands_over_only_the_udp_flows_that_it_finds() {
    let nat = |port| Story::new(port, "ab").with(|service| service.request.forwarding = Forwarding::Nat);
    assert_eq!(nat("TCP/80").division(), "nat 1, outside [01], local []");
    assert_eq!(nat("UDP/53").division(), "nat 1, direct b0, outside [01], local []");
    assert_eq!(nat("TCP/80").verdict().0, Mode::Nat);
}

#[test]
fn policy_local_spans_nodes_only_behind_a_pool_address() {
    let local = || Story::new("TCP/80", "abc").with(|service| service.local_policy = true);
    assert_eq!(local().division(), "local a1, outside [0], local []");
    assert_eq!(local().verdict().0, Mode::Local);
    let floating = local().with(|service| {
        let (addresses, ports) = (vec![[192, 0, 2, 80].into()], service.wanted_ports());
        service.status.assignment = Some(Assignment { addresses, ports, l2: true, ..Assignment::default() });
    });
    assert_eq!(floating.division(), "local a1, direct b1, outside [0], local []");
}

#[test]
fn under_policy_local_a_node_without_pods_routes_on_only_what_is_anothers() {
    let onward = |pods, node| {
        let story = Story::new("TCP/80", pods).with(|service| service.local_policy = true);
        story.plan(node, &links(node)).rules().values().next().unwrap().onward.len()
    };
    // The Service has the address of `a`.
    assert_eq!([onward("a", "b"), onward("ab", "b"), onward("", "b"), onward("b", "a")], [1, 0, 0, 0]);
}

#[test]
fn without_an_egress_hook_udp_on_the_nodes_own_address_takes_nat() {
    let hookless = |port| Story { without_egress_hook: [2].into(), ..Story::new(port, "ab") };
    assert_eq!(hookless("UDP/53").division(), "nat 1, outside [01], local [0]");
    assert_eq!(hookless("TCP/80").division(), "local a1, direct b1, outside [01], local [0]");
}

#[test]
fn a_draining_pod_gets_no_new_flows_but_can_still_be_handed_one() {
    assert_eq!(Story::new("TCP/80", "Ab").division(), "direct b1, outside [1], local [0]");
    assert_eq!(Story::new("UDP/53", "aB").division(), "local a1, direct b0, outside [0], local []");
    assert_eq!(Story::new("TCP/80", "B").division(), "direct b1, outside [0], local []");
}

#[test]
fn an_unreachable_node_is_left_out_unless_all_are() {
    let unreachable = |pods| Story { unreachable: ["b".to_owned()].into(), ..Story::new("TCP/80", pods) };
    assert_eq!(unreachable("ab").division(), "local a1, outside [0], local []");
    assert_eq!(unreachable("b").division(), "nat 1, outside [0], local []");
}

#[test]
fn a_node_without_ebpf_leaves_all_to_the_deliver_stage() {
    let plan = Story::new("TCP/80", "ab").plan("a", &Links::default());
    assert_eq!(**plan.neighbors(), Neighbors { node: NodeId::of("a"), ..Neighbors::default() });
    let [group] = &plan.rules().values().next().unwrap().groups[..] else { panic!("not one group") };
    assert!(group.spread.is_none() && group.outside == group.inside && group.local.is_empty());
}

fn probed(plan: &NodePlan) -> String {
    plan.probes().iter().filter(|(_, ends)| ends.is_some()).map(|(path, _)| path.node.as_str()).collect()
}

#[test]
fn only_a_path_that_a_service_may_take_is_probed() {
    let from_a = |story: Story| probed(&story.plan("a", &links("a")));
    let web = |pods| Story::new("TCP/80", pods);
    let in_pool = |l2, bgp| {
        web("b").with(|service| {
            let (addresses, ports) = (vec![[192, 0, 2, 80].into()], service.wanted_ports());
            service.status.assignment = Some(Assignment { addresses, ports, l2, bgp, ..Assignment::default() });
        })
    };
    for needing in [web("b"), web("abc"), web("B"), in_pool(true, false), in_pool(false, false)] {
        assert_eq!(from_a(needing), "b");
    }
    let content = [
        web(""),
        web("a"),
        web("c"),
        Story::new("SCTP/9", "b"),
        web("b").with(|service| service.request.forwarding = Forwarding::Nat),
        web("b").with(|service| service.local_policy = true),
        web("b").with(|service| service.request.node_selector = Some("zone=far".parse().unwrap())),
        // It has no router to announce to.
        in_pool(false, true),
    ];
    for (number, story) in content.into_iter().enumerate() {
        assert_eq!(from_a(story), "", "{number}");
    }
}

#[test]
fn only_a_working_path_is_remembered_when_nothing_needs_it() {
    let path = Story::new("TCP/80", "b").plan("a", &links("a")).probes().keys().next().unwrap().clone();
    for verdict in Verdict::OF_DIRECT {
        let verdicts = [(path.clone(), verdict)].into();
        let observations = Observations { links: links("a"), verdicts, ..Observations::default() };
        let plan = planned(&Story::new("TCP/80", "a").snapshot, "a", &observations);
        assert_eq!(plan.probes().get(&path), (verdict == Verdict::Direct).then_some(&None));
    }
}

#[test]
fn each_verdict_but_the_best_leads_one_path_down_and_says_why() {
    let causes = ["pods see the client", "tracks connections", "a firewall", "foreign source", "go unanswered"];
    for (verdict, cause) in Verdict::OF_DIRECT.into_iter().zip(causes) {
        let auto = Story::judged("TCP/80", "b", verdict);
        let path = if verdict == Verdict::Direct { "direct b1" } else { "nat 1" };
        assert_eq!(auto.division(), format!("{path}, outside [0], local []"));
        assert!(auto.verdict().2.contains(cause), "{:?}", auto.verdict());
        assert_eq!(auto.plan("a", &links("a")).neighbors().broken.is_empty(), verdict.carries_handshakes());

        let direct = auto.with(|service| service.request.forwarding = Forwarding::Direct);
        assert_eq!(direct.verdict().1, !verdict.carries_handshakes());
        assert!(direct.verdict().2.contains(cause));
    }
}

#[test]
fn two_nodes_with_one_mac_are_told_so() {
    let mut story = Story::new("TCP/80", "b");
    let report = story.snapshot.reports.get_mut("b").unwrap();
    report.steer.as_mut().unwrap().links[0].mac = links("a").0[0].mac.unwrap().to_string();
    assert!(story.verdict().2.contains("From a to b: the nodes have the same MAC address; give each its own."));
}
