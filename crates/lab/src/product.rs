//! Installs and runs MoorLB, with the roles that it ships with.

mod holder;
mod metrics;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::api::{documents, items, text};
use crate::{Daemon, Host, Lab, Must, Node, Output, eventually};

const NAMESPACE: &str = "moorlb-system";
const RBAC: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/rbac.yaml");

/// Whom a MoorLB process runs as.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Account {
    Controller,
    Agent,
    /// Both of their roles, for `moorlb run`.
    Both,
    /// Another ServiceAccount in `moorlb-system`.
    Named(&'static str),
    Admin,
}

/// The `moorlb` binary that cargo built next to the running program.
pub fn binary_beside_this_one() -> PathBuf {
    std::env::current_exe().must("find its own program").with_file_name("moorlb")
}

impl Lab {
    /// Installs MoorLB, starts a controller and an agent on every node, and waits until all serve.
    pub fn start_moorlb(&self) {
        self.start_moorlb_with(&[], &[]);
    }

    pub fn start_moorlb_with(&self, controller_args: &[&str], agent_args: &[&str]) {
        let controller = self.start_controller(controller_args);
        let agents: Vec<Daemon> = self.nodes().iter().map(|node| self.start_agent(node, agent_args)).collect();
        for (node, agent) in self.nodes().iter().zip(&agents) {
            agent.wait_until("serves", || self.has_lease(node));
        }
        assert!(controller.is_running(), "the controller has exited:\n{}", controller.log_tail(20));
    }

    pub fn has_lease(&self, node: &Node) -> bool {
        !self.api().get("Lease", &format!("{NAMESPACE}/moorlb-agent-{}", node.name())).is_null()
    }

    /// An agent takes up to a second to see a new listener.
    pub fn reports_listener(&self, node: &Node, port: u16) -> bool {
        let report = self.api().get("NodeReport", node.name());
        items(&report["status"]["listeners"]).iter().any(|listener| listener["port"] == port)
    }

    /// Whether `node` reports a verdict, in both families, on its direct path to `other`.
    pub fn has_probed(&self, node: &Node, other: &Node) -> bool {
        let link = self.api().get("NodeReport", node.name())["status"]["steer"]["links"][0].take();
        let lists = |family: &str| link[family].as_object().into_iter().flat_map(|reach| reach.values());
        ["ipv4", "ipv6"].into_iter().all(|family| lists(family).flat_map(items).any(|name| name == other.name()))
    }

    /// Starts `moorlb controller` beside the API server. Each call adds a replica.
    pub fn start_controller(&self, args: &[&str]) -> Daemon {
        let mut command = self.moorlb_command(self.control(), Account::Controller);
        command.arg("controller").args(args);
        self.control().spawn("moorlb", command)
    }

    /// Starts `moorlb agent` on a node.
    pub fn start_agent(&self, node: &Node, args: &[&str]) -> Daemon {
        self.start_on_node(node, Account::Agent, "agent", args)
    }

    /// What [`Lab::start_agent`] runs, for a case that changes its environment.
    pub fn agent_command(&self, node: &Node) -> Command {
        self.node_command(node, Account::Agent, "agent")
    }

    /// Starts `moorlb run` on a node.
    pub fn start_run(&self, node: &Node, args: &[&str]) -> Daemon {
        self.start_on_node(node, Account::Both, "run", args)
    }

    /// The controller that was started last.
    #[track_caller]
    pub fn controller(&self) -> Daemon {
        self.control().daemon("moorlb")
    }

    /// The `agent` or `run` process that was started last on a node.
    #[track_caller]
    pub fn agent(&self, node: &Node) -> Daemon {
        node.daemon("moorlb")
    }

    /// Runs a MoorLB command as the administrator, on the LAN client.
    pub fn moorlb(&self, args: &[&str]) -> Output {
        self.moorlb_on(self.client(), args)
    }

    pub fn moorlb_on(&self, host: &Host, args: &[&str]) -> Output {
        host.run(self.moorlb_command(host, Account::Admin).args(args))
    }

    /// Runs `moorlb cleanup` on a node.
    pub fn cleanup(&self, node: &Node) -> Output {
        self.moorlb_on(node, &["cleanup", "--state-dir", &node.state_dir().to_string_lossy()])
    }

    /// The binary with `KUBECONFIG` set and no arguments, for [`Host::run`] or [`Host::spawn`].
    pub fn moorlb_command(&self, host: &Host, account: Account) -> Command {
        let mut command = host.command(self.binary());
        command.env("KUBECONFIG", self.kubeconfig(account));
        command
    }

    pub fn binary(&self) -> &Path {
        &self.moorlb
    }

    /// A kubeconfig for `account`. Any but the administrator's installs MoorLB first.
    pub fn kubeconfig(&self, account: Account) -> PathBuf {
        let name = match account {
            Account::Controller => "moorlb-controller",
            Account::Agent => "moorlb-agent",
            Account::Both => "moorlb-run",
            Account::Named(name) => name,
            Account::Admin => return self.admin_kubeconfig().to_owned(),
        };
        self.install();
        let path = format!("/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{name}/token");
        let request = json!({"spec": {"expirationSeconds": 30 * 24 * 3600}});
        let reply = self.api().request("POST", &path, Some(&request)).must(format_args!("get a token for {name}"));
        // A file of its own, since a process may be reading the last one.
        let file = format!("{name}-{:08x}", rand::random::<u32>());
        self.control_plane().kubeconfig(&file, text(&reply["status"]["token"]))
    }

    /// Applies the CRDs and `deploy/rbac.yaml`, once.
    pub fn install(&self) {
        self.installed.call_once(|| {
            let before = self.api().created_count();
            let crds = documents(&self.moorlb(&["manifests", "--crds"]).stdout_or_panic("`moorlb manifests --crds`"));
            crds.iter().for_each(|crd| drop(self.api().apply_value(crd)));
            self.apply_roles();
            for crd in &crds {
                let name = text(&crd["metadata"]["name"]);
                eventually(&format!("{name} is established"), || {
                    let stored = self.api().get("CustomResourceDefinition", name);
                    let established = |c: &Value| c["type"] == "Established" && c["status"] == "True";
                    items(&stored["status"]["conditions"]).iter().any(established)
                });
            }
            self.api().forget_created_since(before);
        });
    }

    fn apply_roles(&self) {
        let both = json!({"kind": "ServiceAccount", "name": "moorlb-run", "namespace": NAMESPACE});
        self.api().apply_value(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}}));
        self.api().apply_value(&json!({
            "apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "moorlb-run", "namespace": NAMESPACE},
        }));
        for mut object in documents(&fs::read_to_string(RBAC).must("read deploy/rbac.yaml")) {
            if let Some(subjects) = object.get_mut("subjects").and_then(Value::as_array_mut)
                && subjects.iter().any(|s| s["name"] == "moorlb-controller" || s["name"] == "moorlb-agent")
            {
                subjects.push(both.clone());
            }
            self.api().apply_value(&object);
        }
    }

    fn start_on_node(&self, node: &Node, account: Account, subcommand: &str, args: &[&str]) -> Daemon {
        let mut command = self.node_command(node, account, subcommand);
        command.args(args);
        node.spawn("moorlb", command)
    }

    fn node_command(&self, node: &Node, account: Account, subcommand: &str) -> Command {
        let mut command = self.moorlb_command(node, account);
        command.args([subcommand, "--node-name", node.name(), "--state-dir"]).arg(node.state_dir());
        command
    }
}
