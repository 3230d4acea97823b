//! Watches the host itself: its listeners, and whatever in its set-up can stop traffic.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use moorlb_api::report::{Finding, HostListener, NodeReportStatus};
use moorlb_kernel::host::{self, DroppingChain};
use moorlb_kernel::{listeners, nft};
use moorlb_net::{Family, Listener, Protocol};
use moorlb_plan::model::Node;
use moorlb_plan::{Snapshot, text};

const INSPECT_EVERY: Duration = Duration::from_secs(5);
/// Keeps the NodeReport small on a host with thousands of sockets. Ports that Services want are always reported.
const MOST_IDLE_LISTENERS: usize = 256;

/// Links that give away a CNI whose eBPF programs can carry packets past netfilter.
const BYPASSING_CNIS: [(&str, &str); 2] = [("cilium_host", "Cilium"), ("bpfin.cali", "Calico's eBPF data plane")];

pub(super) struct Host {
    listeners: Vec<Listener>,
    findings: Vec<Finding>,
    bypassing_cni: Option<&'static str>,
    inspected: Option<Instant>,
    /// Listing chains is dear beside kube-proxy, so it is done once for each nftables generation.
    dropping_chains: (Option<u32>, Vec<DroppingChain>),
}

pub(crate) fn require_capabilities() -> Result<()> {
    let missing = host::missing_capabilities();
    if !missing.is_empty() {
        bail!("this needs the capabilities {}: run as root, or add them to the container", missing.join(" and "));
    }
    Ok(())
}

impl Host {
    pub(super) fn new() -> Self {
        let (listeners, findings, dropping_chains) = Default::default();
        Self { listeners, findings, bypassing_cni: None, inspected: None, dropping_chains }
    }

    pub(super) fn listeners(&self) -> &[Listener] {
        &self.listeners
    }

    /// Returns whether the listeners have changed.
    pub(super) fn observe(&mut self, node: Option<&Node>) -> bool {
        if self.inspected.is_none_or(|inspected| inspected.elapsed() > INSPECT_EVERY) {
            self.inspect(node);
        }
        std::mem::replace(&mut self.listeners, listeners::read()) != self.listeners
    }

    pub(super) fn inspect(&mut self, node: Option<&Node>) {
        self.inspected = Some(Instant::now());
        let generation = nft::generation().ok();
        if generation != self.dropping_chains.0 {
            self.dropping_chains = (generation, host::dropping_nftables_chains().unwrap_or_default());
        }
        let links = host::links_in("dev");
        let has_link = |name: &str| links.iter().any(|link| link == name);
        self.bypassing_cni = BYPASSING_CNIS.iter().find(|(link, _)| has_link(link)).map(|(_, cni)| *cni);

        let pod_networks = node.map_or(&[][..], |node| &node.pod_networks);
        let families = Family::BOTH.into_iter().filter(|f| pod_networks.iter().any(|n| Family::of(n.addr()) == *f));
        let chains = self.dropping_chains.1.iter().cloned().chain(host::dropping_legacy_chains());
        self.findings = chains.map(|chain| dropping(&chain)).collect();
        self.findings.extend(families.filter_map(host::forwarding_off).map(|sysctl| Finding {
            reason: "ForwardingOff".to_owned(),
            message: format!("{sysctl} is 0, so no packet from outside reaches a pod."),
            remedy: format!("Run sysctl -w {sysctl}=1, and keep it in /etc/sysctl.d."),
        }));
    }

    /// The host's part of the node's report.
    pub(super) fn report(&self, snapshot: &Snapshot) -> NodeReportStatus {
        let ephemeral = listeners::ephemeral_ports();
        let mut room = MOST_IDLE_LISTENERS;
        let mut wanted = None;
        let reported = self.listeners.iter().filter(|Listener { port, .. }| {
            // Every DNS lookup opens such a socket for a moment, and must not cost an API write.
            let fleeting = port.protocol == Protocol::Udp && ephemeral.contains(&port.number);
            if !fleeting && room > 0 {
                room -= 1;
                return true;
            }
            let ports = || snapshot.services.values().flat_map(|service| &service.ports).map(|port| port.port);
            wanted.get_or_insert_with(|| ports().collect::<std::collections::HashSet<_>>()).contains(port)
        });
        let entry = |Listener { port, address }: &Listener| HostListener {
            protocol: port.protocol.to_string(),
            port: port.number,
            address: *address,
        };
        NodeReportStatus {
            listeners: reported.map(entry).collect(),
            bypassing_cni: self.bypassing_cni.map(str::to_owned),
            findings: self.findings.clone(),
            ..NodeReportStatus::default()
        }
    }
}

fn dropping(chain: &DroppingChain) -> Finding {
    let (place, command) = match chain {
        DroppingChain::Legacy { program } => (
            format!("Chain FORWARD of {program}"),
            format!("{program} -A FORWARD -m conntrack --ctstate DNAT -j ACCEPT"),
        ),
        DroppingChain::Nftables { family, table, chain } => {
            let command = match (*family, table.as_str(), chain.as_str()) {
                ("ip", "filter", "FORWARD") => "iptables -A FORWARD -m conntrack --ctstate DNAT -j ACCEPT".to_owned(),
                ("ip6", "filter", "FORWARD") => "ip6tables -A FORWARD -m conntrack --ctstate DNAT -j ACCEPT".to_owned(),
                _ => format!("nft add rule {family} {table} {chain} ct status dnat accept"),
            };
            (format!("Chain {} of table {family} {}", text::quote(chain), text::quote(table)), command)
        }
    };
    Finding {
        reason: "ForwardPolicyDrop".to_owned(),
        message: format!("{place} has policy drop, so connections time out unless one of its rules accepts them."),
        // Appended, so that a NetworkPolicy's rules still come first.
        remedy: format!("Accept translated packets there: {command}"),
    }
}
