//! Sends what handlers want sent, between their success and the ack. A send that fails is repeated here, so that the
//! handler need not be.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::broker::{Patience, Sent, Sink};
use crate::config;
use crate::dedup::key::digest;
use crate::error::{Error, Result};
use crate::handler::Attempt;
use crate::message::{FollowUp, Message, Outcome, Outgoing};
use crate::pace::backoff;
use crate::problems::Problems;
use crate::sync::lock;
use crate::trace;

const MOST_FOR_A_MESSAGE: usize = 10_000;
/// How long a follow-up's queue gets to appear. It may be this message's alone, so others must not wait for good.
const UNROUTABLE_WAIT: Duration = Duration::from_secs(30);

/// Opens one of the file's brokers by its name.
pub(crate) type Opener = Box<dyn Fn(&str) -> BoxFuture<'static, Result<Arc<dyn Sink>>> + Send + Sync>;

pub(crate) struct FollowUpSender {
    own_broker: String,
    group: String,
    open: Opener,
    sinks: Mutex<BTreeMap<String, Arc<dyn Sink>>>,
    /// The supervisor's, so that no handler can block a broker's connections.
    runtime: tokio::runtime::Handle,
    pub problems: Problems,
}

/// A follow-up that is not yet confirmed.
struct Pending {
    /// The place of its message in the job.
    index: usize,
    broker: String,
    message: Outgoing,
    /// Whether it goes to the queue that its message names for a reply.
    is_reply: bool,
    since: Instant,
}

impl Pending {
    /// What becomes of its message, unless the send is worth repeating.
    fn failure(&self, sent: &Sent) -> Option<Outcome> {
        match sent {
            Sent::Rejected(error) => Some(Outcome::retry(refusal(self, error))),
            // Its caller has left, and running the handler again would not bring that back.
            Sent::Deferred(error) if error.is_unroutable() && self.is_reply => {
                Some(Outcome::dead(refusal(self, error)))
            }
            Sent::Deferred(error) if error.is_unroutable() && self.since.elapsed() > UNROUTABLE_WAIT => {
                Some(Outcome::retry(refusal(self, error)))
            }
            _ => None,
        }
    }
}

/// For each message of a job, its outcome if its follow-ups cannot be sent.
type Failures = Vec<Option<Outcome>>;

impl FollowUpSender {
    pub fn new(config: &config::Consumer, own: Arc<dyn Sink>, open: Opener) -> Self {
        Self {
            own_broker: config.broker.clone(),
            group: config.group.clone(),
            open,
            sinks: BTreeMap::from([(config.broker.clone(), own)]).into(),
            runtime: tokio::runtime::Handle::current(),
            problems: Problems::default(),
        }
    }

    /// Gives the attempt, less the acks of messages whose follow-ups were refused, or unconfirmed at `stop`.
    pub async fn send(
        self: &Arc<Self>,
        messages: &[Message],
        attempt: Attempt,
        stop: CancellationToken,
    ) -> Attempt {
        let (mut pending, mut failures) = (Vec::new(), vec![None; messages.len()]);
        for (index, message) in messages.iter().enumerate() {
            let follow_ups = message.content.follow_ups.take();
            if !attempt.acks(index, messages.len()) {
                continue;
            } else if follow_ups.len() > MOST_FOR_A_MESSAGE {
                failures[index] = Some(Outcome::retry(format_args!(
                    "a message may have {MOST_FOR_A_MESSAGE} follow-ups at most"
                )));
            } else {
                pending.extend(self.prepare(index, message, follow_ups));
            }
        }
        let (sender, count) = (self.clone(), messages.len());
        let work = async move {
            stop.run_until_cancelled(sender.deliver(&mut pending, &mut failures)).await;
            for unconfirmed in pending {
                failures[unconfirmed.index].get_or_insert(Outcome::retry("its follow-up was not confirmed"));
            }
            failures
        };
        let sent = AbortOnDropHandle::new(self.runtime.spawn(work.in_current_span())).await;
        with_failures(attempt, sent.unwrap_or_else(|error| vec![Some(Outcome::retry(error)); count]))
    }

    fn prepare(&self, index: usize, handled: &Message, follow_ups: Vec<FollowUp>) -> Vec<Pending> {
        let id = handled.content.unique_id.as_ref().unwrap_or(&handled.content.id);
        let mut counts: BTreeMap<Arc<str>, u64> = BTreeMap::new();
        let prepare = |FollowUp { broker, mut message }| {
            // Counted by topic, so that one that is left out the next time changes few ids.
            let count = counts.entry(message.content.topic.clone()).or_default();
            *count += 1;
            if !id.is_empty() {
                // Dedup stores downstream keep these ids across releases, so this must never change.
                let parts = [&self.group, handled.topic(), id, &message.content.topic, &count.to_string()];
                message.derive_id(&digest(&parts.map(str::as_bytes)));
            }
            let properties = message.content.properties_mut();
            if !properties.contains_key(trace::PARENT) {
                properties.extend(trace::context(handled).map(|(name, value)| (name.into(), value.into())));
            }
            let queue = message.routing_key.as_deref().unwrap_or(&message.content.topic);
            let is_reply = handled.property("amqp.reply_to") == Some(queue);
            let broker = broker.unwrap_or_else(|| self.own_broker.clone());
            Pending { index, broker, message, is_reply, since: Instant::now() }
        };
        follow_ups.into_iter().map(prepare).collect()
    }

    /// Ends when nothing is pending. Safe to cancel.
    async fn deliver(&self, pending: &mut Vec<Pending>, failures: &mut Failures) {
        // All are checked before any is sent.
        for one in pending.iter() {
            if let Err(error) = self.sink(&one.broker).await.and_then(|sink| sink.check(&one.message)) {
                failures[one.index].get_or_insert_with(|| Outcome::retry(refusal(one, &error)));
            }
        }
        for tries in 0.. {
            pending.retain(|one| failures[one.index].is_none());
            let destinations: BTreeSet<(String, Arc<str>)> =
                pending.iter().map(|one| (one.broker.clone(), one.message.content.topic.clone())).collect();
            for (broker, topic) in destinations {
                self.send_to(&broker, &topic, pending, failures).await;
            }
            if pending.is_empty() {
                return;
            }
            tokio::time::sleep(pause(tries)).await;
        }
    }

    async fn send_to(&self, broker: &str, topic: &str, pending: &mut Vec<Pending>, failures: &mut Failures) {
        let subject = format!("sending follow-ups to {topic} on broker {broker}");
        let is_own = |one: &Pending| one.broker == broker && *one.message.content.topic == *topic;
        let own = pending.iter().filter(|one| is_own(one));
        let messages: Vec<Outgoing> = own.map(|one| one.message.clone()).collect();
        let results = match self.sink(broker).await {
            Ok(sink) => self.problems.while_slow(&subject, sink.send(&messages, Patience::Endless)).await,
            Err(error) => vec![Sent::Rejected(error); messages.len()],
        };
        let (mut results, mut trouble) = (results.into_iter(), None);
        pending.retain(|one| {
            let Some(sent) = is_own(one).then(|| results.next()).flatten() else { return true };
            if let Some(failure) = one.failure(&sent) {
                failures[one.index].get_or_insert(failure);
                return false;
            }
            trouble = trouble.take().or(sent.error().cloned());
            sent.error().is_some()
        });
        match trouble {
            Some(error) => self.problems.report(&subject, error),
            None => self.problems.clear(&subject),
        }
    }

    /// Fails only for good.
    async fn sink(&self, broker: &str) -> Result<Arc<dyn Sink>> {
        let mut tries = 0;
        let subject = || format!("opening broker {broker} for follow-ups");
        loop {
            if let Some(known) = lock(&self.sinks).get(broker) {
                return Ok(known.clone());
            }
            match (self.open)(broker).await {
                Ok(sink) => {
                    self.problems.clear(&subject());
                    lock(&self.sinks).insert(broker.into(), sink);
                }
                Err(error) if error.is_permanent() => return Err(error),
                Err(error) => {
                    self.problems.report(&subject(), error);
                    tokio::time::sleep(pause(tries)).await;
                    tries += 1;
                }
            }
        }
    }
}

fn pause(tries: u32) -> Duration {
    backoff(tries, Duration::from_millis(100), Duration::from_secs(2))
}

fn refusal(follow_up: &Pending, error: &Error) -> String {
    format!("its follow-up to {:.200} cannot be sent: {error}", follow_up.message.content.topic)
}

fn with_failures(attempt: Attempt, failures: Failures) -> Attempt {
    let outcomes = match attempt {
        _ if failures.iter().all(Option::is_none) => return attempt,
        Attempt::Done(outcome) => vec![outcome; failures.len()],
        Attempt::Each(outcomes) if outcomes.len() == failures.len() => outcomes,
        other => return other,
    };
    let outcome = |(own, failure): (Outcome, Option<Outcome>)| failure.unwrap_or(own);
    Attempt::Each(outcomes.into_iter().zip(failures).map(outcome).collect())
}
