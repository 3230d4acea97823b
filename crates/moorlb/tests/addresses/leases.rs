//! DHCP pools, against real servers.

use std::net::IpAddr;
use std::time::Duration;

use moorlb_lab::{DhcpLease, DhcpProgram, DhcpServer, Lab, Service, consistently, equal, eventually, json, load};

use crate::{PORT, TARGET, assert_first_client_is_seen, fetch, pool, try_fetch, wait_for_addresses, wait_for_words};

/// A Service with a lease, and its address.
fn leased(lab: &Lab, name: &str) -> (Service, IpAddr) {
    pool(lab, "lan", json!({"dhcp": {}}));
    let service = lab.service(name).app("web").spec(json!({"ipFamilyPolicy": "PreferDualStack"}));
    let service = service.tcp(PORT, TARGET).udp(PORT, TARGET).apply();
    let address = service.wait_for_addresses(1)[0];
    (service, address)
}

/// dnsmasq rewrites its file in place.
#[track_caller]
fn listed(server: &DhcpServer<'_>, address: IpAddr) -> DhcpLease {
    eventually("the server lists it", || server.lease(address))
}

#[track_caller]
fn wait_for_renewal(server: &DhcpServer<'_>, address: IpAddr) {
    let before = listed(server, address).expires;
    eventually("the lease is renewed", || listed(server, address).expires > before);
}

pub(crate) fn dnsmasq_lists_reserves_and_gets_back_a_lease(lab: &Lab) {
    lists_reserves_and_gets_back_a_lease(lab, DhcpProgram::Dnsmasq, 100);
}

pub(crate) fn kea_lists_reserves_and_gets_back_a_lease(lab: &Lab) {
    lists_reserves_and_gets_back_a_lease(lab, DhcpProgram::Kea, 120);
}

fn lists_reserves_and_gets_back_a_lease(lab: &Lab, program: DhcpProgram, first: u8) {
    let mut server = lab.dhcp_server(program, first, first + 9);
    let name = format!("web{first}");
    lab.pod("web-1", "web", lab.node(0)).port(TARGET).start();
    let (service, address) = leased(lab, &name);
    assert_first_client_is_seen(lab, lab.node(0), address);
    let lease = listed(&server, address);
    assert_eq!(lease.name, format!("{name}-default"));
    wait_for_words(&service, &lease.mac);
    (0..2).for_each(|_| wait_for_renewal(&server, address));

    service.delete();
    eventually("the lease is released", || equal(server.lease(address), None));
    let (service, again) = leased(lab, &name);
    assert_eq!((again, listed(&server, address).mac), (address, lease.mac.clone()));

    let reserved = lab.lan().addresses(first + 15).v4;
    fetch(lab.outside(), address);
    load::during(lab.outside(), &[(address, PORT).into()], || {
        server.start(Some((&lease.mac, reserved)));
        wait_for_addresses(&service, &[reserved]);
        fetch(lab.outside(), reserved);
    });
    wait_for_words(&service, &format!("changed its address from {address}"));
    service.delete();
    eventually("the lease is released", || equal(server.lease(reserved), None));
}

pub(crate) fn a_lease_outlives_its_holder_restarts_and_a_server_that_is_away_or_forgets(lab: &Lab) {
    let mut server = lab.dhcp_server(DhcpProgram::Dnsmasq, 140, 149);
    let _pods = [0, 1].map(|index| lab.pod(&format!("web-{index}"), "web", lab.node(index)).port(TARGET).start());
    let (service, address) = leased(lab, "lasting");
    fetch(lab.outside(), address);
    eventually("it has a standby", || lab.standbys(address).is_array());

    // Neither the API server nor the DHCP server has a part in the failover.
    server.stop();
    let holder = lab.holder(address);
    let cut = lab.cut_off_from_api(&[lab.node(0), lab.node(1)]);
    holder.link().cut();
    lab.agent(holder).kill();
    fetch(lab.outside(), address);
    server.start(None);
    wait_for_renewal(&server, address);
    holder.link().restore();
    lab.agent(holder).start();
    drop(cut);
    eventually("the other node holds it", || lab.holder(address).name() != holder.name());

    let is_steady = || equal(service.addresses(), [address]);
    eventually("both pods answer", || (0..20).try_for_each(|_| try_fetch(lab.outside(), address, PORT).map(drop)));
    load::during(lab.outside(), &[(address, PORT).into()], || {
        server.stop();
        lab.controller().restart();
        lab.nodes().iter().for_each(|node| lab.agent(node).restart());
        wait_for_words(&service, "no DHCP server answers");
        server.forget_leases();
        wait_for_renewal(&server, address);
        service.wait_for_condition("has no warning", |ready| ready.ready && !ready.message.contains("Warning"));
        consistently(Duration::from_secs(1), "it keeps its address", is_steady);
    });
    assert!(!server.log().contains("DHCPRELEASE"), "{}", server.log());
}

pub(crate) fn an_expired_lease_is_given_up_and_regained(lab: &Lab) {
    let mut server = lab.dhcp_server(DhcpProgram::Kea, 160, 169);
    lab.pod("web-1", "web", lab.node(0)).port(TARGET).start();
    let (service, address) = leased(lab, "expiring");
    fetch(lab.outside(), address);
    server.stop();
    assert!(service.wait_for_reason("LeaseExpired").message.contains(&address.to_string()));
    assert_eq!(service.addresses(), Vec::<IpAddr>::new());
    eventually("the address is silent", || try_fetch(lab.outside(), address, PORT).is_err());
    server.start(None);
    wait_for_addresses(&service, &[address]);
    fetch(lab.outside(), address);
}

pub(crate) fn an_address_that_another_host_has_is_declined(lab: &Lab) {
    let server = lab.dhcp_server(DhcpProgram::Kea, 180, 181);
    let _printer = lab.add_host(lab.lan(), "printer", 180);
    assert_eq!(leased(lab, "declining").1, lab.lan().addresses(181).v4);
    assert!(server.log().contains("DHCP4_DECLINE_LEASE"), "{}", server.log());
}
