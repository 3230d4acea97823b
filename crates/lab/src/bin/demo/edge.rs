//! The edge on a developer's machine: a new Service appears on localhost by itself.

use std::net::Ipv4Addr;

use moorlb_lab::{Account, Lab};

use crate::nodes::curl;
use crate::step;

pub(crate) fn show(lab: &Lab) {
    step("Starting the edge on a machine outside the cluster, then creating the Service blog on port 80");
    let mut command = lab.moorlb_command(lab.outside(), Account::Admin);
    command.args(["edge", "--port-offset", "8000"]);
    let edge = lab.outside().spawn("edge", command);
    lab.pod("blog-1", "blog", lab.node(2)).http_port(9011).start();
    let blog = lab.service("blog").tcp(80, 9011).apply();
    blog.wait_until_ready();
    let answer = curl(lab.outside(), (Ipv4Addr::LOCALHOST, 8080).into());
    let log = edge.log();
    let table = log.rfind("LISTENING ON").and_then(|start| log[start..].split("\n\n").next());
    println!("\n$ moorlb edge --port-offset 8000\n{}\n\n{answer}", table.unwrap_or_default());
    edge.stop();
    blog.delete();
}
