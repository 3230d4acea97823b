//! What stays for the whole run: the cluster, its surroundings, and the Services whose traffic is watched.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};

use super::budget::Entry;
use super::faults::{NODES, SERVERS};
use super::{HOST_PORT, Options, POD_PORT, churn};
use crate::bgp::{Router, Software, documented};
use crate::{API_ADDRESSES, Account, Daemon, DhcpProgram, DhcpServer, Host, Lab, Must, Pod, Server, Service, json};

const EDGE: u8 = 4;
const EDGE_OFFSET: u16 = 8000;
const FLOATING_PORT: u16 = 81;
const NODES_PORT: u16 = 9012;

pub(super) struct Scene {
    _host_processes: Vec<Server>,
    pub(super) router: Mutex<Router>,
    /// It serves all the time, whatever its readiness.
    pub(super) wavering: Pod,
    pub(super) lab: Lab,
    pub(super) controllers: [Daemon; 2],
    /// Each with its port, for TCP and UDP.
    pub(super) open: Vec<(Service, u16)>,
    /// These admit only the LAN client.
    pub(super) guarded: Vec<(Service, u16)>,
    /// Addresses that are no Service's.
    others: Vec<Stream>,
    /// Odd while etcd is being restored.
    pub(super) restores: AtomicU32,
    began: Instant,
}

/// An address to which requests go all the time.
#[derive(Clone)]
pub(super) struct Stream {
    pub(super) name: String,
    pub(super) entry: Entry,
    pub(super) target: SocketAddr,
}

impl Scene {
    pub(super) fn set(options: &Options) -> Self {
        let mut lab = Lab::builder(options.upgrade_from.as_ref().unwrap_or(&options.moorlb)).nodes(NODES as u8).start();
        // Like a DaemonSet's image: whatever starts after the link has changed is the new program.
        let link = lab.dir().join("moorlb");
        std::os::unix::fs::symlink(&lab.moorlb, &link).must("link the program");
        lab.moorlb = link;
        let host_processes: Vec<_> = lab.nodes().iter().map(|node| Server::new(node, "host")).collect();
        host_processes.iter().for_each(|server| server.listen_tcp((Ipv6Addr::UNSPECIFIED, HOST_PORT)));
        lab.start_moorlb();
        let controllers = [lab.controller(), lab.start_controller(&[])];
        let router = Software::Bird.start(&lab, lab.router(), &Software::Bird.example("basic")).into();
        lab.api().apply_value(&churn::pool("lan", 0));
        lab.api().apply(&documented("moorlb: basic"));
        lab.api().patch("AddressPool", "routed", json!({"spec": {"autoAssign": false}}));
        let pod = |name: &str, app, node| lab.pod(name, app, lab.node(node)).port(POD_PORT).start();
        for (name, app, node) in [("steady-1", "steady", 0), ("steady-2", "steady", 1), ("web", "web", 0)] {
            pod(name, app, node);
        }
        let wavering = pod("wavering", "steady", 2);
        let service = |name, port| steady(&lab, name, port);
        let on_nodes = |name, port| service(name, port).annotate("moorlb.io/pool", "nodes");
        let lan_client = lab.client_addresses().both().map(ipnet::IpNet::from);
        let ranges = || json!({"loadBalancerSourceRanges": lan_client});
        on_nodes("greedy", HOST_PORT).apply();
        let open = vec![
            (service("floating", FLOATING_PORT).apply(), FLOATING_PORT),
            (service("local", 80).local().apply(), 80),
            (service("translated", 80).annotate("moorlb.io/forwarding", "nat").apply(), 80),
            (service("routed", 80).annotate("moorlb.io/pool", "routed").apply(), 80),
            (on_nodes("on-nodes", NODES_PORT).apply(), NODES_PORT),
        ];
        let guarded = vec![
            (service("guarded", 80).spec(ranges()).apply(), 80),
            (on_nodes("guarded-on-nodes", 9013).spec(ranges()).apply(), 9013),
        ];
        let (others, restores, began) = (Vec::new(), 0.into(), Instant::now());
        Self {
            _host_processes: host_processes,
            router,
            wavering,
            lab,
            controllers,
            open,
            guarded,
            others,
            restores,
            began,
        }
    }

    /// The first step of an upgrade, which restarts nothing.
    pub(super) fn install(&self, moorlb: &Path) {
        let lab = &self.lab;
        std::fs::remove_file(lab.binary()).must("unlink the program");
        std::os::unix::fs::symlink(moorlb.canonicalize().must("find the program"), lab.binary())
            .must("link the program");
        lab.api().apply(&lab.moorlb(&["manifests", "--crds"]).stdout_or_panic("`moorlb manifests --crds`"));
    }

    /// What an earlier release has no part in.
    pub(super) fn add_what_is_new(&mut self, options: &Options) {
        let lab = &self.lab;
        lab.api().apply(
            "{apiVersion: moorlb.io/v1beta1, kind: AddressPool, metadata: {name: leased},
              spec: {dhcp: {}, autoAssign: false}}",
        );
        let leased = steady(lab, "leased", 80).annotate("moorlb.io/pool", "leased").family("IPv4");
        let tunnelled = steady(lab, "tunnelled", 80).annotate("moorlb.io/forwarding", "tunnel");
        self.open.extend([leased, tunnelled].map(|service| (service.apply(), 80)));

        let (host, address) = (lab.add_host(lab.lan(), "edge", EDGE), lab.lan().addresses(EDGE).v4);
        let mut edge = lab.moorlb_command(&host, Account::Admin);
        edge.args(["edge", &format!("--listen={address}"), &format!("--port-offset={EDGE_OFFSET}")]);
        let target = (address, FLOATING_PORT + EDGE_OFFSET).into();
        host.spawn("edge", edge).wait_until("forwards", || lab.client().fetch_tcp(target).is_ok());
        self.others.push(Stream { name: "edge".into(), entry: Entry::Holder, target });

        if options.api_servers {
            let servers = &lab.nodes()[..SERVERS];
            servers.iter().for_each(|node| drop(lab.start_api_server(node, &[])));
            servers.iter().for_each(|node| node.wait_for_api_server());
            servers.iter().for_each(|node| drop(lab.start_control_plane(node, &[])));
            for address in API_ADDRESSES.both() {
                lab.only_one_has(&Vec::from_iter(servers), address);
                self.others.push(Stream { name: "API".into(), entry: Entry::Server, target: (address, 6443).into() });
            }
        }
    }

    pub(super) fn lease(&self) -> DhcpServer<'_> {
        self.lab.dhcp_server(DhcpProgram::Dnsmasq, 150, 160)
    }

    pub(super) fn has_servers(&self) -> bool {
        self.others.iter().any(|stream| stream.entry == Entry::Server)
    }

    pub(super) fn streams(&self) -> Vec<Stream> {
        let of_services = self.open.iter().flat_map(|(service, port)| {
            let name = crate::api::text(&service.get()["metadata"]["name"]).to_owned();
            let stream = move |ip| Stream { name: name.clone(), entry: self.entry(ip), target: (ip, *port).into() };
            service.addresses().into_iter().map(stream)
        });
        of_services.chain(self.others.iter().cloned()).collect()
    }

    /// For a Service's address.
    pub(super) fn entry(&self, address: IpAddr) -> Entry {
        let lan = self.lab.lan();
        match self.lab.nodes().iter().position(|node| node.addresses().both().contains(&address)) {
            Some(node) => Entry::Node(node),
            None if lan.contains(address) => Entry::Holder,
            None => Entry::Router,
        }
    }

    pub(super) fn client(&self, entry: Entry) -> &Host {
        if entry == Entry::Router { self.lab.outside() } else { self.lab.client() }
    }

    pub(super) fn now(&self) -> Duration {
        self.began.elapsed()
    }

    pub(super) fn say(&self, what: &str) {
        println!("{:7.1} s  {what}", self.now().as_secs_f64());
    }

    /// Of the agent and the controller that are never killed, so that a leak would show.
    pub(super) fn footprint(&self) -> String {
        let of = |daemon: &Daemon| {
            assert!(daemon.is_running(), "{} has exited:\n{}", daemon.name(), daemon.log_tail(20));
            let descriptors = std::fs::read_dir(format!("/proc/{}/fd", daemon.pid())).map_or(0, Iterator::count);
            format!("{} KiB, {descriptors} descriptors", daemon.rss_kib())
        };
        format!("footprint: agent {}; controller {}", of(&self.lab.agent(self.lab.node(0))), of(&self.controllers[0]))
    }
}

fn steady(lab: &Lab, name: &str, port: u16) -> crate::ServiceBuilder {
    lab.service(name).app("steady").tcp(port, POD_PORT).udp(port, POD_PORT)
}
