//! What each slot is handling now, for `status` and for `skip`.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::message::Message;
use crate::sync::lock;

#[derive(Default)]
pub(super) struct Board(Mutex<Vec<Arc<Seat>>>);

/// A place for one slot. It lasts across reloads.
#[derive(Default)]
pub(super) struct Seat {
    /// Held by the slot, so that a reload's new one waits for the one that it replaces.
    pub taken: tokio::sync::Mutex<()>,
    current: Mutex<Option<Current>>,
    skip: Notify,
}

struct Current {
    message: Message,
    since: Instant,
    is_skipped: bool,
}

/// The message that has been running for longest.
#[derive(Serialize, Deserialize)]
pub(crate) struct Slowest {
    pub id: String,
    pub attempt: u32,
    pub seconds: u64,
}

impl Board {
    pub fn seats(&self, count: usize) -> Vec<Arc<Seat>> {
        let mut seats = lock(&self.0);
        let most = seats.len().max(count);
        seats.resize_with(most, Arc::default);
        seats[..count].to_vec()
    }

    /// None if all began within the last second.
    pub fn slowest(&self) -> Option<Slowest> {
        let running = |seat: &Arc<Seat>| {
            lock(&seat.current).as_ref().map(|current| (current.since, current.message.clone()))
        };
        let (since, message) = lock(&self.0).iter().filter_map(running).min_by_key(|(since, _)| *since)?;
        let slowest = Slowest {
            id: message.id().into(),
            attempt: message.attempt(),
            seconds: since.elapsed().as_secs(),
        };
        Some(slowest).filter(|slowest| slowest.seconds > 0)
    }

    /// Interrupts this message's attempt, and has it dead-lettered. False if it is not running.
    pub fn skip(&self, id: &str, is_dry: bool) -> bool {
        lock(&self.0).iter().any(|seat| match &mut *lock(&seat.current) {
            Some(current) if current.message.id() == id => {
                current.is_skipped |= !is_dry;
                seat.skip.notify_waiters();
                true
            }
            _ => false,
        })
    }
}

impl Seat {
    pub fn begin(&self, message: &Message) {
        *lock(&self.current) =
            Some(Current { message: message.clone(), since: Instant::now(), is_skipped: false });
    }

    /// Says when it began, and whether it was skipped.
    pub fn end(&self) -> Option<(Instant, bool)> {
        lock(&self.current).take().map(|current| (current.since, current.is_skipped))
    }

    pub async fn skipped(&self) {
        loop {
            let notified = self.skip.notified();
            if lock(&self.current).as_ref().is_some_and(|current| current.is_skipped) {
                return;
            }
            notified.await;
        }
    }
}
