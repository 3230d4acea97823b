//! A snapshot that follows the cluster.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use moorlb_plan::Snapshot;
use moorlb_plan::metallb::Translated;
use moorlb_plan::model::Changes;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::changes::{Tracked, affects_services};
use crate::contact::{Contact, HealthCheck};
use crate::kinds::{self, Kind, name_missing_crd};
use crate::startup::Refusals;
use crate::updates::{Update, updates};
use crate::{ApiError, Cluster, metallb};

/// Stands for all of MetalLB's kinds among those not listed yet.
const METALLB: &str = "MetalLB";
const QUEUE: usize = 1024;
/// Failures further apart than this are not of one outage.
const OUTAGE_GAP: Duration = Duration::from_secs(10);

/// Dropping it ends the watches.
pub struct Watches {
    cluster: Cluster,
    tracked: Tracked,
    /// What is shown until every kind has been listed, so that nobody sees one kind without the others.
    until_synced: Option<Snapshot>,
    unlisted: BTreeSet<String>,
    contact: Contact,
    sender: mpsc::Sender<Message>,
    messages: mpsc::Receiver<Message>,
    tasks: JoinSet<()>,
}

type Edit = Box<dyn FnOnce(&mut Tracked) + Send>;

enum Message {
    Changed(Edit),
    Listed { kind: String, edit: Edit },
    Watching { kind: String, is_watching: bool },
    ServerAnswers(bool),
    Refused(ApiError),
}

impl From<Translated> for Message {
    fn from(translated: Translated) -> Self {
        Self::Listed { kind: METALLB.to_owned(), edit: Box::new(|tracked| tracked.set_metallb(translated)) }
    }
}

impl Watches {
    /// `until_synced` is the snapshot until every kind has been listed.
    pub fn new(cluster: &Cluster, until_synced: Snapshot) -> Self {
        let (sender, messages) = mpsc::channel(QUEUE);
        let contact = Contact::new();
        let mut tasks = JoinSet::new();
        tasks.spawn(check_health(contact.check(cluster.client.clone()), sender.clone()));
        Self {
            cluster: cluster.clone(),
            tracked: Tracked::default(),
            until_synced: Some(until_synced),
            unlisted: BTreeSet::new(),
            contact,
            sender,
            messages,
            tasks,
        }
    }

    pub fn with<K: Kind>(self) -> Self {
        self.with_projection::<K>(|_, value| Some(value))
    }

    /// Keeps only what `project` makes of each value. An object for which it has `None` counts as absent.
    pub fn with_projection<K: Kind>(
        mut self,
        project: impl Fn(&K::Key, K::Value) -> Option<K::Value> + Send + 'static,
    ) -> Self {
        self.unlisted.insert(K::kind(&()).into_owned());
        let unreadables = self.cluster.unreadables.clone();
        let updates = updates(&K::api(&self.cluster), K::selection(), move |name, decoded| {
            unreadables.note(&K::kind(&()), &name, decoded.as_ref());
            let mut entry = kinds::entry::<K>(name, decoded);
            entry.value = entry.value.and_then(|value| project(&entry.key, value)).map(K::compact);
            entry
        });
        self.tasks.spawn(forward::<K>(self.cluster.clone(), updates, self.sender.clone()));
        self
    }

    /// Adds MetalLB's pools and peers to MoorLB's own, whenever the cluster has any.
    pub fn with_metallb(mut self) -> Self {
        self.unlisted.insert(METALLB.to_owned());
        self.tasks.spawn(metallb::follow(self.cluster.clone(), self.sender.clone()));
        self
    }

    pub fn snapshot(&self) -> &Snapshot {
        self.until_synced.as_ref().unwrap_or(&self.tracked.snapshot)
    }

    pub fn is_synced(&self) -> bool {
        self.until_synced.is_none()
    }

    /// True while the snapshot is synced, the watches of Services and EndpointSlices are established, and the API
    /// server answers. Like the snapshot, it moves only while [`Self::changed`] is awaited.
    pub fn contact(&self) -> watch::Receiver<bool> {
        self.contact.subscribe()
    }

    /// Takes in all that has arrived, and returns the keys that have changed since the last return.
    ///
    /// The first return is the sync itself. It is measured against `until_synced`, and only it may be empty. Renewed
    /// Leases and traffic counters reach the snapshot without counting as changes.
    ///
    /// Fails only if a first list is refused in a way that an operator must mend; the watches go on all the same.
    /// Safe to cancel.
    pub async fn changed(&mut self) -> Result<Changes, ApiError> {
        let mut batch = Vec::new();
        loop {
            self.messages.recv_many(&mut batch, QUEUE).await;
            let mut outcome = Ok(());
            for message in batch.drain(..) {
                outcome = self.take_in(message).and(outcome);
            }
            // A kind that has been listed since it was refused is no obstacle.
            if !self.unlisted.is_empty() {
                outcome?;
            }
            let is_first = match self.until_synced.take_if(|_| self.unlisted.is_empty()) {
                Some(earlier) => {
                    self.tracked.count_from(earlier);
                    true
                }
                None => false,
            };
            self.contact.publish(self.is_synced());
            if is_first || (self.is_synced() && !self.tracked.changes.is_empty()) {
                return Ok(std::mem::take(&mut self.tracked.changes));
            }
        }
    }

    /// For those who plan everything afresh: waits for the sync, or for a change that [`affects_services`]. Safe to
    /// cancel.
    pub async fn plan_outdated(&mut self) -> Result<(), ApiError> {
        loop {
            let was_synced = self.is_synced();
            let changes = self.changed().await?;
            if !was_synced || affects_services(&changes, self.snapshot()) {
                return Ok(());
            }
        }
    }

    fn take_in(&mut self, message: Message) -> Result<(), ApiError> {
        match message {
            Message::Changed(edit) => edit(&mut self.tracked),
            Message::Listed { kind, edit } => {
                self.unlisted.remove(&kind);
                edit(&mut self.tracked);
            }
            Message::Watching { kind, is_watching } => self.contact.set_watching(kind, is_watching),
            Message::ServerAnswers(answers) => self.contact.set_server_answers(answers),
            Message::Refused(error) => return Err(error),
        }
        Ok(())
    }
}

async fn forward<K: Kind>(
    cluster: Cluster,
    mut updates: BoxStream<'static, Update<K::Key, K::Value>>,
    messages: mpsc::Sender<Message>,
) {
    let kind = || K::kind(&()).into_owned();
    let mut failures = Failures::new(cluster, kind());
    while let Some(update) = updates.next().await {
        let message = match update {
            Update::Listed(list) => {
                failures.before_first_list = None;
                Message::Listed { kind: kind(), edit: Box::new(|tracked| tracked.relist::<K>(list)) }
            }
            Update::Changed(entry) => Message::Changed(Box::new(|tracked| tracked.apply::<K>(entry))),
            Update::Watching => Message::Watching { kind: kind(), is_watching: true },
            Update::Interrupted(error) => match failures.review(error.map(name_missing_crd::<K>)).await {
                Ok(()) => Message::Watching { kind: kind(), is_watching: false },
                Err(error) => Message::Refused(error),
            },
        };
        if messages.send(message).await.is_err() {
            return;
        }
    }
}

async fn check_health(check: HealthCheck, messages: mpsc::Sender<Message>) {
    while messages.send(Message::ServerAnswers(check.next().await)).await.is_ok() {}
}

/// The failed requests for one kind.
struct Failures {
    cluster: Cluster,
    kind: String,
    before_first_list: Option<Refusals>,
    in_this_outage: u64,
    last: Instant,
}

impl Failures {
    fn new(cluster: Cluster, kind: String) -> Self {
        Self { cluster, kind, before_first_list: Some(Refusals::default()), in_this_outage: 0, last: Instant::now() }
    }

    /// Returns the error if it is final, and otherwise logs it now and then.
    async fn review(&mut self, error: Option<ApiError>) -> Result<(), ApiError> {
        let Some(error) = error else { return Ok(()) };
        if let Some(refusals) = &mut self.before_first_list
            && refusals.is_final(&error, &self.cluster).await
        {
            return Err(error);
        }
        if self.last.elapsed() > OUTAGE_GAP {
            self.in_this_outage = 0;
        }
        self.in_this_outage += 1;
        self.last = Instant::now();
        if self.in_this_outage % 30 == 2 {
            tracing::warn!(kind = self.kind, %error, "cannot watch; going on with what is known");
        }
        Ok(())
    }
}
