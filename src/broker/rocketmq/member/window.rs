//! The messages of one queue that are pulled and not yet settled, and so the offset that is safe.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::call::{Ask, Entry};
use crate::broker::{Blocker, Settlement};
use crate::config::DELAY_LEVELS;
use crate::message::{Content, Message};

const DEAD_LEVEL: i32 = -1;
const SEND_BACKS_AT_ONCE: usize = 16;
/// The broker confirms a send-back before its disk or replica has the copy, which takes far less than this.
const COPY_AT_RISK: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Window {
    pub ordered: bool,
    /// The next offset to pull.
    pub cursor: i64,
    /// When an ordered queue's first message may run again.
    pub retry_at: Option<Instant>,
    pub blocker: Option<Blocker>,
    /// By offset, so that what has started is always a prefix.
    waiting: VecDeque<Entry>,
    running: BTreeMap<i64, Entry>,
    /// Failed, and not yet confirmed as a retry or a dead letter.
    returning: BTreeMap<i64, Return>,
    /// Confirmed lately, with when, and without their bodies.
    at_risk: VecDeque<(Instant, Return)>,
    /// One past the highest offset that a handler has finished with.
    done_to: i64,
    /// Handlers and send-backs from before a restart. Nothing starts until they have ended.
    orphans: usize,
    bytes: usize,
}

struct Return {
    entry: Entry,
    level: i32,
    in_flight: bool,
}

impl Window {
    pub fn new(ordered: bool) -> Self {
        Self { ordered, ..Self::default() }
    }

    /// Everything below this is settled.
    pub fn safe(&self) -> i64 {
        let waiting = self.waiting.front().map(|entry| &entry.offset);
        let lowest = [waiting, self.running.keys().next(), self.returning.keys().next()];
        lowest.into_iter().flatten().fold(self.cursor, |safe, offset| safe.min(*offset))
    }

    /// Whether a start from `offset` would run a message that was handled here.
    pub fn repeats_from(&self, offset: i64) -> bool {
        offset < self.done_to
    }

    /// The messages and bytes that count against the prefetch.
    pub fn held(&self) -> (usize, usize) {
        (self.waiting.len() + self.returning.len(), self.bytes)
    }

    pub fn running(&self) -> usize {
        self.running.len() + self.orphans
    }

    pub fn is_returning(&self) -> bool {
        !self.returning.is_empty()
    }

    pub fn returns_in_flight(&self) -> usize {
        self.returning.values().filter(|sent| sent.in_flight).count()
    }

    pub fn push(&mut self, entry: Entry) {
        self.bytes += entry.message.body().len();
        self.waiting.push_back(entry);
    }

    pub fn can_take(&self, now: Instant) -> bool {
        let is_clear =
            || self.running.is_empty() && !self.is_returning() && self.retry_at.is_none_or(|at| at <= now);
        !self.waiting.is_empty() && self.orphans == 0 && (!self.ordered || is_clear())
    }

    pub fn waits_to_retry(&self, id: &str) -> bool {
        self.retry_at.is_some() && self.waiting.front().is_some_and(|entry| entry.message.id() == id)
    }

    pub fn take(&mut self) -> Option<(i64, Message)> {
        let entry = self.waiting.pop_front()?;
        self.bytes -= entry.message.body().len();
        self.retry_at = None;
        let taken = (entry.offset, entry.message.clone());
        self.running.insert(entry.offset, entry);
        Some(taken)
    }

    pub fn settle(&mut self, offset: i64, settlement: &Settlement, now: Instant) {
        let Some(mut entry) = self.running.remove(&offset) else {
            self.orphans = self.orphans.saturating_sub(1);
            return;
        };
        match settlement {
            Settlement::GiveBack => return self.put_back(entry),
            Settlement::Retry { delay, error } if self.ordered => {
                self.retry_at =
                    Some(self.blocker.insert(Blocker::new(&mut entry.message, error, now + *delay)).retry_at);
                return self.put_back(entry);
            }
            Settlement::Retry { delay, .. } => self.send_back(entry, delay_level(*delay)),
            Settlement::Dead { .. } => self.send_back(entry, DEAD_LEVEL),
            Settlement::Ack => {}
        }
        (self.done_to, self.blocker) = (self.done_to.max(offset + 1), None);
    }

    fn put_back(&mut self, entry: Entry) {
        self.bytes += entry.message.body().len();
        self.waiting.insert(self.waiting.partition_point(|other| other.offset < entry.offset), entry);
    }

    pub fn send_back(&mut self, entry: Entry, level: i32) {
        self.bytes += entry.message.body().len();
        self.returning.insert(entry.offset, Return { entry, level, in_flight: false });
    }

    /// Stops waiting for the handlers that still run.
    pub fn cut_off(&mut self) {
        std::mem::take(&mut self.running).into_values().for_each(|entry| self.put_back(entry));
        self.orphans = 0;
    }

    /// Sends back what was left undone below finished messages, so that the commit can pass it.
    pub fn fill_holes(&mut self) {
        while let Some(entry) = self.waiting.pop_front_if(|entry| entry.offset < self.done_to) {
            self.bytes -= entry.message.body().len();
            self.send_back(entry, 1);
        }
    }

    pub fn next_returns(&mut self) -> impl Iterator<Item = Ask> {
        self.returning.values_mut().take(SEND_BACKS_AT_ONCE).filter(|sent| !sent.in_flight).map(|sent| {
            sent.in_flight = true;
            Ask::SendBack { entry: sent.entry.clone(), level: sent.level }
        })
    }

    pub fn returned(&mut self, offset: i64, confirmed: bool, now: Instant) {
        match self.returning.get_mut(&offset) {
            None => self.orphans = self.orphans.saturating_sub(1),
            Some(sent) if confirmed => {
                self.bytes -= sent.entry.message.body().len();
                let message = Message::new(Content::unreadable(sent.entry.message.id(), "not kept"), 1);
                let entry = Entry { message, ..sent.entry };
                self.at_risk.push_back((now, Return { entry, level: sent.level, in_flight: false }));
                self.returning.remove(&offset);
            }
            Some(sent) => sent.in_flight = false,
        }
    }

    /// The broker was still well at this time.
    pub fn trust_copies(&mut self, now: Instant) {
        while self.at_risk.pop_front_if(|(at, _)| *at + COPY_AT_RISK < now).is_some() {}
    }

    /// Takes the copies that a crash of the broker may have lost.
    pub fn take_copies(&mut self) -> Vec<(Entry, i32)> {
        self.at_risk.drain(..).map(|(_, sent)| (sent.entry, sent.level)).collect()
    }

    /// Forgets everything, and ignores the outcomes of what is still under way.
    pub fn restart(&mut self, cursor: i64) {
        let orphans = self.running() + self.returns_in_flight();
        *self = Self { cursor, orphans, ..Self::new(self.ordered) };
    }
}

/// The shortest of the broker's delay levels that is not too short, or else the longest.
pub(crate) fn delay_level(delay: Duration) -> i32 {
    let shorter = DELAY_LEVELS.partition_point(|seconds| Duration::from_secs(*seconds) < delay);
    (shorter + 1).min(DELAY_LEVELS.len()) as i32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_at_risk_until_the_broker_has_outlived_it() {
        let (mut window, now) = (Window::new(false), Instant::now());
        for offset in 0..2 {
            let message = Message::new(Content::unreadable("id", ""), 1);
            window.send_back(
                Entry { offset, position: offset * 100, stored_at: 0, replay_of: None, message },
                3,
            );
            window.returned(offset, true, now + COPY_AT_RISK * offset as u32);
        }
        window.trust_copies(now + COPY_AT_RISK * 2);
        let copies: Vec<_> =
            window.take_copies().iter().map(|(entry, level)| (entry.position, *level)).collect();
        assert_eq!(copies, [(100, 3)]);
    }
}
