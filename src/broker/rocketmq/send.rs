//! Sending: each message gets a queue, and each queue its messages in order, in batches.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use tokio::sync::Semaphore;

use super::member::call::{Answer, Fault, FaultKind, Master, QueueId, Share};
use super::member::delay_level;
use super::wire::{Command, Lane, code, frames, status};
use super::{RocketMq, java_hash};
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
const TEMPLATE_TOPIC: &str = "TBW102";
const TEMPLATE_QUEUES: i32 = 4;

type Targets = Arc<Vec<(Option<Master>, QueueId)>>;

pub(super) struct Sender {
    pub lane: Lane,
    routes: Mutex<HashMap<String, (Instant, Targets)>>,
    turn: AtomicUsize,
    /// A broker fails requests that wait for longer than 200 ms.
    in_flight: Semaphore,
}

impl Sender {
    pub fn new(config: &Arc<config::Broker>) -> Self {
        // Each run of `mqrun send` starts at another queue.
        let turn = AtomicUsize::new(uuid::Uuid::new_v4().as_fields().0 as usize);
        Self {
            lane: Lane::new(config, Duration::from_secs(10), None),
            routes: Mutex::default(),
            turn,
            in_flight: Semaphore::new(8),
        }
    }

    pub async fn send(&self, broker: &RocketMq, messages: &[Outgoing]) -> Result<()> {
        let mut topics: BTreeMap<&str, Vec<&Outgoing>> = BTreeMap::new();
        for message in messages {
            topics.entry(&message.content.topic).or_default().push(message);
        }
        for (topic, messages) in topics {
            let sent = self.send_topic(broker, &broker.full_name(topic), messages).await;
            sent.map_err(|fault| {
                let text = format!("sending to {topic}: {}", crate::text::printable(&fault.text));
                match fault.kind {
                    FaultKind::NoTopic => Error::failed(text).for_lack_of(topic),
                    FaultKind::Unfit => Error::lasting(text),
                    FaultKind::Lost | FaultKind::Refused => Error::failed(text),
                }
            })?;
        }
        Ok(())
    }

    async fn send_topic(&self, broker: &RocketMq, topic: &str, messages: Vec<&Outgoing>) -> Answer<()> {
        let targets = self.targets(broker, topic).await?;
        // Apart by whether they have a key, since only those without may go elsewhere.
        let mut queues: BTreeMap<(usize, bool), Vec<&Outgoing>> = BTreeMap::new();
        for message in messages {
            // Only a relay sets a routing key here.
            let key = message.routing_key.as_ref().or(message.content.keys.first());
            let number = key.map_or_else(
                || self.turn.fetch_add(1, Relaxed),
                |key| java_hash(key).unsigned_abs() as usize,
            );
            queues.entry((number % targets.len(), key.is_some())).or_default().push(message);
        }
        let mut sends = Vec::new();
        for ((target, is_keyed), messages) in &queues {
            sends.push(self.send_queue(&targets, *target, *is_keyed, messages));
        }
        try_join_all(sends).await.map(drop).inspect_err(|_| drop(lock(&self.routes).remove(topic)))
    }

    async fn targets(&self, broker: &RocketMq, topic: &str) -> Answer<Targets> {
        if let Some((_, targets)) = lock(&self.routes).get(topic).filter(|(at, _)| at.elapsed() < ROUTE_LIFE)
        {
            return Ok(targets.clone());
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
        let queues = |share: Share| {
            let numbers = 0..share.writable.min(most);
            numbers.map(move |number| {
                (share.master(), QueueId { topic: topic.into(), broker: share.broker.clone(), number })
            })
        };
        let targets: Targets = Arc::new(shares.into_iter().flat_map(queues).collect());
        if targets.is_empty() {
            return Err(Fault::refused("no broker permits writing to it"));
        }
        let mut routes = lock(&self.routes);
        routes.retain(|_, (at, _)| at.elapsed() < ROUTE_LIFE);
        routes.insert(topic.into(), (Instant::now(), targets.clone()));
        Ok(targets)
    }

    async fn send_queue(
        &self,
        targets: &Targets,
        mut target: usize,
        is_keyed: bool,
        mut messages: &[&Outgoing],
    ) -> Answer<()> {
        let mut tries = 0;
        while !messages.is_empty() {
            let (master, queue) = &targets[target];
            let fault = match self.send_some(master.as_ref(), queue, messages).await {
                Ok(sent) => {
                    (messages, tries) = (&messages[sent..], 0);
                    continue;
                }
                Err(fault) => fault,
            };
            tries += 1;
            if fault.kind != FaultKind::Lost || tries == TRIES {
                return Err(Fault { text: format!("broker {}: {}", queue.broker, fault.text), ..fault });
            }
            match (target..targets.len())
                .chain(0..target)
                .find(|other| !is_keyed && targets[*other].1.broker != queue.broker)
            {
                Some(other) => target = other,
                None => tokio::time::sleep(Duration::from_millis(200) * tries).await,
            }
        }
        Ok(())
    }

    /// Sends as many from the front as go in one request. A fault that may pass counts as lost.
    async fn send_some(&self, to: Option<&Master>, queue: &QueueId, messages: &[&Outgoing]) -> Answer<usize> {
        let to = to.ok_or_else(|| Fault::lost("it has no master"))?;
        let _permit = self.in_flight.acquire().await;
        let (mut batch, mut count) = (Vec::new(), 0);
        let is_plain = |message: &&&Outgoing| {
            message.delay.is_zero() && PLAIN_SIZES.contains(&message.content.body.len())
        };
        for message in messages.iter().take(BATCH_MESSAGES).take_while(is_plain) {
            frames::append(&mut batch, &message.content);
            count += 1;
            if batch.len() >= BATCH_BYTES {
                break;
            }
        }
        let content = &messages[0].content;
        let command = if count > 1 {
            Command::new(code::SEND_BATCH)
                .with("f", 0)
                .with("i", "WAIT\u{1}true\u{2}")
                .with("m", true)
                .with_body(batch)
        } else {
            single(content, self.delay(to, queue, messages[0].delay).await?.as_slice())?
        };
        let command = addressed(command, queue, content);
        let response = self.lane.ask(to, command).await?;
        match response.code() {
            status::SUCCESS => Ok(count.max(1)),
            10..=12 => Err(Fault::refused(format_args!(
                "it stored the message, but its disk or replica did not confirm (code {})",
                response.code()
            ))),
            status::SYSTEM_ERROR | status::BUSY | status::UNAVAILABLE => {
                Err(Fault::lost(response.refusal().text))
            }
            status::ILLEGAL_MESSAGE => Err(Fault::unfit(response.refusal().text)),
            _ => Err(response.refusal()),
        }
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
