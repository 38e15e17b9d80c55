//! The promises, checked against what handlers and brokers did.

use std::collections::{BTreeMap, BTreeSet};

use super::super::call::QueueId;
use super::broker::Stored;

#[derive(Default)]
pub(super) struct Audit {
    /// No crash, loss or overrun happens, so nothing may repeat.
    pub is_calm: bool,
    pub is_ordered: bool,
    /// Sent, and neither acked nor dead yet.
    pub open: BTreeSet<u64>,
    /// The positions of copies that were acked, or sent back with the broker's knowledge.
    pub settled: BTreeSet<i64>,
    /// How often each message has begun, and how often it has failed.
    tries: BTreeMap<u64, (u32, u32)>,
    pub broken: Option<String>,
}

impl Audit {
    pub fn new(is_calm: bool, is_ordered: bool) -> Self {
        Self { is_calm, is_ordered, ..Self::default() }
    }

    pub fn require(&mut self, holds: bool, why: impl FnOnce() -> String) {
        if !holds {
            self.broken.get_or_insert_with(why);
        }
    }

    fn is_settled(&self, copies: &[Stored]) -> bool {
        copies.iter().all(|copy| self.settled.contains(&copy.position))
    }

    /// `before` is what precedes it in its queue.
    pub fn begin(&mut self, id: u64, attempt: u32, before: &[Stored]) {
        let (begun, failed) = self.tries.entry(id).or_default();
        *begun += 1;
        let (begun, failed) = (*begun, *failed);
        self.require(!self.is_calm || begun == failed + 1, || format!("message {id} runs twice"));
        self.require(!self.is_calm || attempt <= begun, || format!("message {id} was charged a retry"));
        self.require(!self.is_ordered || self.is_settled(before), || format!("message {id} is out of order"));
    }

    pub fn fail(&mut self, id: u64) {
        self.tries.entry(id).or_default().1 += 1;
    }

    pub fn commit(&mut self, queue: &QueueId, log: &[Stored], offset: i64) {
        let is_safe = log.get(..offset as usize).is_some_and(|below| self.is_settled(below));
        self.require(is_safe, || format!("offset {offset} of {queue} passes an unsettled message"));
    }
}
