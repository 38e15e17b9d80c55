//! What the broker has of a queue's progress, its offset and its note, and when to store them again.

use std::time::{Duration, Instant};

use super::call::{Ask, Clock, NoteChange, Noted};
use super::note::Mark;
use super::window::Window;

const COMMIT_EVERY: Duration = Duration::from_millis(200);
const NOTE_EVERY: Duration = Duration::from_secs(1);
/// A message that holds the offset back for this long is worth a note.
const SLOW: Duration = Duration::from_millis(500);
/// Commits are not fenced, and the broker keeps a frozen member's connection for two minutes.
const RIVAL_LASTS: Duration = Duration::from_secs(150);
const OVERWRITE_EVERY: Duration = Duration::from_secs(30);
const AFTER_FAULT: Duration = Duration::from_millis(500);

pub(super) struct Progress {
    pub stored: i64,
    /// Set where the broker may have lost an earlier commit, or has a note that must go.
    pub must_commit: bool,
    pub is_committing: bool,
    pub keeps_notes: bool,
    /// Whether the broker may have one.
    has_note: bool,
    /// The window's count of changes that the stored note shows, and whether it has all that is finished.
    noted: Option<(u64, bool)>,
    /// The same for the note that is on its way.
    noting: Option<(u64, bool)>,
    commit_at: Instant,
    note_at: Instant,
    failed_until: Instant,
    /// When the window was last looked at, and how far it was done then.
    watermark: (Instant, i64),
    is_held_back: bool,
    /// When to commit next though nothing has moved, and until when to go on with that.
    overwrites: Option<(Instant, Instant)>,
}

impl Progress {
    pub fn new(now: Instant) -> Self {
        Self {
            stored: 0,
            must_commit: false,
            is_committing: false,
            keeps_notes: false,
            has_note: false,
            noted: None,
            noting: None,
            commit_at: now,
            note_at: now,
            failed_until: now,
            watermark: (now, 0),
            is_held_back: false,
            overwrites: None,
        }
    }

    pub fn read(&mut self, stored: Option<i64>, note: &Noted) {
        self.stored = stored.unwrap_or(0);
        if stored.is_some() {
            self.keeps_notes = *note != Noted::Unsupported;
            self.has_note = matches!(note, Noted::Doubtful | Noted::Found(_));
        }
    }

    /// The queue was taken from a member whose last commit may still arrive.
    pub fn outlast_rival(&mut self, now: Instant) {
        self.overwrites = Some((now + OVERWRITE_EVERY, now + RIVAL_LASTS));
    }

    pub fn has_note(&self) -> bool {
        self.has_note
    }

    /// Whether the stored note had no room for all that is finished.
    pub fn is_note_full(&self) -> bool {
        matches!(self.noted, Some((_, false)))
    }

    /// For a window that has started anew, perhaps from the stored note.
    pub fn restart(&mut self, window: &Window, is_inherited: bool) {
        self.noted = is_inherited.then_some((window.changes, true));
        self.watermark.1 = window.done_to;
        self.is_held_back = is_inherited;
    }

    /// Whether the next owner would run a message that was handled here.
    pub fn repeats(&self, window: &Window) -> bool {
        self.stored < window.done_to && self.noted != Some((window.changes, true))
    }

    /// `anchor` is None if no note may be written. The last commit of a hand-over waits for no interval.
    pub fn next(&mut self, window: &Window, anchor: Option<Mark>, is_last: bool, clock: &mut Clock) -> Next {
        if let Some((_, until)) = self.overwrites.take_if(|(at, _)| clock.is_due(*at)) {
            self.must_commit = true;
            self.overwrites = (clock.now < until).then(|| (clock.now + OVERWRITE_EVERY, until));
        }
        let safe = window.safe();
        if safe < window.cursor {
            // Acks do not wake the member.
            clock.is_due(clock.now + COMMIT_EVERY);
        }
        if self.watermark.0 + SLOW <= clock.now {
            self.is_held_back = safe < self.watermark.1;
            self.watermark = (clock.now, window.done_to);
        }
        let has_holes = safe < window.done_to && (is_last || self.is_held_back);
        let anchor = anchor.filter(|_| self.keeps_notes && (has_holes || window.has_backoffs()));
        let is_noted = match anchor {
            Some(_) => self.noted.is_some_and(|(changes, _)| changes == window.changes),
            // One that belongs to this offset is still true, and may spare repeats.
            None => !self.has_note || (self.noted.is_some() && safe < window.done_to),
        };
        if safe == self.stored && is_noted && !self.must_commit {
            return Next::Stored;
        }
        let due = match anchor {
            _ if is_last => self.failed_until,
            Some(_) => self.note_at.max(self.commit_at),
            None => self.commit_at,
        };
        if !clock.is_due(due) {
            return Next::Wait;
        }
        let change = match anchor.and_then(|anchor| window.note(anchor, clock.now)) {
            Some(mut note) => {
                note.fit();
                self.noting = Some((window.changes, note.end >= window.done_to));
                self.has_note = true;
                NoteChange::Write(note.into())
            }
            None if self.has_note && self.keeps_notes => NoteChange::Erase,
            None => NoteChange::Keep,
        };
        self.is_committing = true;
        self.must_commit = false;
        Next::Commit(Ask::Commit(safe, change))
    }

    pub fn committed(&mut self, offset: i64, change: &NoteChange, is_confirmed: bool, now: Instant) {
        self.is_committing = false;
        self.noted = self.noting.take().filter(|_| is_confirmed);
        if is_confirmed {
            self.stored = offset;
            self.has_note = matches!(change, NoteChange::Write(_));
            self.commit_at = now + COMMIT_EVERY;
            self.note_at = if self.has_note { now + NOTE_EVERY } else { now };
        } else {
            self.must_commit = true;
            self.failed_until = now + AFTER_FAULT;
            self.commit_at = self.failed_until + COMMIT_EVERY;
        }
    }
}

pub(super) enum Next {
    /// The broker has it all.
    Stored,
    Wait,
    Commit(Ask),
}
