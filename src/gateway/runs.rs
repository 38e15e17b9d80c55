//! How many messages a listener gets at once.
//!
//! With one for each pull, its threads idle while the gateway learns of each end. So a quick one gets runs, which its client
//! works off by itself. What a client holds cannot be taken back, and a drain must wait for it. So a run is only as long
//! as the measured rate allows, and is one message for a listener that is slow, idle or new.

use std::time::{Duration, Instant};

/// The work that a client holds beyond what its threads are running.
const AHEAD: Duration = Duration::from_millis(20);
/// An orderly one has nothing else to do between two runs of a queue, so those are longer.
const AHEAD_IN_ORDER: Duration = Duration::from_millis(36);
/// The rate is that of about this long.
const MEMORY: Duration = Duration::from_millis(100);
pub(super) const LONGEST_RUN: usize = 64;

/// What the listener's clients allow.
#[derive(Clone, Copy, Default)]
pub(super) struct Terms {
    pub longest: usize,
    /// None if it works through each run in order, on one thread.
    pub threads: Option<usize>,
    /// A client with a `pullInterval` needs enough to last for that long.
    pub pull_interval: Duration,
}

pub(super) struct Runs {
    pub terms: Terms,
    /// Once a client has left a message without an answer. That would leave the rest of its run in doubt.
    pub is_barred: bool,
    /// These two sums fade, and are as of `at`.
    finished: f64,
    busy_seconds: f64,
    at: Instant,
}

impl Runs {
    pub fn new(now: Instant) -> Self {
        Self { terms: Terms::default(), is_barred: false, finished: 0.0, busy_seconds: 0.0, at: now }
    }

    fn memory(&self) -> f64 {
        (MEMORY + self.terms.pull_interval).as_secs_f64()
    }

    fn fading(&self, time: Duration) -> f64 {
        (-time.as_secs_f64() / self.memory()).exp()
    }

    pub fn note_end(&mut self, messages: usize, took: Duration, now: Instant) {
        let fading = self.fading(now.saturating_duration_since(self.at));
        // What has taken long was not all done just now.
        let recent = ((self.memory() + self.terms.pull_interval.as_secs_f64()) / took.as_secs_f64()).min(1.0);
        self.finished = self.finished * fading + messages as f64 * recent;
        self.busy_seconds = self.busy_seconds * fading + took.as_secs_f64() * recent;
        self.at = now;
    }

    pub fn length(&self, now: Instant) -> usize {
        if self.is_barred || self.terms.longest <= 1 {
            return 1;
        }
        let fading = self.fading(now.saturating_duration_since(self.at));
        let (ahead, thread_seconds) = match self.terms.threads {
            Some(threads) => (AHEAD, threads as f64 * self.memory()),
            None => (AHEAD_IN_ORDER, (self.busy_seconds * fading).max(self.memory())),
        };
        let rate_of_a_thread = self.finished * fading / thread_seconds;
        let more = rate_of_a_thread * (ahead + self.terms.pull_interval).as_secs_f64();
        (1 + more.round() as usize).min(self.terms.longest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    /// Each of 20 places gets runs for so many rounds, of messages that take this long. Gives the last length.
    fn work(runs: &mut Runs, now: &mut Instant, each: Duration, rounds: usize) -> usize {
        for _ in 0..rounds {
            let length = runs.length(*now);
            let took = each * length as u32 + MS;
            for _ in 0..20 {
                *now += took / 20;
                runs.note_end(length, took, *now);
            }
        }
        runs.length(*now)
    }

    #[test]
    fn a_run_is_as_long_as_the_listener_is_quick() {
        for threads in [Some(20), None] {
            let mut now = Instant::now();
            let mut runs = Runs::new(now);
            runs.terms = Terms { longest: LONGEST_RUN, threads, pull_interval: Duration::ZERO };
            assert_eq!(runs.length(now), 1);
            assert_eq!(work(&mut runs, &mut now, 100 * MS, 50), 1);
            assert!((2..=3).contains(&work(&mut runs, &mut now, 20 * MS, 50)));
            assert!((18..=40).contains(&work(&mut runs, &mut now, MS, 200)));
            assert_eq!(runs.length(now + 1000 * MS), 1, "after a second of nothing");
            assert_eq!(work(&mut runs, &mut now, 5000 * MS, 1), 1);
            assert_eq!(work(&mut runs, &mut now, Duration::ZERO, 500), LONGEST_RUN);
        }
    }
}
