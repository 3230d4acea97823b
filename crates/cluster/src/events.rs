//! Events on Services, written in the background so that they never delay a status.

use k8s_openapi::api::core::v1::ObjectReference;
use kube::Client;
use kube::runtime::events::{self, EventType, Recorder, Reporter};
use moorlb_api::names::MANAGER;
use moorlb_plan::model::Service;
use tokio::sync::mpsc;

use crate::write;

const QUEUE: usize = 1024;
const LONGEST_MESSAGE: usize = 1024;
/// The API wants every Event to name what its writer was doing.
const ACTION: &str = "Reconcile";

pub struct Event {
    service: ObjectReference,
    is_normal: bool,
    pub(crate) reason: String,
    pub(crate) message: String,
}

#[derive(Clone)]
pub struct Events(mpsc::Sender<Box<Event>>);

impl Events {
    pub fn start(client: Client) -> Self {
        let (sender, mut queue) = mpsc::channel::<Box<Event>>(QUEUE);
        tokio::spawn(async move {
            let reporter = Reporter::from(MANAGER);
            while let Some(event) = queue.recv().await {
                let Event { service, is_normal, reason, message } = *event;
                let type_ = if is_normal { EventType::Normal } else { EventType::Warning };
                let event =
                    events::Event { type_, reason, note: Some(message), action: ACTION.into(), secondary: None };
                // A recorder counts a reason that it has seen as a repeat, and drops the new message.
                let recorder = Recorder::new(client.clone(), reporter.clone());
                if let Err(error) = write(recorder.publish(&event, &service)).await {
                    tracing::debug!(%error, "cannot write an Event");
                }
            }
        });
        Self(sender)
    }

    /// Events are a courtesy: in a flood, those that do not fit the queue are dropped.
    pub fn publish(&self, event: Box<Event>) {
        self.0.try_send(event).ok();
    }
}

pub fn about(service: &Service, is_normal: bool, reason: &str, message: &str) -> Box<Event> {
    let service = ObjectReference {
        api_version: Some("v1".to_owned()),
        kind: Some("Service".to_owned()),
        namespace: Some(service.key.namespace().to_owned()),
        name: Some(service.key.name().to_owned()),
        uid: Some(service.uid.clone()),
        ..ObjectReference::default()
    };
    let message = message[..message.floor_char_boundary(LONGEST_MESSAGE)].to_owned();
    Box::new(Event { service, is_normal, reason: reason.to_owned(), message })
}
