//! The rows by which a handler records its message as done in its own transaction.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::Message;

/// A row that marks a message as done for `dedup`, or that keeps its follow-ups.
///
/// A handler that inserts these in its own transaction, in the store's database, takes effect exactly
/// once: after a crash either all is there or nothing is, and a second insert fails.
#[derive(Clone, Debug)]
pub struct DoneRecord {
    statement: &'static str,
    key: Vec<u8>,
    keep: Duration,
}

impl DoneRecord {
    /// An INSERT in the store's SQL. Bind [`key`](Self::key), then [`keep_millis`](Self::keep_millis).
    pub fn statement(&self) -> &'static str {
        self.statement
    }

    /// The statement's first value.
    pub fn key(&self) -> &[u8] {
        &self.key
    }

    /// The statement's second value.
    pub fn keep_millis(&self) -> i64 {
        self.keep.as_millis() as i64
    }
}

/// A store's statements. Each takes bytes, and then milliseconds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Inserts {
    pub done: &'static str,
    pub follow_ups: &'static str,
}

/// What one attempt may write.
#[derive(Debug)]
pub(crate) struct Recording {
    key: [u8; 32],
    done: DoneRecord,
    follow_ups: &'static str,
    is_handed_out: AtomicBool,
}

impl Recording {
    pub fn new(inserts: Inserts, key: [u8; 32], keep: Duration) -> Self {
        let done = DoneRecord { statement: inserts.done, key: key.into(), keep };
        Self { key, done, follow_ups: inserts.follow_ups, is_handed_out: AtomicBool::new(false) }
    }

    pub fn hand_out(&self) {
        self.is_handed_out.store(true, Relaxed);
    }
}

impl Message {
    /// None unless the consumer has `dedup` on an SQL store, and this message has its key.
    ///
    /// A handler that has follow-ups uses [`done_records`](Self::done_records).
    pub fn done_record(&self) -> Option<&DoneRecord> {
        let recording = self.recording.as_ref()?;
        recording.hand_out();
        Some(&recording.done)
    }

    /// The [`done_record`](Self::done_record), and one with the follow-ups so far if there are any. Insert them all in
    /// the handler's transaction, after the last [`send`](Self::send).
    pub fn done_records(&self) -> Option<Vec<DoneRecord>> {
        Some([self.done_record()?.clone()].into_iter().chain(self.follow_up_record()).collect())
    }

    pub(crate) fn follow_up_record(&self) -> Option<DoneRecord> {
        let recording = self.recording.as_ref().filter(|_| !self.content.follow_ups.is_empty())?;
        let row = self.content.follow_ups.row(&recording.key);
        Some(DoneRecord { statement: recording.follow_ups, key: row, keep: recording.done.keep })
    }

    /// Its key in the store, if its handler may have written the record.
    pub(crate) fn recorded_key(&self) -> Option<[u8; 32]> {
        self.recording
            .as_ref()
            .filter(|recording| recording.is_handed_out.load(Relaxed))
            .map(|recording| recording.key)
    }
}
