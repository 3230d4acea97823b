//! The tunnel beside the nodes' own firewalls. The switch checks source addresses, so no path is direct.

use moorlb_lab::{Finally, Iptables, Lab, eventually};

use crate::firewalls::{POD_NETWORK, commands, rule_precedes};
use crate::scene::{Scene, Sees};

fn without_direct_return(lab: &Lab) -> (Scene<'_>, impl Sized) {
    let guard = lab.check_source_addresses(&Vec::from_iter(lab.nodes()));
    (Scene::new(lab), guard)
}

pub(crate) fn ufw_closes_its_port(lab: &Lab) {
    let all = Vec::from_iter(lab.nodes().iter().map(|node| lab.ufw(node)));
    all.iter().for_each(|ufw| drop(ufw.run("ufw route allow from 10.42.0.0/16; ufw route allow from fd00:42::/56")));
    all.iter().for_each(|ufw| drop(ufw.run("ufw route allow from 192.0.2.12; ufw route allow from 2001:db8::1:12")));
    let (scene, _guard) = without_direct_return(lab);
    let remedy = commands(&scene.web, &["node1, node2, node3: UDP/7475 is closed", "`ufw allow 7475/udp`"]);
    scene.works(lab.outside(), Sees::Node);
    all.iter().for_each(|ufw| drop(ufw.run(&remedy)));
    scene.works(lab.outside(), Sees::Client);
}

pub(crate) fn dockers_policy_lets_it_pass(lab: &Lab) {
    let _docker = Vec::from_iter(lab.nodes().iter().map(|node| node.imitate_docker(Iptables::Nft)));
    let (scene, _guard) = without_direct_return(lab);
    rule_precedes(lab.node(0), Iptables::Nft, "FORWARD", None);
    scene.says("Forwarding is tunnel:");
    for target in scene.targets() {
        eventually(&format!("{target} answers"), || scene.try_at(lab.outside(), target, Sees::Client));
    }
    let _pod_network = Vec::from_iter(lab.nodes().iter().map(|node| node.firewall(Iptables::Nft, POD_NETWORK)));
    scene.works(lab.outside(), Sees::Client);
}

/// The probes pass, since they end before that chain.
pub(crate) fn a_forward_chain_that_names_the_links(lab: &Lab) {
    let (scene, _guard) = without_direct_return(lab);
    let node = lab.node(0);
    scene.works(lab.outside(), Sees::Client);
    node.nft(
        "table inet own {\nchain c {\ntype filter hook forward priority 0; policy drop
         iifname eth0 accept\niifname cni0 accept\n}\n}",
    );
    let _restore = Finally(|| drop(node.nft("delete table inet own")));
    scene.says("have it accept what comes in and goes out by moorlb0");
    scene.works(lab.outside(), Sees::Node);
    node.nft("add rule inet own c iifname moorlb0 accept");
    scene.works(lab.outside(), Sees::Client);
}
