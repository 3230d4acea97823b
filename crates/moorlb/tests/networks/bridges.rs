//! Nodes whose addresses are on a Linux bridge, as on Proxmox and libvirt hosts. node1 and node2 have one, `vmbr0`.

use moorlb_lab::{Lab, equal, eventually, json};

use crate::scene::{PORT, Scene, Sees, TARGET};

fn ask_for(scene: &Scene, forwarding: &str) {
    for service in scene.services() {
        service.patch(json!({"metadata": {"annotations": {"moorlb.io/forwarding": forwarding}}}));
    }
    scene.says(&format!("Forwarding is {forwarding}"));
}

pub(crate) fn routed_pods_are_reached_by_every_path(lab: &Lab) {
    let mut scene = Scene::new(lab);
    scene.pod.delete();
    scene.pod = lab.pod("web-2", "web", lab.node(0)).routed().port(TARGET).start();
    scene.says("Forwarding is direct:");
    for (forwarding, sees) in [("direct", Sees::Client), ("tunnel", Sees::Client), ("nat", Sees::Node)] {
        ask_for(&scene, forwarding);
        for client in [lab.client(), lab.outside()] {
            let at_home = lab.node(0).addresses().both().map(|address| ((address, PORT).into(), Sees::Client));
            for (target, sees) in scene.targets().into_iter().map(|target| (target, sees)).chain(at_home) {
                eventually(&format!("{target} works by {forwarding}"), || scene.try_at(client, target, sees));
                let flow = client.dial(target).udp().unwrap();
                eventually(&format!("fragments cross {target} by {forwarding}"), || flow.echo(4000));
            }
        }
        scene.services().iter().for_each(|service| drop(service.wait_until_ready()));
    }
}

/// The guest is behind node1's bridge, and the addresses are node2's. The pod is on node1, which would gladly serve.
pub(crate) fn a_guests_frames_for_other_machines_pass_untouched(lab: &Lab) {
    let scene = Scene::new(lab);
    let (guest, _unplug) = lab.bridged_guest(lab.node(0), 4);
    eventually("node2 holds the addresses", || {
        scene.targets()[2..].iter().try_for_each(|target| equal(lab.holder(target.ip()).name(), "node2"))
    });
    ask_for(&scene, "nat");
    for target in scene.targets() {
        eventually(&format!("node2 forwards {target}"), || scene.try_at(&guest, target, Sees::Node));
    }
    let _filter = lab.filter_frames("away", &format!("oifname node2 th dport {PORT} drop"));
    for forwarding in ["direct", "tunnel"] {
        ask_for(&scene, forwarding);
        for target in scene.targets() {
            let dial = guest.dial(target).timeout(std::time::Duration::from_millis(300));
            assert!(dial.fetch_tcp().is_err() && dial.fetch_udp().is_err(), "node1 has captured {target}");
        }
        for address in lab.node(0).addresses().both() {
            eventually("its own host serves it", || scene.try_at(&guest, (address, PORT).into(), Sees::Client));
        }
    }
}
