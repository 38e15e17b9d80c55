//! A message while the dispatcher has it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use super::stats::Stats;
use crate::broker::{Backoff, Fetched, History, Ticket};
use crate::config::{self, KeyForm, Order};
use crate::dedup::key;
use crate::message::Message;

/// A hash, so that a key takes no more memory than this. Two keys that collide only wait for each other.
pub(super) type Key = u64;

pub(super) fn hash(value: impl Hash) -> Key {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

pub(super) struct Item {
    pub ticket: Ticket,
    pub message: Message,
    /// Counts arrivals.
    pub number: u64,
    pub arrived: Instant,
    /// Messages of one lane run one after the other, in their order.
    pub lane: Option<Key>,
    /// Messages with one such key do not run at once.
    pub serial: Option<Key>,
    pub not_before: Option<Instant>,
    /// That of its last attempt, if it is retried in place.
    pub error: Option<Box<str>>,
    pub isolation: Isolation,
    /// How often another has had the claim on its key.
    pub refusals: u32,
    /// In a job, whether it is the first of its lane.
    pub is_head: bool,
    /// Its source has taken it back while it was running.
    pub is_lost: bool,
    pub is_skipped: bool,
    /// In a job, what is to become of it, once that is known.
    pub verdict: Option<Verdict>,
}

/// How far a message must be kept from others, so that a failure is known to be its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Isolation {
    None,
    OwnBatch,
    OwnWorker,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Verdict {
    Ack,
    Duplicate,
    Dead(String),
    /// A failure of its own, which spends a retry.
    Failed {
        error: String,
        delay: Option<Duration>,
    },
    /// It waits again, and spends nothing.
    Wait,
}

impl Item {
    pub fn new(fetched: Fetched, config: &config::Consumer, stats: &mut Stats, now: Instant) -> Self {
        let Fetched { ticket, mut message, history } = fetched;
        message.queue = ticket.queue as u32;
        let is_readable = message.content.defect.is_none();
        let mut key_of = |form: &KeyForm, purpose: &str| {
            let key = key::find(form, &message.content).map(hash);
            if key.is_none() && is_readable {
                stats.note_keyless(&message, purpose);
            }
            key
        };
        let lane = match &config.order {
            Order::None => None,
            Order::Queue => Some(ticket.queue as Key),
            Order::Key(form) => key_of(form, "order_by").or(Some(ticket.queue as Key)),
        };
        let serial = config.serial_by.as_ref().and_then(|serial| key_of(&serial.key, "serial_by"));

        let mut item = Self {
            ticket,
            message,
            number: 0,
            arrived: now,
            lane,
            serial,
            not_before: None,
            error: None,
            isolation: if is_readable { Isolation::None } else { Isolation::OwnBatch },
            refusals: 0,
            is_head: false,
            is_lost: false,
            is_skipped: false,
            verdict: None,
        };
        if let History::Failed(backoff) = history {
            item.back_off(*backoff);
        }
        item
    }

    pub fn back_off(&mut self, backoff: Backoff) {
        self.message.attempt = self.message.attempt.max(backoff.attempt);
        self.not_before = Some(backoff.retry_at);
        self.error = Some(backoff.error.into());
    }

    pub fn backoff(&self) -> Option<Backoff> {
        let error = self.error.as_deref()?.into();
        Some(Backoff {
            attempt: self.message.attempt,
            error,
            retry_at: self.not_before.unwrap_or(self.arrived),
        })
    }

    pub fn size(&self) -> usize {
        self.message.body().len()
    }
}
