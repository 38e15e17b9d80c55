//! Sending: each message gets a queue, and each queue its messages in order, in batches.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::sync::{OnceCell, Semaphore};

use super::layout::Layouts;
use super::member::call::{Answer, Fault, FaultKind, Master, QueueId, Share};
use super::member::delay_level;
use super::wire::{Command, Lane, code, frames, status};
use super::{RocketMq, java_hash};
use crate::broker::Sent;
use crate::config::{self, DELAY_LEVELS};
use crate::error::{Error, Result};
use crate::message::{Content, Outgoing};
use crate::sync::lock;
use crate::text::epoch_millis;

const TRIES: u32 = 3;
const ROUTE_LIFE: Duration = Duration::from_secs(30);
/// Other bodies are compressed, and so cannot go in a batch: large ones as in the Java client, and
/// an empty one because 5.x fails on a request without a body.
const PLAIN_SIZES: std::ops::Range<usize> = 1..4 << 10;
const BATCH_BYTES: usize = 512 << 10;
const BATCH_MESSAGES: usize = 256;
/// A frame may have 16 MiB with its header.
const LARGEST_BODY: usize = (16 << 20) - (128 << 10);
/// A broker that creates topics on demand copies this one, with this many queues.
pub(super) const TEMPLATE_TOPIC: &str = "TBW102";
const TEMPLATE_QUEUES: i32 = 4;

/// A queue has no master while its broker takes no sends.
type Targets = Vec<(Option<Master>, QueueId)>;

struct Route {
    /// The queues that can be written now, and that consumers read.
    open: Targets,
    /// None until a broker has created the topic.
    shares: Option<Vec<Share>>,
    /// Those among which a key's queue is chosen.
    keyed: OnceCell<Targets>,
}

/// A message, and its place among those that are sent together.
type Numbered<'a> = (usize, &'a Outgoing);

/// Why a request did not end with its messages confirmed.
struct Miss {
    fault: Fault,
    may_be_stored: bool,
    /// Whether asking again, or another broker, may help.
    is_worth_retrying: bool,
}

impl From<Fault> for Miss {
    fn from(fault: Fault) -> Self {
        Self { may_be_stored: false, is_worth_retrying: fault.kind == FaultKind::Lost, fault }
    }
}

pub(super) struct Sender {
    pub lane: Lane,
    routes: Mutex<HashMap<String, (Instant, Arc<Route>)>>,
    layouts: Layouts,
    turn: AtomicUsize,
    /// A broker fails requests that wait for longer than 200 ms.
    in_flight: Semaphore,
}

impl Sender {
    pub fn new(config: &Arc<config::RocketMq>) -> Self {
        // Each run of `mqrun send` starts at another queue.
        let turn = AtomicUsize::new(uuid::Uuid::new_v4().as_fields().0 as usize);
        Self {
            lane: Lane::new(config, Duration::from_secs(10)),
            routes: Mutex::default(),
            layouts: Layouts::default(),
            turn,
            in_flight: Semaphore::new(8),
        }
    }

    pub async fn send(&self, broker: &RocketMq, messages: &[Outgoing]) -> Vec<Sent> {
        let mut topics: BTreeMap<&str, Vec<Numbered>> = BTreeMap::new();
        for numbered @ (_, message) in messages.iter().enumerate() {
            topics.entry(&message.content.topic).or_default().push(numbered);
        }
        let mut results = vec![Sent::Confirmed; messages.len()];
        let mut outage = None;
        for (topic, messages) in topics {
            let failures = match &outage {
                Some(error) => vec![(messages, Sent::Deferred(Error::clone(error)))],
                None => self.send_topic(broker, topic, messages).await,
            };
            for (messages, sent) in failures {
                lock(&self.routes).remove(&broker.full_name(topic));
                outage = outage.or(sent
                    .error()
                    .filter(|error| !error.is_permanent() && !error.is_of_destination())
                    .cloned());
                messages.iter().for_each(|(index, _)| results[*index] = sent.clone());
            }
        }
        results
    }

    /// Whether a broker with a queue to write to answers.
    pub async fn probe(&self, broker: &RocketMq, topic: &str) -> Result<()> {
        let ask = async {
            let full_name = broker.full_name(topic);
            lock(&self.routes).remove(&full_name);
            let mut targets = self.route(broker, &full_name).await?.open.clone();
            targets.dedup_by_key(|(_, queue)| queue.broker.clone());
            let mut answer = Err(Fault::lost("none of its brokers has a master"));
            for (master, queue) in
                targets.iter().filter_map(|(master, queue)| Some((master.as_ref()?, queue)))
            {
                answer = self.lane.ask(master, Command::new(code::MAX_OFFSET).about(queue)).await.map(drop);
                if answer.is_ok() {
                    break;
                }
            }
            answer
        };
        ask.await.map_err(|fault| error(topic, &fault))
    }

    /// Gives those that are not confirmed.
    async fn send_topic<'a>(
        &self,
        broker: &RocketMq,
        topic: &str,
        messages: Vec<Numbered<'a>>,
    ) -> Vec<(Vec<Numbered<'a>>, Sent)> {
        let full_name = broker.full_name(topic);
        let route = match self.route(broker, &full_name).await {
            Ok(route) => route,
            Err(fault) => return vec![(messages, Sent::Deferred(error(topic, &fault)))],
        };
        let mut keyed = &route.open;
        if let Some(shares) = &route.shares
            && messages.iter().any(|(_, message)| key_of(message).is_some())
        {
            keyed = match route.keyed.get_or_try_init(|| self.keyed_targets(broker, &full_name, shares)).await
            {
                Ok(keyed) => keyed,
                Err(fault) => return vec![(messages, Sent::Deferred(error(topic, &fault)))],
            };
        }
        let targets = |is_keyed: bool| if is_keyed { keyed } else { &route.open };
        // Apart by whether they have a key, since only those without may go elsewhere.
        let mut queues: BTreeMap<(usize, bool), Vec<Numbered>> = BTreeMap::new();
        for numbered @ (_, message) in messages {
            let key = key_of(message);
            let number = key.map_or_else(
                || self.turn.fetch_add(1, Relaxed),
                |key| java_hash(key).unsigned_abs() as usize,
            );
            queues.entry((number % targets(key.is_some()).len(), key.is_some())).or_default().push(numbered);
        }
        let mut sends = Vec::new();
        for ((target, is_keyed), messages) in &queues {
            sends.push(self.send_queue(targets(*is_keyed), *target, *is_keyed, messages));
        }
        join_all(sends).await.concat()
    }

    async fn keyed_targets(&self, broker: &RocketMq, topic: &str, shares: &[Share]) -> Answer<Targets> {
        let mut targets = Vec::new();
        for (name, count) in self.layouts.of(&broker.config, &self.lane, topic, shares).await? {
            let master = shares
                .iter()
                .find(|share| share.broker == name && share.writable > 0)
                .and_then(Share::master);
            let queue = |number| QueueId { topic: topic.into(), broker: name.clone(), number };
            targets.extend((0..count).map(|number| (master.clone(), queue(number))));
        }
        Ok(targets)
    }

    async fn route(&self, broker: &RocketMq, topic: &str) -> Answer<Arc<Route>> {
        if let Some((_, route)) = lock(&self.routes).get(topic).filter(|(at, _)| at.elapsed() < ROUTE_LIFE) {
            return Ok(route.clone());
        }
        let (shares, most) = match broker.name_servers.route(topic).await? {
            Some(shares) => (shares, i32::MAX),
            None => match broker.name_servers.route(TEMPLATE_TOPIC).await {
                Ok(Some(shares)) => (shares, TEMPLATE_QUEUES),
                _ => {
                    let text = "there is no such topic, and no broker offers to create it".into();
                    return Err(Fault { kind: FaultKind::NoTopic, text });
                }
            },
        };
        let mut open = Vec::new();
        for share in &shares {
            let queue = |number| QueueId { topic: topic.into(), broker: share.broker.clone(), number };
            open.extend(
                (0..share.writable.min(share.usable).min(most)).map(|number| (share.master(), queue(number))),
            );
        }
        if open.is_empty() {
            let text = "no broker permits writing to it, in a queue that consumers read".into();
            return Err(Fault { kind: FaultKind::NoTopic, text });
        }
        let route =
            Arc::new(Route { open, shares: (most == i32::MAX).then_some(shares), keyed: OnceCell::new() });
        let mut routes = lock(&self.routes);
        routes.retain(|_, (at, _)| at.elapsed() < ROUTE_LIFE);
        routes.insert(topic.into(), (Instant::now(), route.clone()));
        Ok(route)
    }

    /// Gives those that are not confirmed. After one that may yet be, it sends no more, to keep their order.
    async fn send_queue<'a>(
        &self,
        targets: &Targets,
        mut target: usize,
        is_keyed: bool,
        mut messages: &[Numbered<'a>],
    ) -> Vec<(Vec<Numbered<'a>>, Sent)> {
        let (mut failures, mut tries, mut unknown, mut most) = (Vec::new(), 0, 0, BATCH_MESSAGES);
        while let Some((_, first)) = messages.first() {
            let (master, queue) = &targets[target];
            let (some, rest) = messages.split_at(batch_size(&messages[..most.min(messages.len())]));
            let Err(miss) = self.send_some(master.as_ref(), queue, some).await else {
                (messages, tries, unknown) = (rest, 0, 0);
                continue;
            };
            let fault = Fault { text: format!("broker {}: {}", queue.broker, miss.fault.text), ..miss.fault };
            let error = error(&first.content.topic, &fault);
            if error.is_permanent() {
                // Only sending them one by one shows which of a batch it refuses.
                if some.len() == 1 {
                    failures.push((some.to_vec(), Sent::Rejected(error)));
                    messages = rest;
                } else {
                    most = 1;
                }
                continue;
            }
            tries += 1;
            unknown = unknown.max(if miss.may_be_stored { some.len() } else { 0 });
            let mut others = (target..targets.len()).chain(0..target);
            match others.find(|other| !is_keyed && targets[*other].1.broker != queue.broker) {
                Some(other) if tries < TRIES && miss.is_worth_retrying => target = other,
                None if tries < TRIES && fault.kind == FaultKind::Lost => {
                    tokio::time::sleep(Duration::from_millis(200) * tries).await
                }
                _ => {
                    let (sent, unsent) = messages.split_at(unknown.min(messages.len()));
                    failures.extend([
                        (sent.to_vec(), Sent::Unknown(error.clone())),
                        (unsent.to_vec(), Sent::Deferred(error)),
                    ]);
                    break;
                }
            }
        }
        failures
    }

    /// One request. A fault that may pass counts as lost.
    async fn send_some(
        &self,
        to: Option<&Master>,
        queue: &QueueId,
        messages: &[Numbered<'_>],
    ) -> Result<(), Miss> {
        let to = to.ok_or_else(|| {
            Fault::lost(
                "it is down or takes no sends, and a key's messages wait for it to keep their order; if it is gone for \
                 good, name it in `retired`",
            )
        })?;
        let _permit = self.in_flight.acquire().await;
        let first = messages[0].1;
        let command = if messages.len() > 1 {
            let mut batch = Vec::new();
            messages.iter().for_each(|(_, message)| frames::append(&mut batch, &message.content));
            Command::new(code::SEND_BATCH)
                .with("f", 0)
                .with("i", "WAIT\u{1}true\u{2}")
                .with("m", true)
                .with_body(batch)
        } else {
            single(&first.content, self.delay(to, queue, first.delay).await?.as_slice())?
        };
        let unconfirmed = |fault: Fault| Miss { may_be_stored: true, ..fault.into() };
        let response =
            self.lane.ask(to, addressed(command, queue, &first.content)).await.map_err(unconfirmed)?;
        let text = || response.refusal().text;
        Err(match response.code() {
            status::SUCCESS => return Ok(()),
            code @ 10..=12 => unconfirmed(Fault::refused(format_args!(
                "it stored the message, but its disk or replica did not confirm (code {code})"
            ))),
            status::SYSTEM_ERROR | status::BUSY | status::UNAVAILABLE => Fault::lost(text()).into(),
            status::ILLEGAL_MESSAGE => Fault::unfit(text()).into(),
            // The route is out of date, as when a broker is being retired.
            status::NO_PERMISSION | status::NO_TOPIC => {
                Miss { is_worth_retrying: true, ..Fault { kind: FaultKind::NoTopic, text: text() }.into() }
            }
            _ => response.refusal().into(),
        })
    }

    /// The property that delays a message. Only 5.x has timers; 4.9 would ignore one.
    async fn delay(
        &self,
        to: &Master,
        queue: &QueueId,
        delay: Duration,
    ) -> Answer<Option<(&'static str, String)>> {
        if delay.is_zero() {
            return Ok(None);
        }
        let level = delay_level(delay);
        let of_level = Duration::from_secs(DELAY_LEVELS[level as usize - 1]);
        if of_level != delay
            && self.lane.ask(to, Command::new(code::MAX_OFFSET).about(queue)).await?.is_from_version_5()
        {
            // The broker rounds down to a whole second.
            return Ok(Some(("TIMER_DELAY_MS", (delay.as_millis() + 1000).to_string())));
        }
        if of_level < delay {
            return Err(Fault::unfit("RocketMQ 4 delays by 2 hours at most"));
        }
        Ok(Some(("DELAY", level.to_string())))
    }
}

/// Only a relay sets a routing key here.
fn key_of(message: &Outgoing) -> Option<&String> {
    message.routing_key.as_ref().or(message.content.keys.first())
}

fn error(topic: &str, fault: &Fault) -> Error {
    let text = format!("sending to {topic}: {}", crate::text::printable(&fault.text));
    match fault.kind {
        FaultKind::NoTopic => Error::failed(text).of_destination(),
        FaultKind::Unfit => Error::permanent(text),
        FaultKind::Lost | FaultKind::Refused | FaultKind::Busy => Error::failed(text),
    }
}

/// How many from the front go in one request.
fn batch_size(messages: &[Numbered<'_>]) -> usize {
    let is_plain = |(_, message): &&Numbered| {
        message.delay.is_zero() && PLAIN_SIZES.contains(&message.content.body.len())
    };
    let sizes = messages.iter().take_while(is_plain).map(|(_, message)| message.content.weight());
    crate::pace::fitting(sizes, BATCH_BYTES).max(1)
}

/// Whether a body can be sent as it is.
pub(super) fn fits_in_request(body: &[u8]) -> bool {
    (1..=LARGEST_BODY).contains(&body.len())
}

/// The request that sends one message, with `more` of the broker's own properties.
pub(super) fn single(content: &Content, more: &[(&str, String)]) -> Answer<Command> {
    let (body, flags) = match PLAIN_SIZES.contains(&content.body.len()) {
        true => (content.body.clone(), 0),
        false => frames::compress(&content.body).map_err(Fault::refused)?,
    };
    if body.len() > LARGEST_BODY {
        return Err(Fault::unfit("even compressed, the body does not fit in the protocol's 16 MiB"));
    }
    let properties = frames::properties(content, more);
    Ok(Command::new(code::SEND).with("f", flags).with("i", properties).with("m", false).with_body(body))
}

pub(super) fn addressed(command: Command, queue: &QueueId, first: &Content) -> Command {
    let command = command.with("a", "mqrun").with("b", &queue.topic).with("c", TEMPLATE_TOPIC);
    let command = command.with("d", TEMPLATE_QUEUES).with("e", queue.number);
    command.with("g", epoch_millis(first.sent_at)).with("h", 0).with("n", &queue.broker)
}
