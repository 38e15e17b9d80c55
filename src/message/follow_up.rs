//! Messages that a handler wants sent before its own message is acked.

use std::sync::Mutex;

use super::Outgoing;
use crate::sync::lock;

#[derive(Clone, Debug)]
pub(crate) struct FollowUp {
    /// None is the consumer's.
    pub broker: Option<String>,
    pub message: Outgoing,
}

/// Those of the attempt that is running. They are taken when it ends, however it ends.
#[derive(Debug, Default)]
pub(crate) struct FollowUps(Mutex<Vec<FollowUp>>);

impl FollowUps {
    pub fn push(&self, follow_up: FollowUp) {
        lock(&self.0).push(follow_up);
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }

    pub fn take(&self) -> Vec<FollowUp> {
        std::mem::take(&mut lock(&self.0))
    }

    pub fn messages(&self) -> Vec<Outgoing> {
        lock(&self.0).iter().map(|follow_up| follow_up.message.clone()).collect()
    }
}

/// A copy of a message has none of the original's.
impl Clone for FollowUps {
    fn clone(&self) -> Self {
        Self::default()
    }
}
