//! What a consumer has done so far, and the runs of failures that lead to holds.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use prometheus_client::metrics::histogram::Histogram;
use serde::{Deserialize, Serialize};

use super::board::Slowest;
use crate::config::{Breaker, MAX_ALERT_RETRIES};
use crate::message::Message;
use crate::sync::lock;
use crate::text::printable;

/// The rate is taken over this many samples.
const SAMPLES: usize = 10;
const BUCKETS: [f64; 14] =
    [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, 300.0];

#[derive(Default)]
pub(super) struct Tally {
    pub running: AtomicU64,
    pub acked: AtomicU64,
    pub retried: AtomicU64,
    pub dead: AtomicU64,
    pub cut_off: AtomicU64,
    pub duplicates: AtomicU64,
    pub keyless: AtomicU64,
    /// In the shifts that have ended.
    pub handovers: AtomicU64,
    /// Kept only if there are metrics.
    pub times: Option<Histogram>,
    incidents: Mutex<Failures>,
    /// How many were settled, at recent times.
    samples: Mutex<VecDeque<(Instant, u64)>>,
    /// Failed attempts since the last ack.
    pub failures: AtomicU32,
    /// Holds for an unreachable handler or store since a message last ran.
    pub unreachable: AtomicU32,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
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
    pub handovers: u64,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Activity {
    /// Messages settled in a second, lately.
    pub rate: f64,
    pub slowest: Option<Slowest>,
    #[serde(skip)]
    pub times: Option<Histogram>,
    #[serde(skip)]
    pub failures: Failures,
}

/// Each is how many there have been, and the last.
#[derive(Clone, Default)]
pub(crate) struct Failures {
    pub dead: Option<(u64, Incident)>,
    /// By the attempt that failed.
    pub retried: BTreeMap<u32, (u64, Incident)>,
}

#[derive(Clone)]
pub(crate) struct Incident {
    pub id: String,
    pub error: String,
    pub body: String,
}

impl Incident {
    fn new(message: &Message, error: &str) -> Self {
        Self { id: format!("{:.100}", message.id()), error: format!("{error:.200}"), body: message.excerpt() }
    }
}

impl Tally {
    pub fn new(is_timed: bool) -> Self {
        Self { times: is_timed.then(|| Histogram::new(BUCKETS)), ..Self::default() }
    }

    /// Also logs it.
    pub fn note_dead(&self, message: &Message, error: &str) {
        tracing::error!(id = %printable(message.id()), attempt = message.attempt(), "dead: {:.500}", printable(error));
        let mut incidents = lock(&self.incidents);
        incidents.dead = Some((self.dead.fetch_add(1, Relaxed) + 1, Incident::new(message, error)));
    }

    pub fn note_retry(&self, message: &Message, error: &str) {
        self.retried.fetch_add(1, Relaxed);
        if message.attempt() <= MAX_ALERT_RETRIES {
            let retried = &mut lock(&self.incidents).retried;
            let before = retried.get(&message.attempt()).map_or(0, |(count, _)| *count);
            retried.insert(message.attempt(), (before + 1, Incident::new(message, error)));
        }
    }

    fn settled(&self) -> u64 {
        [&self.acked, &self.dead, &self.duplicates].iter().map(|count| count.load(Relaxed)).sum()
    }

    pub fn sample(&self) {
        let mut samples = lock(&self.samples);
        samples.truncate(SAMPLES - 1);
        samples.push_front((Instant::now(), self.settled()));
    }

    pub fn activity(&self, slowest: Option<Slowest>) -> Activity {
        let rate = lock(&self.samples)
            .back()
            .map(|(at, then)| (self.settled() - then) as f64 / at.elapsed().as_secs_f64().max(0.1));
        Activity {
            rate: rate.unwrap_or(0.0),
            slowest,
            times: self.times.clone(),
            failures: lock(&self.incidents).clone(),
        }
    }

    pub fn counts(&self) -> Counts {
        Counts {
            running: self.running.load(Relaxed),
            acked: self.acked.load(Relaxed),
            retried: self.retried.load(Relaxed),
            dead: self.dead.load(Relaxed),
            cut_off: self.cut_off.load(Relaxed),
            duplicates: self.duplicates.load(Relaxed),
            keyless: self.keyless.load(Relaxed),
            handovers: self.handovers.load(Relaxed),
        }
    }

    /// True from the failure that opens the breaker until the next ack.
    pub fn is_tripped(&self, breaker: Option<Breaker>) -> bool {
        breaker.is_some_and(|breaker| self.failures.load(Relaxed) >= breaker.failures)
    }
}
