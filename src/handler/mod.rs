//! Gives a message or a batch to the user's code, and brings back the outcomes. Knows no retries.

mod answer;
mod exec;
mod forward;
mod function;
mod http;
mod listener;
mod worker;

use std::collections::BTreeSet;
use std::pin::Pin;

use crate::config::StartFrom;
use crate::error::Result;
use crate::message::{Message, Outcome};
pub(crate) use exec::Exec;
pub(crate) use forward::{Destination, Forward};
pub(crate) use function::{Function, FunctionBody};
pub(crate) use http::Http;
pub(crate) use listener::Listener;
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

/// Ends when an attempt must be given up.
type Interrupt<'a> = Pin<&'a mut (dyn Future<Output = ()> + Send + 'a)>;

/// Follow its making with [`Self::ready`], and always with [`Self::close`].
pub(crate) enum Handler {
    Function(Function),
    Worker(Pool),
    Exec(Exec),
    Http(Box<Http>),
    Forward(Forward),
    Listener(Box<dyn Listener>),
}

impl Handler {
    pub async fn ready(&self) -> Result<()> {
        match self {
            Self::Worker(pool) => pool.ready().await,
            _ => Ok(()),
        }
    }

    /// Whether it is worth trying a message, after [`Outcome::Unreachable`] and before the first.
    pub async fn probe(&self) -> Result<()> {
        match self {
            Self::Http(http) => http.probe().await,
            Self::Exec(exec) => exec.probe(),
            Self::Forward(forward) => forward.probe().await,
            Self::Worker(pool) => pool.outage().map_or(Ok(()), Err),
            Self::Listener(listener) => listener.capacity().map(drop),
            Self::Function(_) => Ok(()),
        }
    }

    /// Where a new group starts, if the handler has a say in that.
    pub fn start_from(&self) -> Option<StartFrom> {
        if let Self::Listener(listener) = self { listener.start_from() } else { None }
    }

    pub fn warnings(&self) -> Option<String> {
        if let Self::Listener(listener) = self { listener.overdue() } else { None }
    }

    pub fn set_draining(&self, is_draining: bool) {
        if let Self::Worker(pool) = self {
            pool.set_draining(is_draining);
        }
    }

    /// Ends when a worker or a listener has come or gone.
    pub async fn workers_changed(&self) {
        match self {
            Self::Worker(pool) => pool.changed().await,
            Self::Listener(listener) => listener.changed().await,
            _ => std::future::pending().await,
        }
    }

    /// A consumer without `batch` gives exactly one message.
    pub async fn attempt(&self, worker: usize, messages: &[Message], interrupt: Interrupt<'_>) -> Attempt {
        match self {
            Self::Function(function) => unless(interrupt, function.call(messages)).await,
            Self::Worker(pool) => pool.attempt(worker, messages, interrupt).await,
            Self::Listener(listener) => listener::attempt(&**listener, messages, interrupt).await,
            // Boxed so that their large futures do not weigh on the other kinds.
            Self::Exec(exec) => Box::pin(exec.attempt(messages, interrupt)).await,
            Self::Http(http) => unless(interrupt, Box::pin(http.post(messages))).await,
            Self::Forward(forward) => unless(interrupt, Box::pin(forward.send(messages))).await,
        }
    }

    /// Where its attempts run.
    pub fn runtime(&self) -> tokio::runtime::Handle {
        match self {
            Self::Function(function) => function.runtime.clone(),
            _ => tokio::runtime::Handle::current(),
        }
    }

    pub async fn close(&self) -> Result<()> {
        match self {
            Self::Worker(pool) => pool.close().await?,
            Self::Http(http) => http.close(),
            _ => {}
        }
        Ok(())
    }
}

/// For work that ends by being dropped.
async fn unless(interrupt: Interrupt<'_>, work: impl Future<Output = Attempt>) -> Attempt {
    tokio::select! {
        biased;
        attempt = work => attempt,
        () = interrupt => Attempt::Interrupted,
    }
}
