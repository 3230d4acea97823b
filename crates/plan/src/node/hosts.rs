//! Keeps an agent's topology up to date. An object that is deleted is no news about the machine.

use std::collections::BTreeSet;

use moorlb_net::health::{Verdict, Verdicts};

use crate::index::Touched;
use crate::model::{Node, Snapshot};
use crate::topology::{Host, Topology};

#[derive(Default)]
pub(super) struct Hosts {
    /// Their Node is gone. They stay in the topology as leaving, until they are forgotten.
    deleted: BTreeSet<String>,
    forgotten: BTreeSet<String>,
    /// Their NodeReport is gone. What it said stands for as long as they answer probes.
    unreported: BTreeSet<String>,
}

impl Hosts {
    /// Takes in the other nodes. Returns whether any has changed.
    pub(super) fn follow(
        &mut self,
        topology: &mut Topology,
        snapshot: &Snapshot,
        names: &BTreeSet<String>,
        own: &str,
        verdicts: &Verdicts,
        touched: &mut Touched,
    ) -> bool {
        let mut changed = false;
        let cleaned: BTreeSet<_> =
            self.unreported.iter().filter(|name| answers_no_probe(name, verdicts)).cloned().collect();
        for name in names.union(&cleaned).filter(|name| *name != own) {
            let new = self.latest(topology, snapshot, name, verdicts);
            if topology.host(name) != new.as_ref() {
                touched.note_host(topology.host(name), new.as_ref());
                topology.replace(name, new);
                changed = true;
            }
        }
        if changed {
            self.drop_replaced(topology, own, touched);
            topology.derive();
        }
        changed
    }

    fn latest(&mut self, topology: &Topology, snapshot: &Snapshot, name: &str, verdicts: &Verdicts) -> Option<Host> {
        self.unreported.remove(name);
        let node = self.node(topology, snapshot, name)?;
        match (snapshot.reports.get(name), topology.host(name)) {
            (None, Some(known)) if known.steering.is_some() && !answers_no_probe(name, verdicts) => {
                self.unreported.insert(name.to_owned());
                Some(known.with_node(node))
            }
            (report, _) => Some(Host::new(&node, report)),
        }
    }

    fn node(&mut self, topology: &Topology, snapshot: &Snapshot, name: &str) -> Option<Node> {
        let is_forgotten = self.forgotten.remove(name);
        self.deleted.remove(name);
        if let Some(node) = snapshot.nodes.get(name) {
            return Some(node.clone());
        }
        let known = topology.host(name).filter(|_| !is_forgotten)?;
        self.deleted.insert(name.to_owned());
        Some(Node { leaving: true, ..known.node.clone() })
    }

    /// A machine that has come back under another name must not be two neighbours at once.
    fn drop_replaced(&mut self, topology: &mut Topology, own: &str, touched: &mut Touched) {
        let is_replaced = |old: &Host| {
            let mut others = topology.hosts().filter(|other| !self.deleted.contains(other.name()));
            others.any(|other| other.node.internal.iter().any(|address| old.node.internal.contains(address)))
        };
        let deleted = self.deleted.iter().filter(|name| *name != own);
        let replaced: Vec<_> = deleted.filter(|name| topology.host(name).is_some_and(is_replaced)).cloned().collect();
        for name in replaced {
            touched.note_host(topology.replace(&name, None).as_ref(), None);
            self.deleted.remove(&name);
        }
    }

    /// A node whose Node is gone still has pods and processes that call Services.
    pub(super) fn own_node(&mut self, topology: &Topology, snapshot: &Snapshot, name: &str) -> Node {
        self.node(topology, snapshot, name).unwrap_or_else(|| {
            self.deleted.insert(name.to_owned());
            Node { name: name.to_owned(), leaving: true, ..Node::default() }
        })
    }

    pub(super) fn deleted(&self) -> impl Iterator<Item = &str> {
        self.deleted.iter().map(String::as_str)
    }

    pub(super) fn is_deleted(&self, name: &str) -> bool {
        self.deleted.contains(name)
    }

    pub(super) fn forget(&mut self, name: &str) {
        self.forgotten.insert(name.to_owned());
    }
}

fn answers_no_probe(node: &str, verdicts: &Verdicts) -> bool {
    let mut on_node = verdicts.iter().filter(|(path, _)| path.node == node).peekable();
    on_node.peek().is_some() && on_node.all(|(_, verdict)| *verdict == Verdict::Unanswered)
}

/// Puts in the agent's own node, of which it knows more than the API does. Returns whether others would see a change.
pub(super) fn set_own(topology: &mut Topology, new: Host, touched: &mut Touched) -> bool {
    let name = new.node.name.clone();
    let old = topology.host(&name);
    touched.note_own_host(old, &new);
    let changed = old.is_none_or(|old| !old.announces_like(&new) || old.uplinks() != new.uplinks());
    topology.replace(&name, Some(new));
    if changed {
        topology.derive();
    }
    changed
}
