//! What every broker offers.

pub(crate) mod desk;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
#[cfg(feature = "rocketmq")]
mod rocketmq;
mod sql;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::config::{self, Kind, Span};
use crate::error::{Error, Result};
use crate::message::{MAX_BODY, Message, Outgoing};
#[cfg(feature = "rabbitmq")]
pub(crate) use rabbitmq::RabbitMq;
#[cfg(feature = "rocketmq")]
pub(crate) use rocketmq::RocketMq;
pub(crate) use sql::Sql;

/// RocketMQ has 32 KiB for tag, keys and properties together, and adds some of its own on a retry.
const MAX_LABEL_BYTES: usize = 30 << 10;

pub(crate) trait Broker: Send + Sync {
    /// Joins in the background, and keeps trying while the broker cannot be reached.
    fn subscribe(self: Arc<Self>, subscription: Subscription) -> Arc<dyn Feed>;

    /// It connects when it is first used.
    fn desk(self: Arc<Self>, config: config::Consumer) -> Box<dyn desk::Desk>;

    /// Refuses a message that this broker could never take. Each must pass it before it is sent.
    fn check(&self, message: &Outgoing) -> Result<()>;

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

    /// Takes the message that an ordered queue is waiting to retry, if it has this id.
    fn take_blocker(&self, _id: &str) -> Option<(Ticket, Message)> {
        None
    }

    /// How many times it has taken a queue.
    fn takeovers(&self) -> u64 {
        1
    }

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
        feed.take().map(|taken| Self::new(feed, taken))
    }

    pub fn new(feed: &'a dyn Feed, (ticket, message): (Ticket, Message)) -> Self {
        Self { feed, ticket, settlement: Settlement::GiveBack, message }
    }

    /// A number that this feed gives to all messages of one queue.
    pub fn queue(&self) -> usize {
        self.ticket.queue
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

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct QueueStatus {
    pub name: String,
    /// Whether this member has it, or is about to. Only then has it a `state`.
    pub is_ours: bool,
    pub state: String,
    pub owner: Option<String>,
    /// Messages not yet settled, as far as is known.
    pub lag: Option<u64>,
    pub head: Option<Head>,
}

/// The failing message that holds an ordered queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Head {
    pub id: String,
    /// The one that is running, or else the next.
    pub attempt: u32,
    pub error: String,
    pub next_try_seconds: f64,
}

/// What a feed keeps of an ordered queue's failure, for as long as it holds the queue.
pub(crate) struct Blocker {
    id: String,
    attempt: u32,
    error: String,
    pub retry_at: Instant,
}

impl Blocker {
    /// Counts the failed attempt on the message.
    pub fn new(message: &mut Message, error: &str, retry_at: Instant) -> Self {
        message.attempt = message.attempt.saturating_add(1);
        Self { id: message.id().into(), attempt: message.attempt, error: format!("{error:.500}"), retry_at }
    }

    pub fn head(&self, now: Instant) -> Head {
        let next_try_seconds = self.retry_at.saturating_duration_since(now).as_secs_f64();
        Head { id: self.id.clone(), attempt: self.attempt, error: self.error.clone(), next_try_seconds }
    }
}

/// Much the same rules on every broker, so that a program can move between them.
pub(crate) fn check(kind: Kind, message: &Outgoing) -> Result<()> {
    let content = &message.content;
    kind.check_topic(&content.topic).map_err(Error::invalid)?;
    let mut names = content.tag.iter().chain(&content.keys).chain(content.properties.keys());
    let why = if let Some(defect) = &content.defect {
        defect
    } else if content.body.len() > MAX_BODY {
        "a body may have 64 MiB at most"
    } else if content.weight() - content.body.len() > MAX_LABEL_BYTES || content.id.len() > 255 {
        "the tag, keys and properties may have 30 KiB in all, and the id 255 bytes"
    } else if names.any(String::is_empty)
        || content.labels().chain([&content.id]).any(|label| label.contains(['\0', '\u{1}', '\u{2}']))
    {
        "a tag, key or property cannot be empty or hold the bytes 0, 1 or 2"
    } else if content.keys.iter().any(|key| key.contains(' ')) {
        "a key cannot hold a space, which separates keys"
    } else if content.tag.as_ref().is_some_and(|tag| tag.trim() != tag || tag.contains('|')) {
        "a tag cannot hold `|` or start or end with a space, as no consumer could ask for it"
    } else if message.delay > Span::LONGEST {
        "a delay may be 365 days at most"
    } else if kind != Kind::RabbitMq && (message.exchange.is_some() || message.routing_key.is_some()) {
        "only RabbitMQ has exchanges and routing keys"
    } else {
        return Ok(());
    };
    Err(Error::invalid(why))
}
