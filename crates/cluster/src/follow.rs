//! Following the objects of one kind: a list, then watches, and a new list whenever those were interrupted.
//!
//! kube's watcher would go on after any interruption, and fails a whole list for one object.

use std::pin::Pin;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{AsyncBufRead, AsyncBufReadExt, StreamExt};
use kube::api::{ListParams, WatchParams};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::{Instant, timeout_at};

use crate::decode::{self, Head, Name};
use crate::read::{Collection, Page};
use crate::retry::Backoff;
use crate::watch_timeout::{self, WatchTimeout};
use crate::{ApiError, request};

/// A watch that has lasted this long ends a run of failures.
const STEADY: Duration = Duration::from_secs(5);

pub(crate) enum Event {
    /// One object of a list.
    Item(Box<RawValue>),
    /// The list is complete, and replaces all that was known.
    Listed,
    /// The server has accepted a watch.
    Watching,
    Changed(Box<RawValue>),
    Deleted(Name),
    /// A new list follows. There is no error if a watch has only ended out of time.
    Interrupted(Option<ApiError>),
}

/// Never ends, and backs off by itself after an error.
pub(crate) fn follow(collection: Collection, selection: ListParams) -> BoxStream<'static, Event> {
    Follower::new(collection, selection, watch_timeout::LONGEST).events()
}

struct Follower {
    collection: Collection,
    selection: ListParams,
    state: State,
    /// The resource version up to which everything has been passed on.
    version: String,
    timeout: WatchTimeout,
    backoff: Backoff,
}

enum State {
    BackingOff,
    PageDue { next: Option<String> },
    Listing { items: std::vec::IntoIter<Box<RawValue>>, next: Option<String> },
    WatchDue,
    Watching { body: Pin<Box<dyn AsyncBufRead + Send>>, since: Instant },
}

#[derive(Deserialize)]
struct Line {
    #[serde(rename = "type")]
    kind: String,
    object: Box<RawValue>,
}

impl Follower {
    fn new(collection: Collection, selection: ListParams, timeout: Duration) -> Self {
        Self {
            collection,
            selection,
            state: State::PageDue { next: None },
            version: String::new(),
            timeout: WatchTimeout::new(timeout),
            backoff: Backoff::default(),
        }
    }

    fn events(self) -> BoxStream<'static, Event> {
        let next = async |mut follower: Self| loop {
            let event = match follower.step().await {
                Ok(None) => continue,
                Ok(Some(event)) => event,
                Err(error) => {
                    follower.timeout.fail();
                    follower.start_over(Some(error))
                }
            };
            return Some((event, follower));
        };
        futures::stream::unfold(self, next).boxed()
    }

    fn start_over(&mut self, error: Option<ApiError>) -> Event {
        if matches!(self.state, State::Watching { since, .. } if since.elapsed() >= STEADY) {
            self.backoff = Backoff::default();
        }
        self.state = State::BackingOff;
        Event::Interrupted(error)
    }

    async fn step(&mut self) -> Result<Option<Event>, ApiError> {
        match &mut self.state {
            State::BackingOff => {
                self.backoff.wait().await;
                self.state = State::PageDue { next: None };
            }
            State::PageDue { next } => {
                let Page { metadata, items } = self.collection.page(&self.selection, next.take()).await?;
                self.version = metadata.resource_version.unwrap_or_default();
                self.state = State::Listing { items: items.unwrap_or_default().into_iter(), next: metadata.continue_ };
            }
            State::Listing { items, next } => match items.next() {
                Some(json) => return Ok(Some(Event::Item(json))),
                None if next.is_some() => self.state = State::PageDue { next: next.take() },
                None => {
                    self.state = State::WatchDue;
                    return Ok(Some(Event::Listed));
                }
            },
            State::WatchDue => {
                let params = WatchParams {
                    label_selector: self.selection.label_selector.clone(),
                    field_selector: self.selection.field_selector.clone(),
                    timeout: Some(self.timeout.length().as_secs() as u32),
                    ..WatchParams::default()
                };
                let call = self.collection.requests.watch(&params, &self.version).map_err(kube::Error::BuildRequest)?;
                let since = Instant::now();
                let body = Box::pin(request(self.collection.client.request_stream(call)).await?);
                self.state = State::Watching { body, since };
                return Ok(Some(Event::Watching));
            }
            State::Watching { body, since } => {
                let deadline = *since + self.timeout.length() + watch_timeout::GRACE;
                let mut line = Vec::new();
                match timeout_at(deadline, body.read_until(b'\n', &mut line)).await {
                    Ok(Ok(1..)) => return self.read(&decode::text(line)),
                    end if self.timeout.end(since.elapsed(), matches!(end, Ok(Ok(0)))) => {
                        self.state = State::WatchDue;
                        self.backoff = Backoff::default();
                    }
                    _ => {
                        tracing::debug!(path = self.collection.requests.url_path, "the watch was cut; listing again");
                        return Ok(Some(self.start_over(None)));
                    }
                }
            }
        }
        Ok(None)
    }

    fn read(&mut self, line: &str) -> Result<Option<Event>, ApiError> {
        let Line { kind, object } = serde_json::from_str(line).map_err(kube::Error::SerdeError)?;
        if kind == "ERROR" {
            return Err(serde_json::from_str(object.get())
                .map_or_else(kube::Error::SerdeError, kube::Error::Api)
                .into());
        }
        let mut head = Head::of(object.get());
        if head.resource_version.is_empty() {
            return Err(ApiError::Unreachable("a watch event has no resource version".to_owned()));
        }
        self.version = std::mem::take(&mut head.resource_version);
        Ok(match kind.as_str() {
            "ADDED" | "MODIFIED" => Some(Event::Changed(object)),
            "DELETED" => Some(Event::Deleted(head.into_name())),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use axum::http::Uri;
    use k8s_openapi::api::core::v1::Node;
    use kube::Api;
    use tokio::sync::mpsc;
    use tokio::time::sleep;

    use super::*;

    /// The queries that a follower sends to a server which ends each watch after `lasts`, and how often it
    /// was interrupted.
    async fn first_queries(timeout: Duration, lasts: Duration) -> (Vec<String>, usize) {
        let (sender, mut queries) = mpsc::unbounded_channel();
        let answer = async move |uri: Uri| {
            let query = uri.query().unwrap().to_owned();
            sender.send(query.clone()).ok();
            if !query.contains("watch=true") {
                return r#"{"metadata":{"resourceVersion":"5"},"items":[]}"#;
            }
            sleep(lasts).await;
            "{\"type\":\"BOOKMARK\",\"object\":{\"metadata\":{\"resourceVersion\":\"9\"}}}\n"
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = kube::Config::new(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        let nodes = Collection::of(&Api::<Node>::all(config.try_into().unwrap()));
        let interruptions = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&interruptions);
        tokio::spawn(Follower::new(nodes, ListParams::default(), timeout).events().for_each(move |event| {
            counter.fetch_add(matches!(event, Event::Interrupted(_)).into(), Relaxed);
            std::future::ready(())
        }));
        let mut first = Vec::new();
        for _ in 0..3 {
            first.push(queries.recv().await.unwrap().rsplit('&').take(1).collect());
        }
        (first, interruptions.load(Relaxed))
    }

    #[tokio::test]
    async fn a_renewal_lists_nothing_and_is_no_interruption() {
        let (queries, interruptions) = first_queries(Duration::from_secs(1), Duration::from_secs(1)).await;
        assert_eq!(queries, ["limit=250", "resourceVersion=5", "resourceVersion=9"]);
        assert_eq!(interruptions, 0);
    }

    #[tokio::test]
    async fn a_watch_that_ends_early_is_followed_by_a_list() {
        assert_eq!(
            first_queries(watch_timeout::LONGEST, Duration::ZERO).await.0,
            ["limit=250", "resourceVersion=5", "limit=250"]
        );
    }
}
