//! The gRPC protocol of RocketMQ 5's clients.
//!
//! A push consumer is given one queue of the gateway's, and each of its receives is answered with the jobs that wait for it.
//! It is told that its group is not FIFO, so that the dispatcher keeps the order and has the retries. Every other client's
//! calls go on to the real proxy.
//!
//! [`Grpc`] is a state machine. `server` speaks HTTP/2, `calls` answers, `proxy` passes on, and `watch` looks for POP.

mod calls;
mod convert;
mod messages;
mod proxy;
mod server;
mod session;
mod watch;
mod wire;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::clients::{ClientId, Registration};
use super::listener::Job;
use super::program::Program;
use super::remoting::Credit;
use super::window::{Bounds, Sample, Window};
use super::{Ending, JobId};
use crate::config::USUAL_LISTENER_CONCURRENCY;
use crate::message::{Message, Outcome};
pub(super) use server::{is_meant, serve};

/// A client stops receiving for a second when it holds 1,024.
const MOST_THREADS: usize = 1000;
/// The work that a quick listener holds beyond what it is running.
const LEAD: Duration = Duration::from_millis(30);
/// A receive is answered within this time, since a client's `close` waits for it.
const POLL: Duration = Duration::from_secs(1);
/// A client that has not asked for this long does not take messages now.
const SILENT_AFTER: Duration = Duration::from_secs(4);
/// It has then unsubscribed, if it still asks for other topics.
const UNSUBSCRIBED_AFTER: Duration = Duration::from_secs(10);
/// How long a client that has gone keeps its messages, since its listener may be running them.
const RECONNECT_WAIT: Duration = Duration::from_secs(40);
/// As long as the real proxy waits for a silent client. Node.js answers nothing while a handler blocks.
const GONE_AFTER: Duration = Duration::from_secs(120);
/// Of a client that passes through, and has a heartbeat every 10 s.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(3600);
/// One answer has no more work than this, since Node.js acks none of it before each blocking handler has run.
const ANSWER_WORK: Duration = Duration::from_secs(1);
/// A client that asks again this often cannot read the answer.
const MOST_REPLAYS: usize = 2;
const HANDLE_PREFIX: &str = "mqrun-";
/// After a longer gap between two sweeps, it is mqrun that has stood still.
const LONGEST_GAP: Duration = Duration::from_secs(3);
/// Above those of the other protocol.
const FIRST_JOB: JobId = 1 << 63;

pub(super) struct Grpc {
    pub effects: Effects,
    /// The supervised ones.
    clients: BTreeMap<ClientId, Client>,
    /// The others, each with the time of its last call. That goes on while its telemetry stream is down.
    others: BTreeMap<ClientId, Instant>,
    /// By group, once it has been looked at: which of its members consume by POP.
    pop_members: BTreeMap<String, Option<String>>,
    is_watching: bool,
    /// Begins each receipt handle, so that none is that of an earlier start.
    nonce: String,
    last_job: JobId,
    swept_at: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Effects {
    pub endings: Vec<(JobId, Ending)>,
    pub must_end_program: bool,
    pub has_news: bool,
    pub has_room: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Caller {
    Supervised,
    Other,
    /// It has not told its settings.
    Unknown,
}

struct Client {
    group: String,
    window: Window,
    most: usize,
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
    fn new(group: &str, concurrency: Option<usize>, now: Instant) -> Self {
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

    fn is_pulling(&self, now: Instant) -> bool {
        // One whose cache is full, or whose handler blocks, does not ask.
        let is_busy = || {
            self.settled_at.is_some_and(|at| now < at + POLL) || self.jobs.values().any(|job| job.is_taken)
        };
        !self.is_frozen && (self.topics.keys().any(|topic| self.asks_for(topic, now)) || is_busy())
    }

    /// A new size of its window waits until it has nothing.
    fn places(&self) -> usize {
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

    fn sweep(&mut self, registration: Option<&Registration>, now: Instant, effects: &mut Effects) {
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
}

impl Grpc {
    pub fn new() -> Self {
        Self {
            effects: Effects::default(),
            clients: BTreeMap::new(),
            others: BTreeMap::new(),
            pop_members: BTreeMap::new(),
            is_watching: false,
            nonce: format!("{HANDLE_PREFIX}{}-", uuid::Uuid::new_v4().simple()),
            last_job: FIRST_JOB,
            swept_at: None,
        }
    }

    fn caller(&mut self, id: &str, now: Instant) -> Caller {
        match self.others.get_mut(id) {
            Some(called_at) => {
                *called_at = now;
                Caller::Other
            }
            None if self.clients.contains_key(id) => Caller::Supervised,
            None => Caller::Unknown,
        }
    }

    pub fn pop_members(&self, group: &str) -> Option<&String> {
        self.pop_members.get(group)?.as_ref()
    }

    /// None for a client of the other protocol.
    pub fn credit(&self, client: &ClientId, now: Instant) -> Option<Credit> {
        let client = self.clients.get(client)?;
        // With none, it would be taken for one that has stopped.
        Some(Credit { places: if client.is_pulling(now) { client.places().max(1) } else { 0 }, foreign: 0 })
    }

    pub fn may_have_queued(&self, group: &str) -> bool {
        self.clients
            .values()
            .any(|client| client.group == group && client.window.may_queue(client.jobs.len()))
    }

    /// When each job that is out began, and its message.
    pub fn running<'a>(&'a self, group: &'a str) -> impl Iterator<Item = (Instant, &'a Message)> {
        let jobs = self
            .clients
            .values()
            .filter(move |client| client.group == group)
            .flat_map(|client| client.jobs.values());
        jobs.map(|job| (job.sample.began, &job.message))
    }

    /// As [`super::remoting::Remoting::deliver`].
    pub fn deliver(
        &mut self,
        program: &Program,
        job: &Job,
        may_take: impl Fn(&Registration, usize) -> bool,
        now: Instant,
    ) -> Option<JobId> {
        let [(message, _)] = job.messages[..] else { return None };
        let has_room = |(id, registration): &(&ClientId, &Registration)| {
            self.clients.get(*id).is_some_and(|client| {
                client.jobs.len() < client.places()
                    && !client.is_frozen
                    && client.asks_for(job.topic, now)
                    && may_take(registration, client.jobs.len())
            })
        };
        let members = program.clients.members(job.group).filter(has_room);
        let (id, _) = members.min_by_key(|(id, _)| self.clients[*id].jobs.len())?;
        let client = self.clients.get_mut(id)?;
        let topic = client.topics.get_mut(job.topic)?;

        self.last_job += 1;
        topic.waiting.push_back(self.last_job);
        topic.arrivals.notify_one();
        let depth = client.jobs.len() + 1;
        let was_waiting = depth > 1 || client.settled_at.is_some_and(|at| now < at + LEAD);
        let delivery = Delivery {
            message: message.clone(),
            topic: job.topic.into(),
            keeps_order: job.keeps_order,
            sample: Sample { began: now, depth, was_waiting, overtaken: 0 },
            is_taken: false,
            doubted_at: None,
        };
        client.jobs.insert(self.last_job, delivery);
        Some(self.last_job)
    }

    fn hear(&mut self, id: &str, now: Instant) -> Option<&mut Client> {
        let client = self.clients.get_mut(id)?;
        client.heard_at = now;
        self.effects.has_news |= std::mem::take(&mut client.is_frozen);
        Some(client)
    }

    /// Gives up to `most` messages, each with its receipt handle.
    fn take(&mut self, id: &str, topic: &str, attempt: &str, most: usize) -> Vec<(String, Message)> {
        let Some(client) = self.clients.get_mut(id) else { return Vec::new() };
        let Some(Topic { last_answer: answer, waiting, .. }) = client.topics.get_mut(topic) else {
            return Vec::new();
        };
        answer
            .jobs
            .retain(|job| !attempt.is_empty() && answer.attempt == attempt && client.jobs.contains_key(job));
        answer.replays += 1;
        if answer.jobs.is_empty() {
            let count = most.min(client.window.messages_within(ANSWER_WORK)).min(waiting.len());
            *answer = Answer { attempt: attempt.into(), jobs: waiting.drain(..count).collect(), replays: 0 };
        } else if answer.replays > MOST_REPLAYS {
            for job in answer.jobs.drain(..) {
                client.jobs.remove(&job);
                self.effects
                    .endings
                    .push((job, Ending::Lost("the listener's client cannot read it; it may be too large")));
            }
        }
        let hand_over = |id: &JobId| {
            let job = client.jobs.get_mut(id)?;
            job.is_taken = true;
            job.doubted_at = None;
            Some((format!("{}{id}", self.nonce), job.message.clone()))
        };
        answer.jobs.iter().filter_map(hand_over).collect()
    }

    /// The last answer could not be sent.
    fn take_back(&mut self, id: &str, topic: &str) {
        let Some(client) = self.clients.get_mut(id) else { return };
        for job in client.topics.get_mut(topic).into_iter().flat_map(|topic| topic.last_answer.jobs.drain(..))
        {
            self.effects.endings.extend(client.jobs.remove(&job).map(|_| (job, Ending::Missed)));
        }
    }

    fn doubt_answers(&mut self, id: &str, now: Instant) {
        for job in self.clients.get_mut(id).into_iter().flat_map(|client| client.jobs.values_mut()) {
            job.doubted_at = job.doubted_at.or(job.is_taken.then_some(now));
        }
    }

    /// False unless this client has a message with this handle.
    fn settle(&mut self, id: &str, handle: &str, outcome: Outcome, now: Instant) -> bool {
        let Some(job_id) = handle.strip_prefix(&self.nonce).and_then(|number| number.parse().ok()) else {
            return false;
        };
        self.hear(id, now);
        let Some(client) = self.clients.get_mut(id) else { return false };
        let Some(mut job) =
            client.jobs.extract_if(job_id..=job_id, |_, job| job.is_taken).next().map(|(_, job)| job)
        else {
            return false;
        };
        if client.window.is_measuring() {
            job.sample.overtaken = client.jobs.range(..job_id).filter(|(_, job)| job.is_taken).count();
        }
        let places = client.places();
        client.settled_at = Some(now);
        client.window.note_end(&job.sample, Bounds { most: client.most, lead: LEAD, interval: None }, now);
        client.change_window(now, &mut self.effects);
        self.effects.has_news |= client.places() != places;
        self.effects.has_room = true;
        self.effects.endings.push((job_id, Ending::Outcomes(vec![outcome])));
        true
    }

    pub fn end_program(&mut self) {
        self.others.clear();
        for client in std::mem::take(&mut self.clients).values_mut() {
            client.end_jobs(|_| true, "the listener's program ended", &mut self.effects);
        }
    }

    /// To be followed by a review of the program.
    pub fn sweep(&mut self, program: &mut Program, now: Instant) {
        let has_stood_still = self.swept_at.replace(now).is_some_and(|last| last + LONGEST_GAP < now);
        for (id, client) in &mut self.clients {
            if has_stood_still {
                client.heard_at = now;
                for topic in client.topics.values_mut() {
                    topic.polled_at = topic.polled_at.map(|_| now);
                }
            }
            client.most = program.concurrency(&client.group).unwrap_or(MOST_THREADS).min(MOST_THREADS);
            client.sweep(program.clients.get(id, &client.group), now, &mut self.effects);

            let asked_at = client.topics.values().filter_map(|topic| topic.polled_at).max();
            let is_dropped = |name: &String, topic: &mut Topic| {
                topic.polled_at.zip(asked_at).is_some_and(|(own, last)| own + UNSUBSCRIBED_AFTER <= last)
                    && client.jobs.values().all(|job| job.topic != *name)
            };
            for (name, _) in client.topics.extract_if(.., is_dropped) {
                if let Some(registration) = program.clients.get_mut(id, &client.group) {
                    registration.subscription.topics.remove(&name);
                }
            }
        }
        self.clients
            .retain(|id, client| !client.jobs.is_empty() || program.clients.get(id, &client.group).is_some());
        self.others.retain(|_, called_at| now < *called_at + FORGOTTEN_AFTER);
        self.pop_members.retain(|group, _| program.is_admitted(group));
    }
}
