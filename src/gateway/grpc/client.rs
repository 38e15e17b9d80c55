//! A supervised push consumer, and its jobs from their offer to their acks. No I/O happens here.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::{Effects, MOST_THREADS, POLL};
use crate::config::USUAL_LISTENER_CONCURRENCY;
use crate::gateway::clients::Registration;
use crate::gateway::listener::Job;
use crate::gateway::window::{Bounds, Sample, Window};
use crate::gateway::{Ending, JobId};
use crate::message::{Message, Outcome};

/// The work that a quick listener holds beyond what it is running.
const LEAD: Duration = Duration::from_millis(30);
/// A client that has not asked for this long does not take messages now.
const SILENT_AFTER: Duration = Duration::from_secs(4);
/// How long a client that has gone keeps its messages, since its listener may be running them.
const RECONNECT_WAIT: Duration = Duration::from_secs(40);
/// As long as the real proxy waits for a silent client. Node.js answers nothing while a handler blocks.
const GONE_AFTER: Duration = Duration::from_secs(120);
/// One answer has no more work than this, since Node.js acks none of it before each blocking handler has run.
const ANSWER_WORK: Duration = Duration::from_secs(1);
/// A client that asks again this often cannot read the answer.
const MOST_REPLAYS: usize = 2;
/// It has then unsubscribed, if it still asks for other topics.
const UNSUBSCRIBED_AFTER: Duration = Duration::from_secs(10);

pub(super) struct Client {
    pub group: String,
    window: Window,
    /// The greatest size of its window.
    pub most: usize,
    topics: BTreeMap<String, Topic>,
    jobs: BTreeMap<JobId, Delivery>,
    heard_at: Instant,
    settled_at: Option<Instant>,
    is_frozen: bool,
}

#[derive(Default)]
struct Topic {
    /// Jobs that no receive has taken yet.
    waiting: VecDeque<JobId>,
    arrivals: Arc<Notify>,
    polled_at: Option<Instant>,
    last_answer: Answer,
}

/// A client that did not get it asks again with the same attempt id.
#[derive(Default)]
struct Answer {
    attempt: String,
    jobs: Vec<JobId>,
    replays: usize,
}

struct Delivery {
    message: Message,
    topic: String,
    keeps_order: bool,
    sample: Sample,
    is_taken: bool,
    /// When a connection ended on which it may have been on its way.
    doubted_at: Option<Instant>,
}

impl Client {
    pub fn new(group: &str, concurrency: Option<usize>, now: Instant) -> Self {
        let mut window =
            Window::new(concurrency.unwrap_or(USUAL_LISTENER_CONCURRENCY).min(MOST_THREADS), now);
        window.begin(now);
        Self {
            group: group.into(),
            window,
            most: MOST_THREADS,
            topics: BTreeMap::new(),
            jobs: BTreeMap::new(),
            heard_at: now,
            settled_at: None,
            is_frozen: false,
        }
    }

    fn asks_for(&self, topic: &str, now: Instant) -> bool {
        let polled_at = self.topics.get(topic).and_then(|topic| topic.polled_at);
        polled_at.is_some_and(|at| now < at + SILENT_AFTER)
    }

    pub fn is_pulling(&self, now: Instant) -> bool {
        // One whose cache is full, or whose handler blocks, does not ask.
        let is_busy = || {
            self.settled_at.is_some_and(|at| now < at + POLL) || self.jobs.values().any(|job| job.is_taken)
        };
        !self.is_frozen && (self.topics.keys().any(|topic| self.asks_for(topic, now)) || is_busy())
    }

    /// A new size of its window waits until it has nothing.
    pub fn places(&self) -> usize {
        if self.window.changes_by().is_some() { 0 } else { self.window.size() }
    }

    fn change_window(&mut self, now: Instant, effects: &mut Effects) {
        if self.window.changes_by().is_some_and(|at| at <= now || self.jobs.is_empty()) {
            self.window.begin(now);
            effects.has_news = true;
            effects.has_room = true;
        }
    }

    fn end_jobs(&mut self, is_meant: impl Fn(&Delivery) -> bool, why: &'static str, effects: &mut Effects) {
        for (id, job) in self.jobs.extract_if(.., |_, job| is_meant(job)) {
            effects.endings.push((id, if job.is_taken { Ending::Lost(why) } else { Ending::Missed }));
            effects.has_news = true;
        }
        for topic in self.topics.values_mut() {
            topic.waiting.retain(|id| self.jobs.contains_key(id));
        }
    }

    pub fn sweep(&mut self, registration: Option<&Registration>, now: Instant, effects: &mut Effects) {
        self.end_jobs(|job| !job.is_taken && job.sample.began + POLL <= now, "", effects);
        if registration.is_some_and(Registration::is_connected) {
            let is_missing = |job: &Delivery| job.doubted_at.is_some_and(|at| at + RECONNECT_WAIT <= now);
            self.end_jobs(is_missing, "the listener's client lost its connection", effects);
            let is_frozen = |job: &Delivery| self.heard_at.max(job.sample.began) + GONE_AFTER <= now;
            if self.jobs.values().any(is_frozen) {
                effects.has_news |= !std::mem::replace(&mut self.is_frozen, true);
                effects.must_end_program |= self.jobs.values().any(|job| job.keeps_order);
                self.end_jobs(|job| !job.keeps_order, "the listener's program is frozen", effects);
            }
        } else {
            let is_long_gone = self.heard_at + RECONNECT_WAIT <= now;
            let has_left = registration.is_none_or(Registration::has_left);
            let may_go = |job: &Delivery| is_long_gone || (has_left && !job.keeps_order);
            self.end_jobs(may_go, "the listener's client shut down, or lost its connection", effects);
        }
        self.change_window(now, effects);
    }

    pub fn load(&self) -> usize {
        self.jobs.len()
    }

    pub fn may_have_queued(&self) -> bool {
        self.window.may_queue(self.load())
    }

    pub fn running(&self) -> impl Iterator<Item = (Instant, &Message)> {
        self.jobs.values().map(|job| (job.sample.began, &job.message))
    }

    pub fn has_room(&self, topic: &str, now: Instant) -> bool {
        self.load() < self.places() && !self.is_frozen && self.asks_for(topic, now)
    }

    pub fn hear(&mut self, now: Instant, effects: &mut Effects) {
        self.heard_at = now;
        effects.has_news |= std::mem::take(&mut self.is_frozen);
    }

    /// It is mqrun that has stood still.
    pub fn excuse_silence(&mut self, now: Instant) {
        self.heard_at = now;
        for topic in self.topics.values_mut() {
            topic.polled_at = topic.polled_at.map(|_| now);
        }
    }

    /// Gives what is notified when a job waits for this topic's receive.
    pub fn note_poll(&mut self, topic: &str, now: Instant, effects: &mut Effects) -> Arc<Notify> {
        self.hear(now, effects);
        effects.has_news |= !self.is_pulling(now);
        let topic = self.topics.entry(topic.into()).or_default();
        topic.polled_at = Some(now);
        topic.arrivals.clone()
    }

    /// Gives the topics for which it has stopped asking.
    pub fn drop_unsubscribed(&mut self) -> Vec<String> {
        let asked_at = self.topics.values().filter_map(|topic| topic.polled_at).max();
        let is_dropped = |name: &String, topic: &mut Topic| {
            topic.polled_at.zip(asked_at).is_some_and(|(own, last)| own + UNSUBSCRIBED_AFTER <= last)
                && self.jobs.values().all(|job| job.topic != *name)
        };
        self.topics.extract_if(.., is_dropped).map(|(name, _)| name).collect()
    }

    pub fn offer(&mut self, id: JobId, job: &Job, message: &Message, now: Instant) {
        let topic = self.topics.entry(job.topic.into()).or_default();
        topic.waiting.push_back(id);
        topic.arrivals.notify_one();
        let depth = self.load() + 1;
        let was_waiting = depth > 1 || self.settled_at.is_some_and(|at| now < at + LEAD);
        let delivery = Delivery {
            message: message.clone(),
            topic: job.topic.into(),
            keeps_order: job.keeps_order,
            sample: Sample { began: now, depth, was_waiting, overtaken: 0 },
            is_taken: false,
            doubted_at: None,
        };
        self.jobs.insert(id, delivery);
    }

    /// Gives the answer to a receive.
    pub fn take(
        &mut self,
        topic: &str,
        attempt: &str,
        most: usize,
        effects: &mut Effects,
    ) -> Vec<(JobId, Message)> {
        let Some(Topic { last_answer: answer, waiting, .. }) = self.topics.get_mut(topic) else {
            return Vec::new();
        };
        let is_replay = !attempt.is_empty() && answer.attempt == attempt;
        answer.jobs.retain(|id| is_replay && self.jobs.contains_key(id));
        answer.replays += 1;
        if answer.jobs.is_empty() {
            let count = most.min(self.window.messages_within(ANSWER_WORK)).min(waiting.len());
            *answer = Answer { attempt: attempt.into(), jobs: waiting.drain(..count).collect(), replays: 0 };
        } else if answer.replays > MOST_REPLAYS {
            for id in answer.jobs.drain(..) {
                self.jobs.remove(&id);
                effects
                    .endings
                    .push((id, Ending::Lost("the listener's client cannot read it; it may be too large")));
            }
        }
        let hand_over = |id: &JobId| {
            let job = self.jobs.get_mut(id)?;
            job.is_taken = true;
            job.doubted_at = None;
            Some((*id, job.message.clone()))
        };
        answer.jobs.iter().filter_map(hand_over).collect()
    }

    pub fn take_back(&mut self, topic: &str, effects: &mut Effects) {
        let Some(topic) = self.topics.get_mut(topic) else { return };
        for id in topic.last_answer.jobs.drain(..) {
            effects.endings.extend(self.jobs.remove(&id).map(|_| (id, Ending::Missed)));
        }
    }

    /// Its connection has ended, perhaps with an answer on the way.
    pub fn doubt_answers(&mut self, now: Instant) {
        for job in self.jobs.values_mut().filter(|job| job.is_taken) {
            job.doubted_at.get_or_insert(now);
        }
    }

    /// False unless it has taken this job.
    pub fn settle(&mut self, id: JobId, outcome: Outcome, now: Instant, effects: &mut Effects) -> bool {
        self.hear(now, effects);
        let Some((_, mut job)) = self.jobs.extract_if(id..=id, |_, job| job.is_taken).next() else {
            return false;
        };
        if self.window.is_measuring() {
            job.sample.overtaken = self.jobs.range(..id).filter(|(_, job)| job.is_taken).count();
        }
        let places = self.places();
        self.settled_at = Some(now);
        self.window.note_end(&job.sample, Bounds { most: self.most, lead: LEAD, interval: None }, now);
        self.change_window(now, effects);
        effects.has_news |= self.places() != places;
        effects.has_room = true;
        effects.endings.push((id, Ending::Outcomes(vec![outcome])));
        true
    }

    pub fn end_program(&mut self, effects: &mut Effects) {
        self.end_jobs(|_| true, "the listener's program ended", effects);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gateway::clients::{Clients, Make, Role, Subscription};
    use crate::gateway::listener::RetryLimit;
    use crate::message::Content;

    #[test]
    fn a_job_whose_answer_may_not_have_arrived_is_given_up() {
        let (now, effects) = (Instant::now(), &mut Effects::default());
        let (mut client, mut clients) = (Client::new("g", None, now), Clients::default());
        let subscription =
            Subscription { make: Make::Grpc, role: Role::Listener, topics: BTreeMap::new(), start: None };
        clients.register(&"c".into(), "g", subscription, now);
        let content = Content::new("m".into(), "t".into(), "".into(), std::time::UNIX_EPOCH);
        let job = Job {
            group: "g",
            topic: "t",
            messages: Vec::new(),
            retries: RetryLimit::Applies,
            keeps_order: false,
            is_run: true,
            patience: Duration::ZERO,
        };
        let message = Message::new(content, 1);
        for id in 1..=3 {
            client.offer(id, &job, &message, now);
            assert_eq!(client.take("t", "", 1, effects)[0].0, id);
        }
        client.take_back("t", effects);
        client.doubt_answers(now);
        client.sweep(clients.get("c", "g"), now + RECONNECT_WAIT / 2, effects);
        assert!(client.settle(1, Outcome::Ack, now, effects));
        client.sweep(clients.get("c", "g"), now + RECONNECT_WAIT, effects);
        assert!(!client.settle(2, Outcome::Ack, now, effects));
        assert!(matches!(
            effects.endings[..],
            [(3, Ending::Missed), (1, Ending::Outcomes(_)), (2, Ending::Lost(_))]
        ));
    }
}
