//! One queue from its lock to its hand-over: lock, read, pull, drain, commit, unlock.

use std::time::{Duration, Instant};

use tracing::{debug, warn};

use super::call::{Answer, Ask, Clock, Entry, FaultKind, QueueId, Reply};
use super::checkpoints::Checkpoints;
use super::claim::{Claim, LOCK_LIFE};
use super::window::Window;
use crate::broker::QueueStatus;
use crate::config::{Consumer, Prefetch, StartFrom, Tags};

const COMMIT_EVERY: Duration = Duration::from_millis(200);
const AFTER_FAULT: Duration = Duration::from_millis(500);
/// How long a hand-over waits for send-backs that fail, before it commits below them.
const SEND_BACK_PATIENCE: Duration = Duration::from_secs(2);
/// 5.x tells of an offset reset only in answer to a pull, so a full window still makes one this often.
const PROBE_EVERY: Duration = Duration::from_secs(10);
/// The broker sends at most 32 unless it is set up for more.
const LARGEST_PULL: usize = 256;

#[derive(Clone, Copy, PartialEq)]
enum Step {
    /// The stored offset must be read, under the lock, before anything else.
    Read,
    /// There is none. The member has it written.
    Establish,
    /// Whether the log still holds what was pulled. `cut` once a mark has failed.
    Verify {
        stored: Option<i64>,
        cut: bool,
    },
    Flow,
}

pub(super) struct Queue {
    pub id: QueueId,
    pub claim: Claim,
    pub window: Window,
    pub epoch: u64,
    /// Whether an earlier id of this member may still hold its lock.
    pub is_owed: bool,
    /// Whether handled messages were given up with their offset unstored.
    pub left_unsettled: bool,
    pub takeovers: u64,
    tags: Tags,
    /// Whether the group takes it from its lowest offset when none is stored.
    is_from_first: bool,
    wanted: bool,
    step: Step,
    /// Some from the first read until the queue is given up.
    checkpoints: Option<Checkpoints>,
    /// A read or a pull of this epoch is in flight.
    asking: bool,
    ask_at: Instant,
    probe_at: Instant,
    committing: bool,
    commit_at: Instant,
    stored: i64,
    must_commit: bool,
    return_at: Instant,
    returns_fail: bool,
    drained_since: Option<Instant>,
    /// A reset that came before the queue was taken.
    reset_to: Option<i64>,
    was_deleted: bool,
    end: Option<i64>,
}

impl Queue {
    pub fn new(id: QueueId, config: &Consumer, is_retry: bool, is_owed: bool, now: Instant) -> Self {
        Self {
            id,
            claim: Claim::new(now),
            window: Window::new(config.ordered),
            epoch: 0,
            is_owed,
            left_unsettled: false,
            takeovers: 0,
            // A retry must run even if the tags have changed since.
            tags: if is_retry { Tags::default() } else { config.tags.clone() },
            is_from_first: is_retry || config.start_from == StartFrom::First,
            wanted: false,
            step: Step::Read,
            checkpoints: None,
            asking: false,
            ask_at: now,
            probe_at: now,
            committing: false,
            commit_at: now,
            stored: 0,
            must_commit: false,
            return_at: now,
            returns_fail: false,
            drained_since: None,
            reset_to: None,
            was_deleted: false,
            end: None,
        }
    }

    pub fn is_wanted(&self) -> bool {
        self.wanted
    }

    pub fn want(&mut self, wanted: bool) {
        if std::mem::replace(&mut self.wanted, wanted) != wanted {
            // The last commit is made even if nothing moved: the broker may have lost an earlier one.
            self.must_commit = !wanted;
            (self.drained_since, self.reset_to, self.claim.denied_since) = (None, None, None);
        }
    }

    pub fn needs_lock(&self) -> bool {
        self.wanted || self.checkpoints.is_some()
    }

    pub fn may_unlock(&self) -> bool {
        !self.needs_lock() && !self.committing && self.window.running() == 0
    }

    pub fn is_given_up(&self) -> bool {
        !self.needs_lock() && self.claim.is_free()
    }

    pub fn is_unsettled(&self) -> bool {
        self.checkpoints.is_some() && self.window.repeats_from(self.stored)
    }

    pub fn needs_establishing(&self) -> bool {
        self.wanted && self.step == Step::Establish
    }

    pub fn can_take(&self, now: Instant) -> bool {
        self.wanted && self.window.can_take(now) && self.step == Step::Flow && self.claim.is_trusted(now)
    }

    /// Nothing is dispatched or committed until the lock, the offset and the log have been checked.
    pub fn doubt(&mut self, now: Instant) {
        self.claim.doubt(now);
        self.read_again(now);
    }

    pub fn read_again(&mut self, at: Instant) {
        let was_cut = matches!(self.step, Step::Verify { cut: true, .. });
        if let Some(checkpoints) = self.checkpoints.as_ref().filter(|_| was_cut) {
            // What is held beyond the failed marks must not outlive the knowledge that they failed.
            self.rewind(checkpoints.end());
        }
        (self.step, self.epoch, self.asking, self.ask_at) = (Step::Read, self.epoch + 1, false, at);
    }

    pub fn locked(&mut self, granted: Option<bool>, sent: Instant, now: Instant) {
        // Behind the proxy, a refusal is all that shows of a broker's restart.
        if self.claim.has_aged(now) || granted.is_none() {
            self.doubt(now);
        }
        self.claim.end_lock(granted, sent, now);
        if granted == Some(false) && self.checkpoints.is_some() {
            warn!("{} went to another member while this one was out of touch", self.id);
            self.give_up(now);
        }
    }

    pub fn reset(&mut self, offset: i64) {
        if self.checkpoints.is_some() {
            warn!("{} was reset from offset {} to {offset}", self.id, self.window.safe());
            self.start_at(offset);
        } else if self.wanted {
            self.reset_to = Some(offset);
        }
    }

    fn start_at(&mut self, offset: i64) {
        self.window.restart(offset);
        (self.checkpoints, self.must_commit, self.was_deleted) =
            (Some(Checkpoints::new(offset)), true, false);
        (self.epoch, self.asking) = (self.epoch + 1, false);
    }

    fn rewind(&mut self, offset: i64) {
        let offset = offset.min(self.window.safe());
        self.window.restart(offset);
        self.checkpoints.iter_mut().for_each(|checkpoints| checkpoints.rewind(offset));
    }

    fn give_up(&mut self, now: Instant) {
        if self.is_unsettled() {
            warn!("{}: what was handled from offset {} on may run again", self.id, self.stored);
            self.left_unsettled |= !self.wanted;
        }
        self.checkpoints = None;
        self.window.restart(0);
        self.read_again(now);
    }

    /// Adds to `asks` all that is due.
    pub fn poll(&mut self, room: Prefetch, clock: &mut Clock, asks: &mut Vec<Ask>) {
        if self.claim.has_aged(clock.now) {
            self.doubt(clock.now);
        }
        if !self.wanted && self.window.running() == 0 && !self.is_given_up() {
            let since = *self.drained_since.get_or_insert(clock.now);
            if clock.is_due(since + LOCK_LIFE) {
                self.give_up(clock.now);
                self.claim.forget();
            }
        }
        if !self.needs_lock() || !self.claim.is_trusted(clock.now) {
            return;
        }
        if !self.asking
            && let Some(ask) = self.next_ask(room).or_else(|| self.probe(clock))
            && clock.is_due(self.ask_at)
        {
            (self.asking, self.probe_at) = (true, clock.now + PROBE_EVERY);
            asks.push(ask);
        }
        if self.step == Step::Flow {
            self.settle_up(clock, asks);
        }
    }

    /// Whether a poll would now pull.
    pub fn is_hungry(&self, room: Prefetch) -> bool {
        !self.asking && self.next_ask(room).is_some()
    }

    fn probe(&self, clock: &mut Clock) -> Option<Ask> {
        let pull = Ask::Pull { offset: self.window.cursor, messages: 1, bytes: 0, wait: false };
        (self.wanted && self.step == Step::Flow && clock.is_due(self.probe_at)).then_some(pull)
    }

    fn next_ask(&self, room: Prefetch) -> Option<Ask> {
        match self.step {
            Step::Read => Some(Ask::Read),
            Step::Establish => None,
            Step::Verify { .. } => Some(Ask::Pull {
                offset: self.checkpoints.as_ref()?.newest()?,
                messages: 1,
                bytes: 0,
                wait: false,
            }),
            Step::Flow => {
                let (messages, bytes) = self.window.held();
                let (messages_left, bytes_left) =
                    (room.messages.saturating_sub(messages), room.bytes.0.saturating_sub(bytes));
                let is_worth_it = messages == 0
                    || (messages_left >= room.messages.div_ceil(2).min(32)
                        && bytes_left >= room.bytes.0.div_ceil(2));
                let messages = messages_left.min(LARGEST_PULL);
                (self.wanted && is_worth_it).then_some(Ask::Pull {
                    offset: self.window.cursor,
                    messages,
                    bytes: bytes_left,
                    wait: true,
                })
            }
        }
    }

    /// Sends failures back and commits. Once it has drained, this ends in giving the queue up.
    fn settle_up(&mut self, clock: &mut Clock, asks: &mut Vec<Ask>) {
        let drained_since = self.drained_since.filter(|_| self.window.running() == 0);
        if drained_since.is_some() {
            self.window.fill_holes();
        } else if let Some(at) = self.window.retry_at {
            clock.is_due(at);
        }
        let gives_in =
            self.returns_fail && drained_since.is_some_and(|since| clock.is_due(since + SEND_BACK_PATIENCE));
        if self.window.is_returning() && !gives_in && clock.is_due(self.return_at) {
            asks.extend(self.window.next_returns());
        }
        if self.committing {
            return;
        }
        let is_last = drained_since.is_some()
            && (!self.window.is_returning() || (gives_in && self.window.returns_in_flight() == 0));
        let safe = self.window.safe();
        if safe == self.stored && !self.must_commit {
            if is_last {
                debug!("gave up {} at offset {safe}", self.id);
                self.give_up(clock.now);
            } else if safe < self.window.cursor {
                // Acks do not wake the member.
                clock.is_due(clock.now + COMMIT_EVERY);
            }
        } else if (is_last && self.commit_at <= clock.now + COMMIT_EVERY) || clock.is_due(self.commit_at) {
            (self.committing, self.must_commit) = (true, false);
            asks.push(Ask::Commit(safe));
        } else if is_last {
            clock.is_due(self.commit_at - COMMIT_EVERY);
        }
    }

    pub fn answer(&mut self, ask: Ask, epoch: u64, answer: Answer, now: Instant) {
        if epoch == self.epoch && self.step == Step::Flow {
            match (&ask, &answer) {
                (_, Ok(_)) => self.window.trust_copies(now),
                (Ask::Commit(_) | Ask::SendBack { .. }, Err(_)) => self.doubt(now),
                _ => {}
            }
        }
        match (ask, answer) {
            (Ask::Commit(_), Ok(Reply::Reset(offset))) => {
                self.committing = false;
                self.obey_reset(offset);
            }
            (Ask::Commit(offset), answer) => {
                self.committing = false;
                self.commit_at =
                    now + COMMIT_EVERY + if answer.is_ok() { Duration::ZERO } else { AFTER_FAULT };
                self.must_commit |= answer.is_err() || epoch != self.epoch;
                if answer.is_ok() {
                    self.stored = offset;
                }
            }
            (Ask::SendBack { entry, .. }, answer) => {
                self.window.returned(entry.offset, answer.is_ok(), now);
                self.returns_fail = answer.is_err();
                if self.returns_fail {
                    self.return_at = now + AFTER_FAULT;
                }
            }
            // The broker says this once only, to whichever pull comes first.
            (_, Ok(Reply::Reset(offset))) => self.obey_reset(offset),
            _ if epoch != self.epoch => {}
            (Ask::Pull { wait: false, .. }, Ok(Reply::Pulled { end, .. })) if self.step == Step::Flow => {
                (self.asking, self.end) = (false, Some(end));
            }
            (_, Ok(reply)) => {
                self.asking = false;
                self.learn(reply, now);
            }
            (_, Err(fault)) => {
                self.was_deleted |= fault.kind == FaultKind::NoTopic;
                self.read_again(now + AFTER_FAULT);
            }
        }
    }

    fn obey_reset(&mut self, offset: i64) {
        self.reset(offset);
        if matches!(self.step, Step::Verify { .. }) {
            self.step = Step::Flow;
        }
    }

    fn learn(&mut self, reply: Reply, now: Instant) {
        match (self.step, reply) {
            (Step::Read, Reply::Offset(stored)) => self.read(stored),
            (Step::Verify { stored, cut }, reply) => {
                let Some(checkpoints) = &mut self.checkpoints else { return };
                let holds = match reply {
                    Reply::Pulled { entries, .. } => {
                        entries.first().is_some_and(|entry| checkpoints.holds(entry))
                    }
                    // Deleted for its age, and so older than any cut.
                    Reply::Outside(nearest) => checkpoints.newest().is_some_and(|mark| mark < nearest),
                    _ => false,
                };
                if !holds {
                    checkpoints.step_back();
                }
                self.verify(stored, cut || !holds, holds);
            }
            (Step::Flow, Reply::Pulled { entries, next, end }) => self.fill(entries, next, end),
            (Step::Flow, Reply::Outside(nearest)) => self.move_inside(nearest, now),
            _ => self.read_again(now + AFTER_FAULT),
        }
    }

    fn read(&mut self, stored: Option<i64>) {
        self.stored = stored.unwrap_or(0);
        match (&self.checkpoints, self.reset_to.take().or(stored)) {
            (Some(_), _) => self.verify(stored, false, false),
            (None, None) => self.step = Step::Establish,
            (None, Some(offset)) => {
                debug!("took {} at offset {offset}", self.id);
                self.start_at(offset);
                (self.step, self.must_commit, self.takeovers) = (Step::Flow, false, self.takeovers + 1);
            }
        }
    }

    /// Walks back along the checkpoints until a mark holds or none is left, and then goes on from there.
    fn verify(&mut self, stored: Option<i64>, cut: bool, holds: bool) {
        let Some(checkpoints) = &self.checkpoints else { return };
        if !holds && checkpoints.newest().is_some() {
            self.step = Step::Verify { stored, cut };
            return;
        }
        // With no mark left, the log may have been cut below where this member began.
        let end = stored
            .or(self.is_from_first.then_some(0))
            .filter(|_| !holds)
            .map_or(checkpoints.end(), |stored| stored.min(checkpoints.end()));
        let copies = self.window.take_copies();
        match stored.filter(|stored| *stored > self.window.safe()) {
            _ if self.was_deleted && !holds => self.start_at(0),
            _ if cut => {
                warn!(
                    "the broker's log of {} has changed since it was pulled; going back to offset {end}",
                    self.id
                );
                self.rewind(end);
            }
            // Another member had the queue meanwhile.
            Some(stored) => self.start_at(stored),
            None if end < checkpoints.end() => self.rewind(end),
            None => self.window.cursor = end,
        }
        // The broker may have kept an original and its offset, and lost the copy.
        for (entry, level) in copies {
            if entry.offset < end.min(self.window.cursor) {
                self.window.send_back(entry, level);
            }
        }
        (self.step, self.must_commit, self.was_deleted) = (Step::Flow, true, false);
    }

    fn fill(&mut self, entries: Vec<Entry>, next: i64, end: i64) {
        if let (Some(checkpoints), Some(last)) = (&mut self.checkpoints, entries.last()) {
            checkpoints.mark(last);
        }
        // The broker compares only the tags' hashes.
        let is_ours =
            |entry: &Entry| self.tags.admit(entry.message.tag()) || entry.message.content.defect.is_some();
        entries.into_iter().filter(is_ours).for_each(|entry| self.window.push(entry));
        (self.window.cursor, self.end) = (next.max(self.window.cursor), Some(end));
    }

    fn move_inside(&mut self, nearest: i64, now: Instant) {
        let cursor = self.window.cursor;
        if nearest > cursor {
            warn!(
                "{}: offsets {cursor} to {} were deleted by the broker before they were consumed",
                self.id,
                nearest - 1
            );
            self.window.cursor = nearest;
        } else if self.checkpoints.as_ref().is_some_and(|checkpoints| checkpoints.newest().is_some()) {
            self.read_again(now);
        } else {
            warn!("{}: offset {cursor} lies past its end; going back to {nearest}", self.id);
            self.start_at(nearest);
        }
    }

    pub fn status(&self, now: Instant) -> QueueStatus {
        let state = match self.claim.denied_since {
            _ if !self.wanted => "handing over".into(),
            Some(since) => format!("locked by another member for {} s", (now - since).as_secs()),
            None if self.step != Step::Flow || !self.claim.is_trusted(now) => "taking".into(),
            None => "consuming".into(),
        };
        let unsettled = (self.window.held().0 + self.window.running()) as u64;
        let lag = self
            .end
            .filter(|_| self.checkpoints.is_some())
            .map(|end| end.saturating_sub(self.window.cursor).max(0) as u64 + unsettled);
        let head = self.window.blocker.as_ref().map(|blocker| blocker.head(now));
        QueueStatus { name: self.id.to_string(), is_ours: true, state, owner: None, lag, head }
    }
}
