//! Whether the API server would tell this process of a change to a Service or its endpoints.

use std::collections::BTreeSet;
use std::time::Duration;

use kube::Client;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::{ApiError, request};

const KINDS: [&str; 2] = ["Service", "EndpointSlice"];
const CHECK_INTERVAL: Duration = Duration::from_secs(4);
const CHECK_TIMEOUT: Duration = Duration::from_secs(6);

pub(crate) struct Contact {
    /// The kinds whose watch is established.
    watching: BTreeSet<String>,
    server_answers: bool,
    verdict: watch::Sender<bool>,
}

impl Contact {
    pub(crate) fn new() -> Self {
        Self { watching: BTreeSet::new(), server_answers: true, verdict: watch::Sender::new(false) }
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<bool> {
        self.verdict.subscribe()
    }

    pub(crate) fn set_watching(&mut self, kind: String, is_watching: bool) {
        if is_watching {
            self.watching.insert(kind);
        } else {
            self.watching.remove(&kind);
        }
    }

    pub(crate) fn set_server_answers(&mut self, answers: bool) {
        self.server_answers = answers;
    }

    /// Wakes the receivers only if the verdict has changed.
    pub(crate) fn publish(&self, is_synced: bool) {
        let verdict = is_synced && self.server_answers && KINDS.iter().all(|kind| self.watching.contains(*kind));
        if *self.verdict.borrow() != verdict {
            self.verdict.send_replace(verdict);
        }
    }

    /// The health check, which runs only while someone has subscribed.
    pub(crate) fn check(&self, client: Client) -> HealthCheck {
        HealthCheck { client, verdict: self.verdict.clone() }
    }
}

/// TCP keepalives end at the first proxy, and a server that hangs has a kernel that answers them.
pub(crate) struct HealthCheck {
    client: Client,
    verdict: watch::Sender<bool>,
}

impl HealthCheck {
    /// Waits for the next check, and returns whether the server answered it. A refusal is an answer.
    pub(crate) async fn next(&self) -> bool {
        sleep(CHECK_INTERVAL).await;
        while self.verdict.is_closed() {
            sleep(CHECK_INTERVAL).await;
        }
        let answer = timeout(CHECK_TIMEOUT, request(self.client.apiserver_version())).await;
        matches!(answer, Ok(Ok(_) | Err(ApiError::Refused { code: ..500, .. })))
    }
}
