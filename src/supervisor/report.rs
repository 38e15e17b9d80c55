//! Gathers an instance's status.

use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};

use super::operator::Operator;
use crate::config;
use crate::hold::{Hold, Unit};
use crate::lifecycle::Machine;
use crate::observe::status::{ConsumerState, ConsumerStatus, HoldStatus, Status};
use crate::observe::{Depth, Observed};

impl Observed for Operator {
    fn gate(&self) -> BoxFuture<'_, crate::error::Result<()>> {
        self.pass_gate().boxed()
    }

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
                phase: machine.phase(),
                mq_run: self.lifecycle.flag.is_on().into(),
                holds: machine.holds().map(hold).collect(),
                problems: self.consumers.problems.list(),
                resources: self.resources.status(),
                unused_entries: plan.unused_entries().map(|(name, _)| name.clone()).collect(),
                awaits_listeners: plan.file.has_gateway() && !self.has_passed_gate.load(Relaxed),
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
        let held_by: Vec<_> = machine.holds_on(&unit).map(|hold| hold.cause).collect();
        let state = match (machine.is_active(&unit), machine.may_run(&unit)) {
            (true, true) => ConsumerState::Consuming,
            (true, false) => ConsumerState::Draining,
            _ if machine.is_stopping() => ConsumerState::Stopped,
            _ if !held_by.is_empty() => ConsumerState::Held,
            _ => ConsumerState::Starting,
        };
        let mut status = ConsumerStatus { state, held_by, ..ConsumerStatus::of(name, config) };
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
    HoldStatus {
        on: hold.scope.to_string(),
        scope: Some(hold.scope.clone()),
        cause: hold.cause,
        reason: hold.reason.clone(),
        survives_restart: hold.lasting,
    }
}
