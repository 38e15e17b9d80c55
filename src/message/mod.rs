//! A message, as a handler gets it.

mod follow_up;
mod outcome;
mod outgoing;
mod record;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use base64::Engine;
use bytes::Bytes;
use serde::de::DeserializeOwned;

use crate::text::rfc3339;
pub(crate) use follow_up::FollowUp;
pub(crate) use outcome::Outcome;
pub use outcome::{BatchResult, Failure};
pub use outgoing::Outgoing;
pub(crate) use outgoing::Route;
pub use record::DoneRecord;
pub(crate) use record::{Inserts, Recording};

/// The largest body that mqrun sends or, after decompression, hands to a handler.
pub(crate) const MAX_BODY: usize = 64 << 20;

/// One message, as a handler gets it. Clones share their content.
///
/// To test a handler, make one from an [`Outgoing`]:
///
/// ```
/// use mqrun::{Message, Outgoing};
///
/// let message = Message::from(Outgoing::new("orders", "[1, 2]").tag("paid"));
/// assert_eq!((message.tag(), message.attempt()), (Some("paid"), 1));
/// assert_eq!(message.json::<Vec<u8>>().unwrap(), [1, 2]);
/// assert!(message.json::<String>().unwrap_err().is_permanent());
/// ```
#[derive(Clone, Debug)]
pub struct Message {
    pub(crate) content: Arc<Content>,
    pub(crate) attempt: u32,
    /// The same for all messages of one queue.
    pub(crate) queue: u32,
    pub(crate) recording: Option<Arc<Recording>>,
}

pub(crate) type Properties = BTreeMap<String, String>;

/// What stays the same from the producer to every attempt.
#[derive(Clone, Debug)]
pub(crate) struct Content {
    pub id: String,
    pub topic: Arc<str>,
    pub tag: Option<String>,
    pub keys: Vec<String>,
    /// Many handlers never look at them, so they are read only on demand.
    pub properties: OnceLock<Properties>,
    pub read_properties: fn(&Content) -> Properties,
    pub body: Bytes,
    pub sent_at: SystemTime,
    /// Where it was fetched from, if the topic does not say it all.
    pub queue: Option<Arc<str>>,
    pub offset: Option<i64>,
    /// On RocketMQ, where its queue ended when it was fetched.
    pub queue_end: Option<i64>,
    pub follow_ups: follow_up::FollowUps,
    /// Why the message could not be decoded. It is then dead-lettered without an attempt.
    pub defect: Option<String>,
    /// Set where `id` may be shared with other messages. Dedup and copies then go by this one.
    pub unique_id: Option<String>,
    /// On RocketMQ, the broker's id of the original, if a copy may have to be completed from it.
    pub origin: Option<String>,
    /// On RocketMQ, the message as the broker gave it, for a listener.
    pub stored: Option<Bytes>,
    /// Why its broker could store no retry of it.
    pub no_retry: Option<&'static str>,
    /// For a message that waits in an outbox, how it is to be sent.
    pub route: Option<Box<Route>>,
    /// The headers that are not text, so that a copy on RabbitMQ keeps their types.
    #[cfg(feature = "rabbitmq")]
    pub typed_headers: lapin::types::FieldTable,
}

impl Content {
    pub fn new(id: String, topic: Arc<str>, body: Bytes, sent_at: SystemTime) -> Self {
        Self {
            id,
            topic,
            tag: None,
            keys: Vec::new(),
            properties: OnceLock::new(),
            read_properties: |_| Properties::new(),
            body,
            sent_at,
            queue: None,
            offset: None,
            queue_end: None,
            follow_ups: Default::default(),
            defect: None,
            unique_id: None,
            origin: None,
            stored: None,
            no_retry: None,
            route: None,
            #[cfg(feature = "rabbitmq")]
            typed_headers: Default::default(),
        }
    }

    pub fn properties(&self) -> &Properties {
        self.properties.get_or_init(|| (self.read_properties)(self))
    }

    pub fn properties_mut(&mut self) -> &mut Properties {
        self.properties();
        self.properties.get_mut().expect("they have just been read")
    }

    /// Takes keys that are separated by spaces.
    pub fn set_keys(&mut self, keys: &str) {
        self.keys = keys.split(' ').filter(|key| !key.is_empty()).map(Into::into).collect();
    }

    pub fn labels(&self) -> impl Iterator<Item = &String> {
        self.tag
            .iter()
            .chain(&self.keys)
            .chain(self.properties().iter().flat_map(|(name, value)| [name, value]))
    }

    /// About how many bytes it takes to store.
    pub fn weight(&self) -> usize {
        self.body.len() + self.labels().map(|label| label.len() + 1).sum::<usize>()
    }

    /// Stands in for a message of which only the id is known.
    pub fn unreadable(id: impl Into<String>, why: impl Into<String>) -> Self {
        Self {
            defect: Some(why.into()),
            ..Self::new(id.into(), Arc::default(), Bytes::new(), SystemTime::UNIX_EPOCH)
        }
    }
}

impl Message {
    pub(crate) fn new(content: Content, attempt: u32) -> Self {
        Self { content: Arc::new(content), attempt, queue: 0, recording: None }
    }

    /// The start of its body, for people.
    pub(crate) fn excerpt(&self) -> String {
        let start = &self.body()[..self.body().len().min(200)];
        format!(
            "{}{}",
            String::from_utf8_lossy(start),
            if start.len() < self.body().len() { "…" } else { "" }
        )
    }

    pub(crate) fn fields(&self) -> Fields<'_> {
        let body = str::from_utf8(self.body()).ok();
        Fields {
            id: self.id(),
            topic: self.topic(),
            tag: self.tag(),
            keys: &self.content.keys,
            attempt: self.attempt,
            sent_at: rfc3339(self.sent_at()),
            properties: self.content.properties(),
            body,
            body_base64: body.is_none().then(|| base64::prelude::BASE64_STANDARD.encode(self.body())),
        }
    }

    /// The producer's id, which stays the same across retries. On RabbitMQ it may be empty.
    pub fn id(&self) -> &str {
        &self.content.id
    }

    /// The topic that it was sent to.
    pub fn topic(&self) -> &str {
        &self.content.topic
    }

    /// The queue that it was fetched from, as `mqrun status` names it. On RocketMQ, a retry comes from a queue of the
    /// group's retry topic.
    pub fn queue(&self) -> &str {
        self.content.queue.as_deref().unwrap_or(self.topic())
    }

    /// Its offset in that queue on RocketMQ, or its row's number on an SQL broker. RabbitMQ has none.
    pub fn offset(&self) -> Option<i64> {
        self.content.offset
    }

    /// Its tag, if it has one.
    pub fn tag(&self) -> Option<&str> {
        self.content.tag.as_deref()
    }

    /// Its keys, such as an order's number.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.content.keys.iter().map(String::as_str)
    }

    /// 1 on the first attempt, and one more on each retry.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// When it was sent, by the producer's clock.
    pub fn sent_at(&self) -> SystemTime {
        self.content.sent_at
    }

    /// One of the producer's properties.
    pub fn property(&self, name: &str) -> Option<&str> {
        self.content.properties().get(name).map(String::as_str)
    }

    /// The producer's properties, without those that the broker keeps for itself.
    pub fn properties(&self) -> impl Iterator<Item = (&str, &str)> {
        self.content.properties().iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// Has mqrun send this to the consumer's broker, once the handler has succeeded and before the ack. A send that
    /// fails is repeated, and the handler is not.
    ///
    /// Unless it was given an id, it gets one that derives from this message's, so `dedup` downstream knows a repeat.
    ///
    /// ```
    /// use mqrun::{Message, Outgoing};
    ///
    /// let order = Message::from(Outgoing::new("orders", "two teas"));
    /// order.send(Outgoing::new("invoices", "8.00"));
    /// assert_eq!(Message::from(order.follow_ups().remove(0)).topic(), "invoices");
    /// ```
    pub fn send(&self, follow_up: Outgoing) {
        self.content.follow_ups.push(FollowUp { broker: None, message: follow_up });
    }

    /// Like [`send`](Self::send), to another of the file's brokers.
    pub fn send_to(&self, broker: &str, follow_up: Outgoing) {
        self.content.follow_ups.push(FollowUp { broker: Some(broker.into()), message: follow_up });
    }

    /// For a test, what the handler has asked to send.
    pub fn follow_ups(&self) -> Vec<Outgoing> {
        self.content.follow_ups.messages()
    }

    /// The body, decompressed.
    pub fn body(&self) -> &[u8] {
        &self.content.body
    }

    /// The body as text. The failure is permanent, since no retry would change the body.
    pub fn text(&self) -> Result<&str, Failure> {
        str::from_utf8(self.body()).map_err(Failure::permanent)
    }

    /// The body as JSON. The failure is permanent, since no retry would change the body.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        serde_json::from_slice(crate::text::without_bom(self.body())).map_err(Failure::permanent)
    }
}

/// A message as JSON, for workers and for commands. It is public.
#[derive(serde::Serialize)]
pub(crate) struct Fields<'a> {
    id: &'a str,
    topic: &'a str,
    tag: Option<&'a str>,
    keys: &'a [String],
    attempt: u32,
    sent_at: String,
    properties: &'a BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
}
