//! What a floating address answers, and what it does not.

use std::time::Duration;

use moorlb_lab::{Failure, Host, Lab, equal, eventually};

use crate::{PORT, TARGET, cached_mac, served, web_held_by};

/// Counts the packets that reach `host` and match any of the rules, until it is asked for the sum.
fn count<'a>(host: &'a Host, rules: &[&str]) -> impl FnOnce() -> String + 'a {
    let rules: String = rules.iter().map(|rule| format!("{rule} counter name seen\n")).collect();
    host.nft(&format!(
        "table inet watch {{\ncounter seen {{}}\nchain in {{\ntype filter hook prerouting priority raw\n{rules}}}\n}}"
    ));
    move || {
        let counter = host.sh("nft list counter inet watch seen && nft delete table inet watch");
        counter.split_whitespace().skip_while(|word| *word != "packets").nth(1).unwrap_or_default().to_owned()
    }
}

const REDIRECTS_AND_LOOPS: [&str; 2] =
    ["icmp type { redirect, time-exceeded }", "icmpv6 type { nd-redirect, time-exceeded }"];

pub(crate) fn only_declared_ports_and_ping_answer(lab: &Lab) {
    let pod = lab.pod("web-1", "web", lab.node(1)).port(TARGET).start();
    let (_service, addresses) = web_held_by(lab, 100, lab.node(0));
    let kubelets: Vec<_> = lab.nodes().iter().map(|node| node.serve("kubelet", 10250)).collect();
    let strays = [lab.client(), lab.router()].map(|host| count(host, &REDIRECTS_AND_LOOPS));
    for client in [lab.client(), lab.outside(), &pod, lab.node(0), lab.node(1)] {
        served(client, &addresses);
        for address in &addresses {
            eventually(&format!("{address} answers ping from {client:?}"), || client.ping(*address));
            for port in [10250, PORT + 1] {
                assert_eq!(client.fetch_tcp((*address, port)), Err(Failure::Refused), "{client:?} to {address} {port}");
            }
        }
    }
    for address in &addresses {
        eventually("UDP is refused", || equal(lab.client().fetch_udp((*address, 10250)), Err(Failure::Refused)));
    }
    assert!(kubelets.iter().all(|kubelet| kubelet.connections() + kubelet.datagrams() == 0));
    assert_eq!(strays.map(|sum| sum()), ["0", "0"]);
}

pub(crate) fn a_floating_address_is_never_a_nodes_own(lab: &Lab) {
    lab.pod("web-1", "web", lab.node(0)).port(TARGET).start();
    let (_service, addresses) = web_held_by(lab, 101, lab.node(0));
    let (configuration, _server) =
        (lab.node(0).sh("ip address; ip route show table all"), lab.client().serve("lan", PORT));
    for address in addresses {
        assert!(!configuration.contains(&address.to_string()), "{configuration}");
        let answer = lab.node(0).fetch_tcp((lab.client_addresses().like(address), PORT)).expect("the LAN answers");
        assert_eq!(answer.client, lab.node(0).addresses().like(address));
    }
}

pub(crate) fn neighbours_can_confirm_the_address_and_cannot_take_it(lab: &Lab) {
    lab.pod("web-1", "web", lab.node(0)).port(TARGET).start();
    let (_service, addresses) = web_held_by(lab, 102, lab.node(0));
    let mac = lab.node(0).link().mac_text();
    let errors = count(lab.client(), &["icmpv6 type { nd-redirect, destination-unreachable }"]);
    for address in &addresses {
        // In this state the kernel asks by unicast, as it does for every entry in use.
        lab.client().ip(&format!("neighbour replace {address} dev eth0 lladdr {mac} nud probe"));
        let entry = || lab.client().ip(&format!("neighbour show to {address}"));
        moorlb_lab::within(Duration::from_secs(10), "the entry is confirmed", || entry().contains("REACHABLE"));
        assert_eq!(cached_mac(lab.client(), *address), Some(mac.clone()));
    }
    assert_eq!(errors(), "0", "the node's kernel tried to forward a solicitation");

    let newcomer = lab.add_host(lab.lan(), "newcomer", 5);
    newcomer.ip(&format!("address add {}/64 dev eth0", addresses[1]));
    eventually("duplicate address detection fails", || newcomer.ip("address show dev eth0").contains("dadfailed"));
    served(lab.client(), &addresses);
}
