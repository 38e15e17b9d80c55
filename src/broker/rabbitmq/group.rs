//! What the consumers of one queue share beside its messages: who they are, and whether they are paused.
//!
//! The group is paused while `QUEUE.paused` holds a message. Each member consumes `QUEUE.members` from before it looks
//! there until it has drained, and answers the roll calls that come by it.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use lapin::options::BasicConsumeOptions;
use lapin::{BasicProperties, Channel, Connection, Consumer};
use tokio::time::{interval, sleep, timeout};

use super::admin::RabbitAdmin;
use super::link::{bounded, fault, find, is_refusal, look};
use super::side_queue::SideQueue;
use super::source::RabbitSource;
use crate::broker::admin::{GroupAdmin, Task};
use crate::broker::{Event, MemberStatus, Subscription, VERSION};
use crate::error::{Context, Error, Result};
use crate::sync::lock;
use crate::text::printable;

/// Ends the consumer tag of a member that obeys a pause.
pub(super) const OBEYS_PAUSE: &str = "-group";
const LOOK_EVERY: Duration = Duration::from_secs(1);
const ROLL_CALL_WAIT: Duration = Duration::from_secs(1);
/// The broker's own way to answer a request without a queue.
const DIRECT_REPLY: &str = "amq.rabbitmq.reply-to";
const PERSISTENT: u8 = 2;

pub(super) struct Attendance {
    channel: Channel,
    roll_calls: Consumer,
}

async fn consume_without_acks(channel: &Channel, queue: &str) -> Result<Consumer> {
    let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
    bounded(channel.basic_consume(queue.into(), "".into(), options, Default::default())).await
}

async fn publish(channel: &Channel, queue: &str, body: &[u8], properties: BasicProperties) -> Result<bool> {
    let confirm =
        bounded(channel.basic_publish("".into(), queue.into(), Default::default(), body, properties)).await?;
    Ok(bounded(confirm).await?.is_ack())
}

impl RabbitSource {
    fn queue(&self) -> String {
        self.subscription.config.topic().clone()
    }

    /// Waits while the group is paused. A member that cannot take part, as for lack of rights, consumes all the same.
    pub(super) async fn attend(&self, connection: &Connection) -> Result<Attendance> {
        let (paused, members) = (SideQueue::Paused(self.queue()), SideQueue::Members(self.queue()));
        tokio::try_join!(paused.ensure(connection), members.ensure(connection))?;
        let channel = bounded(connection.create_channel()).await?;
        let roll_calls = consume_without_acks(&channel, &members.name()).await?;
        while self.look_for_pause(&channel).await? {
            sleep(LOOK_EVERY).await;
        }
        lock(&self.state).refusal = None;
        Ok(Attendance { channel, roll_calls })
    }

    async fn look_for_pause(&self, channel: &Channel) -> Result<bool> {
        let is_paused = look(channel, &SideQueue::Paused(self.queue()).name()).await?.message_count() > 0;
        if is_paused {
            lock(&self.state).events.push(Event::GroupPaused);
            self.arrivals.notify_one();
        }
        Ok(is_paused)
    }

    pub(super) async fn keep_attending(
        &self,
        connection: &Connection,
        mut attendance: Result<Attendance>,
    ) -> Infallible {
        loop {
            let Err(error) = async { self.stay(attendance?).await }.await;
            lock(&self.state).refusal = Some(error.to_string());
            // Asking again would only fill the broker's log.
            if is_refusal(&error, "ACCESS_REFUSED") || is_refusal(&error, "PRECONDITION_FAILED") {
                return std::future::pending().await;
            }
            sleep(LOOK_EVERY).await;
            attendance = self.attend(connection).await;
        }
    }

    async fn stay(&self, Attendance { channel, mut roll_calls }: Attendance) -> Result<Infallible> {
        let watch = async {
            let mut looks = interval(LOOK_EVERY);
            looks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            loop {
                looks.tick().await;
                self.look_for_pause(&channel).await?;
            }
        };
        let answer = async {
            while let Some(call) = roll_calls.next().await.transpose().map_err(fault)? {
                let asker =
                    call.properties.reply_to().as_ref().filter(|to| to.as_str().starts_with(DIRECT_REPLY));
                if let Some(asker) = asker
                    && let Err(error) = self.answer(asker.as_str()).await
                {
                    tracing::warn!("cannot answer `status --group`: {error}");
                }
            }
            Err(Error::failed("the broker ended the subscription to the queue of members"))
        };
        tokio::select! {
            ended = watch => ended,
            ended = answer => ended,
        }
    }

    /// On a connection of its own, since an alarm stalls any that publishes.
    async fn answer(&self, asker: &str) -> Result<()> {
        let Subscription { member, work, .. } = &self.subscription;
        let queues = Vec::from_iter((!lock(&self.state).is_standing_by).then(|| self.queue()));
        let status = MemberStatus {
            version: Some(VERSION.into()),
            queues,
            work: Some(work()),
            ..MemberStatus::named(member)
        };
        let body = serde_json::to_vec(&status).context("cannot encode it")?;
        let connection = self.broker.dialer.connect(member, None).await?;
        let channel = bounded(connection.create_channel()).await?;
        publish(&channel, asker, &body, BasicProperties::default()).await?;
        bounded(channel.close(200, "done".into())).await?;
        bounded(connection.close(200, "done".into())).await
    }
}

impl RabbitAdmin {
    fn side_queue(&self, kind: fn(String) -> SideQueue) -> SideQueue {
        kind(self.config.topic().clone())
    }

    async fn consumers(&mut self, queue: &str) -> Result<usize> {
        Ok(find(self.connection().await?, queue).await?.map_or(0, |queue| queue.consumer_count() as usize))
    }

    /// How many consumers obey a pause, and how many more the queue has at least.
    async fn census(&mut self) -> Result<(usize, usize)> {
        let (queue, members) = (self.config.topic().clone(), self.side_queue(SideQueue::Members).name());
        // Before and after, as one may be joining or leaving.
        let (before, all) = (self.consumers(&members).await?, self.consumers(&queue).await?);
        let after = self.consumers(&members).await?;
        Ok((after, all.saturating_sub(before.max(after))))
    }

    /// The broker gives each call to the next member in turn.
    async fn call_the_roll(&mut self, count: usize) -> Result<Vec<MemberStatus>> {
        let (queue, mut all) = (self.side_queue(SideQueue::Members).name(), Vec::<MemberStatus>::new());
        let channel = bounded(self.connection().await?.create_channel()).await?;
        let mut answers = consume_without_acks(&channel, DIRECT_REPLY).await?;
        let call =
            BasicProperties::default().with_reply_to(DIRECT_REPLY.into()).with_expiration("3000".into());
        for _ in 0..3 {
            for _ in 0..if all.len() < count { count } else { 0 } {
                publish(&channel, &queue, b"", call.clone()).await?;
            }
            while all.len() < count
                && let Ok(Some(answer)) = timeout(ROLL_CALL_WAIT, answers.next()).await
            {
                let member: MemberStatus =
                    serde_json::from_slice(&answer.map_err(fault)?.data).context("a member's answer")?;
                if all.iter().all(|known| known.id != member.id) {
                    all.push(member);
                }
            }
        }
        all.sort_by(|one, other| one.id.cmp(&other.id));
        bounded(channel.close(200, "done".into())).await.map(|()| all)
    }

    /// Only the management API says who consumes a queue.
    async fn name_stranger(&self) -> String {
        let Some(management) = &self.broker.management else {
            return "`rabbitmqctl list_consumers` shows which".into();
        };
        let described = match self.broker.describe(management, self.config.topic()).await {
            Ok(described) => described,
            Err(error) => return format!("`management` does not say which: {error}"),
        };
        let mut consumers = described["consumer_details"].as_array().into_iter().flatten();
        let stranger =
            consumers.find(|one| !one["consumer_tag"].as_str().is_some_and(|tag| tag.ends_with(OBEYS_PAUSE)));
        let connection = stranger.and_then(|one| one["channel_details"]["connection_name"].as_str());
        connection.map_or("`management` does not show it yet".into(), |name| {
            format!("on the connection {}", printable(name))
        })
    }
}

impl GroupAdmin for RabbitAdmin {
    fn members(&mut self, asks: bool) -> Task<'_, Vec<MemberStatus>> {
        async move {
            let (members, strangers) = self.census().await?;
            let mut all = if asks && members > 0 { self.call_the_roll(members).await? } else { Vec::new() };
            let unknown = |note: &str| MemberStatus { note: Some(note.into()), ..MemberStatus::default() };
            all.resize_with(members, || unknown("it did not answer"));
            all.resize_with(members + strangers, || unknown("it is another client, or an older mqrun"));
            Ok(all)
        }
        .boxed()
    }

    fn stranger(&mut self) -> Task<'_, Option<String>> {
        async {
            if self.census().await?.1 == 0 {
                return Ok(None);
            }
            Ok(Some(format!("another consumer of {} ({})", self.config.topic(), self.name_stranger().await)))
        }
        .boxed()
    }

    fn is_paused(&mut self) -> Task<'_, bool> {
        async {
            let queue = self.side_queue(SideQueue::Paused).name();
            Ok(find(self.connection().await?, &queue).await?.is_some_and(|queue| queue.message_count() > 0))
        }
        .boxed()
    }

    fn set_paused(&mut self, is_paused: bool) -> Task<'_, ()> {
        async move {
            let (queue, channel) = (self.side_queue(SideQueue::Paused), self.channel().await?);
            queue.ensure(self.connection().await?).await?;
            if !is_paused {
                return bounded(channel.queue_purge(queue.name().into(), Default::default())).await.map(drop);
            }
            bounded(channel.confirm_select(Default::default())).await?;
            let properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
            match publish(&channel, &queue.name(), b"mqrun pause, format 1", properties).await? {
                true => Ok(()),
                false => {
                    Err(Error::failed(format!("the broker did not store the pause in {}", queue.name())))
                }
            }
        }
        .boxed()
    }

    fn undrained(&mut self) -> Task<'_, Option<String>> {
        async {
            let count = self.consumers(&self.side_queue(SideQueue::Members).name()).await?;
            Ok((count > 0).then(|| format!("{count} of its members are still draining")))
        }
        .boxed()
    }
}
