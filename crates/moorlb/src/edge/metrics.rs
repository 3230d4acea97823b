//! `/metrics` and `/healthz`.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use moorlb_edge::Metrics;
use prometheus_client::encoding::text::encode;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;

pub(super) async fn serve(address: SocketAddr, metrics: Metrics) -> Result<()> {
    let listener = TcpListener::bind(address).await;
    let listener =
        listener.map_err(|error| anyhow!("cannot serve metrics at {address} ({error}): change --metrics-address"))?;
    let mut registry = Registry::with_prefix("moorlb");
    registry.register_collector(Box::new(metrics));
    let registry = Arc::new(registry);
    let scrape = async move || {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = encode(&mut text, &registry);
        ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
    };
    let routes = Router::new().route("/metrics", get(scrape)).route("/healthz", get(async || "ok\n"));
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(())
}
