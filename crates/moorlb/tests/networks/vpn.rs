//! Clients that arrive by a VPN link on node2, which has no pod.

use std::net::SocketAddr;
use std::time::Duration;

use moorlb_lab::{Failure, Lab, Vpn, equal, eventually, json};

use crate::scene::{PORT, Scene, TARGET};

fn under_policy_local(lab: &Lab) -> (Scene<'_>, Vec<SocketAddr>) {
    let scene = Scene::with(lab, |service| service.tcp(PORT, TARGET).udp(PORT, TARGET).local());
    let listed = lab.node(0).addresses().both();
    eventually("only the pod's node is listed", || equal(scene.web.addresses(), listed));
    let addresses = listed.into_iter().chain(scene.vip.wait_for_addresses(2));
    (scene, addresses.map(|address| (address, PORT).into()).collect())
}

#[track_caller]
fn reaches_with_its_own_address(vpn: &Vpn<'_>, targets: &[SocketAddr], pod: &str) {
    for target in targets {
        let dial = vpn.client.dial(*target).timeout(Duration::from_secs(1));
        let expected = Ok::<_, Failure>((pod.to_owned(), vpn.addresses.like(target.ip())));
        eventually(&format!("{target} answers the VPN's client"), || {
            let by_tcp = || dial.tcp().and_then(|connection| connection.echo(5000).map(|()| connection.answer));
            let mut answers = (0..10).flat_map(|_| [by_tcp(), dial.fetch_udp()]);
            answers.try_for_each(|answer| equal(&answer.map(|answer| (answer.server, answer.client)), &expected))
        });
    }
}

pub(crate) fn a_vpn_client_under_policy_local(lab: &Lab) {
    let (scene, targets) = under_policy_local(lab);
    eventually("node2 holds the address, as the pool prefers", || equal(lab.holder(targets[2].ip()).name(), "node2"));
    let vpn = lab.vpn(lab.node(1));
    let node_port = scene.node_ports()[0].port();
    for address in lab.node(0).addresses().both() {
        let control = eventually("the NodePort answers", || vpn.client.fetch_tcp((address, node_port)));
        assert_eq!(control.client, vpn.addresses.like(address));
    }
    reaches_with_its_own_address(&vpn, &targets, "web-1");
    scene.services().iter().for_each(|service| drop(service.wait_until_ready()));
    assert!(lab.moorlb(&["explain", "vip", "-o", "json"]).stdout.contains("vpn0 on node2"));
}

pub(crate) fn a_vpn_client_needs_no_route_back(lab: &Lab) {
    let (scene, vpn) = (Scene::new(lab), lab.vpn(lab.node(1)));
    let port = &lab.node(0).link().port;
    let _filter = lab.filter_frames("away", &format!("iifname {port} th sport {PORT} drop"));
    reaches_with_its_own_address(&vpn, &scene.targets(), "web-1");
    for target in scene.targets() {
        let dial = vpn.client.dial(target);
        assert_eq!(dial.tcp().unwrap().echo(1 << 20), Ok(()), "{target}");
        eventually("fragments pass", || dial.udp()?.echo(4000));
    }
}

pub(crate) fn a_vpn_clients_connections_outlast_a_pod_on_the_gateway(lab: &Lab) {
    let vpn = lab.vpn(lab.node(1));
    let (scene, targets) = under_policy_local(lab);
    reaches_with_its_own_address(&vpn, &targets, "web-1");
    let open: Vec<_> = targets.iter().map(|target| vpn.client.dial(*target).tcp().unwrap()).collect();

    let second = lab.pod("web-2", "web", lab.node(1)).port(TARGET).start();
    reaches_with_its_own_address(&vpn, &targets, "web-2");
    open.iter().for_each(|connection| assert_eq!(connection.echo(5000), Ok(())));
    second.delete();
    reaches_with_its_own_address(&vpn, &targets, "web-1");

    for service in scene.services() {
        service.patch(json!({"spec": {"loadBalancerSourceRanges": ["192.0.2.0/24", "2001:db8::/64"]}}));
    }
    for target in &targets {
        let dial = vpn.client.dial(*target).timeout(Duration::from_millis(500));
        eventually("source ranges apply", || equal(dial.fetch_tcp(), Err(Failure::TimedOut)));
    }
    scene.pod.delete();
    scene.vip.patch(json!({"spec": {"loadBalancerSourceRanges": null}}));
    eventually("without any pod it is refused", || equal(vpn.client.fetch_tcp(targets[2]), Err(Failure::Refused)));
}
