//! Gives a message or a batch to the user's code, and brings back the outcomes. Knows no retries.

mod answer;
mod exec;
mod forward;
mod function;
mod http;
mod worker;

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use crate::broker::Tap;
use crate::error::Result;
use crate::message::{Message, Outcome};
pub(crate) use exec::Exec;
pub(crate) use forward::{Destination, Forward};
pub(crate) use function::{Function, FunctionBody};
pub(crate) use http::Http;
pub(crate) use worker::Pool;

#[derive(Debug, PartialEq)]
pub(crate) enum Attempt {
    /// One outcome for all its messages.
    Done(Outcome),
    /// One for each, unless the handler has miscounted.
    Each(Vec<Outcome>),
    /// The worker or the service broke off, perhaps for another message that it had. `is_down` if it is still gone.
    Crashed { error: String, is_down: bool },
    /// Given up on request. The work behind it has ended, as far as that can be made so.
    Interrupted,
    /// A worker gave it up on request, and lives on.
    Cancelled,
    /// It never reached the handler, and may be tried again at once.
    Missed,
}

impl Attempt {
    /// Whether it may cost a message a retry.
    pub fn has_failure(&self) -> bool {
        let is_retry = |outcome: &Outcome| matches!(outcome, Outcome::Retry { .. });
        match self {
            Self::Done(outcome) => is_retry(outcome),
            Self::Each(outcomes) => outcomes.iter().any(is_retry),
            Self::Crashed { .. } | Self::Interrupted | Self::Cancelled => true,
            Self::Missed => false,
        }
    }

    /// Unless it acks this one of `count` messages, a word for how it failed, and the error.
    pub fn failure(&self, index: usize, count: usize) -> Option<(&'static str, String)> {
        let outcome = match self {
            Self::Done(outcome) => outcome,
            Self::Each(outcomes) if outcomes.len() == count => &outcomes[index],
            Self::Each(_) => return Some(("retry", "the handler miscounted its outcomes".into())),
            Self::Crashed { error, .. } => return Some(("crash", error.clone())),
            Self::Interrupted | Self::Cancelled => return Some(("timeout", "it was cut off".into())),
            Self::Missed => return Some(("unreachable", "it did not reach the handler".into())),
        };
        match outcome {
            Outcome::Ack => None,
            Outcome::Retry { error, .. } => Some(("retry", error.clone())),
            Outcome::Dead { error } => Some(("dead", error.clone())),
            Outcome::Unreachable { error } => Some(("unreachable", error.clone())),
        }
    }

    /// For an `ordered` batch: whatever stands behind a failure in its queue has failed too, and so runs again after it.
    pub fn in_order(mut self, messages: &[Message]) -> Self {
        let Self::Each(outcomes) = &mut self else { return self };
        let mut failed_queues = BTreeSet::new();
        for (outcome, message) in outcomes.iter_mut().zip(messages) {
            if failed_queues.contains(&message.queue) {
                *outcome = Outcome::retry("an earlier message of its queue failed");
            } else if matches!(outcome, Outcome::Retry { .. } | Outcome::Unreachable { .. }) {
                failed_queues.insert(message.queue);
            }
        }
        self
    }

    /// Whether it acks this one of `count` messages.
    pub fn acks(&self, index: usize, count: usize) -> bool {
        match self {
            Self::Done(outcome) => *outcome == Outcome::Ack,
            Self::Each(outcomes) => outcomes.len() == count && outcomes[index] == Outcome::Ack,
            _ => false,
        }
    }
}

/// How many jobs a handler can take now.
pub(crate) enum Capacity {
    /// As many as `concurrency` allows. Whether it works shows only when it is tried.
    Unknown,
    /// For each worker, whether it can take any.
    Workers(Vec<bool>),
    Jobs(usize),
    /// None while the group has members that consume by POP, which this names.
    YieldsToPop(String),
}

/// Follow its making with [`Self::ready`], and always with [`Self::close`].
pub(crate) trait Handler: Send + Sync {
    /// A consumer without `batch` gives at most [`Self::run_length`] messages. `interrupt` asks it to give up.
    fn attempt<'a>(
        &'a self,
        worker: usize,
        messages: &'a [Message],
        interrupt: &'a CancellationToken,
    ) -> BoxFuture<'a, Attempt>;

    /// If not, an attempt goes on until it ends by itself, or its program does.
    fn can_be_interrupted(&self) -> bool {
        true
    }

    /// Whether it may hold messages that start only when others have ended, and cannot be taken back.
    fn may_have_queued(&self) -> bool {
        false
    }

    /// Of a program that consumes by itself. It then gets no job.
    fn tap(&self) -> Option<Arc<dyn Tap>> {
        None
    }

    /// The error says why it must get no job.
    fn capacity(&self) -> Result<Capacity> {
        Ok(Capacity::Unknown)
    }

    /// How many messages of one queue it wants in its next job, to run each by itself.
    fn run_length(&self, _now: std::time::Instant) -> usize {
        1
    }

    /// Ends when its capacity may have changed.
    fn changed(&self) -> BoxFuture<'_, ()> {
        std::future::pending().boxed()
    }

    /// Whether it is worth trying a message, after [`Outcome::Unreachable`] and before the first.
    fn probe(&self) -> BoxFuture<'_, Result<()>> {
        std::future::ready(self.capacity().map(drop)).boxed()
    }

    fn ready(&self) -> BoxFuture<'_, Result<()>> {
        std::future::ready(Ok(())).boxed()
    }

    fn warning(&self) -> Option<String> {
        None
    }

    /// Ends when the acks that it has given can be believed, whatever its program does next.
    fn confirm(&self) -> BoxFuture<'_, ()> {
        std::future::ready(()).boxed()
    }

    /// For one whose acks can prove false. It must erase such a message's record before that runs again.
    fn set_records(&self, _records: Option<Arc<dyn Records>>) {}

    fn set_draining(&self, _is_draining: bool) {}

    /// Where its attempts run.
    fn runtime(&self) -> tokio::runtime::Handle {
        tokio::runtime::Handle::current()
    }

    fn close(&self) -> BoxFuture<'_, Result<()>> {
        std::future::ready(Ok(())).boxed()
    }
}

/// What `dedup` has recorded as done.
pub(crate) trait Records: Send + Sync {
    fn erase<'a>(&'a self, message: &'a Message) -> BoxFuture<'a, Result<()>>;
}

/// For work that ends by being dropped.
async fn unless(interrupt: &CancellationToken, work: impl Future<Output = Attempt>) -> Attempt {
    tokio::select! {
        biased;
        attempt = work => attempt,
        () = interrupt.cancelled() => Attempt::Interrupted,
    }
}
