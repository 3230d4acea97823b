//! A real Kubernetes cluster in network namespaces, for MoorLB's tests, benchmarks and demo. Internal; never shipped.
//!
//! etcd, kube-apiserver, kube-controller-manager and kube-proxy are the real programs. There is no kubelet: a pod is
//! a namespace, a Pod object and a small server inside this process. The lab needs root and `scripts/setup.sh`.
//!
//! ```text
//! outside 198.51.100.3 ── router 192.0.2.1 ─┬─ control 192.0.2.2 (API server, controller)
//!                                           ├─ client  192.0.2.3
//!                                           ├─ node1   192.0.2.11 ── pods 10.42.1.0/24
//!                                           └─ node2   192.0.2.12 ── pods 10.42.2.0/24
//! ```
//!
//! Every link is dual-stack: `192.0.2.N` is also `2001:db8::1:N`. `192.0.2.64` and above, and `2001:db8::/112`, are
//! left for pools. `outside` also has every [`Lab::numbered_client`]. No namespace has a route out of the lab.
//!
//! Calls block, and panic with an explanation when the lab itself fails.
//!
//! ```no_run
//! use moorlb_lab::{KubeProxy, Lab, eventually};
//!
//! // In a test: env!("CARGO_BIN_EXE_moorlb").
//! let lab = Lab::builder("target/debug/moorlb").nodes(2).kube_proxy(KubeProxy::None).start();
//! lab.start_moorlb();
//!
//! lab.pod("web-1", "web", lab.node(0)).port(9011).start();
//! let service = lab.service("web").tcp(9012, 9011).apply();
//!
//! for address in service.wait_for_addresses(4) {
//!     let answer = eventually("the Service answers", || lab.client().fetch_tcp((address, 9012)));
//!     assert_eq!(answer.server, "web-1");
//! }
//! ```

mod api;
pub mod bgp;
mod cases;
pub mod chaos;
mod clients;
mod control_plane;
mod daemon;
mod dial;
mod faults;
mod guest;
mod host;
mod lab;
mod lan;
pub mod load;
mod networks;
mod node;
mod pod;
mod product;
mod sandbox;
mod server;
mod servers;
mod service;
mod slice;
pub mod stats;
mod tools;
mod wait;

pub use api::{Api, ApiError};
pub use cases::{Case, Finally};
pub use control_plane::Write;
pub use daemon::{Daemon, cpu_time_of, status_kib};
pub use dial::{Answer, Connection, Dial, Failure, Flow};
pub use guest::{Guest, Uplink};
pub use host::{Host, Output};
pub use lab::{Builder, Lab};
pub use lan::{Addresses, Lan, Link};
pub use networks::{
    Advertiser, Attached, Captured, DhcpLease, DhcpProgram, DhcpServer, Hypervisors, Iptables, NeighborCapture, Ufw,
    Vpn,
};
pub use node::{KubeProxy, Node, PodNetwork};
pub use pod::{Pod, PodBuilder};
pub use product::{Account, binary_beside_this_one};
pub use rustix::process::Signal;
pub use serde_json::{Value, json};
pub use server::Server;
pub use servers::API_ADDRESSES;
pub use service::{Condition, Service, ServiceBuilder};
pub use tools::tool;
pub use wait::{Check, assert_mentions, consistently, equal, eventually, moment, within};

/// Turns a failure of the lab itself into a panic that says what was being done.
pub(crate) trait Must<T> {
    fn must(self, doing: impl std::fmt::Display) -> T;
}

impl<T, E: std::fmt::Display> Must<T> for Result<T, E> {
    #[track_caller]
    fn must(self, doing: impl std::fmt::Display) -> T {
        match self {
            Ok(value) => value,
            Err(error) => panic!("the lab could not {doing}: {error}"),
        }
    }
}

/// Locks through poison: one failed case must not fail those after it.
pub(crate) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
