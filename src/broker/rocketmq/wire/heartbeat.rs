//! What a stock client says of itself, in its heartbeats and when it is asked.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::Value;

use super::Command;
use crate::broker::rocketmq::member::call::Answer;
use crate::config::Tags;

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ConsumerData {
    pub group_name: String,
    pub consume_type: String,
    pub message_model: String,
    pub consume_from_where: String,
    pub subscription_data_set: Vec<SubscriptionData>,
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
    pub timeout_minutes: Option<u64>,
    pub subscriptions: Vec<SubscriptionData>,
}

impl ConsumerData {
    /// Without the retry topic.
    pub fn subscriptions(&self) -> impl Iterator<Item = &SubscriptionData> {
        self.subscription_data_set.iter().filter(|one| !one.topic.starts_with("%RETRY%"))
    }
}

impl SubscriptionData {
    pub fn selector(&self) -> Selector {
        let expression = self.sub_string.as_deref().unwrap_or_default().trim();
        if self.expression_type.as_deref() == Some("SQL92") {
            return Selector::Sql(expression.into());
        }
        let tags = expression.split("||").map(str::trim).filter(|tag| !tag.is_empty() && expression != "*");
        Selector::Tags(tags.map(Into::into).collect())
    }
}

impl Selector {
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
        Ok(Self {
            is_orderly: parse(&info, "PROP_CONSUMEORDERLY"),
            // The Go client says -1.
            threads: parse(&info, "PROP_THREADPOOL_CORE_SIZE").filter(|threads| *threads > 0),
            // No list is longer than what one pull brings.
            batch_size: parse(&info, "consumeMessageBatchMaxSize")
                .map(|most: usize| most.min(parse(&info, "pullBatchSize").unwrap_or(most)).max(1)),
            max_retries: parse(&info, "maxReconsumeTimes"),
            timeout_minutes: parse(&info, "consumeTimeout"),
            subscriptions: info.subscription_set,
        })
    }
}
