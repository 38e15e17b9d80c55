//! Keeps one place in the pool filled. It replaces a worker that has died, with backoff, one that `recycle` says is
//! worn, and one that is older than the restart of a resource.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{info, warn};

use super::process::{Shared, Worker};
use super::session::Inbox;
use crate::config::HumanDuration;
use crate::error::Error;
use crate::pace::backoff;

/// How often to compare a worker with the limits of `recycle`.
const WEAR_CHECK: Duration = Duration::from_millis(50);

pub(super) enum State {
    Starting,
    Up {
        inbox: Arc<Inbox>,
        recoveries: u64,
    },
    /// It was ready, and is being replaced.
    Died(Error),
    /// The last one in its place did not become ready.
    Failing(Error),
}

pub(super) struct Seat {
    name: String,
    shared: Arc<Shared>,
    state: watch::Sender<State>,
}

fn wait_after(failures: u32) -> Duration {
    backoff(failures, Duration::from_millis(100), Duration::from_secs(10))
}

impl Seat {
    pub fn start(name: String, shared: &Arc<Shared>) -> watch::Receiver<State> {
        let (state, watcher) = watch::channel(State::Starting);
        let seat = Self { name, shared: shared.clone(), state };
        shared.tasks.spawn(async move { seat.shared.closing.run_until_cancelled(seat.keep_filled()).await });
        watcher
    }

    fn set(&self, state: State) {
        self.state.send_replace(state);
        self.shared.changed.notify_one();
    }

    async fn keep_filled(&self) {
        let mut failures = 0;
        loop {
            let recoveries = *self.shared.recoveries.borrow();
            let why = match Worker::start(&self.name, &self.shared).await {
                Err(error) => {
                    self.set(State::Failing(error.clone()));
                    error
                }
                Ok(worker) => {
                    let Some(death) = self.serve(worker).await else {
                        info!(
                            child = self.name,
                            "replacing the worker, as a resource that it needs was down"
                        );
                        self.set(State::Starting);
                        continue;
                    };
                    failures = if death.was_healthy { 0 } else { failures };
                    self.set(State::Died(death.why.clone()));
                    death.why
                }
            };
            let wait = wait_after(failures);
            failures += 1;
            tokio::select! {
                () = sleep(wait) => {}
                () = self.recovery_after(recoveries) => {}
            }
            warn!(child = self.name, "replacing the worker after {}: {why}", HumanDuration(wait));
        }
    }

    /// Goes on through its successors. None if a resource has come back.
    async fn serve(&self, mut worker: Worker) -> Option<super::process::Death> {
        loop {
            let (inbox, recoveries) = (worker.inbox.clone(), worker.recoveries);
            self.set(State::Up { inbox: inbox.clone(), recoveries });
            worker = tokio::select! {
                death = worker.death() => return Some(death),
                () = self.recovery_after(recoveries) => return None,
                successor = self.successor(&inbox) => successor,
            };
        }
    }

    async fn recovery_after(&self, known: u64) {
        if self.shared.recoveries.clone().wait_for(|count| *count != known).await.is_err() {
            std::future::pending().await
        }
    }

    /// The old worker goes on until this ends.
    async fn successor(&self, old: &Inbox) -> Worker {
        let wear = self.until_worn(old).await;
        info!(child = self.name, "recycling the worker, which {wear}");
        let mut failures = 0;
        loop {
            match Worker::start(&self.name, &self.shared).await {
                Ok(worker) => return worker,
                Err(error) => {
                    warn!(child = self.name, "the old worker goes on, as no new one starts: {error}")
                }
            }
            sleep(wait_after(failures)).await;
            failures += 1;
        }
    }

    async fn until_worn(&self, inbox: &Inbox) -> String {
        let limits = &self.shared.config.recycle;
        if limits.messages.is_none() && limits.memory.is_none() {
            return std::future::pending().await;
        }
        let mut checks = 0_u32;
        let mut seen = 0;
        loop {
            sleep(WEAR_CHECK).await;
            checks = checks.wrapping_add(1);
            let messages = inbox.messages.load(Relaxed);
            if limits.messages.is_some_and(|most| messages >= most) {
                return format!("has had {messages} messages");
            }
            // One that is too large from its start would otherwise be replaced again and again while idle.
            let is_due = messages > 0
                && (std::mem::replace(&mut seen, messages) != messages || checks.is_multiple_of(20));
            if let Some(most) = limits.memory.filter(|_| is_due) {
                let bytes = crate::process::resident_bytes(inbox.pid);
                if bytes >= most.0 as u64 {
                    return format!("takes {}", bytesize::ByteSize(bytes));
                }
            }
        }
    }
}
