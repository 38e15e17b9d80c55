//! Messages as AMQP has them. What it lacks travels in headers that start with `x-mqrun-`.

use std::collections::BTreeMap;
use std::time::SystemTime;

use bytes::Bytes;
use lapin::BasicProperties;
use lapin::types::{AMQPValue, ShortString};

use super::annex::Annex;
use super::link::text;
use crate::message::{Content, MAX_BODY, Message, Outgoing};
use crate::text::{epoch_millis, from_epoch_millis, printable};

const OURS: &str = "x-mqrun-";
const TAG: &str = "x-mqrun-tag";
const KEYS: &str = "x-mqrun-keys";
const SENT_AT: &str = "x-mqrun-sent-at";
const FAILURES: &str = "x-mqrun-failures";
const FAILED_AT: &str = "x-mqrun-failed-at";
const ERROR: &str = "x-mqrun-error";
const PERSISTENT: u8 = 2;

type Headers = BTreeMap<ShortString, AMQPValue>;

pub(super) struct Envelope {
    /// As the sender named its destination.
    pub topic: String,
    pub exchange: ShortString,
    pub routing_key: ShortString,
    /// The queue to declare first, if it goes to one of mqrun's.
    pub annex: Option<Annex>,
    pub properties: BasicProperties,
    pub body: Bytes,
}

/// The broker acts on these, or adds them: a copy with `x-death` could be dropped as a cycle.
fn is_the_brokers(name: &str) -> bool {
    ["CC", "BCC", "x-death", "x-delivery-count", "x-acquired-count"].contains(&name)
        || ["x-first-death-", "x-last-death-"].iter().any(|start| name.starts_with(start))
}

fn short(what: &str, value: &str) -> Result<ShortString, String> {
    ShortString::try_new(value).map_err(|_| format!("on RabbitMQ, {what} may have 255 bytes at most"))
}

fn number(value: i64) -> AMQPValue {
    AMQPValue::LongLongInt(value)
}

impl Envelope {
    pub fn of(message: &Outgoing, default_exchange: &str) -> Result<Self, String> {
        let content = &message.content;
        let exchange = message.exchange.as_deref().unwrap_or(default_exchange);
        let routing_key = message.routing_key.as_deref().unwrap_or(&content.topic);
        let mut headers = Headers::from([(SENT_AT.into(), number(epoch_millis(content.sent_at)))]);
        for (name, value) in &content.properties {
            if name.starts_with(OURS) || is_the_brokers(name) {
                return Err(format!("RabbitMQ keeps the property {name:?} for itself"));
            }
            headers.insert(short("a property's name", name)?, text(value));
        }
        headers.extend(content.tag.as_ref().map(|tag| (TAG.into(), text(tag))));
        headers.extend((!content.keys.is_empty()).then(|| (KEYS.into(), text(&content.keys.join(" ")))));
        let mut properties =
            BasicProperties::default().with_delivery_mode(PERSISTENT).with_headers(headers.into());
        properties = properties.with_timestamp(epoch_millis(content.sent_at) as u64 / 1000);
        if !content.id.is_empty() {
            properties = properties.with_message_id(short("an id", &content.id)?);
        }
        let annex = (!message.delay.is_zero()).then(|| Annex::wait(routing_key, message.delay));
        if annex.is_some() && !exchange.is_empty() {
            return Err("on RabbitMQ, only a message that goes straight to a queue can be delayed".into());
        }
        let routing_key =
            short("a routing key", &annex.as_ref().map_or_else(|| routing_key.into(), Annex::name))?;
        let (topic, exchange, body) =
            (content.topic.clone(), short("an exchange", exchange)?, content.body.clone());
        Ok(Self { topic, exchange, routing_key, annex, properties, body })
    }

    /// A copy for one of mqrun's queues, of a message that has failed.
    pub fn failed(original: &BasicProperties, message: &Message, error: &str, annex: Annex) -> Self {
        let notes = [
            (FAILURES, number(message.attempt().into())),
            (FAILED_AT, number(epoch_millis(SystemTime::now()))),
            (ERROR, text(&format!("{:.500}", printable(error)))),
        ];
        Self { annex: Some(annex.clone()), ..Self::copy(original, message, &annex.name(), notes) }
    }

    /// Leaves out the expiry, by which it could vanish, and the user, whom the broker would check.
    pub fn copy<'a>(
        original: &BasicProperties,
        message: &Message,
        queue: &str,
        notes: impl IntoIterator<Item = (&'a str, AMQPValue)>,
    ) -> Self {
        let mut headers =
            original.headers().as_ref().map(|headers| headers.inner().clone()).unwrap_or_default();
        headers.retain(|name, _| {
            !is_the_brokers(name.as_str()) && ![FAILURES, FAILED_AT, ERROR].contains(&name.as_str())
        });
        headers.insert(SENT_AT.into(), number(epoch_millis(message.sent_at())));
        headers.extend(notes.into_iter().map(|(name, value)| (name.into(), value)));
        let mut properties =
            BasicProperties::default().with_delivery_mode(PERSISTENT).with_headers(headers.into());
        macro_rules! keep {
            ($($get:ident $set:ident),*) => {$(
                if let Some(value) = original.$get() {
                    properties = properties.$set(value.to_owned());
                }
            )*};
        }
        keep!(content_type with_content_type, content_encoding with_content_encoding, priority with_priority);
        keep!(correlation_id with_correlation_id, reply_to with_reply_to, timestamp with_timestamp);
        keep!(kind with_type, app_id with_app_id);
        let (properties, body) =
            (properties.with_message_id(message.id().into()), message.content.body.clone());
        Self {
            topic: queue.into(),
            exchange: "".into(),
            routing_key: queue.into(),
            annex: None,
            properties,
            body,
        }
    }
}

/// A header that is not a table, a list or binary, as text.
fn header(value: &AMQPValue) -> Option<String> {
    Some(match value {
        AMQPValue::LongString(text) => str::from_utf8(text.as_bytes()).ok()?.into(),
        AMQPValue::Boolean(value) => value.to_string(),
        AMQPValue::ShortShortInt(value) => value.to_string(),
        AMQPValue::ShortShortUInt(value) => value.to_string(),
        AMQPValue::ShortInt(value) => value.to_string(),
        AMQPValue::ShortUInt(value) => value.to_string(),
        AMQPValue::LongInt(value) => value.to_string(),
        AMQPValue::LongUInt(value) => value.to_string(),
        AMQPValue::LongLongInt(value) => value.to_string(),
        AMQPValue::Timestamp(value) => value.to_string(),
        AMQPValue::Float(value) => value.to_string(),
        AMQPValue::Double(value) => value.to_string(),
        _ => return None,
    })
}

fn ours(properties: &BasicProperties, name: &str) -> Option<String> {
    header(properties.headers().as_ref()?.inner().get(name)?)
}

/// When and why the original of this copy failed.
pub(super) fn failure(properties: &BasicProperties) -> (Option<SystemTime>, Option<String>) {
    (
        ours(properties, FAILED_AT).and_then(|millis| millis.parse().ok()).map(from_epoch_millis),
        ours(properties, ERROR),
    )
}

/// A message whose producer gave it no id has an empty one.
pub(super) fn open(queue: &str, properties: &BasicProperties, body: Vec<u8>) -> Message {
    let seconds =
        properties.timestamp().map(|seconds| i64::try_from(seconds).unwrap_or(0).saturating_mul(1000));
    let sent_at = ours(properties, SENT_AT).and_then(|millis| millis.parse().ok()).or(seconds);
    let id = properties.message_id().as_ref().map(ToString::to_string).unwrap_or_default();
    let mut content =
        Content::new(id, queue.into(), body.into(), sent_at.map_or_else(SystemTime::now, from_epoch_millis));
    content.tag = ours(properties, TAG);
    content.set_keys(&ours(properties, KEYS).unwrap_or_default());
    for (name, value) in properties.headers().iter().flat_map(|headers| headers.inner()) {
        if !name.as_str().starts_with(OURS) && !is_the_brokers(name.as_str()) {
            content.properties.extend(header(value).map(|value| (name.to_string(), value)));
        }
    }
    let failures = ours(properties, FAILURES).map_or(Ok(0), |count| count.parse::<u32>());
    if failures.is_err() {
        content.defect = Some(format!("its header {FAILURES} is not a count"));
    } else if content.body.len() > MAX_BODY {
        content.defect = Some("it is larger than the limit of 64 MiB".into());
    }
    Message::new(content, failures.unwrap_or(0).saturating_add(1))
}
