//! How long to wait before trying again, how much to take at once, and how often to complain.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// `first`, doubled for each earlier failure, up to `longest`.
pub(crate) fn backoff(failures: u32, first: Duration, longest: Duration) -> Duration {
    first.saturating_mul(1 << failures.min(20)).min(longest)
}

/// How many of these sizes, from the front, fit in `room`.
pub(crate) fn fitting(sizes: impl Iterator<Item = usize>, room: usize) -> usize {
    sizes.scan(room, |room, size| room.checked_sub(size).inspect(|left| *room = *left)).count()
}

/// Locks a mutex whose data stays usable after a holder's panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The problems that something has now. Each is logged when it begins, sparingly while it lasts,
/// and once more when it ends.
#[derive(Default)]
pub(crate) struct Troubles(Mutex<BTreeMap<String, Trouble>>);

struct Trouble {
    text: String,
    logged: Instant,
    seen: Instant,
}

impl Troubles {
    const REMIND: Duration = Duration::from_secs(30);

    pub fn report(&self, subject: &str, text: impl ToString) {
        let text = crate::message::printable(&text.to_string()).into_owned();
        let mut open = lock(&self.0);
        match open.get_mut(subject) {
            Some(known) if known.logged.elapsed() < Self::REMIND => {
                (known.text, known.seen) = (text, Instant::now())
            }
            _ => {
                tracing::error!("{subject}: {text}; trying again");
                open.insert(subject.into(), Trouble { text, logged: Instant::now(), seen: Instant::now() });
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
        open.retain(|_, trouble| trouble.seen.elapsed() < 2 * Self::REMIND);
        open.iter().map(|(subject, trouble)| format!("{subject}: {}", trouble.text)).collect()
    }
}
