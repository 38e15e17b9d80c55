//! Virtual time, and what a seed makes happen in it. Even seeds only deploy; odd ones also break things.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::super::call::QueueId;
use super::Bug;
use super::audit::Audit;
use super::broker::{Broker, Stored, TOPICS};
use super::network::Letter;
use super::node::{GRACE, Input, Node};
use crate::config;
use crate::hold::{Cause, Hold, Scope};
use crate::lifecycle::Event;

const NODES: usize = 4;
const MESSAGES: u64 = 150;
/// Messages and mishaps come during this time.
const ACTION_MS: u64 = 30_000;
/// Enough for the longest freeze and for a dead member's locks, several times over.
const RECOVERY: Duration = Duration::from_secs(400);

#[derive(Debug)]
pub(super) enum Step {
    Produce(u64),
    Store(QueueId, u64, u32),
    Mishap,
    /// Starts and resumes what it takes to finish the work.
    Mend,
    Tick,
    BrokerUp(usize),
    Arrive(Letter),
    TimeOut(Letter),
    /// For the member of this id on this node, if it is still there.
    Input(usize, String, Input),
}

pub(super) struct World {
    pub now: Instant,
    pub random: fastrand::Rng,
    pub bug: Option<Bug>,
    pub config: config::Consumer,
    pub audit: Audit,
    pub brokers: Vec<Broker>,
    pub nodes: Vec<Node>,
    /// Pulls that wait at a broker, each until some time.
    pub held: Vec<(Instant, Letter)>,
    began: Instant,
    steps: BTreeMap<(Instant, u64), Step>,
    planned: u64,
}

impl World {
    pub fn new(seed: u64, bug: Option<Bug>) -> Self {
        let (mut random, now) = (fastrand::Rng::with_seed(seed), Instant::now());
        let mut config = config::Consumer {
            ordered: random.bool(),
            concurrency: random.usize(1..=6),
            ..Default::default()
        };
        config.prefetch.messages = random.usize(1..=64);
        Self {
            audit: Audit::new(seed.is_multiple_of(2), config.ordered),
            brokers: (0..random.usize(1..=2))
                .map(|number| Broker::new(number, random.usize(1..=3)))
                .collect(),
            nodes: (0..NODES).map(|_| Node::start(Vec::new(), now)).collect(),
            held: Vec::new(),
            began: now,
            steps: BTreeMap::new(),
            planned: 0,
            now,
            random,
            bug,
            config,
        }
    }

    /// Returns how many steps it took, or the promise that was broken.
    pub fn run(mut self) -> Result<u64, String> {
        let is_traced = std::env::var_os("TRACE").is_some();
        let mishaps = (0..self.random.u8(5..25)).map(|_| Step::Mishap);
        for step in (0..MESSAGES).map(Step::Produce).chain(mishaps) {
            let delay = self.millis(ACTION_MS);
            self.plan(delay, step);
        }
        self.audit.open.extend(0..MESSAGES);
        self.plan(Duration::ZERO, Step::Tick);
        self.plan(Duration::from_millis(ACTION_MS), Step::Mend);
        (0..NODES).for_each(|node| self.signal(node, if node < 2 { Event::Started } else { Event::Stop }));
        while let Some(((at, _), step)) = self.steps.pop_first() {
            self.now = at;
            if is_traced {
                println!("{:?} {step:?}", at - self.began);
            }
            self.step(step);
            let (age, open) = (self.now - self.began, self.audit.open.len());
            self.audit.require(age < RECOVERY, || format!("{open} messages were never handled"));
            if let Some(broken) = self.audit.broken {
                return Err(format!("after {age:?}, {broken}"));
            }
            if open == 0 && !self.is_in_action() {
                break;
            }
        }
        Ok(self.planned)
    }

    pub fn plan(&mut self, delay: Duration, step: Step) {
        self.planned += 1;
        self.steps.insert((self.now + delay, self.planned), step);
    }

    pub fn millis(&mut self, most: u64) -> Duration {
        Duration::from_micros(self.random.u64(..most * 1000))
    }

    fn is_in_action(&self) -> bool {
        self.now - self.began < Duration::from_millis(ACTION_MS)
    }

    pub fn is_stormy(&self) -> bool {
        !self.audit.is_calm && self.is_in_action()
    }

    pub fn work_time(&mut self) -> Duration {
        let grace = GRACE.as_millis() as u64;
        let longest = match self.random.u8(..100) {
            0 if self.is_stormy() => 4 * grace,
            0 => grace,
            1..=10 => 2000,
            _ => 100,
        };
        self.millis(longest)
    }

    fn step(&mut self, step: Step) {
        match step {
            Step::Produce(id) => {
                let broker = &self.brokers[self.random.usize(..self.brokers.len())];
                let queue = broker.id(TOPICS[0], self.random.i32(0..broker.share(TOPICS[0]).writable));
                self.step(Step::Store(queue, id, 1));
            }
            Step::Store(queue, id, attempt) => {
                self.planned += 1;
                let copy = Stored { id, position: self.planned as i64, attempt };
                self.brokers[queue.broker.parse::<usize>().unwrap()].queue(&queue).log.push(copy);
                self.release_pulls();
            }
            Step::Mishap => self.mishap(),
            Step::Mend => {
                self.restart(0);
                (0..NODES)
                    .for_each(|node| self.signal(node, Event::Lift(Scope::Everything, Cause::Operator)));
                self.plan(GRACE, Step::Mend);
            }
            Step::Tick => {
                self.brokers.iter_mut().for_each(Broker::flush);
                self.release_pulls();
                self.plan(Duration::from_secs(5), Step::Tick);
            }
            Step::BrokerUp(broker) => self.brokers[broker].is_up = true,
            Step::Arrive(letter) => self.arrive(letter, false),
            Step::TimeOut(letter) => self.time_out(letter),
            Step::Input(node, ref id, _)
                if self.nodes[node].shift.as_ref().is_none_or(|shift| shift.id != *id) => {}
            Step::Input(node, ..) if self.now < self.nodes[node].frozen_until => {
                self.plan(self.nodes[node].frozen_until - self.now, step);
            }
            Step::Input(node, _, input) => self.receive(node, input),
        }
    }

    fn restart(&mut self, node: usize) {
        if !self.nodes[node].is_alive() {
            self.nodes[node] = Node::start(std::mem::take(&mut self.nodes[node].ids), self.now);
            self.signal(node, Event::Started);
        }
    }

    fn mishap(&mut self) {
        let (node, broker) = (self.random.usize(..NODES), self.random.usize(..self.brokers.len()));
        if self.now < self.nodes[node].frozen_until {
            return;
        }
        match self.random.u8(..if self.audit.is_calm { 11 } else { 16 }) {
            0..=3 => self.restart(node),
            4..=6 => self.signal(node, Event::Stop),
            7 => self.signal(node, Event::Hold(Hold::new(Scope::Everything, Cause::Operator, ""))),
            8..=9 => self.signal(node, Event::Lift(Scope::Everything, Cause::Operator)),
            10 => self.brokers[broker].add_queue(TOPICS[0]),
            11..=12 => self.kill(node),
            13 => self.nodes[node].frozen_until = self.now + self.millis(90_000),
            kind => {
                self.brokers[broker].crash();
                self.release_pulls();
                if kind == 15 {
                    for id in self.brokers[broker].fail_over(self.random.usize(1..8)) {
                        self.audit.open.remove(&id);
                    }
                }
                let downtime = self.millis(5000);
                self.plan(downtime, Step::BrokerUp(broker));
            }
        }
    }

    fn kill(&mut self, node: usize) {
        let dead = Node::start(std::mem::take(&mut self.nodes[node].ids), self.now);
        if let Some(shift) = std::mem::replace(&mut self.nodes[node], dead).shift {
            (0..self.brokers.len()).for_each(|broker| self.disconnect(broker, &shift.id));
        }
        self.signal(node, Event::Stop);
    }
}
