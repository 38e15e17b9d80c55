//! What a source shows of its queues. The JSON is public.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::message::Message;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct SourceStatus {
    pub queues: Vec<QueueStatus>,
    #[serde(rename = "troubles")]
    pub problems: Vec<String>,
    /// What works now, and can lose messages or records.
    #[serde(default)]
    pub warnings: Vec<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct QueueStatus {
    pub name: String,
    /// Whether this member has it, or is about to. Only then has it a `state`.
    pub is_ours: bool,
    pub state: String,
    pub owner: Option<String>,
    /// Messages not yet settled, as far as is known.
    pub lag: Option<u64>,
    pub head: Option<Head>,
}

/// The failing message that holds an ordered queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Head {
    pub id: String,
    /// The one that is running, or else the next.
    pub attempt: u32,
    pub error: String,
    pub next_try_seconds: f64,
}

/// What a source keeps of an ordered queue's failure, for as long as it holds the queue.
pub(crate) struct Blocker {
    id: String,
    attempt: u32,
    error: String,
    pub retry_at: Instant,
}

impl Blocker {
    /// Counts the failed attempt on the message.
    pub fn new(message: &mut Message, error: &str, retry_at: Instant) -> Self {
        message.attempt = message.attempt.saturating_add(1);
        Self { id: message.id().into(), attempt: message.attempt, error: format!("{error:.500}"), retry_at }
    }

    pub fn head(&self, now: Instant) -> Head {
        let next_try_seconds = self.retry_at.saturating_duration_since(now).as_secs_f64();
        Head { id: self.id.clone(), attempt: self.attempt, error: self.error.clone(), next_try_seconds }
    }
}
