//! What is known of messages that have left the dispatcher and will come back, and that no broker keeps.

use std::collections::BTreeMap;

use super::item::{Isolation, Item, Key, hash};
use crate::broker::Backoff;
use crate::message::Message;

/// Those that another member handles never come back. A forgotten one only costs more attempts.
const MOST_ENTRIES: usize = 1 << 14;

#[derive(Default)]
pub(super) struct Memory {
    newer: BTreeMap<Key, (Isolation, Option<Backoff>)>,
    older: BTreeMap<Key, (Isolation, Option<Backoff>)>,
}

fn identity(message: &Message) -> Key {
    if message.id().is_empty() { hash(message.body()) } else { hash(message.id()) }
}

impl Memory {
    pub fn keep(&mut self, item: &Item) {
        if item.isolation == Isolation::None && item.error.is_none() {
            return;
        }
        if self.newer.len() == MOST_ENTRIES {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(identity(&item.message), (item.isolation, item.backoff()));
    }

    /// Also forgets it. Its attempts are restored only if its source could not count them.
    pub fn restore(&mut self, item: &mut Item, is_uncounted: bool) {
        if self.newer.is_empty() && self.older.is_empty() {
            return;
        }
        let key = identity(&item.message);
        let Some((isolation, backoff)) = self.newer.remove(&key).or(self.older.remove(&key)) else { return };
        item.isolation = item.isolation.max(isolation);
        if let Some(backoff) = backoff.filter(|_| is_uncounted && item.lane.is_some()) {
            item.back_off(backoff);
        }
    }
}
