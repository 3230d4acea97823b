//! Ranges of ports and localhost, whose rules ask more of nftables than the others do.

use moorlb_lab::{Finally, Lab};

use crate::support::*;

const RANGE: [u16; 3] = [11_000, 14_321, 20_000];

pub(crate) fn a_range_answers_either_way(lab: &Lab) {
    let ranges = "UDP/11000-20000,TCP/11000-20000";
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
    for socket in ["TCP4:127.0.0.1", "UDP4:127.0.0.1", "TCP6:[::1]", "UDP6:[::1]"] {
        in_time(&format!("{socket} answers"), || {
            let output = guest(lab).try_sh(&format!("echo | socat -t2 - '{socket}:8042'"));
            if output.stdout.starts_with(pod.name()) { Ok(()) } else { Err(output) }
        });
    }
}
