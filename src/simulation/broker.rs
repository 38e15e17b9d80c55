//! A broker as far as a member can tell: logs, advisory locks, unfenced offsets and a member list.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Instant, SystemTime};

use super::rolls::Release;
use crate::broker::rocketmq::member::call::{Answer, Entry, Fault, QueueId, Reply, Share};
use crate::broker::rocketmq::member::claim::LOCK_LIFE;
use crate::broker::rocketmq::records::{NotePlace, Table};
use crate::message::{Content, Message};
use crate::sync::lock;

/// Only rolls have the last.
pub(super) const TOPICS: [&str; 3] = ["orders", "%RETRY%stock", "refunds"];

/// One copy of a message.
#[derive(Clone, Copy)]
pub(super) struct Stored {
    pub id: u64,
    pub position: i64,
    pub attempt: u32,
}

/// None for a message without a key.
pub(super) fn key_of(id: u64) -> Option<u64> {
    Some(id % 13).filter(|key| *key > 0)
}

pub(super) fn tag_of(id: u64) -> &'static str {
    ["a", "b", "c"][id as usize % 3]
}

/// In a roll.
pub(super) fn topic_of(id: u64) -> &'static str {
    if id % 4 == 3 { TOPICS[2] } else { TOPICS[0] }
}

pub(super) fn user_of(id: u64) -> u64 {
    id % 3
}

/// A queue's group records, reached over a connection that breaks after some writes.
pub(super) struct Records<'a> {
    values: Mutex<&'a mut BTreeMap<i32, i64>>,
    writes_left: AtomicUsize,
}

impl Table for Records<'_> {
    async fn get(&self, number: i32) -> Answer<i64> {
        Ok(lock(&self.values).get(&number).copied().unwrap_or(0))
    }

    async fn set(&self, number: i32, value: i64) -> Answer<()> {
        assert!(value >= 0, "a broker takes a negative offset for a missing one");
        let left = self.writes_left.load(Relaxed).checked_sub(1).ok_or_else(|| Fault::lost("torn"))?;
        self.writes_left.store(left, Relaxed);
        lock(&self.values).insert(number, value);
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Queue {
    records: BTreeMap<i32, i64>,
    flushed_records: BTreeMap<i32, i64>,
    /// Whether the last to set its offset was an operator.
    pub was_reset: bool,
    pub log: Vec<Stored>,
    pub offset: Option<i64>,
    /// The offset that would survive a crash.
    flushed: Option<i64>,
}

impl Queue {
    pub fn notes(&mut self, now: i64, writes: usize) -> NotePlace<Records<'_>> {
        let table = Records { values: Mutex::new(&mut self.records), writes_left: writes.into() };
        NotePlace { table, queue: 0, scope: String::new(), now }
    }
}

pub(super) struct Broker {
    pub name: Arc<str>,
    pub address: Arc<str>,
    pub is_up: bool,
    /// Counts restarts, each of which ends all connections.
    pub life: u64,
    pub members: BTreeSet<String>,
    pub queues: BTreeMap<QueueId, Queue>,
    /// Holders, beats and the pause, and what of them would survive a crash.
    pub roster: BTreeMap<QueueId, i64>,
    flushed_roster: BTreeMap<QueueId, i64>,
    locks: BTreeMap<QueueId, (String, Instant)>,
}

impl Broker {
    pub fn new(number: usize, queues: usize) -> Self {
        let name: Arc<str> = number.to_string().into();
        let (members, address) = (BTreeSet::new(), name.clone());
        let mut broker = Self {
            name,
            address,
            is_up: true,
            life: 0,
            members,
            queues: BTreeMap::new(),
            roster: BTreeMap::new(),
            flushed_roster: BTreeMap::new(),
            locks: BTreeMap::new(),
        };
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
            usable: count,
        }
    }

    pub fn queue(&mut self, id: &QueueId) -> &mut Queue {
        self.queues.get_mut(id).expect("a queue from the route")
    }

    pub fn holder(&self, id: &QueueId) -> Option<&str> {
        self.locks.get(id).map(|(holder, _)| holder.as_str())
    }

    pub fn lock(&mut self, id: &QueueId, owner: &str, now: Instant) -> bool {
        let is_granted =
            self.locks.get(id).is_none_or(|(holder, at)| holder == owner || now > *at + LOCK_LIFE);
        if is_granted {
            self.locks.insert(id.clone(), (owner.into(), now));
        }
        is_granted
    }

    pub fn unlock(&mut self, id: &QueueId, owner: &str) {
        if self.holder(id) == Some(owner) {
            self.locks.remove(id);
        }
    }

    pub fn pull(&mut self, id: &QueueId, offset: i64, most: usize, release: Release) -> Reply {
        let has_second_topic = self.share(TOPICS[2]).readable > 0;
        let log = &self.queue(id).log;
        let end = log.len() as i64;
        if offset > end {
            return Reply::Outside(end);
        }
        let entry = |(offset, copy): (i64, &Stored)| {
            let body = copy.position.to_string().into();
            let topic = if has_second_topic { topic_of(copy.id) } else { TOPICS[0] };
            let mut content = Content::new(copy.id.to_string(), topic.into(), body, SystemTime::UNIX_EPOCH);
            content.tag = Some(tag_of(copy.id).into());
            content.keys.extend(key_of(copy.id).map(|key| key.to_string()));
            content.properties_mut().insert("user".into(), user_of(copy.id).to_string());
            Entry {
                offset,
                position: copy.position,
                stored_at: 0,
                replay_of: None,
                message: Message::new(content, copy.attempt),
            }
        };
        let next = end.min(offset + most.min(5) as i64);
        let is_taken = |(_, copy): &(i64, &Stored)| *id.topic == *TOPICS[1] || release.takes_tag(copy.id);
        Reply::Pulled {
            next,
            entries: (offset..next).zip(&log[offset as usize..]).filter(is_taken).map(entry).collect(),
            end,
        }
    }

    /// The broker writes its table while it changes, so the file can have parts of two notes.
    pub fn flush(&mut self, random: &mut fastrand::Rng) {
        self.flushed_roster = self.roster.clone();
        for queue in self.queues.values_mut() {
            queue.flushed = queue.offset;
            queue.flushed_records.extend(queue.records.iter().filter(|_| random.u8(..8) > 0));
        }
    }

    pub fn crash(&mut self) {
        (self.is_up, self.life) = (false, self.life + 1);
        self.members.clear();
        self.locks.clear();
        self.roster = self.flushed_roster.clone();
        for queue in self.queues.values_mut() {
            queue.offset = queue.flushed;
            queue.records = queue.flushed_records.clone();
        }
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
