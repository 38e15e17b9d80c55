//! A stored message as RocketMQ's proxy gives it to a client.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use md5::{Digest as _, Md5};

use super::messages::{DeadLetter, Delivered, Digest, Resource, SystemProperties, Time};
use crate::broker::rocketmq::wire::{Stored, frames};
use crate::message::Message;
use crate::text::epoch_millis;

const MD5: i32 = 2;
const IDENTITY: i32 = 1;
const NORMAL: i32 = 1;
const FIFO: i32 = 2;
const DELAY: i32 = 3;
const TRANSACTION: i32 = 4;
/// The proxy keeps these from the user's properties too.
const HIDDEN: [&str; 16] = [
    "1ST_POP_TIME",
    "ARRIVE_TIME",
    "BUYER_ID",
    "CORRELATION_ID",
    "DLQ_ORIGIN_MESSAGE_ID",
    "DLQ_ORIGIN_TOPIC",
    "EXTEND_UNIQ_INFO",
    "INNER_MULTI_QUEUE_OFFSET",
    "INSTANCE_ID",
    "MSG_TYPE",
    "POP_CK_OFFSET",
    "PUSH_REPLY_TIME",
    "REPLY_TO_CLIENT",
    "TTL",
    "__BORNHOST",
    "__CRC32#",
];

fn time(millis: i64) -> Time {
    Duration::from_millis(millis.max(0) as u64).into()
}

pub(super) fn delivered(message: &Message, topic: &Resource, handle: String) -> Delivered {
    let stored = message.content.stored.as_deref().and_then(|frame| Stored::read(frame).ok());
    let all: BTreeMap<&str, &str> = stored.iter().flat_map(Stored::properties).collect();
    let property = |name: &str| all.get(name).map(|value| value.to_string());
    let number = |name: &str| all.get(name)?.parse::<i64>().ok();
    // The proxy counts a delay from now, too.
    let delayed = |seconds: i64| epoch_millis(SystemTime::now()).saturating_add(seconds.saturating_mul(1000));
    let due_at = number("TIMER_DELAY_SEC").map(delayed).or(number("TIMER_DELIVER_MS")).map(time);
    let kind = if all.get("TRAN_MSG") == Some(&"true") {
        TRANSACTION
    } else if due_at.is_some() || all.contains_key("DELAY") {
        DELAY
    } else if all.contains_key("__SHARDINGKEY") {
        FIFO
    } else {
        NORMAL
    };
    // Clients spell a CRC32 in three ways.
    let checksum = format!("{:032X}", u128::from_be_bytes(Md5::digest(message.body()).into()));
    let sender = || stored.as_ref().and_then(Stored::sender).map(|address| address.to_string());
    let system = SystemProperties {
        tag: message.tag().map(Into::into),
        keys: message.content.keys.clone(),
        id: message.id().into(),
        digest: Digest { kind: MD5, checksum },
        encoding: IDENTITY,
        kind,
        born_at: time(stored.as_ref().map_or(0, |stored| stored.sent_at)),
        born_host: property("__BORNHOST").or_else(sender).unwrap_or_default(),
        stored_at: time(stored.as_ref().map_or(0, |stored| stored.stored_at)),
        due_at,
        handle,
        queue: stored.as_ref().map_or(0, Stored::queue),
        offset: message.offset(),
        attempt: message.attempt().min(i32::MAX as u32) as i32,
        message_group: property("__SHARDINGKEY"),
        trace_context: property("TRACE_CONTEXT"),
        dead_letter: property("DLQ_ORIGIN_TOPIC")
            .zip(property("DLQ_ORIGIN_MESSAGE_ID"))
            .map(|(topic, id)| DeadLetter { topic, id }),
    };
    let is_shown = |name: &str| !HIDDEN.contains(&name) && !name.starts_with("__MQRUN");
    let others = all.iter().filter(|(name, _)| name.starts_with("__") && frames::is_system_property(name));
    let properties = message.properties().chain(others.map(|(name, value)| (*name, *value)));
    Delivered {
        topic: topic.clone(),
        properties: properties
            .filter(|(name, _)| is_shown(name))
            .map(|(name, value)| (name.into(), value.into()))
            .collect(),
        system,
        body: message.content.body.clone(),
    }
}
