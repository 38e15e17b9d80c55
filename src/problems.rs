//! How often to complain.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::sync::lock;

/// The problems that something has now. Each is logged when it begins, sparingly while it lasts,
/// and once more when it ends.
#[derive(Default)]
pub(crate) struct Problems(Mutex<BTreeMap<String, Problem>>);

struct Problem {
    text: String,
    logged: Instant,
    seen: Instant,
}

impl Problems {
    const REMIND: Duration = Duration::from_secs(30);
    const SLOW: Duration = Duration::from_secs(10);

    pub fn report(&self, subject: &str, text: impl ToString) {
        let text = crate::text::printable(&text.to_string()).into_owned();
        let mut open = lock(&self.0);
        match open.get_mut(subject) {
            Some(known) if known.logged.elapsed() < Self::REMIND => {
                (known.text, known.seen) = (text, Instant::now())
            }
            _ => {
                tracing::error!("{subject}: {text}; trying again");
                open.insert(subject.into(), Problem { text, logged: Instant::now(), seen: Instant::now() });
            }
        }
    }

    /// Reports `subject` for as long as `work` has taken more than a few seconds.
    pub async fn while_slow<T>(&self, subject: &str, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        loop {
            match tokio::time::timeout(Self::SLOW, &mut work).await {
                Ok(done) => return done,
                Err(_) => {
                    self.report(subject, "the broker has not confirmed it; it may be short of memory or disk")
                }
            }
        }
    }

    pub fn clear(&self, subject: &str) {
        if lock(&self.0).remove(subject).is_some() {
            tracing::info!("{subject}: working again");
        }
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }

    /// Leaves out those that have not come up for a while, as their subject may be gone.
    pub fn list(&self) -> Vec<String> {
        let mut open = lock(&self.0);
        open.retain(|_, problem| problem.seen.elapsed() < 2 * Self::REMIND);
        open.iter().map(|(subject, problem)| format!("{subject}: {}", problem.text)).collect()
    }
}

/// Set-ups that work now and can lose messages or records. Each is logged once, and shown for a minute
/// after it was last seen, so that a short one still reaches an alert.
#[derive(Default)]
pub(crate) struct Warnings(Mutex<BTreeMap<String, Instant>>);

impl Warnings {
    /// How often to look again for what may still be wrong.
    pub const RECHECK: Duration = Duration::from_secs(30);

    pub fn report(&self, text: impl ToString) {
        let text = crate::text::printable(&text.to_string()).into_owned();
        if lock(&self.0).insert(text.clone(), Instant::now()).is_none() {
            tracing::warn!("{text}");
        }
    }

    pub fn list(&self) -> Vec<String> {
        let mut open = lock(&self.0);
        open.retain(|_, seen| seen.elapsed() < 2 * Self::RECHECK);
        open.keys().cloned().collect()
    }
}
