//! What `mqrun status` shows. Its JSON is public: add fields, and never rename or remove one.

use serde::{Deserialize, Serialize};

use crate::broker::SourceStatus;
use crate::consumer::{Activity, Counts};
use crate::outbox::OutboxStatus;
use crate::resource::ResourceStatus;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Status {
    /// None if no instance is running.
    pub pid: Option<u32>,
    pub phase: String,
    pub mq_run: u8,
    pub holds: Vec<HoldStatus>,
    #[serde(rename = "troubles")]
    pub problems: Vec<String>,
    pub resources: Vec<ResourceStatus>,
    pub consumers: Vec<ConsumerStatus>,
    pub outboxes: Vec<OutboxStatus>,
    #[serde(skip)]
    pub is_forced: bool,
    /// The handlers that the stop has cut off.
    #[serde(skip)]
    pub cut_off: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct HoldStatus {
    pub on: String,
    pub cause: String,
    pub reason: String,
    pub survives_restart: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ConsumerStatus {
    pub name: String,
    pub broker: String,
    pub topic: String,
    pub state: String,
    /// The causes of the holds on it.
    pub held_by: Vec<String>,
    /// Whether it has joined, and its broker has not shown it the topic.
    pub lacks_topic: bool,
    /// How many its group has, on any machine. Only where no instance is running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub members: Option<usize>,
    /// Of all the queues that are known.
    pub lag: Option<u64>,
    /// For this member's queues, if nothing more arrived.
    pub catch_up_seconds: Option<u64>,
    #[serde(flatten)]
    pub counts: Counts,
    #[serde(flatten)]
    pub activity: Activity,
    #[serde(flatten)]
    pub source: SourceStatus,
}

impl ConsumerStatus {
    /// Fills in what follows from its queues.
    pub fn summed(self) -> Self {
        let lag = self.source.queues.iter().filter_map(|queue| queue.lag).reduce(u64::saturating_add);
        let seconds =
            (self.activity.rate > 0.0).then(|| (self.own_lag() as f64 / self.activity.rate).ceil() as u64);
        Self { lag, catch_up_seconds: seconds, ..self }
    }

    pub fn own_lag(&self) -> u64 {
        self.source.queues.iter().filter(|queue| queue.is_ours).filter_map(|queue| queue.lag).sum()
    }
}
