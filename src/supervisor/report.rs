//! Gathers an instance's status.

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};

use super::operator::Operator;
use crate::config;
use crate::hold::{Hold, Unit};
use crate::lifecycle::Machine;
use crate::observe::status::{ConsumerStatus, HoldStatus, Status};
use crate::observe::{Depth, Observed};

impl Observed for Operator {
    fn status(&self, depth: Depth) -> BoxFuture<'_, Status> {
        async move {
            let (plan, machine) = (self.consumers.plan(), self.lifecycle.read(Machine::clone));
            let (outboxes, mut consumers) =
                (if depth == Depth::Counts { Vec::new() } else { self.consumers.outboxes() }, Vec::new());
            for (name, config) in &plan.consumers {
                consumers.push(self.consumer(name, config, &machine, depth));
            }
            let counting: Vec<_> = outboxes.iter().map(|outbox| outbox.status()).collect();
            let (consumers, outboxes) = tokio::join!(join_all(consumers), join_all(counting));
            Status {
                pid: Some(std::process::id()),
                phase: machine.phase().name().into(),
                mq_run: self.lifecycle.flag.is_on().into(),
                holds: machine.holds().map(hold).collect(),
                problems: self.consumers.problems.list(),
                resources: self.resources.status(),
                is_forced: machine.is_forced(),
                cut_off: self.lifecycle.cut_off(),
                consumers,
                outboxes,
            }
        }
        .boxed()
    }
}

impl Operator {
    async fn consumer(
        &self,
        name: &str,
        config: &config::Consumer,
        machine: &Machine,
        depth: Depth,
    ) -> ConsumerStatus {
        let unit = Unit::Consumer(name.into());
        let held_by: Vec<String> = machine.holds_on(&unit).map(|hold| hold.cause.name().into()).collect();
        let state = match (machine.is_active(&unit), machine.may_run(&unit)) {
            (true, true) => "consuming",
            (true, false) => "draining",
            _ if machine.is_stopping() => "stopped",
            _ if !held_by.is_empty() => "held",
            _ => "starting",
        };
        let (name, broker, topic, state) =
            (name.into(), config.broker.clone(), config.topics.join(", "), state.into());
        let mut status = ConsumerStatus { name, broker, topic, state, held_by, ..ConsumerStatus::default() };
        if let Some(consumer) = self.consumers.consumer(unit.name()) {
            if depth > Depth::Counts {
                status.source = consumer.queues(depth == Depth::Group).await;
            }
            status.lacks_topic = consumer.lacks_topic();
            (status.counts, status.activity) = (consumer.counts(), consumer.activity());
        }
        status.summed()
    }
}

fn hold(hold: &Hold) -> HoldStatus {
    let (on, cause) = (hold.scope.to_string(), hold.cause.name().into());
    HoldStatus { on, cause, reason: hold.reason.clone(), survives_restart: hold.lasting }
}
