//! The queues that mqrun keeps beside a user's, for retries, dead letters, an ordered queue's first message and the group.

use std::collections::HashSet;
use std::time::Duration;

use lapin::Connection;
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};

use super::link::{bounded, find, is_refusal, on_spare_channel, table, text};
use crate::config;
use crate::error::Result;

/// The shortest wait for a delay that the file does not name. Each further one is twice the last.
const FIRST_STEP: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum SideQueue {
    /// Its messages go on to the queue after this long at most. They expire only at its head.
    Wait(String, Duration),
    Dead(String),
    /// It is consumed before the queue, so that a message can be renewed and keep its place.
    Head(String),
    Paused(String),
    Members(String),
    /// Nobody uses it, so it is the first that a policy expires.
    Idle(String),
}

impl SideQueue {
    /// For one of a consumer's own few waits. It is rounded up to a tenth of a second, and from ten seconds,
    /// minutes or hours to a whole one.
    pub fn for_backoff(queue: &str, delay: Duration) -> Self {
        let millis = delay.as_millis().max(1) as u64;
        let unit = [3_600_000, 60_000, 1000]
            .into_iter()
            .find(|unit| millis >= 10 * unit || millis.is_multiple_of(*unit));
        Self::Wait(queue.into(), Duration::from_millis(millis.next_multiple_of(unit.unwrap_or(100))))
    }

    /// For any other delay. Up to 365 days, there are 28 of these.
    pub fn for_delay(queue: &str, delay: Duration) -> Self {
        let steps = delay.as_millis().div_ceil(FIRST_STEP.as_millis()).next_power_of_two();
        Self::Wait(queue.into(), FIRST_STEP * steps as u32)
    }

    /// Every wait queue that this consumer's messages may be in.
    pub fn waits_of(config: &config::Consumer) -> HashSet<Self> {
        let steps = (0..28).map(|step| Self::Wait(config.topic().clone(), FIRST_STEP * (1 << step)));
        let attempts = 1..=config.retry.backoff.len().max(config::DELAY_LEVELS.len()) as u32;
        steps
            .chain(attempts.map(|attempt| Self::for_backoff(config.topic(), config.backoff(attempt))))
            .collect()
    }

    pub fn name(&self) -> String {
        match self {
            Self::Wait(queue, delay) => format!("{queue}.wait.{}", delay.as_millis()),
            Self::Dead(queue) => format!("{queue}.dead"),
            Self::Head(queue) => format!("{queue}.head"),
            Self::Paused(queue) => format!("{queue}.paused"),
            Self::Members(queue) => format!("{queue}.members"),
            Self::Idle(queue) => format!("{queue}.idle"),
        }
    }

    /// Users keep these queues across releases, and the broker refuses to declare one with other arguments.
    fn arguments(&self) -> FieldTable {
        let quorum = ("x-queue-type", text("quorum"));
        match self {
            // Any other way back can lose the message.
            Self::Wait(queue, delay) => table([
                quorum,
                ("x-message-ttl", AMQPValue::LongLongInt(delay.as_millis() as i64)),
                ("x-dead-letter-exchange", text("")),
                ("x-dead-letter-routing-key", text(queue)),
                ("x-dead-letter-strategy", text("at-least-once")),
                ("x-overflow", text("reject-publish")),
            ]),
            Self::Paused(_) | Self::Members(_) | Self::Idle(_) => table([quorum]),
            // From 4.0 a message that has been looked at 20 times would be dropped.
            Self::Dead(_) | Self::Head(_) => {
                table([quorum, ("x-delivery-limit", AMQPValue::LongInt(i32::MAX))])
            }
        }
    }

    /// Creates it, or accepts the one that is there. Gives a warning if that one may drop messages.
    pub async fn ensure(&self, connection: &Connection) -> Result<Option<String>> {
        let name = self.name();
        let Err(refusal) = declare(connection, &name, self.arguments()).await else { return Ok(None) };
        if is_refusal(&refusal, "ACCESS_REFUSED") {
            let advice = format!(
                "give this user the right to configure {name}, or create that queue as the manual says"
            );
            return find(connection, &name).await?.map(|_| None).ok_or_else(|| refusal.within(advice));
        }
        if !is_refusal(&refusal, "PRECONDITION_FAILED") {
            return Err(refusal);
        }
        if !matches!(self, Self::Dead(_)) {
            return Err(
                refusal.within(format_args!("{name} exists with other arguments; empty and delete it"))
            );
        }
        // Declaring a queue again shows whether it has any argument beyond its type.
        let mut difference = refusal;
        for kind in ["classic", "quorum"] {
            match declare(connection, &name, table([("x-queue-type", text(kind))])).await {
                Ok(()) => return Ok(None),
                Err(error) if error.to_string().contains("x-queue-type") => {}
                Err(error) => difference = error,
            }
        }
        Ok(Some(format!("{name} has settings of its own, and may drop dead letters: {difference}")))
    }
}

async fn declare(connection: &Connection, name: &str, arguments: FieldTable) -> Result<()> {
    let durable = QueueDeclareOptions::durable();
    on_spare_channel(connection, async |channel| {
        bounded(channel.queue_declare(name.into(), durable, arguments)).await.map(drop)
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_delay_fits_one_of_a_few_queues() {
        let (mut random, mut names) = (fastrand::Rng::with_seed(1), std::collections::HashSet::new());
        let longest = crate::config::HumanDuration::LONGEST.as_millis() as u64;
        for _ in 0..20_000 {
            let delay = Duration::from_millis(random.u64(..=longest) >> random.u32(..36));
            let queue = SideQueue::for_delay("q", delay);
            assert!(
                matches!(queue, SideQueue::Wait(_, wait) if delay <= wait && wait <= FIRST_STEP.max(2 * delay))
            );
            names.insert(queue.name());
        }
        assert_eq!(names.len(), 28);
    }
}
