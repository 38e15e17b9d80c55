//! A supervised consumer of the program, and when to subscribe or cancel for it. Its client is told of neither.
//!
//! A consumer's prefetch is fixed when it subscribes, so a new window takes a new subscription. A cancel makes another the
//! single active consumer at once. So where the queue may have one, the cancel waits until the handlers have ended, and
//! their acks wait too, or each would bring the next message. They also wait while messages are on their way: a quorum
//! queue of RabbitMQ 4 takes those back at a cancel, and counts a delivery.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::connection::Context;
use super::frames::Consume;
use super::queues::{Kind, Queues};
use crate::config::USUAL_LISTENER_CONCURRENCY;
use crate::gateway::window::{Bounds, Sample, Window};

/// The work that a quick listener holds beyond what it is running, and how many round trips to the broker are added.
const LEAD: (Duration, u32) = (Duration::from_millis(100), 10);
const LONGEST_ROUND_TRIP: Duration = Duration::from_millis(50);
/// These run a handler for each message that they are given. Others run one at a time, unless the program sees to it.
const CONCURRENT_CLIENTS: [&str; 2] = ["amqplib", "aiormq"];
/// How long a cancel waits while more messages could come, unless the queue is known to need more.
const SHORT_WAIT: Duration = Duration::from_millis(250);
/// The same in a backlog, where they fill the window and end the wait, unless the queue has just run dry.
const BACKLOG_WAIT: Duration = Duration::from_millis(1500);
/// A quorum queue can deliver for a moment after it has confirmed a cancel.
const LINGER: Duration = Duration::from_millis(50);
/// A message that comes this soon after an ack was waiting for it.
const PROMPT: Duration = Duration::from_millis(100);

pub(super) struct Consumer {
    pub queue: Arc<str>,
    pub kind: Kind,
    pub request: Consume,
    pub stage: Stage,
    /// The program's own. 0 stands for no limit.
    prefetch: u16,
    pub window: Window,
    pub subscription: Option<Subscription>,
    /// Cancels that the broker has not confirmed.
    pub cancels: usize,
    pub quiet_at: Option<Instant>,
    /// Messages that the program has.
    pub running: usize,
    /// The tags of those that wait for the `rate`.
    pub held: VecDeque<u64>,
    /// Those whose acks the broker has not been given yet.
    pub withheld: usize,
    /// It has been given acks, and has answered nothing since.
    pub has_unconfirmed: bool,
    /// When the broker was last allowed to send more.
    pub credited_at: Instant,
    /// Its next subscription must not wait for its handlers.
    pub is_starved: bool,
    /// Its last message had to wait for room.
    has_backlog: bool,
    closing_since: Option<Instant>,
    given_at: Instant,
    settled_at: Option<Instant>,
    round_trip: Duration,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    /// The broker has yet to say that the queue exists.
    Asking,
    Live,
    /// By its client, which waits for the answer.
    Cancelling,
    /// It stays until its messages are settled.
    Cancelled,
}

pub(super) struct Subscription {
    pub tag: Vec<u8>,
    pub prefetch: u16,
    /// None once the broker has confirmed it.
    pub asked_at: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Step {
    None,
    Withhold,
    /// With this prefetch, and in place of the subscription that it has.
    Subscribe(u16),
    Cancel,
}

impl Consumer {
    pub fn new(queue: Arc<str>, kind: Kind, request: Consume, prefetch: u16, context: &Context) -> Self {
        let is_concurrent = CONCURRENT_CLIENTS.contains(&context.client.product.as_str());
        let first = if is_concurrent { USUAL_LISTENER_CONCURRENCY.min(most(prefetch)) } else { 1 };
        let mut window = Window::new(first, context.now);
        // Each trial would hand the queue to another instance.
        window.tries_again = kind != Kind::SingleActive;
        Self {
            queue,
            kind,
            request,
            stage: Stage::Asking,
            prefetch,
            window,
            subscription: None,
            cancels: 0,
            quiet_at: None,
            running: 0,
            held: VecDeque::new(),
            withheld: 0,
            has_unconfirmed: false,
            credited_at: context.now,
            is_starved: false,
            has_backlog: false,
            closing_since: None,
            given_at: context.now,
            settled_at: None,
            round_trip: LONGEST_ROUND_TRIP,
        }
    }

    pub fn is_supervised(&self, queues: &Queues) -> bool {
        self.kind != Kind::Stream && !queues.guidance.refused.contains_key(&*self.queue)
    }

    pub fn may_flow(&self, queues: &Queues) -> bool {
        self.stage == Stage::Live && (queues.all[&self.queue].is_open || !self.is_supervised(queues))
    }

    /// Whether the broker may still send it something.
    pub fn is_flowing(&self) -> bool {
        self.subscription.is_some() || self.cancels > 0 || self.quiet_at.is_some() || !self.held.is_empty()
    }

    pub fn interval(&self, queues: &Queues) -> Option<Duration> {
        queues.guidance.rates.get(&*self.queue).map(|rate| rate.0)
    }

    /// The prefetch that it has whatever its handlers do.
    fn fixed_prefetch(&self, queues: &Queues) -> Option<u16> {
        if !self.is_supervised(queues) {
            return Some(self.prefetch);
        }
        let share = queues.guidance.concurrency.get(&*self.queue)? / queues.all[&self.queue].consumers;
        Some(share.clamp(1, most(self.prefetch)) as u16)
    }

    fn is_full(&self) -> bool {
        let taken = self.running + self.held.len() + self.withheld;
        self.subscription.as_ref().is_some_and(|own| taken >= most(own.prefetch))
    }

    /// It has all that the broker will give it, and the program's own prefetch would allow more.
    pub fn starves_at(&self, queues: &Queues) -> Option<Instant> {
        let is_limited = self.running >= self.window.size() && self.window.size() < most(self.prefetch);
        (is_limited && self.fixed_prefetch(queues).is_none())
            .then(|| self.window.starves_at(self.given_at, queues.guidance.grace))
    }

    /// Gives what the window must know of this message at its end.
    pub fn note_start(&mut self, was_held: bool, now: Instant) -> Sample {
        self.running += 1;
        self.given_at = now;
        let is_prompt = self.settled_at.is_some_and(|at| now < at + PROMPT + self.round_trip);
        let was_waiting = !was_held && (self.running > 1 || is_prompt);
        self.has_backlog = was_waiting;
        Sample { began: now, depth: self.running, was_waiting, overtaken: 0 }
    }

    pub fn note_end(&mut self, sample: &Sample, queues: &Queues, now: Instant) {
        self.running -= 1;
        self.withheld += 1;
        self.settled_at = Some(now);
        if self.may_flow(queues) && self.fixed_prefetch(queues).is_none() {
            let lead = LEAD.0 + self.round_trip * LEAD.1;
            let bounds = Bounds { most: most(self.prefetch), lead, interval: self.interval(queues) };
            self.window.note_end(sample, bounds, now);
        }
    }

    pub fn note_round_trip(&mut self, asked_at: Instant, now: Instant) {
        self.round_trip = self.round_trip.min(now - asked_at);
    }

    pub fn note_cancelled(&mut self, now: Instant) {
        self.cancels = self.cancels.saturating_sub(1);
        self.quiet_at = self.subscription.is_none().then_some(now + LINGER);
    }

    /// What is given back would lose its place in the order, and in a transaction it would wait for a commit.
    pub fn must_run_held(&self, is_transactional: bool) -> bool {
        self.kind == Kind::SingleActive || is_transactional
    }

    /// In a transaction no ack can be withheld for another's sake, since its client waits for the commit.
    pub fn next_step(&mut self, is_transactional: bool, queues: &mut Queues, now: Instant) -> Step {
        let step = self.wanted_step(is_transactional, queues, now);
        let cancels = matches!(step, Step::Cancel | Step::Subscribe(_)) && self.subscription.is_some();
        let all_here_at = self.credited_at + if self.has_backlog { BACKLOG_WAIT } else { SHORT_WAIT };
        if cancels && self.stage == Stage::Live && !is_transactional && !self.is_full() && now < all_here_at {
            queues.wake_by(all_here_at);
            return Step::Withhold;
        }
        step
    }

    fn wanted_step(&mut self, is_transactional: bool, queues: &mut Queues, now: Instant) -> Step {
        let may_flow = self.may_flow(queues);
        let fixed = self.fixed_prefetch(queues);
        let wanted = fixed.unwrap_or(self.window.size() as u16);
        self.closing_since = (!may_flow).then(|| self.closing_since.unwrap_or(now));
        let prefetch = match &self.subscription {
            // After a drain that was called off, new credit must not take it past its own prefetch.
            None if may_flow && self.running < most(self.prefetch) => return Step::Subscribe(wanted),
            Some(Subscription { asked_at: None, prefetch, .. }) => *prefetch,
            _ => return Step::None,
        };
        if let Some(since) = self.closing_since {
            return self.step_to_close(since, is_transactional, queues, now);
        }
        if self.kind == Kind::Stream {
            return Step::None;
        }
        if prefetch == wanted {
            return self.step_if_starved(queues, now);
        }
        if self.is_starved
            || self.running + self.held.len() == 0
            || (fixed.is_some() && self.kind == Kind::Plain)
        {
            return Step::Subscribe(wanted);
        }
        let waits = if is_transactional { Step::None } else { Step::Withhold };
        // A serial one is as quick meanwhile, for as long as its messages end. One of them may never be acked.
        let is_serial = self.window.is_serial() && !is_transactional;
        let deadline = self.window.changes_by().filter(|_| !is_serial);
        let deadline = deadline.unwrap_or_else(|| self.window.starves_at(self.given_at, BACKLOG_WAIT));
        if now < deadline {
            queues.wake_by(deadline);
            waits
        } else if self.kind == Kind::SingleActive || (is_serial && self.kind != Kind::Plain) {
            self.window.stay_at(most(prefetch), now);
            Step::None
        } else {
            Step::Subscribe(wanted)
        }
    }

    fn step_to_close(
        &self,
        since: Instant,
        is_transactional: bool,
        queues: &mut Queues,
        now: Instant,
    ) -> Step {
        let unfinished =
            self.running + if self.must_run_held(is_transactional) { self.held.len() } else { 0 };
        if unfinished == 0 || self.kind == Kind::Plain || self.stage != Stage::Live {
            Step::Cancel
        } else if is_transactional {
            // Its commit ends all that it has.
            if self.is_full() && unfinished == 1 { Step::None } else { Step::Cancel }
        } else if self.kind == Kind::SingleActive || self.is_full() {
            Step::Withhold
        } else if now < since + SHORT_WAIT {
            queues.wake_by(since + SHORT_WAIT);
            Step::Withhold
        } else {
            Step::Cancel
        }
    }

    fn step_if_starved(&mut self, queues: &mut Queues, now: Instant) -> Step {
        match self.starves_at(queues).filter(|_| self.kind != Kind::SingleActive) {
            None => Step::None,
            Some(time) if now < time => {
                queues.wake_by(time);
                Step::None
            }
            Some(_) => {
                self.is_starved = true;
                let before = self.window.size();
                self.window.starve(most(self.prefetch), now);
                tracing::warn!(
                    "a consumer of {} has settled none of its {before} messages within `grace`, and may be waiting for a \
                     batch, so it gets {} more; `concurrency` fixes that number",
                    self.queue,
                    self.window.size()
                );
                Step::Subscribe(self.window.size() as u16)
            }
        }
    }
}

fn most(prefetch: u16) -> usize {
    if prefetch == 0 { u16::MAX } else { prefetch }.into()
}
