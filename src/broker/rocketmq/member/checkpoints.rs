//! Marks along what was pulled from a queue. After a failover has cut the log, new messages take the
//! offsets of lost ones, and the newest mark that still holds says where to go back to.

use super::call::Entry;
use super::note::Mark;

const MOST_MARKS: usize = 64;

pub(super) struct Checkpoints {
    /// Where pulling began.
    origin: i64,
    marks: Vec<Mark>,
}

impl Checkpoints {
    pub fn new(origin: i64) -> Self {
        Self { origin, marks: Vec::new() }
    }

    /// A note's anchor comes before the messages below it are pulled, and vouches for them.
    pub fn mark(&mut self, mark: Mark) {
        if self.newest().is_some_and(|newest| mark.offset <= newest) {
            return;
        }
        if self.marks.len() == MOST_MARKS {
            // Thins the older half, so that marks are dense where a cut is likely.
            let mut index = 0;
            self.marks.retain(|_| {
                index += 1;
                index > MOST_MARKS / 2 || index % 2 == 1
            });
        }
        self.marks.push(mark);
    }

    pub fn anchor(&self) -> Option<Mark> {
        self.marks.last().copied()
    }

    pub fn newest(&self) -> Option<i64> {
        self.marks.last().map(|mark| mark.offset)
    }

    /// Whether this is the message that the newest mark was made on.
    pub fn holds(&self, entry: &Entry) -> bool {
        self.anchor() == Some(entry.mark())
    }

    pub fn step_back(&mut self) {
        self.marks.pop();
    }

    /// Drops the marks from `offset` on.
    pub fn rewind(&mut self, offset: i64) {
        self.marks.retain(|mark| mark.offset < offset);
        self.origin = self.origin.min(offset);
    }

    /// The first offset that no mark vouches for.
    pub fn end(&self) -> i64 {
        self.newest().map_or(self.origin, |offset| offset + 1)
    }
}
