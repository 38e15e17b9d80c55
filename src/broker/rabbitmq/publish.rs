//! Publishing, in which a message is confirmed only by an ack with no return.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use lapin::options::{BasicPublishOptions, ExchangeDeclareOptions};
use lapin::types::ShortString;
use lapin::{Channel, Confirmation, Connection, ExchangeKind};
use tokio::sync::Semaphore;

use super::envelope::Envelope;
use super::link::{Dialer, bounded, fault, is_refusal, look, on_spare_channel};
use super::side_queue::SideQueue;
use crate::broker::{Patience, Sent};
use crate::config::KILL_WAIT;
use crate::error::{Error, Result};
use crate::sync::lock;
use crate::text::printable;

const CHANNELS: usize = 64;

pub(super) struct Publisher {
    dialer: Arc<Dialer>,
    line: tokio::sync::Mutex<Option<Arc<Line>>>,
    permits: Semaphore,
}

struct Line {
    connection: Connection,
    /// A channel serves one batch at a time, since lapin cannot say which message a return is for.
    idle: Mutex<Vec<Channel>>,
    proven: Mutex<Proven>,
}

/// What the broker has accepted on this connection. It refuses other things by closing the channel, which
/// leaves the fate of every unconfirmed message unknown. So a message that goes beyond this is sent alone.
#[derive(Default)]
struct Proven {
    exchanges: HashSet<ShortString>,
    side_queues: HashSet<SideQueue>,
    body_bytes: usize,
}

impl Proven {
    fn covers(&self, envelope: &Envelope) -> bool {
        self.exchanges.contains(&envelope.exchange)
            && envelope.body.len() <= self.body_bytes
            && envelope.side_queue.as_ref().is_none_or(|queue| self.side_queues.contains(queue))
    }
}

impl Publisher {
    pub fn new(dialer: Arc<Dialer>) -> Self {
        Self { dialer, line: Default::default(), permits: Semaphore::new(CHANNELS) }
    }

    async fn line(&self) -> Result<Arc<Line>> {
        let mut line = self.line.lock().await;
        let line = match line.as_ref().filter(|open| open.connection.status().connected()) {
            Some(open) => open,
            None => {
                let connection = self.dialer.connect("mqrun sending", None).await?;
                line.insert(Arc::new(Line { connection, idle: Mutex::default(), proven: Mutex::default() }))
            }
        };
        if line.connection.status().blocked() {
            return Err(Error::failed("the broker takes nothing while it is short of memory or disk"));
        }
        Ok(line.clone())
    }

    pub async fn publish(&self, mut envelopes: &[Envelope], patience: Patience) -> Vec<Sent> {
        let (count, mut results) = (envelopes.len(), Vec::new());
        let publish = async {
            let _permit =
                self.permits.acquire().await.map_err(|_| Error::failed("the producer is closed"))?;
            let line = self.line().await?;
            // Once a destination has refused a message, the later ones for it are not sent, to keep their order.
            let mut refusals: HashMap<_, Error> = HashMap::new();
            while let Some(first) = envelopes.first() {
                if let Some(error) = refusals.get(&destination(first)) {
                    results.push(Sent::Deferred(error.clone()));
                    envelopes = &envelopes[1..];
                    continue;
                }
                let is_safe = |next: &&Envelope| {
                    lock(&line.proven).covers(next) && !refusals.contains_key(&destination(next))
                };
                let run;
                (run, envelopes) = envelopes.split_at(envelopes.iter().take_while(is_safe).count().max(1));
                let (start, mut outage) = (results.len(), Ok(()));
                results.extend(line.publish(run, patience).await);
                for (envelope, sent) in run.iter().zip(&results[start..]) {
                    match sent {
                        Sent::Confirmed | Sent::Rejected(_) => {}
                        Sent::Deferred(error) | Sent::Unknown(error) if error.is_of_destination() => {
                            refusals.insert(destination(envelope), error.clone());
                        }
                        Sent::Deferred(error) | Sent::Unknown(error) => outage = Err(error.clone()),
                    }
                }
                outage?;
            }
            Ok(())
        };
        if let Err(error) = publish.await {
            results.resize(count, Sent::Deferred(error));
        }
        results
    }

    pub async fn is_blocked(&self) -> bool {
        self.line.lock().await.as_ref().is_some_and(|line| line.connection.status().blocked())
    }

    /// The side queues that it has sent to lately.
    pub async fn side_queues(&self) -> Vec<SideQueue> {
        let line = self.line.lock().await;
        line.iter().flat_map(|line| lock(&line.proven).side_queues.clone()).collect()
    }

    /// Whether the broker takes messages, and has this one's exchange or queue.
    pub async fn probe(&self, like: &Envelope) -> Result<()> {
        let ask = async |channel: &Channel| {
            if like.exchange.as_str().is_empty() {
                let queue = if let Some(SideQueue::Wait(queue, _)) = &like.side_queue {
                    queue
                } else {
                    like.routing_key.as_str()
                };
                return look(channel, queue).await.map(drop);
            }
            let passive = ExchangeDeclareOptions { passive: true, ..Default::default() };
            bounded(channel.exchange_declare(
                like.exchange.clone(),
                ExchangeKind::Direct,
                passive,
                Default::default(),
            ))
            .await
        };
        match on_spare_channel(&self.line().await?.connection, ask).await {
            // A user may be allowed to send to what it may not look at.
            Err(error) if is_refusal(&error, "ACCESS_REFUSED") => Ok(()),
            answer => answer.map_err(classify),
        }
    }

    pub async fn close(&self) {
        self.permits.close();
        let close = async {
            let line = self.line.lock().await.take()?;
            line.connection.close(200, "done".into()).await.ok()
        };
        // All that counts has been confirmed.
        drop(tokio::time::timeout(KILL_WAIT / 2, close).await);
    }
}

impl Line {
    async fn channel(&self) -> Result<Channel> {
        if let Some(channel) = lock(&self.idle).pop().filter(|channel| channel.status().connected()) {
            return Ok(channel);
        }
        let channel = bounded(self.connection.create_channel()).await?;
        bounded(channel.confirm_select(Default::default())).await.map(|()| channel)
    }

    async fn declare(&self, envelope: &Envelope) -> Result<()> {
        let is_new = |queue: &&SideQueue| !lock(&self.proven).side_queues.contains(queue);
        let Some(side_queue) = envelope.side_queue.as_ref().filter(is_new) else { return Ok(()) };
        if let SideQueue::Wait(queue, _) = side_queue {
            on_spare_channel(&self.connection, async |channel| look(channel, queue).await).await?;
        }
        // The consumer's preflight reports a warning.
        side_queue.ensure(&self.connection).await?;
        lock(&self.proven).side_queues.insert(side_queue.clone());
        Ok(())
    }

    /// Sends all of them before it waits for any. Only the first may be unproven.
    async fn publish(&self, run: &[Envelope], patience: Patience) -> Vec<Sent> {
        let channel = match async {
            self.declare(&run[0]).await?;
            self.channel().await
        }
        .await
        {
            Ok(channel) => channel,
            Err(error) => return vec![Sent::refused(classify(error)); run.len()],
        };
        let (mut confirms, mut broken) = (Vec::new(), None);
        for envelope @ Envelope { exchange, routing_key, body, properties, .. } in run {
            let mandatory = BasicPublishOptions { mandatory: !envelope.is_direct_reply(), immediate: false };
            let publish = channel.basic_publish(
                exchange.clone(),
                routing_key.clone(),
                mandatory,
                body,
                properties.clone(),
            );
            match wait(publish, patience).await {
                Ok(confirm) => confirms.push(wait(confirm, patience)),
                Err(error) => {
                    broken = Some(error);
                    break;
                }
            }
        }
        let mut answers = join_all(confirms).await;
        answers.extend(broken.clone().map(Err));
        if answers.iter().all(Result::is_ok) {
            lock(&self.idle).push(channel);
        }
        let mut results = judge(run, answers);
        if let Some(error) = broken {
            results.resize(run.len(), Sent::Deferred(error));
        }

        let mut proven = lock(&self.proven);
        if Sent::all(&results).is_ok() {
            proven.exchanges.insert(run[0].exchange.clone());
            proven.body_bytes = proven.body_bytes.max(run[0].body.len());
        } else {
            *proven = Proven::default();
        }
        results
    }
}

fn destination(envelope: &Envelope) -> (&ShortString, &ShortString) {
    (&envelope.exchange, &envelope.routing_key)
}

async fn wait<T>(work: impl Future<Output = lapin::Result<T>>, patience: Patience) -> Result<T> {
    match patience {
        Patience::Brief => bounded(work).await,
        // Heartbeats end a connection that is dead.
        Patience::Endless => work.await.map_err(fault),
    }
}

fn judge(run: &[Envelope], answers: Vec<Result<Confirmation>>) -> Vec<Sent> {
    let (mut results, mut returns) = (Vec::new(), Vec::new());
    for (envelope, answer) in run.iter().zip(answers) {
        results.push(match answer {
            Ok(Confirmation::Ack(returned)) => {
                returns.extend(returned);
                Sent::Confirmed
            }
            Ok(nack) => {
                returns.extend(nack.take_message());
                let error =
                    Error::failed("the broker would not store it; its queue may be full").of_destination();
                // An exchange may have passed it to other queues.
                if envelope.exchange.as_str().is_empty() {
                    Sent::Deferred(error)
                } else {
                    Sent::Unknown(error)
                }
            }
            Err(error) => match classify(error.clone()) {
                refusal if run.len() == 1 && (refusal.is_permanent() || refusal.is_of_destination()) => {
                    Sent::refused(refusal)
                }
                _ => Sent::Unknown(error),
            },
        });
    }
    // A return comes with whichever confirm is next, and so is matched by what it holds.
    for returned in returns.iter().map(|returned| &returned.delivery) {
        let (exchange, key) = (&returned.exchange, &returned.routing_key);
        let why = match exchange.as_str() {
            "" => format!("there is no queue {key}"),
            _ => format!("exchange {exchange} routes {key} to no queue"),
        };
        let error = Error::failed(format!("the broker returned it: {}", printable(&why))).unroutable();
        let is_it = |sent: &Envelope| {
            destination(sent) == (exchange, key)
                && sent.properties.message_id() == returned.properties.message_id()
                && sent.body == returned.data
        };
        for (_, result) in run.iter().zip(&mut results).filter(|(sent, _)| is_it(sent)) {
            *result = Sent::Deferred(error.clone());
        }
    }
    results
}

/// Tells from the words with which the broker closed a channel what kind of failure it is.
fn classify(error: Error) -> Error {
    if error.to_string().contains("is larger than") {
        Error::permanent(error)
    } else if ["NOT_FOUND", "ACCESS_REFUSED", "PRECONDITION_FAILED"]
        .iter()
        .any(|code| is_refusal(&error, code))
    {
        error.of_destination()
    } else {
        error
    }
}
