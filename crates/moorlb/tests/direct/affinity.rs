//! ClientIP affinity, through changes of pods and of paths.

use std::ops::Range;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use moorlb_lab::json;

use super::*;

const CLIENTS: u16 = 40;

/// The pod that answered, for each client and target.
type Choices = BTreeMap<(u16, SocketAddr), String>;

/// Clients that no node has seen.
pub(super) fn new_clients() -> Range<u16> {
    static NEXT: AtomicU16 = AtomicU16::new(1);
    let first = NEXT.fetch_add(CLIENTS, Relaxed);
    first..first + CLIENTS
}

/// Services with affinity for the pods of `web`: one on node addresses, and one on pool addresses.
struct Sticky<'a> {
    lab: &'a Lab,
    services: [Service; 2],
    on_nodes: Vec<SocketAddr>,
    targets: Vec<SocketAddr>,
    pods: Vec<Pod>,
    nat: bool,
}

impl<'a> Sticky<'a> {
    fn start(lab: &'a Lab, pod_nodes: &[usize], timeout_seconds: u64) -> Self {
        let pods = pods(lab, "web", &pod_nodes.iter().map(|node| lab.node(*node)).collect::<Vec<_>>());
        let spec = json!({
            "sessionAffinity": "ClientIP",
            "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": timeout_seconds}},
        });
        let services = ["nodes", "lan"].map(|pool| service(lab, pool, pool).app("web").spec(spec.clone()).apply());
        let on_nodes = direct(&services[0], 6);
        let targets = [on_nodes.clone(), direct(&services[1], 2)].concat();
        let sticky = Self { lab, services, on_nodes, targets, pods, nat: false };
        sticky.wait_until_in_force();
        sticky
    }

    fn add_pods(&mut self, nodes: &[usize]) {
        for node in nodes {
            let name = format!("web-{}", self.pods.len());
            self.pods.push(self.lab.pod(&name, "web", self.lab.node(*node)).port(TARGET).start());
        }
        self.wait_until_in_force();
    }

    fn set_forwarding(&mut self, mode: &str) {
        for service in &self.services {
            service.patch(json!({"metadata": {"annotations": {"moorlb.io/forwarding": mode}}}));
        }
        self.nat = mode == "nat";
        self.wait_until_in_force();
    }

    fn pod_names(&self) -> BTreeSet<String> {
        self.pods.iter().map(|pod| pod.name().to_owned()).collect()
    }

    /// Waits until new clients reach every pod, by the path that is asked for. The case's own clients stay idle.
    fn wait_until_in_force(&self) {
        for &target in &self.targets {
            eventually(&format!("new clients of {target} reach every pod, with nat {}", self.nat), || {
                let mut pods = BTreeSet::new();
                let mut masqueraded = false;
                for client in new_clients() {
                    let answer = self.lab.dial_as(client, target).fetch_tcp().map_err(|why| why.to_string())?;
                    masqueraded |= answer.client != self.lab.numbered_client(client).like(target.ip());
                    pods.insert(answer.server);
                }
                equal((pods, masqueraded), (self.pod_names(), self.nat))
            });
        }
    }

    fn pod_of(&self, client: u16, target: SocketAddr) -> String {
        self.lab.dial_as(client, target).timeout(TIMEOUT).fetch_tcp().unwrap().server
    }

    fn choices(&self, clients: Range<u16>, targets: &[SocketAddr]) -> Choices {
        let pairs = clients.flat_map(|client| targets.iter().map(move |target| (client, *target)));
        pairs.map(|(client, target)| ((client, target), self.pod_of(client, target))).collect()
    }

    #[track_caller]
    fn assert_kept(&self, choices: &Choices, event: &str) {
        let has_moved =
            |((client, target), pod): &(&(u16, SocketAddr), &String)| self.pod_of(*client, *target) != **pod;
        let moved: Vec<_> = choices.iter().filter(has_moved).collect();
        assert!(moved.is_empty(), "after {event}, {} of {} moved, such as {:?}", moved.len(), choices.len(), moved[0]);
    }
}

pub(super) fn clients_keep_their_pods_when_pods_are_added_and_the_path_then_changes(lab: &Lab) {
    let mut sticky = Sticky::start(lab, &[0, 1], 3600);
    let choices = sticky.choices(new_clients(), &sticky.targets);
    // One beside an old pod, and one on a node that had none.
    sticky.add_pods(&[1, 2]);
    sticky.assert_kept(&choices, "two pods were added");
    for mode in ["nat", "auto"] {
        sticky.set_forwarding(mode);
        sticky.assert_kept(&choices, &format!("two pods were added and forwarding became {mode}"));
    }
}

pub(super) fn clients_that_came_by_nat_keep_their_pods_too(lab: &Lab) {
    let mut sticky = Sticky::start(lab, &[0, 1], 3600);
    sticky.set_forwarding("nat");
    let choices = sticky.choices(new_clients(), &sticky.targets);
    sticky.add_pods(&[1, 2]);
    sticky.assert_kept(&choices, "two pods were added");
    sticky.set_forwarding("auto");
    // The second node has seen none of these clients' addresses, and now has two pods to choose from.
    let (on_second_node, others): (Choices, Choices) = choices.into_iter().partition(|(_, pod)| pod == "web-1");
    sticky.assert_kept(&others, "two pods were added and forwarding became auto");
    for (client, target) in on_second_node.into_keys() {
        assert!(["web-1", "web-2"].contains(&sticky.pod_of(client, target).as_str()), "client {client} left its node");
    }
}

pub(super) fn every_node_and_path_chooses_the_same_pod(lab: &Lab) {
    let mut sticky = Sticky::start(lab, &[0, 1, 1, 2], 3600);
    for next_mode in ["nat", "auto"] {
        let first_node = lab.node(0).addresses();
        let entries = first_node.both().map(|address| SocketAddr::from((address, PORT)));
        // Having entered at one node, each is expected to get that pod at every node.
        let at_every_node = |clients: Range<u16>| {
            let mut expected = Choices::new();
            for ((client, entry), pod) in sticky.choices(clients, &entries) {
                let same_family = sticky.on_nodes.iter().filter(|target| target.is_ipv4() == entry.is_ipv4());
                expected.extend(same_family.map(|target| ((client, *target), pod.clone())));
            }
            expected
        };
        let mut choices = at_every_node(new_clients());
        sticky.assert_kept(&choices, "a change of entry node");
        // The other nodes first see these by the other path, so they cannot go by what they remember.
        choices.extend(at_every_node(new_clients()));
        sticky.set_forwarding(next_mode);
        sticky.assert_kept(&choices, &format!("forwarding became {next_mode}"));
    }
}

pub(super) fn idle_clients_spread_over_new_pods_after_the_timeout(lab: &Lab) {
    const TIMEOUT_SECONDS: u64 = 2;
    let mut sticky = Sticky::start(lab, &[0, 1], TIMEOUT_SECONDS);
    // Enough that chance leaves no pod out.
    let clients = new_clients().start..new_clients().end;
    sticky.choices(clients.clone(), &sticky.targets);
    sticky.add_pods(&[1, 2]);

    let mut idle = Duration::from_secs(TIMEOUT_SECONDS + 1);
    eventually("the clients use all four pods", || {
        // Each look renews the clients' affinity, so only a longer silence can change the outcome.
        std::thread::sleep(idle);
        idle *= 2;
        let used_at = |target| BTreeSet::from_iter(sticky.choices(clients.clone(), &[target]).into_values());
        let used: Vec<_> = sticky.targets.iter().copied().map(used_at).collect();
        equal(used, vec![sticky.pod_names(); sticky.targets.len()])
    });
}
