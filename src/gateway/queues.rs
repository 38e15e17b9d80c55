//! The virtual queues. Each has at most one delivery out, so nothing waits inside a client, and the offset that
//! the client commits says how that delivery ended. The time goes in, and no I/O happens here.
//!
//! No offset is ever used twice. A pull names no client, so a queue is known by the offset that it is pulled from.

mod delivery;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant, SystemTime};

use super::clients::ClientId;
use super::pace::FirstLook;
use super::peer::{Peer, Reply};
use crate::broker::rocketmq::wire::{Command, status};
use crate::config::MAX_BATCH;
use crate::error::{Error, Result};
pub(super) use delivery::{Delivery, Ending, SendBack};

const MAX_QUEUES: usize = 1 << 16;
/// Far above the clock's, and far enough below the largest to count on from.
const MAX_OFFSET: i64 = 1 << 60;
/// An idle queue with no pull for this long is not being pulled.
const IDLE_SILENCE: Duration = Duration::from_secs(5);
/// When its connection closes, the Go client waits 30 s for its pull and then 3 s more.
const RECONNECT_WAIT: Duration = Duration::from_secs(40);
/// A client that shuts down does not wait for its listeners. Its program usually ends within this time.
const SHUTDOWN_WAIT: Duration = Duration::from_secs(3);
const MOST_SENT_BACK: usize = 1 << 14;
const FOREIGN_HOLD: Duration = Duration::from_millis(100);

pub(super) struct Queues {
    all: BTreeMap<i64, Queue>,
    /// When to answer each pull that is held.
    due: BTreeSet<(Instant, i64)>,
    /// When the caller of [`Self::answer_due_pulls`] will call again.
    planned: Option<Instant>,
    next_offset: i64,
    /// These two are by subscription. A free queue is idle, and has a pull to answer.
    free: Vec<BTreeSet<i64>>,
    first_looks: Vec<FirstLook>,
    /// How many deliveries each client has of each subscription.
    running: BTreeMap<(usize, ClientId), usize>,
    /// The latest offsets that were sent back. A client does so at its `consumeTimeout`, and again if the listener then fails.
    sent_back: BTreeSet<i64>,
}

pub(super) struct Queue {
    pub subscription: usize,
    pub number: usize,
    pub client: Option<ClientId>,
    pub work: Work,
    /// Of its last pull.
    peer: Peer,
    pulled_at: Instant,
    held: Option<(Instant, Reply)>,
    /// Set once its client has shut down.
    ends_at: Option<Instant>,
}

pub(super) enum Work {
    Idle,
    Delivery(Delivery),
    /// It may be running a message of which nothing is known, as after a restart of mqrun.
    Foreign,
}

pub(super) struct Pull {
    pub subscription: usize,
    pub number: usize,
    pub offset: i64,
    pub commit: i64,
    /// The longest that the client waits.
    pub hold: Duration,
    pub client: Option<ClientId>,
    pub reply: Reply,
}

pub(super) struct Pulled {
    pub client: Option<ClientId>,
    /// What the listener can take has changed.
    pub is_news: bool,
    /// It must be answered before the time that [`Queues::answer_due_pulls`] gave.
    pub is_sooner: bool,
    pub is_free: bool,
}

fn response(code: i32, next: i64) -> Command {
    let response = Command::new(code).with("suggestWhichBrokerId", 0).with("nextBeginOffset", next);
    response.with("minOffset", 0).with("maxOffset", next)
}

impl Queue {
    pub fn is_pulling(&self, now: Instant) -> bool {
        let is_silent =
            matches!(self.work, Work::Idle) && self.held.is_none() && self.pulled_at + IDLE_SILENCE < now;
        self.peer.is_connected() && self.ends_at.is_none() && !is_silent
    }
}

impl Queues {
    pub fn new(subscriptions: usize) -> Self {
        Self {
            all: BTreeMap::new(),
            due: BTreeSet::new(),
            planned: None,
            // A program can outlive mqrun, with the offsets that it was given.
            next_offset: SystemTime::UNIX_EPOCH.elapsed().map_or(1, |since| since.as_micros() as i64),
            free: vec![BTreeSet::new(); subscriptions],
            first_looks: vec![FirstLook::default(); subscriptions],
            running: BTreeMap::new(),
            sent_back: BTreeSet::new(),
        }
    }

    pub fn of(&self, subscription: usize) -> impl Iterator<Item = &Queue> {
        self.all.values().filter(move |queue| queue.subscription == subscription)
    }

    pub fn running(&self, subscription: usize, client: &ClientId) -> usize {
        self.running.get(&(subscription, client.clone())).copied().unwrap_or(0)
    }

    /// Where a client is to begin a queue.
    pub fn fresh_offset(&mut self) -> i64 {
        self.next_offset += 1;
        self.next_offset - 1
    }

    pub fn identify(&mut self, connection: u64, client: &ClientId) {
        for queue in self.all.values_mut().filter(|queue| queue.peer.id == connection) {
            queue.client.get_or_insert_with(|| client.clone());
        }
    }

    pub fn pull(&mut self, pull: Pull, now: Instant) -> Result<Pulled> {
        let is_known = self
            .all
            .get(&pull.offset)
            .is_some_and(|queue| (queue.subscription, queue.number) == (pull.subscription, pull.number));
        if !is_known {
            self.adopt(&pull, now)?;
        }
        // The client has given the last one up.
        drop(self.take_pull(pull.offset));
        let queue = self.all.get_mut(&pull.offset).expect("it is known or adopted");
        let mut is_news = !is_known || !queue.is_pulling(now);
        queue.client = queue.client.take().or(pull.client);
        queue.peer = pull.reply.peer.clone();
        queue.pulled_at = now;
        if matches!(queue.work, Work::Foreign) && pull.commit >= pull.offset {
            queue.work = Work::Idle;
            is_news = true;
        }
        self.read_commit(pull.offset, pull.commit, now);

        let queue = self.all.get_mut(&pull.offset).expect("it is known or adopted");
        let (client, is_free) = (queue.client.clone(), matches!(queue.work, Work::Idle));
        let hold = match &mut queue.work {
            Work::Idle => pull.hold,
            Work::Delivery(delivery) => delivery.next_hold(now),
            Work::Foreign => FOREIGN_HOLD,
        };
        if hold.is_zero() {
            pull.reply.send(response(status::NOTHING_NEW, pull.offset));
            return Ok(Pulled { client, is_news, is_sooner: false, is_free: false });
        }
        queue.held = Some((now + hold, pull.reply));
        self.due.insert((now + hold, pull.offset));
        if is_free {
            self.free[pull.subscription].insert(pull.offset);
        }
        let is_sooner = self.planned.is_none_or(|planned| now + hold < planned);
        if is_sooner {
            self.planned = Some(now + hold);
        }
        Ok(Pulled { client, is_news, is_sooner, is_free })
    }

    /// For a pull from an offset that no queue has.
    fn adopt(&mut self, pull: &Pull, now: Instant) -> Result<()> {
        if !(0..MAX_OFFSET).contains(&pull.offset)
            || pull.commit >= MAX_OFFSET
            || self.all.contains_key(&pull.offset)
        {
            return Err(Error::failed("it pulls from an offset that the gateway did not give it"));
        }
        if self.all.len() >= MAX_QUEUES {
            return Err(Error::failed(format!("the gateway is at its limit of {MAX_QUEUES} virtual queues")));
        }
        let mut client = pull.client.clone();
        let is_same = |queue: &Queue| (queue.subscription, queue.number) == (pull.subscription, pull.number);
        let same: Vec<i64> =
            self.all.iter().filter(|(_, queue)| is_same(queue)).map(|(offset, _)| *offset).collect();
        for offset in same {
            let queue = &self.all[&offset];
            if matches!(&queue.work, Work::Delivery(delivery) if delivery.pulled_from == pull.offset) {
                // It asks again for what it was sent, and so has not got that.
                client = client.or(queue.client.clone());
                self.remove(offset, Ending::Missed);
            } else if queue.peer.id == pull.reply.peer.id || (client.is_some() && queue.client == client) {
                self.remove(offset, Ending::Lost("the listener's client dropped its queue"));
            }
        }
        // In case the clock was set back since the client got its offsets.
        self.next_offset = self.next_offset.max(pull.offset.max(pull.commit) + delivery::span(MAX_BATCH));
        let queue = Queue {
            subscription: pull.subscription,
            number: pull.number,
            client,
            work: Work::Foreign,
            peer: pull.reply.peer.clone(),
            pulled_at: now,
            held: None,
            ends_at: None,
        };
        self.all.insert(pull.offset, queue);
        Ok(())
    }

    fn take_pull(&mut self, offset: i64) -> Option<Reply> {
        let queue = self.all.get_mut(&offset)?;
        let (due, reply) = queue.held.take()?;
        self.due.remove(&(due, offset));
        self.free[queue.subscription].remove(&offset);
        Some(reply)
    }

    pub fn answer_overdue(&mut self, now: Instant) {
        while let Some((_, offset)) = self.due.first().copied().filter(|(due, _)| *due <= now) {
            self.take_pull(offset).expect("each time has a pull").send(response(status::NOTHING_NEW, offset));
        }
    }

    /// Gives the time of the next call, which is no later than `latest`.
    pub fn answer_due_pulls(&mut self, now: Instant, latest: Instant) -> Instant {
        self.answer_overdue(now);
        *self.planned.insert(self.due.first().map_or(latest, |(due, _)| latest.min(*due)))
    }

    /// A free queue of a client that `may_take` accepts.
    pub fn find_free(
        &self,
        subscription: usize,
        may_take: impl Fn(&ClientId) -> bool,
    ) -> Option<(i64, &Queue)> {
        let mut free = self.free[subscription].iter().map(|offset| (*offset, &self.all[offset]));
        free.find(|(_, queue)| {
            queue.peer.is_connected()
                && queue.ends_at.is_none()
                && queue.client.as_ref().is_some_and(&may_take)
        })
    }

    /// Answers a free queue's pull. `encode` gets the offset of each message, and gives the answer's body.
    pub fn deliver(&mut self, free: i64, mut delivery: Delivery, encode: impl FnOnce(&[i64]) -> Vec<u8>) {
        let (Some(reply), Some(mut queue)) = (self.take_pull(free), self.all.remove(&free)) else { return };
        let start = self.next_offset;
        let offsets = delivery.begin(free, start, self.first_looks[queue.subscription]);
        self.next_offset += delivery::span(offsets.len());
        reply.send(response(status::SUCCESS, start).with_body(encode(&offsets)));
        if let Some(client) = &queue.client {
            *self.running.entry((queue.subscription, client.clone())).or_default() += 1;
        }
        queue.work = Work::Delivery(delivery);
        self.all.insert(start, queue);
    }

    /// For a commit that comes by itself, as every 5 s and in a shutdown.
    pub fn commit(&mut self, subscription: usize, number: usize, commit: i64, now: Instant) {
        let Some((offset, queue)) = self.all.range(..commit).next_back() else { return };
        // Another client has a queue of the same number, and its last delivery may be gone.
        let is_own = matches!(&queue.work, Work::Delivery(own) if commit - offset < delivery::span(own.messages.len()));
        if is_own && (queue.subscription, queue.number) == (subscription, number) {
            self.read_commit(*offset, commit, now);
        }
    }

    fn read_commit(&mut self, offset: i64, commit: i64, now: Instant) {
        let Some(Queue { work: Work::Delivery(delivery), subscription, .. }) = self.all.get_mut(&offset)
        else {
            return;
        };
        if let Some(outcomes) = delivery.read_commit(commit, now) {
            self.first_looks[*subscription] = delivery.next_first_look();
            self.end_work(offset, Ending::Outcomes(outcomes));
        }
    }

    fn end_work(&mut self, offset: i64, ending: Ending) {
        let Some(queue) = self.all.get_mut(&offset) else { return };
        let Work::Delivery(delivery) = std::mem::replace(&mut queue.work, Work::Idle) else { return };
        delivery.end(ending);
        let Some(key) = queue.client.clone().map(|client| (queue.subscription, client)) else { return };
        match self.running.get_mut(&key) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.running.remove(&key)),
        }
    }

    fn remove(&mut self, offset: i64, ending: Ending) {
        self.end_work(offset, ending);
        drop(self.take_pull(offset));
        self.all.remove(&offset);
    }

    fn remove_all(&mut self, is_meant: impl Fn(&Queue) -> bool, why: &'static str) {
        let offsets: Vec<i64> =
            self.all.iter().filter(|(_, queue)| is_meant(queue)).map(|(at, _)| *at).collect();
        offsets.into_iter().for_each(|offset| self.remove(offset, Ending::Lost(why)));
    }

    /// Says whether the client may forget the message with this offset.
    pub fn send_back(&mut self, offset: i64, is_of_group: impl Fn(usize) -> bool, how: SendBack) -> bool {
        let mut near = self.all.range_mut(offset.saturating_sub(delivery::span(MAX_BATCH))..offset).rev();
        let is_known = near.any(|(_, queue)| match &mut queue.work {
            _ if !is_of_group(queue.subscription) => false,
            Work::Delivery(delivery) => delivery.send_back(offset, how),
            // Nobody waits for its commit, and the message that it had will be delivered again.
            Work::Foreign => true,
            Work::Idle => false,
        });
        if is_known && self.sent_back.insert(offset) && self.sent_back.len() > MOST_SENT_BACK {
            self.sent_back.pop_first();
        }
        is_known || self.sent_back.contains(&offset)
    }

    pub fn note_shutdown(&mut self, client: &str, is_of_group: impl Fn(usize) -> bool, now: Instant) {
        for queue in self.all.values_mut() {
            if is_of_group(queue.subscription) && queue.client.as_deref() == Some(client) {
                queue.ends_at = Some(now + SHUTDOWN_WAIT);
            }
        }
    }

    pub fn end_program(&mut self, subscription: usize) {
        self.remove_all(|queue| queue.subscription == subscription, "the listener's program ended");
    }

    pub fn sweep(&mut self, now: Instant) {
        self.remove_all(|queue| queue.ends_at.is_some_and(|at| at <= now), "the listener's client shut down");
        let is_gone = |queue: &Queue| !queue.peer.is_connected() && queue.pulled_at + RECONNECT_WAIT <= now;
        self.remove_all(is_gone, "the listener's connection closed, and it did not come back");
    }
}
