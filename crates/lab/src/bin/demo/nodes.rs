//! A Service on the nodes' addresses, and a second one that wants the same port.

use std::net::SocketAddr;

use moorlb_lab::{Host, Lab, eventually, json};

use crate::{show_moorlb, step};

pub(crate) const PORT: u16 = 9012;
const TARGET_PORT: u16 = 9011;

pub(crate) fn show(lab: &Lab) {
    step(&format!("Creating pods on node1 and node2, and the LoadBalancer Service web: port {PORT} to {TARGET_PORT}"));
    lab.pod("web-1", "web", lab.node(0)).http_port(TARGET_PORT).start();
    lab.pod("web-2", "web", lab.node(1)).http_port(TARGET_PORT).start();
    let web = lab.service("web").tcp(PORT, TARGET_PORT).apply();
    let addresses = web.wait_for_addresses(2 * lab.nodes().len());
    web.wait_until_ready();
    print!("\n$ kubectl get service web\n{}", lab.kubectl(&["get", "service", "web"]).stdout);

    step(&format!("Fetching from every node, as {}. A pod gives its name and whom it saw", lab.client_addresses().v4));
    for address in addresses {
        println!("{}", curl(lab.client(), (address, PORT).into()));
    }

    step(&format!("Creating a second Service that also wants port {PORT}"));
    let rival = lab.service("web-too").app("web").tcp(PORT, TARGET_PORT).apply();
    rival.wait_for_reason("PortConflict");
    show_moorlb(lab, &["status"]);
    show_moorlb(lab, &["explain", "web-too"]);
    rival.delete();
    // In its first minute it would move to a pool that a later step adds.
    web.patch(json!({"metadata": {"annotations": {"moorlb.io/pool": "nodes"}}}));
}

/// The command and its answer on one line, once there is an answer.
pub(crate) fn curl(host: &Host, target: SocketAddr) -> String {
    let url = format!("http://{target}");
    let answer = eventually(&format!("{url} answers"), || {
        let output = host.run(host.command("curl").args(["--silent", "--show-error", "--max-time", "1", &url]));
        if output.success() { Ok(output.stdout) } else { Err(output.stderr) }
    });
    format!("$ curl {url:<30} {}", answer.trim_end())
}
