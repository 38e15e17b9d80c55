//! Acks that may yet prove false.
//!
//! Java's client 5.x interrupts its listeners as it shuts down, and commits a message whose listener then fails with its
//! interrupt flag set. It says that it leaves only afterwards. So the acks from just before that are sent back to the broker.
//! It runs nothing that it gets after the shutdown has begun, so a later delivery that it has run clears an ack.

use std::time::{Duration, Instant};

use super::delivery::Delivery;
use crate::gateway::clients::ClientId;
use crate::message::{Message, Outcome};

#[derive(Default)]
pub(super) struct Doubts(Vec<Acks>);

struct Acks {
    client: ClientId,
    at: Instant,
    until: Instant,
    /// Each with its handle.
    messages: Vec<(i64, Message)>,
}

impl Doubts {
    pub fn note(&mut self, client: &ClientId, delivery: Delivery, outcomes: &[Outcome], now: Instant) {
        let Some(doubt) = delivery.doubt else { return };
        self.0.retain(|acks| delivery.began < acks.at || acks.client != *client);
        let all = delivery.handles.into_iter().zip(delivery.messages).zip(outcomes);
        let messages = all.filter(|(_, outcome)| **outcome == Outcome::Ack).map(|(acked, _)| acked).collect();
        self.0.push(Acks { client: client.clone(), at: now, until: now + doubt, messages });
    }

    /// For a client that has shut down, or for all.
    pub fn take(&mut self, client: Option<&str>, now: Instant) -> Vec<(i64, Message)> {
        let own = self.0.extract_if(.., |acks| client.is_none_or(|client| *acks.client == *client));
        own.filter(|acks| now < acks.until).flat_map(|acks| acks.messages).collect()
    }

    pub fn forget(&mut self, now: Instant) {
        self.0.retain(|acks| now < acks.until);
    }

    /// Believes those that are at least this old. Gives the time at which the rest will be.
    pub fn believe(&mut self, age: Duration, now: Instant) -> Option<Instant> {
        self.0.retain(|acks| now < acks.at + age);
        self.0.last().map(|acks| acks.at + age)
    }
}
