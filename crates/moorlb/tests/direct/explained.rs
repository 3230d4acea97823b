//! The paths that `moorlb explain` lists are those that real packets take.

use moorlb_lab::Value;
use moorlb_net::mix;

use super::*;

const SEED: u64 = 1;
const SCENES: u16 = 10;
/// The nodes of the pods: two on the first, one beside it, and one on the other subnet.
const POD_NODES: [usize; 4] = [0, 0, 1, 2];
/// So many that a pod in rotation is rarely missed.
const ATTEMPTS: usize = 60;

/// Pods, each with the source that it sees, in explain's words. Empty if connections are refused.
type Reached = BTreeSet<(String, String)>;

#[derive(Debug)]
struct Scene {
    /// Each has its own, so that none meets the last one's rules.
    port: u16,
    pool: &'static str,
    forwarding: &'static str,
    local: bool,
    udp: bool,
    ready: [bool; 4],
}

impl Scene {
    fn plain(port: u16) -> Self {
        Self { port, pool: "nodes", forwarding: "auto", local: false, udp: false, ready: [true; 4] }
    }

    fn random(number: u16) -> Self {
        let draw = |choice: u64, out_of: u64| (mix(SEED << 32 | u64::from(number) << 8 | choice) % out_of) as usize;
        let mut ready = [0, 1, 2, 3].map(|pod| draw(pod, 2) == 0);
        // With a pod on the pool's LAN, every scene has an address.
        ready[draw(4, 3)] = true;
        Self {
            port: 9100 + number,
            pool: ["nodes", "lan"][draw(5, 2)],
            forwarding: ["auto", "direct", "nat", "tunnel", "auto"][usize::from(number % 5)],
            local: draw(6, 3) == 0,
            udp: number % 2 == 1,
            ready,
        }
    }

    fn name(&self) -> String {
        format!("scene-{}", self.port)
    }

    fn stage(&self, lab: &Lab, pods: &[Pod]) -> Service {
        for (pod, ready) in pods.iter().zip(self.ready) {
            pod.set_ready(ready);
        }
        let service = lab.service(&self.name()).app("web");
        let service = service.annotate("moorlb.io/pool", self.pool).annotate("moorlb.io/forwarding", self.forwarding);
        let service = if self.udp { service.udp(self.port, TARGET) } else { service.tcp(self.port, TARGET) };
        if self.local { service.local().apply() } else { service.apply() }
    }

    /// What connections to `address` reach.
    fn observe(&self, lab: &Lab, address: IpAddr, entry: &Node) -> Result<Reached, String> {
        let dial = lab.outside().dial((address, self.port)).timeout(Duration::from_millis(500));
        let fetch = || if self.udp { dial.fetch_udp() } else { dial.fetch_tcp() };
        // Refusals cannot all be told from losses, since the kernel limits the rate of its ICMP errors.
        if (0..3).all(|_| fetch().is_err()) {
            return Ok(Reached::new());
        }
        let own = [entry.addresses(), entry.pod_addresses(1)].map(|own| own.like(address));
        let reach = |_| {
            let answer = fetch().map_err(|failure| format!("{address}: {failure}"))?;
            let source = match answer.client {
                source if source == lab.outside_addresses().like(address) => "client".to_owned(),
                source if own.contains(&source) => "entryNode".to_owned(),
                source => source.to_string(),
            };
            Ok((answer.server, source))
        };
        (0..ATTEMPTS).map(reach).collect()
    }

    /// Waits until explain and the packets agree at every address but a `dead` node's. Returns what they reach, by
    /// entry node and family.
    fn agree(&self, lab: &Lab, service: &Service, dead: Option<&Node>) -> BTreeMap<(String, String), Reached> {
        let is_dead = |name: &str| dead.is_some_and(|node| node.name() == name);
        eventually(&format!("explain agrees with the packets in {self:?}"), || {
            let mut observed = BTreeMap::new();
            for address in service.addresses() {
                let owner = lab.nodes().iter().find(|node| node.addresses().both().contains(&address));
                let entry = owner.unwrap_or_else(|| holder(lab, address));
                let family = if address.is_ipv4() { "IPv4" } else { "IPv6" };
                if !is_dead(entry.name()) {
                    observed.insert((entry.name().to_owned(), family.to_owned()), self.observe(lab, address, entry)?);
                }
            }
            for family in ["IPv4", "IPv6"] {
                if !observed.iter().any(|((_, of), reached)| of == family && !reached.is_empty()) {
                    return Err(format!("no pod answers over {family}: {:?}", service.condition()));
                }
            }
            let mut listed = listed(&lab.moorlb(&["explain", &self.name(), "-o", "json"]).json());
            listed.retain(|(entry, _), _| !is_dead(entry));
            if listed != observed {
                return Err(format!("explain lists {listed:?}\nand packets reach {observed:?}"));
            }
            Ok(observed)
        })
    }
}

fn listed(explanation: &Value) -> BTreeMap<(String, String), Reached> {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let path = |path: &Value| {
        let endpoints = path["endpoints"].as_array().unwrap().iter();
        let reached = endpoints.map(|endpoint| (text(&endpoint["pod"]), text(&endpoint["source"]))).collect();
        ((text(&path["entryNode"]), text(&path["family"])), reached)
    };
    explanation["paths"].as_array().unwrap().iter().map(path).collect()
}

fn start_pods(lab: &Lab) -> Vec<Pod> {
    pods(lab, "web", &POD_NODES.map(|node| lab.node(node)))
}

/// Waits until the first node, in both families, reaches exactly these pods, as explain says.
fn first_node_reaches(lab: &Lab, scene: &Scene, service: &Service, dead: Option<&Node>, pods: &[&str]) {
    eventually(&format!("node1 reaches {pods:?}"), || {
        let agreed = scene.agree(lab, service, dead);
        let from_first = agreed.iter().filter(|((entry, _), _)| entry == "node1");
        let names = from_first.map(|(_, reached)| Vec::from_iter(reached.iter().map(|(pod, _)| pod.clone())));
        equal(names.collect::<Vec<_>>(), [pods, pods])
    });
}

pub(super) fn in_random_scenes(lab: &Lab) {
    let pods = start_pods(lab);
    for scene in (0..SCENES).map(Scene::random) {
        eprintln!("{scene:?}");
        let service = scene.stage(lab, &pods);
        scene.agree(lab, &service, None);
        service.delete();
    }
}

pub(super) fn for_udp_on_a_link_with_an_ingress_qdisc(lab: &Lab) {
    let node = lab.node(0);
    let agent = lab.agent(node);
    let restart_after = |commands: &str| {
        agent.stop();
        node.sh(commands);
        agent.start();
    };
    restart_after("tc qdisc delete dev eth0 clsact; tc qdisc add dev eth0 ingress");
    let _restore = Finally(|| restart_after("tc qdisc delete dev eth0 ingress"));
    wait_for_program(node);

    let pods = start_pods(lab);
    // TCP is not affected: its pod sees the client once the restarted agent has probed its neighbour.
    let tcp = Scene { ready: [false, false, true, false], ..Scene::plain(9120) };
    tcp.stage(lab, &pods);
    reaches(lab, &node.addresses().both().map(|address| (address, tcp.port).into()), &pods[2..3]);

    let scene = Scene { udp: true, ..Scene::plain(9121) };
    let service = scene.stage(lab, &pods);
    first_node_reaches(lab, &scene, &service, None, &["web-0", "web-1", "web-2", "web-3"]);
}

pub(super) fn when_a_pods_node_is_dead(lab: &Lab) {
    let pods = start_pods(lab);
    let scene = Scene::plain(9122);
    let service = scene.stage(lab, &pods);
    first_node_reaches(lab, &scene, &service, None, &["web-0", "web-1", "web-2", "web-3"]);
    // A node must have answered a probe once before its silence counts.
    std::thread::sleep(Duration::from_secs(1));

    let dead = lab.node(1);
    dead.link().cut();
    let _restore = Finally(|| dead.link().restore());
    first_node_reaches(lab, &scene, &service, Some(dead), &["web-0", "web-1", "web-3"]);
}
