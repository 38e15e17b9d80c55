//! Sends messages on to another broker or topic.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use super::{Attempt, Handler, unless};
use crate::broker::{Patience, Sent, Sink};
use crate::config;
use crate::error::{Error, Result};
use crate::message::{Message, Outcome, Outgoing};

pub(crate) struct Forward {
    sink: Arc<dyn Sink>,
    destination: Destination,
    has_failed: AtomicBool,
}

pub(crate) enum Destination {
    /// That of a consumer's `forward`.
    Fixed(config::Forward),
    /// A wider topic on the same broker, for `relay`.
    Wider { topic: String, keeps_order: bool },
    /// Each message's own, for an outbox. One that is refused for now is tried again after this long.
    Own { retry_after: Duration },
}

impl Handler for Forward {
    fn attempt<'a>(
        &'a self,
        _: usize,
        messages: &'a [Message],
        interrupt: &'a CancellationToken,
    ) -> BoxFuture<'a, Attempt> {
        unless(interrupt, self.send(messages)).boxed()
    }

    fn probe(&self) -> BoxFuture<'_, Result<()>> {
        async {
            let Destination::Fixed(config) = &self.destination else { return Ok(()) };
            let sample = self.copy_of(&Outgoing::new(&config.topic, []).into());
            self.sink.probe(&sample).await.map_err(|error| self.of_broker(error))
        }
        .boxed()
    }
}

impl Forward {
    pub fn new(sink: Arc<dyn Sink>, destination: Destination) -> Self {
        Self { sink, destination, has_failed: AtomicBool::new(false) }
    }

    async fn send(&self, messages: &[Message]) -> Attempt {
        let (mut copies, mut refusals) = (Vec::new(), Vec::new());
        for copy in messages.iter().map(|message| self.copy_of(message)) {
            let refusal = self.sink.check(&copy).err();
            copies.extend(refusal.is_none().then_some(copy));
            refusals.push(refusal.map(Sent::refused));
        }
        // A broker that is down can get no copy, so waiting for it must not count as an unknown result.
        if let (Destination::Own { .. }, Some(first)) = (&self.destination, copies.first())
            && self.has_failed.load(Relaxed)
            && let Err(error) = self.sink.probe(first).await
            && !error.is_of_destination()
        {
            return Attempt::Done(Outcome::unreachable(error));
        }
        // A person waits for a relay.
        let patience = if matches!(self.destination, Destination::Wider { .. }) {
            Patience::Brief
        } else {
            Patience::Endless
        };
        let mut sent = self.sink.send(&copies, patience).await.into_iter();
        let results: Vec<Sent> =
            refusals.into_iter().filter_map(|refusal| refusal.or_else(|| sent.next())).collect();
        self.has_failed.store(Sent::all(&results).is_err(), Relaxed);
        Attempt::Each(self.outcomes(results))
    }

    fn outcomes(&self, results: Vec<Sent>) -> Vec<Outcome> {
        let is_outage = results.iter().all(|sent| match sent {
            Sent::Deferred(error) => !error.is_of_destination(),
            other => !matches!(other, Sent::Unknown(_)),
        });
        let outcome = |sent| match (sent, &self.destination) {
            (Sent::Confirmed, _) => Outcome::Ack,
            (Sent::Rejected(error), _) => Outcome::dead(error),
            (Sent::Unknown(error), Destination::Own { .. }) => Outcome::retry(error),
            (Sent::Deferred(error), Destination::Own { retry_after }) if !is_outage => {
                Outcome::Retry { error: error.to_string(), delay: Some(*retry_after) }
            }
            (Sent::Deferred(error) | Sent::Unknown(error), _) => Outcome::unreachable(self.of_broker(error)),
        };
        results.into_iter().map(outcome).collect()
    }

    fn copy_of(&self, message: &Message) -> Outgoing {
        match &self.destination {
            Destination::Fixed(config) => Outgoing {
                exchange: config.exchange.clone(),
                routing_key: config.routing_key.clone(),
                ..Outgoing::copy_of(message, &config.topic)
            },
            Destination::Wider { topic, keeps_order } => {
                // What keeps order for a message without a key is the queue that it is in.
                let by_queue =
                    (*keeps_order && message.content.keys.is_empty()).then(|| message.queue.to_string());
                let routing_key = message.property("__SHARDINGKEY").map(Into::into).or(by_queue);
                Outgoing { routing_key, ..Outgoing::copy_of(message, topic) }
            }
            Destination::Own { .. } => Outgoing::copy_of(message, message.topic()),
        }
    }

    fn of_broker(&self, error: Error) -> Error {
        match &self.destination {
            Destination::Fixed(config) => error.within(format_args!("broker {}", config.broker)),
            _ => error,
        }
    }
}
