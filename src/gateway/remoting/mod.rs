//! The remoting protocol, which Apache's Java and Go clients speak.
//!
//! Every listener also subscribes to `%RETRY%group`, and the gateway answers that route with virtual queues on a broker
//! of its own. All the group's messages go out through those. Real topics keep their routes, and a supervised client is
//! told that other members have their queues.
//!
//! [`Remoting`] is a state machine: requests and the time go in, and [`Effects`] come out. The I/O is in `connection`,
//! `ports`, `route`, `send_back` and `stand_in`.

mod abandoned;
mod access;
mod connection;
mod delivery;
mod doubts;
mod frozen;
mod heartbeats;
mod pace;
mod ports;
mod queues;
mod requests;
mod route;
mod send_back;
#[cfg(test)]
mod simulation;
mod stand_in;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddrV4;
use std::time::{Duration, Instant};

use super::clients::{ClientId, ConnectionId, Registration};
use super::listener::Job;
use super::program::Program;
use super::{Ending, JobId};
use crate::broker::rocketmq::wire::{Command, Position};
use crate::message::Message;
pub(super) use connection::SPEAKS_TLS;
use delivery::Delivery;
pub(super) use ports::{Ports, Sockets};
use queues::{Queues, Work};

/// Holds a message's handle, by which a copy that an orderly client sends to the retry topic is recognised.
const DELIVERY_PROPERTY: &str = "__MQRUN_DELIVERY";

pub(super) struct Remoting {
    pub effects: Effects,
    address: SocketAddrV4,
    /// By group.
    queues: BTreeMap<String, Queues>,
    /// How many virtual queues each group is shown. It never falls, since a client forgets what it is running when a
    /// queue goes.
    queue_counts: BTreeMap<String, usize>,
    /// The most queues that any real topic has had.
    most_real_queues: usize,
    /// Requests for a client's settings, by their number.
    questions: BTreeMap<i32, heartbeats::Question>,
    /// The groups that a real broker has heard of on each connection, with their client.
    announced: BTreeMap<(ConnectionId, String), ClientId>,
    /// Answers to pulls on real queues, in the order in which they are due.
    delayed: VecDeque<(Instant, Reply, Command)>,
    /// When something last came on each connection to the gateway's own port.
    heard_at: BTreeMap<ConnectionId, Instant>,
    /// When frozen clients were last looked for.
    looked_at: Option<Instant>,
    inquiries: BTreeMap<ConnectionId, abandoned::Inquiry>,
    /// Clients that are to drop a group's virtual queues at their next rebalance.
    dropping: BTreeSet<(ConnectionId, String)>,
    last_job: JobId,
}

#[derive(Default)]
pub(super) struct Effects {
    pub sends: Vec<(ConnectionId, Outgoing)>,
    pub endings: Vec<(JobId, Ending)>,
    /// By group, acked messages that must run again, each with its handle.
    pub doubted: Vec<(String, Vec<(i64, Message)>)>,
    /// The program is frozen, and has a message that nothing may overtake.
    pub must_end_program: bool,
    /// What a listener can take has changed.
    pub has_news: bool,
    /// A client has room for a job.
    pub has_room: bool,
    /// [`Remoting::answer_due`] must be called by then.
    pub wake_at: Option<Instant>,
}

pub(super) enum Outgoing {
    ToProgram(Command),
    /// To the real broker behind the connection.
    ToBroker(Command),
}

/// Where the answer to a request goes.
#[derive(Clone, Copy)]
struct Reply {
    connection: ConnectionId,
    /// None if it wants no answer.
    opaque: Option<i32>,
}

/// The places of one client that ask for work or have some.
#[derive(Default)]
pub(super) struct Credit {
    pub places: usize,
    /// Further ones, which may be running a message of which nothing is known.
    pub foreign: usize,
}

impl Effects {
    fn send(&mut self, connection: ConnectionId, command: Command) {
        self.sends.push((connection, Outgoing::ToProgram(command.sent_by_server())));
    }

    fn answer(&mut self, reply: Reply, response: Command) {
        if let Some(opaque) = reply.opaque {
            self.send(reply.connection, response.responding_to(opaque));
        }
    }

    fn wake_by(&mut self, time: Instant) {
        self.wake_at = Some(self.wake_at.map_or(time, |planned| planned.min(time)));
    }
}

impl Reply {
    fn to(request: &Command, connection: ConnectionId) -> Self {
        Self { connection, opaque: (!request.is_oneway()).then(|| request.opaque()) }
    }
}

impl Remoting {
    pub fn new(address: SocketAddrV4) -> Self {
        Self {
            effects: Effects::default(),
            address,
            queues: BTreeMap::new(),
            queue_counts: BTreeMap::new(),
            most_real_queues: 0,
            questions: BTreeMap::new(),
            announced: BTreeMap::new(),
            delayed: VecDeque::new(),
            heard_at: BTreeMap::new(),
            looked_at: None,
            inquiries: BTreeMap::new(),
            dropping: BTreeSet::new(),
            last_job: 0,
        }
    }

    pub fn credit(&self, group: &str, client: &ClientId, now: Instant) -> Credit {
        let mut credit = Credit::default();
        let all = self.queues.get(group).into_iter().flat_map(Queues::iter);
        for queue in all.filter(|queue| queue.client.as_ref() == Some(client) && queue.is_pulling(now)) {
            match queue.work {
                Work::Foreign => credit.foreign += 1,
                Work::Idle | Work::Delivery(_) => credit.places += 1,
            }
        }
        credit
    }

    /// When each job that is out began, and its first message.
    pub fn running(&self, group: &str) -> impl Iterator<Item = (Instant, &Message)> + use<'_> {
        let deliveries =
            self.queues.get(group).into_iter().flat_map(Queues::iter).filter_map(queues::Queue::delivery);
        deliveries.map(|delivery| (delivery.began, &delivery.messages[0]))
    }

    /// Believes a group's acks that are at least this old. Gives the time at which the rest will be.
    pub fn believe(&mut self, group: &str, age: Duration, now: Instant) -> Option<Instant> {
        self.queues.get_mut(group)?.doubts.believe(age, now)
    }

    /// `may_take` gets a client that has a free place, and how many jobs it has. None if it accepts none.
    pub fn deliver(
        &mut self,
        program: &Program,
        job: &Job,
        may_take: impl Fn(&Registration, usize) -> bool,
        now: Instant,
    ) -> Option<JobId> {
        let queues = self.queues.get_mut(job.group)?;
        let client = |id: &ClientId| program.clients.get(id, job.group);
        let is_paused = |connection| self.inquiries.get(&connection).is_some_and(abandoned::Inquiry::pauses);
        let (free, queue) = queues.find_free(|id, on| {
            !is_paused(on) && client(id).is_some_and(|one| may_take(one, queues.running(id)))
        })?;
        let position = Position {
            host: self.address,
            topic: job.topic,
            queue: queue.number as i32,
            offset: 0,
            in_log: 0,
        };

        self.last_job += 1;
        let delivery = Delivery::new(self.last_job, job, client(queue.client.as_ref()?)?, now);
        queues.deliver(
            free,
            delivery,
            |offsets, delivery| encode(job, &position, offsets, delivery),
            &mut self.effects,
        );
        Some(self.last_job)
    }

    fn connect(&mut self, program: &mut Program, connection: ConnectionId, now: Instant) {
        program.clients.connect(connection);
        program.note_connection(now);
    }

    fn disconnect(&mut self, program: &mut Program, connection: ConnectionId, now: Instant) {
        program.clients.disconnect(connection, now);
        for queues in self.queues.values_mut() {
            queues.disconnect(connection);
        }
        self.questions.retain(|_, question| question.connection != connection);
        self.announced.retain(|(on, _), _| *on != connection);
        self.dropping.retain(|(on, _)| *on != connection);
        self.heard_at.remove(&connection);
        self.inquiries.remove(&connection);
        self.effects.has_news = true;
    }

    pub fn end_program(&mut self, program: &mut Program, now: Instant) {
        for queues in self.queues.values_mut() {
            queues.end_program(now, &mut self.effects);
        }
        program.end(now);
        self.review(program, now);
    }

    pub fn sweep(&mut self, program: &mut Program, now: Instant) {
        for queues in self.queues.values_mut() {
            queues.sweep(now, &mut self.effects);
        }
        self.look_for_frozen(now);
        self.look_for_abandoned(now);
        self.review(program, now);
        self.queues.retain(|group, queues| queues.iter().next().is_some() || program.is_admitted(group));
        self.queue_counts.retain(|group, _| program.is_admitted(group));
    }

    /// Gives the time at which the next answer is due.
    pub fn answer_due(&mut self, program: &Program, now: Instant) -> Option<Instant> {
        while let Some((_, reply, response)) = self.delayed.pop_front_if(|(due, ..)| *due <= now) {
            self.effects.answer(reply, response);
        }
        let of_inquiries = self.pursue_inquiries(now);
        let of_questions = self.give_up_questions(program, now).into_iter().chain(of_inquiries);
        let of_pulls =
            self.queues.values_mut().filter_map(|queues| queues.answer_due(now, &mut self.effects));
        of_pulls.chain(of_questions).chain(self.delayed.front().map(|(due, ..)| *due)).min()
    }
}

/// Each frame names the message's own topic, and that is the one that the listener sees.
fn encode(job: &Job, position: &Position, offsets: &[i64], delivery: &Delivery) -> Vec<u8> {
    let mut body = Vec::with_capacity(job.messages.iter().map(|(_, stored)| stored.frame.len() + 128).sum());
    for (((message, stored), &offset), &in_log) in job.messages.iter().zip(offsets).zip(&delivery.handles) {
        let mark = delivery.is_orderly.then(|| in_log.to_string());
        // Without one, the client would make an id from the virtual position.
        let id =
            (!stored.properties().any(|(name, _)| name == "UNIQ_KEY")).then(|| ("UNIQ_KEY", message.id()));
        let more: Vec<_> =
            id.into_iter().chain(mark.as_deref().map(|mark| (DELIVERY_PROPERTY, mark))).collect();
        let retries = message.attempt().saturating_sub(1).min(i32::MAX as u32) as i32;
        stored.write_at(&Position { offset, in_log, ..*position }, retries, &more, &mut body);
    }
    body
}
