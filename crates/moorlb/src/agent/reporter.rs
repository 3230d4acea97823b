//! Writes the node's NodeReport when it changes, and renews the Lease that says that the agent is alive.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use moorlb_api::report::NodeReportStatus;
use moorlb_cluster::lease::{AGENT_LEASE_RENEWAL as RENEW, renew_agent_lease};
use moorlb_cluster::report::write_report;
use moorlb_cluster::{ApiError, Cluster};
use moorlb_plan::model::Node;
use tokio::sync::watch;
use tokio::time::Instant;

const RETRY: Duration = Duration::from_secs(1);
/// How long the first Lease waits for the probes. Without their verdicts, a node that joins would have every Service
/// that it serves say "still being probed", and take that back a moment later.
const LONGEST_PROBING: Duration = Duration::from_secs(5);
/// Every agent reads each report whole, so a long one is written less often.
const REST_PER_HOLDING: Duration = Duration::from_millis(2);
const LONGEST_REST: Duration = Duration::from_secs(3);

pub(super) struct Reporter(watch::Sender<Option<Offer>>);

#[derive(Clone, PartialEq)]
struct Offer {
    /// The Node owns both objects, so that they go when it does.
    owner: OwnerReference,
    status: NodeReportStatus,
    /// What the watch shows.
    stored: Option<NodeReportStatus>,
    is_probing: bool,
}

impl Reporter {
    pub(super) fn start(cluster: &Cluster) -> Self {
        let (sender, offers) = watch::channel(None);
        tokio::spawn(report(cluster.clone(), offers));
        Self(sender)
    }

    /// Call it every second or so. The Lease is renewed only on a call, so it lapses if the agent's loop hangs.
    pub(super) fn offer(
        &self,
        node: &Node,
        status: NodeReportStatus,
        stored: Option<&NodeReportStatus>,
        is_probing: bool,
    ) {
        let owner = OwnerReference {
            api_version: "v1".to_owned(),
            kind: "Node".to_owned(),
            name: node.name.clone(),
            uid: node.uid.clone(),
            ..OwnerReference::default()
        };
        self.0.send_replace(Some(Offer { owner, status, stored: stored.cloned(), is_probing }));
    }
}

async fn report(cluster: Cluster, mut offers: watch::Receiver<Option<Offer>>) {
    let (mut written, mut renewed, mut failing) = (None::<Offer>, None::<Instant>, false);
    let mut first_offer = None;
    while offers.changed().await.is_ok() {
        let Some(offer) = offers.borrow_and_update().clone() else { continue };
        let may_wait = first_offer.get_or_insert_with(Instant::now).elapsed() < LONGEST_PROBING;
        let mut rest = Duration::ZERO;
        // The report goes first: the controller trusts it once the Lease exists.
        let outcome = async {
            // A watch that lags can show an old report that happens to be the wanted one, so a change always counts.
            let changed = written.as_ref().is_some_and(|last| last.status != offer.status);
            if changed || (written.as_ref() != Some(&offer) && offer.stored.as_ref() != Some(&offer.status)) {
                write_report(&cluster, &offer.owner.name, &offer.owner.uid, offer.status.clone()).await?;
                let holdings = offer.status.l2.as_ref().map_or(0, |l2| l2.holdings.len());
                rest = (REST_PER_HOLDING * holdings as u32).min(LONGEST_REST);
            }
            if renewed.map_or(!(offer.is_probing && may_wait), |renewed| renewed.elapsed() >= RENEW) {
                renew_agent_lease(&cluster, &offer.owner.name, &offer.owner.uid).await?;
                renewed = Some(Instant::now());
            }
            Ok::<_, ApiError>(())
        };
        match outcome.await {
            Ok(()) => {
                (written, failing) = (Some(offer), false);
                tokio::time::sleep(rest).await;
            }
            Err(error) => {
                if !std::mem::replace(&mut failing, true) {
                    tracing::warn!(%error, "cannot report; trying again");
                }
                tokio::time::sleep(RETRY).await;
            }
        }
    }
}
