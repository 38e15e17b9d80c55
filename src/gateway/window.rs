//! How many messages to leave with a listener that does not tell how many it can run at once.
//!
//! What it holds cannot be taken back, and a drain must wait for it. So the window is as many as it runs at once, which
//! are its places, and a moment's work more. The places are found by trial. The window begins empty at each new size. If
//! the messages that fill it take longer than the first ones, they have waited for a place. If not, twice the size is tried.

use std::time::{Duration, Instant};

/// The shortest time over which to measure a new size, and the rate.
const SHORTEST_TRIAL: Duration = Duration::from_millis(100);
const RATE_OVER: Duration = Duration::from_secs(1);
/// A window of which this share runs at once may be too small.
const IN_USE: f64 = 0.8;
/// The first rest between two trials lasts for this many messages, and for this long. The next are longer by this factor.
const FIRST_REST: (u32, Duration) = (16, Duration::from_secs(5));
const LONGER: u32 = 4;
/// Of the batch that a listener waits for.
const FIRST_GUESS: usize = 256;
const MOST_RESTS: u32 = 3;

#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub most: usize,
    /// The work that it holds beyond what it is running.
    pub lead: Duration,
    /// The time between two messages, if it has a `rate`.
    pub interval: Option<Duration>,
}

/// A message that the listener has finished.
pub(super) struct Sample {
    pub began: Instant,
    /// How many it had when it got this one, which counts too.
    pub depth: usize,
    /// It could have had this one sooner, but for the window.
    pub was_waiting: bool,
    /// How many that it got earlier are still unfinished.
    pub overtaken: usize,
}

#[derive(Default)]
struct Mean {
    count: usize,
    sum: Duration,
}

impl Mean {
    fn add(&mut self, time: Duration, count: usize) {
        self.count += count;
        self.sum += time;
    }

    fn seconds(&self) -> f64 {
        (self.sum.as_secs_f64() / self.count as f64).max(1e-6)
    }
}

/// What has been seen since the window got its size.
struct Measurement {
    began: Instant,
    first: Mean,
    last: Mean,
    overtaken: usize,
    /// The greatest depth of a message that took as long as the first ones.
    prompt_depth: usize,
}

pub(super) struct Window {
    /// A new one is in force only after [`Self::begin`].
    size: usize,
    /// Since when that call is due.
    changed_at: Option<Instant>,
    places: usize,
    /// The most that it is known to have run at once, or has settled at once, which may be its batch.
    least: usize,
    /// During a trial, the latency before it.
    trial: Option<Duration>,
    trial_at: Option<Instant>,
    rests: u32,
    /// If not, its first finding stands.
    pub tries_again: bool,
    measurement: Option<Measurement>,
    /// The smallest size at which it has finished a message.
    proven: usize,
    /// The time between two ends while it has work, and since when that is counted. It comes from each message's time
    /// and depth, since the ends themselves can come in bursts.
    gaps: Mean,
    gaps_since: Instant,
    ended_at: Instant,
    latency: Duration,
}

impl Window {
    pub fn new(size: usize, now: Instant) -> Self {
        Self {
            size,
            changed_at: Some(now),
            places: size,
            least: 1,
            trial: None,
            trial_at: Some(now),
            rests: 0,
            tries_again: true,
            measurement: None,
            proven: usize::MAX,
            gaps: Mean::default(),
            gaps_since: now,
            ended_at: now,
            latency: Duration::ZERO,
        }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn is_serial(&self) -> bool {
        self.places == 1
    }

    /// Whether some of so many messages may be waiting in the client, and have yet to start.
    pub fn may_queue(&self, messages: usize) -> bool {
        let has_been_measured = self.trial.is_some() || self.rests > 0;
        messages > if has_been_measured { self.places } else { 1 }
    }

    /// How many messages a serial listener is sure to finish within this time, or 1.
    pub fn messages_within(&self, time: Duration) -> usize {
        time.as_nanos().checked_div(self.latency.as_nanos()).unwrap_or(0).max(1) as usize
    }

    /// While the size is new, until when it is worth waiting for the window to be empty.
    pub fn changes_by(&self) -> Option<Instant> {
        Some(self.changed_at? + 2 * self.latency + SHORTEST_TRIAL)
    }

    /// The window is as empty as it will be, and is filled to its size from now on.
    pub fn begin(&mut self, now: Instant) {
        self.changed_at = None;
        let (first, last) = Default::default();
        self.measurement = Some(Measurement { began: now, first, last, overtaken: 0, prompt_depth: 0 });
        self.gaps = Mean::default();
        self.gaps_since = now;
    }

    /// The new size cannot be had now.
    pub fn stay_at(&mut self, size: usize, now: Instant) {
        self.size = size;
        self.changed_at = None;
        self.rest(now);
    }

    /// Whether [`Sample::overtaken`] is of use.
    pub fn is_measuring(&self) -> bool {
        self.measurement.is_some()
    }

    pub fn note_batch(&mut self, messages: usize) {
        self.least = self.least.max(messages);
    }

    /// When a full window is taken to be what keeps the listener from finishing any, as it waits for a batch.
    pub fn starves_at(&self, full_since: Instant, patience: Duration) -> Instant {
        full_since.max(self.ended_at) + patience.max(3 * self.latency)
    }

    pub fn starve(&mut self, most: usize, now: Instant) {
        // A program without a prefetch may only be slow to start, and must not get its whole backlog for that.
        let most =
            if most < usize::from(u16::MAX) { most } else { most.min((2 * self.size).max(FIRST_GUESS)) };
        let size = if self.size < self.proven { self.proven.min(most) } else { (2 * self.size).min(most) };
        if self.size < self.proven && self.proven < usize::MAX {
            self.least = self.least.max(size);
        }
        self.places = size;
        self.ended_at = now;
        self.resize(size, now);
    }

    fn resize(&mut self, size: usize, now: Instant) {
        self.size = size;
        self.changed_at = Some(now);
        self.measurement = None;
    }

    fn rest(&mut self, now: Instant) {
        let rest = (self.latency * FIRST_REST.0).max(FIRST_REST.1) * LONGER.pow(self.rests);
        self.trial = None;
        self.trial_at = self.tries_again.then_some(now + rest);
        self.rests = (self.rests + 1).min(MOST_RESTS);
    }

    pub fn note_end(&mut self, sample: &Sample, bounds: Bounds, now: Instant) {
        let took = now - sample.began;
        self.gaps.add(took, sample.depth);
        self.ended_at = now;
        self.latency = took.max(self.latency.mul_f64(0.9));
        if self.changed_at.is_some() {
            return;
        }
        self.proven = self.proven.min(self.size);
        let is_pressed = sample.was_waiting && sample.depth > self.size / 2;
        let has_measured = self.measure(sample, is_pressed, now);
        if !has_measured && now < self.gaps_since + RATE_OVER {
            return;
        }
        let is_due = self.trial_at.is_some_and(|at| at <= now);
        let starts_trial = is_due && is_pressed && self.measurement.is_none();
        if starts_trial {
            self.trial = Some(self.latency);
        }

        let gap = self.gaps.seconds().max(bounds.interval.unwrap_or_default().as_secs_f64());
        let ahead = (bounds.lead.as_secs_f64() / gap) as usize;
        self.gaps = Mean::default();
        self.gaps_since = now;
        let more = if self.trial.is_some() { ahead.max(self.places) } else { ahead };
        let wanted = (self.places + more).max(self.least).min(bounds.most);
        // A change costs a pause, and the rate of a busy machine is never steady.
        let steady = if has_measured || starts_trial { 0.8..1.25 } else { 0.34..2.0 };
        if !steady.contains(&(wanted as f64 / self.size as f64)) {
            self.resize(wanted, now);
        } else if starts_trial && self.size < bounds.most {
            // Only a new size is measured.
            self.resize(self.size + 1, now);
        } else if starts_trial {
            self.rest(now);
        }
    }

    /// Says whether that has given the places.
    fn measure(&mut self, sample: &Sample, is_pressed: bool, now: Instant) -> bool {
        let Some(seen) = self.measurement.as_mut().filter(|seen| seen.began <= sample.began) else {
            return false;
        };
        seen.overtaken = seen.overtaken.max(sample.overtaken);
        // So few that they wait for nothing, and more than one where chance would mislead.
        if sample.depth <= self.places.isqrt() {
            seen.first.add(now - sample.began, 1);
        }
        if seen.first.count > 0 && (now - sample.began).as_secs_f64() <= 1.1 * seen.first.seconds() {
            seen.prompt_depth = seen.prompt_depth.max(sample.depth);
        }
        if is_pressed {
            seen.last.add(now - sample.began, 1);
        }
        // Where the times vary, a few say little.
        let needed = if seen.overtaken > 0 { (2 * self.size).max(8) } else { self.size.div_ceil(2) };
        if seen.first.count == 0 || seen.last.count < needed || now < seen.began + SHORTEST_TRIAL {
            return false;
        }
        // Handlers that block Node.js all end together, as if none had waited. But more of them take longer.
        let is_slower = self.trial.is_some_and(|before| seen.first.seconds() > 1.5 * before.as_secs_f64());
        if is_slower && seen.overtaken == 0 {
            self.measurement = None;
            self.rest(now);
            return true;
        }
        let size = self.size as f64;
        // Where none is overtaken, either the times are even or it is serial.
        let known = self.least.max(if seen.overtaken == 0 { seen.prompt_depth } else { seen.overtaken + 1 });
        // The acks of a quick one can overtake each other on their way.
        if seen.first.seconds() >= SHORTEST_TRIAL.as_secs_f64() {
            self.least = self.least.max(seen.overtaken + 1);
        }
        let running = (size * seen.first.seconds() / seen.last.seconds()).max(known as f64);
        self.measurement = None;
        if running >= IN_USE * size {
            self.places = self.size;
            return true;
        }
        if !(0.85..1.1).contains(&(running / self.places as f64)) {
            self.places = (0.95 * running).ceil() as usize;
        }
        self.places = self.places.max(known);
        self.rest(now);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    /// A listener with so many threads works off a backlog for so many handlers' times. Gives the share of the time in
    /// which its threads were busy, and the size that the window had for longest.
    fn work(threads: usize, start: usize, each: Duration, spread: f64, rounds: u32) -> (f64, usize) {
        let (mut random, began) = (fastrand::Rng::with_seed(1), Instant::now());
        let bounds = Bounds { most: 250, lead: 100 * MS, interval: None };
        let (mut window, mut now, mut busy) = (Window::new(start, began), began, Duration::ZERO);
        let (mut free_at, mut out, mut times) = (vec![now; threads], Vec::new(), vec![Duration::ZERO; 251]);
        while now < began + each * rounds {
            if window.changes_by().is_some_and(|at| out.is_empty() || at <= now) {
                window.begin(now);
            }
            while window.changes_by().is_none() && out.len() < window.size() {
                let took = each.mul_f64(1.0 + spread * (2.0 * random.f64() - 1.0));
                let thread = free_at.iter_mut().min().unwrap();
                *thread = (*thread).max(now + MS / 2) + took;
                out.push((*thread, now, out.len() + 1, took));
            }
            let overtaken = (0..out.len()).min_by_key(|index| out[*index].0).unwrap();
            let (end, began, depth, took) = out.remove(overtaken);
            let largest = start.max(2 * threads + threads * 300 / each.as_millis() as usize);
            assert!(
                spread > 0.0 || window.size() <= largest + threads,
                "{} for {threads} threads",
                window.size()
            );
            times[window.size()] += end - now;
            now = end;
            busy += took;
            window.note_end(&Sample { began, depth, was_waiting: true, overtaken }, bounds, now);
        }
        let usual = (0..times.len()).max_by_key(|size| times[*size]).unwrap();
        (busy.div_duration_f64((now - began) * threads as u32), usual)
    }

    #[test]
    fn a_window_stays_small_for_handlers_that_run_in_turn_and_end_together() {
        for each in [5 * MS, 100 * MS, 1000 * MS] {
            let mut now = Instant::now();
            let bounds = Bounds { most: 65_535, lead: 100 * MS, interval: None };
            let mut window = Window::new(20, now);
            for _ in 0..2000 {
                if window.changes_by().is_some() {
                    window.begin(now);
                }
                let (began, size) = (now, window.size());
                assert!(each * size as u32 <= 41 * each + 1000 * MS, "{size} of {each:?}");
                now += each * size as u32;
                for depth in 1..=size {
                    window.note_end(&Sample { began, depth, was_waiting: true, overtaken: 0 }, bounds, now);
                }
            }
        }
    }

    #[test]
    fn a_window_keeps_every_thread_busy_and_holds_little_more() {
        for (threads, start) in [(1, 1), (1, 250), (4, 20), (10, 1), (20, 20), (64, 20)] {
            for (each, rounds) in
                [(MS, 10_000), (20 * MS, 2000), (80 * MS, 1000), (200 * MS, 1000), (8000 * MS, 1000)]
            {
                for spread in [0.0, 0.9] {
                    let (busy, size) = work(threads, start, each, spread, rounds);
                    let case =
                        format!("{threads} threads from {start}, {each:?}, {spread}: {busy:.2}, {size}");
                    assert!(busy > 0.9, "{case}");
                    let drain = each * size.div_ceil(threads) as u32;
                    assert!(drain <= 2 * each + 250 * MS, "{case}");
                }
            }
        }
        assert_eq!(work(1, 1, 8000 * MS, 0.0, 1000).1, 1);
        assert_eq!(work(20, 20, 8000 * MS, 0.0, 1000).1, 20);
    }
}
