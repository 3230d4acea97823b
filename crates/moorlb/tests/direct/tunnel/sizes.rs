//! Packets that do not fit once they are wrapped.

use super::*;

/// All of ICMP but neighbour discovery.
const NO_ICMP: &str = "meta l4proto icmp drop\nicmpv6 type { 1, 2, 3, 4, 128, 129 } drop";

/// Just fitting and just not, in either family inside either, and then in fragments.
const DATAGRAMS: [usize; 9] = [1340, 1360, 1382, 1402, 1422, 1452, 1472, 3000, 60_000];

/// Every size passes at the first try, so nothing has been learnt from an error.
#[track_caller]
fn every_size_passes(lab: &Lab, targets: &[SocketAddr]) {
    for target in targets {
        let dial = lab.outside().dial(*target).timeout(TIMEOUT);
        assert_eq!(dial.tcp().unwrap().echo(1 << 20), Ok(()), "{target}");
        let (flow, client) = (dial.udp().unwrap(), lab.outside_addresses().like(target.ip()));
        for size in DATAGRAMS {
            assert_eq!(flow.echo(size).map(|answer| answer.client), Ok(client), "{size} bytes to {target}");
        }
    }
}

/// A veth passes on packets that no wire would, unless it is made to cut them first.
fn without_offloads(lab: &Lab) -> Finally<impl FnMut()> {
    let set = |state| lab.nodes().iter().for_each(|node| drop(node.sh(&format!("ethtool --offload eth0 tx {state}"))));
    set("off");
    Finally(move || set("on"))
}

pub(crate) fn every_size_passes_without_icmp(lab: &Lab) {
    let (targets, _pod) = both_kinds(lab);
    let _filter = lab.filter_frames("quiet", NO_ICMP);
    every_size_passes(lab, &targets);
    let _plain = without_offloads(lab);
    every_size_passes(lab, &targets);
}

pub(crate) fn ipv4_passes_between_nodes_that_share_only_ipv6(lab: &Lab) {
    let node = lab.node(2);
    let set = |addresses: &[IpAddr]| {
        let addresses = Vec::from_iter(addresses.iter().map(|ip| json!({"type": "InternalIP", "address": ip})));
        lab.api().patch_status("Node", node.name(), json!({"addresses": addresses}));
    };
    set(&[node.addresses().v6]);
    let _restore = Finally(|| set(&node.addresses().both()));
    let _filter = lab.filter_frames("quiet", &format!("{NO_ICMP}\noifname node3 meta protocol ip udp dport 7475 drop"));
    let pods = pods(lab, "web", &[node]);
    let mut targets = says(&by_tunnel(lab, "web", "nodes").apply(), 5, TUNNEL);
    targets.retain(|target| lab.node(0).addresses().both().contains(&target.ip()));
    reaches(lab, &targets, &pods);
    every_size_passes(lab, &targets);
    let _plain = without_offloads(lab);
    every_size_passes(lab, &targets);
}

pub(crate) fn a_narrow_way_to_the_client_is_learnt(lab: &Lab) {
    let (targets, pod) = both_kinds(lab);
    paths::replies_learn_of_a_narrow_way(lab, &targets, &pod);
}

pub(crate) fn a_network_that_drops_large_packets_or_fragments_is_named(lab: &Lab) {
    let pods = pods(lab, "web", &[lab.node(1)]);
    let web = by_tunnel(lab, "web", "nodes").apply();
    let targets = says(&web, 6, TUNNEL);
    let narrow = lab.filter_frames("narrow", "udp dport 7475 ip length > 1400 drop");
    says(&web, 6, "drops packets of 1500 bytes");
    drop(narrow);

    let _whole = lab.filter_frames("whole", "ip frag-off & 0x3fff != 0 drop");
    says(&web, 6, "drops fragments");
    reaches(lab, &targets, &pods);
    let _plain = without_offloads(lab);
    for target in targets {
        assert_eq!(lab.outside().dial(target).timeout(TIMEOUT).tcp().unwrap().echo(1 << 20), Ok(()), "{target}");
    }
}
