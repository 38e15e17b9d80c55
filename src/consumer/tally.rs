//! What a consumer has done so far, and the runs of failures that lead to holds.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

use crate::config::Breaker;

#[derive(Default)]
pub(super) struct Tally {
    pub running: AtomicU64,
    pub acked: AtomicU64,
    pub retried: AtomicU64,
    pub dead: AtomicU64,
    pub cut_off: AtomicU64,
    pub duplicates: AtomicU64,
    pub keyless: AtomicU64,
    /// Failed attempts since the last ack.
    pub failures: AtomicU32,
    /// Holds for an unreachable handler or store since a message last ran.
    pub unreachable: AtomicU32,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Counts {
    pub running: u64,
    pub acked: u64,
    pub retried: u64,
    pub dead: u64,
    pub cut_off: u64,
    /// Skipped, as `dedup` had them as done.
    pub duplicates: u64,
    /// Run without the key of `dedup` or `serial_by`.
    pub keyless: u64,
}

impl Tally {
    pub fn counts(&self) -> Counts {
        Counts {
            running: self.running.load(Relaxed),
            acked: self.acked.load(Relaxed),
            retried: self.retried.load(Relaxed),
            dead: self.dead.load(Relaxed),
            cut_off: self.cut_off.load(Relaxed),
            duplicates: self.duplicates.load(Relaxed),
            keyless: self.keyless.load(Relaxed),
        }
    }

    /// True from the failure that opens the breaker until the next ack.
    pub fn is_tripped(&self, breaker: Option<Breaker>) -> bool {
        breaker.is_some_and(|breaker| self.failures.load(Relaxed) >= breaker.failures)
    }
}
