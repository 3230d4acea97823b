//! When the tunnel is taken, and what is said when it is not.

use moorlb_api::steer::{TunnelGap, TunnelReport};
use moorlb_net::NodeId;
use moorlb_net::health::Verdict;
use moorlb_net::tunnel::Secret;

use super::story::{Story, links};
use crate::mode::Mode;
use crate::model::Forwarding;

fn story(port: &str, pods: &str, tunnel: Verdict) -> Story {
    Story::with_verdicts(port, pods, Verdict::Direct, Some(tunnel))
}

fn asking(forwarding: Forwarding, story: Story) -> Story {
    story.with(|service| service.request.forwarding = forwarding)
}

fn tunnels_probed(story: &Story) -> String {
    let plan = story.plan("a", &links("a"));
    let probed = plan.probes().iter().filter(|(path, ends)| path.is_tunnel() && ends.is_some());
    probed.map(|(path, _)| path.node.as_str()).collect()
}

#[test]
fn auto_takes_and_probes_it_only_where_direct_return_does_not_work() {
    let mixed = story("TCP/80", "abcc", Verdict::Tunnel);
    assert!(mixed.division().starts_with("local a1, direct b1, tunnel c2,"), "{}", mixed.division());
    assert_eq!((tunnels_probed(&mixed), mixed.verdict().0), ("c".into(), Mode::Mixed));
    for direct in &Verdict::OF_DIRECT[1..] {
        let story = Story::with_verdicts("TCP/80", "b", *direct, Some(Verdict::Tunnel));
        assert_eq!((story.division(), story.verdict().0), ("tunnel b1, outside [0], local []".into(), Mode::Tunnel));
    }
    for forwarding in [Forwarding::Direct, Forwarding::Nat] {
        assert_eq!(tunnels_probed(&asking(forwarding, story("TCP/80", "bc", Verdict::Tunnel))), "");
    }
}

#[test]
fn sctp_has_only_the_tunnel() {
    assert!(story("SCTP/9", "ab", Verdict::Tunnel).division().starts_with("local a1, tunnel b1,"));
    assert_eq!(story("SCTP/9", "b", Verdict::Unanswered).verdict().0, Mode::Nat);
}

#[test]
fn each_verdict_but_the_best_means_nat_and_says_why() {
    let causes = ["pods see the client", "drops fragments", "drops packets of", "open UDP/7475"];
    for (verdict, cause) in Verdict::OF_TUNNEL.into_iter().zip(causes) {
        let auto = story("UDP/53", "c", verdict);
        let (mode, _, message) = auto.verdict();
        assert_eq!(mode, if verdict == Verdict::Tunnel { Mode::Tunnel } else { Mode::Nat });
        assert!(message.contains(cause) && message.contains("different subnets"), "{message}");

        let asked = asking(Forwarding::Tunnel, auto);
        assert_eq!(asked.verdict().1, verdict != Verdict::Tunnel);
        assert_eq!(asked.division() == "outside [], local []", verdict != Verdict::Tunnel, "{}", asked.division());
    }
    assert_eq!(story("TCP/80", "c", Verdict::NoFragments).verdict().0, Mode::Tunnel);
}

#[test]
fn what_the_far_node_reports_can_rule_it_out() {
    let gap = |scope: &str| TunnelGap { family: "IPv4".into(), scope: scope.into(), cause: "a firewall".into() };
    let says = |change: &dyn Fn(&mut Option<TunnelReport>)| {
        let mut story = story("TCP/80", "c", Verdict::Tunnel);
        change(&mut story.snapshot.reports.get_mut("c").unwrap().steer.as_mut().unwrap().tunnel);
        (story.division().starts_with("tunnel"), story.verdict().2)
    };
    let refused = [
        (says(&|end| *end = None), "a release without the tunnel"),
        (says(&|end| end.as_mut().unwrap().port = 1), "the same --tunnel-port"),
        (says(&|end| end.as_mut().unwrap().problem = Some("no VXLAN".into())), "c has no tunnel (no VXLAN)"),
        (says(&|end| end.as_mut().unwrap().gaps.push(gap(TunnelGap::LINK))), "on c a firewall"),
    ];
    for ((is_taken, message), cause) in refused {
        assert!(!is_taken && message.contains(cause), "{message}");
    }
    assert!(says(&|end| end.as_mut().unwrap().gaps.push(gap(TunnelGap::HOST_PODS))).0);
}

#[test]
fn a_peer_gets_its_own_key_and_a_dead_one_a_stand_in_from_its_subnet() {
    let mut story = story("TCP/80", "c", Verdict::Tunnel);
    story.unreachable.insert("a".into());
    let peers = |node| story.plan(node, &links(node)).neighbors().tunnel.clone().unwrap().peers;
    let via = |node| peers(node).into_iter().find(|peer| peer.node == NodeId::of("a")).unwrap().replies_via;
    assert_eq!([via("b"), via("c")], [None, Some(NodeId::of("b"))]);
    let secret: &Secret = &story.secret;
    assert_eq!(Vec::from_iter(peers("c").iter().map(|peer| peer.key)), ["a", "b"].map(|name| secret.key_of(name)));
}
