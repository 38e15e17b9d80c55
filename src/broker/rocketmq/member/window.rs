//! The messages of one queue that are pulled and not yet settled, and so the offset that is safe.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::call::{Ask, Entry};
use super::note::Mark;
use super::note::{Note, Retry};
use crate::broker::{Backoff, Load, Settlement};
use crate::config::DELAY_LEVELS;
use crate::message::{Content, Message};

const DEAD_LEVEL: i32 = -1;
const SEND_BACKS_AT_ONCE: usize = 16;
/// The broker confirms a send-back before its disk or replica has the copy, which takes far less than this.
const COPY_AT_RISK: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Window {
    /// The next offset to pull.
    pub cursor: i64,
    /// Counts the changes that a note would show.
    pub changes: u64,
    /// With the dispatcher.
    open: BTreeMap<i64, Entry>,
    /// Those that are retried in place.
    backoffs: BTreeMap<i64, Backoff>,
    /// The last owner's note, less the undone messages that have been pulled since.
    inherited: Option<Note>,
    /// Failed, and not yet confirmed as a retry or a dead letter.
    returning: BTreeMap<i64, Return>,
    /// Confirmed lately, with when, and without their bodies.
    at_risk: VecDeque<(Instant, Return)>,
    /// One past the highest offset that a handler has finished with.
    pub done_to: i64,
    /// Send-backs from before a restart. Nothing is pulled until they have ended.
    pub orphans: usize,
    load: Load,
}

struct Return {
    entry: Entry,
    level: i32,
    error: Option<String>,
    in_flight: bool,
}

impl Window {
    /// Everything below this is settled.
    pub fn safe(&self) -> i64 {
        let lowest = [self.open.keys().next(), self.returning.keys().next()];
        lowest.into_iter().flatten().fold(self.cursor, |safe, offset| safe.min(*offset))
    }

    /// All that it holds, whether running or not.
    pub fn load(&self) -> Load {
        self.load
    }

    /// How many are unsettled, in a queue that ends there.
    pub fn lag(&self, end: i64) -> u64 {
        let finished = self.inherited.as_ref().map_or(0, |note| note.finished_from(self.cursor));
        ((end - self.cursor).max(0) as u64).saturating_sub(finished) + self.load.messages as u64
    }

    pub fn is_returning(&self) -> bool {
        !self.returning.is_empty()
    }

    pub fn returns_in_flight(&self) -> usize {
        self.returning.values().filter(|sent| sent.in_flight).count()
    }

    pub fn inherit(&mut self, note: Note, now: Instant) {
        for (offset, Retry { attempt, wait }) in
            note.undone.iter().filter_map(|(offset, retry)| Some((*offset, (*retry)?)))
        {
            let error = "it failed before its queue was handed over".into();
            self.backoffs.insert(offset, Backoff { attempt, error, retry_at: now + wait });
        }
        self.done_to =
            (note.offset..note.end).rev().find(|offset| note.is_finished(*offset)).map_or(0, |last| last + 1);
        self.cursor = note.next_undone(self.cursor);
        self.inherited = Some(note);
    }

    /// False if the last owner has finished it.
    pub fn push(&mut self, entry: &Entry) -> bool {
        let is_new = !self.inherited.as_ref().is_some_and(|note| note.is_finished(entry.offset));
        if is_new {
            self.load.add(entry.message.body().len());
            self.open.insert(entry.offset, entry.clone());
        }
        is_new
    }

    /// Moves the cursor up to `next`, and on past what the last owner has finished.
    pub fn advance(&mut self, next: i64) {
        self.cursor = self.cursor.max(next);
        let Some(note) = &mut self.inherited else { return };
        note.undone = note.undone.split_off(&self.cursor);
        self.cursor = note.next_undone(self.cursor);
        // The broker may have deleted one.
        self.backoffs.retain(|offset, _| *offset >= self.cursor || self.open.contains_key(offset));
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.open.values()
    }

    pub fn backoff(&self, offset: i64) -> Option<&Backoff> {
        self.backoffs.get(&offset)
    }

    pub fn fail(&mut self, offset: i64, backoff: Backoff) {
        if self.open.contains_key(&offset) {
            self.backoffs.insert(offset, backoff);
            self.changes += 1;
        }
    }

    pub fn settle(&mut self, offset: i64, settlement: &Settlement) {
        let level = match settlement {
            Settlement::GiveBack => return,
            Settlement::Ack => None,
            Settlement::Retry { delay, .. } => Some(delay_level(*delay)),
            Settlement::Dead { .. } => Some(DEAD_LEVEL),
        };
        let Some(entry) = self.open.remove(&offset) else { return };
        self.load.remove(entry.message.body().len());
        self.backoffs.remove(&offset);
        self.done_to = self.done_to.max(offset + 1);
        self.changes += 1;
        if let Some(level) = level {
            self.send_back(entry, level);
        }
        if let (Settlement::Dead { error }, Some(dead)) = (settlement, self.returning.get_mut(&offset)) {
            dead.error = Some(error.clone());
        }
    }

    pub fn send_back(&mut self, entry: Entry, level: i32) {
        self.load.add(entry.message.body().len());
        self.returning.insert(entry.offset, Return { entry, level, error: None, in_flight: false });
    }

    /// Sends back what was left undone below finished messages, so that the commit can pass it. False if none was.
    pub fn fill_holes(&mut self) -> bool {
        let holes: Vec<i64> = self.open.range(..self.done_to).map(|(offset, _)| *offset).collect();
        let soon = Settlement::Retry { delay: Duration::ZERO, error: String::new() };
        holes.iter().for_each(|offset| self.settle(*offset, &soon));
        !holes.is_empty()
    }

    pub fn has_backoffs(&self) -> bool {
        !self.backoffs.is_empty()
    }

    /// None if the safe offset says it all.
    pub fn note(&self, anchor: Mark, now: Instant) -> Option<Note> {
        let last_backoff = self.backoffs.keys().next_back().map_or(0, |offset| offset + 1);
        let (offset, end) = (self.safe(), self.done_to.max(last_backoff).min(anchor.offset + 1));
        let unpulled = self.inherited.iter().flat_map(|note| note.undone.keys());
        let retry = |backoff: &Backoff| Retry {
            attempt: backoff.attempt,
            wait: backoff.retry_at.saturating_duration_since(now),
        };
        let undone =
            self.open.keys().chain(self.returning.keys()).chain(unpulled).filter(|undone| **undone < end);
        let undone = undone.map(|offset| (*offset, self.backoffs.get(offset).map(retry)));
        (offset < end).then(|| Note { offset, end, undone: undone.collect(), anchor })
    }

    pub fn next_returns(&mut self) -> impl Iterator<Item = Ask> {
        self.returning.values_mut().take(SEND_BACKS_AT_ONCE).filter(|sent| !sent.in_flight).map(|sent| {
            sent.in_flight = true;
            Ask::SendBack { entry: sent.entry.clone(), level: sent.level, error: sent.error.clone() }
        })
    }

    pub fn returned(&mut self, offset: i64, confirmed: bool, now: Instant) {
        match self.returning.get_mut(&offset) {
            None => self.orphans = self.orphans.saturating_sub(1),
            Some(sent) if confirmed => {
                self.load.remove(sent.entry.message.body().len());
                self.changes += 1;
                let message = Message::new(Content::unreadable(sent.entry.message.id(), "not kept"), 1);
                let entry = Entry { message, ..sent.entry };
                self.at_risk
                    .push_back((now, Return { entry, level: sent.level, error: None, in_flight: false }));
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

    /// Forgets everything, and ignores the answers to the send-backs that are under way.
    pub fn restart(&mut self, cursor: i64) {
        let orphans = self.orphans + self.returns_in_flight();
        *self = Self { cursor, orphans, changes: self.changes + 1, ..Self::default() };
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
        let (mut window, now) = (Window::default(), Instant::now());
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
