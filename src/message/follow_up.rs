//! Messages that a handler wants sent before its own message is acked.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use super::{Outgoing, Properties};
use crate::error::{Context, Error, Result};
use crate::sync::lock;

#[derive(Clone, Debug)]
pub(crate) struct FollowUp {
    /// None is the consumer's.
    pub broker: Option<String>,
    pub message: Outgoing,
}

/// A store's row has a message's key, this byte, and a JSON list of [`Kept`]. A change needs a new version.
const ROW_VERSION: u8 = 1;

#[derive(Serialize, Deserialize)]
struct Kept {
    broker: Option<String>,
    /// None if it derives from the handled message's.
    id: Option<String>,
    topic: String,
    body_base64: String,
    tag: Option<String>,
    keys: Vec<String>,
    properties: Properties,
    delay_ms: u64,
    exchange: Option<String>,
    routing_key: Option<String>,
}

impl Kept {
    fn new(FollowUp { broker, message }: FollowUp) -> Self {
        Self {
            broker,
            properties: message.content.properties().clone(),
            id: message.has_own_id.then_some(message.content.id),
            topic: message.content.topic.to_string(),
            body_base64: BASE64_STANDARD.encode(message.content.body),
            tag: message.content.tag,
            keys: message.content.keys,
            delay_ms: message.delay.as_millis() as u64,
            exchange: message.exchange,
            routing_key: message.routing_key,
        }
    }

    fn into_follow_up(self) -> Result<FollowUp> {
        let body = BASE64_STANDARD.decode(self.body_base64).context("a follow-up in the store")?;
        let mut message = Outgoing::new(self.topic, body).delay(Duration::from_millis(self.delay_ms));
        if let Some(id) = self.id {
            message = message.with_id(id);
        }
        message.content.tag = self.tag;
        message.content.keys = self.keys;
        *message.content.properties_mut() = self.properties;
        message.exchange = self.exchange;
        message.routing_key = self.routing_key;
        Ok(FollowUp { broker: self.broker, message })
    }
}

impl FollowUp {
    /// Gives the key of their message too.
    pub fn read_row(row: &[u8]) -> Result<([u8; 32], Vec<Self>)> {
        let Some((key, [ROW_VERSION, json @ ..])) = row.split_first_chunk() else {
            return Err(Error::failed("a newer mqrun has left follow-ups in the store"));
        };
        let kept: Vec<Kept> = serde_json::from_slice(json).context("the follow-ups in the store")?;
        Ok((*key, kept.into_iter().map(Kept::into_follow_up).collect::<Result<_>>()?))
    }
}

/// Those of one attempt.
#[derive(Debug, Default)]
pub(crate) struct FollowUps {
    all: Mutex<Vec<FollowUp>>,
    is_claimed: AtomicBool,
}

impl FollowUps {
    /// False if an earlier attempt has had them, as its handler may live on and add more.
    pub fn claim(&self) -> bool {
        !self.is_claimed.swap(true, Relaxed)
    }

    pub fn push(&self, follow_up: FollowUp) {
        lock(&self.all).push(follow_up);
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.all).is_empty()
    }

    pub fn take(&self) -> Vec<FollowUp> {
        std::mem::take(&mut lock(&self.all))
    }

    pub fn row(&self, key: &[u8; 32]) -> Vec<u8> {
        let kept: Vec<Kept> = lock(&self.all).iter().cloned().map(Kept::new).collect();
        [key, &[ROW_VERSION][..], serde_json::json!(kept).to_string().as_bytes()].concat()
    }

    pub fn messages(&self) -> Vec<Outgoing> {
        lock(&self.all).iter().map(|follow_up| follow_up.message.clone()).collect()
    }
}

/// A copy of a message has none of the original's.
impl Clone for FollowUps {
    fn clone(&self) -> Self {
        Self::default()
    }
}
