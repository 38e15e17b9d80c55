//! A message on its way to a broker.

use std::time::{Duration, SystemTime};

use super::{Content, Message};

/// A message to send with a [`Producer`](crate::Producer).
#[derive(Clone, Debug)]
#[must_use]
pub struct Outgoing {
    pub(crate) content: Content,
    pub(crate) delay: Duration,
    pub(crate) exchange: Option<String>,
    pub(crate) routing_key: Option<String>,
    /// False while its id is a random one.
    pub(crate) has_own_id: bool,
}

/// What an [`Outgoing`] has beside its content.
#[derive(Clone, Debug, Default)]
pub(crate) struct Route {
    pub delay: Duration,
    pub exchange: Option<String>,
    pub routing_key: Option<String>,
}

fn id_from(bits: u128) -> String {
    // RocketMQ's tools read these four bytes as a time, and search from then on.
    format!("{:032X}", bits & !(0xFFFF_FFFF << 16))
}

impl Outgoing {
    /// A message with a fresh id. Sending a clone again keeps that id.
    pub fn new(topic: impl Into<String>, body: impl Into<Vec<u8>>) -> Self {
        let id = id_from(uuid::Uuid::new_v4().as_u128());
        let content = Content::new(id, topic.into().into(), body.into().into(), SystemTime::now());
        Self { content, delay: Duration::ZERO, exchange: None, routing_key: None, has_own_id: false }
    }

    /// Replaces a random id by one that is the same whenever the digest is.
    pub(crate) fn derive_id(&mut self, digest: &[u8; 32]) {
        if !self.has_own_id {
            self.content.id =
                id_from(digest[..16].iter().fold(0, |bits, byte| bits << 8 | u128::from(*byte)));
        }
    }

    /// Keeps all that [`Self::copy_of`] needs to make it again.
    pub(crate) fn into_content(self) -> Content {
        let route = Route { delay: self.delay, exchange: self.exchange, routing_key: self.routing_key };
        Content { route: Some(route.into()), ..self.content }
    }

    pub(crate) fn copy_of(message: &Message, topic: &str) -> Self {
        let mut content = Content {
            topic: topic.into(),
            origin: None,
            no_retry: None,
            queue: None,
            offset: None,
            ..(*message.content).clone()
        };
        content.id = content.unique_id.take().unwrap_or(content.id);
        let Route { delay, exchange, routing_key } = *content.route.take().unwrap_or_default();
        Self { content, delay, exchange, routing_key, has_own_id: true }
    }

    /// Replaces the fresh id, so that `dedup` knows a resend by another process. Up to 255 bytes.
    pub fn with_id(mut self, id: impl Into<String>) -> Self {
        self.content.id = id.into();
        self.has_own_id = true;
        self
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
        self.content.properties_mut().insert(name.into(), value.into());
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

impl From<Outgoing> for Message {
    fn from(message: Outgoing) -> Self {
        Self::new(message.content, 1)
    }
}
