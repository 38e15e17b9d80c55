//! What `mqrun status` shows. Its JSON is public: add fields, and never rename or remove one.

use serde::{Deserialize, Serialize};

use crate::broker::SourceStatus;
use crate::consumer::{Activity, Counts};
use crate::hold::{Cause, Scope};
use crate::lifecycle::Phase;
use crate::outbox::OutboxStatus;
use crate::resource::ResourceStatus;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Status {
    /// None if no instance is running.
    pub pid: Option<u32>,
    pub phase: Phase,
    pub mq_run: u8,
    pub holds: Vec<HoldStatus>,
    #[serde(rename = "troubles")]
    pub problems: Vec<String>,
    pub resources: Vec<ResourceStatus>,
    pub consumers: Vec<ConsumerStatus>,
    pub outboxes: Vec<OutboxStatus>,
    /// The file's entries for listeners that the program does not have now.
    pub unused_entries: Vec<String>,
    /// It has a gateway, and has not yet passed the deploy gate.
    #[serde(skip)]
    pub awaits_listeners: bool,
    #[serde(skip)]
    pub is_forced: bool,
    /// The handlers that the stop has cut off.
    #[serde(skip)]
    pub cut_off: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct HoldStatus {
    pub on: String,
    /// What `on` says, within the instance.
    #[serde(skip)]
    pub scope: Option<Scope>,
    pub cause: Cause,
    pub reason: String,
    pub survives_restart: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ConsumerStatus {
    pub name: String,
    pub broker: String,
    pub topic: String,
    pub state: ConsumerState,
    /// The causes of the holds on it.
    pub held_by: Vec<Cause>,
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ConsumerState {
    Starting,
    Consuming,
    Draining,
    Held,
    #[default]
    Stopped,
}

impl ConsumerStatus {
    pub fn of(name: &str, config: &crate::config::Consumer) -> Self {
        Self {
            name: name.into(),
            broker: config.broker.clone(),
            topic: config.topics.join(", "),
            ..Self::default()
        }
    }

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
