//! The names that MoorLB reads and writes on Kubernetes objects.

pub const NAMESPACE: &str = "moorlb-system";
/// The field manager of every write.
pub const MANAGER: &str = "moorlb";

pub const CLASS: &str = "moorlb.io/lb";
pub const EDGE_CLASS: &str = "moorlb.io/edge";

/// The built-in pool: the nodes' own addresses.
pub const NODES_POOL: &str = "nodes";

pub const LEADER_LEASE: &str = "moorlb-controller";
/// On the leader's Lease: its settings, so that `explain` plans exactly as it does.
pub const SETTINGS: &str = "moorlb.io/settings";
/// Followed by the node's name. The Lease exists while that node's agent is alive.
pub const AGENT_LEASE_PREFIX: &str = "moorlb-agent-";

/// The Secret whose [`KEY_FIELD`] authenticates the agents' heartbeats.
pub const KEY_SECRET: &str = "moorlb-key";
pub const KEY_FIELD: &str = "key";

/// Service annotations.
pub mod annotation {
    pub const PREFIX: &str = "moorlb.io/";
    pub const POOL: &str = "moorlb.io/pool";
    pub const ADDRESSES: &str = "moorlb.io/addresses";
    pub const SHARING_KEY: &str = "moorlb.io/sharing-key";
    pub const FORWARDING: &str = "moorlb.io/forwarding";
    pub const NODE_SELECTOR: &str = "moorlb.io/node-selector";
    pub const RELEASE: &str = "moorlb.io/release";
    pub const EDGE_BALANCE: &str = "moorlb.io/edge-balance";
    pub const EDGE_PROXY_PROTOCOL: &str = "moorlb.io/edge-proxy-protocol";
    pub const ALL: [&str; 8] =
        [POOL, ADDRESSES, SHARING_KEY, FORWARDING, NODE_SELECTOR, RELEASE, EDGE_BALANCE, EDGE_PROXY_PROTOCOL];

    pub const SOURCE_RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
}

/// Service conditions.
pub mod condition {
    pub const READY: &str = "moorlb.io/Ready";
    /// Its message is the record of what the Service holds. It survives a rival clearing `status.loadBalancer`.
    pub const ASSIGNED: &str = "moorlb.io/Assigned";
}

/// `status.loadBalancer.ingress[].ports[].error` of a port that someone else holds.
pub const PORT_ERROR: &str = "moorlb.io/PortConflict";

pub const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
pub const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
pub const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";
