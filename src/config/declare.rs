//! A RabbitMQ broker's `declare` section.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::wrong;
use crate::error::Result;

/// All of it is durable, and is declared on each connection.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default)]
pub(crate) struct Declare {
    /// By name, each with its type.
    pub exchanges: BTreeMap<String, ExchangeType>,
    /// By name.
    pub queues: BTreeMap<String, Queue>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub(crate) enum ExchangeType {
    Direct,
    Topic,
    Fanout,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default, rename = "Queue|type")]
pub(crate) struct Queue {
    /// The kind of queue. Default: `classic`.
    #[serde(rename = "type")]
    pub kind: QueueType,
    /// For each exchange, the routing keys to bind. With none, the queue's name is the key.
    pub bind: BTreeMap<String, Vec<String>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub(crate) enum QueueType {
    #[default]
    Classic,
    Quorum,
}

impl Declare {
    pub fn is_classic(&self, queue: &str) -> bool {
        self.queues.get(queue).is_some_and(|queue| queue.kind == QueueType::Classic)
    }

    pub(super) fn check(&self) -> Result<()> {
        let bindings = || self.queues.values().flat_map(|queue| &queue.bind);
        for name in
            self.exchanges.keys().chain(self.queues.keys()).chain(bindings().map(|(exchange, _)| exchange))
        {
            super::Kind::RabbitMq.check_topic(name).or_else(|why| wrong("declare", why))?;
        }
        if bindings().flat_map(|(_, keys)| keys).any(|key| key.len() > 255) {
            return wrong("declare", "a routing key may have 255 bytes at most");
        }
        Ok(())
    }
}
