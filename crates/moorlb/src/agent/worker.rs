//! A thread for work that blocks, so that the agent's loop never waits for it.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};
use moorlb_agent::Event;
use tokio::sync::{mpsc, oneshot};

/// An error ends the agent.
pub(super) type Events = mpsc::UnboundedSender<Result<Event>>;

type Job<T> = Box<dyn FnOnce(&mut T) + Send>;

/// Runs jobs on a value of its own, in their order. Nothing joins the thread.
pub(super) struct Worker<T> {
    jobs: mpsc::UnboundedSender<Job<T>>,
    events: Events,
}

impl<T: Send + 'static> Worker<T> {
    pub(super) fn start(name: &'static str, mut state: T, events: &Events) -> io::Result<Self> {
        let (jobs, mut queue) = mpsc::unbounded_channel::<Job<T>>();
        let failures = events.clone();
        std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            while let Some(job) = queue.blocking_recv() {
                if catch_unwind(AssertUnwindSafe(|| job(&mut state))).is_err() {
                    failures.send(Err(anyhow!("the {name} thread has ended"))).ok();
                    return;
                }
            }
        })?;
        Ok(Self { jobs, events: events.clone() })
    }

    pub(super) fn run(&self, job: impl FnOnce(&mut T) + Send + 'static) {
        // A thread that has ended has said so.
        self.jobs.send(Box::new(job)).ok();
    }

    /// The job's result comes back to the agent's loop.
    pub(super) fn ask(&self, job: impl FnOnce(&mut T) -> Event + Send + 'static) {
        let events = self.events.clone();
        self.run(move |state| drop(events.send(Ok(job(state)))));
    }

    /// Waits for the jobs so far.
    pub(super) async fn finish(&self) {
        let (done, finished) = oneshot::channel::<()>();
        self.run(|_| drop(done));
        finished.await.ok();
    }
}
