//! Who holds an address while nodes are without the API server.

use std::fs;
use std::net::IpAddr;
use std::time::Duration;

use moorlb_lab::{Finally, Lab, Node, consistently, equal, eventually, json, within};

use crate::{PORT, PROMPTLY, TARGET, served, tenure, web_held_by, wire};

/// For what waits on a Lease, which lasts 25 s, or on a connection that has backed off for as long.
const LEASE_DEADLINE: Duration = Duration::from_secs(120);

/// Whether exactly one node answers for each address on the wire, and it is not `old`.
fn have_left(lab: &Lab, addresses: &[IpAddr], old: &Node) -> Result<(), String> {
    for address in addresses {
        let macs = wire::answers(lab.client(), *address);
        if macs.len() != 1 || macs.contains(&old.link().mac_text()) {
            return Err(format!("{macs:?} answer for {address}"));
        }
    }
    Ok(())
}

fn wait_for_leases(lab: &Lab) {
    within(LEASE_DEADLINE, "every agent has its Lease", || lab.nodes().iter().all(|node| lab.has_lease(node)));
}

pub(crate) fn a_holder_that_alone_loses_the_api_is_replaced(lab: &Lab) {
    let holder = lab.node(0);
    let old = lab.pod("old", "web", lab.node(1)).port(TARGET).start();
    let (_service, addresses) = web_held_by(lab, 130, holder);

    // A restart spares the next case the wait for connections that have backed off.
    let _recover = Finally(|| {
        lab.agent(holder).restart();
        wait_for_leases(lab);
    });
    let _outage = lab.cut_off_from_api(&[holder]);
    lab.pod("new", "web", lab.node(2)).port(TARGET).start();
    old.delete();

    within(LEASE_DEADLINE, "another node takes over", || have_left(lab, &addresses, holder));
    for address in addresses {
        let dial = lab.outside().dial((address, PORT)).timeout(Duration::from_millis(500));
        eventually("30 connections in a row reach the new pod", || {
            (0..30).try_for_each(|_| equal(dial.fetch_tcp().map(|answer| answer.server), Ok("new".to_owned())))
        });
    }
}

pub(crate) fn nothing_moves_when_all_nodes_lose_the_api_and_regain_it(lab: &Lab) {
    let holder = lab.node(0);
    lab.pod("web-1", "web", lab.node(2)).port(TARGET).start();
    let (_service, addresses) = web_held_by(lab, 131, holder);
    let before = tenure(lab, &addresses);
    let assert_stays = || {
        for address in &addresses {
            let mut others = wire::answers(lab.client(), *address);
            others.remove(&holder.link().mac_text());
            assert!(others.is_empty(), "{others:?} answer for {address}");
            let dial = lab.outside().dial((*address, PORT)).timeout(PROMPTLY);
            assert_eq!(dial.fetch_tcp().map(drop), Ok(()), "{address}");
        }
    };
    let leases = || {
        assert_stays();
        lab.nodes().iter().filter(|node| lab.has_lease(node)).count()
    };

    let _recover = Finally(|| wait_for_leases(lab));
    let outage = lab.cut_off_from_api(&lab.nodes().iter().collect::<Vec<_>>());
    within(LEASE_DEADLINE, "every Lease expires", || equal(leases(), 0));
    consistently(Duration::from_secs(8), "no Lease returns", || equal(leases(), 0));
    drop(outage);
    within(LEASE_DEADLINE, "every Lease returns", || equal(leases(), lab.nodes().len()));

    // An agent that serves a later Service has caught up with the API server.
    lab.service("later").app("web").annotate("moorlb.io/pool", "nodes").tcp(PORT + 1, TARGET).apply();
    for node in lab.nodes() {
        within(LEASE_DEADLINE, &format!("{} catches up", node.name()), || {
            assert_stays();
            lab.client().fetch_tcp((node.addresses().v4, PORT + 1))
        });
    }
    consistently(Duration::from_secs(2), "the address has never moved", || {
        assert_stays();
        equal(tenure(lab, &addresses), before.clone())
    });
}

pub(crate) fn a_holder_that_cannot_load_its_rules_hands_over_without_the_api(lab: &Lab) {
    let holder = lab.node(0);
    let flag = lab.dir().join("nft-is-broken");
    let mut command = lab.agent_command(holder);
    command.env("PATH", lab.path_with_refusing_nft("breakable", &format!("[ -e {} ]", flag.display())));
    let usual = lab.agent(holder);
    usual.stop();
    let breakable = holder.spawn("breakable-moorlb", command);
    let _restore = Finally(|| {
        breakable.stop();
        usual.start();
    });

    lab.pod("web-1", "web", lab.node(2)).port(TARGET).start();
    let (service, addresses) = web_held_by(lab, 132, holder);
    // Under nat the holder cannot forward without its rules.
    service.patch(json!({"metadata": {"annotations": {"moorlb.io/forwarding": "nat"}}}));
    for address in &addresses {
        eventually("the holder masquerades", || {
            let source = lab.client().fetch_tcp((*address, PORT)).map(|answer| answer.client);
            equal(source, Ok(holder.addresses().like(*address)))
        });
    }

    lab.stop_api();
    let _api = Finally(|| lab.start_api());
    fs::write(&flag, "").expect("the lab's directory is writable");
    holder.nft("delete table ip moorlb\ndelete table ip6 moorlb");
    eventually("another node takes over", || have_left(lab, &addresses, holder));
    served(lab.client(), &addresses);
    served(lab.outside(), &addresses);
}
