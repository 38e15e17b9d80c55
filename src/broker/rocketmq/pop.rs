//! What a group has on the broker when its members consume by POP, as RocketMQ 5's gRPC clients do.
//!
//! POP and pull share a topic's offsets. They do not share retries: POP's wait as checkpoints, and then come in a retry topic
//! for each topic. A member that stands for such a client reads those, and keeps its own retries in the same way. So a
//! program can move behind mqrun and back, and leave none behind. Both kinds of member at once would run messages twice.

mod lookout;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::Value;

use super::group::Group;
use super::member::call::{Answer, Entry, Fault, Master, QueueId, Share};
use super::wire::{Command, Lane, NameServers, code, status};
use super::{DEAD_PREFIX, RETRY_PREFIX};
use crate::config::DELAY_LEVELS;
use crate::sync::lock;
pub(crate) use lookout::Lookout;

/// Before and with `enableRetryTopicV2`.
const SEPARATORS: [char; 2] = ['_', '+'];
const OFFSET_CHECK: Duration = Duration::from_secs(1);
/// Every broker has at least one queue for checkpoints.
const REVIVE_QUEUE: i32 = 0;

/// What a group's settings on the broker mean to a gRPC client.
pub(crate) struct Policy {
    pub is_fifo: bool,
    pub max_retries: i64,
    pub backoff: Vec<Duration>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct GroupSettings {
    consume_message_orderly: bool,
    retry_max_times: Option<i64>,
    group_retry_policy: Value,
}

pub(super) fn retry_topics(group: &str, topic: &str) -> [Arc<str>; 2] {
    SEPARATORS.map(|separator| format!("{RETRY_PREFIX}{group}{separator}{topic}").into())
}

/// The topic whose retries this one has, if it is such a one of this group.
pub(super) fn origin<'a>(group: &str, topic: &'a str) -> Option<&'a str> {
    topic.strip_prefix(RETRY_PREFIX)?.strip_prefix(group)?.strip_prefix(SEPARATORS)
}

pub(crate) fn exponential(first: Duration, most: Duration, factor: f64) -> Vec<Duration> {
    let wait =
        |step| Duration::try_from_secs_f64(first.as_secs_f64() * factor.powi(step)).unwrap_or(most).min(most);
    (0..32).map(wait).collect()
}

/// None if the broker does not show it.
pub(crate) async fn policy(
    name_servers: &NameServers,
    lane: &Lane,
    group: &str,
    topics: &[String],
) -> Answer<Option<Policy>> {
    let mut answer = Err(Fault::refused(format_args!(
        "topic {:.200} does not exist, or none of its brokers is up",
        topics.join(", ")
    )));
    for topic in topics {
        for to in name_servers.route(topic).await?.unwrap_or_default().iter().filter_map(Share::master) {
            answer = policy_on(&to, lane, group).await;
            if answer.is_ok() {
                return answer;
            }
        }
    }
    answer
}

async fn policy_on(to: &Master, lane: &Lane, group: &str) -> Answer<Option<Policy>> {
    let mut response = lane.ask(to, Command::new(code::GROUP).with("group", group)).await?;
    if response.code() == status::NOT_SUPPORTED && !response.is_from_version_5() {
        response = lane.ask(to, Command::new(code::ALL_GROUPS)).await?;
    }
    if response.is_forbidden() || response.code() == status::NOT_SUPPORTED {
        return Ok(None);
    }
    let mut all: Value = response.success()?.json()?;
    let own = all.get_mut("subscriptionGroupTable").map(|table| table[group].take()).unwrap_or(all);
    let settings = Option::<GroupSettings>::deserialize(own).map_err(Fault::refused)?.unwrap_or_default();

    let retries = &settings.group_retry_policy;
    let millis = |value: &Value| value.as_u64().map(Duration::from_millis);
    let backoff = if retries["type"] == "EXPONENTIAL" {
        let given = &retries["exponentialRetryPolicy"];
        let first = millis(&given["initial"]).unwrap_or(Duration::from_secs(5));
        exponential(
            first,
            millis(&given["max"]).unwrap_or(Duration::from_secs(7200)),
            given["multiplier"].as_f64().unwrap_or(2.0),
        )
    } else {
        match retries["customizedRetryPolicy"]["next"].as_array() {
            Some(waits) => waits.iter().filter_map(millis).collect(),
            None => DELAY_LEVELS.map(Duration::from_secs).into(),
        }
    };
    Ok(Some(Policy {
        is_fifo: settings.consume_message_orderly,
        max_retries: settings.retry_max_times.unwrap_or(16),
        backoff,
    }))
}

impl Group {
    /// Gives each message that has come through POP's retry topic its own topic again.
    pub(super) fn restore_topics(&self, queue: &QueueId, entries: &mut [Entry]) {
        let group = queue.topic.strip_prefix(DEAD_PREFIX).unwrap_or(&self.name);
        for entry in entries.iter_mut().filter(|_| queue.topic.starts_with('%')) {
            if let Some(topic) = origin(group, entry.message.topic()) {
                let topic = topic.strip_prefix(&self.broker.prefix).unwrap_or(topic).into();
                Arc::make_mut(&mut entry.message.content).topic = topic;
            }
        }
    }

    /// Stores a retry as POP does, by making the message invisible for a while. False if it must be sent back instead, as
    /// on 4.9.
    pub(super) async fn retry_by_pop(
        &self,
        to: &Master,
        queue: &QueueId,
        entry: &Entry,
        level: i32,
    ) -> Answer<bool> {
        let stands_for_pop =
            self.subscriptions.config_of(&queue.topic).is_some_and(|config| config.stands_for_pop);
        let Some(seconds) = DELAY_LEVELS.get((level - 1) as usize).filter(|_| stands_for_pop) else {
            return Ok(false);
        };
        // The broker also acks the checkpoint that this names. A time of our clock could name the new one, and so cancel
        // the retry. This one is in 1970.
        let offset = entry.offset;
        let handle = format!("{offset} 1 1 {REVIVE_QUEUE} 0 {} {} {offset}", to.name, queue.number);
        let command = self
            .command(code::CHANGE_INVISIBLE)
            .about(queue)
            .with("offset", offset)
            .with("extraInfo", handle);
        // Its code does not fit in the binary header.
        let response =
            self.control.ask(to, command.with("invisibleTime", seconds * 1000).with_json_header()).await?;
        if response.code() != status::SUCCESS && response.is_from_version_5() {
            tracing::warn!(
                "a retry goes to the group's own retry topic, which POP does not read: {}",
                response.refusal().text
            );
        }
        Ok(response.code() == status::SUCCESS)
    }

    /// Before a commit, looks now and then whether another has moved the offset past all that this member has stored.
    pub(super) async fn look_for_pop(&self, to: &Master, queue: &QueueId, offset: i64) -> Answer<()> {
        let Some((highest, looked_at)) = lock(&self.history.commits).get(queue).copied() else {
            return Ok(());
        };
        let is_due = looked_at.elapsed() > OFFSET_CHECK;
        if is_due && self.read(to, queue).await? > Some(highest) {
            self.history.has_seen_pop.store(true, Relaxed);
        }
        let looked_at = if is_due { Instant::now() } else { looked_at };
        lock(&self.history.commits).insert(queue.clone(), (highest.max(offset), looked_at));
        Ok(())
    }
}
