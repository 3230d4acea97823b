//! Whether a daemon that is starting should give up on a refusal.
//!
//! An API server that is starting too refuses everything, until it has read its roles and CRDs.

use crate::retry::Backoff;
use crate::{ApiError, Cluster, request};

/// Tries `call` until it succeeds, or is refused in a way that only an operator can mend.
pub async fn until_answered<T, F>(cluster: &Cluster, call: impl Fn() -> F) -> Result<T, ApiError>
where
    F: Future<Output = Result<T, ApiError>>,
{
    let mut refusals = Refusals::default();
    let mut backoff = Backoff::default();
    let mut failures = 0_u64;
    loop {
        let error = match call().await {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        if refusals.is_final(&error, cluster).await {
            return Err(error);
        }
        failures += 1;
        if failures % 15 == 2 {
            tracing::warn!(%error, "waiting");
        }
        backoff.wait().await;
    }
}

/// Follows one request that is tried again and again.
#[derive(Default)]
pub(crate) struct Refusals {
    /// The server has said that it is ready, and has not been away since.
    was_ready: bool,
}

impl Refusals {
    /// True for a refusal that only an operator can mend, from a server that was ready before the request was sent.
    pub(crate) async fn is_final(&mut self, error: &ApiError, cluster: &Cluster) -> bool {
        if error.is_permanent() && self.was_ready {
            return true;
        }
        self.was_ready = error.is_permanent() && is_ready(cluster).await;
        false
    }
}

/// Everyone may ask this, once the server has read its roles.
async fn is_ready(cluster: &Cluster) -> bool {
    let Ok(question) = http::Request::get("/readyz").body(Vec::new()) else { return true };
    let answer = request(cluster.client.request_text(question)).await;
    !matches!(
        answer,
        Err(ApiError::Unreachable(_) | ApiError::Proxy(_) | ApiError::Refused { code: 403 | 429 | 500.., .. })
    )
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

    use axum::http::StatusCode;

    use super::*;

    /// A server that answers `/readyz` with the status that is stored.
    async fn cluster(status: Arc<AtomicU16>) -> Cluster {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = kube::Config::new(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
        let answer = async move || StatusCode::from_u16(status.load(Relaxed)).unwrap();
        let routes = axum::Router::new().route("/readyz", axum::routing::get(answer));
        tokio::spawn(axum::serve(listener, routes).into_future());
        Cluster::new(config.try_into().unwrap(), "", "")
    }

    #[tokio::test]
    async fn a_refusal_counts_only_if_the_server_was_ready_before_it() {
        let readiness = Arc::new(AtomicU16::new(0));
        let (cluster, mut refusals) = (cluster(Arc::clone(&readiness)).await, Refusals::default());
        let (refused, away) =
            (ApiError::Refused { code: 403, message: String::new() }, ApiError::Unreachable("".into()));
        let story = [
            ("it has not read its roles", 403, &refused, false),
            ("it is not ready", 500, &refused, false),
            ("it is still not ready", 500, &refused, false),
            ("it may have become ready just after the refusal", 200, &refused, false),
            ("it has gone again", 200, &away, false),
            ("it is back", 200, &refused, false),
            ("it means it", 200, &refused, true),
        ];
        for (step, status, error, is_final) in story {
            readiness.store(status, Relaxed);
            assert_eq!(refusals.is_final(error, &cluster).await, is_final, "{step}");
        }
    }

    #[tokio::test]
    async fn credentials_that_are_refused_everywhere_are_final() {
        let (cluster, mut refusals) = (cluster(Arc::new(401.into())).await, Refusals::default());
        let unknown = ApiError::Refused { code: 401, message: String::new() };
        assert!(!refusals.is_final(&unknown, &cluster).await && refusals.is_final(&unknown, &cluster).await);
    }
}
