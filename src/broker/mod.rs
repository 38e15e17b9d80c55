//! What every broker offers.

pub(crate) mod admin;
mod check;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
#[cfg(feature = "rocketmq")]
mod rocketmq;
mod sink;
mod sql;
mod status;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::config;
use crate::message::Message;
use crate::problems::Problems;
pub(crate) use check::check;
#[cfg(feature = "rabbitmq")]
pub(crate) use rabbitmq::RabbitMq;
#[cfg(feature = "rocketmq")]
pub(crate) use rocketmq::RocketMq;
pub(crate) use sink::{Patience, Sent, Sink};
pub(crate) use sql::{Sql, store_rows};
pub(crate) use status::{Blocker, Head, QueueStatus, SourceStatus};

pub(crate) trait Broker: Sink {
    /// Joins in the background, and keeps trying while the broker cannot be reached.
    fn subscribe(self: Arc<Self>, subscription: Subscription) -> Arc<dyn Source>;

    /// It connects when it is first used.
    fn admin(self: Arc<Self>, config: config::Consumer) -> Box<dyn admin::Admin>;

    fn close(&self) -> BoxFuture<'_, ()>;
}

pub(crate) struct Subscription {
    pub config: config::Consumer,
    /// This member's id, never used before.
    pub member: String,
    /// Ids that this consumer had earlier, and whose claims it could not give up.
    pub previous: Vec<String>,
}

/// One member's share of a subscription. Only `close` waits: the I/O happens in a task of the
/// source's own, so handlers on any thread can take and settle without waking it each time.
pub(crate) trait Source: Send + Sync {
    fn take(&self) -> Option<(Ticket, Message)>;

    /// Takes the message that an ordered queue is waiting to retry, if it has this id.
    fn take_blocker(&self, _id: &str) -> Option<(Ticket, Message)> {
        None
    }

    /// How many times it has taken a queue.
    fn takeovers(&self) -> u64 {
        1
    }

    /// False until the broker has said that the topic exists, and whenever it last said otherwise.
    fn has_topic(&self) -> bool {
        true
    }

    /// Notified once when `take` may have something. A taker that gets a message passes it on.
    fn arrivals(&self) -> &Notify;

    fn settle(&self, ticket: Ticket, settlement: Settlement);

    /// Makes `take` give nothing more, and hands over each part as soon as it is settled.
    fn leave(&self);

    /// Gives back what is still out, and waits up to [`config::SETTLE_WAIT`] for the broker.
    fn close(&self) -> BoxFuture<'_, CloseResult>;

    fn status(&self) -> BoxFuture<'_, SourceStatus>;
}

#[derive(Debug, PartialEq)]
pub(crate) enum CloseResult {
    Clean,
    /// Every outcome is stored, but the broker may still think that this member holds something.
    Claimed(String),
    /// Some messages that were handled will run again.
    Unsettled(String),
}

impl CloseResult {
    /// Gives a source's task its time to end, and then ends it. `unsettled` says what the broker lacks, if anything.
    async fn after(
        done: &CancellationToken,
        problems: &Problems,
        unsettled: impl FnOnce() -> Option<String>,
    ) -> Self {
        let has_left = tokio::time::timeout(config::SETTLE_WAIT, done.cancelled()).await.is_ok();
        done.cancel();
        let why = problems.list().pop().unwrap_or_else(|| "the broker did not confirm it".into());
        match unsettled() {
            Some(what) => Self::Unsettled(format!("{what}: {why}")),
            None if has_left => Self::Clean,
            None => Self::Claimed(why),
        }
    }
}

/// Names a message to the source that gave it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    pub queue: usize,
    pub offset: i64,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Settlement {
    Ack,
    Retry {
        delay: Duration,
        error: String,
    },
    Dead {
        error: String,
    },
    /// Not attempted, or cut off.
    GiveBack,
}

/// A message out with a handler. It is settled once, by value; dropping it gives the message back.
#[must_use]
pub(crate) struct Delivery<'a> {
    source: &'a dyn Source,
    ticket: Ticket,
    settlement: Settlement,
    pub message: Message,
}

impl<'a> Delivery<'a> {
    pub fn take(source: &'a dyn Source) -> Option<Self> {
        source.take().map(|taken| Self::new(source, taken))
    }

    pub fn new(source: &'a dyn Source, (ticket, message): (Ticket, Message)) -> Self {
        Self { source, ticket, settlement: Settlement::GiveBack, message }
    }

    /// A number that this source gives to all messages of one queue.
    pub fn queue(&self) -> usize {
        self.ticket.queue
    }

    pub fn settle(mut self, settlement: Settlement) {
        self.settlement = settlement;
    }
}

impl Drop for Delivery<'_> {
    fn drop(&mut self) {
        self.source.settle(self.ticket, std::mem::replace(&mut self.settlement, Settlement::GiveBack));
    }
}
