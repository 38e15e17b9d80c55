//! One connection's worth of consuming: subscribe, pass deliveries in and outcomes out, and leave.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use lapin::message::Delivery;
use lapin::options::{BasicNackOptions, QueueDeclareOptions};
use lapin::{Channel, Connection, Consumer};
use tokio::time::{sleep, sleep_until};
use tracing::Instrument;

use super::RabbitMq;
use super::annex::Annex;
use super::envelope::{self, Envelope};
use super::feed::{Held, RabbitFeed};
use super::link::{bounded, fault, look};
use crate::broker::{Settlement, Subscription};
use crate::error::{Error, Result};
use crate::pace::backoff;
use crate::sync::lock;

const SUBJECT: &str = "consuming";
const COPYING: &str = "storing a retry or a dead letter";
const TAG: &str = "mqrun";
/// Acks have no answer, and closing a channel drops those that it has not yet passed to a quorum queue.
pub(super) const LINGER: Duration = Duration::from_millis(50);
const STANDBY_LOOK: Duration = Duration::from_millis(50);
const AFTER_FAULT: Duration = Duration::from_millis(500);

/// An exclusive queue as a lock, which ends with its connection. False if another has it.
pub(super) async fn try_lock(connection: &Connection, name: &str) -> Result<bool> {
    let channel = bounded(connection.create_channel()).await?;
    match bounded(channel.queue_declare(name.into(), QueueDeclareOptions::exclusive(), Default::default()))
        .await
    {
        Err(error) if error.to_string().contains("RESOURCE_LOCKED") => Ok(false),
        declared => declared.map(|_| true),
    }
}

impl RabbitFeed {
    pub fn start(broker: Arc<RabbitMq>, subscription: Subscription) -> Arc<Self> {
        let (state, arrivals, work, troubles, closing, done) = Default::default();
        let feed = Arc::new(Self { broker, subscription, state, arrivals, work, troubles, closing, done });
        let task = feed.clone();
        let drive = async move {
            task.done.run_until_cancelled(task.drive()).await;
            lock(&task.state).channel = None;
            task.done.cancel();
        };
        tokio::spawn(drive.in_current_span());
        feed
    }

    async fn drive(&self) {
        let mut failures = 0;
        loop {
            let began = Instant::now();
            let Err(error) = self.session().await else { return };
            self.troubles.report(SUBJECT, error);
            {
                // The broker has taken back all that was not acked.
                let state = &mut *lock(&self.state);
                state.orphans += state.running.drain().count();
                (state.session, state.channel, state.retry_at) = (state.session + 1, None, None);
                state.unconfirmed *= usize::from(state.leaving);
                state.blocker = None;
                state.waiting.clear();
                state.settled.clear();
            }
            failures = if began.elapsed() > Duration::from_secs(5) { 0 } else { failures + 1 };
            let wait = backoff(failures, Duration::from_millis(50), Duration::from_secs(1));
            if self.closing.run_until_cancelled(sleep(wait)).await.is_none() {
                return;
            }
        }
    }

    async fn session(&self) -> Result<()> {
        let dial = self.broker.dialer.connect(&self.subscription.member);
        let Some(connection) = self.closing.run_until_cancelled(dial).await.transpose()? else {
            return Ok(());
        };
        let channel = bounded(connection.create_channel()).await?;
        if let Some(consumer) = self.subscribe(&connection, &channel).await? {
            self.troubles.clear(SUBJECT);
            lock(&self.state).channel = Some(channel.clone());
            self.exchange(&channel, consumer).await?;
        }
        bounded(channel.close(200, "left".into())).await?;
        bounded(connection.close(200, "left".into())).await
    }

    /// None if it was told to leave first.
    async fn subscribe(&self, connection: &Connection, channel: &Channel) -> Result<Option<Consumer>> {
        let config = &self.subscription.config;
        // Quorum queues have no exclusive consumers, and a single active one must be declared so.
        while config.ordered
            && !lock(&self.state).leaving
            && (look(channel, &config.topic).await?.consumer_count() > 0
                || !try_lock(connection, &format!("{}.lock", config.topic)).await?)
        {
            self.troubles.clear(SUBJECT);
            lock(&self.state).is_standing_by = true;
            self.closing.run_until_cancelled(sleep(STANDBY_LOOK)).await;
        }
        lock(&self.state).is_standing_by = false;
        if lock(&self.state).leaving {
            return Ok(None);
        }
        // A quorum queue counts each message that is given back towards its delivery limit.
        let prefetch = if config.ordered { 1 } else { config.concurrency.min(config.prefetch.messages) };
        bounded(channel.basic_qos(prefetch as u16, Default::default())).await?;
        let consume = channel.basic_consume(
            config.topic.as_str().into(),
            TAG.into(),
            Default::default(),
            Default::default(),
        );
        bounded(consume).await.map(Some)
    }

    /// Ends once the feed is closing and the broker has been told every outcome.
    async fn exchange(&self, channel: &Channel, mut consumer: Consumer) -> Result<()> {
        let is_ordered = self.subscription.config.ordered;
        let (mut copies, mut acks, mut acked_at) = (FuturesUnordered::new(), Vec::new(), None);
        let (mut is_cancelled, mut has_ended) = (false, false);
        loop {
            let is_closing = self.closing.is_cancelled();
            let (settled, is_leaving, retry_at) = {
                let mut state = lock(&self.state);
                (std::mem::take(&mut state.settled), state.leaving, state.retry_at)
            };
            // On an ordered queue that would let the next member start beside the running handler.
            if is_leaving && !is_ordered && !std::mem::replace(&mut is_cancelled, true) {
                bounded(channel.basic_cancel(TAG.into(), Default::default())).await?;
            }
            for (held, settlement) in settled {
                match self.copy_of(&held, &settlement) {
                    Some(copy) => copies.push(self.store(copy).map(move |()| held.tag)),
                    None => acks.push(held.tag),
                }
            }
            if !acks.is_empty() {
                bounded(try_join_all(acks.iter().map(|tag| channel.basic_ack(*tag, Default::default()))))
                    .await?;
                lock(&self.state).unconfirmed -= acks.drain(..).count();
                acked_at = Some(Instant::now());
            }
            if is_cancelled {
                self.give_back(channel).await?;
            }
            let linger_ends = acked_at.map_or_else(Instant::now, |at| at + LINGER);
            tokio::select! {
                biased;
                delivery = consumer.next(), if !has_ended => match delivery {
                    Some(delivery) => self.arrive(delivery.map_err(fault)?, &mut consumer)?,
                    None if is_cancelled => has_ended = true,
                    None => return Err(Error::failed("the broker ended the subscription; the queue may be gone")),
                },
                Some(tag) = copies.next() => acks.push(tag),
                () = self.work.notified() => {}
                () = self.closing.cancelled(), if !is_closing => {}
                () = sleep_until(linger_ends.into()), if is_closing && copies.is_empty() => return Ok(()),
                () = sleep_until(retry_at.unwrap_or(linger_ends).into()), if retry_at.is_some() => {
                    lock(&self.state).retry_at.take_if(|at| *at <= Instant::now());
                    self.arrivals.notify_one();
                }
            }
        }
    }

    /// Takes this delivery, and those that are at hand behind it.
    fn arrive(&self, first: Delivery, consumer: &mut Consumer) -> Result<()> {
        let more = std::iter::from_fn(|| consumer.next().now_or_never().flatten());
        for delivery in std::iter::once(Ok(first)).chain(more) {
            let Delivery { delivery_tag: tag, properties, data, .. } = delivery.map_err(fault)?;
            let message = envelope::open(&self.subscription.config.topic, &properties, data);
            lock(&self.state).waiting.push_back(Held { tag, properties, message });
        }
        self.arrivals.notify_one();
        Ok(())
    }

    /// From 4.3 a nack costs no delivery, where closing the channel does.
    async fn give_back(&self, channel: &Channel) -> Result<()> {
        let tags: Vec<u64> = lock(&self.state).waiting.drain(..).map(|held| held.tag).collect();
        let options = BasicNackOptions { multiple: false, requeue: true };
        bounded(try_join_all(tags.iter().map(|tag| channel.basic_nack(*tag, options)))).await.map(drop)
    }

    fn copy_of(&self, held: &Held, settlement: &Settlement) -> Option<Envelope> {
        let queue = &self.subscription.config.topic;
        let (error, annex) = match settlement {
            Settlement::Retry { delay, error } => (error, Annex::wait(queue, *delay)),
            Settlement::Dead { error } => (error, Annex::Dead(queue.clone())),
            Settlement::Ack | Settlement::GiveBack => return None,
        };
        Some(Envelope::failed(&held.properties, &held.message, error, annex))
    }

    /// Ends when the broker has confirmed it.
    async fn store(&self, copy: Envelope) {
        while let Err(error) = self.broker.publisher.publish(std::slice::from_ref(&copy)).await {
            self.troubles.report(COPYING, error);
            sleep(AFTER_FAULT).await;
        }
        self.troubles.clear(COPYING);
    }
}
