//! What every broker offers, and the one place that knows them by name.

#[cfg(feature = "rocketmq")]
mod rocketmq;
#[cfg(feature = "sqlite")]
mod sql;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::config::{self, File};
use crate::error::{Error, Result};
use crate::message::{Message, Outgoing};

pub(crate) trait Broker: Send + Sync {
    /// Joins in the background, and keeps trying while the broker cannot be reached.
    fn subscribe(self: Arc<Self>, subscription: Subscription) -> Arc<dyn Feed>;

    /// Succeeds only once the broker has confirmed every message. After an error, any may be stored.
    fn send<'a>(&'a self, messages: &'a [Outgoing]) -> BoxFuture<'a, Result<()>>;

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
/// feed's own, so handlers on any thread can take and settle without waking it each time.
pub(crate) trait Feed: Send + Sync {
    fn take(&self) -> Option<(Ticket, Message)>;

    /// Notified once when `take` may have something. A taker that gets a message passes it on.
    fn arrivals(&self) -> &Notify;

    fn settle(&self, ticket: Ticket, settlement: Settlement);

    /// Makes `take` give nothing more, and hands over each part as soon as it is settled.
    fn leave(&self);

    /// Gives back what is still out, and waits up to [`config::SETTLE_WAIT`] for the broker.
    fn close(&self) -> BoxFuture<'_, Farewell>;

    fn status(&self) -> BoxFuture<'_, FeedStatus>;
}

#[derive(Debug, PartialEq)]
pub(crate) enum Farewell {
    Clean,
    /// Every outcome is stored, but the broker may still think that this member holds something.
    Claimed(String),
    /// Some messages that were handled will run again.
    Unsettled(String),
}

/// Names a message to the feed that gave it out.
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
    feed: &'a dyn Feed,
    ticket: Ticket,
    settlement: Settlement,
    pub message: Message,
}

impl<'a> Delivery<'a> {
    pub fn take(feed: &'a dyn Feed) -> Option<Self> {
        let (ticket, message) = feed.take()?;
        Some(Self { feed, ticket, settlement: Settlement::GiveBack, message })
    }

    pub fn settle(mut self, settlement: Settlement) {
        self.settlement = settlement;
    }
}

impl Drop for Delivery<'_> {
    fn drop(&mut self) {
        self.feed.settle(self.ticket, std::mem::replace(&mut self.settlement, Settlement::GiveBack));
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct FeedStatus {
    pub queues: Vec<QueueStatus>,
    pub troubles: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct QueueStatus {
    pub name: String,
    pub state: String,
    /// Messages not yet settled, as far as is known.
    pub lag: Option<u64>,
}

#[allow(clippy::unused_async, reason = "only the local broker awaits")]
pub(crate) async fn open(file: &File, name: &str) -> Result<Arc<dyn Broker>> {
    let opened: Result<Arc<dyn Broker>> = match file.brokers.get(name) {
        #[cfg(feature = "rocketmq")]
        Some(config) => Ok(Arc::new(rocketmq::RocketMq::new(config))),
        #[cfg(feature = "sqlite")]
        None => sql::Sql::open_local(&file.state_dir).await.map(|broker| Arc::new(broker) as _),
        #[allow(unreachable_patterns, reason = "reached when a feature is off")]
        other => {
            let feature = if other.is_some() { "rocketmq" } else { "sqlite" };
            Err(Error::invalid(format!("this build of mqrun lacks the `{feature}` feature")))
        }
    };
    opened.map_err(|error| error.within(format_args!("broker {name}")))
}
