//! Checks, after a doubt, that the broker's log still holds what a queue has pulled.

use tracing::warn;

use super::{Queue, Step};
use crate::broker::rocketmq::member::call::Reply;
use crate::config::StartFrom;

impl Queue {
    /// Takes the answer to a pull of the newest mark.
    pub(super) fn check_mark(&mut self, stored: Option<i64>, cut: bool, reply: &Reply) {
        let Some(checkpoints) = &mut self.checkpoints else { return };
        let holds = match reply {
            Reply::Pulled { entries, .. } => entries.first().is_some_and(|entry| checkpoints.holds(entry)),
            // Deleted for its age, and so older than any cut.
            Reply::Outside(nearest) => checkpoints.newest().is_some_and(|mark| mark < *nearest),
            _ => false,
        };
        if !holds {
            checkpoints.step_back();
        }
        self.verify(stored, cut || !holds, holds);
    }

    /// Walks back along the checkpoints until a mark holds or none is left, and then goes on from there.
    pub(super) fn verify(&mut self, stored: Option<i64>, cut: bool, holds: bool) {
        let Some(checkpoints) = &self.checkpoints else { return };
        if !holds && checkpoints.newest().is_some() {
            self.step = Step::Verify { stored, cut };
            return;
        }
        // With no mark left, the log may have been cut below where this member began.
        let is_from_first = self.subscriptions.start_from(&self.id.topic) == StartFrom::First;
        let end = stored
            .or(is_from_first.then_some(0))
            .filter(|_| !holds)
            .map_or(checkpoints.end(), |stored| stored.min(checkpoints.end()));
        let copies = if self.is_only_late && !cut { Default::default() } else { self.window.take_copies() };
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
            None => self.window.cursor = self.window.cursor.min(end),
        }
        // The broker may have kept an original and its offset, and lost the copy.
        for (entry, level) in copies {
            if entry.offset < end.min(self.window.cursor) {
                self.window.send_back(entry, level);
            }
        }
        self.step = Step::Flow;
        self.progress.must_commit = true;
        self.was_deleted = false;
    }
}
