//! Leader election on one Lease. Every write names the version that it replaces, and time is measured only on this
//! machine's monotonic clock, so the replicas' clocks need not agree.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use moorlb_api::names::{LEADER_LEASE, SETTINGS};
use moorlb_plan::Settings;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::startup::Refusals;
use crate::{ApiError, Cluster, read, write};

/// How long the others wait for a silent leader.
const DURATION: Duration = Duration::from_secs(15);
/// How long a leader goes on without a renewal. What is left of [`DURATION`] lets its last writes land.
const DEADLINE: Duration = Duration::from_secs(10);
const RENEW: Duration = Duration::from_secs(4);
const RETRY: Duration = Duration::from_secs(1);

pub struct Election {
    cluster: Cluster,
    identity: String,
    settings: String,
    /// The Lease's last resource version, and when it was first seen.
    observed: Option<(Option<String>, Instant)>,
    /// When the last successful claim was begun.
    claimed: Option<Instant>,
}

impl Election {
    pub fn new(cluster: &Cluster, settings: &Settings) -> Self {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Self {
            cluster: cluster.clone(),
            identity: format!("{host}_{:08x}", rand::random::<u32>()),
            settings: serde_json::to_string(settings).unwrap_or_default(),
            observed: None,
            claimed: None,
        }
    }

    pub async fn win(&mut self) -> Result<(), ApiError> {
        let mut refusals = Refusals::default();
        loop {
            match self.claim().await {
                Ok(true) => return Ok(()),
                Err(error) if self.observed.is_none() && refusals.is_final(&error, &self.cluster).await => {
                    return Err(error);
                }
                Err(error) => tracing::debug!(%error, "cannot claim the lead"),
                Ok(false) => {}
            }
            sleep(RETRY).await;
        }
    }

    /// Renews the Lease, and returns once this replica may no longer act as the leader.
    pub async fn hold(&mut self) {
        let mut pause = RENEW;
        while let Some(claimed) = self.claimed {
            let renew = async {
                sleep(pause).await;
                self.claim().await
            };
            pause = tokio::select! {
                biased;
                () = sleep_until(claimed + DEADLINE) => return,
                outcome = renew => match outcome {
                    Ok(true) => RENEW,
                    Ok(false) => return,
                    Err(_) => RETRY,
                },
            };
        }
    }

    /// Lets another replica take over at once.
    pub async fn resign(&self) {
        let release = async {
            let mut lease = read::get(&self.leases(), LEADER_LEASE).await.ok()??;
            lease.spec.as_mut()?.holder_identity.take_if(|holder| *holder == self.identity)?;
            self.leases().replace(LEADER_LEASE, &PostParams::default(), &lease).await.ok()
        };
        if self.claimed.is_some() {
            timeout(Duration::from_secs(2), release).await.ok();
        }
    }

    fn leases(&self) -> Api<Lease> {
        self.cluster.own()
    }

    /// False if another replica holds the Lease.
    async fn claim(&mut self) -> Result<bool, ApiError> {
        let begun = Instant::now();
        let found = read::get(&self.leases(), LEADER_LEASE).await?;
        let version = found.as_ref().and_then(ResourceExt::resource_version);
        self.observed.take_if(|(seen, _)| *seen != version);
        let unchanged_for = self.observed.get_or_insert_with(|| (version.clone(), Instant::now())).1.elapsed();

        let mut lease = found.unwrap_or_default();
        let spec = lease.spec.get_or_insert_default();
        let now = MicroTime(Timestamp::now());
        match spec.holder_identity.as_deref().filter(|holder| !holder.is_empty()) {
            Some(holder) if holder == self.identity => {}
            Some(_) if unchanged_for < DURATION => return Ok(false),
            _ => {
                spec.holder_identity = Some(self.identity.clone());
                spec.acquire_time = Some(now.clone());
                spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
            }
        }
        spec.renew_time = Some(now);
        spec.lease_duration_seconds = Some(DURATION.as_secs() as i32);
        lease.metadata.name = Some(LEADER_LEASE.to_owned());
        lease.annotations_mut().insert(SETTINGS.to_owned(), self.settings.clone());
        match version {
            Some(_) => write(self.leases().replace(LEADER_LEASE, &PostParams::default(), &lease)).await?,
            None => write(self.leases().create(&PostParams::default(), &lease)).await?,
        };
        self.claimed = Some(begun);
        Ok(true)
    }
}
