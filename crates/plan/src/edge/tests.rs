use moorlb_api::names::EXCLUDE_LABEL;
use moorlb_net::ProxyProtocol;

use super::*;
use crate::assign::Decision;
use crate::model::{Condition, Endpoint, Ingress, IpMode, Key, Node, Slice};
use crate::text::join;

/// Nodes 1, 2 and 3 at 192.0.2.N and 2001:db8::N, and an edge at 198.51.100.1.
struct Cluster {
    snapshot: Snapshot,
    settings: Settings,
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

impl Cluster {
    fn new() -> Self {
        let node = |number| {
            let internal = vec![ip(&format!("192.0.2.{number}")), ip(&format!("2001:db8::{number}"))];
            (format!("{number}"), Node { name: format!("{number}"), internal, ..Node::default() })
        };
        let snapshot = Snapshot { nodes: (1..=3).map(node).collect(), ..Snapshot::default() };
        Self { snapshot, settings: Settings { listen: vec![ip("198.51.100.1")], ..Settings::default() } }
    }

    /// An IPv4 Service whose NodePorts are 30000 above its ports. Each endpoint is its node's number, negative if it
    /// is terminating.
    fn add(&mut self, name: &str, class: Option<&str>, ports: &[u16], endpoints: &[i8]) -> &mut Service {
        let key = Key::new("default", name);
        let port = |&number: &u16| ServicePort {
            name: number.to_string(),
            port: format!("TCP/{number}").parse().unwrap(),
            target: String::new(),
            node_port: number.checked_add(30_000),
        };
        let ports: Vec<_> = ports.iter().map(port).collect();
        let endpoint = |(node, host): (&i8, u8)| Endpoint {
            address: [10, 42, 0, host].into(),
            node: Some(node.abs().to_string().into()),
            pod: None,
            ready: *node > 0,
            draining: *node < 0,
        };
        let slice = Slice {
            service: key.clone(),
            ports: ports.iter().map(|port| (port.name.clone(), port.port)).collect(),
            endpoints: endpoints.iter().zip(1..).map(endpoint).collect(),
        };
        self.snapshot.slices.insert(key.clone(), slice);
        let service = Service {
            key: key.clone(),
            created: self.snapshot.services.len() as i64,
            wants_load_balancer: true,
            class: class.map(Into::into),
            families: vec![Family::V4],
            ports,
            ..Service::default()
        };
        self.snapshot.services.entry(key).insert_entry(service).into_mut()
    }

    fn service(&mut self, name: &str) -> &mut Service {
        self.snapshot.services.get_mut(&Key::new("default", name)).unwrap()
    }

    fn plan(&self) -> Plan<'_> {
        plan(&self.snapshot, &self.settings)
    }

    /// Each mapping as `name port: targets`, with a target's weight after a star, or its problem's reason.
    fn lines(&self) -> Vec<String> {
        let line = |Entry { mapping, problem, service, .. }: &Entry<'_>| {
            let targets = mapping.targets.iter().map(|t| format!("{}*{}", t.address, t.weight).replace("*1", ""));
            let all = targets.chain(problem.iter().map(|(reason, _)| reason.to_string()));
            format!("{} {}: {}", service.key.name(), mapping.frontend.port.number, join(all))
        };
        self.plan().entries.iter().map(line).collect()
    }

    fn decision(&self, name: &str, bindings: &[Binding]) -> Decision {
        self.plan().decisions(bindings, &self.settings.listen).remove(&Key::new("default", name)).unwrap()
    }
}

#[test]
fn published_addresses_are_used_where_they_will_work_and_node_ports_otherwise() {
    const NODE_PORTS: [&str; 1] = ["web 80: 192.0.2.1:30080, 192.0.2.2:30080, 192.0.2.3:30080"];
    let mut cluster = Cluster::new();
    cluster.add("web", None, &[80], &[1]);
    assert_eq!(cluster.lines(), NODE_PORTS);
    cluster.service("web").status.ingress.addresses = vec![ip("192.0.2.240")];
    assert_eq!(cluster.lines(), ["web 80: 192.0.2.240:80"]);

    cluster.service("web").status.ingress.ports = vec![("TCP/80".parse().unwrap(), false)];
    assert_eq!(cluster.lines(), NODE_PORTS);
    cluster.settings.via = Via::Addresses;
    assert_eq!(cluster.lines(), ["web 80: NoEligibleNodes"]);

    cluster.settings.via = Via::Auto;
    cluster.service("web").status.ingress.ports.clear();
    cluster.service("web").request.allowed = Some(["203.0.113.0/24".parse().unwrap()].into());
    assert_eq!(cluster.lines(), NODE_PORTS);
    assert!(!cluster.plan().entries[0].mapping.admits(ip("192.0.2.9")));
}

#[test]
fn under_policy_local_only_nodes_with_endpoints_are_used_in_proportion() {
    let mut cluster = Cluster::new();
    cluster.add("web", None, &[80], &[1, 1, 2, -3]).local_policy = true;
    assert_eq!(cluster.lines(), ["web 80: 192.0.2.1:30080*2, 192.0.2.2:30080"]);
    cluster.service("web").status.ingress.addresses = vec![ip("192.0.2.2"), ip("192.0.2.3")];
    assert_eq!(cluster.lines(), ["web 80: 192.0.2.2:80"]);
    cluster.add("web", None, &[80], &[-3]).local_policy = true;
    assert_eq!(cluster.lines(), ["web 80: 192.0.2.3:30080"]);
}

#[test]
fn nodes_are_left_out_and_addressed_as_asked() {
    let mut cluster = Cluster::new();
    cluster.add("web", None, &[80], &[1]);
    cluster.snapshot.nodes.get_mut("1").unwrap().labels.insert(EXCLUDE_LABEL.into(), String::new());
    cluster.snapshot.nodes.get_mut("2").unwrap().external = vec![ip("203.0.113.2")];
    assert_eq!(cluster.lines(), ["web 80: 192.0.2.2:30080, 192.0.2.3:30080"]);
    cluster.settings.external_addresses = true;
    cluster.settings.listen = vec![ip("2001:db8:e::1")];
    assert_eq!(cluster.lines(), ["web 80: 203.0.113.2:30080, 192.0.2.3:30080"]);
    cluster.service("web").local_policy = true;
    assert!(cluster.plan().entries[0].problem.as_ref().unwrap().1.contains(EXCLUDE_LABEL));
}

#[test]
fn the_offset_moves_service_ports_but_not_node_ports() {
    let mut cluster = Cluster::new();
    cluster.add("web", Some(EDGE_CLASS), &[80], &[1]).local_policy = true;
    cluster.add("high", Some(EDGE_CLASS), &[60_000], &[1]);
    cluster.add("plain", None, &[81], &[]).wants_load_balancer = false;
    (cluster.settings.port_offset, cluster.settings.node_ports) = (8000, true);
    assert_eq!(
        cluster.lines(),
        ["web 8080: 192.0.2.1:30080", "web 30080: 192.0.2.1:30080", "plain 30081: NoEndpoints"]
    );
    let open = [Binding::Open, Binding::Open, Binding::Open];
    assert!(cluster.decision("web", &open).message.contains("TCP/80 is at 8080"));
    assert!(cluster.decision("high", &open).message.contains("past 65535"));
    cluster.settings.class_only = true;
    assert_eq!(cluster.lines().len(), 2);
}

#[test]
fn annotations_choose_options_and_an_unreadable_header_admits_nobody() {
    let mut cluster = Cluster::new();
    let web = cluster.add("web", None, &[80], &[1]);
    (web.local_policy, web.request.edge_balance) = (true, Some("Least-Connections".into()));
    web.request.edge_proxy_protocol = Some("v2".into());
    let options = cluster.plan().entries[0].mapping.options;
    assert_eq!((options.balance, options.proxy_protocol), (Balance::LeastConnections, ProxyProtocol::V2));
    cluster.service("web").affinity = true;
    assert_eq!(cluster.plan().entries[0].mapping.options.balance, Balance::ClientAddress);

    cluster.service("web").request.edge_balance = Some("x".repeat(100_000));
    assert_eq!(cluster.lines(), ["web 80: 192.0.2.1:30080, InvalidRequest"]);
    assert!(cluster.plan().entries[0].problem.as_ref().unwrap().1.len() < 300);
    cluster.service("web").request.edge_proxy_protocol = Some("true".into());
    assert_eq!(cluster.lines(), ["web 80: InvalidRequest"]);
}

#[test]
fn a_conflict_withholds_a_new_address_but_takes_back_none() {
    let mut cluster = Cluster::new();
    cluster.add("web", Some(EDGE_CLASS), &[80, 443], &[1]);
    let contested = [Binding::Open, Binding::HeldBy("default/other".into())];
    let refused = cluster.decision("web", &contested);
    assert_eq!((refused.reason, refused.ingress), (Reason::PortConflict, Ingress::default()));
    assert!(refused.message.contains("TCP/443 (default/other holds 198.51.100.1:443"), "{}", refused.message);

    let served = cluster.decision("web", &[Binding::Open, Binding::Open]);
    assert_eq!((served.reason, served.ingress.ip_mode), (Reason::Serving, Some(IpMode::Proxy)));
    cluster.service("web").status.ingress = served.ingress;
    let kept = cluster.decision("web", &contested).ingress;
    assert_eq!((kept.addresses, kept.ports[0].1, kept.ports[1].1), (vec![ip("198.51.100.1")], true, false));
}

#[test]
fn after_a_restart_the_recorded_holder_comes_before_an_older_claimant() {
    let mut cluster = Cluster::new();
    cluster.add("refused", Some(EDGE_CLASS), &[80], &[]).status.ready = Some(Condition::default());
    cluster.add("mirrored", None, &[80], &[]);
    cluster.add("holder", Some(EDGE_CLASS), &[80], &[]).status.ingress.ports = vec![("TCP/80".parse().unwrap(), true)];
    assert_eq!(cluster.lines(), ["holder", "mirrored", "refused"].map(|name| format!("{name} 80: NoEndpoints")));
}

#[test]
fn other_classes_get_no_status_and_loopback_replaces_no_real_address() {
    let mut cluster = Cluster::new();
    cluster.add("other", None, &[81], &[1]);
    cluster.add("new", Some(EDGE_CLASS), &[82], &[1]);
    cluster.add("live", Some(EDGE_CLASS), &[83], &[1]).status.ingress.addresses = vec![ip("198.51.100.1")];
    let decisions = cluster.plan().decisions(&[Binding::Open, Binding::Open, Binding::Open], &[ip("127.0.0.1")]);
    assert_eq!(join(decisions.keys()), "default/new");
}
