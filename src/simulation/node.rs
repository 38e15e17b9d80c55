//! The state of one instance.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::broker::Stored;
use crate::broker::rocketmq::member::Member;
use crate::broker::rocketmq::member::call::{Answer, Call};
use crate::broker::rocketmq::roster::KnownPause;
use crate::config;
use crate::consumer::dispatcher::{Dispatcher, Stats};
use crate::hold::Unit;
use crate::lifecycle::{Event, Machine, Phase};

pub(super) const GRACE: Duration = Duration::from_secs(20);

pub(super) struct Node {
    pub machine: Machine,
    pub dispatcher: Dispatcher,
    pub session: Option<Session>,
    /// By slot.
    pub jobs: BTreeMap<usize, Job>,
    /// The ids in its state folder.
    pub ids: Vec<String>,
    pub frozen_until: Instant,
    /// Until then, its connections are refused.
    pub cut_until: Instant,
    pub pause: KnownPause,
    pub started: Instant,
    /// Which of a roll's two it runs.
    pub release: usize,
}

pub(super) struct Session {
    pub id: String,
    pub member: Member,
    /// For each broker, which of its lives this member is connected to.
    pub connected: BTreeMap<usize, u64>,
    /// The position of the copy behind each queue and offset that the dispatcher was given.
    pub positions: BTreeMap<(usize, i64), i64>,
    /// Commits and send-backs that are not answered yet.
    pub writes: usize,
    pub wake: Option<Instant>,
    pub dispatcher_wake: Option<Instant>,
    pub is_leaving: bool,
    /// When the wait for the broker ends, once it has drained.
    pub closes_at: Option<Instant>,
}

pub(super) struct Job {
    /// Tells it from other jobs that have had its slot.
    pub number: u64,
    pub worker: usize,
    pub copies: Vec<Stored>,
}

/// What reaches a session.
#[derive(Debug)]
pub(super) enum Input {
    Wake,
    Notice,
    Answer(Box<Call>, Answer),
    /// The job in this slot, and of this number, has taken its time.
    Worked(usize, u64),
    WorkerUp(usize),
}

pub(super) fn unit() -> Unit {
    Unit::Consumer("stock".into())
}

impl Node {
    pub fn start(config: &config::Consumer, ids: Vec<String>, now: Instant) -> Self {
        let mut machine = Machine::default();
        machine.apply(Event::Enrol(unit(), Default::default()));
        machine.apply(Event::Started);
        let dispatcher = Dispatcher::new(config.clone(), Stats::quiet());
        Self {
            machine,
            dispatcher,
            session: None,
            jobs: BTreeMap::new(),
            ids,
            frozen_until: now,
            cut_until: now,
            pause: KnownPause::default(),
            started: now,
            release: 0,
        }
    }

    pub fn is_alive(&self) -> bool {
        self.machine.phase() != Phase::TearingDown
    }
}
