//! Watches against a stand-in for the API server, on loopback.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use moorlb_cluster::{Cluster, Watches};
use moorlb_plan::{Key, Snapshot};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::timeout;

#[derive(Clone, Copy, PartialEq)]
enum Server {
    Up,
    Failing,
    /// Its connections stay open, as they do behind a proxy.
    Silent,
}

async fn answer(uri: Uri, mut state: watch::Receiver<Server>) -> Response {
    if *state.wait_for(|state| *state != Server::Silent).await.unwrap() == Server::Failing {
        return StatusCode::INTERNAL_SERVER_ERROR.into_response();
    }
    if uri.path() == "/version" {
        return StatusCode::FORBIDDEN.into_response();
    }
    if uri.query().unwrap().contains("watch=true") {
        let end = async move {
            state.wait_for(|state| *state == Server::Failing).await.map_or(Ok::<_, Infallible>(""), |_| Ok(""))
        };
        return Body::from_stream(futures::stream::once(end)).into_response();
    }
    let service = |name| json!({"metadata": {"namespace": "a", "name": name}, "spec": {"type": "LoadBalancer"}});
    let items = if uri.path().ends_with("/services") { vec![service("kept"), service("dropped")] } else { Vec::new() };
    json!({"metadata": {"resourceVersion": "5"}, "items": items}).to_string().into_response()
}

async fn watches(state: watch::Receiver<Server>, until_synced: Snapshot) -> Watches {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let config = kube::Config::new(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
    let routes = axum::Router::new().fallback(async move |uri| answer(uri, state).await);
    tokio::spawn(axum::serve(listener, routes).into_future());
    Watches::new(&Cluster::new(config.try_into().unwrap(), "", ""), until_synced)
        .with_projection::<Service>(|key, service| (key.name() != "dropped").then_some(service))
        .with::<EndpointSlice>()
}

#[tokio::test]
async fn the_first_sync_is_measured_against_the_starting_snapshot() {
    let server = watch::Sender::new(Server::Up);
    let mut cached = Snapshot::default();
    cached.services.entry(Key::new("a", "gone")).or_default();
    let mut first = watches(server.subscribe(), cached).await;
    assert_eq!(first.changed().await.unwrap().services, [Key::new("a", "gone"), Key::new("a", "kept")].into());
    let mut restarted = watches(server.subscribe(), first.snapshot().clone()).await;
    assert!(restarted.changed().await.unwrap().is_empty() && restarted.is_synced());
}

#[tokio::test]
async fn contact_is_lost_while_the_server_fails_or_is_silent() {
    let server = watch::Sender::new(Server::Up);
    let mut watches = watches(server.subscribe(), Snapshot::default()).await;
    let mut contact = watches.contact();
    assert!(!*contact.borrow());
    watches.changed().await.unwrap();
    let story = async {
        for state in [Server::Up, Server::Failing, Server::Up, Server::Silent, Server::Up] {
            server.send_replace(state);
            contact.wait_for(|contact| *contact == (state == Server::Up)).await.unwrap();
        }
    };
    tokio::select! {
        // Less than a watch's own timeout, which would end a silence too.
        outcome = timeout(Duration::from_secs(55), story) => outcome.unwrap(),
        changes = watches.changed() => panic!("a relist of the same objects gave {changes:?}"),
    }
}
