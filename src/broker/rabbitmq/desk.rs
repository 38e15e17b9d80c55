//! An operator's view of a queue. RabbitMQ shows a message only by delivering it, and takes back what
//! was not acked when the channel closes.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::FutureExt;
use lapin::{BasicProperties, Channel, Connection};

use super::RabbitMq;
use super::annex::Annex;
use super::envelope::{self, Envelope};
use super::link::{bounded, look};
use super::session::LINGER;
use crate::broker::QueueStatus;
use crate::broker::desk::{Desk, Found, SKIPPED, Task};
use crate::config;
use crate::error::{Error, Result};

const PAGE: u32 = 64;

pub(super) struct RabbitDesk {
    broker: Arc<RabbitMq>,
    config: config::Consumer,
    line: Option<(Connection, Channel)>,
    /// Of the messages that were last fetched, by tag.
    properties: HashMap<i64, BasicProperties>,
    /// Counted at the start, since a replayed message may die again meanwhile.
    dead_left: Option<u32>,
}

impl RabbitDesk {
    pub fn new(broker: Arc<RabbitMq>, config: config::Consumer) -> Self {
        Self { broker, config, line: None, properties: HashMap::new(), dead_left: None }
    }

    async fn channel(&mut self) -> Result<Channel> {
        if let Some((_, channel)) = self.line.as_ref().filter(|(_, channel)| channel.status().connected()) {
            return Ok(channel.clone());
        }
        let connection = self.broker.dialer.connect("mqrun looking").await?;
        let channel = bounded(connection.create_channel()).await?;
        Ok(self.line.insert((connection, channel)).1.clone())
    }

    async fn fetch(&mut self, queue: &str, most: usize) -> Result<Vec<Found>> {
        let (channel, mut all) = (self.channel().await?, Vec::new());
        self.properties.clear();
        while all.len() < most
            && let Some(got) = bounded(channel.basic_get(queue.into(), Default::default())).await?
        {
            let lapin::message::Delivery { delivery_tag, properties, data, .. } = got.delivery;
            let (message, place) =
                (envelope::open(&self.config.topic, &properties, data), delivery_tag as i64);
            let (died_at, error) = envelope::failure(&properties);
            all.push(Found { queue: queue.into(), place, message, died_at, error });
            self.properties.insert(place, properties);
        }
        Ok(all)
    }

    async fn next(&mut self, most: usize) -> Result<Vec<Found>> {
        let queue = self.config.topic.clone();
        if self.config.ordered && !self.broker.dialer.is_classic(&queue) {
            return Err(Error::failed(
                "looking at a message can move it to the back of a quorum queue, so an ordered queue must be \
                 declared as classic for this; a running instance's `status` shows what blocks it",
            ));
        }
        let mut next = self.fetch(&queue, most).await?;
        next.iter_mut().for_each(|found| found.died_at = None);
        Ok(next)
    }

    /// Acks each once its copy is confirmed. It must be on the channel that they came by.
    async fn pass_on(
        &mut self,
        all: &[Found],
        copy: impl Fn(&BasicProperties, &Found) -> Envelope,
    ) -> Result<()> {
        let Some((_, channel)) = &self.line else { return Err(Error::failed("the connection is gone")) };
        let copies: Vec<Envelope> =
            all.iter().map(|found| copy(&self.properties[&found.place], found)).collect();
        self.broker.publisher.publish(&copies).await?;
        for found in all {
            bounded(channel.basic_ack(found.place as u64, Default::default())).await?;
        }
        Ok(())
    }
}

impl Desk for RabbitDesk {
    fn survey(&mut self) -> Task<'_, Vec<QueueStatus>> {
        async {
            let queue = look(&self.channel().await?, &self.config.topic).await?;
            let owner = (queue.consumer_count() > 0).then(|| format!("{} consumers", queue.consumer_count()));
            let (name, lag) = (self.config.topic.clone(), Some(queue.message_count().into()));
            Ok(vec![QueueStatus { name, lag, owner, ..QueueStatus::default() }])
        }
        .boxed()
    }

    fn peek(&mut self, most: usize) -> Task<'_, Vec<Found>> {
        self.next(most).boxed()
    }

    fn skip<'a>(&'a mut self, id: &'a str, is_dry: bool) -> Task<'a, Option<Found>> {
        async move {
            if look(&self.channel().await?, &self.config.topic).await?.consumer_count() > 0 {
                return Err(Error::failed(
                    "the queue is being consumed; run this where the member that has the message runs",
                ));
            }
            let found = self.next(1).await?.pop().filter(|found| found.message.id() == id);
            if !is_dry {
                let dead = Annex::Dead(self.config.topic.clone());
                self.pass_on(found.as_slice(), |original, found| {
                    Envelope::failed(original, &found.message, SKIPPED, dead.clone())
                })
                .await?;
            }
            Ok(found)
        }
        .boxed()
    }

    fn dead(&mut self, _: bool) -> Task<'_, Vec<Found>> {
        async {
            let queue = Annex::Dead(self.config.topic.clone()).name();
            let left = match self.dead_left {
                Some(left) => left,
                None => match look(&self.channel().await?, &queue).await {
                    Err(error) if error.to_string().contains("NOT_FOUND") => return Ok(Vec::new()),
                    found => found?.message_count(),
                },
            };
            self.dead_left = Some(left.saturating_sub(PAGE));
            let letters = self.fetch(&queue, left.min(PAGE) as usize).await?;
            Ok(letters.into_iter().map(Found::into_dead).collect())
        }
        .boxed()
    }

    fn replay<'a>(&'a mut self, letters: &'a [Found]) -> Task<'a, ()> {
        let queue = self.config.topic.clone();
        self.pass_on(letters, move |original, letter| Envelope::copy(original, &letter.message, &queue, []))
            .boxed()
    }

    fn close(&mut self) -> Task<'_, ()> {
        async {
            let Some((connection, channel)) = self.line.take() else { return Ok(()) };
            if channel.status().connected() {
                tokio::time::sleep(LINGER).await;
                bounded(channel.close(200, "done".into())).await?;
            }
            bounded(connection.close(200, "done".into())).await
        }
        .boxed()
    }
}
