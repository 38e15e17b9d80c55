//! How often to complain.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::sync::lock;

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
        let text = crate::text::printable(&text.to_string()).into_owned();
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
