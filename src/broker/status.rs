//! What a source shows of its queues. The JSON is public.

use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct SourceStatus {
    pub queues: Vec<QueueStatus>,
    #[serde(rename = "troubles")]
    pub problems: Vec<String>,
    /// What works now, and can lose messages or records.
    #[serde(default)]
    pub warnings: Vec<String>,
    /// What this member does less well than it could, and why.
    #[serde(default)]
    pub degraded: Vec<String>,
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
    /// The queue's number in the source's tickets.
    #[serde(skip)]
    pub number: usize,
}

/// The failing message that holds an ordered queue, or a key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Head {
    pub id: String,
    /// The one that is running, or else the next.
    pub attempt: u32,
    pub error: String,
    pub next_try_seconds: f64,
}
