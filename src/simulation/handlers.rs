//! Model workers. They are slow, fail, crash and hang, and several jobs may share one.

use std::time::Duration;

use super::broker::{Stored, key_of, user_of};
use super::node::{GRACE, Input, Job, unit};
use super::world::{Bug, Step, World};
use crate::config::Order;
use crate::consumer::dispatcher::{self, Report};
use crate::handler::Attempt;
use crate::message::Outcome;

const STUCK_KEY: u64 = 1;

impl World {
    fn crashes(&self, copy: &Stored) -> bool {
        self.scenario.has_poison && copy.id % 50 == 7
    }

    fn hangs(&self, copy: &Stored) -> bool {
        self.scenario.has_poison && copy.id == 60 && copy.attempt == 1
    }

    fn work_time(&mut self) -> Duration {
        let longest = match self.random.u8(..100) {
            0 if self.is_stormy() => 4 * GRACE.as_millis() as u64,
            0 => 9000,
            1..=10 => 2000,
            _ => 100,
        };
        self.millis(longest)
    }

    /// The lane that it is in, if order is kept.
    fn lane(&self, copy: &Stored) -> Option<Option<u64>> {
        match self.scenario.config.order {
            Order::None => None,
            Order::Queue => Some(None),
            Order::Key(_) => Some(key_of(copy.id)),
        }
    }

    pub fn begin_job(&mut self, node: usize, job: dispatcher::Job) {
        let mut copies: Vec<Stored> = Vec::new();
        for message in &job.messages {
            let copy = Stored {
                id: message.id().parse().unwrap(),
                position: message.json().unwrap(),
                attempt: message.attempt(),
            };
            let logs = self.brokers.iter().flat_map(|broker| broker.queues.values()).map(|queue| &queue.log);
            let before = logs
                .into_iter()
                .find_map(|log| Some(&log[..log.iter().position(|other| other.position == copy.position)?]));
            let batch: Vec<i64> = copies.iter().map(|copy| copy.position).collect();
            self.audit.begin(&self.scenario, copy, before.unwrap_or_default(), &batch);
            self.check_company(node, &copy);
            let mut queues = self.brokers.iter().flat_map(|broker| &broker.queues);
            let queue =
                queues.find(|(_, queue)| queue.log.iter().any(|other| other.position == copy.position));
            if let (Some((id, _)), Some(session)) = (queue, &self.nodes[node].session) {
                self.check_ownership(&session.id.clone(), &id.clone(), "starts a message");
            }
            copies.push(copy);
        }
        let config = &self.scenario.config;
        let is_within =
            copies.len() <= config.batch_size() && self.nodes[node].jobs.len() < config.concurrency;
        self.audit.require(is_within, || "a job exceeds the batch's size or the concurrency".into());
        self.audit
            .require(self.nodes[node].machine.may_run(&unit()), || "a job began while MQ_RUN was 0".into());
        let (number, work) = (self.planned, self.work_time());
        if copies.iter().any(|copy| self.hangs(copy)) {
            self.planned += 1;
        } else {
            self.tell(node, work, Input::Worked(job.slot, number));
        }
        self.nodes[node].jobs.insert(job.slot, Job { number, worker: job.worker, copies });
    }

    fn check_company(&mut self, node: usize, copy: &Stored) {
        let config = &self.scenario.config;
        let collides = |other: &Stored| {
            let shares_key = matches!(config.order, Order::Key(_))
                && key_of(copy.id).is_some_and(|key| Some(key) == key_of(other.id));
            shares_key || (config.serial_by.is_some() && user_of(copy.id) == user_of(other.id))
        };
        let is_alone = !self.nodes[node].jobs.values().flat_map(|job| &job.copies).any(collides);
        self.audit.require(is_alone, || format!("message {} runs beside another of its key", copy.id));
    }

    fn tell(&mut self, node: usize, delay: Duration, input: Input) {
        let id = self.nodes[node].session.as_ref().map(|session| session.id.clone()).unwrap_or_default();
        self.plan(delay, Step::Input(node, id, input));
    }

    pub fn answer(&mut self, node: usize, slot: usize, number: u64) {
        let Some(job) = self.nodes[node].jobs.get(&slot).filter(|job| job.number == number) else { return };
        let (worker, copies) = (job.worker, job.copies.clone());
        if copies.iter().any(|copy| self.crashes(copy)) {
            return self.lose_worker(node, worker, None);
        }
        if copies.len() > 1 && self.random.u8(..10) == 0 {
            return self.finish(node, slot, Attempt::Done(Outcome::retry("all")));
        }
        let mut failed_lanes = Vec::new();
        let outcome = |copy: &Stored| {
            let lane = self.lane(copy).map(|lane| (lane, self.queue_of(copy).filter(|_| lane.is_none())));
            if lane.is_some() && failed_lanes.contains(&lane) {
                return Outcome::retry("behind a failure");
            }
            let outcome = self.outcome(copy);
            if matches!(outcome, Outcome::Retry { .. }) {
                failed_lanes.push(lane);
            }
            outcome
        };
        let outcomes = copies.iter().map(outcome).collect();
        self.finish(node, slot, Attempt::Each(outcomes));
    }

    fn queue_of(&self, copy: &Stored) -> Option<usize> {
        let mut queues = self.brokers.iter().flat_map(|broker| broker.queues.values());
        queues.position(|queue| queue.log.iter().any(|other| other.position == copy.position))
    }

    fn outcome(&mut self, copy: &Stored) -> Outcome {
        let is_stuck = self.scenario.has_poison && key_of(copy.id) == Some(STUCK_KEY) && self.is_in_action();
        let luck = self.random.u8(..40);
        if is_stuck || luck < 3 {
            self.audit.of(copy.id).failures += 1;
            return Outcome::retry("its own");
        }
        self.audit.of(copy.id).is_done = true;
        if luck == 3 {
            return Outcome::dead("its own");
        }
        self.audit.open.remove(&copy.id);
        self.audit.settled.insert(copy.position);
        Outcome::Ack
    }

    pub fn interrupt(&mut self, node: usize, slot: usize) {
        if let Some(job) = self.nodes[node].jobs.get(&slot) {
            self.lose_worker(node, job.worker, Some(slot));
        }
    }

    fn lose_worker(&mut self, node: usize, worker: usize, killed_for: Option<usize>) {
        let jobs = self.nodes[node].jobs.iter().filter(|(_, job)| job.worker == worker);
        let (slots, copies): (Vec<usize>, Vec<Vec<Stored>>) =
            jobs.map(|(slot, job)| (*slot, job.copies.clone())).unzip();
        if let [copy] = copies.concat()[..] {
            self.audit.of(copy.id).crashes += 1;
        }
        self.nodes[node].dispatcher.set_worker(worker, false);
        self.tell(node, Duration::from_millis(100), Input::WorkerUp(worker));
        for slot in slots {
            let attempt = match killed_for == Some(slot) {
                _ if self.bug == Some(Bug::BlameNeighbours) => Attempt::Done(Outcome::retry("gone")),
                true => Attempt::Interrupted,
                false => Attempt::Crashed { error: "gone".into(), is_down: false },
            };
            self.finish(node, slot, attempt);
        }
    }

    fn finish(&mut self, node: usize, slot: usize, attempt: Attempt) {
        let job = self.nodes[node].jobs.remove(&slot).expect("a running job");
        job.copies.iter().for_each(|copy| self.audit.of(copy.id).is_running = false);
        self.nodes[node].dispatcher.finish(slot, Report { attempt, in_outage: false }, self.now);
    }
}
