//! Turns a series of statuses into what has yet to be told. No I/O happens here.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::Serialize;

use crate::config::{self, HumanDuration, Occasion};
use crate::consumer::Incident;
use crate::hold::Scope;
use crate::lifecycle::Phase;
use crate::observe::Depth;
use crate::observe::status::{ConsumerStatus, Status};
use crate::resource::State;

/// An occasion, and the consumer, resource or broker that it is about.
type Key = (Occasion, String);

/// One line of an alert. Its JSON is public.
#[derive(Clone, Serialize)]
pub(crate) struct Note {
    pub on: Occasion,
    pub subject: String,
    /// How many messages it stands for.
    pub count: Option<u64>,
    pub text: String,
    pub cleared: bool,
    /// Whether its text has been replaced, as the service refused it.
    #[serde(skip)]
    is_withheld: bool,
}

pub(super) struct AlertRules {
    config: config::Alert,
    untold: BTreeMap<Key, Note>,
    /// Each counter as it last was.
    counted: BTreeMap<Key, u64>,
    /// What is wrong now.
    open: BTreeMap<Key, String>,
    /// Each sign of no progress, with since when it has been the same.
    signs: BTreeMap<String, Instant>,
}

impl AlertRules {
    pub fn new(config: &config::Alert) -> Self {
        let (untold, counted, open, signs) = Default::default();
        Self { config: config.clone(), untold, counted, open, signs }
    }

    pub fn is_empty(&self) -> bool {
        self.untold.is_empty()
    }

    pub fn take_in(&mut self, status: &Status, depth: Depth, now: Instant) {
        for consumer in &status.consumers {
            let failures = &consumer.activity.failures;
            self.count(Occasion::Dead, &consumer.name, "dead", failures.dead.as_ref());
            let (retries, attempt) = (self.config.retries, self.config.retries + 1);
            self.count(
                Occasion::Retries,
                &consumer.name,
                &format!("still failing after {retries} retries"),
                failures.retried.get(&attempt),
            );
        }
        self.resources(status);
        // A stop closes what these would be read from.
        if depth > Depth::Counts && matches!(status.phase, Phase::Running | Phase::Paused) {
            self.queues(status, now);
            self.outboxes(status);
        }
    }

    /// Says so if the stop was not a clean one.
    pub fn end(&mut self, status: &Status) {
        let count =
            status.cut_off + status.consumers.iter().map(|consumer| consumer.counts.running).sum::<u64>();
        if status.is_forced || count > 0 {
            let text = format!(
                "stopped by force; handlers that were cut off, whose messages will run again: {count}"
            );
            self.note((Occasion::Forced, String::new()), None, text, false);
        }
    }

    fn count(&mut self, on: Occasion, name: &str, what: &str, incidents: Option<&(u64, Incident)>) {
        let Some((total, Incident { id, error, body })) = incidents else { return };
        let key = (on, name.to_owned());
        let new = self.increase(&key, *total);
        if new > 0 {
            let count = new + self.untold.get(&key).and_then(|note| note.count).unwrap_or(0);
            let body = if self.config.bodies { format!("; its body: {body}") } else { String::new() };
            let text = format!("consumer {name}: {count} {what}; the last is {id}: {error}{body}");
            self.note(key, Some(count), text, false);
        }
    }

    fn increase(&mut self, key: &Key, total: u64) -> u64 {
        let before = self.counted.insert(key.clone(), total).unwrap_or(0);
        // A consumer that was removed and added again counts from 0.
        total.checked_sub(before).unwrap_or(total)
    }

    fn resources(&mut self, status: &Status) {
        for resource in &status.resources {
            let (key, name) = ((Occasion::Resource, resource.name.clone()), &resource.name);
            let reason = status
                .holds
                .iter()
                .find(|hold| hold.scope == Some(Scope::UsersOf(name.clone())))
                .map(|hold| &hold.reason);
            // It may have died and come back since the last look.
            if self.increase(&key, resource.restarts.into()) > 0 || resource.state == State::Down {
                self.set(
                    key.clone(),
                    Some(format!(
                        "resource {name} is down: {:.200}",
                        reason.map_or("it was restarted", |why| why)
                    )),
                );
            }
            if resource.state == State::Up {
                self.set(key, None);
            }
        }
    }

    fn queues(&mut self, status: &Status, now: Instant) {
        let mut signs = BTreeMap::new();
        for consumer in &status.consumers {
            let (name, mut stalls) = (&consumer.name, Vec::new());
            for (sign, text) in signs_of(consumer) {
                let sign = format!("{name} {sign}");
                let since = self.signs.get(&sign).copied().unwrap_or(now);
                stalls.extend((now - since >= self.config.stalled.0).then_some(text));
                signs.insert(sign, since);
            }
            let stalled = |text| {
                format!(
                    "consumer {name} has been stalled for {}: {text}",
                    HumanDuration(self.config.stalled.0)
                )
            };
            self.set((Occasion::Stalled, name.clone()), stalls.first().map(stalled));
            let warnings = Some(consumer.source.warnings.join("; ")).filter(|all| !all.is_empty());
            self.set(
                (Occasion::Warning, name.clone()),
                warnings.map(|all| format!("consumer {name}: {all}")),
            );
            if let Some(lag) = consumer.lag {
                self.set_level(
                    (Occasion::Lag, name.clone()),
                    lag,
                    self.config.lag,
                    format!("consumer {name} has a lag of {lag}"),
                );
            }
        }
        self.signs = signs;
    }

    fn outboxes(&mut self, status: &Status) {
        for outbox in &status.outboxes {
            let (Some(waiting), Some(aside), name) = (outbox.waiting, outbox.set_aside, &outbox.broker)
            else {
                continue;
            };
            let why = outbox.problems.first().map(|why| format!("; {why:.200}")).unwrap_or_default();
            let text = format!("the outbox of {name} has {waiting} rows waiting{why}");
            self.set_level((Occasion::Outbox, name.clone()), waiting, self.config.outbox, text);
            let text = format!("the outbox of {name} has {aside} rows set aside");
            self.set((Occasion::Outbox, format!("{name}, set aside")), (aside > 0).then_some(text));
        }
    }

    /// It clears only at half, so that a level near the threshold does not flap.
    fn set_level(&mut self, key: Key, level: u64, threshold: u64, text: String) {
        if level > threshold || level <= threshold / 2 {
            self.set(key, (level > threshold).then_some(text));
        }
    }

    fn set(&mut self, key: Key, wrong: Option<String>) {
        match (wrong, self.open.contains_key(&key)) {
            (Some(text), false) => {
                self.open.insert(key.clone(), text.clone());
                self.note(key, None, text, false);
            }
            (None, true) => {
                let text = self.open.remove(&key).unwrap_or_default();
                self.note(key, None, format!("cleared: {text}"), true);
            }
            _ => {}
        }
    }

    fn note(&mut self, key: Key, count: Option<u64>, text: String, cleared: bool) {
        if self.config.on.contains(&key.0) {
            self.untold.insert(
                key.clone(),
                Note { on: key.0, subject: key.1, count, text: harmless(&text), cleared, is_withheld: false },
            );
        }
    }

    /// The first notes, as many as fit in `room` bytes. The last alert sums up the rest.
    pub fn next(&self, room: usize, is_last: bool) -> Vec<Note> {
        let count = crate::pace::fitting(self.untold.values().map(|note| note.text.len() + 1), room).max(1);
        let mut notes: Vec<Note> = self.untold.values().take(count).cloned().collect();
        if is_last && let Some(first) = self.untold.values().nth(count) {
            let rest = || self.untold.values().skip(count);
            let dead: u64 =
                rest().filter(|note| note.on == Occasion::Dead).filter_map(|note| note.count).sum();
            let text = format!("and {} more lines, with {dead} dead among them", rest().count());
            notes.push(Note {
                on: first.on,
                subject: String::new(),
                count: Some(dead),
                text,
                cleared: false,
                is_withheld: false,
            });
        }
        notes
    }

    /// The service will never take the first notes as they are. They are told without any text of a message
    /// or an error, and dropped if that is refused too.
    pub fn refused(&mut self, count: usize) {
        let mut first = 0..count;
        self.untold.retain(|_, note| {
            if first.next().is_none() {
                return true;
            }
            let count = note.count.map(|count| format!(", {count} messages")).unwrap_or_default();
            let state = if note.cleared { "cleared: " } else { "" };
            let on = format!("{:?}", note.on).to_lowercase();
            note.text = format!(
                "{state}{} ({on}{count}): this service refused the details, which are in the log",
                note.subject
            );
            !std::mem::replace(&mut note.is_withheld, true)
        });
    }

    pub fn told(&mut self, count: usize) {
        (0..count).for_each(|_| drop(self.untold.pop_first()));
    }
}

/// What stays the same only while the consumer is stuck, each with how to say it.
fn signs_of(consumer: &ConsumerStatus) -> Vec<(String, String)> {
    let mut signs = Vec::new();
    for queue in consumer.source.queues.iter().filter(|queue| queue.is_ours) {
        signs.extend(queue.head.as_ref().map(|head| {
            let text = format!(
                "{:.100} holds {} at attempt {}: {:.150}",
                head.id, queue.name, head.attempt, head.error
            );
            (format!("head {} {}", queue.name, head.id), text)
        }));
    }
    for blocked in &consumer.activity.blocked {
        // The key may come from the body, which an alert shows only on request.
        let head = &blocked.head;
        let text = format!("{:.100} holds its key at attempt {}: {:.150}", head.id, head.attempt, head.error);
        signs.push((format!("key {}", head.id), text));
    }
    let slowest = consumer.activity.slowest.as_ref();
    signs.extend(slowest.map(|slow| {
        (format!("running {} {}", slow.id, slow.attempt), format!("{:.100} is still running", slow.id))
    }));
    let counts = &consumer.counts;
    let outage = consumer.held_by.iter().filter(|cause| cause.is_outage()).min().map(|cause| cause.name());
    let why = match (outage, consumer.source.problems.first(), consumer.own_lag()) {
        (Some(cause), ..) => format!("it is held ({cause})"),
        _ if !consumer.held_by.is_empty() => return signs,
        (_, Some(problem), _) => format!("{problem:.200}"),
        (.., 0) => return signs,
        (.., lag) => format!("{lag} messages wait"),
    };
    signs.push((format!("settled {}", counts.acked + counts.dead + counts.duplicates), why));
    signs
}

/// Text that no chat service takes for markup or a mention, cut to fit the smallest limit.
fn harmless(text: &str) -> String {
    let plain = |c| match c {
        '<' => '‹',
        '>' => '›',
        '@' => '＠',
        other => other,
    };
    let mut text: String = crate::text::printable(text).chars().map(plain).collect();
    text.truncate(text.floor_char_boundary(1200));
    text
}
