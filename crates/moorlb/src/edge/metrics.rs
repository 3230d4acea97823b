//! `/metrics`, `/healthz` and `/readyz`.

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use tokio::sync::watch;

use crate::metrics::scrape;

pub(super) fn routes(metrics: moorlb_edge::Metrics, ready: watch::Receiver<bool>) -> Router {
    let readiness = async move || match *ready.borrow() {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "starting or stopping\n"),
    };
    Router::new()
        .route("/metrics", scrape(metrics))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
}
