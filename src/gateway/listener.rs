//! The gateway as a consumer's handler.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{oneshot, watch};

use super::agreement::{Expected, difference_of_topic};
use super::clients::{ClientId, Registration};
use super::queues::{Delivery, Ending, Work};
use super::{Gateway, State};
use crate::broker::rocketmq::wire::heartbeat::Selector;
use crate::broker::rocketmq::wire::{Position, Stored};
use crate::config::{self, StartFrom};
use crate::error::{Error, Result};
use crate::handler::{Attempt, Capacity, Handler};
use crate::message::{Message, Outcome};
use crate::sync::lock;

/// Holds a message's virtual offset, by which a copy that the client sends to the retry topic is recognised.
pub(super) const DELIVERY_PROPERTY: &str = "__MQRUN_DELIVERY";
/// A client reads frames of up to 16 MiB, so a larger batch goes in parts.
const PART_BYTES: usize = 12 << 20;
const FREE_QUEUE_WAIT: Duration = Duration::from_millis(100);

struct GatewayListener {
    gateway: Arc<Gateway>,
    expected: Expected,
    changes: tokio::sync::Mutex<watch::Receiver<()>>,
}

/// Messages of one job that go out together.
struct Part<'a> {
    subscription: usize,
    /// Each with its place in the job.
    messages: Vec<(usize, Stored<'a>)>,
    bytes: usize,
}

impl Gateway {
    pub fn listener(self: &Arc<Self>, name: &str, config: &config::Consumer) -> Arc<dyn Handler> {
        self.make_room_for(config);
        let group = self.full_name(&config.group);
        let subscriptions = config
            .topics
            .iter()
            .filter_map(|topic| self.subscription(&group, &self.full_name(topic)))
            .collect();
        let expected = Expected {
            name: name.into(),
            config: config.clone(),
            group,
            subscriptions,
            selector: Selector::of(config),
        };
        Arc::new(GatewayListener {
            gateway: self.clone(),
            expected,
            changes: self.changes.subscribe().into(),
        })
    }
}

impl GatewayListener {
    /// A part has one topic, as a program may have another listener for each. A message that must not go out gets its outcome here.
    fn split<'a>(&self, messages: &'a [Message], outcomes: &mut [Outcome]) -> Vec<Part<'a>> {
        let (Expected { config, subscriptions, .. }, mut parts) = (&self.expected, Vec::<Part>::new());
        let is_one_by_one = messages.len() > 1 && {
            let state = lock(&self.gateway.state);
            let mut own =
                state.clients.registrations().filter(|(_, one)| one.data.group_name == self.expected.group);
            own.any(|(_, registration)| !self.takes_lists(registration))
        };
        for (index, message) in messages.iter().enumerate() {
            let Some(Ok(stored)) = message.content.stored.as_deref().map(Stored::read) else {
                outcomes[index] = Outcome::dead("mqrun does not have it as the broker stored it");
                continue;
            };
            // Only a retry can come to this. In a batch, the client would drop it unnoticed.
            if !config.tags.admit(message.tag()) {
                outcomes[index] = Outcome::retry("the listener no longer subscribes to its tag");
                continue;
            }
            let is_own = |own: &&usize| {
                self.gateway.subscriptions[**own].topic == self.gateway.full_name(message.topic())
            };
            let subscription = match subscriptions[..] {
                [only] => only,
                _ => *subscriptions.iter().find(is_own).unwrap_or(&subscriptions[0]),
            };
            let size = stored.frame.len();
            match parts.iter_mut().rfind(|part| part.subscription == subscription) {
                Some(part) if !is_one_by_one && part.bytes + size <= PART_BYTES => {
                    part.bytes += size;
                    part.messages.push((index, stored));
                }
                _ => parts.push(Part { subscription, messages: vec![(index, stored)], bytes: size }),
            }
        }
        parts
    }

    /// The Go client does not tell its batch size, and splits a longer list. It then runs the pieces at once or, if it is
    /// orderly, commits past one that has failed.
    fn takes_lists(&self, registration: &Registration) -> bool {
        registration.batch_size().is_some() || !self.expected.config.keeps_order()
    }

    /// Whether this client agrees with the file, and has a thread free.
    fn may_take(&self, state: &State, client: &ClientId, part: &Part, now: Instant) -> bool {
        let (group, topic) = (&self.expected.group, &self.gateway.subscriptions[part.subscription].topic);
        let Some(registration) = state.clients.get(client, group) else { return false };
        let of_group = self.gateway.subscriptions.iter().enumerate().filter(|(_, one)| one.group == *group);
        let running: usize = of_group.map(|(index, _)| state.queues.running(index, client)).sum();
        let agrees = |read| difference_of_topic(&self.expected, registration, read).is_none();
        registration.is_known(now)
            && (part.messages.len() == 1 || self.takes_lists(registration))
            && registration.data.other_kind().is_none()
            && registration.threads().is_none_or(|threads| running < threads)
            && registration.data.subscription(topic).is_some_and(agrees)
    }

    /// None if no queue is free.
    fn hand_out(&self, part: &Part, job: &[Message]) -> Option<oneshot::Receiver<Ending>> {
        let (state, now) = (&mut *lock(&self.gateway.state), Instant::now());
        let topic = &self.gateway.subscriptions[part.subscription].topic;
        let (free, queue) =
            state.queues.find_free(part.subscription, |client| self.may_take(state, client, part, now))?;
        let (registration, number) =
            (state.clients.get(queue.client.as_ref()?, &self.expected.group)?, queue.number);

        let messages = part.messages.iter().map(|(index, _)| job[*index].clone()).collect();
        let (delivery, ending) = Delivery::new(messages, registration.is_orderly, now);

        state.queues.deliver(free, delivery, |offsets| {
            let mut body = Vec::with_capacity(part.bytes + 128 * offsets.len());
            for ((index, stored), offset) in part.messages.iter().zip(offsets) {
                let (message, mark) = (&job[*index], offset.to_string());
                let position =
                    Position { host: self.gateway.address, topic, queue: number as i32, offset: *offset };
                // Without one, the client would make an id from the virtual position.
                let id = (!stored.properties().any(|(name, _)| name == "UNIQ_KEY"))
                    .then(|| ("UNIQ_KEY", message.id()));
                let more: Vec<_> = id.into_iter().chain([(DELIVERY_PROPERTY, mark.as_str())]).collect();
                stored.write_at(
                    &position,
                    message.attempt().saturating_sub(1).min(i32::MAX as u32) as i32,
                    &more,
                    &mut body,
                );
            }
            body
        });
        Some(ending)
    }

    async fn run_part(&self, part: &Part<'_>, job: &[Message]) -> Ending {
        let freed = self.gateway.freed.notified();
        match self.hand_out(part, job) {
            Some(ending) => ending.await.unwrap_or(Ending::Lost("the gateway has closed")),
            None => {
                drop(tokio::time::timeout(FREE_QUEUE_WAIT, freed).await);
                Ending::Missed
            }
        }
    }

    async fn run(&self, job: &[Message]) -> Attempt {
        let mut outcomes =
            vec![Outcome::retry("an earlier message of its batch failed, so it did not run"); job.len()];
        for (count, part) in self.split(job, &mut outcomes).iter().enumerate() {
            let results = loop {
                match self.run_part(part, job).await {
                    Ending::Outcomes(results) => break results,
                    // The dispatcher decides anew whether it may start.
                    Ending::Missed if count == 0 => return Attempt::Missed,
                    Ending::Missed if let Err(error) = self.capacity() => {
                        return Attempt::Done(Outcome::unreachable(error));
                    }
                    Ending::Missed => {}
                    Ending::Lost(why) => return self.lost(why),
                }
            };
            let has_failure = results.iter().any(|outcome| matches!(outcome, Outcome::Retry { .. }));
            part.messages.iter().zip(results).for_each(|((index, _), outcome)| outcomes[*index] = outcome);
            if has_failure && self.expected.config.keeps_order() {
                break;
            }
        }
        Attempt::Each(outcomes)
    }

    fn lost(&self, why: &str) -> Attempt {
        match self.expected.config.keeps_order() {
            // A suspect runs alone, and an orderly listener could retry it for ever with all else waiting.
            true => Attempt::Done(Outcome::unreachable(why)),
            false => Attempt::Crashed { error: why.into(), is_down: true },
        }
    }

    /// How many virtual queues of this subscription can be used, and whose they are.
    fn usable(&self, state: &State, subscription: usize, now: Instant) -> Result<Vec<ClientId>> {
        let (Expected { group, config, .. }, mut clients) = (&self.expected, Vec::new());
        let (topic, mut is_pulled) = (&self.gateway.subscriptions[subscription].topic, false);
        for queue in state.queues.of(subscription).filter(|queue| queue.is_pulling(now)) {
            let is_known = |id: &&ClientId| state.clients.get(id, group).is_some_and(|one| one.is_known(now));
            let Some(client) = queue.client.as_ref().filter(is_known) else { continue };
            is_pulled = true;
            match queue.work {
                Work::Foreign if config.keeps_order() => {
                    return Err(Error::failed(
                        "the listener is still running a message from before it last connected",
                    ));
                }
                Work::Foreign => {}
                _ => clients.push(client.clone()),
            }
        }
        if is_pulled {
            Ok(clients)
        } else {
            Err(Error::failed(format!("the listener of group {group} is not pulling {topic}")))
        }
    }
}

impl Handler for GatewayListener {
    fn attempt<'a>(
        &'a self,
        _: usize,
        messages: &'a [Message],
        interrupt: &'a tokio_util::sync::CancellationToken,
    ) -> BoxFuture<'a, Attempt> {
        async {
            let mut delivery = std::pin::pin!(self.run(messages));
            if let Some(attempt) = interrupt.run_until_cancelled(&mut delivery).await {
                return attempt;
            }
            let id = crate::text::printable(messages[0].id());
            tracing::warn!(%id, "its time is up, but a listener cannot be cut off");
            delivery.await
        }
        .boxed()
    }

    fn can_be_interrupted(&self) -> bool {
        false
    }

    fn capacity(&self) -> Result<Capacity> {
        let (state, now) = (&*lock(&self.gateway.state), Instant::now());
        if let Some(difference) = self.gateway.difference(&self.expected, &state.clients) {
            return Err(Error::failed(difference));
        }
        let mut clients = Vec::new();
        for subscription in &self.expected.subscriptions {
            clients.extend(self.usable(state, *subscription, now)?);
        }
        clients.sort_unstable();
        let jobs = |queues: &[ClientId]| {
            let threads = state.clients.get(&queues[0], &self.expected.group).and_then(|one| one.threads());
            threads.unwrap_or(usize::MAX).min(queues.len())
        };
        Ok(Capacity::Jobs(clients.chunk_by(ClientId::eq).map(jobs).sum()))
    }

    fn changed(&self) -> BoxFuture<'_, ()> {
        // The gateway holds the sender, so the channel cannot close.
        async { drop(self.changes.lock().await.changed().await) }.boxed()
    }

    fn start_from(&self) -> Option<StartFrom> {
        self.expected.config.listener().filter(|listener| listener.chooses_start)?;
        let state = lock(&self.gateway.state);
        let mut own = state
            .clients
            .registrations()
            .filter(|(_, one)| one.data.group_name == self.expected.group)
            .peekable();
        own.peek()?;
        let skips_old = own.all(|(_, one)| one.data.consume_from_where != "CONSUME_FROM_FIRST_OFFSET");
        skips_old.then_some(StartFrom::LastUnlessRecent)
    }

    fn warning(&self) -> Option<String> {
        let (state, timeout) = (lock(&self.gateway.state), self.expected.config.timeout);
        let queues =
            self.expected.subscriptions.iter().flat_map(|subscription| state.queues.of(*subscription));
        let deliveries =
            queues.filter_map(
                |queue| if let Work::Delivery(delivery) = &queue.work { Some(delivery) } else { None },
            );
        let oldest = deliveries
            .min_by_key(|delivery| delivery.began)
            .filter(|oldest| oldest.began.elapsed() > timeout.0)?;
        let id = crate::text::printable(oldest.messages[0].id());
        Some(format!(
            "the listener has had {id:.100} for longer than the `timeout` of {timeout}, and cannot be cut off; an orderly \
             one may also have returned without a commit"
        ))
    }
}
