//! SCTP between real sockets. Both ends are namespaces of the guest, since the machine's kernel may have none.

use std::net::{IpAddr, SocketAddr};

use moorlb_lab::{Lab, Output, json};

use crate::support::*;

const PORT: u16 = 8301;

pub(crate) fn an_association_carries_data_or_is_refused(lab: &Lab) {
    let (node, client, pod) = (guest(lab), lab.lan().addresses(4), guest(lab).pod_addresses(250));
    node.sh(&format!(
        "ip netns add client
         ip link set spare netns client
         ip -n client address add {}/24 dev spare
         ip -n client address add {}/64 dev spare nodad
         ip -n client link set spare up
         ip netns add pod
         ip link add to-pod up type veth peer name eth0 netns pod
         ip address add fe80::1/64 dev to-pod nodad
         ip -n pod address add {2} dev eth0
         ip -n pod address add {3} dev eth0 nodad
         ip -n pod link set eth0 up
         ip -n pod route add default via {4} dev eth0 onlink
         ip -n pod route add default via fe80::1 dev eth0
         ip route add {2} dev to-pod
         ip route add {3} dev to-pod",
        client.v4,
        client.v6,
        pod.v4,
        pod.v6,
        node.pod_addresses(1).v4
    ));
    let mut server = node.command("ip");
    server.args([
        "netns",
        "exec",
        "pod",
        "socat",
        &format!("SCTP6-LISTEN:{TARGET},fork"),
        "SYSTEM:printf %-99s hello-$SOCAT_PEERADDR; sleep 5",
    ]);
    node.spawn("sctp", server);

    let apply = |name, pool| {
        let service = lab.service(name).sctp(PORT, TARGET).spec(json!({"selector": null}));
        service.annotate("moorlb.io/pool", pool).apply()
    };
    let addresses =
        [published(&apply("sctp-nodes", "nodes"), 4), published(&apply("sctp-floating", "lan"), 2)].concat();
    let expect = |address: IpAddr, words: &[&str]| {
        in_time(&format!("SCTP to {address} ends with {words:?}"), || {
            let output = call(lab, address);
            if words.iter().any(|word| output.stdout.contains(word)) { Ok(()) } else { Err(output) }
        });
    };
    // The second is how Linux reports ICMP "protocol unreachable".
    addresses.iter().for_each(|address| expect(*address, &["Connection refused", "Protocol not available"]));

    for name in ["sctp-nodes", "sctp-floating"] {
        for (family, address) in [("IPv4", pod.v4), ("IPv6", pod.v6)] {
            lab.api().create(&json!({
                "apiVersion": "discovery.k8s.io/v1",
                "kind": "EndpointSlice",
                "metadata": {
                    "name": format!("{name}-{}", family.to_lowercase()),
                    "labels": {"kubernetes.io/service-name": name},
                },
                "addressType": family,
                "ports": [{"name": format!("sctp-{PORT}"), "protocol": "SCTP", "port": TARGET}],
                "endpoints": [{"addresses": [address], "nodeName": node.name()}],
            }));
        }
    }
    // Half of them lead through the tunnel. socat writes every group of an address in full.
    for address in addresses {
        expect(
            address,
            &[if address.is_ipv4() { ":ffff:c000:0204]" } else { "2001:0db8:0000:0000:0000:0000:0001:0004" }],
        );
    }
}

fn call(lab: &Lab, address: IpAddr) -> Output {
    let (family, target) = (if address.is_ipv4() { 4 } else { 6 }, SocketAddr::from((address, PORT)));
    let socket = format!("SCTP{family}-CONNECT:{target},connect-timeout=5,readbytes=99");
    guest(lab).try_sh(&format!("ip netns exec client socat -T5 -u '{socket}' -"))
}
