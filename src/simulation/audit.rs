//! The promises, checked against what handlers and brokers did.

use std::collections::{BTreeMap, BTreeSet};

use super::broker::{Stored, key_of};
use super::scenario::Scenario;
use crate::broker::rocketmq::member::call::QueueId;
use crate::config::Order;

#[derive(Default)]
pub(super) struct Audit {
    /// Sent, and neither acked nor dead yet.
    pub open: BTreeSet<u64>,
    /// The positions of copies that were acked, or sent back with the broker's knowledge.
    pub settled: BTreeSet<i64>,
    /// The positions of those that a dispatcher is done with, which is all that order waits for.
    pub concluded: BTreeSet<i64>,
    pub messages: BTreeMap<u64, History>,
    /// From when `pause --group` has returned.
    pub is_paused: bool,
    pub broken: Option<String>,
}

#[derive(Default, Clone, Copy)]
pub(super) struct History {
    pub is_running: bool,
    /// Its handler has acked it, or called it dead.
    pub is_done: bool,
    /// Those that its handler answered for it alone.
    pub failures: u32,
    /// Those of a worker that had nothing else.
    pub crashes: u32,
}

impl Audit {
    pub fn require(&mut self, holds: bool, why: impl FnOnce() -> String) {
        if !holds {
            self.broken.get_or_insert_with(why);
        }
    }

    pub fn of(&mut self, id: u64) -> &mut History {
        self.messages.entry(id).or_default()
    }

    /// `before` is what precedes it in its queue, and `batch` has the positions before it in its job.
    pub fn begin(&mut self, scenario: &Scenario, copy: Stored, before: &[Stored], batch: &[i64]) {
        let (Stored { id, attempt, .. }, history) = (copy, *self.of(copy.id));
        self.of(id).is_running = true;
        self.require(!self.is_paused, || format!("message {id} starts under the group's pause"));
        self.require(!scenario.is_exact() || !(history.is_running || history.is_done), || {
            format!("message {id} runs twice")
        });
        let is_charged = attempt > 1 + history.failures + history.crashes;
        self.require(!scenario.is_fair() || !is_charged, || format!("message {id} was charged a retry"));
        let is_counted = attempt > history.failures || !scenario.is_exact() || !scenario.keeps_records;
        self.require(is_counted, || format!("a failure of message {id} was forgotten"));
        let must_precede = |earlier: &&Stored| match scenario.config.order {
            Order::None => false,
            Order::Queue => true,
            Order::Key(_) => key_of(earlier.id) == key_of(id),
        };
        let is_past = |earlier: &Stored| {
            self.concluded.contains(&earlier.position) || batch.contains(&earlier.position)
        };
        let is_in_order = before.iter().filter(must_precede).all(is_past);
        self.require(is_in_order, || format!("message {id} is out of order"));
    }

    pub fn dead(&mut self, scenario: &Scenario, id: u64) {
        let history = *self.of(id);
        let has_earned_it =
            history.is_done || !scenario.config.allows_retry(history.failures + history.crashes);
        self.require(!scenario.is_fair() || has_earned_it, || {
            format!("message {id} was charged a retry, and is dead")
        });
        self.open.remove(&id);
    }

    pub fn commit(&mut self, queue: &QueueId, log: &[Stored], offset: i64) {
        let is_settled = |below: &[Stored]| below.iter().all(|copy| self.settled.contains(&copy.position));
        let is_safe = log.get(..offset as usize).is_some_and(is_settled);
        self.require(is_safe, || format!("offset {offset} of {queue} passes an unsettled message"));
    }

    /// An operator wants these to run again.
    pub fn rewind(&mut self, copies: &[Stored]) {
        for copy in copies {
            self.settled.remove(&copy.position);
            self.open.insert(copy.id);
        }
    }
}
