//! Messages, and what a handler can say about one.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::Engine;
use bytes::Bytes;
use serde::de::DeserializeOwned;

/// The largest body that mqrun sends or, after decompression, hands to a handler.
pub(crate) const MAX_BODY: usize = 64 << 20;

/// One message, as a handler gets it. Clones share their content.
#[derive(Clone, Debug)]
pub struct Message {
    pub(crate) content: Arc<Content>,
    pub(crate) attempt: u32,
    pub(crate) record: Option<Arc<DoneRecord>>,
}

/// The row that marks a message as done for `dedup`.
///
/// A handler that inserts it in its own transaction, in the store's database, takes effect exactly
/// once: after a crash either both are there or neither is, and a second insert fails.
#[derive(Clone, Debug)]
pub struct DoneRecord {
    pub(crate) statement: &'static str,
    pub(crate) key: [u8; 32],
    pub(crate) keep: Duration,
}

impl DoneRecord {
    /// An INSERT in the store's SQL. Bind [`key`](Self::key), then [`keep_millis`](Self::keep_millis).
    pub fn statement(&self) -> &'static str {
        self.statement
    }

    /// The statement's first value.
    pub fn key(&self) -> &[u8] {
        &self.key
    }

    /// The statement's second value.
    pub fn keep_millis(&self) -> i64 {
        self.keep.as_millis() as i64
    }
}

/// What stays the same from the producer to every attempt.
#[derive(Clone, Debug)]
pub(crate) struct Content {
    pub id: String,
    pub topic: String,
    pub tag: Option<String>,
    pub keys: Vec<String>,
    pub properties: BTreeMap<String, String>,
    pub body: Bytes,
    pub sent_at: SystemTime,
    /// Why the message could not be decoded. It is then dead-lettered without an attempt.
    pub defect: Option<String>,
}

impl Content {
    pub fn new(id: String, topic: String, body: Bytes, sent_at: SystemTime) -> Self {
        Self {
            id,
            topic,
            tag: None,
            keys: Vec::new(),
            properties: BTreeMap::new(),
            body,
            sent_at,
            defect: None,
        }
    }

    /// Takes keys that are separated by spaces.
    pub fn set_keys(&mut self, keys: &str) {
        self.keys = keys.split(' ').filter(|key| !key.is_empty()).map(Into::into).collect();
    }

    pub fn labels(&self) -> impl Iterator<Item = &String> {
        self.tag
            .iter()
            .chain(&self.keys)
            .chain(self.properties.iter().flat_map(|(name, value)| [name, value]))
    }

    /// About how many bytes it takes to store.
    pub fn weight(&self) -> usize {
        self.body.len() + self.labels().map(|label| label.len() + 1).sum::<usize>()
    }

    /// Stands in for a message of which only the id is known.
    pub fn unreadable(id: impl Into<String>, why: impl Into<String>) -> Self {
        Self {
            defect: Some(why.into()),
            ..Self::new(id.into(), String::new(), Bytes::new(), SystemTime::UNIX_EPOCH)
        }
    }
}

impl Message {
    pub(crate) fn new(content: Content, attempt: u32) -> Self {
        Self { content: Arc::new(content), attempt, record: None }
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
            properties: &self.content.properties,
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
        self.content.properties.get(name).map(String::as_str)
    }

    /// The producer's properties, without those that the broker keeps for itself.
    pub fn properties(&self) -> impl Iterator<Item = (&str, &str)> {
        self.content.properties.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// None unless the consumer has `dedup` on an SQL store, and this message has its key.
    pub fn done_record(&self) -> Option<&DoneRecord> {
        self.record.as_deref()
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
        serde_json::from_slice(self.body()).map_err(Failure::permanent)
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

/// What came of one attempt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Ack,
    Retry { error: String, delay: Option<Duration> },
    Dead { error: String },
}

impl Outcome {
    pub fn retry(error: impl fmt::Display) -> Self {
        Self::Retry { error: error.to_string(), delay: None }
    }

    pub fn dead(error: impl fmt::Display) -> Self {
        Self::Dead { error: error.to_string() }
    }
}

/// A Rust handler's error. `?` turns any error into one that is retried.
#[derive(Debug)]
pub struct Failure(pub(crate) Outcome);

impl Failure {
    /// Dead-letters the message now.
    pub fn permanent(error: impl fmt::Display) -> Self {
        Self(Outcome::dead(error))
    }

    /// Retries after `delay` in place of the consumer's backoff. It counts towards `retry.max`.
    pub fn retry_after(delay: Duration, error: impl fmt::Display) -> Self {
        Self(Outcome::Retry { error: error.to_string(), delay: Some(delay) })
    }
}

impl<E: Into<Box<dyn std::error::Error + Send + Sync>>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(Outcome::retry(crate::error::causes(&*error.into())))
    }
}

/// A message to send with a [`Producer`](crate::Producer).
#[derive(Clone, Debug)]
#[must_use]
pub struct Outgoing {
    pub(crate) content: Content,
    pub(crate) delay: Duration,
    pub(crate) exchange: Option<String>,
    pub(crate) routing_key: Option<String>,
}

impl Outgoing {
    /// A message with a fresh id. Sending a clone again keeps that id.
    pub fn new(topic: impl Into<String>, body: impl Into<Vec<u8>>) -> Self {
        // RocketMQ's tools read these four bytes as a time, and search from then on.
        let id = format!("{:032X}", uuid::Uuid::new_v4().as_u128() & !(0xFFFF_FFFF << 16));
        let content = Content::new(id, topic.into(), body.into().into(), SystemTime::now());
        Self { content, delay: Duration::ZERO, exchange: None, routing_key: None }
    }

    pub(crate) fn copy_of(message: &Message, topic: &str) -> Self {
        let content = Content { topic: topic.into(), ..(*message.content).clone() };
        Self { content, delay: Duration::ZERO, exchange: None, routing_key: None }
    }

    /// Sets the tag that consumers' `tags` select by.
    pub fn tag(mut self, tag: impl Into<String>) -> Self {
        self.content.tag = Some(tag.into());
        self
    }

    /// Adds a key. Messages with the same first key go to the same queue.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.content.keys.push(key.into());
        self
    }

    /// Sets a property.
    pub fn property(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.content.properties.insert(name.into(), value.into());
        self
    }

    /// Keeps the message from consumers for at least this long.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.delay = delay;
        self
    }

    /// On RabbitMQ, sends it to this exchange in place of the broker's `exchange`.
    pub fn exchange(mut self, exchange: impl Into<String>) -> Self {
        self.exchange = Some(exchange.into());
        self
    }

    /// On RabbitMQ, routes it by this key in place of its topic.
    pub fn routing_key(mut self, key: impl Into<String>) -> Self {
        self.routing_key = Some(key.into());
        self
    }

    /// The id that handlers will see.
    pub fn id(&self) -> &str {
        &self.content.id
    }
}

/// Text from a message or a child, made safe for one line of a log or a terminal.
pub(crate) fn printable(text: &str) -> Cow<'_, str> {
    let harmful = |c: char| c.is_control() && c != '\t';
    if !text.contains(harmful) {
        return text.into();
    }
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if harmful(c) { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe.into()
}

pub(crate) fn rfc3339(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

pub(crate) fn epoch_millis(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

/// Clamps to the years 1970 to 9999, which RFC 3339 can write: a producer's clock can say anything.
pub(crate) fn from_epoch_millis(millis: i64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(millis.clamp(0, 253_402_300_799_999) as u64)
}
