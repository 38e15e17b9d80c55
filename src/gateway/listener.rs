//! A program's listeners as a consumer's handler: which client gets which messages, and how many it can take.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::clients::{Make, Registration};
use super::program::union;
use super::runs::{LONGEST_RUN, Runs, Terms};
use super::{Ending, Gateway, State};
use crate::broker::rocketmq::wire::Stored;
use crate::broker::rocketmq::wire::heartbeat::Selector;
use crate::config::{self, Order};
use crate::error::{Error, Result};
use crate::handler::{Attempt, Capacity, Handler, Records};
use crate::message::{Message, Outcome};
use crate::sync::lock;
use crate::text::printable;

/// A client reads frames of up to 16 MiB, so a larger batch goes in parts.
const PART_BYTES: usize = 12 << 20;
const ROOM_WAIT: Duration = Duration::from_millis(100);
/// Once no listener runs, a client that is shutting down says so within this time.
const SHUTDOWN_SHOWS: Duration = Duration::from_millis(300);

pub(super) struct Listener {
    gateway: Arc<Gateway>,
    config: config::Consumer,
    /// These two are as the broker has them. The topics are in the order of the consumer's.
    group: String,
    topics: Vec<String>,
    changes: tokio::sync::Mutex<watch::Receiver<()>>,
    runs: Mutex<Runs>,
}

/// Messages of one topic that go to one client together.
pub(super) struct Job<'a> {
    pub group: &'a str,
    pub topic: &'a str,
    pub messages: Vec<(&'a Message, Stored<'a>)>,
    pub retries: RetryLimit,
    pub keeps_order: bool,
    /// Its messages are no list, and the client gives each to its listener by itself.
    pub is_run: bool,
    /// A client that answers nothing for this long is frozen.
    pub patience: Duration,
}

/// Whether a message is dead once the listener's own limit on retries is spent.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RetryLimit {
    /// The file has one in its place.
    Ignored,
    Applies,
    /// With an order, a client's default must not let later messages overtake.
    AppliesIfChosen,
}

struct Part<'a> {
    job: Job<'a>,
    /// Of each message, in the batch.
    places: Vec<usize>,
    bytes: usize,
}

impl Listener {
    pub fn new(gateway: Arc<Gateway>, config: &config::Consumer) -> Self {
        let (group, topics) = {
            let program = &lock(&gateway.state).program;
            (
                program.full_name(&config.group),
                config.topics.iter().map(|topic| program.full_name(topic)).collect(),
            )
        };
        Self {
            runs: Runs::new(Instant::now()).into(),
            changes: gateway.changes.subscribe().into(),
            config: config.clone(),
            group,
            topics,
            gateway,
        }
    }

    /// A retry runs even if no listener subscribes to its tag any more, as it does alone.
    fn takes(&self, client: &Registration, topic: &str, message: &Message) -> bool {
        match client.subscription.topics.get(topic) {
            Some(Selector::Tags(tags)) => {
                tags.is_empty()
                    || message.tag().is_some_and(|tag| tags.contains(tag))
                    || !self.config.tags.admit(message.tag())
            }
            Some(Selector::Sql(_)) => true,
            None => false,
        }
    }

    fn retry_limit(&self) -> RetryLimit {
        match self.config.listener().is_some_and(|listener| listener.chooses_retries) {
            false => RetryLimit::Ignored,
            true if self.config.keeps_order() => RetryLimit::AppliesIfChosen,
            true => RetryLimit::Applies,
        }
    }

    /// A part has one topic, and the same clients take each of its messages. One that must not go out gets its outcome here.
    fn split<'a>(&'a self, messages: &'a [Message], outcomes: &mut [Option<Outcome>]) -> Vec<Part<'a>> {
        let state = lock(&self.gateway.state);
        let clients = state.program.listeners_of(&self.group);
        let mut parts = Vec::<Part>::new();
        for (place, message) in messages.iter().enumerate() {
            let Some(Ok(stored)) = message.content.stored.as_deref().map(Stored::read) else {
                outcomes[place] = Some(Outcome::dead("mqrun does not have it as the broker stored it"));
                continue;
            };
            let number = self.config.topics.iter().position(|topic| topic == message.topic());
            let topic = &self.topics[number.unwrap_or(0)];
            let bytes = stored.frame.len();
            let fits = |part: &&mut Part| {
                let goes_alike = |client| match self.takes(client, topic, message) {
                    true => self.takes(client, topic, part.job.messages[0].0) && self.takes_lists(client),
                    false => !self.takes(client, topic, part.job.messages[0].0),
                };
                part.job.topic == topic && part.bytes + bytes <= PART_BYTES && clients.clone().all(goes_alike)
            };
            let open = if self.config.keeps_order() { 1 } else { parts.len() };
            match parts.iter_mut().rev().take(open).find(fits) {
                Some(part) => {
                    part.bytes += bytes;
                    part.places.push(place);
                    part.job.messages.push((message, stored));
                }
                None => {
                    let messages = vec![(message, stored)];
                    let job = Job {
                        group: &self.group,
                        topic,
                        messages,
                        retries: self.retry_limit(),
                        keeps_order: self.config.keeps_order(),
                        is_run: self.config.batch.is_none(),
                        patience: self.config.session_timeout * 4 / 5,
                    };
                    parts.push(Part { job, places: vec![place], bytes });
                }
            }
        }
        parts
    }

    /// The Go client does not tell its batch size, and splits a longer list. It then runs the pieces at once or, if it is
    /// orderly, commits past one that has failed.
    fn takes_lists(&self, client: &Registration) -> bool {
        client.batch_size().is_some() || !self.config.keeps_order()
    }

    /// The most messages that this client may have in a run. It must run them as `concurrency`, the order and the keys allow.
    fn longest_run(&self, client: &Registration, is_capped: bool) -> usize {
        let is_free =
            self.config.batch.is_none() && self.config.serial_by.is_none() && self.config.dedup.is_none();
        let takes_runs = match (&self.config.order, client.is_orderly()) {
            (Order::None, false) if client.subscription.make == Make::Go => !is_capped,
            (Order::None, false) => !is_capped && client.is_java() && client.batch_size() == Some(1),
            (Order::Queue, true) => client.is_java() && client.batch_size() == Some(1),
            // A key would wait for the others in its run.
            _ => false,
        };
        let most_held =
            client.settings.as_ref().and_then(|settings| settings.most_held).unwrap_or(LONGEST_RUN);
        if is_free && takes_runs { most_held.clamp(1, LONGEST_RUN) } else { 1 }
    }

    fn terms(&self, state: &State, pulling: &[(&Registration, usize)]) -> Terms {
        let clients = || pulling.iter().map(|(client, _)| *client);
        let is_capped = match clients().map(Registration::threads).sum::<Option<usize>>() {
            Some(threads) => self.config.concurrency < threads,
            None => state.program.concurrency(&self.group).is_some(),
        };
        Terms {
            longest: clients().map(|client| self.longest_run(client, is_capped)).min().unwrap_or(1),
            threads: (!self.config.keeps_order()).then_some(self.config.concurrency),
            pull_interval: clients().map(Registration::pull_interval).max().unwrap_or_default(),
        }
    }

    /// False for one that has changed since this consumer was made. Another is then about to replace this.
    fn suits(&self, client: &Registration, now: Instant) -> bool {
        client.is_listener()
            && client.is_connected()
            && client.is_known(now)
            && (self.config.keeps_order() || !client.is_orderly())
            && client.batch_size().is_none_or(|most| self.config.batch_size() <= most)
    }

    /// None if no client has room for it.
    fn hand_out(&self, job: &Job) -> Option<oneshot::Receiver<Ending>> {
        self.gateway.act(|state, now| {
            let may_take = |client: &Registration, running: usize| {
                self.suits(client, now)
                    && client.threads().is_none_or(|threads| running < threads)
                    && (job.messages.len() == 1
                        || match job.is_run {
                            true => self.longest_run(client, false) > 1,
                            false => self.takes_lists(client),
                        })
                    && job.messages.iter().all(|(message, _)| self.takes(client, job.topic, message))
            };
            let id = state.deliver(job, may_take, now)?;
            let (ended, ending) = oneshot::channel();
            state.jobs.insert(id, ended);
            Some(ending)
        })
    }

    async fn run_part(&self, job: &Job<'_>) -> Ending {
        let freed = self.gateway.freed.notified();
        match self.hand_out(job) {
            Some(ending) => ending.await.unwrap_or(Ending::Lost("the gateway has closed")),
            None => {
                drop(tokio::time::timeout(ROOM_WAIT, freed).await);
                Ending::Missed
            }
        }
    }

    async fn run(&self, messages: &[Message], interrupt: &CancellationToken) -> Attempt {
        let (began, mut outcomes) = (Instant::now(), vec![None; messages.len()]);
        'parts: for (count, part) in self.split(messages, &mut outcomes).iter().enumerate() {
            let results = loop {
                if count > 0 && interrupt.is_cancelled() {
                    break 'parts;
                }
                match self.run_part(&part.job).await {
                    Ending::Outcomes(results) => break results,
                    Ending::Unanswered(results) => {
                        lock(&self.runs).is_barred = true;
                        break results;
                    }
                    // The dispatcher decides anew whether it may start.
                    Ending::Missed if count == 0 => return Attempt::Missed,
                    Ending::Missed if let Err(error) = self.capacity() => {
                        return Attempt::Done(Outcome::unreachable(error));
                    }
                    Ending::Missed => {}
                    Ending::Lost(why) => return Attempt::Crashed { error: why.into(), is_down: true },
                }
            };
            let has_failure = results.iter().any(|outcome| matches!(outcome, Outcome::Retry { .. }));
            for (place, outcome) in part.places.iter().zip(results) {
                outcomes[*place] = Some(outcome);
            }
            if has_failure && self.config.keeps_order() {
                break;
            }
        }
        let now = Instant::now();
        lock(&self.runs).note_end(messages.len(), now - began, now);
        let unrun = || Outcome::retry("an earlier message of its batch failed or overran, so it did not run");
        Attempt::Each(outcomes.into_iter().map(|outcome| outcome.unwrap_or_else(unrun)).collect())
    }

    /// The clients that ask for messages now, each with how many jobs it can have at once.
    fn pulling<'a>(&self, state: &'a State, now: Instant) -> Result<Vec<(&'a Registration, usize)>> {
        let mut pulling = Vec::new();
        for (id, client) in state.program.clients.members(&self.group) {
            let is_reader = self.topics.iter().any(|topic| client.subscription.topics.contains_key(topic));
            let credit = state.credit(&self.group, id, now);
            if !is_reader || !self.suits(client, now) || credit.places + credit.foreign == 0 {
                continue;
            }
            if credit.foreign > 0 && self.config.keeps_order() {
                return Err(Error::failed(
                    "the listener is still running a message from before it last connected",
                ));
            }
            pulling.push((client, credit.places.min(client.threads().unwrap_or(usize::MAX))));
        }
        Ok(pulling)
    }
}

impl Handler for Listener {
    fn attempt<'a>(
        &'a self,
        _: usize,
        messages: &'a [Message],
        interrupt: &'a CancellationToken,
    ) -> BoxFuture<'a, Attempt> {
        async {
            let mut delivery = pin!(self.run(messages, interrupt));
            tokio::select! {
                biased;
                attempt = &mut delivery => return attempt,
                () = interrupt.cancelled() => {}
            }
            tracing::warn!(id = %printable(messages[0].id()), "its time is up, but a listener cannot be cut off");
            delivery.await
        }
        .boxed()
    }

    fn can_be_interrupted(&self) -> bool {
        false
    }

    #[cfg(feature = "grpc")]
    fn may_have_queued(&self) -> bool {
        lock(&self.gateway.state).grpc.may_have_queued(&self.group)
    }

    fn capacity(&self) -> Result<Capacity> {
        let state = &*lock(&self.gateway.state);
        #[cfg(feature = "grpc")]
        if let Some(why) = state.grpc.pop_members(&self.group) {
            return Ok(Capacity::YieldsToPop(why.clone()));
        }
        let pulling = self.pulling(state, Instant::now())?;
        let own = Some(Selector::of(&self.config));
        let group = &self.config.group;
        for topic in &self.topics {
            // To go on would skip what a listener has begun to take.
            if union(state.program.listeners_of(&self.group), topic) != own {
                return Err(Error::failed(format!(
                    "the listeners of group {group} are changing what they take"
                )));
            }
            if union(pulling.iter().map(|(client, _)| *client), topic) != own {
                return Err(Error::failed(format!("a listener of group {group} is not pulling {topic}")));
            }
        }
        lock(&self.runs).terms = self.terms(state, &pulling);
        Ok(Capacity::Jobs(pulling.iter().map(|(_, jobs)| jobs).sum::<usize>().min(self.config.concurrency)))
    }

    fn run_length(&self, now: Instant) -> usize {
        lock(&self.runs).length(now)
    }

    fn changed(&self) -> BoxFuture<'_, ()> {
        // The gateway holds the sender, so the channel cannot close.
        async { drop(self.changes.lock().await.changed().await) }.boxed()
    }

    fn confirm(&self) -> BoxFuture<'_, ()> {
        let believe =
            || self.gateway.act(|state, now| state.remoting.believe(&self.group, SHUTDOWN_SHOWS, now));
        async move {
            if let Some(time) = believe() {
                tokio::time::sleep_until(time.into()).await;
                believe();
            }
            // Erasing needs the store, which may close next. The program's stop reports what is left undone.
            if self.config.dedup.is_some() {
                drop(tokio::time::timeout(config::KILL_WAIT, self.gateway.send_backs.wait()).await);
            }
        }
        .boxed()
    }

    fn set_records(&self, records: Option<Arc<dyn Records>>) {
        let mut all = lock(&self.gateway.records);
        for topic in &self.config.topics {
            let place = (self.group.clone(), topic.clone());
            match &records {
                Some(records) => all.insert(place, records.clone()),
                None => all.remove(&place),
            };
        }
    }

    fn warning(&self) -> Option<String> {
        let state = lock(&self.gateway.state);
        let timeout = self.config.timeout;
        let own = state
            .running(&self.group)
            .filter(|(_, first)| self.config.topics.iter().any(|topic| topic == first.topic()));
        let (_, oldest) =
            own.min_by_key(|(began, _)| *began).filter(|(began, _)| began.elapsed() > timeout.0)?;
        Some(format!(
            "the listener has had {:.100} for longer than the `timeout` of {timeout}, and cannot be cut off; an orderly \
             one in Go may also have returned without a commit",
            printable(oldest.id())
        ))
    }
}
