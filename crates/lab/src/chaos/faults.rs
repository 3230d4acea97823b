//! The things that go wrong, and how each ends.

use std::fs;
use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;

use super::Scene;
use crate::{Daemon, Lab, Must};

pub(super) const NODES: usize = 3;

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
            // Rarer, since the API server takes seconds to return.
            if random.random_ratio(1, 3) { Self::StopApi } else { Self::CutLink(node) },
            Self::CompactEtcd,
        ];
        all[random.random_range(0..all.len())]
    }

    /// Two faults of one process, cable or switch would undo each other.
    pub(super) fn clashes_with(self, other: Self) -> bool {
        self.victim() == other.victim()
    }

    fn victim(self) -> (&'static str, usize) {
        match self {
            Self::KillAgent(node) | Self::PauseAgent(node) | Self::DamageState { node, .. } => ("agent", node),
            Self::KillController => ("controller", 1),
            Self::PauseController(index) => ("controller", index),
            Self::CutLink(node) | Self::FlapLink(node) => ("cable", node),
            Self::Partition(_) | Self::DropPackets { .. } => ("switch", 0),
            Self::FlushRuleset(node) => ("ruleset", node),
            Self::StopApi | Self::CompactEtcd => ("api", 0),
        }
    }

    pub(super) fn stops_the_api(self) -> bool {
        self == Self::StopApi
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
        }
    }
}

fn kill<'a>(daemon: Daemon) -> Undo<'a> {
    assert!(daemon.is_running(), "{} has exited by itself:\n{}", daemon.name(), daemon.log_tail(20));
    daemon.kill();
    Box::new(move || daemon.start())
}

fn pause<'a>(daemon: Daemon) -> Undo<'a> {
    daemon.pause();
    Box::new(move || daemon.resume())
}

fn filter<'a>(lab: &'a Lab, rule: &str) -> Undo<'a> {
    let switch = lab.lan().switch();
    switch
        .nft(&format!("table bridge chaos {{\nchain forward {{\ntype filter hook forward priority 0\n{rule}\n}}\n}}"));
    Box::new(|| drop(switch.nft("delete table bridge chaos")))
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
