//! Finds messages that a client holds and no listener is running.
//!
//! Go's client keeps a message whose listener has panicked, and Java's orderly one a message whose listener has failed
//! with its interrupt flag set. Both look like slow ones. So while one is overdue, nothing more goes out on its connection
//! for a moment, and the client is asked for its stacks, twice. If no thread is in a listener, what it holds has failed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::Deserialize;

use super::Remoting;
use super::delivery::Delivery;
use super::heartbeats::{Purpose, Question, members_changed};
use crate::broker::rocketmq::RETRY_PREFIX;
use crate::broker::rocketmq::wire::{Command, json};
use crate::gateway::clients::{ClientId, ConnectionId, Make};
use crate::pace::backoff;

/// A job is overdue once it has taken this many times as long as usual.
const OVERDUE: u32 = 20;
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const ANSWER_WAIT: Duration = Duration::from_secs(2);
const RESTS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];

pub(super) struct Inquiry {
    group: String,
    client: ClientId,
    make: Make,
    stage: Stage,
    ends_at: Instant,
    /// How many in a row have found nothing.
    misses: u32,
}

enum Stage {
    /// For the other jobs to end.
    Waiting,
    /// With the first answer, once that has come.
    Asking(Option<Held>),
    Resting,
}

/// By the number of the virtual queue.
type Held = BTreeMap<usize, QueueInfo>;

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct QueueInfo {
    commit_offset: i64,
    cached_msg_count: u64,
    last_consume_timestamp: i64,
}

/// None for a client that abandons nothing. A JVM stands still while it lists its stacks, so it is asked later.
fn least_age(delivery: &Delivery) -> Option<Duration> {
    match (delivery.make, delivery.is_orderly) {
        (Make::Go, false) => Some(Duration::from_millis(300)),
        (Make::Java4 | Make::Java5, true) => Some(Duration::from_secs(2)),
        _ => None,
    }
}

/// False also for stacks of a form that is not known.
fn runs_no_listener(stacks: &str, make: Make, group: &str) -> bool {
    if make == Make::Go {
        let is_listener =
            |goroutine: &str| goroutine.contains(").consumeMessageC") && !goroutine.contains(").getMessages");
        return stacks.contains(").getMessages") && !stacks.split("\n\n").any(is_listener);
    }
    // Each line begins with its thread's name. In newer clients that has the group.
    let name = format!("ConsumeMessageThread_{group:.100}_");
    let is_named = stacks.contains(&name);
    let is_listener =
        |line: &str| line.contains("ConsumeMessageOrderlyService") && (!is_named || line.contains(&name));
    stacks.contains("PullMessageService") && !stacks.split("\\n").any(is_listener)
}

/// None unless the answer shows that no listener is running.
fn read(response: &Command, make: Make, group: &str) -> Option<Held> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Info {
        mq_table: BTreeMap<String, QueueInfo>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Key {
        topic: String,
        queue_id: usize,
    }
    let body = response.body();
    let text = String::from_utf8_lossy(&body);
    let info: Info = match text.split_once(", \"jstack\":") {
        _ if !runs_no_listener(&text, make, group) => return None,
        // It does not escape its stacks.
        Some((before, _)) if make == Make::Go => json::read(format!("{before}}}").as_bytes()).ok()?,
        _ => response.json().ok()?,
    };
    let all = info
        .mq_table
        .into_iter()
        .filter_map(|(key, queue)| Some((json::read::<Key>(key.as_bytes()).ok()?, queue)));
    Some(
        all.filter(|(key, _)| key.topic.starts_with(RETRY_PREFIX))
            .map(|(key, queue)| (key.queue_id, queue))
            .collect(),
    )
}

impl Inquiry {
    pub fn pauses(&self) -> bool {
        !matches!(self.stage, Stage::Resting)
    }

    fn rest(&mut self, now: Instant) {
        self.stage = Stage::Resting;
        self.ends_at = now + backoff(self.misses, RESTS[0], RESTS[1]);
        self.misses += 1;
    }
}

impl Remoting {
    pub(super) fn look_for_abandoned(&mut self, now: Instant) {
        let mut overdue = BTreeMap::new();
        for (group, queues) in &self.queues {
            for (queue, connection, delivery) in queues.busy() {
                if let (Some(least), Some(client)) = (least_age(delivery), queue.client.clone())
                    && delivery.began + delivery.rest + least.max(OVERDUE * queues.usual_time) <= now
                {
                    let ends_at = now + SHORTEST_PAUSE.max(3 * queues.usual_time);
                    let (group, make) = (group.clone(), delivery.make);
                    overdue.insert(
                        connection,
                        Inquiry { group, client, make, stage: Stage::Waiting, ends_at, misses: 0 },
                    );
                }
            }
        }
        self.inquiries.retain(|connection, last| last.pauses() || overdue.contains_key(connection));
        for (connection, inquiry) in overdue {
            let last = self.inquiries.get(&connection);
            if last.is_none_or(|last| !last.pauses() && last.ends_at <= now) {
                let misses = last.map_or(0, |last| last.misses);
                self.inquiries.insert(connection, Inquiry { misses, ..inquiry });
            }
        }
    }

    /// Gives the time of the next step.
    pub(super) fn pursue_inquiries(&mut self, now: Instant) -> Option<Instant> {
        let due = self.inquiries.iter().filter(|(_, inquiry)| inquiry.pauses() && inquiry.ends_at <= now);
        for connection in due.map(|(connection, _)| *connection).collect::<Vec<_>>() {
            match self.inquiries.get_mut(&connection) {
                Some(Inquiry { stage: Stage::Waiting, .. }) => self.ask_for_stacks(connection, None, now),
                Some(unanswered) => unanswered.rest(now),
                None => {}
            }
        }
        self.inquiries.values().filter(|inquiry| inquiry.pauses()).map(|inquiry| inquiry.ends_at).min()
    }

    fn ask_for_stacks(&mut self, connection: ConnectionId, first: Option<Held>, now: Instant) {
        let Some(inquiry) = self.inquiries.get_mut(&connection) else { return };
        inquiry.stage = Stage::Asking(first);
        inquiry.ends_at = now + ANSWER_WAIT;
        let (group, client, ends_at) = (inquiry.group.clone(), inquiry.client.clone(), inquiry.ends_at);
        self.ask(Question { connection, group, purpose: Purpose::Stacks, ends_at }, &client);
    }

    pub(super) fn take_stacks(&mut self, connection: ConnectionId, response: &Command, now: Instant) {
        let Some(inquiry) = self.inquiries.get_mut(&connection) else { return };
        let Stage::Asking(first) = &mut inquiry.stage else { return };
        let (first, is_go) = (first.take(), inquiry.make == Make::Go);
        let (first, second, queues) = match (first, read(response, inquiry.make, &inquiry.group)) {
            (None, Some(held)) => return self.ask_for_stacks(connection, Some(held), now),
            (Some(first), Some(second)) if let Some(queues) = self.queues.get_mut(&inquiry.group) => {
                (first, second, queues)
            }
            _ => {
                self.effects.has_room = true;
                return inquiry.rest(now);
            }
        };
        let mut has_found = false;
        for (number, queue) in second.iter().filter(|(number, queue)| first.get(number) == Some(queue)) {
            queues.commit(*number, queue.commit_offset, now, &mut self.effects);
            // Java's client counts a message that waits for a retry, and none that it has given to a listener.
            if (queue.cached_msg_count > 0) == is_go {
                has_found |= queues.abandon(connection, *number, now, &mut self.effects);
            }
        }
        if has_found && is_go {
            // It commits nothing past such a message, so it must drop its queues and take them anew.
            queues.retire(connection, now);
            self.dropping.insert((connection, inquiry.group.clone()));
            self.effects.send(connection, members_changed(&inquiry.group));
        }
        inquiry.rest(now);
        self.effects.has_room = true;
        if has_found {
            self.inquiries.remove(&connection);
        }
    }
}
