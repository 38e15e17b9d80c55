//! The topics of one member, and which of its consumers takes each.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::Takes;
use crate::broker::rocketmq::wire::heartbeat::Selector;
use crate::broker::rocketmq::{DEAD_PREFIX, RETRY_PREFIX, pop};
use crate::config::{self, StartFrom};
use crate::message::Message;

pub(crate) struct Subscriptions {
    pub consumers: Vec<config::Consumer>,
    pub topics: Vec<Subscribed>,
    /// Where POP keeps the retries of those topics whose consumers stand for its clients. They may not exist.
    pop_retries: Vec<Subscribed>,
    pub takes: Takes,
    /// It carries the retries of every topic of the group.
    pub retry_topic: Arc<str>,
    /// Of each topic, among [`Self::names`].
    places: HashMap<Arc<str>, usize>,
    /// The shortest of its consumers'.
    pub session_timeout: Duration,
    /// Whether any of them does.
    pub keeps_order: bool,
}

pub(crate) struct Subscribed {
    /// As the broker knows it.
    pub name: Arc<str>,
    /// As a message gives it, without the namespace.
    bare: String,
    consumer: usize,
}

impl Subscriptions {
    /// The consumers have one group, and no topic in common. `prefix` is `namespace%`, or nothing.
    pub fn new(consumers: Vec<config::Consumer>, group: &str, prefix: &str) -> Self {
        let (mut topics, mut pop_retries) = (Vec::new(), Vec::new());
        for (consumer, config) in consumers.iter().enumerate() {
            for topic in &config.topics {
                let name: Arc<str> = crate::broker::rocketmq::full_name(prefix, topic).into();
                let bare = name.strip_prefix(prefix).unwrap_or(&name).to_owned();
                if config.stands_for_pop {
                    let subscribed = |name| Subscribed { name, bare: bare.clone(), consumer };
                    pop_retries.extend(pop::retry_topics(group, &name).map(subscribed));
                }
                topics.push(Subscribed { name, bare, consumer });
            }
        }
        let takes = Takes::new(
            topics
                .iter()
                .chain(&pop_retries)
                .map(|topic| (&*topic.name, Selector::of(&consumers[topic.consumer]))),
        );
        let retry_topic: Arc<str> = format!("{RETRY_PREFIX}{group}").into();
        let names = topics.iter().chain(&pop_retries).map(|topic| &topic.name).chain([&retry_topic]);
        let mut places = HashMap::new();
        for (place, name) in names.enumerate() {
            places.entry(name.clone()).or_insert(place);
        }
        Self {
            session_timeout: consumers.iter().map(|config| config.session_timeout).min().unwrap_or_default(),
            keeps_order: consumers.iter().any(config::Consumer::keeps_order),
            consumers,
            topics,
            pop_retries,
            takes,
            retry_topic,
            places,
        }
    }

    pub fn is_broadcast(&self) -> bool {
        self.consumers[0].broadcast.is_some()
    }

    pub fn place_of(&self, topic: &str) -> Option<usize> {
        self.places.get(topic).copied()
    }

    /// The topics, and then the retry topics, unless retries happen in place.
    pub fn names(&self) -> impl Iterator<Item = &Arc<str>> {
        let names = self.topics.iter().chain(&self.pop_retries).map(|topic| &topic.name);
        names.chain((!self.is_broadcast()).then_some(&self.retry_topic))
    }

    pub fn is_for_retries(&self, topic: &str) -> bool {
        *topic == *self.retry_topic || self.place_of(topic).is_some_and(|place| place >= self.topics.len())
    }

    /// None for the group's own retry topic.
    pub fn consumer_of(&self, topic: &str) -> Option<usize> {
        Some(self.topics.iter().chain(&self.pop_retries).nth(self.place_of(topic)?)?.consumer)
    }

    pub fn config_of(&self, topic: &str) -> Option<&config::Consumer> {
        Some(&self.consumers[self.consumer_of(topic)?])
    }

    /// Where a retry or a dead letter comes from. None if that is not one of this member's topics.
    pub fn origin_of(&self, message: &Message) -> Option<&Subscribed> {
        let topic = message.topic();
        // One that names no topic is the group's own, as when it cannot be decoded.
        let names_none =
            topic.is_empty() || topic.starts_with(RETRY_PREFIX) || topic.starts_with(DEAD_PREFIX);
        self.topics.iter().find(|subscribed| names_none || subscribed.bare == topic)
    }

    pub fn consumer_of_retry(&self, message: &Message) -> Option<usize> {
        Some(self.origin_of(message)?.consumer)
    }

    pub fn start_from(&self, topic: &str) -> StartFrom {
        self.config_of(topic)
            .filter(|_| !self.is_for_retries(topic))
            .map_or(StartFrom::First, |config| config.start_from)
    }

    /// Those that get messages from this topic.
    pub fn readers(&self, topic: &str) -> impl Iterator<Item = (usize, &config::Consumer)> {
        let readers = self.consumer_of(topic).map_or(0..self.consumers.len(), |only| only..only + 1);
        readers.map(|index| (index, &self.consumers[index]))
    }
}
