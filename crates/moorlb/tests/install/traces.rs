//! Where MoorLB could leave something behind.

use moorlb_lab::{Lab, Node};

/// Counters, timers and the pods' own links, which come and go, are left out.
const NODE_STATE: &str = r"
    nft --stateless list ruleset
    iptables-legacy --wait -S; ip6tables-legacy --wait -S
    ip -brief address show eth0
    ip -brief link show type vxlan
    { ip -4 route; ip -6 route; } | grep -v 'dev cni0 proto kernel'
    ip -4 rule; ip -6 rule
    ip -4 neighbour show proxy; ip -6 neighbour show proxy; ip neighbour show dev eth0 nud permanent
    ip maddress show eth0
    tc qdisc show dev eth0; tc filter show dev eth0 ingress; tc filter show dev eth0 egress
    ss --no-header --numeric --listening --tcp --udp --packet | awk '{print $1, $5}' | sort
    cd /proc/sys/net && grep . ipv4/ip_* ipv4/conf/all/* ipv4/conf/eth0/* ipv6/conf/eth0/proxy_ndp bridge/*
";

pub(crate) fn on_nodes(lab: &Lab) -> Vec<String> {
    let state = |node: &Node| node.sh(NODE_STATE).lines().map(|line| format!("{}: {line}", node.name())).collect();
    lab.nodes().iter().flat_map::<Vec<_>, _>(state).collect()
}

/// The error lists the lines that are new, then those that have gone.
pub(crate) fn same(before: &[String], now: &[String]) -> Result<(), [Vec<String>; 2]> {
    let only_in = |these: &[String], those: &[String]| these.iter().filter(|l| !those.contains(l)).cloned().collect();
    let difference: [Vec<String>; 2] = [only_in(now, before), only_in(before, now)];
    if difference.iter().all(Vec::is_empty) { Ok(()) } else { Err(difference) }
}

/// MoorLB's objects in the API, but for its CRDs, pools and peers.
pub(crate) fn in_the_api(lab: &Lab) -> Vec<String> {
    let kinds = "DaemonSet Deployment Job Pod Lease Secret ConfigMap ServiceAccount Role RoleBinding ClusterRole \
                 ClusterRoleBinding ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding NodeReport";
    let mut found = Vec::new();
    for kind in kinds.split_whitespace() {
        for object in lab.api().list(kind) {
            let name = object["metadata"]["name"].as_str().unwrap_or_default();
            // `moorlb-run` is the lab's own.
            if kind == "NodeReport" || (name.contains("moorlb") && name != "moorlb-run") {
                found.push(format!("{kind}/{name}"));
            }
        }
    }
    found
}
