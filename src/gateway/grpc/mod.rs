//! The gRPC protocol of RocketMQ 5's clients.
//!
//! A push consumer is given one queue of the gateway's, and each of its receives is answered with the jobs that wait for it.
//! It is told that its group is not FIFO, so that the dispatcher keeps the order and has the retries. Every other client's
//! calls go on to the real proxy.
//!
//! [`Grpc`] and its `client`s are state machines. `server` speaks HTTP/2, `calls` answers, `proxy` passes on, and `watch` looks for POP.

mod calls;
mod client;
mod convert;
mod messages;
mod proxy;
mod server;
mod session;
mod watch;
mod wire;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::clients::{ClientId, Registration};
use super::listener::Job;
use super::program::Program;
use super::remoting::Credit;
use super::{Ending, JobId};
use crate::message::{Message, Outcome};
use client::Client;
pub(super) use server::{is_meant, serve};

/// A client stops receiving for a second when it holds 1,024.
const MOST_THREADS: usize = 1000;
/// A receive is answered within this time, since a client's `close` waits for it.
const POLL: Duration = Duration::from_secs(1);
/// Of a client that passes through, and has a heartbeat every 10 s.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(3600);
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
        self.clients.values().any(|client| client.group == group && client.may_have_queued())
    }

    /// When each job that is out began, and its message.
    pub fn running<'a>(&'a self, group: &'a str) -> impl Iterator<Item = (Instant, &'a Message)> {
        self.clients.values().filter(move |client| client.group == group).flat_map(Client::running)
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
            let client = self.clients.get(*id);
            client.is_some_and(|client| {
                client.has_room(job.topic, now) && may_take(registration, client.load())
            })
        };
        let members = program.clients.members(job.group).filter(has_room);
        let (id, _) = members.min_by_key(|(id, _)| self.clients[*id].load())?;
        self.last_job += 1;
        self.clients.get_mut(id)?.offer(self.last_job, job, message, now);
        Some(self.last_job)
    }

    fn hear(&mut self, id: &str, now: Instant) {
        if let Some(client) = self.clients.get_mut(id) {
            client.hear(now, &mut self.effects);
        }
    }

    /// Gives up to `most` messages, each with its receipt handle.
    fn take(&mut self, id: &str, topic: &str, attempt: &str, most: usize) -> Vec<(String, Message)> {
        let Some(client) = self.clients.get_mut(id) else { return Vec::new() };
        let taken = client.take(topic, attempt, most, &mut self.effects);
        taken.into_iter().map(|(job, message)| (format!("{}{job}", self.nonce), message)).collect()
    }

    /// The last answer could not be sent.
    fn take_back(&mut self, id: &str, topic: &str) {
        if let Some(client) = self.clients.get_mut(id) {
            client.take_back(topic, &mut self.effects);
        }
    }

    /// False unless this client has a message with this handle.
    fn settle(&mut self, id: &str, handle: &str, outcome: Outcome, now: Instant) -> bool {
        let job = handle.strip_prefix(&self.nonce).and_then(|number| number.parse().ok());
        let known = self.clients.get_mut(id).zip(job);
        known.is_some_and(|(client, job)| client.settle(job, outcome, now, &mut self.effects))
    }

    pub fn end_program(&mut self) {
        self.others.clear();
        for client in std::mem::take(&mut self.clients).values_mut() {
            client.end_program(&mut self.effects);
        }
    }

    /// To be followed by a review of the program.
    pub fn sweep(&mut self, program: &mut Program, now: Instant) {
        let has_stood_still = self.swept_at.replace(now).is_some_and(|last| last + LONGEST_GAP < now);
        for (id, client) in &mut self.clients {
            if has_stood_still {
                client.excuse_silence(now);
            }
            client.most = program.concurrency(&client.group).unwrap_or(MOST_THREADS).min(MOST_THREADS);
            client.sweep(program.clients.get(id, &client.group), now, &mut self.effects);
            for name in client.drop_unsubscribed() {
                if let Some(registration) = program.clients.get_mut(id, &client.group) {
                    registration.subscription.topics.remove(&name);
                }
            }
        }
        self.clients
            .retain(|id, client| client.load() > 0 || program.clients.get(id, &client.group).is_some());
        self.others.retain(|_, called_at| now < *called_at + FORGOTTEN_AFTER);
        self.pop_members.retain(|group, _| program.is_admitted(group));
    }
}
