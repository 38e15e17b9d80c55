//! AMQP's headers and its own properties, as the text properties that a handler gets.

use std::collections::BTreeMap;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, ShortString};
use serde_json::Value;

use super::raw_strings::as_text;

type Get = fn(&BasicProperties) -> &Option<ShortString>;
type Set = fn(BasicProperties, ShortString) -> BasicProperties;

/// Those that a copy carries in their own place.
const CARRIED: [(&str, Get, Set); 6] = [
    ("amqp.app_id", BasicProperties::app_id, BasicProperties::with_app_id),
    ("amqp.content_encoding", BasicProperties::content_encoding, BasicProperties::with_content_encoding),
    ("amqp.content_type", BasicProperties::content_type, BasicProperties::with_content_type),
    ("amqp.correlation_id", BasicProperties::correlation_id, BasicProperties::with_correlation_id),
    ("amqp.reply_to", BasicProperties::reply_to, BasicProperties::with_reply_to),
    ("amqp.type", BasicProperties::kind, BasicProperties::with_type),
];
const PRIORITY: &str = "amqp.priority";

/// Those that a copy carries as headers: it takes another route, must not expire, and has another user.
pub(super) const AS_HEADERS: [&str; 4] =
    ["amqp.exchange", "amqp.routing_key", "amqp.expiration", "amqp.user_id"];

/// The route is left out for the default exchange, where the routing key is the queue's name.
pub(super) fn read(delivery: &lapin::message::Delivery, into: &mut BTreeMap<String, String>) {
    let (own, is_routed) = (&delivery.properties, !delivery.exchange.as_str().is_empty());
    let carried = CARRIED.iter().map(|(name, get, _)| (*name, get(own).as_ref()));
    let others = [
        is_routed.then_some(&delivery.exchange),
        is_routed.then_some(&delivery.routing_key),
        own.expiration().as_ref(),
        own.user_id().as_ref(),
    ];
    for (name, value) in carried.chain(AS_HEADERS.into_iter().zip(others)) {
        into.extend(
            value.filter(|value| !value.as_str().is_empty()).map(|value| (name.into(), value.to_string())),
        );
    }
    into.extend(own.priority().map(|priority| (PRIORITY.into(), priority.to_string())));
}

/// False if it is none of AMQP's own, or does not fit there, and so belongs in a header.
pub(super) fn write(name: &str, value: &str, into: &mut BasicProperties) -> bool {
    let setter = CARRIED.iter().find(|(carried, ..)| *carried == name);
    if let (Some((.., set)), Ok(value)) = (setter, ShortString::try_new(value)) {
        *into = set(std::mem::take(into), value);
    } else if let (PRIORITY, Ok(priority)) = (name, value.parse()) {
        *into = std::mem::take(into).with_priority(priority);
    } else {
        return false;
    }
    true
}

/// Those of `original` that a copy carries in their own place.
pub(super) fn carried(original: &BasicProperties) -> BasicProperties {
    let mut copy = BasicProperties::default();
    for (_, get, set) in CARRIED {
        copy = get(original).iter().cloned().fold(copy, set);
    }
    copy = original.priority().iter().copied().fold(copy, BasicProperties::with_priority);
    original.timestamp().iter().copied().fold(copy, BasicProperties::with_timestamp)
}

/// A table or a list is given as JSON. None if it has no value.
pub(super) fn header_text(value: &AMQPValue) -> Option<String> {
    match (value, json(value)) {
        (AMQPValue::Float(number), _) => Some(number.to_string()),
        (AMQPValue::Double(number), _) => Some(number.to_string()),
        (_, Value::Null) => None,
        (_, Value::String(text)) => Some(text),
        (_, other) => Some(other.to_string()),
    }
}

fn json(value: &AMQPValue) -> Value {
    match value {
        AMQPValue::Void => Value::Null,
        AMQPValue::Boolean(value) => (*value).into(),
        AMQPValue::ShortShortInt(number) => (*number).into(),
        AMQPValue::ShortShortUInt(number) => (*number).into(),
        AMQPValue::ShortInt(number) => (*number).into(),
        AMQPValue::ShortUInt(number) => (*number).into(),
        AMQPValue::LongInt(number) => (*number).into(),
        AMQPValue::LongUInt(number) => (*number).into(),
        AMQPValue::LongLongInt(number) => (*number).into(),
        AMQPValue::Timestamp(seconds) => (*seconds).into(),
        AMQPValue::Float(number) => (*number).into(),
        AMQPValue::Double(number) => (*number).into(),
        // Clients write the digits as a signed number.
        AMQPValue::DecimalValue(decimal) => {
            (f64::from(decimal.value as i32) / 10_f64.powi(decimal.scale.into())).into()
        }
        AMQPValue::ShortString(text) => text.as_str().into(),
        AMQPValue::LongString(text) => {
            str::from_utf8(text.as_bytes()).map_or_else(|_| as_text(text.as_bytes()).into(), Into::into)
        }
        AMQPValue::ByteArray(bytes) => as_text(bytes.as_slice()).into(),
        AMQPValue::FieldArray(items) => items.as_slice().iter().map(json).collect(),
        AMQPValue::FieldTable(table) => {
            table.inner().iter().map(|(name, value)| (name.as_str(), json(value))).collect()
        }
    }
}
