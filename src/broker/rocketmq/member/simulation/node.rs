//! The state of one instance.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::super::Member;
use super::super::call::{Answer, Call};
use crate::broker::Ticket;
use crate::hold::Unit;
use crate::lifecycle::{Event, Machine, Phase};

pub(super) const GRACE: Duration = Duration::from_secs(20);

pub(super) struct Node {
    pub machine: Machine,
    pub shift: Option<Shift>,
    /// The ids in its state folder.
    pub ids: Vec<String>,
    pub frozen_until: Instant,
}

pub(super) struct Shift {
    pub id: String,
    pub member: Member,
    /// For each broker, which of its lives this member is connected to.
    pub connected: BTreeMap<usize, u64>,
    pub running: usize,
    pub wake: Option<Instant>,
    pub stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Dispatching,
    /// Each has its deadline.
    Draining(Instant),
    Closing(Instant),
}

/// What reaches a shift.
#[derive(Debug)]
pub(super) enum Input {
    Wake,
    Notice,
    Answer(Box<Call>, Answer),
    /// A handler has finished with this message, at this position if the log still has it.
    Handled(Ticket, u64, Option<i64>),
}

pub(super) fn unit() -> Unit {
    Unit::Consumer("stock".into())
}

impl Node {
    pub fn start(ids: Vec<String>, now: Instant) -> Self {
        let mut machine = Machine::default();
        machine.apply(Event::Enrol(unit(), Default::default()));
        machine.apply(Event::Started);
        Self { machine, shift: None, ids, frozen_until: now }
    }

    pub fn is_alive(&self) -> bool {
        self.machine.phase() != Phase::TearingDown
    }
}
