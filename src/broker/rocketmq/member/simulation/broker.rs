//! A broker as far as a member can tell: logs, advisory locks, unfenced offsets and a member list.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use super::super::call::{Entry, QueueId, Reply, Share};
use super::super::claim::LOCK_LIFE;
use crate::message::{Content, Message};

pub(super) const TOPICS: [&str; 2] = ["orders", "%RETRY%stock"];

/// One copy of a message.
#[derive(Clone, Copy)]
pub(super) struct Stored {
    pub id: u64,
    pub position: i64,
    pub attempt: u32,
}

#[derive(Default)]
pub(super) struct Queue {
    pub log: Vec<Stored>,
    pub offset: Option<i64>,
    /// The offset that would survive a crash.
    flushed: Option<i64>,
    lock: Option<(String, Instant)>,
}

pub(super) struct Broker {
    pub name: Arc<str>,
    pub address: Arc<str>,
    pub is_up: bool,
    /// Counts restarts, each of which ends all connections.
    pub life: u64,
    pub members: BTreeSet<String>,
    pub queues: BTreeMap<QueueId, Queue>,
}

impl Broker {
    pub fn new(number: usize, queues: usize) -> Self {
        let name: Arc<str> = number.to_string().into();
        let (members, address) = (BTreeSet::new(), name.clone());
        let mut broker = Self { name, address, is_up: true, life: 0, members, queues: BTreeMap::new() };
        (0..queues).for_each(|_| broker.add_queue(TOPICS[0]));
        broker.add_queue(TOPICS[1]);
        broker
    }

    pub fn id(&self, topic: &str, number: i32) -> QueueId {
        QueueId { topic: topic.into(), broker: self.name.clone(), number }
    }

    pub fn add_queue(&mut self, topic: &str) {
        self.queues.insert(self.id(topic, self.share(topic).readable), Queue::default());
    }

    pub fn share(&self, topic: &str) -> Share {
        let count = self.queues.keys().filter(|id| &*id.topic == topic).count() as i32;
        Share {
            broker: self.name.clone(),
            address: Some(self.address.clone()),
            readable: count,
            writable: count,
        }
    }

    pub fn queue(&mut self, id: &QueueId) -> &mut Queue {
        self.queues.get_mut(id).expect("a queue from the route")
    }

    pub fn lock(&mut self, id: &QueueId, member: &str, now: Instant) -> bool {
        let lock = &mut self.queue(id).lock;
        let is_granted = lock.as_ref().is_none_or(|(holder, at)| holder == member || now > *at + LOCK_LIFE);
        if is_granted {
            *lock = Some((member.into(), now));
        }
        is_granted
    }

    pub fn unlock(&mut self, id: &QueueId, member: &str) {
        self.queue(id).lock.take_if(|(holder, _)| holder == member);
    }

    pub fn pull(&mut self, id: &QueueId, offset: i64, most: usize) -> Reply {
        let log = &self.queue(id).log;
        let end = log.len() as i64;
        if offset > end {
            return Reply::Outside(end);
        }
        let entry = |(offset, copy): (i64, &Stored)| {
            let content =
                Content::new(copy.id.to_string(), TOPICS[0].into(), "x".into(), SystemTime::UNIX_EPOCH);
            Entry {
                offset,
                position: copy.position,
                stored_at: 0,
                replay_of: None,
                message: Message::new(content, copy.attempt),
            }
        };
        let entries: Vec<Entry> =
            (offset..).zip(&log[offset as usize..]).take(most.min(5)).map(entry).collect();
        Reply::Pulled { next: offset + entries.len() as i64, entries, end }
    }

    pub fn flush(&mut self) {
        self.queues.values_mut().for_each(|queue| queue.flushed = queue.offset);
    }

    pub fn crash(&mut self) {
        (self.is_up, self.life) = (false, self.life + 1);
        self.members.clear();
        self.queues.values_mut().for_each(|queue| (queue.offset, queue.lock) = (queue.flushed, None));
    }

    /// A replica takes over that lacks each queue's last messages. Returns their ids.
    pub fn fail_over(&mut self, lacking: usize) -> Vec<u64> {
        self.address = format!("{}+", self.address).into();
        let mut lost = Vec::new();
        for (_, queue) in self.queues.iter_mut().filter(|(id, _)| &*id.topic == TOPICS[0]) {
            let kept = queue.log.len().saturating_sub(lacking);
            lost.extend(queue.log.drain(kept..).map(|copy| copy.id));
            queue.offset = queue.offset.map(|offset| offset.min(kept as i64));
            queue.flushed = queue.offset;
        }
        lost
    }
}
