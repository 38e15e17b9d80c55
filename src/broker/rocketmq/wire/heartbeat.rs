//! What a stock client says of itself, in its heartbeats and when it is asked.

use std::collections::{BTreeMap, BTreeSet};

use std::time::Duration;

use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::Command;
use crate::broker::rocketmq::RETRY_PREFIX;
use crate::broker::rocketmq::member::call::Answer;
use crate::config::Tags;

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ConsumerData {
    pub group_name: String,
    #[serde(deserialize_with = "consume_type")]
    pub consume_type: String,
    #[serde(deserialize_with = "message_model")]
    pub message_model: String,
    #[serde(deserialize_with = "consume_from_where")]
    pub consume_from_where: String,
    pub subscription_data_set: Vec<SubscriptionData>,
}

/// The C++ client sends a value's number in place of its name.
fn name_of<'de, D: Deserializer<'de>>(from: D, names: &[(u64, &str)]) -> Result<String, D::Error> {
    let value = Value::deserialize(from)?;
    let numbered = names.iter().find(|(number, _)| value == *number).map(|(_, name)| *name);
    Ok(value.as_str().or(numbered).unwrap_or_default().into())
}

fn consume_type<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    name_of(from, &[(0, "CONSUME_ACTIVELY"), (1, "CONSUME_PASSIVELY")])
}

fn message_model<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    name_of(from, &[(0, "BROADCASTING"), (1, "CLUSTERING")])
}

fn consume_from_where<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    name_of(from, &[(4, "CONSUME_FROM_FIRST_OFFSET"), (5, "CONSUME_FROM_TIMESTAMP")])
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct SubscriptionData {
    pub topic: String,
    sub_string: Option<String>,
    expression_type: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Selector {
    /// None stands for all.
    Tags(BTreeSet<String>),
    Sql(String),
}

/// Each is None where the client does not tell.
#[derive(Default)]
pub(crate) struct Settings {
    pub is_orderly: Option<bool>,
    pub threads: Option<usize>,
    pub batch_size: Option<usize>,
    /// -1 stands for the default.
    pub max_retries: Option<i64>,
    /// The waits before its retries, if its group has them.
    pub backoff: Vec<Duration>,
    pub timeout_minutes: Option<u64>,
    /// How long it waits after a pull that found messages, and the most that it asks for in one.
    pub pull_interval: Duration,
    pub pull_size: Option<usize>,
    /// It stops pulling a queue of which it holds more.
    pub most_held: Option<usize>,
    /// How long its shutdown waits for listeners that it has interrupted.
    pub shutdown_wait: Duration,
    /// The same on each connection of one consumer.
    pub fingerprint: Option<String>,
    pub subscriptions: Vec<SubscriptionData>,
}

impl ConsumerData {
    /// Without the retry topic.
    pub fn subscriptions(&self) -> impl Iterator<Item = &SubscriptionData> {
        self.subscription_data_set.iter().filter(|one| !one.topic.starts_with(RETRY_PREFIX))
    }
}

impl SubscriptionData {
    pub fn selector(&self) -> Selector {
        Selector::parse(
            self.expression_type.as_deref() == Some("SQL92"),
            self.sub_string.as_deref().unwrap_or_default(),
        )
    }
}

impl Selector {
    pub fn parse(is_sql: bool, expression: &str) -> Self {
        let expression = expression.trim();
        if is_sql {
            return Self::Sql(expression.into());
        }
        let tags = expression.split("||").map(str::trim).filter(|tag| !tag.is_empty() && expression != "*");
        Self::Tags(tags.map(Into::into).collect())
    }
    pub fn of(consumer: &crate::config::Consumer) -> Self {
        match &consumer.filter {
            Some(filter) => Self::Sql(filter.trim().into()),
            None => Self::Tags(consumer.tags.0.clone()),
        }
    }

    pub fn expression(&self) -> String {
        match self {
            Self::Tags(tags) => Tags(tags.clone()).to_string(),
            Self::Sql(filter) => filter.clone(),
        }
    }
}

impl Settings {
    /// From a client's answer to a request for its running info.
    pub fn read(response: Command) -> Answer<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct RunningInfo {
            properties: BTreeMap<String, Value>,
            subscription_set: Vec<SubscriptionData>,
        }
        fn parse<T: std::str::FromStr>(info: &RunningInfo, name: &str) -> Option<T> {
            info.properties.get(name)?.as_str()?.parse().ok()
        }
        let info: RunningInfo = response.success()?.json()?;
        let millis = |name| Duration::from_millis(parse::<u32>(&info, name).unwrap_or(0).into());
        Ok(Self {
            is_orderly: parse(&info, "PROP_CONSUMEORDERLY"),
            // The Go client says -1.
            threads: parse(&info, "PROP_THREADPOOL_CORE_SIZE").filter(|threads| *threads > 0),
            // No list is longer than what one pull brings.
            batch_size: parse(&info, "consumeMessageBatchMaxSize")
                .map(|most: usize| most.min(parse(&info, "pullBatchSize").unwrap_or(most)).max(1)),
            max_retries: parse(&info, "maxReconsumeTimes"),
            backoff: Vec::new(),
            timeout_minutes: parse(&info, "consumeTimeout"),
            pull_interval: millis("pullInterval"),
            pull_size: parse(&info, "pullBatchSize").filter(|size| *size > 0),
            most_held: parse(&info, "pullThresholdForQueue"),
            shutdown_wait: millis("awaitTerminationMillisWhenShutdown"),
            fingerprint: parse(&info, "defaultMQPushConsumerImpl"),
            subscriptions: info.subscription_set,
        })
    }
}
