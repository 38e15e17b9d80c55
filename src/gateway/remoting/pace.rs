//! When to look at a busy virtual queue.
//!
//! A client tells its offset only in its next pull, and pulls again as soon as one is answered. So each answer of
//! "nothing new" is a look. Too many cost processor time, and too few leave the listener's thread idle.

use std::time::Duration;

/// A timer is no more exact than this, so a shorter wait is left out.
const SHORTEST: Duration = Duration::from_micros(500);
const LONGEST: Duration = Duration::from_millis(100);

/// A commit tells how far an orderly client is in a run of at least this many messages.
pub(super) const SHORTEST_TO_FOLLOW: usize = 8;
/// How late a timer can be. Nearer than this to an end that is expected, a look is not held.
const TIMER_LAG: Duration = Duration::from_millis(1);

/// How long to hold the pull of a run whose end is expected at this age. None once that is well past.
pub(super) fn hold_until(end: Duration, age: Duration) -> Option<Duration> {
    let wait = end.saturating_sub(age).mul_f64(0.9).saturating_sub(TIMER_LAG);
    (age < end + TIMER_LAG).then_some(if wait < SHORTEST { Duration::ZERO } else { wait.min(LONGEST) })
}

/// The age at which a message gets its first look. It settles where about half of them have ended by then.
#[derive(Clone, Copy)]
pub(super) struct FirstLook(Duration);

impl Default for FirstLook {
    fn default() -> Self {
        Self(Duration::from_millis(2))
    }
}

impl FirstLook {
    /// How long to hold the pull of a message that has had this many looks.
    pub fn hold(self, age: Duration, looks: u32) -> Duration {
        match self.0.saturating_sub(age) {
            wait if wait >= SHORTEST => wait.min(LONGEST),
            _ if looks == 0 => Duration::ZERO,
            _ => (age / 24).clamp(Duration::from_micros(1), LONGEST),
        }
    }

    /// For the next messages. `last_busy` is the age at which this one was last seen running, if after its first look.
    pub fn adjusted(self, last_busy: Option<Duration>) -> Self {
        Self(match last_busy {
            None => self.0.mul_f64(0.97),
            // Further, if it was far too early.
            Some(age) => {
                self.0.mul_f64(1.03).max(age.mul_f64(0.9).min(self.0 * 2)).clamp(SHORTEST / 8, LONGEST)
            }
        })
    }
}
