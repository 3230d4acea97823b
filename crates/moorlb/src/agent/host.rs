//! Watches the host itself: its listeners, and whatever in its set-up can stop traffic.

use anyhow::{Result, bail};
use ipnet::IpNet;
use moorlb_agent::HostFacts;
use moorlb_api::host::HostReport;
use moorlb_api::report::{Finding, NodeReportStatus};
use moorlb_kernel::{conntrack, host, listeners, nft};
use moorlb_net::rules::Route;
use moorlb_net::{Family, Links};

use super::firewall::Firewall;

/// A CNI whose eBPF programs can carry packets past netfilter.
struct BypassingCni {
    name: &'static str,
    /// Its own link, which stays behind when it is uninstalled.
    link: &'static str,
    /// How it names its pods' links: this, and so many hexadecimal digits.
    pod_link: (&'static str, usize),
}

const BYPASSING_CNIS: [BypassingCni; 2] = [
    BypassingCni { name: "Cilium", link: "cilium_host", pod_link: ("lxc", 12) },
    BypassingCni { name: "Calico's eBPF data plane", link: "bpfin.cali", pod_link: ("cali", 11) },
];

/// The bridges of Flannel and the bridge plugin, of kubenet and of kube-router.
const POD_BRIDGES: [&str; 3] = ["cni0", "cbr0", "kube-bridge"];

pub(super) struct Host {
    facts: HostReport,
    /// What the last inspection found, and for which pod networks.
    set_up: NodeReportStatus,
    pod_networks: Vec<IpNet>,
    firewall: Firewall,
}

pub(crate) fn require_capabilities() -> Result<()> {
    let missing = host::missing_capabilities();
    if !missing.is_empty() {
        bail!("this needs the capabilities {}: run as root, or add them to the container", missing.join(" and "));
    }
    Ok(())
}

/// If the kernel cannot tell, all count as in use, so that a drain runs to its timeout.
pub(super) fn in_use(routes: Vec<Route>) -> Vec<Route> {
    conntrack::in_use(&routes).inspect_err(|error| tracing::debug!(%error, "cannot list connections")).unwrap_or(routes)
}

impl Host {
    pub(super) fn new(metrics_port: Option<u16>, firewall: Firewall) -> Self {
        let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
        Self {
            facts: HostReport {
                kernel,
                nft: nft::version().unwrap_or_default(),
                metrics_port,
                ..HostReport::default()
            },
            set_up: NodeReportStatus::default(),
            pod_networks: Vec::new(),
            firewall,
        }
    }

    /// Reads the listeners and, if given the node's pod networks, the rest of the set-up.
    pub(super) fn inspect(
        &mut self,
        pod_networks: Option<Vec<IpNet>>,
        firewall: Option<(Links, Vec<IpNet>)>,
    ) -> HostFacts {
        if let Some(pod_networks) = pod_networks {
            self.pod_networks = pod_networks;
            self.set_up = self.read_set_up();
        }
        if let Some((links, pod_networks)) = firewall {
            self.firewall.tend(&links, &pod_networks);
        }
        let mut set_up = self.set_up.clone();
        set_up.findings.extend(self.firewall.findings());
        set_up.firewall = self.firewall.report();
        HostFacts {
            listeners: listeners::read(),
            ephemeral_ports: listeners::ephemeral_ports(),
            pod_networks: self.pod_networks.clone(),
            set_up,
            mark: self.firewall.wanted_mark(),
            tunnel_gaps: self.firewall.tunnel_gaps.clone(),
        }
    }

    fn read_set_up(&self) -> NodeReportStatus {
        let links = host::links_in("dev");
        let bypassing_cni = BYPASSING_CNIS.iter().find(|cni| cni.is_in_use(&links));
        let facts = HostReport {
            ipvs: links.iter().any(|link| link == "kube-ipvs0"),
            strict_arp: host::sysctl("net.ipv4.conf.all.arp_ignore").is_some_and(|level| level != "0"),
            wireless: host::links_in("wireless"),
            ..self.facts.clone()
        };
        NodeReportStatus {
            bypassing_cni: bypassing_cni.map(|cni| cni.name.to_owned()),
            can_masquerade: bypassing_cni.is_some(),
            findings: self.findings(&links),
            host: Some(facts),
            ..NodeReportStatus::default()
        }
    }

    fn findings(&self, links: &[String]) -> Vec<Finding> {
        let mut findings = Vec::new();
        let has_pods = |family: &Family| self.pod_networks.iter().any(|network| Family::of(network.addr()) == *family);
        let families = Family::BOTH.into_iter().filter(has_pods);
        findings.extend(families.clone().filter_map(host::forwarding_off).map(|sysctl| Finding {
            reason: "ForwardingOff".to_owned(),
            message: format!("{sysctl} is 0, so no packet from outside reaches a pod."),
            remedy: format!("Run sysctl -w {sysctl}=1, and keep it in /etc/sysctl.d."),
        }));
        if let Some(bridge) = POD_BRIDGES.into_iter().find(|bridge| links.iter().any(|link| link == bridge)) {
            findings.extend(families.filter_map(|family| unfiltered(bridge, family)));
        }
        findings
    }
}

impl BypassingCni {
    /// Only a pod that it has connected shows that it runs.
    fn is_in_use(&self, links: &[String]) -> bool {
        let (prefix, digits) = self.pod_link;
        let is_id = |id: &str| id.len() == digits && id.chars().all(|digit| digit.is_ascii_hexdigit());
        links.iter().any(|link| link == self.link)
            && links.iter().any(|link| link.strip_prefix(prefix).is_some_and(is_id))
    }
}

/// A reply that is bridged from pod to pod must cross netfilter to be translated back.
fn unfiltered(bridge: &str, family: Family) -> Option<Finding> {
    let sysctl = format!("net.bridge.bridge-nf-call-{}", if family == Family::V4 { "iptables" } else { "ip6tables" });
    host::sysctl(&sysctl).is_none_or(|value| value == "0").then(|| Finding {
        reason: "BridgeNetfilterOff".to_owned(),
        message: format!(
            "{family} packets on the bridge {bridge} bypass netfilter, so a pod cannot reach a Service's pods on its \
             own node."
        ),
        remedy: format!(
            "Run modprobe br_netfilter and sysctl -w {sysctl}=1, and keep them in /etc/modules-load.d and \
             /etc/sysctl.d."
        ),
    })
}
