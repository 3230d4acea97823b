//! Ranges of ports and localhost, whose rules ask more of nftables than the others do.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use moorlb_lab::{Finally, Lab, equal};

use crate::support::*;

const RANGE: [u16; 3] = [10_000, 14_321, 20_000];

pub(crate) fn a_range_answers_either_way(lab: &Lab) {
    let ranges = "UDP/10000-20000,TCP/10000-20000";
    let service = lab.service("ranged").tcp(8041, TARGET).annotate("moorlb.io/pool", "nodes");
    let service = service.annotate("moorlb.io/port-ranges", ranges).apply();
    for (entry, home) in [(native(lab), guest(lab)), (guest(lab), native(lab))] {
        let pod = lab.pod(&format!("ranged-{}", home.name()), "ranged", home).port(TARGET);
        let pod = RANGE.into_iter().fold(pod, |pod, port| pod.port(port)).start();
        for address in entry.addresses().both() {
            RANGE.into_iter().for_each(|port| sees_the_client(lab, (address, port), &pod));
        }
        pod.delete();
    }
    service.delete();
}

pub(crate) fn localhost_leads_to_another_nodes_pod(lab: &Lab) {
    lab.api().apply(
        "{apiVersion: moorlb.io/v1beta1, kind: AddressPool, metadata: {name: nodes},
          spec: {hostAddresses: [127.0.0.0/8, '::1']}}",
    );
    let _restore = Finally(|| lab.api().delete("AddressPool", "nodes"));
    let (service, pod) = app(lab, "local", 8042, native(lab));
    service.apply();
    for address in [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()] {
        let dial = guest(lab).dial((address, 8042));
        in_time(&format!("{address} answers"), || {
            let servers = [dial.fetch_tcp(), dial.fetch_udp()].map(|answer| answer.map(|answer| answer.server));
            equal(servers, [0; 2].map(|_| Ok(pod.name().to_owned())))
        });
    }
}
