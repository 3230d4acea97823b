//! Conditions that cases put on a node. Each lasts until its guard is dropped.

use std::ffi::OsString;

use crate::{Finally, Lab, Node, tool};

impl Lab {
    /// Silently drops everything between these nodes and the API server. They still reach each other and the clients.
    pub fn cut_off_from_api<'a>(&'a self, nodes: &[&Node]) -> Finally<impl FnMut() + use<'a>> {
        let mut rules = String::new();
        for node in nodes {
            let address = node.addresses().v4;
            rules += &format!("add rule ip outage input ip saddr {address} tcp dport 6443 drop\n");
            rules += &format!("add rule ip outage output ip daddr {address} tcp sport 6443 drop\n");
        }
        self.control().nft(&format!(
            "add table ip outage
             add chain ip outage input {{ type filter hook input priority 0; }}
             add chain ip outage output {{ type filter hook output priority 0; }}
             {rules}"
        ));
        Finally(|| drop(self.control().nft("delete table ip outage")))
    }

    /// A `PATH` whose nft answers as a kernel without a module does, whenever the shell's `condition` holds.
    /// The condition finds nft's script in `$input`.
    pub fn path_with_refusing_nft(&self, name: &str, condition: &str) -> OsString {
        let script = format!(
            r#"#!/bin/sh
input=$(cat)
if {condition}; then
    echo 'Error: Could not process rule: No such file or directory' >&2
    exit 1
fi
printf '%s\n' "$input" | exec {} "$@"
"#,
            tool("nft").display()
        );
        let source = self.write(&format!("{name}/source"), script);
        // By another process, or a fork of this one could still have the file open when it is run.
        self.control().sh(&format!("install {} {}", source.display(), source.with_file_name("nft").display()));
        format!("{}:/usr/sbin:/usr/bin", self.dir().join(name).display()).into()
    }
}

impl Node {
    /// Adds the links of a running Cilium: its own, and a pod's.
    pub fn imitate_cilium(&self) -> Finally<impl FnMut() + '_> {
        self.ip("link add cilium_host type bridge
                 link add lxc0123456789ab up type veth peer name pod-end
                 link set pod-end up");
        Finally(|| drop(self.ip("link delete cilium_host\nlink delete lxc0123456789ab")))
    }
}
