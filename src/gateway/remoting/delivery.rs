//! A message or a batch that is out on a virtual queue, and what the client's commits say of it.
//!
//! A client also moves its offset past what it has dropped, up to the offset that it is told to pull from next. So the
//! messages lie above that one, with gaps, and each commit has one meaning. With the next pull at N and two messages:
//!
//! | commit | meaning |
//! |---|---|
//! | below N, N+1 or N+3 | One is still running. The messages are at N+1 and N+3. |
//! | N, for long | The client holds neither, and no listener has finished them. |
//! | N+2 | The first is finished, and the client has dropped the second. |
//! | N+4 | Both are finished. Those that were not sent back are acked. |

use std::time::{Duration, Instant};

use super::pace::FirstLook;
use crate::config::DELAY_LEVELS;
use crate::gateway::JobId;
use crate::gateway::listener::{Job, RetryLimit};
use crate::message::{Message, Outcome};

/// A client forgets a message a moment before it commits it. This is how long, and for how many looks, N must last.
const DROPPED_AFTER: (Duration, u32) = (Duration::from_secs(1), 8);
/// What every client sends for `maxReconsumeTimes` unless it was given a limit.
const DEFAULT_MAX_RETRIES: i64 = 16;
const DROPPED: &str =
    "the listener's client dropped it, as a filter hook or a body that it cannot decompress would cause";

pub(super) struct Delivery {
    pub job: JobId,
    pub messages: Vec<Message>,
    pub began: Instant,
    /// The offset of the pull that it answered.
    pub pulled_from: i64,
    start: i64,
    is_orderly: bool,
    retries: RetryLimit,
    sent_back: Vec<Option<Outcome>>,
    /// When the commit was first N, and the count of looks then.
    empty_since: Option<(Instant, u32)>,
    first_look: FirstLook,
    looks: u32,
    last_busy: Option<Duration>,
}

#[derive(Clone, Copy)]
pub(super) enum SendBack {
    Asked {
        level: i64,
        max_retries: Option<i64>,
    },
    /// As a plain message to the retry topic.
    Resent,
}

/// How many offsets a delivery of this many messages takes.
pub(super) fn span(messages: usize) -> i64 {
    2 * messages as i64 + 2
}

impl Delivery {
    pub fn new(id: JobId, job: &Job, is_orderly: bool, now: Instant) -> Self {
        Self {
            job: id,
            messages: job.messages.iter().map(|(message, _)| (*message).clone()).collect(),
            began: now,
            pulled_from: 0,
            start: 0,
            is_orderly,
            retries: job.retries,
            sent_back: vec![None; job.messages.len()],
            empty_since: None,
            first_look: FirstLook::default(),
            looks: 0,
            last_busy: None,
        }
    }

    /// Gives the offset of each message.
    pub(super) fn begin(&mut self, pulled_from: i64, start: i64, first_look: FirstLook) -> Vec<i64> {
        self.pulled_from = pulled_from;
        self.start = start;
        self.first_look = first_look;
        (0..self.messages.len() as i64).map(|index| start + 1 + 2 * index).collect()
    }

    /// How long to hold a pull that has found it still running.
    pub(super) fn next_hold(&mut self, now: Instant) -> Duration {
        let age = now - self.began;
        let hold = self.first_look.hold(age, self.looks);
        // The pull that follows the delivery at once is no look.
        self.last_busy = (self.looks > 0).then_some(age);
        self.looks += 1;
        hold
    }

    pub(super) fn next_first_look(&self) -> FirstLook {
        self.first_look.adjusted(self.last_busy)
    }

    /// The outcomes, if this commit ends it.
    pub(super) fn read_commit(&mut self, commit: i64, now: Instant) -> Option<Vec<Outcome>> {
        let (above, all) = (commit.saturating_sub(self.start), 2 * self.messages.len() as i64);
        let finished = match above {
            ..0 => return None,
            0 => {
                let (since, looks) = *self.empty_since.get_or_insert((now, self.looks));
                (since + DROPPED_AFTER.0 <= now && looks + DROPPED_AFTER.1 <= self.looks).then_some(0)?
            }
            // Something else has moved the client's offset, so it says nothing.
            _ if above > all => 0,
            _ if above % 2 == 1 => return None,
            _ => above as usize / 2,
        };
        let outcome = |(index, sent_back): (usize, Option<Outcome>)| match sent_back {
            Some(outcome) => outcome,
            None if index < finished => Outcome::Ack,
            None => Outcome::retry(DROPPED),
        };
        Some(std::mem::take(&mut self.sent_back).into_iter().enumerate().map(outcome).collect())
    }

    /// False if none of its messages has this offset.
    pub(super) fn send_back(&mut self, offset: i64, how: SendBack) -> bool {
        let index = (offset - self.start) as usize / 2;
        let Some(message) = self.messages.get(index).filter(|_| (offset - self.start) % 2 == 1) else {
            return false;
        };
        let retries = i64::from(message.attempt()) - 1;
        let applies = |most: i64| match self.retries {
            RetryLimit::Ignored => false,
            RetryLimit::Applies => true,
            RetryLimit::AppliesIfChosen => most != DEFAULT_MAX_RETRIES,
        };
        let failed = "the listener failed it; its program's log says why";
        self.sent_back[index] = Some(match how {
            SendBack::Resent | SendBack::Asked { level: ..=-1, .. } if self.is_orderly => {
                Outcome::dead("the orderly listener has spent its `maxReconsumeTimes`")
            }
            SendBack::Asked { level: ..=-1, .. } => {
                Outcome::dead("the listener failed it, and asked for no retry")
            }
            SendBack::Asked { max_retries: Some(most @ 0..), .. } if applies(most) && retries >= most => {
                Outcome::dead("the listener failed it, and has spent its `maxReconsumeTimes`")
            }
            SendBack::Asked { level: level @ 1.., .. } => {
                let seconds = DELAY_LEVELS[(level as usize).min(DELAY_LEVELS.len()) - 1];
                Outcome::Retry { error: failed.into(), delay: Some(Duration::from_secs(seconds)) }
            }
            SendBack::Asked { .. } | SendBack::Resent => Outcome::retry(failed),
        });
        true
    }
}
