//! Why a node does not answer for a Service.

use std::fmt;

use moorlb_compat::servicelb;
use moorlb_net::PortRange;

use crate::assign::claims::Claim;
use crate::budget::MOST_FRONTENDS;
use crate::eligibility::{Ineligible, NotServing};
use crate::model::Key;
use crate::topology::MissingFamily;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Cause<'a> {
    Ineligible(Ineligible),
    NotEnabled,
    OtherLbPool(&'a str),
    NoAddress,
    MissingFamily(MissingFamily<'a>),
    IpvsWithoutIpMode,
    NotOnInterfaces,
    OutsidePool(&'a str),
    NotRequested,
    Port(PortRange, Holder<'a>),
    NotServing(NotServing<'a>),
    NoLocalEndpoint,
    Frozen,
    OverLimit(u16),
    OverBudget,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Holder<'a> {
    Reserved,
    Process,
    Pod(&'a Key),
    Service(&'a Key),
    Claim(Claim<'a>),
    /// MoorLB's `agent` or `controller`.
    MoorLb(&'static str),
}

impl Cause<'_> {
    pub(super) fn is_conflict(&self) -> bool {
        matches!(self, Self::Port(..))
    }
}

impl fmt::Display for Cause<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ineligible(cause) => cause.fmt(f),
            Self::NotEnabled => write!(f, "lacks {}=true, and some node has that label", servicelb::ENABLE[0]),
            Self::OtherLbPool(pool) => write!(f, "lacks the Service's label {}={pool}", servicelb::POOL[0]),
            Self::NoAddress => f.write_str("has no InternalIP or ExternalIP of the Service's IP family"),
            Self::MissingFamily(cause) => cause.fmt(f),
            Self::IpvsWithoutIpMode => f.write_str(
                "before Kubernetes 1.30, kube-proxy's IPVS mode would put the node's address on every other node; \
                 upgrade Kubernetes, or give the Service an address from an AddressPool",
            ),
            Self::NotOnInterfaces => f.write_str(
                "has no address of the Service's IP family on spec.interfaces of the AddressPool named nodes",
            ),
            Self::OutsidePool(pool) => write!(f, "has no address in spec.addresses of the AddressPool named {pool}"),
            Self::NotRequested => f.write_str("does not have the address that the Service names"),
            Self::Port(port, Holder::Reserved) => {
                write!(f, "port {port} is reserved for the host (the controller's --reserved-ports)")
            }
            Self::Port(port, Holder::Process) => {
                write!(f, "port {port} is held by a process listening on the host (ss -lnp 'sport = {}')", port.first)
            }
            Self::Port(port, Holder::Pod(pod)) => write!(f, "port {port} is a hostPort of pod {pod}"),
            Self::Port(port, Holder::Service(service)) => write!(f, "port {port} is held by Service {service}"),
            Self::Port(port, Holder::Claim(claim)) => write!(f, "port {port} is held by {claim}"),
            Self::Port(port, Holder::MoorLb(part)) => write!(
                f,
                "port {port} is held by MoorLB itself, for its {part}'s metrics; move those with the chart's value \
                 {part}.port, or with --metrics-address"
            ),
            Self::NotServing(cause) => cause.fmt(f),
            Self::NoLocalEndpoint => {
                f.write_str("runs no ready pod of the Service, whose externalTrafficPolicy is Local")
            }
            Self::Frozen => f.write_str("the Service gets no new node until its request can be met"),
            Self::OverBudget => {
                write!(
                    f,
                    "a Service gets at most {MOST_FRONTENDS} ports on node addresses, counted over all its nodes, and a range counts as 16"
                )
            }
            Self::OverLimit(most) => write!(f, "a Service gets at most {most} nodes (the controller's --max-nodes)"),
        }
    }
}
