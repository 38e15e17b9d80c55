//! Messages that a handler wants sent before its own message is acked.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Outgoing;
use crate::sync::lock;

#[derive(Clone, Debug)]
pub(crate) struct FollowUp {
    /// None is the consumer's.
    pub broker: Option<String>,
    pub message: Outgoing,
}

/// Those of one attempt.
#[derive(Debug, Default)]
pub(crate) struct FollowUps {
    all: Mutex<Vec<FollowUp>>,
    is_claimed: AtomicBool,
}

impl FollowUps {
    /// False if an earlier attempt has had them, as its handler may live on and add more.
    pub fn claim(&self) -> bool {
        !self.is_claimed.swap(true, Relaxed)
    }

    pub fn push(&self, follow_up: FollowUp) {
        lock(&self.all).push(follow_up);
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.all).is_empty()
    }

    pub fn take(&self) -> Vec<FollowUp> {
        std::mem::take(&mut lock(&self.all))
    }

    pub fn messages(&self) -> Vec<Outgoing> {
        lock(&self.all).iter().map(|follow_up| follow_up.message.clone()).collect()
    }
}

/// A copy of a message has none of the original's.
impl Clone for FollowUps {
    fn clone(&self) -> Self {
        Self::default()
    }
}
