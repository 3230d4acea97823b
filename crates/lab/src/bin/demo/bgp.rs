//! A Service announced by BGP to a real router, which spreads its traffic over the nodes.

use moorlb_lab::bgp::{Software, documented};
use moorlb_lab::{Lab, equal, eventually};

use crate::nodes::{PORT, curl};
use crate::{show_moorlb, step};

pub(crate) fn show(lab: &Lab) {
    step("Starting BIRD on the router, and creating a BGPPeer, a pool announced by BGP and a Service in it");
    let router = Software::Bird.start(lab, lab.router(), &Software::Bird.example("basic"));
    lab.api().apply(&documented("moorlb: basic"));
    let service = lab.service("routed").app("web").tcp(PORT, 9011).annotate("moorlb.io/pool", "routed").apply();
    let address = service.wait_for_addresses(2)[0];
    eventually("every node announces", || equal(router.next_hops(&address.to_string()).len(), lab.nodes().len()));
    eventually("the peer is up", || {
        lab.api().get("BGPPeer", "router")["status"]["conditions"][0]["reason"] == "Established"
    });
    print!("\nrouter$ ip route show {address}\n{}", lab.router().sh(&format!("ip route show {address}")));
    println!("\n{}", curl(lab.outside(), (address, PORT).into()));
    show_moorlb(lab, &["status"]);

    service.delete();
    lab.api().delete("BGPPeer", "router");
    lab.api().delete("AddressPool", "routed");
}
