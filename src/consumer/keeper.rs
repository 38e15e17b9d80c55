//! The follow-ups of a handler that records its message as done in its own transaction.
//!
//! That handler never runs again, so its follow-ups are kept beside the record until they are sent. The message is not
//! acked before that, so it comes again after a crash, and they are sent then.

use std::collections::BTreeMap;
use std::sync::Arc;

use tracing::warn;

use crate::dedup::Store;
use crate::dedup::key::Digest;
use crate::error::Result;
use crate::handler::Attempt;
use crate::message::{FollowUp, Message};
use crate::text::printable;

pub(crate) struct Keeper(pub Arc<dyn Store>);

impl Keeper {
    /// For a handler that has not stored them itself. One that failed may have committed first.
    pub async fn keep(&self, messages: &[Message], attempt: &Attempt) {
        for (index, message) in messages.iter().enumerate() {
            let (Some(key), Some(row)) = (message.recorded_key(), message.follow_up_record()) else {
                continue;
            };
            if let Err(error) =
                self.0.keep_follow_ups(key, row.key(), attempt.acks(index, messages.len())).await
            {
                warn!(id = %printable(message.id()), "the store did not keep its follow-ups while they are sent: {error}");
            }
        }
    }

    pub async fn forget(&self, messages: &[Message], attempt: &Attempt) {
        let sent = messages.iter().enumerate().filter(|(index, _)| attempt.acks(*index, messages.len()));
        let keys: Vec<Digest> = sent.filter_map(|(_, message)| message.recorded_key()).collect();
        if let Err(error) = self.0.forget_follow_ups(&keys).await {
            warn!(
                "the store still has follow-ups that are sent, so a duplicate would send them again: {error}"
            );
        }
    }

    pub async fn unsent(&self, keys: &[Digest]) -> Result<BTreeMap<Digest, Vec<FollowUp>>> {
        self.0.follow_ups(keys).await?.iter().map(|row| FollowUp::read_row(row)).collect()
    }
}
