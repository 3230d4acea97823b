//! A node's end of the tunnel.

use moorlb_api::node_set::NodeSet;
use moorlb_api::steer::{TunnelGap, TunnelReport};
use moorlb_net::Family;
use moorlb_net::health::Verdict;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TunnelEnd {
    pub(crate) problem: Option<String>,
    pub(crate) port: u16,
    pub(crate) key_id: String,
    pub(crate) mtu: u32,
    gaps: Vec<TunnelGap>,
}

impl TunnelEnd {
    /// The least that IPv6 allows, and the most that a VXLAN link takes.
    const MTUS: (u32, u32) = (1280, 65_000);

    pub(super) fn parse(report: &TunnelReport) -> Self {
        let TunnelReport { problem, port, key_id, mtu, gaps, .. } = report.clone();
        Self { problem, port, key_id, mtu: mtu.clamp(Self::MTUS.0, Self::MTUS.1), gaps }
    }

    /// Why packets of this family would not get from the tunnel to the node's pods.
    pub(crate) fn gap(&self, family: Family, host_network: bool) -> Option<&str> {
        self.find(family, |scope| host_network || scope != TunnelGap::HOST_PODS)
    }

    /// Why the node could not send on replies of this family.
    pub(crate) fn unrouted(&self, family: Family) -> Option<&str> {
        self.find(family, |scope| scope == TunnelGap::LINK)
    }

    fn find(&self, family: Family, applies: impl Fn(&str) -> bool) -> Option<&str> {
        self.gaps.iter().find(|gap| applies(&gap.scope) && gap.family == family.to_string()).map(|gap| &*gap.cause)
    }
}

/// The nodes that a report lists under each verdict.
pub(crate) fn tunnel_verdicts(report: &TunnelReport) -> impl Iterator<Item = (&NodeSet, Verdict)> {
    [&report.working, &report.no_fragments, &report.narrow, &report.unanswered].into_iter().zip(Verdict::OF_TUNNEL)
}
