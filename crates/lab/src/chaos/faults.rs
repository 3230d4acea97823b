//! The things that go wrong, and how each ends.

use std::fs;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;

use super::Scene;
use super::budget::Entry;
use crate::{Daemon, Lab, Must, lock};

pub(super) const NODES: usize = 3;
/// The first nodes, which may also run API servers.
pub(super) const SERVERS: usize = 2;

pub(super) type Undo<'a> = Box<dyn FnOnce() + 'a>;

/// Numbers are indexes of nodes or of controllers.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Fault {
    KillAgent(usize),
    PauseAgent(usize),
    /// The agent is killed, and finds its files gone or cut short.
    DamageState {
        node: usize,
        delete: bool,
    },
    KillController,
    PauseController(usize),
    CutLink(usize),
    FlapLink(usize),
    /// This node and the next hear everyone but each other.
    Partition(usize),
    DropPackets {
        percent: u8,
    },
    FlushRuleset(usize),
    StopApi,
    /// With the API server paused, so that its watches find their revisions gone.
    CompactEtcd,
    /// It begins with the backup.
    RestoreEtcd,
    KillRouter,
    KillDhcpServer,
    KillApiServer(usize),
    KillControlPlane(usize),
    UpgradeAgent(usize),
    UpgradeController(usize),
}

/// Mostly short. A long run also has faults that outlast the Leases and the standbys' timeouts.
pub(super) fn length(random: &mut StdRng, run: Duration) -> Duration {
    let long = random.random_ratio(1, 15) && run > Duration::from_secs(300);
    Duration::from_secs_f64(random.random::<f64>() * if long { 75.0 } else { 4.0 })
}

impl Fault {
    pub(super) fn draw(random: &mut StdRng) -> Self {
        // The first agent and the first controller are never killed.
        let (node, mortal) = (random.random_range(0..NODES), random.random_range(1..NODES));
        let all = [
            Self::KillAgent(mortal),
            Self::PauseAgent(node),
            Self::DamageState { node: mortal, delete: random.random() },
            Self::KillController,
            Self::PauseController(random.random_range(0..2)),
            Self::CutLink(node),
            Self::FlapLink(node),
            Self::Partition(node),
            Self::DropPackets { percent: random.random_range(5..50) },
            Self::FlushRuleset(node),
            // Rarer, since an API server takes seconds to return.
            [Self::StopApi, Self::RestoreEtcd, Self::KillApiServer(node % SERVERS), Self::CutLink(node)]
                [random.random_range(0..4)],
            Self::CompactEtcd,
            if random.random() { Self::KillRouter } else { Self::KillDhcpServer },
            Self::KillControlPlane(node % SERVERS),
        ];
        all[random.random_range(0..all.len())]
    }

    pub(super) fn upgrades() -> Vec<Self> {
        (0..NODES).map(Self::UpgradeAgent).chain((0..2).map(Self::UpgradeController)).collect()
    }

    pub(super) fn needs_this_release(self) -> bool {
        self.needs_servers() || matches!(self, Self::KillDhcpServer | Self::RestoreEtcd)
    }

    pub(super) fn is_instant(self) -> bool {
        matches!(self, Self::FlushRuleset(_) | Self::CompactEtcd)
    }

    pub(super) fn needs_servers(self) -> bool {
        matches!(self, Self::KillApiServer(_) | Self::KillControlPlane(_))
    }

    /// Two faults of one process, cable or switch would undo each other. And some wait for every API server.
    pub(super) fn clashes_with(self, other: Self) -> bool {
        let awaits_servers = |fault| matches!(fault, Self::KillApiServer(_) | Self::RestoreEtcd);
        let hinders_servers = |fault: Self| awaits_servers(fault) || fault.is_of_the_network();
        self.victim() == other.victim()
            || (self.needs_servers() && hinders_servers(other))
            || [(self, other), (other, self)].iter().any(|(one, two)| awaits_servers(*one) && hinders_servers(*two))
    }

    /// An agent without its files does nothing until it reaches the API server, so it counts as absent for that long.
    pub(super) fn outlasts(self, other: Self) -> bool {
        matches!(self, Self::DamageState { .. }) && (other.is_of_the_network() || other.victim().0 == "api")
    }

    fn is_of_the_network(self) -> bool {
        matches!(self.victim().0, "cable" | "switch")
    }

    /// Whether it takes away a process that reacts to other faults.
    pub(super) fn stops_reactions_for(self, entry: Entry) -> bool {
        self.victim().0 == if entry == Entry::Server { "control plane" } else { "agent" }
    }

    fn victim(self) -> (&'static str, usize) {
        match self {
            Self::KillAgent(node) | Self::PauseAgent(node) | Self::DamageState { node, .. } => ("agent", node),
            Self::UpgradeAgent(node) => ("agent", node),
            Self::KillController => ("controller", 1),
            Self::PauseController(index) | Self::UpgradeController(index) => ("controller", index),
            Self::CutLink(node) | Self::FlapLink(node) => ("cable", node),
            Self::Partition(_) | Self::DropPackets { .. } => ("switch", 0),
            Self::FlushRuleset(node) => ("ruleset", node),
            Self::StopApi | Self::CompactEtcd | Self::RestoreEtcd => ("api", 0),
            Self::KillRouter => ("router", 0),
            Self::KillDhcpServer => ("dhcp", 0),
            Self::KillApiServer(_) => ("server", 0),
            Self::KillControlPlane(node) => ("control plane", node),
        }
    }

    /// A server that has been cut off from etcd is no standby until it has noticed the end of that.
    pub(super) fn prepare(self, scene: &Scene) {
        if self.needs_servers() {
            scene.lab.nodes()[..SERVERS].iter().for_each(|node| node.wait_for_api_server());
        }
    }

    pub(super) fn inflict(self, scene: &Scene) -> Undo<'_> {
        let lab = &scene.lab;
        let agent = |node| lab.agent(lab.node(node));
        match self {
            Self::KillAgent(node) => kill(agent(node)),
            Self::PauseAgent(node) => pause(agent(node)),
            Self::DamageState { node, delete } => {
                let undo = kill(agent(node));
                let entries = fs::read_dir(lab.node(node).state_dir()).into_iter().flatten().flatten();
                for path in entries.map(|entry| entry.path()).filter(|path| path.is_file()) {
                    let content = fs::read(&path).must("read a state file");
                    let damaged =
                        if delete { fs::remove_file(path) } else { fs::write(path, &content[..content.len() / 2]) };
                    damaged.must("damage a state file");
                }
                undo
            }
            Self::KillController => kill(scene.controllers[1].clone()),
            Self::PauseController(index) => pause(scene.controllers[index].clone()),
            Self::CutLink(node) | Self::FlapLink(node) => {
                let link = lab.node(node).link();
                for _ in 0..if self == Self::FlapLink(node) { 3 } else { 0 } {
                    link.cut();
                    std::thread::sleep(Duration::from_millis(120));
                    link.restore();
                }
                link.cut();
                Box::new(|| link.restore())
            }
            Self::Partition(node) => {
                let [a, b] = [node, (node + 1) % NODES].map(|node| &lab.node(node).link().port);
                filter(lab, &format!("iifname {{ {a}, {b} }} oifname {{ {a}, {b} }} drop"))
            }
            Self::DropPackets { percent } => filter(lab, &format!("numgen random mod 100 < {percent} drop")),
            Self::FlushRuleset(node) => {
                lab.node(node).nft("flush ruleset");
                Box::new(|| {})
            }
            Self::StopApi => {
                lab.stop_api();
                Box::new(|| lab.start_api())
            }
            Self::CompactEtcd => {
                let resume = pause(lab.control().daemon("kube-apiserver"));
                compact_etcd(lab);
                resume();
                Box::new(|| {})
            }
            Self::RestoreEtcd => {
                lab.back_up_etcd();
                Box::new(|| restore_etcd(scene))
            }
            Self::KillRouter => {
                lock(&scene.router).crash();
                Box::new(|| lock(&scene.router).recover())
            }
            Self::KillDhcpServer => kill(lab.router().daemon("dhcp")),
            Self::KillApiServer(node) => {
                let start = kill(lab.node(node).daemon("kube-apiserver"));
                Box::new(move || {
                    start();
                    lab.node(node).wait_for_api_server();
                })
            }
            Self::KillControlPlane(node) => kill(lab.node(node).daemon("control-plane")),
            Self::UpgradeAgent(node) => stop(agent(node)),
            Self::UpgradeController(index) => stop(scene.controllers[index].clone()),
        }
    }
}

fn kill<'a>(daemon: Daemon) -> Undo<'a> {
    assert!(daemon.is_running(), "{} has exited by itself:\n{}", daemon.name(), daemon.log_tail(20));
    daemon.kill();
    Box::new(move || daemon.start())
}

fn stop<'a>(daemon: Daemon) -> Undo<'a> {
    daemon.stop();
    Box::new(move || daemon.start())
}

fn pause<'a>(daemon: Daemon) -> Undo<'a> {
    daemon.pause();
    Box::new(move || daemon.resume())
}

pub(super) fn filter<'a>(lab: &'a Lab, rule: &str) -> Undo<'a> {
    let switch = lab.lan().switch();
    switch
        .nft(&format!("table bridge chaos {{\nchain forward {{\ntype filter hook forward priority 0\n{rule}\n}}\n}}"));
    Box::new(|| drop(switch.nft("delete table bridge chaos")))
}

/// Every API server must start anew, or its caches would be ahead of etcd.
fn restore_etcd(scene: &Scene) {
    let servers = &scene.lab.nodes()[..if scene.has_servers() { SERVERS } else { 0 }];
    scene.restores.fetch_add(1, SeqCst);
    let starts = Vec::from_iter(servers.iter().map(|node| kill(node.daemon("kube-apiserver"))));
    scene.lab.restore_etcd();
    starts.into_iter().for_each(|start| start());
    servers.iter().for_each(|node| node.wait_for_api_server());
    scene.restores.fetch_add(1, SeqCst);
}

/// Through the JSON gateway of the lab's own etcd, on the control plane's loopback.
fn compact_etcd(lab: &Lab) {
    let call = |path: &str, body: String| {
        let mut curl = lab.control().command("curl");
        curl.args(["--silent", "--max-time", "30", "--data", &body, &format!("http://127.0.0.1:2379/v3/kv/{path}")]);
        lab.control().run(&mut curl).json()
    };
    // A write of our own, so that there is always a revision that has not been compacted yet.
    let revision = call("put", r#"{"key": "Y2hhb3M="}"#.to_owned())["header"]["revision"].take();
    let reply = call("compaction", format!(r#"{{"revision": {revision}}}"#));
    assert!(reply["header"].is_object(), "etcd did not compact: {reply}");
}
