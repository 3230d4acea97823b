//! One lab with every path in it.
//!
//! node1 and node2 run MoorLB, node3 and node4 run kube-proxy in its two modes, and node5 runs neither. MoorLB's pod is
//! on node2 and kube-proxy's on node5, so that neither product pays for the other's rules. Every node has a CNI's
//! masquerade rule, and so tracks connections.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use moorlb_lab::{Daemon, KubeProxy, Lab, Pod, PodNetwork, Service, ServiceBuilder, Value, equal, json, within};

use super::load::Sink;
use crate::{Options, kube_proxy};

const DIRECT_PORT: u16 = 9012;
const NAT_PORT: u16 = 9013;
const SINK_PORT: u16 = 9014;
const TUNNEL_PORT: u16 = 9015;
const GREETER_PORT: u16 = 9011;
/// kube-proxy's Service has one address behind each of its nodes.
const PROXIED: [Ipv4Addr; 2] = [Ipv4Addr::new(203, 0, 113, 3), Ipv4Addr::new(203, 0, 113, 4)];
/// node1 holds them: the first for `direct`, the second for `nat`.
const POOL: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 240), Ipv4Addr::new(192, 0, 2, 241)];
const SLOW: Duration = Duration::from_secs(900);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Path {
    Limit,
    Direct,
    Nat,
    PoolDirect,
    PoolNat,
    Nftables,
    Iptables,
    Klipper,
    Bare,
    Passing,
    Tunnel,
}

pub(super) struct Route<'a> {
    pub(super) path: Path,
    pub(super) target: SocketAddr,
    pub(super) sink: &'a Sink,
}

pub(super) struct Cluster {
    /// MoorLB's pod, then kube-proxy's.
    pods: [Pod; 2],
    sinks: [Sink; 2],
    proxies: [Daemon; 2],
    paths: &'static [Path],
    lab: Lab,
}

impl Path {
    /// In the order of their numbers.
    pub(super) const ALL: [Self; 11] = [
        Self::Limit,
        Self::Direct,
        Self::Nat,
        Self::PoolDirect,
        Self::PoolNat,
        Self::Nftables,
        Self::Iptables,
        Self::Klipper,
        Self::Bare,
        Self::Passing,
        Self::Tunnel,
    ];
    /// A node that uses the tunnel has routing rules, which make its other paths dearer too.
    pub(super) const WITHOUT_TUNNEL: &[Self] = Self::ALL.split_at(Self::Tunnel as usize).0;

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Limit => "entering at the pod's node (the limit)",
            Self::Direct => "MoorLB direct, node address",
            Self::PoolDirect => "MoorLB direct, pool address",
            Self::PoolNat => "MoorLB nat, pool address",
            Self::Tunnel => "MoorLB tunnel",
            Self::Nat => "MoorLB nat, node address",
            Self::Nftables => "kube-proxy, nftables",
            Self::Iptables => "kube-proxy, iptables",
            Self::Klipper => "klipper-style hop, then iptables",
            Self::Bare => "no Service, by a node without MoorLB",
            Self::Passing => "no Service, by a node with MoorLB",
        }
    }

    pub(super) fn keeps_client(self) -> bool {
        matches!(self, Self::Limit | Self::Direct | Self::PoolDirect | Self::Tunnel | Self::Bare | Self::Passing)
    }
}

impl Cluster {
    pub(super) fn start(options: &Options, network: PodNetwork, paths: &'static [Path]) -> Self {
        let lab = Lab::builder(&options.moorlb).nodes(5).pod_network(network).start();
        lab.start_controller(&[]);
        (0..2).for_each(|node| drop(lab.start_agent(lab.node(node), &[])));
        let pods = [("ours", 1), ("theirs", 4)]
            .map(|(app, node)| lab.pod(app, app, lab.node(node)).port(GREETER_PORT).start());
        let sinks = pods.each_ref().map(|pod| pod.enter(|| Sink::bind(SINK_PORT)).expect("the pod's port is free"));

        let direct = service(&lab, "direct", "ours", DIRECT_PORT).annotate("moorlb.io/pool", "nodes").apply();
        let asking = |mode, port| {
            let service = service(&lab, mode, "ours", port).annotate("moorlb.io/pool", "nodes");
            service.annotate("moorlb.io/forwarding", mode).apply()
        };
        asking("nat", NAT_PORT);
        let pooled = in_a_pool(&lab);
        let tunnel = paths.contains(&Path::Tunnel).then(|| (asking("tunnel", TUNNEL_PORT), "Forwarding is tunnel:"));
        let proxied = proxied(&lab, "proxied", DIRECT_PORT, SINK_PORT);
        klipper(&lab, &proxied);
        let via = |to: IpAddr, node: usize| format!("route add {to} via {}\n", lab.node(node).addresses().v4);
        let routed = [PROXIED[0].into(), PROXIED[1].into(), pods[0].addresses().v4, pods[1].addresses().v4];
        lab.client().ip(&routed.into_iter().zip([2, 3, 1, 4]).map(|(to, node)| via(to, node)).collect::<String>());

        // Otherwise each path would be slowed by what earlier rounds left behind.
        pods.iter().for_each(|pod| pod.sysctl("ipv4/tcp_max_tw_buckets", "0"));
        lab.client().sysctl("ipv4/tcp_max_tw_buckets", "0");
        lab.nodes().iter().for_each(|node| node.sysctl("netfilter/nf_conntrack_tcp_timeout_time_wait", "1"));
        lab.nodes().iter().for_each(|node| node.sysctl("ipv4/conf/all/send_redirects", "0"));
        lab.nodes().iter().for_each(|node| node.sysctl("ipv4/conf/eth0/send_redirects", "0"));

        let proxies = [(2, KubeProxy::Iptables), (3, KubeProxy::Nftables)]
            .map(|(node, mode)| kube_proxy::start(&lab, node, mode));
        for (service, words) in tunnel.into_iter().chain([(direct, "Forwarding is direct:")]) {
            service.wait_for_addresses(2);
            service.wait_for_condition(words, |condition| condition.message.contains(words));
        }
        pooled.iter().for_each(|service| drop(service.wait_until_ready()));
        let cluster = Self { pods, sinks, proxies, paths, lab };
        cluster.settle(9020);
        cluster
    }

    /// Adds Services with four endpoints each. They lead nowhere, and only fill the tables.
    pub(super) fn crowd(&self, count: usize) {
        let lab = &self.lab;
        // They would spend minutes on the steps in between.
        self.proxies.iter().for_each(Daemon::kill);
        lab.api().apply(
            "apiVersion: moorlb.io/v1beta1\nkind: AddressPool\nmetadata: {name: crowd}\n\
             spec: {addresses: [10.200.0.0/16], announce: [{bgp: {}}]}",
        );
        let followers = [lab.controller(), lab.agent(lab.node(0)), lab.agent(lab.node(1))];
        followers.iter().for_each(Daemon::kill);
        std::thread::scope(|scope| {
            for first in 0..8 {
                let objects = (first..count).step_by(8).flat_map(|number| filler(lab, number));
                scope.spawn(|| objects.for_each(|object| drop(lab.api().create(&object))));
            }
        });
        followers.iter().chain(&self.proxies).for_each(Daemon::start);
        for node in &lab.nodes()[..2] {
            within(SLOW, "MoorLB forwards every Service", || {
                std::thread::sleep(Duration::from_secs(2));
                equal(node.sh("nft list set ip moorlb frontends").matches("10.200.").count(), count)
            });
        }
        self.settle(9021);
    }

    /// Runs `work` in the client's namespace while the proxies, which have nothing to do, cannot resynchronise.
    pub(super) fn quietly<T: Send>(&self, work: impl FnOnce(&[Route<'_>]) -> T + Send) -> T {
        let node = |node: usize, port| SocketAddr::new(self.lab.node(node).addresses().v4, port);
        let routes = Path::ALL.map(|path| {
            let (target, pod) = match path {
                Path::Limit => (node(1, DIRECT_PORT), 0),
                Path::Direct => (node(0, DIRECT_PORT), 0),
                Path::Tunnel => (node(0, TUNNEL_PORT), 0),
                Path::Nat => (node(0, NAT_PORT), 0),
                Path::PoolDirect => ((POOL[0], DIRECT_PORT).into(), 0),
                Path::PoolNat => ((POOL[1], DIRECT_PORT).into(), 0),
                Path::Passing => ((self.pods[0].addresses().v4, SINK_PORT).into(), 0),
                Path::Iptables => ((PROXIED[0], DIRECT_PORT).into(), 1),
                Path::Nftables => ((PROXIED[1], DIRECT_PORT).into(), 1),
                Path::Klipper => (node(2, DIRECT_PORT), 1),
                Path::Bare => ((self.pods[1].addresses().v4, SINK_PORT).into(), 1),
            };
            Route { path, target, sink: &self.sinks[pod] }
        });
        self.proxies.iter().for_each(Daemon::pause);
        let result = self.lab.client().enter(|| work(&routes[..self.paths.len()]));
        self.proxies.iter().for_each(Daemon::resume);
        result
    }

    /// Once a Service that is newer than all others answers, so do they.
    fn settle(&self, port: u16) {
        let lab = &self.lab;
        proxied(lab, &format!("proxied-{port}"), port, GREETER_PORT);
        let ours = lab.service(&format!("ours-{port}")).app("ours").family("IPv4").tcp(port, GREETER_PORT);
        ours.annotate("moorlb.io/pool", "nodes").apply();
        for address in PROXIED {
            within(SLOW, "kube-proxy has caught up", || lab.client().fetch_tcp((address, port)));
        }
        within(SLOW, "MoorLB has caught up", || {
            let answer = lab.client().fetch_tcp((lab.node(0).addresses().v4, port));
            equal(answer.map(|answer| answer.client), Ok(lab.client_addresses().v4))
        });
    }
}

fn ipv4(lab: &Lab, name: &str) -> ServiceBuilder {
    lab.service(name).family("IPv4").spec(json!({"allocateLoadBalancerNodePorts": false}))
}

fn service(lab: &Lab, name: &str, app: &str, port: u16) -> ServiceBuilder {
    ipv4(lab, name).app(app).tcp(port, SINK_PORT).udp(port, SINK_PORT)
}

fn in_a_pool(lab: &Lab) -> [Service; 2] {
    let spec = json!({"addresses": POOL, "nodeSelectors": [{"matchLabels": {"kubernetes.io/hostname": "node1"}}]});
    lab.api().apply_value(&json!({
        "apiVersion": "moorlb.io/v1beta1", "kind": "AddressPool", "metadata": {"name": "lan"}, "spec": spec,
    }));
    [("auto", POOL[0]), ("nat", POOL[1])].map(|(mode, address)| {
        let service =
            service(lab, &format!("pool-{mode}"), "ours", DIRECT_PORT).spec(json!({"loadBalancerIP": address}));
        service.annotate("moorlb.io/forwarding", mode).apply()
    })
}

/// A Service as MetalLB would leave it: an address in its status, and kube-proxy forwards.
fn proxied(lab: &Lab, name: &str, port: u16, target: u16) -> Service {
    let service = ipv4(lab, name).app("theirs").tcp(port, target).udp(port, target);
    let service = service.spec(json!({"loadBalancerClass": "example.com/other"})).apply();
    let ingress = PROXIED.map(|ip| json!({"ip": ip, "ipMode": "VIP"}));
    lab.api().patch_status("Service", name, json!({"loadBalancer": {"ingress": ingress}}));
    service
}

/// ServiceLB's path: a hostPort leads into a pod, which translates to the ClusterIP and masquerades.
fn klipper(lab: &Lab, service: &Service) {
    let (node, cluster_ip) = (lab.node(2), service.get()["spec"]["clusterIP"].take());
    let pod = lab.pod("klipper", "klipper", node).start();
    let translate = |from: IpAddr, to: &str| {
        let rule = format!("iptables-legacy -t nat -A PREROUTING -d {from} -p $protocol --dport {DIRECT_PORT}");
        format!("for protocol in tcp udp; do {rule} -j DNAT --to {to}; done")
    };
    node.sh(&translate(node.addresses().v4, &pod.addresses().v4.to_string()));
    pod.sh(&translate(pod.addresses().v4, cluster_ip.as_str().unwrap_or_default()));
    pod.sh("iptables-legacy -t nat -A POSTROUTING -j MASQUERADE");
    for (key, value) in [
        ("ipv4/ip_forward", "1"),
        ("ipv4/conf/all/send_redirects", "0"),
        ("ipv4/conf/eth0/send_redirects", "0"),
        ("netfilter/nf_conntrack_tcp_timeout_time_wait", "1"),
    ] {
        pod.sysctl(key, value);
    }
}

fn filler(lab: &Lab, number: usize) -> [Value; 2] {
    let name = format!("filler-{number}");
    let service = ipv4(lab, &name).tcp(80, 8080).spec(json!({"selector": null})).annotate("moorlb.io/pool", "crowd");
    let service = service.annotate("moorlb.io/health-check", "off");
    let endpoint = |index: usize| {
        let node = lab.node(number >> index & 1);
        json!({"addresses": [node.pod_addresses((100 + number % 35 * 4 + index) as u8).v4], "nodeName": node.name()})
    };
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": name, "namespace": "default", "labels": {"kubernetes.io/service-name": name}},
        "addressType": "IPv4",
        "ports": [{"name": service.object()["spec"]["ports"][0]["name"], "port": 8080}],
        "endpoints": ([0, 1, 2, 3].map(endpoint)),
    });
    [service.object().clone(), slice]
}
