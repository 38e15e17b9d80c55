//! What `mqrun status` shows. Its JSON is public: add fields, and never rename or remove one.

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::operator::Operator;
use crate::broker::FeedStatus;
use crate::consumer::Counts;
use crate::hold::{Hold, Unit};
use crate::lifecycle::Machine;
use crate::outbox::OutboxStatus;
use crate::resource::ResourceStatus;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Status {
    pub pid: u32,
    pub phase: String,
    pub mq_run: u8,
    pub holds: Vec<HoldStatus>,
    pub resources: Vec<ResourceStatus>,
    pub consumers: Vec<ConsumerStatus>,
    pub outboxes: Vec<OutboxStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct HoldStatus {
    pub on: String,
    pub cause: String,
    pub reason: String,
    pub survives_restart: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ConsumerStatus {
    pub name: String,
    pub broker: String,
    pub topic: String,
    pub state: String,
    /// The causes of the holds on it.
    pub held_by: Vec<String>,
    #[serde(flatten)]
    pub counts: Counts,
    #[serde(flatten)]
    pub feed: FeedStatus,
}

pub(super) async fn gather(operator: &Operator) -> Status {
    let (plan, machine) = (operator.roster.plan(), operator.lifecycle.read(Machine::clone));
    let consumer = async |name: &String| {
        let (unit, config) = (Unit::Consumer(name.clone()), &plan.file.consumers[name]);
        let held_by: Vec<String> = machine.holds_on(&unit).map(|hold| hold.cause.name().into()).collect();
        let state = match (machine.is_active(&unit), machine.may_run(&unit)) {
            (true, true) => "consuming",
            (true, false) => "draining",
            _ if machine.is_stopping() => "stopped",
            _ if !held_by.is_empty() => "held",
            _ => "starting",
        };
        let (counts, feed) = match operator.roster.consumer(name) {
            Some(consumer) => (consumer.counts(), consumer.feed_status().await),
            None => Default::default(),
        };
        let (broker, topic) = (config.broker.clone(), config.topic.clone());
        ConsumerStatus { name: name.clone(), broker, topic, state: state.into(), held_by, counts, feed }
    };
    let hold = |hold: &Hold| HoldStatus {
        on: hold.scope.to_string(),
        cause: hold.cause.name().into(),
        reason: hold.reason.clone(),
        survives_restart: hold.lasting,
    };
    let mut consumers = Vec::new();
    for name in plan.file.consumers.keys() {
        consumers.push(consumer(name));
    }
    Status {
        pid: std::process::id(),
        phase: machine.phase().name().into(),
        mq_run: operator.lifecycle.flag.is_on().into(),
        holds: machine.holds().map(hold).collect(),
        resources: operator.resources.status(),
        consumers: join_all(consumers).await,
        outboxes: join_all(operator.roster.outboxes().iter().map(|outbox| outbox.status())).await,
    }
}
