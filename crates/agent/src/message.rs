//! What the agent is told, and what it asks for.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use moorlb_announce::health::PathTotals;
use moorlb_api::bgp::BgpReport;
use moorlb_api::l2::{Conflict, Holding, LeaseReport};
use moorlb_api::report::{Finding, NodeReportStatus};
use moorlb_api::steer::{ServiceTraffic, TunnelGap};
use moorlb_net::endpoint::{CheckTargets, Failures};
use moorlb_net::health::{Fitness, Hop, Probe, Seen, Verdict};
use moorlb_net::mark::Mark;
use moorlb_net::rules::{Neighbors, NodeRules, Outcome, Route, RuleChanges, ServiceId, Services, Traffic};
use moorlb_net::tunnel::Secret;
use moorlb_net::{Frontend, Links, Listener, Mac};
use moorlb_plan::bgp::Speaker;
use moorlb_plan::model::Changes;
use moorlb_plan::node::L2Plan;

pub enum Event {
    /// The deadline has come.
    Timer,
    /// The snapshot has changed, and is the API server's.
    Cluster(Changes),
    /// Whether the watches are current.
    Contact(bool),
    /// The cluster's secret has been read, or has changed.
    Secret(Secret),
    Host(Box<HostFacts>),
    /// Those of the routes asked about that have open connections.
    Connections(Vec<Route>),
    L2(L2Facts),
    Leases(Vec<LeaseReport>),
    /// Why replies cannot be routed through a pool's link, if they cannot.
    ReturnPaths(Option<String>),
    Bgp(BgpReport),
    /// The endpoints that fail this node's health check.
    Endpoints(Failures),
    Nft(NftReply),
    Ebpf(Result<EbpfReply, EbpfError>),
    ReportWritten(Result<(), String>),
    LeaseRenewed(Result<(), String>),
}

#[derive(Debug)]
pub enum Command {
    /// Answered by [`Event::Host`]. Without `set_up`, only the listeners are read again.
    InspectHost {
        set_up: Option<Vec<IpNet>>,
        /// The links and pod networks by which to judge the host's firewall. Without them it is left alone.
        firewall: Option<(Links, Vec<IpNet>)>,
    },
    /// Answered by [`Event::Connections`].
    FindConnections(Vec<Route>),
    /// Answered by [`Event::Nft`]. There is one at a time.
    Nft(NftJob),
    /// Answered by [`Event::Ebpf`]. There is one at a time.
    Ebpf(EbpfJob),
    SendProbes(Vec<Probe>),
    /// Takes the eBPF program off every link.
    RemoveEbpf,
    L2(Arc<L2Plan>),
    /// Before the first [`Self::L2`]: the nodes that failed an earlier agent's health check. They must answer first.
    PresumeUnreachable(BTreeSet<String>),
    Fitness(Fitness),
    Bgp(Arc<Speaker>),
    /// With the verdicts that new targets start from. Answered by [`Event::Endpoints`], and again at each change.
    CheckEndpoints(Arc<CheckTargets>, Failures),
    /// Answered by [`Event::ReportWritten`].
    WriteReport(Owner, Arc<NodeReportStatus>),
    /// Answered by [`Event::LeaseRenewed`].
    RenewLease(Owner),
    /// Unless the snapshot has `changed`, the file need only be marked as current.
    SaveCache {
        changed: bool,
    },
    /// The kernel matches the plan again, this long after Services were planned.
    InSync {
        took: Duration,
    },
    /// For the metrics.
    Publish {
        status: Arc<NodeReportStatus>,
        frontends: usize,
        counters: Arc<Counters>,
        dropped: Dropped,
    },
    /// The agent cannot work, for this reason.
    Exit(String),
}

/// The Node that owns the NodeReport and the Lease, so that they go when it does.
#[derive(Clone, Debug, PartialEq)]
pub struct Owner {
    pub name: String,
    pub uid: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HostFacts {
    pub listeners: Vec<Listener>,
    pub ephemeral_ports: RangeInclusive<u16>,
    /// The pod networks for which the host's set-up was inspected.
    pub pod_networks: Vec<IpNet>,
    /// What that inspection has found.
    pub set_up: NodeReportStatus,
    /// MoorLB's packet mark, if the host's firewall asks for it.
    pub mark: Option<Mark>,
    /// What that firewall keeps from the tunnel.
    pub tunnel_gaps: Vec<TunnelGap>,
}

/// What the layer-2 thread knows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct L2Facts {
    pub links: Links,
    /// The nodes that fail the health check.
    pub unreachable: BTreeSet<String>,
    /// The MAC from which each bonded neighbour last answered.
    pub answering: BTreeMap<String, Mac>,
    pub holdings: Arc<Vec<Holding>>,
    pub conflicts: Vec<Conflict>,
    /// By link, the nodes whose agent is at work there, though none of its heartbeats arrive.
    pub unheard: BTreeMap<String, BTreeSet<String>>,
    pub problem: Option<String>,
}

#[derive(Debug)]
pub enum NftJob {
    /// Replaces the tables.
    Load(Arc<NodeRules>, Services),
    Update(Arc<NodeRules>, RuleChanges),
    /// Postpones the tables' expiry.
    Renew,
    /// Looks for someone else's changes and, with `resurvey`, for features that the kernel has gained.
    Check {
        resurvey: bool,
    },
    /// Reads the counters of dropped packets.
    Count,
}

#[derive(Debug)]
pub enum NftReply {
    Done,
    /// With the parts of nftables that the kernel lacks.
    Loaded(Vec<Finding>),
    /// Someone else has changed the tables.
    Damaged,
    /// The kernel takes more of the rules than it did.
    Outdated,
    Counted(Dropped),
    Failed(String),
}

#[derive(Debug)]
pub enum EbpfJob {
    /// Has the verifier accept the program, unless it has already.
    Open,
    Load(Arc<Neighbors>, Services),
    Update(Arc<Neighbors>, RuleChanges),
    /// Postpones the program's expiry and, with `repair`, attaches it where it is missing.
    Renew {
        repair: bool,
    },
    ReadAnswers,
    /// Reads what real traffic has done on each hop.
    Watch,
    Count,
}

/// Whether the maps have a frontend, and no pod on this node for it.
pub(crate) type Podless = Box<dyn Fn(&Frontend) -> bool + Send>;

pub enum EbpfReply {
    /// `inherited` if an earlier agent's frontends are in the maps.
    Opened {
        inherited: bool,
        podless: Podless,
    },
    Applied(Outcome),
    Renewed,
    /// Tells of each probe whether it has been answered since the last reading.
    Answers(Box<dyn Fn(&Probe) -> bool + Send>),
    Seen(BTreeMap<Hop, Seen>),
    Counted {
        /// By link index: the tcx program that runs before MoorLB's.
        preceding_programs: BTreeMap<u32, String>,
        traffic: BTreeMap<ServiceId, Traffic>,
        flow_table_fill: f64,
        dropped: Dropped,
    },
}

#[derive(Clone, Debug)]
pub struct EbpfError {
    pub cause: String,
    /// This process would get the same answer again.
    pub is_lasting: bool,
}

/// Packets that were dropped or refused, by reason.
pub type Dropped = BTreeMap<&'static str, u64>;

/// What eBPF has counted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Counters {
    /// Of every Service that has had traffic.
    pub traffic: Vec<ServiceTraffic>,
    /// From 0 to 1.
    pub flow_table_fill: Option<f64>,
    pub paths: PathCounters,
    /// By the tunnel.
    pub dropped: Dropped,
}

/// Of the paths from this node, since the agent started.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PathCounters {
    /// By whether it is the tunnel: how many have each verdict now.
    pub verdicts: BTreeMap<(bool, Verdict), usize>,
    pub probing: PathTotals,
    pub opened: u64,
    pub completed: u64,
    pub strayed: u64,
}
