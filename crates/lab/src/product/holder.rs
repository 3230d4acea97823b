//! Floating addresses, as the agents report them.

use std::net::IpAddr;

use crate::{Lab, Node, Value, eventually};

impl Lab {
    /// Every node that reports holding `address`, with its entry, the highest term first.
    pub fn holdings(&self, address: IpAddr) -> Vec<(&Node, Value)> {
        let mut found = Vec::new();
        for report in self.api().list("NodeReport") {
            let node = self.nodes().iter().find(|node| report["metadata"]["name"] == node.name());
            let mut holdings = report["status"]["l2"]["holdings"].as_array().into_iter().flatten();
            found.extend(node.zip(holdings.find(|holding| holding["address"] == address.to_string()).cloned()));
        }
        found.sort_by_key(|(_, holding)| std::cmp::Reverse(holding["term"].as_i64()));
        found
    }

    /// Waits until exactly one node reports holding `address`.
    #[track_caller]
    pub fn holder(&self, address: IpAddr) -> &Node {
        eventually(&format!("{address} has one holder"), || match &self.holdings(address)[..] {
            [(node, _)] => Ok(*node),
            all => Err(format!("{:?}", all.iter().map(|(node, entry)| (node.name(), entry)).collect::<Vec<_>>())),
        })
    }

    /// The holder's list of them, or null while no node holds `address`.
    pub fn standbys(&self, address: IpAddr) -> Value {
        self.holdings(address).first().map_or(Value::Null, |(_, holding)| holding["standbys"].clone())
    }

    pub fn cordon(&self, node: &Node, cordoned: bool) {
        self.api().patch("Node", node.name(), crate::json!({"spec": {"unschedulable": cordoned}}));
    }
}
