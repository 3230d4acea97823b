//! The nodes' other addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use moorlb_lab::{Failure, Finally, Lab, Node, Server, equal, eventually, json, tool};

use crate::{PORT, TARGET, annotate, fetch, ip, pool, try_fetch, wait_for_addresses};

const LOCALHOST: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

pub(crate) fn a_vpns_address_and_localhost_answer_and_one_interface_can_be_the_only_one(lab: &Lab) {
    let (gateway, other) = (lab.node(0), lab.node(1));
    let (vpn, in_the_vpn) = (lab.vpn(gateway), [ip("100.64.0.1"), ip("fd00:64::1")]);
    let pod = lab.pod("web-1", "web", other).port(TARGET).start();
    let service = lab.service("web").tcp(PORT, TARGET).udp(PORT, TARGET).apply();
    let published = service.wait_for_addresses(4);
    fetch(&vpn.client, gateway.addresses().v4);
    assert_eq!(try_fetch(&vpn.client, in_the_vpn[0], PORT), Err(Failure::Refused));

    let localnet = || gateway.sh("sysctl -a 2>/dev/null | grep 'route_localnet = 1' | grep -v moorlb || true");
    let sysctls = localnet();
    pool(lab, "nodes", json!({"hostAddresses": ["100.64.0.0/10", "fd00:64::/64", "127.0.0.0/8", "::1"]}));
    for address in in_the_vpn {
        let seen = || try_fetch(&vpn.client, address, PORT).map(|answer| answer.client);
        eventually("the pod sees the client", || equal(seen(), Ok(vpn.addresses.like(address))));
    }
    for (node, address) in lab.nodes().iter().flat_map(|node| LOCALHOST.map(|address| (node, address))) {
        assert_eq!(fetch(node, address).server, "web-1");
        node.dial((address, PORT)).tcp().unwrap().echo(300_000).unwrap();
        assert_eq!(eventually("UDP answers", || node.fetch_udp((address, PORT))).server, "web-1");
    }
    assert_eq!((service.addresses(), localnet()), (published, sysctls));
    localhost_stays_the_hosts(lab, gateway);
    pod.delete();
    eventually("it is refused without a pod", || equal(try_fetch(gateway, LOCALHOST[0], PORT), Err(Failure::Refused)));
    lab.pod("web-2", "web", gateway).port(TARGET).host_network().start();
    LOCALHOST.into_iter().for_each(|address| assert_eq!(fetch(gateway, address).server, "web-2"));

    let only_the_vpn_answers = || {
        wait_for_addresses(&service, &in_the_vpn);
        in_the_vpn.into_iter().for_each(|address| drop(fetch(&vpn.client, address)));
        for address in [gateway.addresses().v4, other.addresses().v6] {
            eventually("the LAN is refused", || equal(try_fetch(lab.client(), address, PORT), Err(Failure::Refused)));
        }
    };
    annotate(&service, "moorlb.io/addresses", "100.64.0.1, fd00:64::1");
    only_the_vpn_answers();
    annotate(&service, "moorlb.io/addresses", "");
    fetch(lab.client(), gateway.addresses().v4);
    pool(lab, "nodes", json!({"interfaces": ["vpn0"]}));
    only_the_vpn_answers();
    eventually("localhost has no rules", || !gateway.sh("nft list ruleset").contains("localhost_"));
}

/// A process keeps its port there, and no neighbour gets in by that address.
fn localhost_stays_the_hosts(lab: &Lab, node: &Node) {
    let neighbor = lab.add_host(lab.lan(), "neighbor", 4);
    neighbor.sysctl("ipv4/conf/all/route_localnet", "1");
    neighbor.ip(&format!("address delete 127.0.0.1/8 dev lo\nroute add 127.0.0.1 via {}", node.addresses().v4));
    assert_eq!(try_fetch(&neighbor, LOCALHOST[0], PORT), Err(Failure::TimedOut));

    let process = Server::new(node, "process");
    process.listen_tcp((LOCALHOST[0], PORT));
    eventually("the process answers", || equal(fetch(node, LOCALHOST[0]).server, "process"));
    assert_eq!(fetch(lab.client(), node.addresses().v4).server, "web-1");
}

pub(crate) fn keepaliveds_address_answers_wherever_it_is(lab: &Lab) {
    let floating = ip("192.0.2.200");
    let start = |(node, priority): (&Node, u8)| {
        let config = format!(
            "vrrp_instance lab {{\n interface eth0\n virtual_router_id 1\n priority {priority}\n advert_int 0.1\n \
             version 3\n virtual_ipaddress {{\n {floating}/32\n }}\n}}\n"
        );
        let file = lab.write(&format!("keepalived-{priority}"), config);
        let mut command = node.command(tool("keepalived"));
        command.args(["--dont-fork", "--log-console", "--vrrp", "--use-file"]).arg(&file);
        command.arg("--pid").arg(file.with_extension("pid")).arg("--vrrp_pid").arg(file.with_extension("vrrp"));
        node.spawn("keepalived", command)
    };
    let daemons = [(lab.node(0), 200), (lab.node(1), 100)].map(start);
    let _stop = Finally(|| daemons.iter().filter(|daemon| daemon.is_running()).for_each(|daemon| _ = daemon.stop()));
    pool(lab, "nodes", json!({"hostAddresses": ["192.0.2.200/32"]}));
    lab.pod("web-1", "web", lab.node(0)).port(TARGET).start();
    lab.service("web").family("IPv4").tcp(PORT, TARGET).apply().wait_until_ready();
    let has_it = |node: &Node| node.ip("address show dev eth0").contains("192.0.2.200");
    eventually("the first node has it", || has_it(lab.node(0)) && !has_it(lab.node(1)));
    eventually("its report says so", || lab.api().get("NodeReport", "node1")["status"]["addresses"].is_object());
    fetch(lab.outside(), floating);

    let _cut = lab.cut_off_from_api(&[lab.node(0), lab.node(1)]);
    daemons[0].stop();
    eventually("the second node has it", || has_it(lab.node(1)));
    assert_eq!(fetch(lab.outside(), floating).client, lab.outside_addresses().v4);
}

pub(crate) fn a_pool_of_a_nodes_own_address_serves_it(lab: &Lab) {
    let (vps, own) = (lab.node(0), lab.node(0).addresses().v4);
    let _sshd = vps.serve("sshd", 2222);
    eventually("the agent has seen it", || lab.reports_listener(vps, 2222));
    lab.pod("web-1", "web", vps).port(TARGET).start();
    pool(lab, "public", json!({"addresses": [format!("{own}/32")]}));
    let service = |name, port| {
        let builder = lab.service(name).app("web").family("IPv4").tcp(port, TARGET);
        builder.spec(json!({"allocateLoadBalancerNodePorts": false}))
    };
    wait_for_addresses(&service("media", 32_400).udp(51_820, TARGET).apply(), &[own]);
    assert_eq!(eventually("it answers", || try_fetch(lab.outside(), own, 32_400)).client, lab.outside_addresses().v4);
    let datagram = || lab.outside().dial((own, 51_820)).timeout(Duration::from_millis(500)).fetch_udp();
    assert_eq!(eventually("UDP answers", datagram).server, "web-1");
    assert_eq!(try_fetch(lab.outside(), lab.node(1).addresses().v4, 32_400), Err(Failure::Refused));
    for port in [22, 2222] {
        service("greedy", port).apply().wait_for_condition("names the port", |ready| {
            ready.reason == "PortConflict" && ready.message.contains(&format!("TCP/{port} "))
        });
    }
    assert_eq!(try_fetch(lab.outside(), own, 2222).unwrap().server, "sshd");

    // The Node knows nothing of this one.
    vps.ip("address add 192.0.2.201/32 dev eth0");
    let _remove = Finally(|| drop(vps.ip("address delete 192.0.2.201/32 dev eth0")));
    pool(lab, "second", json!({"addresses": ["192.0.2.201"], "autoAssign": false}));
    wait_for_addresses(&service("web", PORT).annotate("moorlb.io/pool", "second").apply(), &[ip("192.0.2.201")]);
    fetch(lab.outside(), ip("192.0.2.201"));
    assert_eq!(try_fetch(lab.outside(), own, PORT), Err(Failure::Refused));
}
